"""Two cheap approximations of a kernel's matrix: through landmarks, and through neighbours."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from linlap.gp.matrix import diagonal, rounding_error
from linlap.kernels.base import Kernel, rows_in_tile, tiled
from linlap.runtime import seeding
from linlap.runtime.precision import TINY
from linlap.runtime.processes import ALONE, ProcessGroup
from linlap.solvers.preconditioning import cholesky, inverse_root

_LEAST_RANK = 32  # takes less memory than the samples' own weights do
_PIVOTS = 64  # drawn at once: enough for matrix products, and few enough to seldom overlap
_ROUNDINGS = 1e4  # a variance that is left counts as rounding error below this many
_SEARCHED = 256  # rows at once; with fewer, preparing the other points is most of the cost
_GROUP = 16  # scores that are screened by their maximum
_ENTRIES = (300_000, 2_500_000)  # in the matrices factorised at once, on a CPU and on a GPU


def groups_at_once(x: Tensor, neighbours: int) -> int:
    """Return for how many points at a time to factorise the matrix of their neighbours."""
    return max(1, _ENTRIES[x.is_cuda] // (neighbours + 1) ** 2)


def affordable_rank(x: Tensor, wanted: int, numbers: float = 2**26) -> int:
    """Lower a rank until its factor takes no more than so many numbers."""
    return min(wanted, len(x), max(_LEAST_RANK, int(numbers) // len(x)))


def landmarks(kernel: Kernel, x: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """Return the indices of some points, and Nystrom's factor F through them: K is about F'F.

    This is randomly pivoted Cholesky (Chen, Epperly, Tropp and Webber, 2022), in blocks. Points
    are drawn in proportion to their unexplained variance, so repeated ones take no landmarks.
    """
    left = diagonal(kernel, x)
    least = _ROUNDINGS * torch.finfo(x.dtype).eps * left
    factor, filled, chosen = x.new_empty(rank, len(x)), 0, []
    for start in range(0, rank, _PIVOTS):
        weights = (left * (left > least)).cpu()
        if not weights.any():
            break
        # Exponential clocks draw without replacement, at any number of points.
        clocks = torch.empty_like(weights, device="cpu").exponential_(
            generator=seeding.generator("pivots", start)
        )
        count = min(_PIVOTS, rank - start, int(weights.count_nonzero()))
        ids = (weights / clocks).topk(count).indices.to(x.device)
        rows = tiled(kernel, x[ids], x).addmm_(factor[:filled, ids].T, factor[:filled], alpha=-1)
        gram = rows[:, ids]
        root = inverse_root(gram, float(least[ids].max() / gram.diagonal().max().clamp(min=TINY)))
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
    # The scores take at most 2^24 numbers, unless that leaves too few rows to be efficient.
    most = rows_in_tile(x, len(x)) if x.is_cuda else min(_SEARCHED, 2**24 // len(x))
    height, found = max(_GROUP, most), []
    for start in range(0, len(points), height):
        limits = None if ends is None else ends[start : start + height, None]
        seen = len(x) if limits is None else max(1, int(limits.max()))
        scores = tiled(kernel, points[start : start + height], x[:seen])
        scores /= spreads[:seen].clamp(min=TINY)
        if limits is not None:
            first = int(limits.min())
            late = torch.arange(first, seen, device=x.device) >= limits
            scores[:, first:].masked_fill_(late, -torch.inf)
        found.append(_largest(scores, count))
    return torch.cat(found)


def _largest(scores: Tensor, count: int) -> Tensor:
    """Return where each row's largest finite scores are, and -1 for those that it lacks."""
    groups = scores.shape[1] // _GROUP
    places = torch.arange(scores.shape[1], device=scores.device).expand_as(scores)
    if groups > 4 * count:
        # They lie in the groups with the largest maxima, and maxima are far cheaper than topk.
        best = (
            scores[:, : _GROUP * groups].unflatten(1, (_GROUP, groups)).amax(1).topk(count).indices
        )
        members = (best[:, None] + groups * places[:1, :_GROUP, None]).flatten(1)
        places = torch.cat([members, places[:, _GROUP * groups :]], dim=1)
    values = F.pad(scores.gather(1, places), (0, count), value=-torch.inf)
    values, chosen = values.topk(count, sorted=False)
    return F.pad(places, (0, count)).gather(1, chosen).masked_fill_(values == -torch.inf, -1)


def conditioning_sets(kernel: Kernel, x: Tensor, own: Tensor, count: int) -> Tensor:
    """Return each of the rows `own` after its nearest earlier rows, (own, count + 1)."""
    if x.dtype != torch.float64 and rounding_error(kernel, x) == math.inf:
        x = x.double()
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

    def __init__(
        self,
        kernel: Kernel,
        x: Tensor,
        factor: Tensor,
        noise: Tensor | float,
        count: int,
        group: ProcessGroup = ALONE,
    ) -> None:
        order = torch.tensor(seeding.permutation(len(x), "vecchia"), device=x.device)
        # Later points have more to search, so the processes take them in turns.
        own = torch.arange(len(x), device=x.device)[group.rank :: group.size]
        sets = order.new_zeros(len(x), count + 1)
        values = factor.new_zeros(sets.shape)
        explained = x.new_empty(factor.T.shape).copy_(factor.T)
        if len(own):
            sets[own] = conditioning_sets(kernel, x[order], own, count)
        present, sets = group.total(sets) >= 0, order[sets]
        variances = torch.as_tensor(noise, dtype=factor.dtype, device=x.device).expand(len(x))
        for rows in own.split(groups_at_once(x, count)) if len(own) else ():
            shared = explained[sets[rows]]
            covariances = (
                kernel.grams(x[sets[rows]]).baddbmm(shared, shared.mT, alpha=-1).to(factor)
            )
            covariances.diagonal(dim1=1, dim2=2).add_(variances[sets[rows]])
            values[rows] = last_conditionals(covariances, present[rows])
        values = group.total(values)
        entries, self._diagonal = values[present], values[:, -1].clone()
        places = torch.stack([order[:, None].expand_as(sets)[present], sets[present]])
        self._forward, self._backward = (
            torch.sparse_coo_tensor(
                index, entries, (len(x), len(x)), check_invariants=False
            ).coalesce()
            for index in (places, places.flip(0))
        )

    def matvec(self, vectors: Tensor) -> Tensor:
        return (self._forward @ vectors.T.contiguous()).T

    def rmatvec(self, vectors: Tensor) -> Tensor:
        return (self._backward @ vectors.T.contiguous()).T

    def log_determinant(self) -> float:
        """In the random order the whitening is triangular."""
        return -2 * float(self._diagonal.log().sum())
