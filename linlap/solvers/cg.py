"""Preconditioned conjugate gradients on the dual: (G G' + noise) a = y - G t."""

import math
from collections.abc import Generator, Iterator
from typing import Protocol

import torch
from torch import Tensor

from linlap.solvers.interface import Problem, Solver
from linlap.solvers.preconditioning import Preconditioner


class System(Protocol):
    """A problem in the space of its rows. Vectors there are (k, rows), in float64."""

    def row_noise(self) -> Tensor:
        """(rows,), variances."""

    def row_groups(self) -> Tensor:
        """(rows,), the noise level that each row has."""

    def gaps(self) -> Generator[float, None, Tensor]:
        """Return y - G t."""

    def gram(self, duals: Tensor) -> Generator[float, None, Tensor]:
        """Return G G'a."""

    def preconditioner(self) -> Generator[float, None, Preconditioner]:
        """Return an approximate inverse of G G' + noise: the same object, until it improves."""

    def rescale(self, ratio: float | None) -> None:
        """Note that G has been multiplied by this, or with None that it has changed otherwise."""

    def weights(self, duals: Tensor) -> Tensor:
        """Return t + G'a."""

    def sizes(self, duals: Tensor, fitted: Tensor) -> Tensor:
        """Return what errors are relative to, |z - t|^2 by column, given a and G G'a."""


class CGSolver(Solver):
    """One recurrence for each column, all served by one product with G G' a step."""

    STATE = ("dual", "fitted", "misfit")
    ATOMIC = True

    def __init__(self, problem: Problem, system: System) -> None:
        super().__init__(problem)
        self.system = system
        noise = system.row_noise()
        self.dual = noise.new_zeros(len(problem.centres), len(noise))
        self.fitted: Tensor | None = torch.zeros_like(self.dual)  # G G'a, where it is known
        self._gaps: Tensor | None = None
        self._answer: Tensor | None = None
        self._last: tuple[Preconditioner, Tensor, Tensor] | None = None

    def advance(self) -> Iterator[float]:
        noise = self.system.row_noise()
        precondition = yield from self.system.preconditioner()
        if self._gaps is None:
            self._gaps = yield from self.system.gaps()
        if self.fitted is None:
            self.fitted = yield from self.system.gram(self.dual)
        residual = (self._gaps - self.fitted).addcmul_(noise, self.dual, value=-1)
        direction = precondition(residual)
        decrement = _dot(direction, residual)
        # A new preconditioner starts the recurrence again.
        if self._last is not None and self._last[0] is precondition:
            direction.addcmul_(self._last[1], _ratio(decrement, self._last[2]))
        image = yield from self.system.gram(direction)
        self._last, self._answer = (precondition, direction, decrement), None

        curvature = _dot(direction, image) + direction.square() @ noise[:, None]
        length = _ratio(_dot(direction, residual), curvature)
        self.dual.addcmul_(length, direction)
        self.fitted.addcmul_(length, image)
        misses = torch.sub(self._gaps, self.fitted, out=residual)
        misfit = (misses.square() / noise).to(self.misfit)
        self.misfit.zero_().index_add_(1, self.system.row_groups(), misfit)
        # The squared residual is twice the duality gap, which bounds the squared error.
        squared_error = misses.addcmul_(noise, self.dual, value=-1).square_() @ noise.reciprocal()
        self.error = self._relative(squared_error, self.system.sizes(self.dual, self.fitted))

    def solution(self) -> Tensor:
        if self._answer is None:
            self._answer = self.system.weights(self.dual)
        return self._answer

    def retune(self, ratio: Tensor) -> None:
        low, high = (float(end) for end in ratio.aminmax())
        uniform = high - low <= 8 * torch.finfo(ratio.dtype).eps * high
        factor = float(ratio.double().mean()) if uniform else None
        self.system.rescale(factor)
        # The well-determined directions go on fitting the same targets, so G G'a stays as it is.
        if factor is None:
            self.fitted = None
        else:
            self.dual /= factor**2
        self._gaps = self._answer = self._last = None
        self.error = math.inf


def _dot(one: Tensor, other: Tensor) -> Tensor:
    return (one * other).sum(1, keepdim=True)


def _ratio(top: Tensor, bottom: Tensor) -> Tensor:
    """A column that is solved exactly, as all-zero targets are, takes no more steps."""
    return torch.where(bottom > 0, top / bottom, 0.0)
