"""NNGP, NTK and RBF on MNIST, tuned on validation images: accuracy, time and memory as n grows.

python -m benchmarks.gp.infinite_width --data data --sizes 1000 3000 10000
"""

import multiprocessing
import time
from itertools import product
from pathlib import Path

from matplotlib.figure import Figure

from linlap import gp
from linlap.kernels import NNGP, NTK, RBF, Kernel

from benchmarks.timing import peak_gib
from recipes.infinite_width import images

CANDIDATES = {
    "NNGP": [NNGP(depth, "relu", 2.0, bias) for depth, bias in product((1, 3, 10), (0.05, 1.0))],
    "NTK": [NTK(depth, "relu", 2.0, bias) for depth, bias in product((1, 3, 10), (0.05, 1.0))],
    "RBF": [RBF(lengthscale, 1.0) for lengthscale in (14, 20, 28, 40, 56, 80)],
}


def score(data: Path, kernel: Kernel, noise_std: float, size: int, test: bool) -> list[float]:
    """Return the accuracy, the fit's CPU seconds and the process's peak memory in GiB."""
    x, labels = images.load(data, "mnist", "train", slice(size))
    where = ("test", slice(None)) if test else ("train", slice(-2000, None))
    points, answers = images.load(data, "mnist", *where)
    start = time.process_time()
    posterior = gp.fit(kernel, x, gp.class_targets(labels), noise_std=noise_std, progress=False)
    seconds = time.process_time() - start
    found = images.accuracy(posterior.mean(points), answers)
    return [found, seconds, peak_gib()]


if __name__ == "__main__":
    parser = images.parser(__doc__, "nngp_comparison.png")
    parser.add_argument("--sizes", type=int, nargs="+", default=[1000, 3000])
    args = parser.parse_args()
    figure = Figure(figsize=(9, 2.8), layout="constrained")
    panels = figure.subplots(1, 3)
    # A fresh process for each fit, so that each has its own peak.
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for name, candidates in CANDIDATES.items():
            best = max(
                product(candidates, (0.01, 0.1)),
                key=lambda choice: score(args.data, *choice, args.sizes[0], test=False)[0],
            )
            print(*best, sep=", noise ")
            rows = [pool.apply(score, (args.data, *best, size, True)) for size in args.sizes]
            for size, (found, seconds, peak) in zip(args.sizes, rows, strict=True):
                print(f"  {size:6,}: {found:.4f}, {seconds:.1f} s, {peak:.1f} GiB", flush=True)
            for axes, column in zip(panels, zip(*rows, strict=True), strict=True):
                axes.semilogx(args.sizes, column, "o-", label=name)
    for axes, label in zip(panels, ("test accuracy", "seconds to fit", "peak GiB"), strict=True):
        axes.set(xlabel="training images", ylabel=label)
    panels[0].legend(frameon=False)
    figure.savefig(args.out, dpi=80)
