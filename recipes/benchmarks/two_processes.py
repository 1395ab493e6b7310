"""How much faster several one-thread processes are than one, in wall-clock time.

    torchrun --standalone --nproc-per-node 2 recipes/benchmarks/two_processes.py

The first process does each job alone while the others sleep, and then all share it.
"""

import argparse
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import torch
from torch import distributed as dist

import linlap
from linlap import models

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", type=Path, default=Path("data/cifar100"))
parser.add_argument("--checkpoint", default="checkpoints/resnet20-cifar100.safetensors")
parser.add_argument("--limit", type=int, default=1000)
args = parser.parse_args()
warnings.simplefilter("ignore", linlap.ConvergenceWarning)  # both sides take the same few passes
torch.set_num_threads(1)
dist.init_process_group("gloo")

model = linlap.load_checkpoint(models.resnet20(), args.checkpoint)
train, test = (models.cifar_data(args.data, s, n) for s, n in (("train", args.limit), ("test", 96)))
torch.manual_seed(0)
points = torch.randn(15 * args.limit, 8)


def compare(title: str, function: Callable, *arguments: object, **options: object) -> object:
    seconds = []
    for together in (False, True):
        dist.barrier()
        start = time.monotonic()
        if together or dist.get_rank() == 0:
            result = function(*arguments, distributed=together, progress=False, **options)
        seconds.append(time.monotonic() - start)
    if dist.get_rank() == 0:
        print(f"{title}: {seconds[0]:.1f} s / {seconds[1]:.1f} s = {seconds[0] / seconds[1]:.2f}")
    return result


options = {"n_samples": 32, "solver": "dual", "max_passes": 3}
linlap.fit(
    model, test, "classification", progress=False, **options | {"max_passes": 0.1}
)  # warm-up
posterior = compare("fit", linlap.fit, model, train, "classification", **options)
compare("evaluate", linlap.evaluate, posterior, test, views=None)
kernel = linlap.kernels.Matern32(2.0, 1.0)
compare("gp.fit", linlap.gp.fit, kernel, points, points[:, 0].sin(), noise_std=0.1)
dist.destroy_process_group()
