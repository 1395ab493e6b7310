"""Two cheap approximations of a kernel's matrix: through landmarks, and through neighbours."""

import torch
from torch import Tensor

from linlap import seeding
from linlap.gp.matrix import diagonal, tile_side, tiled
from linlap.kernels.base import Kernel
from linlap.solvers.preconditioning import cholesky, inverse_root


def affordable_rank(x: Tensor, wanted: int) -> int:
    """Lower a rank until its factor takes no more than 2^26 numbers, as far as 32."""
    return min(wanted, len(x), max(32, 2**26 // len(x)))


def landmarks(kernel: Kernel, x: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """Return the indices of some points, and Nystrom's factor F through them: K is about F'F.

    This is randomly pivoted Cholesky (Chen, Epperly, Tropp and Webber, 2022), in blocks. Points
    are drawn in proportion to their unexplained variance, so repeated ones take no landmarks.
    """
    left = diagonal(kernel, x)
    least = 1e4 * torch.finfo(x.dtype).eps * left
    factor, filled, chosen = x.new_empty(rank, len(x)), 0, []
    for start in range(0, rank, 64):
        weights = (left * (left > least)).cpu()
        if not weights.any():
            break
        # Exponential clocks draw without replacement, at any number of points.
        clocks = torch.empty_like(weights).exponential_(
            generator=seeding.generator("pivots", start)
        )
        count = min(64, rank - start, int(weights.count_nonzero()))
        ids = (weights / clocks).topk(count).indices.to(x.device)
        rows = tiled(kernel, x[ids], x).addmm_(factor[:filled, ids].T, factor[:filled], alpha=-1)
        gram = rows[:, ids]
        root = inverse_root(gram, float(least[ids].max() / gram.diagonal().max().clamp(min=1e-30)))
        new = torch.mm(root, rows, out=factor[filled : filled + len(root)])
        left, filled = left - new.square().sum(0), filled + len(new)
        chosen.append(ids)
    return torch.cat(chosen) if chosen else x.new_zeros(1).long(), factor[:filled]


def nearest(
    kernel: Kernel,
    points: Tensor,
    x: Tensor,
    spreads: Tensor,
    count: int,
    ends: Tensor | None = None,
) -> Tensor:
    """Return, for each point, the `count` rows of x that it is most correlated with.

    `spreads` is the prior standard deviation at x. A point sees only the rows before its entry of
    `ends`, and -1 stands for a neighbour that it lacks.
    """
    height, width, found = tile_side(x) // 8, tile_side(x) * 8, []
    for start in range(0, len(points), height):
        some = points[start : start + height]
        limits = None if ends is None else ends[start : start + height, None]
        scores, ids = [x.new_full((len(some), count), -torch.inf)], []
        ids.append(torch.full_like(scores[0], -1, dtype=torch.long))
        for first in range(0, len(x) if limits is None else int(limits.max()), width):
            part = slice(first, first + width)
            tile = kernel(some, x[part]) / spreads[part].clamp(min=1e-30)
            if limits is not None and first + width > limits.min():
                columns = torch.arange(first, first + tile.shape[1], device=x.device)
                tile.masked_fill_(columns >= limits, -torch.inf)
            best = tile.topk(min(count, tile.shape[1]), sorted=False)
            scores.append(best.values)
            ids.append(best.indices + first)
        best = torch.cat(scores, dim=1).topk(count, sorted=False)
        chosen = torch.cat(ids, dim=1).gather(1, best.indices)
        found.append(chosen.masked_fill_(best.values == -torch.inf, -1))
    return torch.cat(found)


def conditioning_sets(kernel: Kernel, x: Tensor, own: Tensor, count: int) -> Tensor:
    """Return each of the rows `own` after its nearest earlier rows, (own, count + 1)."""
    spreads = diagonal(kernel, x).sqrt()
    return torch.cat([nearest(kernel, x[own], x, spreads, count, own), own[:, None]], dim=1)


def last_conditionals(covariances: Tensor, present: Tensor) -> Tensor:
    """Return w for each group, such that w.y is its last value's standardised innovation."""
    identity = torch.eye(present.shape[1], dtype=covariances.dtype, device=covariances.device)
    both = present[:, :, None] & present[:, None, :]
    factors = cholesky(torch.where(both, covariances, identity))
    last = identity[:, -1:].expand(len(factors), -1, -1)
    return torch.linalg.solve_triangular(factors.mT, last, upper=True)[..., 0]


class Neighbours:
    """A sparse `Whitening` of K - F'F + noise (Vecchia, 1988).

    In a random order, each point is predicted from its nearest earlier ones. That captures the
    short-range structure which a low rank misses, and so costs little more when noise is small.
    """

    def __init__(self, kernel: Kernel, x: Tensor, factor: Tensor, noise: float, count: int) -> None:
        order = torch.tensor(seeding.permutation(len(x), "vecchia"), device=x.device)
        sets = conditioning_sets(kernel, x[order], torch.arange(len(x), device=x.device), count)
        present, sets, explained = sets >= 0, order[sets], factor.T.to(x).contiguous()
        values = []
        for ids, mask in zip(sets.split(128), present.split(128), strict=True):
            shared = explained[ids]
            covariances = kernel.grams(x[ids]).baddbmm(shared, shared.mT, alpha=-1).to(factor)
            covariances.diagonal(dim1=1, dim2=2).add_(noise)
            values.append(last_conditionals(covariances, mask))
        places = torch.stack([order[:, None].expand_as(sets)[present], sets[present]])
        self._forward, self._backward = (
            torch.sparse_coo_tensor(
                index, torch.cat(values)[present], (len(x), len(x)), check_invariants=False
            ).coalesce()
            for index in (places, places.flip(0))
        )

    def apply(self, vectors: Tensor) -> Tensor:
        return (self._forward @ vectors.T.contiguous()).T

    def transpose(self, vectors: Tensor) -> Tensor:
        return (self._backward @ vectors.T.contiguous()).T
