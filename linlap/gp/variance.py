"""Posterior variances that are computed, where samples would only estimate them."""

from collections.abc import Callable

import torch
from torch import Tensor

from linlap.gp import approximation
from linlap.gp.matrix import KernelMatrix, cross, diagonal
from linlap.kernels.base import Kernel, tiled
from linlap.runtime import seeding
from linlap.solvers.budget import finish
from linlap.solvers.preconditioning import cholesky, inverse_root

Variance = Callable[[Tensor], Tensor]  # points -> their posterior variances
_RANK = 1024  # combinations; each is one more column in a single pass over the matrix
_NEIGHBOURS = 128  # their factorisation costs about what a point's row of the matrix does
_PROBES = 64  # as many columns as the default samples. Files hold this many, so it is fixed
_RESOLVED = 1e-14  # of the largest eigenvalue; less is float64's rounding
_EXTRA_NOISE = 1.001  # keeps definite the neighbours that the combinations already hold
_MOST_EXPLAINED = 0.75  # of the bound: a noisy estimate must not take the variance to zero


def dense_variance(kernel: Kernel, x: Tensor, factor: Tensor, points: Tensor) -> Tensor:
    """Return k(x, x) - k'(K + noise)^-1 k, from Cholesky's factor."""
    explained = torch.linalg.solve_triangular(factor, tiled(kernel, x, points), upper=False)
    return kernel.diagonal(points) - explained.square().sum(0)


def probes(x: Tensor, seed: int) -> Tensor:
    """Return the white vectors p whose (K + noise)^-1 p `SubspaceVariance` needs."""
    return seeding.normal_by_point(_PROBES, len(x), x, seed, "probes")


class SubspaceVariance:
    """The variance given a part of the data, less an estimate of what the rest explains.

    The part is some leading combinations of the targets, and each point's neighbours. With A =
    K + noise and w the weights of a prediction from that part, the rest explains r'A^-1 r, where
    r = k - A w. That is small, and is the mean of (r'p)(r'A^-1 p) over white probes p.
    """

    def __init__(
        self, kernel: Kernel, x: Tensor, noise: Tensor | float, solved: Tensor, seed: int
    ) -> None:
        self._kernel, self._x = kernel, x
        self._noise = torch.as_tensor(noise, dtype=torch.float64, device=x.device).expand(len(x))
        self._spreads = diagonal(kernel, x).sqrt()
        rank = approximation.affordable_rank(x, _RANK)
        basis = approximation.landmarks(kernel, x.double(), rank)[1]
        vectors = torch.cat(
            [inverse_root(basis @ basis.T, _RESOLVED) @ basis, probes(x, seed), solved]
        )
        images = finish(KernelMatrix(kernel, x.double()).matvec(vectors))
        images.addcmul_(vectors, self._noise)
        # Combinations Q y that are independent and of unit variance, and their covariance with y.
        count = len(vectors) - 2 * _PROBES
        root = inverse_root(images[:count] @ vectors[:count].T, _RESOLVED)
        basis, self._loadings = root @ vectors[:count], images[:count].T @ root.T
        # Take the probes' share in those combinations out of them: r has none there.
        shares = vectors[count:] @ self._loadings
        self._vectors = torch.cat([basis, vectors[count:] - shares @ basis])
        self._images = images[count:].T - self._loadings @ shares.T

    def __call__(self, points: Tensor) -> Tensor:
        kernel, x, rank = self._kernel, self._x, self._loadings.shape[1]
        products = cross(kernel, self._vectors, x.double(), points.double()).T
        count = min(_NEIGHBOURS, len(x))
        near = approximation.nearest(kernel, points.detach(), x, self._spreads, count)
        variances, step = [], approximation.groups_at_once(x, _NEIGHBOURS)
        for some, ids, own in zip(
            *(whole.split(step) for whole in (points, near, products)), strict=True
        ):
            loadings = torch.cat([self._loadings[ids], own[:, None, :rank]], dim=1)
            group = torch.cat([x[ids], some[:, None]], dim=1).double()
            left = kernel.grams(group).baddbmm(loadings, loadings.mT, alpha=-1)
            noise = torch.diag_embed(_EXTRA_NOISE * self._noise[ids])
            factors = cholesky(left[:, :-1, :-1] + noise, float(self._spreads.max()) ** 2)
            weights = torch.cholesky_solve(left[:, :-1, -1:], factors)
            bound = left[:, -1, -1] - (weights[..., 0] * left[:, :-1, -1]).sum(1)
            one, other = (own[:, rank:] - (weights.mT @ self._images[ids])[:, 0]).chunk(2, dim=1)
            variances.append(
                bound - _trusted_mean(one * other).clamp(min=0).minimum(_MOST_EXPLAINED * bound)
            )
        return torch.cat(variances)


def _trusted_mean(terms: Tensor) -> Tensor:
    """Return each row's mean, shrunk to zero where it is no larger than its standard error."""
    mean, squared_error = terms.mean(1), terms.var(1) / terms.shape[1]
    return mean**3 / (mean.square() + squared_error + 1e-150)
