"""A Gaussian process on very many points, in memory that is linear in their number.

    python recipes/gp_large.py
    python recipes/gp_large.py --size 2000000    # an hour, in 6 GiB
    python recipes/gp_large.py --data houseelectric/data.csv.gz --minutes 600

Without `--data` the table is synthetic, with the 11 inputs of HouseElectric. A real file has no
header, and the target last. The hyper-parameters are learnt from the marginal likelihood.
"""

import argparse
import time
import warnings

import numpy as np
import torch

import linlap

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", help="a CSV file of numbers")
parser.add_argument("--size", type=int, default=20_000, help="of the synthetic training set")
parser.add_argument("--solver", default="auto")
parser.add_argument("--samples", type=int, default=64)
parser.add_argument("--minutes", type=float, default=60, help="for the solver")
parser.add_argument("--device", default="cpu")
args = parser.parse_args()

torch.manual_seed(0)
if args.data:
    table = torch.from_numpy(np.loadtxt(args.data, delimiter=","))
    table = ((table - table.mean(0)) / table.std(0).clamp(min=1e-12)).float()
    table = table[torch.randperm(len(table))]
    x, y = table[:, :-1], table[:, -1]
else:
    # Correlated readings of five hidden causes, and a target that depends on some of them.
    causes = torch.randn(args.size + args.size // 100 + 100, 5)
    x = (causes @ torch.randn(5, 11) / 2).tanh() + 0.02 * torch.randn(len(causes), 11)
    y = (3 * x[:, 0] + 2 * x[:, 1] * x[:, 2]).sin() + x[:, 3].abs() + x[:, 4] * x[:, 5]
    y += 0.1 * torch.randn(len(y))
held_out = min(20_000, len(x) // 10) if args.data else len(x) - args.size
x, y = x.to(args.device), y.to(args.device)
(x_test, x), (y_test, y) = x.tensor_split([held_out]), y.tensor_split([held_out])

start = time.perf_counter()
with warnings.catch_warnings(action="ignore"):  # this fit only learns the hyper-parameters
    learnt = linlap.gp.fit(linlap.kernels.Matern32(), x, y, n_samples=2, max_passes=1e-9)
kernel, noise_std = learnt.kernel, learnt.noise_std
print(f"learnt in {time.perf_counter() - start:.0f} s: {kernel}, noise {noise_std:.4f}", flush=True)

start = time.perf_counter()
options = {"solver": args.solver, "n_samples": args.samples, "max_minutes": args.minutes}
posterior = linlap.gp.fit(kernel, x, y, noise_std=noise_std, **options)
scores = linlap.metrics.score(posterior.predict(x_test), y_test).linlap
seconds = time.perf_counter() - start
print(f"{posterior}: {posterior.passes:.2f} passes, {seconds:.0f} s with the predictions")
print(*(f"  {name} {scores[name]:.4f}" for name in ("rmse", "nll", "coverage")), flush=True)
