"""Stochastic dual descent (Lin et al., 2024), which is `sgd` for a kernel."""

from collections.abc import Generator, Iterator

import torch
from torch import Tensor

from linlap.gp.approximation import affordable_rank, landmarks
from linlap.gp.matrix import diagonal
from linlap.gp.operator import KernelOperator
from linlap.solvers.interface import Solver, Step, Steps
from linlap.solvers.methods.momentum import MOMENTUM, Momentum, largest_curvature
from linlap.solvers.methods.sgd import SGDSolver
from linlap.solvers.preconditioning import Diagonal, LowRank, Preconditioner
from linlap.solvers.rows import HeldRows

_RANK = 256  # of the preconditioner, which then costs about as much as a batch's rows
_CAUTION = 4.0  # at 2, rows of high leverage make the momentum diverge on the UCI sets
_SWEEPS = 12  # in a run, so that the two passes which check it cost little
_MOST_STEPS, _MOST_PASSES = 20_000, 200  # by default, whichever allows more
_ROUNDINGS = 1e3  # of K's trace: the least variance that Woodbury's identity can resolve


class DualDescent(Solver):
    """Minimise w'(K + noise) w / 2 - w'targets.

    A step moves a batch's weights by their own residuals, so its noise vanishes at the answer.
    After the first run, a Nystrom preconditioner keeps K's leading directions from limiting the
    step. It reaches them only once a pass, which would make that first run far worse.
    """

    MEAN_TOLERANCE = 0.1
    BEARABLE_ROUNDING = SGDSolver.BEARABLE_ROUNDING
    cost = SGDSolver.cost
    operator: KernelOperator

    def __init__(self, operator: KernelOperator, tolerance: float) -> None:
        super().__init__(operator, tolerance)
        self.most_passes = max(_MOST_PASSES, _MOST_STEPS / operator.n_batches)
        self._descent = Momentum(operator.centres.clone(), _CAUTION)
        self._diagonal = diagonal(operator.matrix.kernel, operator.matrix.x)
        self._inverse: Preconditioner = (self._diagonal + operator.variances).reciprocal().mul
        self._excess = 1.0  # how far the true inverse can exceed the preconditioner
        self._measured: tuple[Tensor, Step] | None = None  # at the answer

    def advance(self, target: float) -> Steps:
        descent = self._descent
        if self._measured is None:
            yield from self._begin()
            self._measured = yield from self._measure(descent.answer)
        else:
            corrected = yield from descent.run(self.operator, self._gradient)
            measured = yield from self._measure(corrected)
            if descent.review(self._measured[0], measured[0]):
                self._measured = measured
        return self._measured[1]

    def _begin(self) -> Iterator[float]:
        """Make the first run without an exact gradient, which can cost thousands of steps."""
        operator, descent = self.operator, self._descent
        if not operator.centres.any():
            self._pace(sweeps=2)
            corrected = yield from descent.run(operator, self._gradient)
            descent.answer, descent.correction = corrected.nan_to_num_(0.0, 0.0, 0.0), None
        kernel, x = operator.matrix.kernel, operator.matrix.x
        factor = landmarks(kernel, x, affordable_rank(x, _RANK))[1]
        floor = _ROUNDINGS * torch.finfo(x.dtype).eps * float(self._diagonal.sum())
        rest = (self._diagonal - factor.square().sum(0)).clamp(min=floor) + operator.variances
        self._inverse = LowRank(factor, Diagonal(rest))
        self._excess = float((rest / operator.variances).max())
        self._pace(_SWEEPS)

    def _pace(self, sweeps: int) -> None:
        curvature = largest_curvature(self.operator, lambda *x: self._inverse(self._curve(*x)))
        # The momentum adds up a row's kicks, which together must not overshoot its own residual.
        self._descent.step_size = 1 / max(curvature, 1 / (1 - MOMENTUM) / _CAUTION)
        self._descent.run_length = max(self._descent.run_length, sweeps * self.operator.n_batches)

    def _curve(self, rows: HeldRows, directions: Tensor) -> Tensor:
        """Return the batch's entries of (K + noise) d, and zero in the others."""
        curved = torch.zeros_like(directions)
        rows.add_rmatvec(curved, rows.matvec(directions) + directions[:, rows.ids] * rows.noise)
        return curved

    def _gradient(self, rows: HeldRows, correction: Tensor) -> Tensor:
        gradient = self._curve(rows, self._descent.answer + correction)
        rows.add_rmatvec(gradient, -self.operator.targets[:, rows.ids])
        return self._inverse(gradient)

    def _measure(self, weights: Tensor) -> Generator[float, None, tuple[Tensor, Step]]:
        """Return the exact negative gradient r at these weights, and their error."""
        operator, noise = self.operator, self.operator.variances
        fitted = yield from operator.gram_matvec(weights)
        sizes = (fitted * weights).sum(1).clamp(min=0)
        gaps = fitted.neg_().add_(operator.targets).addcmul_(weights, noise, value=-1)
        # The squared error is r'(K + noise)^-1 K r / noise. Bounding that by |r|^2 / noise would
        # count the faint directions that SGD never reaches, and need not. So also estimate it with
        # the preconditioner, scaled up until it exceeds that inverse.
        pulled = yield from operator.gram_matvec(gaps / noise)
        bound = (self._inverse(gaps) * pulled).sum(1).abs() * self._excess
        return gaps, Step(self.relative(bound.minimum((gaps.square() / noise).sum(1)), sizes))

    def solution(self) -> Tensor:
        return self._descent.solution()
