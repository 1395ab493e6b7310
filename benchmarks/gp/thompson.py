"""Parallel Thompson sampling at equal compute: linlap, GPyTorch's CG and SVGP, and random search.

    python -m benchmarks.gp.thompson --out thompson.png

Each seed draws a function on [0, 1]^8 from a Matern 3/2 prior, which every method knows. In each
round a method has `--seconds` to draw its samples. All then use the same maximiser.
"""

import argparse
import json
import math
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import Tensor

import linlap
from linlap.gp.matrix import cross
from linlap.gp.prior import draw_prior
from linlap.gp.thompson import maximise, uniform

from benchmarks.gp import peers

METHODS = ["cg", "dual", "sgd", "GPyTorch CG", "SVGP", "random"]
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--start", type=int, default=6000, help="random points before the first round")
parser.add_argument("--batch", type=int, default=32)
parser.add_argument("--rounds", type=int, default=4)
parser.add_argument("--seeds", type=int, default=5)
parser.add_argument("--seconds", type=float, default=3.0)
parser.add_argument("--methods", nargs="+", default=METHODS, choices=METHODS)
parser.add_argument("--results", type=Path, default=Path("thompson.json"), help="kept between runs")
parser.add_argument("--out", default="thompson.png")
args = parser.parse_args()
warnings.simplefilter("ignore", linlap.ConvergenceWarning)  # the budget is the point
torch.set_grad_enabled(False)
BOX, NOISE = torch.tensor([[0.0, 1.0]] * 8), 0.01
kernel = linlap.kernels.Matern32(lengthscale=0.3, signal_std=1.0)


def peer_samples(method: str, x: Tensor, y: Tensor) -> Callable[[Tensor, slice], Tensor]:
    """Matheron's rule, through all the data for CG and through the inducing points for SVGP."""
    end = time.monotonic() + args.seconds
    prior = draw_prior(kernel, x, args.batch, int(torch.randint(2**31, ())))
    if method == "GPyTorch CG":
        targets = y - prior(x) - NOISE * torch.randn(args.batch, len(x))
        weights = peers.conjugate_gradients(
            kernel, x, targets, NOISE**2, lambda _: time.monotonic() < end
        )[0].float()
    else:
        model = peers.SVGP(kernel, x, 512).fit(x, y, NOISE**2, args.seconds)
        x = model.variational_strategy.inducing_points.detach()
        values, x = model(x).sample(torch.Size([args.batch])), x.float()
        gram = kernel(x.double(), x.double()) + 1e-6 * torch.eye(len(x))
        weights = torch.linalg.solve(gram, (values - prior(x)).T.double()).T.float()
    return lambda points, which: prior(points, which) + cross(kernel, weights[which], x, points)


def run(method: str, seed: int) -> list[float]:
    """Return the highest true value so far, at the start and after each round."""
    torch.manual_seed(seed)
    generator = torch.Generator().manual_seed(seed)
    truth = draw_prior(kernel, BOX.T, 1, 10**6 + seed)
    options = {"solver": method, "max_minutes": args.seconds / 60} if method in METHODS[:3] else {}
    search = linlap.gp.Thompson(BOX, kernel, noise_std=NOISE, prior_mean=0.0, seed=seed, **options)
    x, highest = uniform(BOX, args.start, generator), [-math.inf]
    while True:
        values = truth(x)[0]
        search.tell(x, values + NOISE * torch.randn(len(x), generator=generator))
        highest.append(max(highest[-1], float(values.max())))
        if len(highest) > args.rounds + 1:
            return highest[1:]
        if options:
            x = search.ask(args.batch)
        elif method == "random":
            x = uniform(BOX, args.batch, generator)
        else:
            functions = peer_samples(method, search.x, search.y)
            x = maximise(functions, args.batch, BOX, search.x[search.y.topk(64).indices], generator)


results = json.loads(args.results.read_text()) if args.results.exists() else {}
for seed in range(args.seeds):
    for method in args.methods:
        if len(results.setdefault(method, [])) == seed:
            start = time.monotonic()
            results[method].append([*run(method, seed), (time.monotonic() - start) / args.rounds])
            args.results.write_text(json.dumps(results))

figure = Figure(figsize=(5, 3.4), layout="constrained")
axes = figure.add_subplot(xlabel="round", ylabel="gain in the highest value found")
for method, runs in results.items():
    highest, seconds = torch.tensor(runs).tensor_split([-1], dim=1)
    gains = highest - highest[:, :1]
    mean, error = gains.mean(0), gains.std(0) / math.sqrt(len(gains))
    axes.errorbar(range(len(mean)), mean, error, label=method)
    print(f"{method:12} gain {mean[-1]:.2f} +- {error[-1]:.2f}; {seconds.mean():.1f} s a round")
axes.legend(frameon=False, fontsize=8)
figure.savefig(args.out, dpi=80)
