"""What the short jobs cost on a CIFAR-100 ResNet-20, in CPU time. It needs the `bench` extra.

python -m benchmarks.cifar.costs --data data/cifar100
"""

import argparse
import time
from collections.abc import Callable
from typing import Any

import torch

import linlap
from linlap import models

from benchmarks.cifar import peers, resnets

parser = argparse.ArgumentParser(description=__doc__)
resnets.add_arguments(parser)
parser.add_argument("--images", type=int, default=5000, help="use at most this many for any job")
args = parser.parse_args()

model = resnets.network(args)
x, y = resnets.images(args, "train", round(1.05 * args.images))
x_test, y_test = resnets.images(args, "test", min(2000, args.images))


def seconds(function: Callable, *arguments: Any, **options: Any) -> tuple[Any, float]:
    start = time.process_time()
    return function(*arguments, **options), time.process_time() - start


@torch.no_grad()
def forward_seconds() -> float:
    """For one image."""
    return seconds(lambda: [model(batch) for batch in x[:512].split(64)])[1] / len(x[:512])


def timed(title: str, images: int, function: Callable, *arguments: Any, **options: Any) -> Any:
    before = forward_seconds()
    result, spent = seconds(function, *arguments, **options)
    passes = spent / images / ((before + forward_seconds()) / 2)
    print(f"{title}: {spent:.1f} s, {passes:.1f} forward passes", flush=True)
    return result


def fit(count: int, **options: Any) -> linlap.Posterior:
    return linlap.fit(model, (x[:count], y[:count]), "classification", progress=False, **options)


forward_seconds()
n, few = args.images, min(200, args.images)
first = timed(f"{few} images, fixed precision", few, fit, few, prior_precision=5.0, n_samples=32)
first.predict(x_test[:64])  # the first call picks its strategies
timed("predict, 32 samples", len(x_test[:256]), lambda: first.predict(x_test[:256]).probs)
timed(
    "evaluate, no views",
    len(x_test[:256]),
    linlap.evaluate,
    first,
    (x_test[:256], y_test[:256]),
    views=None,
    progress=False,
)

seen, new = (x[:n], y[:n]), (x[n:], y[n:])
last = timed(f"last layer, fit of {n:,}", n, fit, n, weights="last_layer")
theirs = timed("laplace-torch's, fit", n, peers.last_layer, model, seen)
print(last)
for name, predict in (("last layer", last.predict), ("laplace-torch's", theirs)):
    prediction = timed(f"{name}, predict", len(x_test), predict, x_test)
    timed(f"{name}, probs", len(x_test), getattr, prediction, "probs")
    result = linlap.metrics.score(prediction, y_test)
    for key in ("nll", "ece", "joint_ll_5"):
        print(f"  {key}: {result.linlap[key]}; the plain network's: {result.plain[key]}")
timed("last layer, 5% more data", n, last.update, new, seen=seen, progress=False)

(x, y), model = (part[:n] for part in models.digits_data()[0]), models.digits_resnet(trained=True)
old = round(len(x) / 1.05)
whole, posterior = seconds(fit, len(x), n_samples=32)[1], fit(old, n_samples=32)
spent = seconds(posterior.update, (x[old:], y[old:]), seen=(x[:old], y[:old]), progress=False)[1]
print(f"digits ResNet, all weights, 5% more data: {spent / whole:.2f} of a new fit; {posterior}")
