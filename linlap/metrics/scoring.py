"""Adding up a prediction's scores, batch by batch."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from linlap import joint
from linlap.arrays import as_tensor
from linlap.likelihoods.decisions import LEVEL, Guarantees, decide
from linlap.likelihoods.discrete import ClassDistribution
from linlap.metrics.evaluation import DECISIONS, Evaluation, Score, verdict
from linlap.prediction import Prediction

BINS = 15  # of equal width in confidence, for the calibration error
LEVELS = 20  # equal steps, at which the coverage of central intervals is counted


def score(prediction: Prediction, targets: Any, views: Sequence[Prediction] = ()) -> Evaluation:
    """Score one prediction. Each of `views` predicts the first few examples, seen another way."""
    scorer, targets = Scorer(), as_tensor(targets, prediction.columns)
    scorer.add(prediction, targets)
    if views:
        scorer.add_views(views, targets[: len(views[0])])
    return scorer.result()


class Scorer:
    """Takes predictions batch by batch, and keeps a few numbers for each example.

    With a `plain_temperature` it also scores the plain network at that temperature.
    """

    def __init__(self, plain_temperature: float | None = None) -> None:
        self._plain_temperature = plain_temperature
        self._thresholds: dict[str, Tensor] | None = None
        self._sums: dict[str, dict[str, list[Tensor]]] = defaultdict(lambda: defaultdict(list))
        self._tables: dict[str, dict[str, list[Tensor]]] = defaultdict(lambda: defaultdict(list))

    def _versions(self, prediction: Prediction) -> dict[str, Prediction]:
        versions = {"plain": prediction.plain(), "linlap": prediction}
        if self._plain_temperature is not None:
            versions["scaled"] = prediction.plain().adjusted(self._plain_temperature)
        return versions

    @torch.no_grad()
    def add(self, prediction: Prediction, targets: Tensor) -> None:
        if self._thresholds is None:
            self._thresholds = prediction.held_out.thresholds(prediction.likelihood, Guarantees())
        for column, version in self._versions(prediction).items():
            thresholds = self._thresholds if column == "linlap" else {}
            for name, values in _sums(version, targets, thresholds).items():
                self._sums[column][name].append(values)
        self.add_views([prediction], targets, "joint_ll")

    @torch.no_grad()
    def add_views(
        self, views: Sequence[Prediction], targets: Tensor, name: str = "views_ll"
    ) -> None:
        versions = [self._versions(view) for view in views]
        for column in versions[0]:
            rows = [view[column].log_prob_by_draw(targets).cpu() for view in versions]
            self._tables[name][column].append(torch.stack(rows, dim=1))

    def result(self) -> Evaluation:
        examples = {
            column: {name: torch.cat(parts) for name, parts in sums.items()}
            for column, sums in self._sums.items()
        }
        ours = examples["linlap"]
        scores = {column: _marginal_scores(sums) for column, sums in examples.items()}
        gains = {rival: _gains(ours, examples[rival]) for rival in examples if rival != "linlap"}
        scores["control"] = {}
        for name, parts in self._tables.items():
            tables = {column: torch.cat(rows) for column, rows in parts.items()}
            tables["control"] = joint.unshared(tables["linlap"])
            kappas = joint.KAPPAS[: len(tables["linlap"]) - 1]
            for column, table in tables.items():
                for kappa in kappas:
                    scores[column][f"{name}_{kappa}"] = Score(*joint.dyadic(table, kappa))
                if column in gains and kappas:
                    lead = joint.dyadic(tables["linlap"], kappas[-1], table)
                    gains[column][f"{name}_{kappas[-1]}"] = lead
        return Evaluation(
            scores["plain"],
            scores["linlap"],
            scores["control"],
            len(ours["count"]),
            {column: examples[column] for column in ("plain", "linlap")},
            scores.get("scaled", {}),
            {
                name: Score(*_mean(ours[f"conformal {name}"], ours["count"]))
                for name in ("coverage", "size")
                if f"conformal {name}" in ours
            },
            verdict(gains["plain"], gains.get("scaled", {})),
            _decision_scores(ours),
        )


def _sums(
    prediction: Prediction, targets: Tensor, thresholds: dict[str, Tensor]
) -> dict[str, Tensor]:
    distribution, size = prediction.distribution, len(prediction)
    targets = prediction.likelihood.align(prediction.mean, targets)
    values = distribution.scores(targets)
    observed = values["count"]
    if "conformal" in thresholds:
        found = distribution.conformal_results(thresholds["conformal"], targets)
        values |= {f"conformal {name}": value for name, value in found.items()}
    flags = decide(distribution, {name: x for name, x in thresholds.items() if name != "conformal"})
    if "accepted" in flags and isinstance(distribution, ClassDistribution):
        flags["accepted_error"] = flags["accepted"] * distribution.wrong(targets)
    # A decision about a whole example stands at each of its targets.
    values |= {name: x.view(*x.shape, *[1] * (observed.ndim - x.ndim)) for name, x in flags.items()}
    rows = {
        name: (value * observed).reshape(size, -1).cpu().double() for name, value in values.items()
    }
    sums = {name: row.sum(1) for name, row in rows.items()}
    if "confidence" in rows:
        bins = ((rows["confidence"] * BINS).ceil().long() - 1).clamp(0, BINS - 1)
        for name in ("count", "confidence", "accuracy"):
            sums[f"binned {name}"] = (
                rows[name].new_zeros(size, BINS).scatter_add_(1, bins, rows[name])
            )
    if "level" in rows:
        steps = (rows["level"] * LEVELS).long().clamp(0, LEVELS - 1)
        counts = rows["count"]
        sums["binned level"] = counts.new_zeros(size, LEVELS).scatter_add_(1, steps, counts)
    return sums


def _decision_scores(sums: dict[str, Tensor]) -> dict[str, Score]:
    found = {}
    for name in (name for name in DECISIONS if name in sums):
        among = sums["accepted" if name == "accepted_error" else "count"]
        if among.any():
            found[name] = Score(*_mean(sums[name], among))
    return found


def _mean(values: Tensor, counts: Tensor) -> tuple[float, float]:
    """Targets in one example are not independent, so the error is taken over examples."""
    value = values.sum() / counts.sum()
    return float(value), float((values - value * counts).norm() / counts.sum())


def _by_example(sums: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return each example's term of each marginal score. That of the RMSE is its square's."""
    if "confidence" not in sums:
        return {name: sums[name] for name in ("rmse", "nll", "coverage") if name in sums}
    gaps = sums["binned confidence"] - sums["binned accuracy"]
    terms = {name: sums[name] for name in ("accuracy", "nll", "brier")}
    return terms | {"ece": gaps @ gaps.sum(0).sign()}


def _marginal_scores(sums: dict[str, Tensor]) -> dict[str, Score]:
    if not sums["count"].any():
        raise ValueError(
            "Every label is ignored, so there is nothing to score. Check ignore_index."
        )
    scores = {name: Score(*_mean(x, sums["count"])) for name, x in _by_example(sums).items()}
    if (squared := scores.get("rmse")) is not None:
        scores["rmse"] = Score(math.sqrt(squared), squared.error / 2 / math.sqrt(squared or 1))
    return scores


def _gains(ours: dict[str, Tensor], theirs: dict[str, Tensor]) -> dict[str, tuple[float, float]]:
    """Return by how much each marginal score is better, with the error of the paired difference."""
    counts, losses = ours["count"], [_by_example(sums) for sums in (ours, theirs)]
    for terms in losses:
        if "accuracy" in terms:
            terms["accuracy"] = -terms["accuracy"]
        if "coverage" in terms:
            excess = terms["coverage"] - LEVEL * counts
            terms["coverage"] = excess * excess.sum().sign()
    return {name: _mean(losses[1][name] - losses[0][name], counts) for name in losses[0]}
