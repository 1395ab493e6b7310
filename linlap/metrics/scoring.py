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
from linlap.metrics.evaluation import DECISIONS, Evaluation, Score
from linlap.metrics.verdict import verdict
from linlap.prediction import Prediction
from linlap.runtime import seeding

BINS = 15  # of equal width in confidence, for the calibration error
LEVELS = 20  # equal steps, at which the coverage of central intervals is counted
# The reliability diagram merges these into bins of equal mass. Confidences crowd towards one.
_EDGES = tuple(1 / (1 + math.exp(-step / 40)) for step in range(-320, 560))
# What temperature scaling may choose from. The best of these is within 0.5% of the best NLL.
_TEMPERATURES = tuple(2 ** (step / 4) for step in range(-6, 13))


def score(prediction: Prediction, targets: Any, views: Sequence[Prediction] = ()) -> Evaluation:
    """Score one prediction. Each of `views` predicts the first few examples, seen another way."""
    scorer, targets = Scorer(), as_tensor(targets, prediction.columns)
    scorer.add(prediction, targets)
    if views:
        scorer.add_views(views, targets[: len(views[0])])
    return scorer.result()


class Scorer:
    """Takes predictions batch by batch, and keeps a few numbers for each example.

    With a `plain_temperature` it also scores the plain network at that temperature. Without one,
    the verdict's temperature scaling is tuned on each half of the examples, and scores the other.
    """

    def __init__(self, plain_temperature: float | None = None) -> None:
        self.calibrated_anew(plain_temperature)
        self._sums: dict[str, dict[str, list[Tensor]]] = defaultdict(lambda: defaultdict(list))
        self._tables: dict[str, dict[str, list[Tensor]]] = defaultdict(lambda: defaultdict(list))
        self._histograms: dict[str, Tensor] = {}
        self._tempered: list[Tensor] = []  # the plain network's NLLs, (examples, temperatures)

    def calibrated_anew(self, plain_temperature: float | None) -> None:
        """Say that the predictions to come are of another calibration, as in cross-validation."""
        self._plain_temperature = plain_temperature
        self._thresholds: dict[str, Tensor] | None = None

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
            rows = _by_target(version, targets, thresholds)
            for name, values in _sums(rows).items():
                self._sums[column][name].append(values)
            if "confidence" in rows and column != "scaled":
                self._histograms[column] = self._histograms.get(column, 0) + _histogram(rows)
        if self._plain_temperature is None:
            plain = prediction.plain()
            losses = [-plain.adjusted(x).log_prob_by_draw(targets) for x in _TEMPERATURES]
            self._tempered.append(torch.cat(losses, 1).cpu().double())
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
        scores["control"], gains["control"] = {}, {}
        if self._tempered and len(ours["count"]) > 1:
            losses = _cross_fitted(torch.cat(self._tempered))
            gains["cross-fitted"] = {"nll": _mean(losses - ours["nll"], ours["count"])}
        decisions = _decision_scores(ours)
        if "accepted_error" in decisions and ours["count"].max() == 1:
            plain_error = _error_of_the_surest(examples["plain"], int(ours["accepted"].sum()))
            scores["plain"]["accepted_error"] = plain_error
        for name, parts in self._tables.items():
            tables = {column: torch.cat(rows) for column, rows in parts.items()}
            tables["control"] = joint.unshared(tables["linlap"])
            kappas = joint.KAPPAS[: len(tables["linlap"]) - 1]
            for column, table in tables.items():
                for kappa in kappas:
                    scores[column][f"{name}_{kappa}"] = Score(*joint.dyadic(table, kappa))
                if column in gains and kappas:
                    lead = joint.dyadic(tables["linlap"], kappas[-1], table)
                    gains[column][f"{name}_{kappas[-1]}"] = Score(*lead)
        return Evaluation(
            scores["plain"],
            scores["linlap"],
            scores["control"],
            len(ours["count"]),
            {column: examples[column] for column in ("plain", "linlap")},
            scores.get("scaled", {}),
            {
                name: _mean(ours[f"conformal {name}"], ours["count"])
                for name in ("coverage", "size")
                if f"conformal {name}" in ours
            },
            verdict(gains, scores["linlap"]["nll"]),
            decisions,
            self._histograms,
        )


def _by_target(
    prediction: Prediction, targets: Tensor, thresholds: dict[str, Tensor]
) -> dict[str, Tensor]:
    """Return each score's terms, (examples, targets), which are zero where a label is ignored."""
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
    return {
        name: (value * observed).reshape(size, -1).cpu().double() for name, value in values.items()
    }


def _sums(rows: dict[str, Tensor]) -> dict[str, Tensor]:
    sums, size = {name: row.sum(1) for name, row in rows.items()}, len(rows["count"])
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


def _histogram(rows: dict[str, Tensor]) -> Tensor:
    terms = torch.stack([rows[name].flatten() for name in ("count", "confidence", "accuracy")], 1)
    bins = torch.bucketize(rows["confidence"].flatten(), terms.new_tensor(_EDGES))
    return terms.new_zeros(len(_EDGES) + 1, 3).index_add_(0, bins, terms)


def _cross_fitted(losses: Tensor) -> Tensor:
    """Return each example's loss at the temperature that suits the other half best."""
    ranks = torch.tensor(seeding.permutation(len(losses), "temperature"), device="cpu")
    first = ranks < len(losses) // 2
    for_second, for_first = (losses[:, losses[half].sum(0).argmin()] for half in (first, ~first))
    return for_first.where(first, for_second)


def _error_of_the_surest(sums: dict[str, Tensor], answers: int) -> Score:
    surest = sums["confidence"].topk(answers).indices
    return _mean(1 - sums["accuracy"][surest], sums["count"][surest])


def _decision_scores(sums: dict[str, Tensor]) -> dict[str, Score]:
    found = {}
    for name in (name for name in DECISIONS if name in sums):
        among = sums["accepted" if name == "accepted_error" else "count"]
        if among.any():
            found[name] = _mean(sums[name], among)
    return found


def _mean(values: Tensor, counts: Tensor) -> Score:
    """Targets in one example are not independent, so the error is taken over examples."""
    value = values.sum() / counts.sum()
    return Score(float(value), float((values - value * counts).norm() / counts.sum()))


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
    scores = {name: _mean(x, sums["count"]) for name, x in _by_example(sums).items()}
    if (squared := scores.get("rmse")) is not None:
        scores["rmse"] = Score(math.sqrt(squared), squared.error / 2 / math.sqrt(squared or 1))
    return scores


def _gains(ours: dict[str, Tensor], theirs: dict[str, Tensor]) -> dict[str, Score]:
    """Return by how much each marginal score is better, with the error of the paired difference."""
    counts, losses = ours["count"], [_by_example(sums) for sums in (ours, theirs)]
    for terms in losses:
        if "accuracy" in terms:
            terms["accuracy"] = -terms["accuracy"]
        if "coverage" in terms:
            excess = terms["coverage"] - LEVEL * counts
            terms["coverage"] = excess * excess.sum().sign()
    return {name: _mean(losses[1][name] - losses[0][name], counts) for name in losses[0]}
