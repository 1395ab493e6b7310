"""Preconditioned conjugate gradients on the dual: (G G' + noise) a = y - G t."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from linlap.solvers.interface import Cost, Record, Solver, uniform_ratio
from linlap.solvers.preconditioning import Preconditioner
from linlap.solvers.problem import Problem, Size

_VECTORS = 10  # in row space, that a step holds for each column


class CGSolver(Solver):
    """One recurrence for each column, all served by one product with G G' a step.

    At low noise the products' rounding lets the recurrence drift from the truth, and G'a cancels
    badly. So convergence is confirmed by the residual of z itself, and further steps correct that
    z, as in iterative refinement.
    """

    VERSION = 2  # 1 has no confirmed answer
    ATOMIC = True

    def __init__(self, problem: Problem, tolerance: float) -> None:
        super().__init__(problem, tolerance)
        self._system = problem.system()
        noise = self._system.row_noise()
        self._dual = noise.new_zeros(len(problem.centres), len(noise))
        self._fitted: Tensor | None = torch.zeros_like(self._dual)  # G G'a, where it is known
        self._gaps: Tensor | None = None
        self._answer: Tensor | None = None
        self._confirmed: list[Tensor] = []  # the last z whose residual was measured, and its a
        self._last: tuple[Preconditioner, Tensor, Tensor] | None = None

    @classmethod
    def cost(cls, size: Size) -> Cost:
        passes = (15, 60) if size.preconditioned else (150, 600)
        memory = 8 * _VECTORS * size.rows * size.columns + size.system_bytes
        # A kernel's preconditioner and first steps give little, where the dual solver's give much.
        least = 0 if size.explicit else 20
        usual = passes[0] if size.preconditioned else passes[1]
        return Cost(2 * usual * size.product_flops, memory, passes, least)

    def advance(self) -> Iterator[float]:
        noise = self._system.row_noise()
        precondition = yield from self._system.preconditioner()
        if self._gaps is None:
            self._gaps = yield from self._system.gaps()
        if self._fitted is None:
            self._fitted = yield from self._system.gram(self._dual)
        residual = (self._gaps - self._fitted).addcmul_(noise, self._dual, value=-1)
        direction = precondition(residual)
        decrement = _dot(direction, residual)
        # A new preconditioner starts the recurrence again.
        if self._last is not None and self._last[0] is precondition:
            direction.addcmul_(self._last[1], _ratio(decrement, self._last[2]))
        image = yield from self._system.gram(direction)
        self._last, self._answer = (precondition, direction, decrement), None

        curvature = _dot(direction, image) + direction.square() @ noise[:, None]
        length = _ratio(_dot(direction, residual), curvature)
        self._dual.addcmul_(length, direction)
        self._fitted.addcmul_(length, image)
        self._measure(torch.sub(self._gaps, self._fitted, out=residual), self._fitted)

    def confirm(self) -> Iterator[float]:
        if self._system.accurate or self._gaps is None:
            return
        answer, self.error = self.solution(), math.inf
        misses = yield from self._system.gaps(answer)
        self._fitted = self._gaps - misses
        self._confirmed, self._last = [answer, self._dual.clone()], None
        self._measure(misses, self._fitted)

    def _measure(self, misses: Tensor, fitted: Tensor) -> None:
        """Set the misfit and the error from y - G z, which is overwritten."""
        noise = self._system.row_noise()
        misfit = (misses.square() / noise).to(self.misfit)
        self.misfit.zero_().index_add_(1, self._system.row_groups(), misfit)
        # The squared residual is twice the duality gap, which bounds the squared error.
        squared_error = misses.addcmul_(noise, self._dual, value=-1).square_() @ noise.reciprocal()
        self.error = self.relative(squared_error, self._system.sizes(self._dual, fitted))

    def solution(self) -> Tensor:
        if self._answer is None:
            start, dual = self._confirmed or (self.problem.centres, 0)
            self._answer = self._system.weights(start, self._dual - dual)
        return self._answer

    def retune(self, problem: Problem, ratio: Tensor) -> None:
        factor = uniform_ratio(ratio)
        self.problem, self._system = problem, problem.system(self._system, factor)
        # The well-determined directions go on fitting the same targets, so G G'a stays as it is.
        if factor is None:
            self._fitted = None
        else:
            self._dual /= factor**2
        self._gaps = self._answer = self._last = None
        self._confirmed, self.error = [], math.inf

    def record(self) -> Record:
        known = {"fitted": self._fitted, "misfit": self.misfit, "confirmed": self._confirmed}
        return {"dual": self._dual, **known}

    def restore(self, record: Record, version: int) -> None:
        self._dual, self._fitted = record["dual"], record["fitted"]
        self.misfit = record["misfit"].to(self.misfit)
        self._confirmed = record["confirmed"] if version >= 2 else []
        if not (self._confirmed and torch.equal(self._confirmed[1], self._dual)):
            self.error = math.inf


def _dot(one: Tensor, other: Tensor) -> Tensor:
    return (one * other).sum(1, keepdim=True)


def _ratio(top: Tensor, bottom: Tensor) -> Tensor:
    """A column that is solved exactly, as all-zero targets are, takes no more steps."""
    return torch.where(bottom > 0, top / bottom, 0.0)
