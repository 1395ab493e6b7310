"""A Gaussian process on very many points, in memory that is linear in their number.

    python recipes/gp_large.py --size 200000
    python recipes/gp_large.py --size 2000000 --solver sgd --samples 16 --steps 5
    python recipes/gp_large.py --data houseelectric/data.csv.gz --minutes 600

Without `--data` the table is synthetic, with the 11 inputs of HouseElectric. A real file has no
header, and the target last. The hyper-parameters are learnt from the marginal likelihood.
"""

import argparse
import resource
import time

import numpy as np
import torch

import linlap
from linlap.gp.problem import block_size

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", help="a CSV file of numbers")
parser.add_argument("--size", type=int, default=200_000, help="of the synthetic training set")
parser.add_argument("--solver", default="auto")
parser.add_argument("--samples", type=int, default=64)
parser.add_argument("--minutes", type=float)
parser.add_argument("--steps", type=int, help="only time this many steps of sgd or dual")
args = parser.parse_args()

torch.manual_seed(0)
if args.data:
    table = torch.from_numpy(np.loadtxt(args.data, delimiter=","))
    table = ((table - table.mean(0)) / table.std(0).clamp(min=1e-12)).float()
    table = table[torch.randperm(len(table))]
    x, y = table[:, :-1], table[:, -1]
else:
    # Correlated readings of five hidden causes, and a target that depends on some of them.
    causes = torch.randn(args.size + 5000, 5)
    x = (causes @ torch.randn(5, 11) / 2).tanh() + 0.02 * torch.randn(len(causes), 11)
    y = (3 * x[:, 0] + 2 * x[:, 1] * x[:, 2]).sin() + x[:, 3].abs() + x[:, 4] * x[:, 5]
    y += 0.1 * torch.randn(len(y))
held_out = min(5000, len(x) // 10) if args.data else 5000
(x_test, x), (y_test, y) = x.tensor_split([held_out]), y.tensor_split([held_out])


def fit(kernel: linlap.kernels.Kernel, **options: object) -> tuple[linlap.gp.Posterior, float]:
    start = time.process_time()
    posterior = linlap.gp.fit(kernel, x, y, n_samples=args.samples, solver=args.solver, **options)
    return posterior, time.process_time() - start


if args.steps:
    # The difference of two runs leaves out the set-up.
    kernel = linlap.kernels.Matern32(2.0, 1.0)
    rows = 512 if args.solver == "sgd" else block_size(len(x))
    step = rows / len(x)
    short = fit(kernel, noise_std=0.1, max_passes=step / 2)[1]
    posterior, seconds = fit(kernel, noise_std=0.1, max_passes=(args.steps + 0.5) * step)
    each = (seconds - short) / args.steps
    print(f"set-up and two steps {short:.0f} s; then {each:.1f} s for a step of {rows} rows")
else:
    posterior, seconds = fit(linlap.kernels.Matern32(), max_minutes=args.minutes)
    print(f"{seconds:.0f} s CPU, {posterior.passes:.1f} passes, noise {posterior.noise_std:.3f}")
scores = linlap.metrics.score(posterior.predict(x_test[:2000]), y_test[:2000]).linlap
print(posterior, *(f"{name} {scores[name]}" for name in ("rmse", "nll", "coverage")), sep="\n")
print(f"peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.2f} GiB")
