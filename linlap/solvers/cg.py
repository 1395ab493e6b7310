"""Preconditioned conjugate gradients on the dual: (G G' + noise) a = y - G t."""

import math
from collections.abc import Generator, Iterator
from typing import Any, Protocol

import torch
from torch import Tensor

from linlap.solvers.interface import Solver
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
        """Return an approximate inverse of G G' + noise."""

    def weights(self, duals: Tensor) -> Tensor:
        """Return t + G'a."""

    def sizes(self, duals: Tensor, fitted: Tensor) -> Tensor:
        """Return what errors are relative to, |z - t|^2 by column, given a and G G'a."""


class CGSolver(Solver):
    """One recurrence for each column, all served by one product with G G' a step."""

    STATE = ("dual", "misfit")

    def __init__(self, problem: Any) -> None:
        super().__init__(problem)
        self.system: System = problem
        self.dual = self.system.row_noise().new_zeros(
            len(problem.centres), len(self.system.row_noise())
        )
        self._steps: Iterator[float | None] | None = None
        self._answer: Tensor | None = None

    def advance(self) -> Iterator[float]:
        self._steps = self._steps or self._recurrence()
        yield from iter(self._steps.__next__, None)

    def _recurrence(self) -> Iterator[float | None]:
        """Yield passes as they are spent, and None at the end of each step."""
        noise = self.system.row_noise()
        precondition = yield from self.system.preconditioner()
        gaps = yield from self.system.gaps()
        residual = gaps - noise * self.dual
        if self.dual.any():
            residual -= yield from self.system.gram(self.dual)
        direction, last = torch.zeros_like(residual), residual.new_ones(len(residual), 1)
        while True:
            descent = precondition(residual)
            decrement = _dot(descent, residual)
            direction = descent.addcmul_(direction, _ratio(decrement, last))
            last = decrement
            image = yield from self.system.gram(direction)
            image.addcmul_(noise, direction)
            length = _ratio(_dot(direction, residual), _dot(direction, image))
            self.dual.addcmul_(length, direction)
            residual.addcmul_(length, image, value=-1)
            self._answer = None

            fitted = torch.sub(gaps, residual, out=image).addcmul_(noise, self.dual, value=-1)
            # The squared residual is twice the duality gap, which bounds the squared error.
            squared_error = residual.square() @ noise.reciprocal()
            self.error = self._relative(squared_error, self.system.sizes(self.dual, fitted))
            misfit = ((gaps - fitted).square_() / noise).to(self.misfit)
            self.misfit.zero_().index_add_(1, self.system.row_groups(), misfit)
            yield None

    def solution(self) -> Tensor:
        if self._answer is None:
            self._answer = self.system.weights(self.dual)
        return self._answer

    def retune(self, ratio: Tensor) -> None:
        self._steps, self._answer, self.error = None, None, math.inf


def _dot(one: Tensor, other: Tensor) -> Tensor:
    return (one * other).sum(1, keepdim=True)


def _ratio(top: Tensor, bottom: Tensor) -> Tensor:
    """A column that is solved exactly, as all-zero targets are, takes no more steps."""
    return torch.where(bottom > 0, top / bottom, 0.0)
