"""How a tuned fit's time and memory grow with ten times the data.

    python -m benchmarks.scale.scaling

A small MLP is trained once on synthetic classes. Each size is then fitted in a process of its
own, from a dataset that makes its examples on demand and so takes no memory itself.
"""

import argparse
import multiprocessing
import time

import torch
from torch import Tensor, nn

import linlap

from benchmarks.timing import peak_gib


class Blobs(torch.utils.data.Dataset):
    """Five overlapping Gaussian classes in 20 dimensions."""

    def __init__(self, size: int) -> None:
        self.size = size

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        x = torch.randn(20, generator=torch.Generator().manual_seed(index))
        x[index % 5] += 3
        return x, index % 5


def measure(size: int) -> tuple[float, float, float]:
    """Return the fit's CPU seconds, its passes, and the process's peak memory in MiB."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(20, 16), nn.Tanh(), nn.Linear(16, 5))
    optimiser = torch.optim.Adam(model.parameters(), 0.02)
    for x, y in torch.utils.data.DataLoader(Blobs(2000), 20):
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimiser.step()
    linlap.fit(model, Blobs(20), "classification", prior_precision=1, progress=False)  # warm-up
    start = time.process_time()
    posterior = linlap.fit(model, Blobs(size), "classification", solver="dual", progress=False)
    peak = 1024 * peak_gib()
    return time.process_time() - start, posterior.history[-1].passes, peak


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=2000)
    small = parser.parse_args().size
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        results = pool.map(measure, [small, 10 * small], chunksize=1)
    for size, (seconds, passes, peak) in zip([small, 10 * small], results, strict=True):
        print(f"{size:,} examples: {seconds:.1f} s, {passes:.0f} passes, peak {peak:.0f} MiB")
    seconds, _, peaks = zip(*results, strict=True)
    print(f"time x {seconds[1] / seconds[0]:.1f}, memory + {peaks[1] - peaks[0]:.0f} MiB")
