"""Small networks for zoo.py, trained in ordinary ways: too long, too briefly, and about right."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from sklearn import datasets
from torch import Tensor, nn
from torch.nn import functional as F

Pair = tuple[Tensor, Tensor]
Data = tuple[Pair, Pair, Tensor | None]  # training, held-out and unfamiliar examples


@dataclass(frozen=True)
class Entry:
    data: Callable[[Path, str], Data]  # from the folder, and "validation" or "test"
    network: Callable[[], nn.Module]
    epochs: int
    decay: float = 0.0
    smoothing: float = 0.0
    weights: str | None = None
    rate: float = 0.01  # of learning, at its peak

    def train(self, x: Tensor, y: Tensor) -> nn.Module:
        torch.manual_seed(1)
        model = self.network()
        optimiser = torch.optim.AdamW(model.parameters(), weight_decay=self.decay)
        steps = self.epochs * len(x.split(50))
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, self.rate, total_steps=steps)
        for _ in range(self.epochs):
            for batch in torch.randperm(len(x)).split(50):
                optimiser.zero_grad()
                outputs, targets = model(x[batch]), y[batch]
                if y.is_floating_point():
                    F.mse_loss(outputs, targets).backward()
                else:
                    F.cross_entropy(outputs, targets, label_smoothing=self.smoothing).backward()
                optimiser.step()
                schedule.step()
        return model.eval()


def _table(x: np.ndarray, y: np.ndarray, size: int, split: str) -> Data:
    order = np.random.default_rng(7).permutation(len(x))
    train, held = order[:size], order[size:][split == "test" :: 2][:2000]
    inputs = torch.tensor((x - x[train].mean(0)) / (x[train].std(0) + 0.01 * x.std())).float()
    if y.dtype.kind == "f":
        y = ((y - y[train].mean()) / y[train].std()).astype("float32")[:, None]
    targets = torch.tensor(y)
    return (inputs[train], targets[train]), (inputs[held], targets[held]), None


def bundled(name: str, size: int) -> Callable[[Path, str], Data]:
    load = getattr(datasets, f"load_{name}")
    return lambda _, split: _table(*load(return_X_y=True), size, split)


def uci(name: str, size: int, classes: int = 0) -> Callable[[Path, str], Data]:
    """With `classes`, the target is cut at its quantiles, which gives labels that overlap."""

    def read(folder: Path, split: str) -> Data:
        rows = np.loadtxt(folder / "uci" / name / "data.csv.gz", delimiter=",")
        y = rows[:, -1]
        if classes:
            y = np.digitize(y, np.quantile(y, np.linspace(0, 1, classes + 1)[1:-1]))
        return _table(rows[:, :-1], y, size, split)

    return read


def _images(folder: Path, name: str, split: str, rows: slice) -> Pair:
    with np.load(folder / name / f"{split}.npz") as arrays:
        x, y = torch.tensor(arrays["x"][rows]).float() / 255, torch.tensor(arrays["y"][rows])
    grey = x.mean(-1) if x.ndim == 4 else x
    return F.adaptive_avg_pool2d(grey[:, None], 12), y.long()


def mnist(size: int) -> Callable[[Path, str], Data]:
    def read(folder: Path, split: str) -> Data:
        held = ("test", slice(-2000, None)) if split == "test" else ("train", slice(-2000, None))
        train = _images(folder, "mnist", "train", slice(20_000, 20_000 + size))
        photographs = _images(folder, "cifar100", "train", slice(500))[0]
        return train, _images(folder, "mnist", *held), photographs

    return read


def mlp(*widths: int, dropout: float = 0.0, activation: type[nn.Module] = nn.ReLU) -> nn.Module:
    layers: list[nn.Module] = [nn.Flatten(), nn.Linear(*widths[:2])]
    for inputs, outputs in pairwise(widths[1:]):
        layers += [activation(), nn.Dropout(dropout), nn.Linear(inputs, outputs)]
    return nn.Sequential(*layers)


def cnn(norm: type[nn.Module] = nn.Identity) -> nn.Module:
    first = [nn.Conv2d(1, 12, 3), norm(12), nn.ReLU()]
    second = [nn.Conv2d(12, 12, 3, stride=2), norm(12), nn.ReLU()]
    return nn.Sequential(*first, *second, mlp(192, 24, 10))


CLASSIFIERS = {
    "cancer, MLP": Entry(bundled("breast_cancer", 200), lambda: mlp(30, 24, 2), 60),
    "digits, MLP": Entry(bundled("digits", 500), lambda: mlp(64, 32, 32, 10), 50),
    "digits, dropout": Entry(bundled("digits", 500), lambda: mlp(64, 48, 10, dropout=0.3), 60),
    "protein in 4 classes, MLP": Entry(uci("protein", 2000, 4), lambda: mlp(9, 48, 48, 4), 60),
    "elevators in 3 classes, tanh": Entry(
        uci("elevators", 1000, 3), lambda: mlp(18, 32, 3, activation=nn.Tanh), 30, 0.05
    ),
    # At this rate it ends underconfident with few errors, which is where the default loses.
    "bike in 4 classes, tanh": Entry(
        uci("bike", 1500, 4), lambda: mlp(17, 32, 32, 4, activation=nn.Tanh), 80, rate=0.003
    ),
    "MNIST, MLP": Entry(mnist(2000), lambda: mlp(144, 32, 10), 30, 0.01),
    "MNIST, CNN, memorised": Entry(mnist(1000), cnn, 80),
    "MNIST, CNN, 5 epochs": Entry(mnist(2000), cnn, 5),
    "MNIST, BatchNorm, decay": Entry(mnist(1000), lambda: cnn(nn.BatchNorm2d), 25, 0.3),
    "MNIST, label smoothing": Entry(mnist(1000), cnn, 25, smoothing=0.1),
    "MNIST, last layer": Entry(mnist(1000), cnn, 80, weights="last_layer"),
}
REGRESSORS = {
    "protein": Entry(uci("protein", 2000), lambda: mlp(9, 32, 32, 1), 50),
    "keggdirected": Entry(uci("keggdirected", 2000), lambda: mlp(20, 32, 1), 50),
    "bike, tanh": Entry(uci("bike", 1000), lambda: mlp(17, 32, 1, activation=nn.Tanh), 60),
    "pol": Entry(uci("pol", 1500), lambda: mlp(26, 20, 20, 1), 60),
}
