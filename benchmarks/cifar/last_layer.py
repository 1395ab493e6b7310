"""A last-layer fit on all of CIFAR, beside laplace-torch's. It needs the `bench` extra.

python -m benchmarks.cifar.last_layer --checkpoint FILE
"""

import argparse
import time
from functools import partial

import torch

import linlap
from linlap import metrics
from linlap.metrics.evaluation import format_table

from benchmarks.cifar import peers, resnets
from benchmarks.timing import seconds_per_image

parser = argparse.ArgumentParser(description=__doc__)
resnets.add_arguments(parser)
parser.add_argument("--limit", type=int, help="use only this many images")
args = parser.parse_args()

model, train = resnets.network(args), resnets.images(args, "train", args.limit)
x_test, y_test = resnets.images(args, "test", args.limit)
forward = partial(seconds_per_image, torch.no_grad()(model.__call__), train[0][:512], [64])


def ours() -> peers.Predictor:
    posterior = linlap.fit(model, train, "classification", weights="last_layer", n_samples=32)
    print(posterior)
    return posterior.predict


torch.manual_seed(0)
names = ["nll", "ece", "joint_ll_5"]
rows = [["", "fit, forward passes", *names]]
for name, fit in (("linlap", ours), ("laplace-torch", partial(peers.last_layer, model, train))):
    before, start = forward(), time.process_time()
    predict = fit()
    passes = (time.process_time() - start) / len(train[0]) / ((before + forward()) / 2)
    result = metrics.score(predict(x_test), y_test)
    rows.append([name, f"{passes:.1f}", *(str(result.linlap[key]) for key in names)])
rows.append(["plain network", "", *(str(result.plain[key]) for key in names)])
print(format_table(rows))
