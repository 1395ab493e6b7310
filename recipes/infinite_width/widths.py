"""Trained networks against the NNGP: on MNIST as they widen, and on a parabola as data grows.

python recipes/infinite_width/widths.py --data data
"""

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

from linlap import gp
from linlap.kernels import NNGP, Constant

import images

parser = images.parser(__doc__, "nngp_widths.png")
parser.add_argument("--widths", type=int, nargs="+", default=[8, 32, 128, 512, 2048])
parser.add_argument("--steps", type=int, default=1500)
args = parser.parse_args()
figure = Figure(figsize=(8, 3), layout="constrained")
left, right = figure.subplots(1, 2)


def trained(x: Tensor, y: Tensor, width: int, rate: float) -> nn.Module:
    """Return a ReLU network with one hidden layer, fitted to the squared error by AdamW."""
    model = nn.Sequential(nn.Linear(x.shape[1], width), nn.ReLU(), nn.Linear(width, y.shape[1]))
    optimiser = torch.optim.AdamW(model.parameters(), rate, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, rate, args.steps)
    for _ in range(args.steps):
        batch = torch.randperm(len(x))[:100]
        optimiser.zero_grad()
        nn.functional.mse_loss(model(x[batch].float()), y[batch].float()).backward()
        optimiser.step()
        schedule.step()
    return model.double().requires_grad_(False)


torch.manual_seed(0)
x, labels = images.load(args.data, "mnist", "train", slice(1000))
x_test, labels_test = images.load(args.data, "mnist", "test")
targets = gp.class_targets(labels)
limit = gp.fit(NNGP(depth=1), x, targets, noise_std=1e-3, progress=False).mean(x_test)
print(f"NNGP: accuracy {images.accuracy(limit, labels_test):.4f}")
scores = []
for width in args.widths:
    outputs = trained(x, targets, width, 1e-3)(x_test)
    scores.append(images.accuracy(outputs, labels_test))
    gap = (outputs - limit).square().mean().sqrt()
    print(f"width {width}: accuracy {scores[-1]:.4f}, RMS distance from the NNGP's mean {gap:.3f}")
left.semilogx(args.widths, scores, "o-", label="trained network")
left.axhline(images.accuracy(limit, labels_test), color="C1", label="NNGP")
left.set(title="MNIST, 1,000 images", xlabel="width", ylabel="test accuracy")
left.legend(frameon=False)

sizes, grid, errors = [4, 8, 16, 32, 64], torch.linspace(-3, 3, 301).double()[:, None], []
for size in sizes:
    x = torch.linspace(-3, 3, size).double()[:, None]
    # The constant learns the kernel's amplitude, and the noise is learnt beside it.
    process = gp.fit(Constant() * NNGP(1, "relu", 2.0, 2.0), x, x**2 + 2, progress=False)
    fits = (trained(x, x**2 + 2, 512, 1e-2)(grid), process.mean(grid))
    errors.append([float((fit - grid**2 - 2).square().mean().sqrt()) for fit in fits])
    print(f"x^2 + 2, {size} points: RMSE {errors[-1][0]:.2g} (network), {errors[-1][1]:.2g} (NNGP)")
right.loglog(sizes, errors, "o-")
right.minorticks_off()
right.set_xticks(sizes, map(str, sizes))
right.set(title="x² + 2 on [-3, 3]", xlabel="training points", ylabel="RMSE")
figure.savefig(args.out, dpi=80)
