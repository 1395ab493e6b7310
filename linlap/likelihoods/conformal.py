"""Split conformal prediction: from held-out examples' scores to a threshold with a guarantee."""

import math

import torch
from torch import Tensor

from linlap.runtime import seeding

_ROUNDING = 1e-9  # so that 0.9 times 10 counts as 9
# Another batch size or device rounds a score differently, by about the first share of it. Products
# in bfloat16 and finite differences do by the second, which matters only where many inputs tie.
_SLACK, _TIED_SLACK = 3e-5, 1e-2
_FEWEST_TIED = 3  # scores that agree to a third of the smaller slack; two may do so by chance


class TooFewExamplesError(ValueError):
    """A guarantee needs more held-out examples than the posterior has scores of."""


def one_of_each(scores: Tensor, key: int) -> Tensor:
    """Return (examples, 1) from each target's score, which is NaN where it is unobserved.

    Only whole examples are exchangeable, so one of an example's tokens or pixels is drawn.
    """
    flat = scores.reshape(len(scores), -1)
    lottery = seeding.normal(flat.shape, flat, "conformal", key).where(~flat.isnan(), -math.inf)
    return flat.gather(1, lottery.argmax(1, keepdim=True))


def needed(level: float) -> int:
    return math.ceil(level / (1 - level) - _ROUNDING)


def _remedy(examples: int) -> str:
    return (
        f"Call posterior.calibrate with at least {max(10, 2 * examples)} held-out examples, half "
        "of which set the threshold."
    )


def uncalibrated(wish: str, examples: int) -> TooFewExamplesError:
    return TooFewExamplesError(
        f"{wish} needs held-out scores that this posterior lacks: it was never calibrated, has "
        f"changed since, or was calibrated by an earlier linlap. {_remedy(examples)}"
    )


def too_few(wish: str, examples: int, count: int, kind: str = "labelled") -> TooFewExamplesError:
    return TooFewExamplesError(
        f"{wish} needs {examples} {kind} examples for its threshold, and there are {count}. "
        f"{_remedy(examples)}"
    )


def past_ties(values: Tensor, scores: Tensor, unit: float) -> Tensor:
    """Raise thresholds so far that rounding carries no input that ties with one past it.

    `values` is (columns, thresholds), and `scores` (columns, examples) in order. A score's rounding
    goes with its size plus `unit`.
    """
    scores, sizes = scores.nan_to_num(math.inf).contiguous(), values.abs() + unit
    below, above = (values + sign * _SLACK / 3 * sizes for sign in (-1, 1))
    tied = torch.searchsorted(scores, above, right=True) - torch.searchsorted(scores, below)
    return values + sizes * torch.where(tied >= _FEWEST_TIED, _TIED_SLACK, _SLACK)


def threshold(
    scores: Tensor | None, level: float, wish: str, kind: str = "labelled", unit: float = 0.0
) -> Tensor:
    """Return, by column, what a new score stays within with probability at least `level`."""
    if scores is None:
        raise uncalibrated(wish, needed(level))
    counts = (~scores.isnan()).sum(0)
    if counts.min() < needed(level):
        raise too_few(wish, needed(level), int(counts.min()), kind)
    ranks = torch.ceil((counts + 1).double() * level - _ROUNDING).long().clamp(min=1)
    ranked = scores.sort(0).values.T  # NaN sorts last
    return past_ties(ranked.gather(1, ranks[:, None] - 1), ranked, unit)[:, 0]
