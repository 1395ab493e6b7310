"""The hot path on a ResNet-20: the curvature product and the dual solver's rows.

    python -m benchmarks.cifar.fast_path --data data/cifar100

Times are the process's CPU time, at the best batch size. It needs the `bench` extra.
"""

import argparse
import time
import warnings
from functools import partial
from pathlib import Path

import torch
from curvlinops import GGNLinearOperator
from torch import Tensor

import linlap
from linlap import models
from linlap.autodiff.jacobian import Jacobian
from linlap.network.network import Network

from benchmarks import timing

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", type=Path, default=Path("data/cifar100"))
parser.add_argument("--checkpoint", default="checkpoints/resnet20-cifar100.safetensors")
parser.add_argument("--limit", type=int, default=1000)
args = parser.parse_args()

model = linlap.load_checkpoint(models.resnet20(), args.checkpoint).eval()
x, y = models.cifar_data(args.data, "train", args.limit)
options = {"prior": "isotropic", "solver": "dual", "n_samples": 32, "progress": False}
# Stopped at once, a fit keeps its starting precision. The kind of prior has no bearing on the time.
# So few images are thinned less than the whole set, which counts against the dual solver.
warnings.simplefilter("ignore", linlap.ConvergenceWarning)
posterior = linlap.fit(model, (x, y), "classification", max_minutes=1e-6, **options)


network = Network(model)
network.select(None, x[:4])
jacobian = Jacobian(network, x[:4])
weights = [model.get_parameter(name) for name in network.weights]


def ours(vectors: Tensor, batch: Tensor) -> Tensor:
    """J'BJ v, as the matrix-free solvers form it. Its value does not depend on the labels."""
    curvature = posterior.likelihood.curvature(jacobian.outputs(batch), y[: len(batch)])
    tangents = jacobian.jvp(batch, vectors)
    return jacobian.vjp(batch, curvature.apply(curvature.transpose(tangents)))


def theirs(vectors: Tensor, batch: Tensor) -> Tensor:
    loss, data = torch.nn.CrossEntropyLoss(reduction="sum"), [(batch, y[: len(batch)])]
    return (GGNLinearOperator(model, loss, weights, data, check_deterministic=False) @ vectors.T).T


for count in (1, 8):
    vectors = torch.randn(count, network.size)
    expected = theirs(vectors, x[:8])
    error = (ours(vectors, x[:8]) - expected).norm() / expected.norm()
    own, peer = (
        timing.seconds_per_image(partial(product, vectors), x[:64], (16, 64))
        for product in (ours, theirs)
    )
    print(
        f"curvature product, {count} vector(s), for each image and vector: "
        f"linlap {1e3 * own / count:.1f} ms, curvlinops {1e3 * peer / count:.1f} ms"
    )
    print(f"  they differ by {error:.0e}")


def sampling_seconds(passes: int) -> float:
    start = time.process_time()
    posterior.add_samples((x, y), 32, max_passes=passes, progress=False)
    return time.process_time() - start


fast = (sampling_seconds(2) - sampling_seconds(1)) / len(x)  # the difference leaves out the set-up
print(f"a pass of the dual solver for 32 samples: {1e3 * fast:.1f} ms an image")
for name, eight in (("linlap", own), ("curvlinops", peer)):
    print(f"  {4 * eight / fast:.1f} times faster than 32 products by {name}")
