"""The scores that an evaluation holds, and their table."""

import html
import math
import textwrap
from collections.abc import Sequence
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
_ANSWERS = "The plain network answers as many examples as linlap accepts, its surest first."
_WIDTH = 100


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
    # For a classifier's "plain" and "linlap": narrow bins of rising confidence, each with its
    # number of targets, their summed confidence and the number that are right.
    histograms: dict[str, Tensor] = field(default_factory=dict, repr=False, compare=False)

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

        own = [(DECISIONS[name], self.plain.get(name, ""), x) for name, x in self.decisions.items()]
        own += [(f"conformal 90%, {name}", "", x) for name, x in self.conformal.items()]
        return [
            [f"{self.n_examples:,} examples", *columns],
            *(row(name) for name in self.linlap if name not in self.control),
            *([*map(str, cells), *[""] * (len(columns) - 2)] for cells in own),
            *map(row, self.control),
        ]

    def _remarks(self) -> list[str]:
        return [text for text in (wrapped(legend(self)), self.verdict) if text]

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


def legend(evaluation: Evaluation) -> str:
    """Explain the rows that do not explain themselves."""
    notes = {_ANSWERS: "accepted_error" in evaluation.plain, _JOINT: evaluation.control}
    return " ".join(text for text, applies in notes.items() if applies)


def wrapped(text: str) -> str:
    return textwrap.fill(text, _WIDTH, break_on_hyphens=False)


def format_table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "   ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip()
        for row in rows
    )
