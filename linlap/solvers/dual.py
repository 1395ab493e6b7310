"""Stochastic block descent on the dual: the fast path."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from linlap.solvers.interface import Problem, Rows, Solver, TailAverage, shrinkage


class DualSolver(Solver):
    """Keep z = t + G'a, and solve exactly for one block of a at a time:

    step = (G G' + noise)^-1 (y - G z - noise a);  a += step;  z += G' step.

    A row is computed once for all the columns, and there is no step size.
    """

    STATE = ("ids", "dual", "iterate", "average", "misfit", "residual", "sweeps")
    LENIENCY = 10.0

    def __init__(self, problem: Problem, thinning: float) -> None:
        super().__init__(problem)
        self.thinning = thinning
        self.ids = problem.row_ids(thinning)
        self.dual = problem.centres.new_zeros(len(problem.centres), len(self.ids))
        self.iterate = problem.centres.clone()
        self.average = self.iterate
        self.residual = problem.centres.new_zeros(len(problem.centres))
        self.sweeps = 0
        self._caution = problem.centres.new_ones(())

    def advance(self) -> Iterator[float]:
        residual, misfit = torch.zeros_like(self.residual), torch.zeros_like(self.misfit)
        tail, done = TailAverage(self.iterate, start=0.7), 0
        for block in self.problem.blocks(self.ids, self.thinning, self.sweeps):
            slots = torch.searchsorted(self.ids, block.ids)
            gap = block.targets - block.apply(self.iterate) - block.noise * self.dual[:, slots]
            step = self._solve(block, gap)
            self.dual[:, slots] += step
            block.add(self.iterate, step)
            residual += (gap.square() / block.noise).sum(1)
            misfit.index_add_(1, block.groups, self.dual[:, slots].square() * block.noise)
            done += len(slots)
            tail.add(self.iterate, done / len(self.ids))
            self.average = tail.value
            yield len(slots) / len(self.ids)
        # The squared residual is twice the duality gap, which bounds the squared error.
        left = shrinkage(float(residual.sum()), float(self.residual.sum())) * residual
        self.error = self._relative(left, self._sizes())
        self.residual, self.misfit = residual, misfit
        self.sweeps += 1

    def solution(self) -> Tensor:
        return self.average

    def latest(self) -> Tensor:
        return self.iterate

    def retune(self, ratio: Tensor) -> None:
        self.iterate.sub_(self.problem.centres).mul_(ratio).add_(self.problem.centres)
        # A weaker prior brings in more rows. They start at zero, which keeps z = t + G'a.
        ids = torch.cat([self.ids, self.problem.row_ids(self.thinning)]).unique()
        dual = self.dual.new_zeros(len(self.dual), len(ids))
        dual[:, torch.searchsorted(ids, self.ids)] = self.dual
        self.ids, self.dual, self.error = ids, dual, math.inf

    def _solve(self, block: Rows, gap: Tensor) -> Tensor:
        gram = block.gram()
        # Damping by the product's rounding error keeps the step safe and moves no fixed point.
        rounding = 4 * math.sqrt(len(gram)) * torch.finfo(gram.dtype).eps * gram.diagonal()
        # float64: at low noise this block's condition number passes 1e7.
        system = gram.double() + torch.diag(block.noise.double() + self._caution * rounding)
        factor, failed = torch.linalg.cholesky_ex(system)
        # Asking whether it failed would stall a GPU. Such a block waits for the next sweep.
        self._caution = torch.where(failed > 0, 8 * self._caution, self._caution)
        step = torch.cholesky_solve(gap.double().T, factor).T.to(gap.dtype)
        return step.masked_fill(failed > 0, 0)
