"""The default call on small networks, with no held-out labels, beside the plain network.

    python -m benchmarks.predictions.zoo --data data

`--data` holds mnist/ and cifar100/ as train.npz and test.npz, and uci/ as for gp/uci.py. Changes to
the predictive rule are judged on `--split validation`, and only the result on the test split.
"""

import argparse
import math
import time
from pathlib import Path
from statistics import geometric_mean

from scipy.optimize import minimize_scalar
from torch import Tensor
from torch.nn import functional as F

import linlap
from linlap import robustness

from benchmarks.predictions.zoo_networks import CLASSIFIERS, REGRESSORS, Entry

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", type=Path, default=Path("data"))
parser.add_argument("--split", choices=["validation", "test"], default="test")
parser.add_argument("--share", type=float, default=1.0, help="of the training data to fit on")
args = parser.parse_args()


def run(entry: Entry, likelihood: str) -> tuple[linlap.Posterior, Tensor, Tensor, Tensor, str]:
    """Return the posterior, the held-out pair, the unfamiliar inputs, and how the fit went."""
    train, held_out, unfamiliar = entry.data(args.data, args.split)
    model, start = entry.train(*train), time.process_time()
    given = tuple(part[: round(args.share * len(part))] for part in train)
    posterior = linlap.fit(model, given, likelihood, weights=entry.weights, progress=False)
    ending = f"{time.process_time() - start:.0f}"
    return posterior, *held_out, unfamiliar, ending if posterior.converged else "not converged"


def show(*cells: object) -> None:
    print("| " + " | ".join(f"{c:.3f}" if isinstance(c, float) else str(c) for c in cells) + " |")


def best_scaled_nll(logits: Tensor, y: Tensor) -> float:
    return minimize_scalar(lambda t: float(F.cross_entropy(logits / t, y)), bounds=(0.2, 10)).fun


show("", "Plain NLL", "linlap", "Paper's rule", "Best T", "Accuracy", "AUROC", "Plain's", "Fit, s")
table = []
for name, entry in CLASSIFIERS.items():
    posterior, x, y, unfamiliar, ending = run(entry, "classification")
    found = posterior.predict(x)
    paper = linlap.Prediction(found.mean, found.deviations, found.likelihood)
    plain, *losses = (-float(p.log_prob(y).mean()) for p in (found.plain(), found, paper))
    table.append([loss / plain for loss in (*losses, best_scaled_nll(found.mean, y))])
    right = [(scores.argmax(1) == y).float().mean() for scores in (found.probs, found.mean)]
    areas = ["", ""]
    if unfamiliar is not None:
        detections = robustness.out_of_distribution(found, posterior.predict(unfamiliar))
        areas = [float(detections[signal].auroc) for signal in ("linlap", "plain")]
    show(name, plain, *table[-1], f"{100 * (right[0] - right[1]):+.1f}", *areas, ending)
show("Geometric mean", "", *map(geometric_mean, zip(*table, strict=True)), *[""] * 4)

print()
show("", "Coverage of 90%", "NLL", "NLL, best constant noise", "Fit, s")
for name, entry in REGRESSORS.items():
    posterior, x, y, _, ending = run(entry, "regression")
    scores = linlap.metrics.score(posterior.predict(x), y).linlap
    best = math.log(2 * math.pi * math.e * scores["rmse"] ** 2) / 2
    show(name, float(scores["coverage"]), float(scores["nll"]), best, ending)
