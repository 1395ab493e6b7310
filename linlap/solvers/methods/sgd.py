"""Sample-then-optimise SGD (Antoran, Padhy et al., 2023), from matrix-free products alone."""

import math

import torch
from torch import Tensor

from linlap.solvers.interface import Cost, Record, Size, Solver, Step, Steps
from linlap.solvers.methods.momentum import Momentum, largest_curvature
from linlap.solvers.methods.primal_cg import gradient
from linlap.solvers.operator import Operator
from linlap.solvers.rows import Rows

_USUAL_PASSES = 400  # tuned fits of small networks take from 44 to over 480


class SGDSolver(Solver):
    """A run minimises |G d|^2 + |d - r|^2, where r is the exact negative gradient at the answer.

    All the noise thus sits in the regulariser, as in the paper, and the variance of the minibatch
    gradients shrinks from run to run. As H >= I, |r| bounds the error.
    """

    # It never reaches the directions that rounding hides.
    BEARABLE_ROUNDING = math.inf

    def __init__(self, operator: Operator, tolerance: float) -> None:
        super().__init__(operator, tolerance)
        self._descent = Momentum(operator.centres.clone(), caution=2.0)
        self._residual = torch.zeros_like(operator.centres)

    @classmethod
    def cost(cls, size: Size) -> Cost:
        passes = (_USUAL_PASSES, 1600) if size.stiff else (100, 1000)
        numbers = size.columns * (3 * size.weights + 4 * size.batch_outputs)
        return Cost(2 * _USUAL_PASSES * size.product_flops, size.itemsize * numbers, passes)

    def advance(self, target: float) -> Steps:
        descent = self._descent
        if not descent.step_size:
            self._residual, self.misfit = yield from gradient(self.operator, descent.answer)
            descent.step_size = 1 / largest_curvature(self.operator, self._curve)
        else:
            corrected = yield from descent.run(
                self.operator, lambda rows, d: self._curve(rows, d).sub_(self._residual)
            )
            residual, misfit = yield from gradient(self.operator, corrected)
            if descent.review(self._residual, residual):
                self._residual, self.misfit = residual, misfit
        return Step(self.relative(self._residual.square().sum(1)))

    def _curve(self, rows: Rows, directions: Tensor) -> Tensor:
        """Return this batch's estimate of the Hessian times each direction."""
        curved = directions.clone()
        rows.add_rmatvec(curved, rows.matvec(directions) * (self.operator.n_batches / rows.noise))
        return curved

    def solution(self) -> Tensor:
        return self._descent.solution()

    def retune(self, operator: Operator, ratio: Tensor) -> bool:
        self._descent.answer[operator.n_samples :] /= ratio
        self.operator, self._descent.step_size = operator, 0.0
        return True

    def record(self) -> Record:
        descent = {key: x for key, x in vars(self._descent).items() if key != "correction"}
        return descent | {"residual": self._residual, "misfit": self.misfit}

    def restore(self, record: Record) -> None:
        own: Record = {
            key: x.to(self.misfit) if isinstance(x, Tensor) else x for key, x in record.items()
        }
        self._residual, self.misfit = own.pop("residual"), own.pop("misfit")
        self._descent = Momentum(**own)
