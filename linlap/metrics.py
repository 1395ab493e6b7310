"""Scores of predictions beside the plain network's, each with its standard error."""

import html
import math
import textwrap
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from linlap import joint
from linlap.arrays import as_tensor
from linlap.likelihoods.decisions import ERROR, FALSE_ALARMS, LEVEL, Wishes, decide
from linlap.likelihoods.discrete import ClassDistribution
from linlap.prediction import Prediction
from linlap.verdict import WIDTH, verdict

__all__ = ["Evaluation", "Score", "score"]

BINS = 15  # of equal width in confidence, for the calibration error
LEVELS = 20  # equal steps, at which the coverage of central intervals is counted
_TITLES = {"nll": "NLL", "brier": "Brier", "ece": "ECE", "rmse": "RMSE", "coverage": "90% coverage"}
_DECISIONS = {
    "accepted": f"accepted at {ERROR:.0%} error",
    "accepted_error": "error among the accepted",
    "unfamiliar": f"unfamiliar at {FALSE_ALARMS:.0%} false alarms",
}
_JOINT = (
    "Joint LL scores many predictions at once, on repeats of kappa inputs, and higher is better. "
    "The noise control has linlap's single predictions, with no link between inputs."
)


class Score(float):
    """A number that also carries its standard error."""

    error: float

    def __new__(cls, value: float, error: float = math.nan) -> "Score":
        self = super().__new__(cls, value)
        self.error = float(error)
        return self

    def __str__(self) -> str:
        digits = 2 if abs(self) >= 5 else 4
        return f"{self:.{digits}f} +- {self.error:.{digits}f}"


@dataclass(frozen=True)
class Evaluation:
    """Scores by name for the plain network, for linlap, and for the joint scores' control."""

    plain: dict[str, Score]
    linlap: dict[str, Score]
    control: dict[str, Score]
    n_examples: int
    # For "plain" and "linlap", sums over each example's targets. The plots are drawn from them.
    by_example: dict[str, dict[str, Tensor]] = field(repr=False, compare=False)
    # After `calibrate`: the plain network at its best temperature on the same held-out examples,
    scaled: dict[str, Score] = field(default_factory=dict)
    # and the "coverage" and "size" of the conformal sets or intervals at the level 0.9.
    conformal: dict[str, Score] = field(default_factory=dict)
    verdict: str = ""  # where linlap is better or worse, and what to try
    # After `calibrate`: the shares "accepted" and "unfamiliar" at 0.05, and the "accepted_error".
    decisions: dict[str, Score] = field(default_factory=dict)

    def _columns(self) -> dict[str, dict[str, Score]]:
        columns = {"plain": self.plain, "linlap": self.linlap, "control": self.control}
        later = ("scaled", "conformal", "decisions")
        return columns | {name: vars(self)[name] for name in later if vars(self)[name]}

    def to_dict(self, flat: bool = False) -> dict[str, Any]:
        """Return plain data for JSON: column -> name -> value and standard error.

        Args:
            flat: Return only the values, under keys such as "linlap/nll", as loggers take them.
        """
        columns = self._columns().items()
        if flat:
            return {f"{side}/{name}": float(s) for side, own in columns for name, s in own.items()}
        return {"n_examples": self.n_examples, "verdict": self.verdict} | {
            column: {name: {"value": float(s), "error": s.error} for name, s in scores.items()}
            for column, scores in columns
        }

    def rows(self) -> list[list[str]]:
        """Return the table as text: headings, single predictions, decisions, joint scores."""
        columns = {"plain network": self.plain, "linlap": self.linlap}
        columns |= {"temperature scaling": self.scaled} if self.scaled else {}
        columns |= {"noise control": self.control}

        def row(name: str) -> list[str]:
            title = _TITLES.get(name, name).replace("joint_ll_", "joint LL, kappa ")
            title = title.replace("views_ll_", "joint LL over views, kappa ")
            return [title, *(str(scores.get(name, "")) for scores in columns.values())]

        own = {_DECISIONS[name]: value for name, value in self.decisions.items()}
        own |= {f"conformal 90%, {name}": value for name, value in self.conformal.items()}
        return [
            [f"{self.n_examples:,} examples", *columns],
            *(row(name) for name in self.linlap if name not in self.control),
            *([title, "", str(value), *[""] * (len(columns) - 2)] for title, value in own.items()),
            *map(row, self.control),
        ]

    def _remarks(self) -> list[str]:
        joint_line = textwrap.fill(_JOINT, WIDTH) if self.control else ""
        return [text for text in (joint_line, self.verdict) if text]

    def __str__(self) -> str:
        return "\n\n".join([format_table(self.rows()), *self._remarks()])

    def _repr_html_(self) -> str:
        """Notebooks display this."""
        lines = []
        for number, row in enumerate(self.rows()):
            tag = "td" if number else "th"
            cells = (html.escape(cell).replace("+-", "±") for cell in row)
            lines.append(f"<tr>{''.join(f'<{tag}>{cell}</{tag}>' for cell in cells)}</tr>")
        remarks = "".join(f"<p>{html.escape(text)}</p>" for text in self._remarks())
        return f"<table>{''.join(lines)}</table>{remarks}"


def format_table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "   ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip()
        for row in rows
    )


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
            self._thresholds = prediction.held_out.thresholds(prediction.likelihood, Wishes())
        for column, version in self._versions(prediction).items():
            thresholds = self._thresholds if column == "linlap" else {}
            for name, values in _sums(version, targets, thresholds).items():
                self._sums[column][name].append(values)
        self._add_table("joint_ll", [prediction], targets)

    def add_views(self, views: Sequence[Prediction], targets: Tensor) -> None:
        self._add_table("views_ll", views, targets)

    @torch.no_grad()
    def _add_table(self, name: str, views: Sequence[Prediction], targets: Tensor) -> None:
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
    for name in (name for name in _DECISIONS if name in sums):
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
