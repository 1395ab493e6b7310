"""The dense answer, by Cholesky's factorisation in float64."""

import math
from collections.abc import Generator, Iterator

import torch
from torch import Tensor

from linlap.solvers.interface import Block, Problem, Solver


class ExactSolver(Solver):
    """Read G once, then solve z = t + G'(G G' + I)^-1 (y - G t) for any prior and noise.

    Rotating the rows of one noise group changes no answer, so QR keeps at most weights + k rows
    of each, however much data there is.
    """

    STATE = ("answer", "misfit", "shares", "free", "rows", "counts", "whitened")

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self.answer = problem.centres
        self.rows: list[Tensor] = []  # for each group [G, y], with the samples' y at unit noise
        self.counts = torch.zeros_like(problem.noise)
        self.shares = torch.zeros_like(problem.centres[0])
        self.free = torch.zeros_like(problem.noise)
        self.whitened = problem.centres[:0].double()  # W, with H^-1 = I - W'W

    def advance(self) -> Iterator[float]:
        if not self.rows:
            yield from self._read()
        centres, size = self.problem.centres.double(), self.problem.centres.shape[1]
        kept = self.counts.new_tensor([len(rows) for rows in self.rows]).long()
        groups = torch.repeat_interleave(kept)
        stacked, std = torch.cat(self.rows), self.problem.noise.double().sqrt()[groups, None]
        matrix, targets = stacked[:, :size].div_(std), stacked[:, size:]
        targets[:, self.problem.n_samples :] /= std

        system = matrix @ matrix.T
        system.diagonal().add_(1)
        factor = torch.linalg.cholesky(system)
        dual = torch.cholesky_solve(targets - matrix @ centres.T, factor).T
        self.answer = (centres + dual @ matrix).to(self.answer.dtype)
        self.misfit = torch.zeros_like(self.misfit).index_add_(
            1, groups, dual.square().to(self.misfit)
        )
        self.whitened = torch.linalg.solve_triangular(factor, matrix, upper=False)
        shares = self.whitened.square().sum(0)
        self.shares = shares.to(self.shares)
        if len(self.rows) == 1:
            self.free = (self.counts.double() - shares.sum()).to(self.free)
        else:
            leverage = 1 - torch.cholesky_inverse(factor).diagonal()
            self.free = self.counts.double().index_add(0, groups, -leverage).to(self.free)
        self.error = 0.0

    def _read(self) -> Generator[float, None, None]:
        ids = self.problem.row_ids(0.0)
        width = sum(self.problem.centres.shape)
        empty = self.problem.centres.new_zeros(0, width).double()
        pending = [[empty] for _ in self.problem.noise]
        counts = torch.zeros_like(self.counts)
        for block in self.problem.blocks(ids, 0.0, 0):
            assert isinstance(block, Block)
            targets = block.targets.T.double().clone()
            targets[:, : self.problem.n_samples] /= block.noise.double().sqrt()[:, None]
            rows = torch.cat([block.matrix.double(), targets], dim=1)
            for group, parts in enumerate(pending):
                parts.append(rows[block.groups == group])
                counts[group] += len(parts[-1])
                if sum(map(len, parts)) > 4 * width:
                    parts[:] = [_compress(parts)]
            yield len(rows) / len(ids)
        self.rows, self.counts = [_compress(parts) for parts in pending], counts

    def solution(self) -> Tensor:
        return self.answer

    def retune(self, ratio: Tensor) -> None:
        for rows in self.rows:
            rows[:, : len(ratio)] *= ratio
        self.error = math.inf

    def apply_covariance(self, vector: Tensor) -> Tensor:
        """Return H^-1 vector."""
        return (vector - self.whitened @ vector.double() @ self.whitened).to(vector.dtype)

    def determined(self) -> tuple[Tensor, float]:
        return self.shares, 0.0

    def freedom(self) -> Tensor:
        return self.free


def _compress(parts: list[Tensor]) -> Tensor:
    rows = torch.cat(parts)
    return rows if len(rows) <= rows.shape[1] else torch.linalg.qr(rows, mode="r").R
