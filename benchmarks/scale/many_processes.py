"""The passes and the bytes that a shared fit needs, beside one process's.

    torchrun --standalone --nproc-per-node 8 -m benchmarks.scale.many_processes --data data

The network is zoo_networks.py's CNN, on MNIST. The first process fits it alone while the others
sleep, and then all share the fit. The counts do not depend on the number of cores.
"""

import argparse
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import distributed as dist

import linlap

from benchmarks.predictions.zoo_networks import Entry, cnn, mnist

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", type=Path, default=Path("data"))
parser.add_argument("--size", type=int, default=16_000, help="training images")
args = parser.parse_args()
torch.set_num_threads(1)
dist.init_process_group("gloo")
leads, sent = dist.get_rank() == 0, []

entry = Entry(mnist(args.size), cnn, epochs=2)
train, (x, _), _ = entry.data(args.data, "test")
model = entry.train(*train) if leads else entry.network().eval()
for value in model.state_dict().values():
    dist.broadcast(value, 0)


def counted(collective: Callable) -> Callable:
    def call(*arguments: Any) -> Any:
        sent.append(next(part.nbytes for part in arguments if isinstance(part, torch.Tensor)))
        return collective(*arguments)

    return call


for name in ("all_reduce", "all_gather", "broadcast"):
    setattr(dist, name, counted(getattr(dist, name)))

variances = []
for together in (False, True):
    dist.barrier()
    if together or leads:
        start, options = time.monotonic(), {"solver": "dual", "n_samples": 32, "progress": False}
        posterior = linlap.fit(model, train, "classification", distributed=together, **options)
    if leads:
        last, seconds = posterior.history[-1], time.monotonic() - start
        print(f"{posterior}, precision {last.prior_precision:.3g}")
        print(
            f"  {last.passes:.1f} passes, {seconds:.0f} s, {sum(sent) / 2**20:.0f} MiB", flush=True
        )
        variances.append(posterior.predict(x).variance)
if leads:
    print(
        f"the variances differ by a median {(variances[1] / variances[0] - 1).abs().median():.1%}"
    )
dist.destroy_process_group()
