"""A Gaussian process as the solvers' operator. G G' is K, and z is held as representer weights."""

import math
from collections.abc import Generator, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from linlap.gp import approximation
from linlap.gp.matrix import KernelMatrix, diagonal
from linlap.gp.prior import SAMPLE_BYTES
from linlap.runtime import seeding
from linlap.solvers.cost import Size
from linlap.solvers.operator import GramOperator
from linlap.solvers.preconditioning import LowRank

_BATCH = 512  # rows in a step of SGD
_NEIGHBOURS = 48  # in CG's preconditioner
_PRECONDITIONER_NUMBERS = 2**28  # in its low-rank part, which takes at most an eighth of memory
_ENTRY_FLOPS = 30  # for an entry of K, besides three for each number in a point
_COSTLY_ENTRY_FLOPS = 640  # for a kernel with no random features, such as a deep network's
# A faster solver may take this much: enough for CG on a million points. Past that a pass takes
# hours on a CPU, and the dual solver has an answer within its first.
_SPARE_BYTES = 8e9
# A pass on one typical core: seconds for each entry, and for each point. A GPU is this much faster.
_ENTRY_SECONDS, _POINT_SECONDS, _GPU_SPEED = 2.5e-9, 2e-5, 100


def block_size(n: int) -> int:
    """Rows in a step of the dual solver: as many as leave their factorisation the lesser cost."""
    return min(4096, max(1024, round(12 * math.sqrt(n))))


def _rank(x: Tensor, memory: float) -> int:
    """The dearer a pass, the more rank pays. Long inputs also bring that many large eigenvalues."""
    wanted = max(round(4 * math.sqrt(len(x))), min(2 * x[0].numel(), 1536))
    return approximation.affordable_rank(x, wanted, min(_PRECONDITIONER_NUMBERS, memory / 64))


def size(x: Tensor, samples: int, outputs: int, has_features: bool, memory: float) -> Size:
    n, rows = len(x), min(len(x), block_size(len(x)))
    columns = samples + outputs
    entry = max(_ENTRY_FLOPS + 3 * x[0].numel(), 0 if has_features else _COSTLY_ENTRY_FLOPS)
    seconds = n * (_ENTRY_SECONDS * n + _POINT_SECONDS) / (_GPU_SPEED if x.is_cuda else 1)
    return Size(
        rows=n,
        kept_rows=n,
        weights=n,
        columns=columns,
        groups=1,
        itemsize=x.itemsize,
        explicit=False,
        block_rows=rows,
        batch_outputs=_BATCH,
        base_bytes=4 * x.itemsize * n * columns
        + SAMPLE_BYTES * samples
        + 2 * x.nbytes
        + 24 * rows**2,
        preconditioner_bytes=n * (12 * _rank(x, memory) + 64 * _NEIGHBOURS),
        spare_bytes=_SPARE_BYTES,
        row_flops=n * entry,
        product_flops=n**2 * (entry + 2 * columns),
        stiff=True,
        product_seconds=seconds,
    )


class KernelOperator(GramOperator):
    """Find w = (K + noise)^-1 targets for each column, starting from the weights `centres`.

    A sample's targets are -(f + e), for draws f of the prior and e of the noise. By Matheron's
    rule, f + k(., x) w is then a posterior sample less the mean. The modes' targets are the data.
    """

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
        self.n_batches = math.ceil(len(matrix) / _BATCH)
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

    def diagonal(self) -> Tensor:
        return diagonal(self.matrix.kernel, self.matrix.x)

    def low_rank(self, rank: int) -> Tensor:
        kernel, x = self.matrix.kernel, self.matrix.x
        return approximation.landmarks(kernel, x, approximation.affordable_rank(x, rank))[1]

    def preconditioner(self) -> LowRank:
        kernel, x, noise = self.matrix.kernel, self.matrix.x, self.variances.double()
        factor = approximation.landmarks(kernel, x.double(), _rank(x, self.memory))[1]
        rest = approximation.Neighbours(kernel, x, factor, noise, _NEIGHBOURS, self.matrix.group)
        return LowRank(factor, rest)


@dataclass
class KernelRows:
    matrix: KernelMatrix
    ids: Tensor
    targets: Tensor
    noise: Tensor
    groups: Tensor

    def gram(self) -> Tensor:
        return self.matrix.gram(self.ids)

    def matvec(self, weights: Tensor) -> Tensor:
        return self.matrix.matvec_rows(self.ids, weights)

    def add_rmatvec(self, weights: Tensor, values: Tensor) -> None:
        weights.index_add_(1, self.ids, values)


class WholeMatrix(KernelRows):
    """All the rows in their own order, which need no copy."""

    def gram(self) -> Tensor:
        assert self.matrix.whole is not None
        return self.matrix.whole

    def matvec(self, weights: Tensor) -> Tensor:
        return weights @ self.gram()
