"""The scores that an evaluation holds, as a table and as a verdict in plain words."""

import html
import math
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from linlap.likelihoods.decisions import ERROR, FALSE_ALARMS

_TITLES = {"nll": "NLL", "brier": "Brier", "ece": "ECE", "rmse": "RMSE", "coverage": "90% coverage"}
DECISIONS = {
    "accepted": f"accepted at {ERROR:.0%} error",
    "accepted_error": "error among the accepted",
    "unfamiliar": f"unfamiliar at {FALSE_ALARMS:.0%} false alarms",
}
_JOINT = (
    "Joint LL scores many predictions at once, on repeats of kappa inputs, and higher is better. "
    "The noise control has linlap's single predictions, with no link between inputs."
)
_NAMES = {
    "accuracy": "accuracy",
    "rmse": "RMSE",
    "nll": "NLL",
    "brier": "Brier score",
    "ece": "calibration error",
    "coverage": "coverage",
    "joint_ll_5": "joint score on repeats",
    "views_ll_5": "joint score over views",
}
_NEGLIGIBLE = 1e-5  # a difference below this is rounding, however steady it is
WIDTH = 100
Gains = Mapping[str, tuple[float, float]]  # by score: the gain and its standard error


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

        own = {DECISIONS[name]: value for name, value in self.decisions.items()}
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


def verdict(gains: Gains, over_scaling: Gains) -> str:
    """Word linlap's gains over the plain network, and over temperature scaling if it has any."""
    sentences = [_comparison(gains, "the plain network")]
    if over_scaling:
        sentences.append(_comparison(over_scaling, "temperature scaling"))
    worse = _beyond(gains, -1)
    if worse and not over_scaling:
        sentences.append("Try calibrate on held-out examples, which tunes for their NLL.")
    elif worse:
        sentences.append(
            "Calibrate on more examples that are like these, or fit with more samples or other "
            "weights. The prediction's mean is still the plain network's output."
        )
    elif not _beyond(gains, 1):
        sentences.append("More test examples, or shifted ones, would tell the two apart.")
    return textwrap.fill(" ".join(sentences), WIDTH)


def with_no_estimate(text: str, inputs_suffice: bool) -> str:
    """Add that the default knows nothing of the error on new inputs."""
    advice = "The fit had no way to estimate the network's error on new inputs, so call calibrate"
    data = "with some, even without labels" if inputs_suffice else "with held-out examples"
    return textwrap.fill(f"{text} {advice} {data}.", WIDTH)


def _beyond(gains: Gains, sign: int) -> list[str]:
    return [
        title
        for name, title in _NAMES.items()
        if name in gains and sign * gains[name][0] > max(gains[name][1], _NEGLIGIBLE)
    ]


def _comparison(gains: Gains, rival: str) -> str:
    better, worse = _beyond(gains, 1), _beyond(gains, -1)
    if not better and not worse:
        return f"linlap and {rival} differ by less than the standard error in every score."
    parts = [
        f"{word} {_listed(names)}"
        for word, names in (("better in", better), ("worse in", worse))
        if names
    ]
    return f"Against {rival}, by more than the standard error, linlap is {'; it is '.join(parts)}."


def _listed(names: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
