"""The problem in weight space, H z = t + G'y / noise, and the form that `cg` takes there."""

import math
from collections.abc import Generator

import torch
from torch import Tensor

from linlap.solvers.interface import Cost, Record, Size, Solver, Step, Steps
from linlap.solvers.methods.cg import capacity, dot, quotient
from linlap.solvers.operator import Operator
from linlap.solvers.preconditioning import cholesky

_MOST_WEIGHTS = 2**13  # whose matrices take 1.3 GB, and some seconds to factorise in each round
# What is left is a lag behind the sample, which enters a variance unsquared, so it counts for more.
_LAG = 4.0
_STEPS = (30, 100)  # of a tuned fit, few and many


def gradient(operator: Operator, weights: Tensor) -> Generator[float, None, tuple[Tensor, Tensor]]:
    """Return the exact negative gradient at these weights, and the misfit by column and group."""
    residual = operator.centres - weights
    misfit = residual.new_zeros(len(residual), len(operator.noise))
    for rows in operator.batches(0):
        gap = rows.targets - rows.matvec(weights)
        rows.add_rmatvec(residual, gap / rows.noise)
        misfit.index_add_(1, rows.groups, gap.square() / rows.noise)
        yield 1 / operator.n_batches
    return residual, misfit


def suits(size: Size) -> bool:
    """Return whether the weights are the smaller side, and more than the rows' sketch spans."""
    return size.explicit and capacity(size.rows) < size.weights < min(size.rows, _MOST_WEIGHTS)


class PrimalCG(Solver):
    """Conjugate gradients on H = I + G'G / noise, which keeps nothing for each row.

    The preconditioner is H itself, formed once from a product for each weight. A product takes all
    of an example's outputs at once, where a row takes one. It follows any change of the prior
    exactly, and the steps make up for the groups' noise levels, which move apart as they are tuned.
    """

    ATOMIC = True
    SAVED = ("answer", "misfit")

    def __init__(self, operator: Operator, tolerance: float) -> None:
        super().__init__(operator, tolerance)
        self.answer = operator.centres.clone()
        self._matrix: Tensor | None = None  # G'G / noise, at the noise below
        self._noise, self._rounding = operator.noise, 0.0
        self._cholesky: Tensor | None = None
        self._excess = 1.0  # how far H^-1 can exceed the preconditioner
        self._residual: Tensor | None = None
        self._newton = self._direction = self.answer

    @classmethod
    def cost(cls, size: Size) -> Cost:
        forming = size.weights / size.columns
        few, many = (forming + steps for steps in _STEPS)
        solves = 8 * many * size.columns * size.weights**2 + size.rounds * size.weights**3
        memory = (16 + size.itemsize) * size.weights**2
        return Cost(many * size.product_flops + solves, memory, (few, many), forming)

    def advance(self, target: float) -> Steps:
        if self._matrix is None:
            yield from self._form()
        if self._residual is None:
            yield from self._measure()
        assert self._residual is not None
        direction, decrement = self._direction, dot(self._residual, self._newton)
        image = direction + (yield from self._curve(direction))
        length = quotient(decrement, dot(direction, image))
        self.answer.addcmul_(length, direction)
        self._residual.addcmul_(length, image, value=-1)
        self._newton = self._precondition(self._residual)
        keep = quotient(dot(self._residual, self._newton), decrement)
        self._direction = self._newton + keep * direction
        # The recurrence drifts, and does not follow the misfit.
        if self._error() <= target:
            yield from self._measure()
        return Step(self._error())

    def _error(self) -> float:
        assert self._residual is not None
        return _LAG * self.relative(self._excess * dot(self._residual, self._newton)[:, 0].abs())

    def _measure(self) -> Generator[float, None, None]:
        self._residual, self.misfit = yield from gradient(self.operator, self.answer)
        self._newton = self._direction = self._precondition(self._residual)

    def _curve(self, vectors: Tensor) -> Generator[float, None, Tensor]:
        """Return G'G v / noise."""
        images = torch.zeros_like(vectors)
        for rows in self.operator.batches(None):
            rows.add_rmatvec(images, rows.matvec(vectors) / rows.noise)
            yield len(vectors) / len(self.answer) / self.operator.n_batches
        return images

    def _form(self) -> Generator[float, None, None]:
        columns, weights = self.answer.shape
        matrix = torch.eye(weights, dtype=self.answer.dtype, device=self.answer.device)
        for units in matrix.split(columns):
            units.copy_((yield from self._curve(units)))
        # The products' errors show as asymmetry. Its norm bounds what they do to an eigenvalue.
        roots = matrix.diagonal().clamp(min=1).rsqrt()
        errors = (matrix - matrix.T).mul_(roots).mul_(roots[:, None])
        self._rounding = 2 * float(errors.norm()) / math.sqrt(weights)
        self._matrix, self._noise = matrix, self.operator.noise

    def _precondition(self, vectors: Tensor) -> Tensor:
        if self._cholesky is None:
            assert self._matrix is not None
            quieter = (self._noise / self.operator.noise).double()
            typical = float(quieter.log().mean().exp())
            hessian = self._matrix.to(torch.float64, copy=True).mul_(typical)
            damping = self._rounding * hessian.diagonal()
            hessian.diagonal().add_(1 + damping)
            self._excess = typical / float(quieter.min()) + float(damping.mean())
            self._cholesky = cholesky(hessian)
        half = torch.linalg.solve_triangular(self._cholesky, vectors.double().T, upper=False)
        return torch.linalg.solve_triangular(self._cholesky.T, half, upper=True).T.to(vectors)

    def solution(self) -> Tensor:
        return self.answer

    def retune(self, operator: Operator, ratio: Tensor) -> bool:
        if self._matrix is not None:
            self._matrix.mul_(ratio).mul_(ratio[:, None])
        self.answer[operator.n_samples :] /= ratio
        self.operator, self._cholesky, self._residual = operator, None, None
        return True

    def restore(self, record: Record) -> None:
        if "dual" in record:  # the same solver's, in the space of the rows
            sum(self.operator.add_rmatvec(self.answer, record["dual"]))
        super().restore({"answer": self.answer} | record)
