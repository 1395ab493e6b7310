"""A Gaussian process as the solvers' operator. G G' is K, and z is held as representer weights."""

import math
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from linlap.gp import approximation
from linlap.gp.matrix import KernelMatrix, sparse_cross
from linlap.runtime import seeding
from linlap.solvers.operator import Operator
from linlap.solvers.preconditioning import LowRank

BATCH = 512  # rows in a step of SGD
NEIGHBOURS = 48  # in CG's preconditioner
_PRECONDITIONER_NUMBERS = 2**28  # in its low-rank part, which takes at most an eighth of memory


def block_size(n: int) -> int:
    """Rows in a step of the dual solver: as many as leave their factorisation the lesser cost."""
    return min(4096, max(1024, round(12 * math.sqrt(n))))


def preconditioner_rank(x: Tensor, memory: float) -> int:
    """The dearer a pass, the more rank pays. Long inputs also bring that many large eigenvalues."""
    wanted = max(round(4 * math.sqrt(len(x))), min(2 * x[0].numel(), 1536))
    return approximation.affordable_rank(x, wanted, min(_PRECONDITIONER_NUMBERS, memory / 64))


class KernelOperator(Operator):
    """Find w = (K + noise)^-1 targets for each column, starting from the weights `centres`.

    A sample's targets are -(f + e), for draws f of the prior and e of the noise. By Matheron's
    rule, f + k(., x) w is then a posterior sample less the mean. The modes' targets are the data.
    """

    explicit = False
    most_passes = 1000  # since a hard problem would gain a little for ever

    def __init__(
        self,
        matrix: KernelMatrix,
        targets: Tensor,
        noise: Tensor | float,
        n_samples: int,
        seed: int,
        start: Tensor | None,
        memory: float = math.inf,
        first_order: int = 0,
    ) -> None:
        """`noise` is one variance, or each point's.

        `first_order` numbers the random order in which the first pass visits the points.
        """
        self.memory, self._first_order = memory, first_order
        self.matrix, self.targets, self.n_samples, self.seed = matrix, targets, n_samples, seed
        self.variances = torch.as_tensor(noise, dtype=targets.dtype, device=targets.device).expand(
            len(matrix)
        )
        self.noise = self.variances.mean()[None]
        self.n_batches = math.ceil(len(matrix) / BATCH)
        self.centres = targets.new_zeros(()).expand_as(targets) if start is None else start
        draws = seeding.normal_by_point(n_samples, len(matrix), targets, seed, "noise")
        targets[:n_samples].addcmul_(draws, self.variances.sqrt(), value=-1)

    def _partition(self, order: int, parts: int) -> tuple[Tensor, ...]:
        generator = seeding.generator(self.seed, "order", self._first_order + order)
        shuffled = torch.randperm(len(self.matrix), generator=generator, device="cpu")
        return shuffled.to(self.targets.device).tensor_split(parts)

    def row_ids(self, thinning: float) -> Tensor:
        return torch.arange(len(self.matrix), device=self.targets.device)

    def blocks(self, ids: Tensor, thinning: float, order: int) -> Iterator["KernelRows"]:
        return map(self._rows, self._partition(order, math.ceil(len(ids) / block_size(len(ids)))))

    def _rows(self, ids: Tensor) -> "KernelRows":
        # The solver's dual variables count from the start, so take out the start's own share.
        noise = self.variances[ids]
        targets = self.targets[:, ids] - noise * self.centres[:, ids]
        return KernelRows(self.matrix, ids, targets, noise, torch.zeros_like(ids))

    def batches(self, order: int | None) -> Iterator["KernelRows"]:
        parts = [self.row_ids(0.0)] if order is None else self._partition(order, self.n_batches)
        return map(self._rows, parts)

    def all_rows(self) -> Generator[float, None, "KernelRows"]:
        yield 1.0
        return WholeMatrix(**vars(self._rows(self.row_ids(0.0))))

    def gram_matvec(self, values: Tensor) -> Generator[float, None, Tensor]:
        return self.matrix.matvec(values)

    def matvec(self, weights: Tensor) -> Generator[float, None, Tensor]:
        return self.matrix.matvec(weights)

    def add_rmatvec(self, weights: Tensor, values: Tensor) -> Iterator[float]:
        weights += values
        yield from ()

    def sizes(self, answers: Tensor) -> Tensor:
        """Return w'K w, taking K w to be what it is at the solution."""
        fitted = torch.addcmul(self.targets, answers, self.variances, value=-1)
        return fitted.mul_(answers).sum(1).clamp(min=0)

    def dual_sizes(self, dual: Tensor, fitted: Tensor, prior: Tensor) -> Tensor:
        return ((self.centres + dual) * (fitted + prior)).sum(1).clamp(min=0)

    def preconditioner(self) -> LowRank:
        kernel, x, noise = self.matrix.kernel, self.matrix.x, self.variances.double()
        factor = approximation.landmarks(kernel, x.double(), preconditioner_rank(x, self.memory))[1]
        rest = approximation.Neighbours(kernel, x, factor, noise, NEIGHBOURS, self.matrix.group)
        return LowRank(factor, rest)


@dataclass
class KernelRows:
    matrix: KernelMatrix
    ids: Tensor
    targets: Tensor
    noise: Tensor
    groups: Tensor

    def gram(self) -> Tensor:
        matrix, ids = self.matrix, self.ids
        if matrix.whole is not None:
            return matrix.whole[ids[:, None], ids]
        return matrix.kernel(matrix.x[ids], matrix.x[ids])

    def matvec(self, weights: Tensor) -> Tensor:
        matrix, points = self.matrix, self.matrix.x[self.ids]
        if matrix.whole is not None:
            return weights @ matrix.whole[self.ids].T
        product = partial(sparse_cross, matrix.kernel, weights, matrix.x)
        return matrix.group.split(len(points), lambda part: product(points[part]).T).T

    def add_rmatvec(self, weights: Tensor, values: Tensor) -> None:
        weights.index_add_(1, self.ids, values)


class WholeMatrix(KernelRows):
    """All the rows in their own order, which need no copy."""

    def gram(self) -> Tensor:
        assert self.matrix.whole is not None
        return self.matrix.whole

    def matvec(self, weights: Tensor) -> Tensor:
        return weights @ self.gram()
