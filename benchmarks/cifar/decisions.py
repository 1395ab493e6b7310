"""Decisions with a guarantee, beside those from the plain network's scores.

    python -m benchmarks.cifar.decisions --classes 10 --stored out/comparison/linlap

It reports the share accepted and the coverage by class for a CIFAR network, from the predictions
that comparison.py stored. It calibrates on half of the test images, and scores the others.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from linlap.calibration import tuning
from linlap.likelihoods.base import TargetDistribution
from linlap.likelihoods.decisions import ERROR, LEVEL, HeldOut

from benchmarks.cifar import resnets
from benchmarks.cifar.stored import Stored, incomplete

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", type=Path, help="by default data/cifar100 or data/cifar10")
parser.add_argument("--stored", type=Path, default=Path("out/comparison/linlap"))
parser.add_argument("--classes", type=int, choices=[10, 100], default=100)
parser.add_argument("--scored", type=int, default=10_000, help="as comparison.py had it")
parser.add_argument("--splits", type=int, default=3, help="of the CIFAR test images")
args = parser.parse_args()
torch.manual_seed(0)
REDRAWS = 100  # for each split, of the examples that set the threshold of `accepted`


def show(*cells: object) -> None:
    texts = (f"{cell:.3f}" if isinstance(cell, float) else str(cell) for cell in cells)
    print("| " + " | ".join(texts) + " |", flush=True)


def mean(values: Tensor) -> float:
    return float(values.double().mean())


def answering(held_out: HeldOut, new: TargetDistribution, y: Tensor) -> np.ndarray:
    """Return the share accepted and its error. Any of the examples that did not tune may test."""
    kept, trials, table = held_out.scores["answers"], held_out.scores["trials"], []
    pool = torch.cat([kept, new.held_out_scores(y, 0)["answers"]])
    for seed in range(REDRAWS):
        order = torch.randperm(len(pool), generator=torch.Generator().manual_seed(seed))
        answers, others = pool[order].tensor_split([len(kept)])
        accepted = others[:, 0] > HeldOut({"answers": answers, "trials": trials}).confidence(ERROR)
        table.append([mean(accepted), mean(others[:, 1] * accepted)])
    share, wrong = np.mean(table, axis=0)
    return np.array([share, wrong / share if share else 0.0])


def covering(sets: Tensor, y: Tensor) -> np.ndarray:
    """Return the sets' mean size, and then each class's coverage."""
    return np.r_[mean(sets.sum(1)), y.bincount(sets[range(len(y)), y].double()) / y.bincount()]


def cifar() -> None:
    stored, y = Stored(args.stored, incomplete), resnets.images(args, "test", args.scored)[1]
    whole = stored("scored", y)  # which only counts the images, if it has their predictions
    answers, coverages = [], []
    for _ in range(args.splits):
        held, new = torch.randperm(len(y)).chunk(2)
        tuned = tuning.calibrate([(whole[held], y[held])])  # what posterior.calibrate does
        ours, kept = tuned.of(whole[new]).distribution, HeldOut(tuned.scores)
        # The plain network gets the same test, on the same two halves.
        halves = tuning.halves([(whole[held].plain(), y[held])])
        plain = HeldOut.of(*([(p.distribution, labels) for p, labels in half] for half in halves))
        methods = (kept, ours), (plain, whole[new].plain().distribution)
        answers.append(np.concatenate([answering(*method, y[new]) for method in methods]))
        limits = kept.conformal(LEVEL), kept.by_class(LEVEL)
        coverages.append([covering(ours.sets(limit), y[new]) for limit in limits])
    name = f"CIFAR-{args.classes}"
    show("", "Accepted", "Their error", "Accepted by top probability", "Their error")
    show(name, *np.mean(answers, axis=0))
    show("", "Worst class", "Size", "Worst class, by class", "Size, by class")
    show(name, *(cell for row in np.mean(coverages, axis=0) for cell in (row[1:].min(), row[0])))


cifar()
