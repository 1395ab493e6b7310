"""Conformal sets and intervals at 90%, beside MAPIE's on the plain network.

    python -m benchmarks.predictions.conformal --data data --stored out/comparison

The regressions are zoo_networks.py's. CIFAR-100's predictions are those that comparison.py stored.
Both methods get the same held-out half, in ten random splits. The hardest tenth is the inputs
furthest from the training set, or the images of which the plain network is least sure.
"""

import argparse
import warnings
from pathlib import Path

import numpy as np
import torch
from mapie.classification import SplitConformalClassifier
from mapie.regression import SplitConformalRegressor
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from torch import Tensor

import linlap
from linlap import Prediction, models
from linlap.calibration import tuning

from benchmarks.cifar.stored import Stored
from benchmarks.predictions.zoo_networks import REGRESSORS

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", type=Path, default=Path("data"))
parser.add_argument("--stored", type=Path, help="comparison.py's --out, after 10,000 images")
parser.add_argument("--splits", type=int, default=10)
args = parser.parse_args()
warnings.filterwarnings("ignore", module="mapie")


class Outputs(BaseEstimator):
    """MAPIE's view of the plain network: its inputs are the network's outputs."""

    fitted_ = True

    def fit(self, x: np.ndarray, y: np.ndarray) -> "Outputs":
        return self


class Values(RegressorMixin, Outputs):
    def predict(self, x: np.ndarray) -> np.ndarray:
        return x[:, 0]


class Classes(ClassifierMixin, Outputs):
    classes_ = np.arange(100)

    def predict_proba(self, x: np.ndarray) -> np.ndarray:
        return torch.tensor(x).double().softmax(1).numpy()

    def predict(self, x: np.ndarray) -> np.ndarray:
        return x.argmax(1)


def regions(known: Prediction, y: Tensor, new: list[Prediction]) -> dict[str, list[Tensor]]:
    """Return each method's sets, or intervals as (examples, 2), for each of the new predictions."""
    tuned = tuning.calibrate([(known, y)])  # what posterior.calibrate does
    ours = list(map(tuned.of, new))
    if y.is_floating_point():
        peer = SplitConformalRegressor(Values(), 0.9).conformalize(
            known.mean.double().numpy(), y[:, 0].double().numpy()
        )
        found = [torch.cat(p.interval(0.9, conformal=True), dim=1) for p in ours]
        theirs = [peer.predict_interval(p.mean.numpy())[1] for p in new]
    else:
        peer = SplitConformalClassifier(Classes(), 0.9).conformalize(known.mean.numpy(), y.numpy())
        found = [p.sets(0.9) for p in ours]
        theirs = [peer.predict_set(p.mean.numpy())[1] for p in new]
    return {"linlap": found, "MAPIE": [torch.tensor(region[..., 0]) for region in theirs]}


def covered(region: Tensor, y: Tensor) -> Tensor:
    if y.is_floating_point():
        return ((region[:, :1] <= y) & (y <= region[:, 1:]))[:, 0].float()
    return region.gather(1, y[:, None])[:, 0].float()


def compare(name: str, clean: Prediction, shifted: Prediction, y: Tensor, hardness: Tensor) -> None:
    """`shifted` is for the first examples."""
    rows: dict[str, list[list[float]]] = {"linlap": [], "MAPIE": []}
    for split in range(args.splits):
        known, new = torch.randperm(len(y), generator=torch.Generator().manual_seed(split)).chunk(2)
        moved, hardest = new[new < len(shifted)], hardness[new].topk(len(new) // 10).indices
        found = regions(clean[known], y[known], [clean[new], shifted[moved]])
        for method, (region, under_shift) in found.items():
            size = region.diff() if y.is_floating_point() else region.sum(1).float()
            hits = covered(region, y[new])
            values = hits, size, hits[hardest], covered(under_shift, y[moved])
            rows[method].append([float(value.mean()) for value in values])
    for method, table in rows.items():
        print(f"| {name} | {method} |", *(f"{v:.3f} |" for v in np.mean(table, 0)), flush=True)


print("| | | Coverage | Mean size | Hardest tenth | Under shift |")
for name in ("protein", "keggdirected"):
    train, (x, y), _ = REGRESSORS[name].data(args.data, "test")
    posterior = linlap.fit(REGRESSORS[name].train(*train), train, "regression", progress=False)
    distance = torch.cdist(x, train[0]).topk(10, largest=False).values.mean(1)
    shifted = posterior.predict(x + 0.1 * torch.randn_like(x))
    compare(name, posterior.predict(x), shifted, y, distance)
if args.stored:
    stored = Stored(args.stored / "linlap", lambda: parser.error("run comparison.py first"))
    x, y = models.cifar_data(args.data / "cifar100", "test")
    clean = stored("scored", x)
    compare("CIFAR-100", clean, stored("noise", x[:500]), y, -clean.plain().probs.amax(1))
