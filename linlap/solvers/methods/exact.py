"""The dense answer, by Cholesky's factorisation in float64."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from linlap.solvers.interface import Cost, Record, Size, Solver, Statistics, Step, Steps
from linlap.solvers.operator import Operator
from linlap.solvers.preconditioning import noisy_factor
from linlap.solvers.rows import BACKLOG, HeldRows, Reduced


class ExactSolver(Solver):
    """Read G once, then solve z = t + G'(G G' + noise)^-1 (y - G t) for any prior and noise.

    The answer is checked by its residual, and each further step refines it.
    """

    ATOMIC = FACTORISES = True
    TOLERANCE = MEAN_TOLERANCE = 0.005
    BEARABLE_ROUNDING = 0.0

    def __init__(self, operator: Operator, tolerance: float) -> None:
        super().__init__(operator, tolerance)
        self._rows: HeldRows | None = None
        self._answer = operator.centres
        self._dual = self._whitened = operator.centres[:0].double()  # W, with H^-1 = I - W'W

    @classmethod
    def cost(cls, size: Size) -> Cost:
        if size.row_numbers:
            return Cost(math.inf, math.inf)
        # The arithmetic is in float64, and a kernel's exact variances cost as much as its factor.
        if not size.explicit:
            return Cost(1.6 * size.rows**3, 17 * size.rows**2, (1, 1))
        width = size.weights + size.columns
        kept = min(size.rows, size.groups * width)
        reduction = 8 * size.rows * width**2 if kept < size.rows else 0
        solves = 6 * size.rounds * kept**2 * (width + kept / 3)
        reading = size.rows * size.row_flops + size.mode_flops
        held = 3 * min(size.rows, BACKLOG * kept) * width + 3 * kept**2 + 3 * size.rows
        block = 2 * size.itemsize * min(size.block_rows, size.rows) * size.weights
        # It has no answer until every row is read, which with dense outputs takes many products.
        least = size.rows * size.row_flops / size.product_flops
        return Cost(reading + reduction + solves, 8 * held + block, (1, 1), least)

    def advance(self, target: float) -> Steps:
        if self._rows is None:
            self._rows = yield from self.operator.all_rows()
        return self._refine(self._rows)

    def _refine(self, rows: HeldRows) -> Step:
        if self.factor is None:
            self.factor = noisy_factor(rows.gram(), rows.noise)
            self._dual = torch.zeros_like(rows.targets)
            if isinstance(rows, Reduced):
                self._whitened = torch.linalg.solve_triangular(
                    self.factor, rows.matrix, upper=False
                )
            self._exact = self.operator.centres.double().clone()
            self._gap = rows.targets - rows.matvec(self._exact)
        step = torch.cholesky_solve(self._gap.T, self.factor).T
        self._dual += step
        rows.add_rmatvec(self._exact, step)
        misses = rows.targets - rows.matvec(self._exact)
        self._gap = misses - rows.noise * self._dual
        self._answer = self._exact.to(self.operator.centres.dtype)
        misfit = (misses.square() / rows.noise).to(self.misfit)
        self.misfit = torch.zeros_like(self.misfit).index_add_(1, rows.groups, misfit)
        squared_error = (self._gap.square() / rows.noise).sum(1)
        return Step(self.relative(squared_error, self.operator.sizes(self._exact)))

    def solution(self) -> Tensor:
        return self._answer

    def retune(self, operator: Operator, ratio: Tensor) -> bool:
        rows = self._rows
        assert isinstance(rows, Reduced)
        noise, targets = operator.noise.double()[rows.groups], rows.targets.clone()
        targets[: operator.n_samples] *= (noise / rows.noise).sqrt()
        self._rows = replace(rows, matrix=rows.matrix * ratio, targets=targets, noise=noise)
        self.operator, self.factor = operator, None
        return True

    def covariance(self, vectors: Tensor) -> Tensor:
        return (vectors - vectors.double() @ self._whitened.T @ self._whitened).to(vectors)

    def statistics(self, answers: Tensor | None = None) -> Statistics:
        rows, shares = self._rows, self._whitened.square().sum(0)
        if not isinstance(rows, Reduced) or self.factor is None:
            return super().statistics(answers)
        freedom = rows.counts - shares.sum()
        if len(rows.counts) > 1:
            leverage = 1 - rows.noise * torch.cholesky_inverse(self.factor).diagonal()
            freedom = rows.counts.index_add(0, rows.groups, -leverage)
        return Statistics(shares, 0.0, self.misfit[-1], freedom)

    def record(self) -> Record:
        rows = self._rows
        if not isinstance(rows, Reduced):
            return {}
        whole = torch.cat([rows.matrix, rows.targets.T], dim=1)
        by_group = [whole[rows.groups == group] for group in range(len(rows.counts))]
        return {"rows": by_group, "counts": rows.counts}

    def restore(self, record: Record) -> None:
        weights, noise = self.operator.centres.shape[1], self.operator.noise
        self._rows = Reduced.of(record["rows"], record["counts"], weights, noise)
        self._refine(self._rows)
