"""A softmax's mode to a high accuracy, for problems small enough for the dense solver."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from scipy.optimize import brentq
from torch import Tensor

from linlap.laplace.ggn.operator import GGNOperator
from linlap.laplace.inference.logits import LEAST_NORM, Logits, residuals
from linlap.runtime.precision import TINY
from linlap.solvers.interface import Iteration, Solver, Step, Steps


class ConjugateMode(Iteration):
    """Preconditioned nonlinear conjugate gradients on all the data, to go with the dense solver.

    Small problems are often conditioned too badly for a stochastic method to be exact.
    """

    PASSES = (20, 100)
    SAVED = ("answer", "logits", "descent", "direction", "decrement")

    def __init__(self, operator: GGNOperator, solver: Solver) -> None:
        assert operator.mode_start is not None
        self._operator, self._precondition = operator, solver.covariance
        self.direction = operator.mode_start.to(operator.centres)
        self.answer = torch.zeros_like(self.direction)
        self.logits = self.answer.new_zeros(0)
        self.descent = torch.zeros_like(self.answer)
        self.decrement = math.inf

    def _batches(self) -> Iterator[Logits]:
        operator, data = self._operator, self._operator.data
        batches = data.read(operator.order_of(0))
        return (Logits(operator, x, data.jacobian, {"trusted": False}) for x in batches)

    def advance(self, target: float) -> Steps:
        count, parts, all_counts, offsets = self._operator.n_batches, [], [], []
        for batch in self._batches():
            parts.append(batch.jvp(self.direction))
            if not len(self.logits):
                offsets.append(batch.at(self.answer))
            all_counts.append(batch.counts)
            yield 0.5 / count
        slopes, counts = torch.cat(parts), torch.cat(all_counts)
        logits = torch.cat(offsets) if offsets else self.logits
        length = self._line_search(logits, slopes, counts)
        answer, logits = self.answer + length * self.direction, logits + length * slopes

        descent = -answer
        gradients = residuals(logits, counts).split([len(part) for part in parts])
        for batch, gradient in zip(self._batches(), gradients, strict=True):
            descent += batch.vjp(gradient)
            yield 0.5 / count
        newton = self._precondition(descent)
        # Polak and Ribiere's coefficient; an infinite decrement restarts the directions.
        keep = max(0.0, float(newton @ (descent - self.descent)) / self.decrement)
        self.answer, self.logits = answer, logits
        self.direction = newton + keep * self.direction
        self.descent, self.decrement = descent, max(float(newton @ descent), TINY)
        return Step(math.sqrt(self.decrement) / max(float(answer.norm()), LEAST_NORM))

    def _line_search(self, logits: Tensor, slopes: Tensor, counts: Tensor) -> float:
        along, norm = self.answer @ self.direction, self.direction.square().sum()

        def derivative(length: float) -> float:
            descent = (residuals(logits + length * slopes, counts) * slopes).sum()
            return float(along + length * norm - descent)

        start = derivative(0.0)
        if start >= 0 or norm == 0:
            return 0.0
        # The prior alone would bring the derivative to zero in half this distance.
        end = -2 * start / float(norm)
        return brentq(derivative, 0, end, rtol=1e-3, disp=False) if derivative(end) > 0 else 0.0

    def solution(self) -> Tensor:
        return self.answer[None]

    def retune(self, operator: Any, ratio: Tensor) -> bool:
        self._operator, self.answer = operator, self.answer / ratio
        self.direction, self.decrement = torch.zeros_like(self.answer), math.inf
        return True
