"""When to take a step, when to tune, and when to stop. docs/method.md has this as an algorithm."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from linlap.solvers.interface import Record, Step

OUT_OF_BUDGET = "its budget ran out"
_ROUGH = 0.7  # the error at which the first move of the hyper-parameters is worth making
# The monitored predictions miss the weights that no input near the data feels. At this target the
# user is taken to want those too, and only the solver's own bound counts.
_LEAST_MONITORED = 0.1
# A part has stalled after this many steps that each fail to beat its best error by this factor.
# Conjugate gradients' residual can rise for tens of steps before it falls.
_PATIENCE, _PROGRESS = 40, 0.99
_MOST_ROUNDS = 100
# The distance from the tuning's fixed point that may be left, over the square of the tolerance. A
# solve's error enters a variance squared, and a wrong precision to the first order.
_AIM = 5
# The change that further sweeps may still make to the monitored variances, over the same square. A
# solve that is much finer than the precision that it is for would be no nearer to the answer.
_LEFT = _AIM / 2
# How far a solver's own bound may exceed that estimate. Past this, the sweeps may only be creeping.
_MOST_SLACK = 5


@dataclass
class _Part:
    """What is known of the samples' iteration, or of a softmax's mode."""

    samples: int  # how many of its columns are samples
    bound: float = math.inf  # its own estimate of its error
    monitored: float = math.inf  # the estimate from how far its last sweep moved the predictions
    outputs: Tensor | None = None  # those predictions
    rate: float = 1.0  # its last sweep's contraction
    best: float = math.inf
    idle: int = 0
    passes: float = 0.0  # in its last step


class StoppingRule:
    """The one object that decides. It knows the parts by number, and by the steps they report."""

    def __init__(self, tolerance: float, tuned: bool, samples: list[int]) -> None:
        self._tolerance, self._tuned = tolerance, tuned
        self._aim = max(_AIM * tolerance**2, tolerance / 2)
        self.target = max(tolerance, _ROUGH) if tuned else tolerance
        self._parts = [_Part(count) for count in samples]
        self._distance = math.inf if tuned else 0.0
        self._rounds = 0

    def error(self, index: int | None = None) -> float:
        """Return one part's error, or the largest."""
        if index is None:
            return max(map(self.error, range(len(self._parts))))
        part = self._parts[index]
        return min(part.bound, part.monitored) if self.target > _LEAST_MONITORED else part.bound

    def has_stepped(self, index: int) -> bool:
        """Return whether this part has ever finished a step."""
        return bool(self._rounds) or self._parts[index].bound < math.inf

    def pending(self) -> int | None:
        """Return the part that must take a step next, or None at the end of a round."""
        is_first = not self._rounds and self.target > self._tolerance
        for index, part in enumerate(self._parts):
            # A first sweep has none before it to be compared with, and its bound is far too high.
            if not (self.error(index) <= self.target or (is_first and part.outputs is not None)):
                return index
        return None

    def observe(self, index: int, step: Step, outputs: Tensor | None, passes: float) -> str | None:
        """Take in a step and the monitored predictions after it. Return any reason to give up."""
        part, rate = self._parts[index], step.contraction or 1.0
        if part.bound == math.inf:
            # A move widens the gap, which hides the rate. Count on half of the last round's speed.
            rate = min(rate, math.sqrt(part.rate))
        part.bound, part.monitored, part.rate, part.passes = step.error, math.inf, rate, passes
        if outputs is not None and part.outputs is not None and rate < 1:
            left = _squared_change(part.outputs, outputs, part.samples) * rate / (1 - rate)
            part.monitored = max(step.lag, math.sqrt(left / _LEFT), step.error / _MOST_SLACK)
        part.outputs, error = outputs, self.error(index)
        part.best, part.idle = (
            (error, 0) if error < _PROGRESS * part.best else (part.best, part.idle + 1)
        )
        stalled = math.isnan(error) or (part.idle >= _PATIENCE and error > self.target)
        return "its error stopped falling" if stalled else None

    def needs_retuning(self, distance: float) -> bool:
        """Take in the distance from the fixed point. Without a move, some part may be pending."""
        self._distance = distance
        # If every part must go on in any case, a move costs nothing.
        if distance > self._aim or min(map(self.error, range(len(self._parts)))) > self._tolerance:
            return True
        self.target = self._tolerance
        return False

    def reason_not_to_retune(self, out_of_budget: bool) -> str | None:
        if self._rounds >= _MOST_ROUNDS:
            return f"the evidence had not settled after {_MOST_ROUNDS} rounds"
        return OUT_OF_BUDGET if out_of_budget else None

    def begin_round(self, monitor: Callable[[int], Tensor | None]) -> None:
        """Begin a round. `monitor` gives the predictions from which a part starts it."""
        self._rounds += 1
        # The next solves need only be about as accurate as the move after them will be long.
        length = self._distance if self._distance > self._aim else 0.0
        self.target = max(self._tolerance, min(self.target, length))
        for index, part in enumerate(self._parts):
            seen = None if part.outputs is None else monitor(index)
            self._parts[index] = _Part(
                part.samples, outputs=seen, rate=part.rate, passes=part.passes
            )

    def forecast(self) -> tuple[float, str]:
        """Guess the passes left, if a step halves an error and a round the distance; and a note."""

        def halvings(value: float, goal: float) -> float:
            return math.log2(max(1.0, min(value, 1.0) / goal))

        passes, rounds = 0.0, halvings(self._distance, self._aim)
        for index, part in enumerate(self._parts):
            steps = max(rounds, halvings(self.error(index), self._tolerance))
            passes += (part.passes or 1.0) * steps
        notes = [f"round {self._rounds + 1}"] * self._tuned
        notes += [f"error {self.error():.2g}"] * (self.error() < math.inf)
        return passes, ", ".join(notes)

    def record(self) -> Record:
        parts = [[part.bound, part.monitored, part.outputs, part.rate] for part in self._parts]
        return {"parts": parts, "progress": [self.target, self._distance, self._rounds]}

    def restore(self, record: Record, kept: list[bool]) -> None:
        """`kept` says which parts go on from a record of their own."""
        self.target, self._distance, self._rounds = record["progress"]
        for part, saved, goes_on in zip(self._parts, record["parts"], kept, strict=False):
            if goes_on:
                part.bound, part.monitored, part.outputs, part.rate = saved


def _squared_change(before: Tensor, after: Tensor, samples: int) -> float:
    """Return the largest relative change that a sweep made, in the samples' variance or a mode.

    A move unrelated to the samples counts by its square, and any other by the drift that it causes.
    """
    columns = [slice(samples)] * bool(samples)
    columns += [slice(mode, mode + 1) for mode in range(samples, len(after))]
    tiny, changes = torch.finfo(after.dtype).tiny, []
    for some in columns:
        # The samples' outputs count alike, or one that the data leaves free would hide the others.
        unit = 1 if some.start is not None else after[some].square().mean((0, 1)).add(tiny).rsqrt()
        parts = (unit * x[some] for x in (before, after, after - before))
        old, new, moved = (x.square().sum((0, 2)) for x in parts)
        drift = ((new + tiny) / (old + tiny)).log().mean().abs()
        changes.append(float(drift.maximum((moved / (new + tiny)).mean())))
    return max(changes)
