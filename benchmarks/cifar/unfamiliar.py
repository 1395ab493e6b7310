"""How well `unfamiliar` finds other images, beside the scores that cost nothing.

    python -m benchmarks.cifar.unfamiliar --checkpoint FILE --stored out/comparison/linlap
    python -m benchmarks.cifar.unfamiliar --zoo data

The first sets the other CIFAR set and MNIST against a CIFAR network's test images, and reads the
predictions that comparison.py stored. The second sets photographs against digits, for the image
networks of zoo.py. linlap is calibrated on some test images without their labels, and all scores
are judged on the others. The nearest neighbours and the Mahalanobis distance use the whole
training set, at the last layer's input.
"""

import argparse
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from sklearn.metrics import roc_auc_score
from torch import Tensor, nn
from torch.nn import functional as F

import linlap
from linlap import Prediction
from linlap.calibration import tuning
from linlap.likelihoods import ood

from benchmarks.cifar import resnets
from benchmarks.cifar.stored import Stored, incomplete
from benchmarks.predictions.zoo_networks import CLASSIFIERS

parser = argparse.ArgumentParser(description=__doc__)
resnets.add_arguments(parser)
parser.add_argument("--stored", type=Path, default=Path("out/comparison/linlap"))
parser.add_argument("--scored", type=int, default=10_000, help="as comparison.py had it")
parser.add_argument("--zoo", type=Path, help="the folder that zoo.py takes as --data")
args = parser.parse_args()
torch.manual_seed(0)
NEIGHBOUR = 10  # the one whose distance counts
COLUMNS = ["linlap", "Entropy", "Energy", "Neighbours", "Mahalanobis", "Flagged", "False alarms"]
Score = Callable[[Prediction], Tensor]


def show(*cells: object) -> None:
    texts = (f"{cell:.3f}" if isinstance(cell, float) else str(cell) for cell in cells)
    print("| " + " | ".join(texts) + " |", flush=True)


@torch.no_grad()
def free_scores(model: nn.Module, x: Tensor, y: Tensor) -> list[Score]:
    """Return the entropy, the energy and both distances, which need this training data."""
    last, parts = [layer for layer in model.modules() if isinstance(layer, nn.Linear)][-1], []
    with last.register_forward_pre_hook(lambda _, given: parts.append(given[0])):
        for batch in x.split(64):
            model(batch)
    known = F.normalize(torch.cat(parts))
    means = torch.stack([known[y == label].mean(0) for label in range(int(y.max()) + 1)])
    variances, directions = torch.linalg.eigh((known - means[y]).double().T.cov())
    whitening = (directions / variances.clamp(min=1e-6 * variances.max()).sqrt()).float()

    def neighbours(found: Prediction) -> Tensor:
        units = F.normalize(found.features).split(500)
        return torch.cat([-(part @ known.T).topk(NEIGHBOUR).values[:, -1] for part in units])

    return [
        lambda found: torch.distributions.Categorical(logits=found.mean.double()).entropy(),
        lambda found: -found.mean.logsumexp(1),
        neighbours,
        lambda found: torch.cdist(F.normalize(found.features) @ whitening, means @ whitening).amin(
            1
        ),
    ]


def detection(
    scores: list[Score], known: Prediction, strange: list[Prediction]
) -> list[list[float]]:
    """For each strange set: each score's AUROC, linlap's first, and the shares that it flags."""
    scores = [lambda found: ood.score(found.distribution, found.held_out.scores), *scores]
    usual, alarms, rows = [score(known) for score in scores], known.unfamiliar(), []
    for found in strange:
        labels = [0] * len(known) + [1] * len(found)
        both = (torch.cat([own, score(found)]) for own, score in zip(usual, scores, strict=True))
        shares = (float(flags.float().mean()) for flags in (found.unfamiliar(), alarms))
        rows.append([*(float(roc_auc_score(labels, values)) for values in both), *shares])
    return rows


def zoo() -> None:
    show("", *COLUMNS, "linlap, compressed")
    table = []
    for name, entry in CLASSIFIERS.items():
        if not name.startswith("MNIST"):
            continue
        train, (x, _), strange = entry.data(args.zoo, "test")
        model = entry.train(*train)
        full = linlap.fit(model, train, "classification", weights=entry.weights, progress=False)
        # MNIST's test images are in the order of their writers, so the halves must be random.
        (held, new), scores, found = torch.randperm(len(x)).chunk(2), free_scores(model, *train), []
        for posterior in (full, full.compressed(train, progress=False)):
            posterior.calibrate(x[held], progress=False)
            found += detection(scores, posterior.predict(x[new]), [posterior.predict(strange)])
        table.append([*found[0], found[1][0]])
        show(name, *table[-1])
    show("Mean", *np.mean(table, axis=0))


def cifar() -> None:
    stored, y = Stored(args.stored, incomplete), resnets.images(args, "test", args.scored)[1]
    whole, few = stored("scored", y), y[: max(len(y) // 20, 20)]  # which only count the images
    held, new = torch.randperm(len(y)).tensor_split([len(y) // 5])
    # What posterior.calibrate(inputs) does for `unfamiliar`.
    tuned = tuning.calibrate_unlabelled([(whole[held], y[held] * 0)], None)
    strange = [tuned.of(stored(name, few)) for name in ("unfamiliar", "digits")]
    scores = free_scores(resnets.network(args), *resnets.images(args, "train"))
    show("", *COLUMNS)
    rows = detection(scores, tuned.of(whole[new]), strange)
    for name, row in zip(("The other CIFAR", "MNIST"), rows, strict=True):
        show(name, *row)


if args.zoo:
    zoo()
else:
    cifar()
