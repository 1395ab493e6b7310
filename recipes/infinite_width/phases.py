"""The phase diagram: with depth, good accuracy narrows to the line between order and chaos.

python recipes/infinite_width/phases.py --data data
"""

import math

import torch
from matplotlib.figure import Figure

from linlap import gp, kernels

import images

parser = images.parser(__doc__, "nngp_phases.png")
parser.add_argument("--size", type=int, default=300)
parser.add_argument("--grid", type=int, default=12)
parser.add_argument("--depths", type=int, nargs="+", default=[3, 30, 150])
args = parser.parse_args()

x, labels = images.load(args.data, "mnist", "train", slice(args.size))
x_test, labels_test = images.load(args.data, "mnist", "test", slice(1000))
weights = torch.linspace(0.5, 6, args.grid).tolist()
biases = torch.linspace(0.05, 1.5, args.grid // 2).tolist()
critical = [kernels.critical_weight_variance("tanh", bias) for bias in biases]


def accuracy(depth: int, weight: float, bias: float) -> float:
    kernel = kernels.NNGP(depth, "tanh", weight, bias)
    try:
        posterior = gp.fit(
            kernel, x, gp.class_targets(labels), noise_std=1e-2, n_samples=2, progress=False
        )
    except ValueError:  # the kernel has lost its inputs to rounding
        return math.nan
    return images.accuracy(posterior.mean(x_test), labels_test)


figure = Figure(figsize=(3.2 * len(args.depths), 2.8), layout="constrained")
for depth, axes in zip(
    args.depths, figure.subplots(1, len(args.depths), squeeze=False)[0], strict=True
):
    table = torch.tensor([[accuracy(depth, weight, bias) for weight in weights] for bias in biases])
    mesh = axes.pcolormesh(weights, biases, table, vmin=0.1, vmax=0.9)
    axes.plot(critical, biases, "r--")
    axes.set(title=f"depth {depth}", xlabel="weight variance", ylabel="bias variance")
    table = table.nan_to_num()
    good = table > table.max() - 0.03
    distances = (torch.tensor(weights) - torch.tensor(critical)[:, None]).abs()
    print(
        f"depth {depth}: best {table.max():.3f}; {good.float().mean():.0%} of the plane is within "
        f"3 points of it, at a mean distance of {distances[good].mean():.2f} from the line"
    )
figure.colorbar(mesh, label="accuracy (white: refused)")
figure.savefig(args.out, dpi=80)
