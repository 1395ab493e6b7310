"""Products with a kernel's matrix, in memory that is linear in the number of points."""

import math
from collections.abc import Generator

import torch
from torch import Tensor

from linlap.kernels.base import Kernel, OutOfRange, tile_side, tiled
from linlap.runtime import seeding
from linlap.runtime.processes import ALONE, ProcessGroup

_KEPT = 2**25  # entries; a matrix is kept whole up to this size
_GATHERED = 2**16  # weighted points that are copied at once, out of many without weight
_SAMPLED = 512  # points whose matrix shows the typical rounding error


def cross(kernel: Kernel, weights: Tensor, sources: Tensor, points: Tensor) -> Tensor:
    """Return sum_i weights[:, i] k(sources[i], points): (k, sources) -> (k, points)."""
    side = tile_side(sources)
    width = max(side, side**2 // len(sources))
    depth = max(side, side**2 // len(points))
    parts = []
    for part in points.split(width):
        total = weights.new_zeros(len(weights), len(part))
        for some, factors in zip(sources.split(depth), weights.split(depth, dim=1), strict=True):
            total.addmm_(factors, kernel(some, part))
        parts.append(total)
    return torch.cat(parts, dim=1)


def sparse_cross(kernel: Kernel, weights: Tensor, sources: Tensor, points: Tensor) -> Tensor:
    """Return `cross`, leaving out the sources that have no weight. That halves a first pass."""
    used = weights.any(0).nonzero()[:, 0]
    if len(used) == len(sources):
        return cross(kernel, weights, sources, points)
    total = weights.new_zeros(len(weights), len(points))
    for ids in used.split(_GATHERED) if len(used) else ():
        total += cross(kernel, weights[:, ids], sources[ids], points)
    return total


def diagonal(kernel: Kernel, x: Tensor) -> Tensor:
    return torch.cat([kernel.diagonal(part) for part in x.split(4 * tile_side(x))])


def rounding_error(kernel: Kernel, x: Tensor) -> float:
    """Estimate |E v| / |v| for the error E that the precision of `x` leaves in the matrix."""
    some = x[seeding.permutation(len(x), "rounding")[:_SAMPLED]]
    exact = kernel(some.double(), some.double())
    try:
        rounded = kernel(some, some)
    except OutOfRange:
        return math.inf
    errors = (rounded - exact).square() + (torch.finfo(x.dtype).eps * exact).square()
    own = float(errors.diagonal().mean())
    return math.sqrt(own + len(x) * float(errors.fill_diagonal_(0).mean()))


class KernelMatrix:
    """K on the training points. Vectors are (k, points), in the precision of `x`."""

    def __init__(
        self, kernel: Kernel, x: Tensor, keep: bool = False, group: ProcessGroup = ALONE
    ) -> None:
        self.kernel, self.x, self.group = kernel, x, group
        self.whole = tiled(kernel, x, x) if keep or len(x) ** 2 <= _KEPT else None

    def __len__(self) -> int:
        return len(self.x)

    def matvec(self, vectors: Tensor) -> Generator[float, None, Tensor]:
        """Return K v, yielding the passes as they are spent. Each tile serves its mirror too."""
        if self.whole is not None:
            yield 1.0
            return vectors.to(self.whole) @ self.whole
        side, group = tile_side(self.x), self.group
        points = self.x.split(side)
        parts = [part.to(self.x).contiguous() for part in vectors.split(side, dim=1)]
        totals = [torch.zeros_like(part) for part in parts]
        for i, some in enumerate(points):
            for j in range((i + group.rank) % group.size, i + 1, group.size):
                tile = self.kernel(some, points[j])
                totals[j].addmm_(parts[i], tile)
                if j < i:
                    totals[i].addmm_(parts[j], tile.T)
            yield (i + 1) / math.comb(len(points) + 1, 2)
        return group.total(torch.cat(totals, dim=1))
