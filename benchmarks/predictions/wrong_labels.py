"""Finding flipped labels by leave-one-out, beside the training loss and five-fold retraining.

    python -m benchmarks.predictions.wrong_labels --data data

`--data` holds cifar10/train.npz and mnist/train.npz. A tenth of the labels are moved to another
class at random. Each method scores every label, and the AUROC says how well it ranks those first.
"""

import argparse
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file
from sklearn.metrics import roc_auc_score
from torch import Tensor, nn
from torch.nn import functional as F

import linlap
from linlap import models

from benchmarks.timing import timed

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", type=Path, default=Path("data"))
parser.add_argument("--tasks", nargs="+", default=["head", "cnn"], choices=["head", "cnn"])
parser.add_argument("--first", type=int, default=0, help="the first image to use")
parser.add_argument("--images", type=int, default=2000)
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()
PART = slice(args.first, args.first + args.images)
FOLDS = 5
ZERO_LOSS = 0.005
STRONGER = 100  # than the tuned prior. The best of 1, 10 and 100 on other images, from 5,000 on


def features() -> tuple[Tensor, Tensor]:
    """CIFAR-10's images as the CIFAR-100 ResNet-20's last layer sees them."""
    x, y = models.cifar_data(args.data / "cifar10", "train", PART.stop, classes=10)
    network, found = models.resnet20().eval(), []
    network.load_state_dict(load_file("checkpoints/resnet20-cifar100.safetensors"))
    last = [layer for layer in network.modules() if isinstance(layer, nn.Linear)][-1]
    last.register_forward_pre_hook(lambda _, inputs: found.append(inputs[0]))
    with torch.no_grad():
        for batch in x[PART].split(50):
            network(batch)
    x = torch.cat(found)
    return (x - x.mean(0)) / x.std(), y[PART].long()


def mnist() -> tuple[Tensor, Tensor]:
    with np.load(args.data / "mnist" / "train.npz") as arrays:
        x, y = (torch.tensor(arrays[name][PART]) for name in "xy")
    return x.reshape(-1, 1, 28, 28) / 255, y.long()


def head(x: Tensor, y: Tensor) -> nn.Module:
    model = nn.Linear(x.shape[1], 10)
    optimiser = torch.optim.LBFGS(model.parameters(), max_iter=100, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimiser.zero_grad()
        value = F.cross_entropy(model(x), y) + model.weight.square().sum() / (2 * len(x))
        value.backward()
        return value

    optimiser.step(loss)
    return model


def cnn(x: Tensor, y: Tensor) -> nn.Module:
    """Train until every label is learnt, the wrong ones too."""
    body = nn.Conv2d(1, 8, 4, 3), nn.ReLU(), nn.Conv2d(8, 16, 3, 2), nn.ReLU(), nn.Flatten()
    model = nn.Sequential(*body, nn.Linear(256, 64), nn.ReLU(), nn.Linear(64, 10))
    optimiser, loss = torch.optim.Adam(model.parameters(), 0.005), np.inf
    while loss > ZERO_LOSS:
        loss = 0.0
        for rows in torch.randperm(len(x)).split(100):
            optimiser.zero_grad()
            (value := F.cross_entropy(model(x[rows]), y[rows])).backward()
            optimiser.step()
            loss += value.item() * len(rows) / len(x)
    return model


@torch.no_grad()
def losses(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    return F.cross_entropy(model(x).double(), y, reduction="none")


def retrained(train: Callable[[Tensor, Tensor], nn.Module], x: Tensor, y: Tensor) -> Tensor:
    found, folds = torch.zeros(len(x)).double(), torch.randperm(len(x)) % FOLDS
    for fold in range(FOLDS):
        held = folds == fold
        found[held] = losses(train(x[~held], y[~held]), x[held], y[held])
    return found


def report(
    model: nn.Module, data: tuple[Tensor, Tensor], flipped: Tensor, unit: float, **options: object
) -> linlap.Posterior:
    posterior, fit = timed(linlap.fit, model, data, "classification", progress=False, **options)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        found, seconds = timed(posterior.leave_one_out, data, progress=False)
    prediction = timed(posterior.predict, data[0], progress=False)[1]
    print(
        f"  leave-one-out {options}, solver {posterior.solver}: "
        f"AUROC {roc_auc_score(flipped, -found.log_prob(data[1])):.3f}, "
        f"cost {seconds / prediction:.1f} predictions or {seconds / fit:.2f} fits, "
        f"with the fit {(fit + seconds) / unit:.2f} of five-fold's",
        *(f"\n    {warning.message}" for warning in caught),
        flush=True,
    )
    return posterior


TASKS = {
    "head": (features, head, [{}, {"solver": "dual"}]),
    "cnn": (mnist, cnn, [{}]),
}
for task in args.tasks:
    read, train, fits = TASKS[task]
    torch.manual_seed(args.seed)
    x, y = read()
    flipped = torch.randperm(len(y)) < len(y) // 10
    y = torch.where(flipped, (y + torch.randint_like(y, 1, 10)) % 10, y)
    model = train(x, y)
    plain, (folded, unit) = losses(model, x, y), timed(retrained, train, x, y)
    print(f"{task}: training loss {plain.mean():.4f}")
    print(f"  the training loss: AUROC {roc_auc_score(flipped, plain):.3f}")
    print(f"  five-fold retraining: AUROC {roc_auc_score(flipped, folded):.3f}", flush=True)
    for options in fits:
        posterior = report(model, (x, y), flipped, unit, **options)
    if task == "cnn":
        precision = round(STRONGER * posterior.prior_precision)
        report(model, (x, y), flipped, unit, prior_precision=precision)
