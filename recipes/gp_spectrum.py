"""What SGD resolves first, and what that does to a Gaussian process's error bands.

python recipes/gp_spectrum.py --out gp_spectrum.png
"""

import argparse
import warnings

import torch
from matplotlib.figure import Figure

import linlap

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--size", type=int, default=2000)
parser.add_argument("--out", default="gp_spectrum.png")
args = parser.parse_args()
warnings.simplefilter("ignore", linlap.ConvergenceWarning)  # the solves are stopped on purpose

# Dense in the middle and sparse at the edges, which spreads the kernel's eigenvalues widely.
torch.manual_seed(0)
x = torch.randn(args.size, 1, dtype=torch.float64)
y = (2 * x[:, 0]).sin() + (5 * x[:, 0]).cos() + 0.1 * torch.randn(args.size)
kernel = linlap.kernels.Matern32(lengthscale=0.3, signal_std=1.0)


def fit(solver: str, **options: float) -> linlap.gp.Posterior:
    return linlap.gp.fit(kernel, x, y, noise_std=0.1, solver=solver, progress=False, **options)


figure = Figure(figsize=(10, 6), layout="constrained")
panels = figure.subplot_mosaic([["spectrum"] * 3, ["sgd", "cg", "exact"]])

# The mean's error along each eigenvector, in posterior standard deviations along it.
exact = fit("exact")
values, vectors = (part.flip(-1) for part in torch.linalg.eigh(kernel(x, x)))
values = values.clamp(min=1e-12)
spread = (values * 0.1**2 / (values + 0.1**2)).sqrt()
edges = torch.logspace(0, torch.tensor(len(x)).log10(), 30).round().long().unique()
print("passes   error along directions 1-10, 11-100, 101-300, the rest")
for passes in (2, 8, 100, 1000):
    sgd = fit("sgd", n_samples=2, max_passes=passes, tolerance=1e-9)
    errors = (sgd.mean(x) - exact.mean(x)) @ vectors / spread
    binned = [part.square().mean().sqrt() for part in errors.tensor_split(edges[:-1])]
    panels["spectrum"].loglog(edges, binned, label=f"{passes} passes")
    parts = errors.tensor_split([10, 100, 300])
    print(f"{passes:6}", *(f"{part.square().mean().sqrt():9.3f}" for part in parts))
panels["spectrum"].set(
    xlabel="eigenvector of K, largest first", ylabel="SGD's error / posterior std"
)
panels["spectrum"].legend(frameon=False)

grid = torch.linspace(-5, 5, 500, dtype=torch.float64)
reference = exact.predict(grid)
for solver, title in (("sgd", "SGD, 100 passes"), ("cg", "CG"), ("exact", "Cholesky")):
    posterior = fit(solver, max_passes=100)
    prediction, axes = posterior.predict(grid), panels[solver]
    axes.fill_between(grid, *prediction.interval(0.95), alpha=0.3)
    axes.plot(grid, prediction.mean)
    axes.plot(x, y, "k.", markersize=0.5)
    axes.set(title=title, ylim=(-3.5, 3.5))
    # Against the same samples solved exactly, so that Monte Carlo error cancels.
    ratio = prediction.deviations.norm(dim=0) / reference.deviations.norm(dim=0)
    print(
        f"{title}: {posterior.passes:.0f} passes; spread / exact {ratio.median():.3f} (median), "
        f"{ratio.max():.3f} (worst)"
    )
figure.savefig(args.out, dpi=80)
