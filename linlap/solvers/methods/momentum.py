"""Nesterov's method with iterate averaging, in runs whose step size and length adapt."""

import math
from collections.abc import Callable, Generator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from linlap.runtime import seeding
from linlap.runtime.precision import TINY
from linlap.solvers.methods.averaging import TailAverage
from linlap.solvers.operator import Operator

MOMENTUM = 0.9  # the paper's
# Steps. The momentum needs about the first to build up; the second bounds what a bad run wastes.
_SHORTEST_RUN, _LONGEST_RUN = 48, 2048
# The best multiple of a run's correction is below one only if its steps were too noisy. Below the
# first of these they are shortened, and below the second the correction would do harm.
_NOISY, _HARMFUL = 0.8, 0.5
_SLOW = 0.4  # a run that leaves more of the gradient than this is too short for its exact pass
_POWER_BATCHES, _POWER_STEPS = 4, 8  # enough to find the top eigenvalue within a factor of two

OfBatch = Callable[[Any, Tensor], Tensor]  # a batch's rows and k vectors -> k vectors


@dataclass
class Momentum:
    """Each run starts from `answer`, and finds a correction to it."""

    answer: Tensor
    caution: float  # what the step size is divided by
    step_size: float = 0.0
    run_length: int = _SHORTEST_RUN
    sweeps: int = 0
    correction: Tensor | None = None  # of a run that has not been reviewed

    def solution(self) -> Tensor:
        if self.correction is None or not self.correction.isfinite().all():
            return self.answer
        return self.answer + self.correction

    def run(self, operator: Operator, gradient: OfBatch) -> Generator[float, None, Tensor]:
        """Return the answer plus a correction. `gradient` is a batch's, at a correction."""
        count, step_size = operator.n_batches, self.step_size / self.caution
        sweeps = math.ceil(self.run_length / count)
        correction, velocity = torch.zeros_like(self.answer), torch.zeros_like(self.answer)
        tail = TailAverage(correction)
        for sweep in range(sweeps):
            for index, rows in enumerate(operator.batches(self.sweeps + sweep + 1), start=1):
                slope = gradient(rows, correction)
                velocity.mul_(MOMENTUM).add_(slope)
                correction.sub_(slope.add_(velocity, alpha=MOMENTUM), alpha=step_size)
                tail.add(correction, (sweep + index / count) / sweeps)
                self.correction = tail.value
                yield 1 / count
        self.sweeps += sweeps
        return self.answer + tail.value

    def review(self, before: Tensor, after: Tensor) -> bool:
        """Keep the correction or not, given the exact negative gradients without it and with it."""
        correction, self.correction = self.correction, None
        assert correction is not None
        slope = float((correction * before).sum())
        curvature = float((correction * (before - after)).sum())
        if not _NOISY * curvature <= slope < math.inf:
            self.caution *= 2
        elif after.norm() > _SLOW * before.norm():
            self.run_length = max(self.run_length, min(2 * self.run_length, _LONGEST_RUN))
        if kept := _HARMFUL * curvature <= slope < math.inf:
            self.answer += correction
        return kept


def largest_curvature(operator: Operator, curve: OfBatch) -> float:
    """Return the top eigenvalue of a minibatch's Hessian, by power iteration on a few."""
    largest, like = 0.0, operator.centres
    for rows in islice(operator.batches(0), _POWER_BATCHES):
        vector = seeding.normal((1, like.shape[1]), like, "power iteration")
        for _ in range(_POWER_STEPS):
            vector = curve(rows, torch.nn.functional.normalize(vector, eps=TINY))
        largest = max(largest, float(vector.norm()))
    return largest
