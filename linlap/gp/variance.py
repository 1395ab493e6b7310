"""Posterior variances that are computed, where samples would only estimate them."""

from collections.abc import Callable

import torch
from torch import Tensor

from linlap.gp import approximation
from linlap.gp.matrix import KernelMatrix, cross, diagonal, tiled
from linlap.kernels.base import Kernel
from linlap.solvers.budget import finish
from linlap.solvers.preconditioning import cholesky, inverse_root

Variance = Callable[[Tensor], Tensor]  # points -> their posterior variances
_RANK, _NEIGHBOURS = 1024, 128


class DenseVariance:
    """k(x, x) - k'(K + noise)^-1 k, from Cholesky's factor."""

    def __init__(self, kernel: Kernel, x: Tensor, factor: Tensor) -> None:
        self._kernel, self._x, self._factor = kernel, x, factor

    def __call__(self, points: Tensor) -> Tensor:
        columns = tiled(self._kernel, self._x, points)
        explained = torch.linalg.solve_triangular(self._factor, columns, upper=False)
        return self._kernel.diagonal(points) - explained.square().sum(0)


class SubspaceVariance:
    """The variance given some leading combinations of the targets and each point's neighbours.

    Those are a part of the data, so this is never below the exact variance. Memory is linear in n.
    """

    def __init__(self, kernel: Kernel, x: Tensor, noise: float) -> None:
        self._kernel, self._x, self._noise = kernel, x, noise
        self._spreads = diagonal(kernel, x).sqrt()
        basis = approximation.landmarks(
            kernel, x.double(), approximation.affordable_rank(x, _RANK)
        )[1]
        basis = inverse_root(basis @ basis.T, 1e-14) @ basis
        images = finish(KernelMatrix(kernel, x).product(basis)).double().add_(basis, alpha=noise)
        # Combinations Q y that are independent and of unit variance, and their covariance with y.
        root = inverse_root(images @ basis.T, 1e-14)
        self._basis, self._images = root @ basis, images.T @ root.T

    def __call__(self, points: Tensor) -> Tensor:
        kernel, x = self._kernel, self._x
        shared = cross(kernel, self._basis, x.double(), points.double()).T
        near = approximation.nearest(
            kernel, points.detach(), x, self._spreads, min(_NEIGHBOURS, len(x))
        )
        variances = []
        for some, ids, own in zip(points.split(16), near.split(16), shared.split(16), strict=True):
            loadings = torch.cat([self._images[ids], own[:, None]], dim=1)
            group = torch.cat([x[ids], some[:, None]], dim=1).double()
            left = kernel.grams(group).baddbmm(loadings, loadings.mT, alpha=-1)
            # A trace of extra noise, for neighbours that the combinations already hold.
            noise = 1.001 * self._noise * torch.eye(ids.shape[1]).to(left)
            factors = cholesky(left[:, :-1, :-1] + noise)
            explained = torch.linalg.solve_triangular(factors, left[:, :-1, -1:], upper=False)
            variances.append(left[:, -1, -1] - explained.square().sum((1, 2)))
        return torch.cat(variances)
