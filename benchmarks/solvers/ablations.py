"""What three mechanisms of the dual solver gain on a whole fit, as in docs/contributing.md.

    python -m benchmarks.solvers.ablations

Each is timed on the kind of problem that it is for, with the same draws either way. linlap has no
switches for them, so this program replaces parts of it.
"""

import argparse
import math
from itertools import pairwise
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import linlap
from linlap import models
from linlap.laplace.ggn import dense_rows, factored_rows
from linlap.solvers.methods import deflation

from benchmarks.cifar import resnets
from benchmarks.timing import timed

parser = argparse.ArgumentParser(description=__doc__)
resnets.add_arguments(parser)
parser.add_argument("--points", type=int, default=8000, help="of the regression")
parser.add_argument("--images", type=int, default=200, help="for each classifier")
parser.add_argument("--width", type=int, default=1500, help="of the wide MLP")
args = parser.parse_args()


def mlp(x: Tensor, y: Tensor, widths: list[int], steps: int, rate: float) -> nn.Module:
    layers = [part for pair in pairwise(widths) for part in (nn.Linear(*pair), nn.ReLU())]
    model = nn.Sequential(*layers[:-1])
    optimiser = torch.optim.Adam(model.parameters(), rate, weight_decay=1e-4)
    loss = F.mse_loss if y.is_floating_point() else F.cross_entropy
    for batch in torch.randint(len(x), (steps, 128)):
        optimiser.zero_grad()
        loss(model(x[batch]), y[batch]).backward()
        optimiser.step()
    return model


def compare(title: str, without: Any, model: nn.Module, x: Tensor, y: Tensor) -> None:
    job = linlap.fit, model, (x, y), "regression" if y.is_floating_point() else "classification"
    usual, fast = timed(*job, n_samples=16, progress=False)
    with without:
        other, slow = timed(*job, n_samples=16, progress=False)
    passes = " | ".join(f"{posterior.history[-1].passes:.0f}" for posterior in (usual, other))
    print(f"| {title} | {slow / fast:.2f} | {passes} |", flush=True)


print("| Mechanism | Gain | Passes with it | Passes without it |\n|---|---|---|---|")
torch.manual_seed(0)
x = torch.randn(args.points, 8)
y = x[:, :1].sin() + x[:, 1:2] * x[:, 2:3] + 0.05 * torch.randn(len(x), 1)
model = mlp(x, y, [8, 56, 56, 1], 3000, 3e-3)
compare("Deflation", patch.object(deflation, "rank", lambda *_, **__: 0), model, x, y)

data = resnets.images(args, "train", args.images)
compare("Kept rows", patch.object(dense_rows, "_MOST_BYTES", 0), resnets.network(args), *data)

(x, y), _ = models.digits_data()
model = mlp(x.flatten(1), y, [64, args.width, args.width, 10], 60, 1e-3)
data = x[: args.images].flatten(1), y[: args.images]
compare("Factored rows", patch.object(factored_rows, "_LEAST_WEIGHTS", math.inf), model, *data)
