"""Approximate inverses of a Gram matrix plus noise."""

from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

Preconditioner = Callable[[Tensor], Tensor]  # (k, rows) -> (k, rows), symmetric and positive
# Of the mean diagonal entry: from float64's rounding in a long sum up to float32's. Each
# is added after a failure, so the last is never tried.
_JITTERS = (1e-13, 1e-11, 1e-9, 1e-7, 1e-5, 0.0)


class Whitening(Protocol):
    """A matrix W whose W'W is the inverse of a covariance. It acts on each of k vectors."""

    def matvec(self, vectors: Tensor) -> Tensor: ...

    def rmatvec(self, vectors: Tensor) -> Tensor: ...

    def log_determinant(self) -> float:
        """Return that of the covariance."""


class Diagonal:
    def __init__(self, variances: Tensor) -> None:
        self._scale = variances.rsqrt()

    def matvec(self, vectors: Tensor) -> Tensor:
        return vectors * self._scale

    rmatvec = matvec

    def log_determinant(self) -> float:
        return -2 * float(self._scale.log().sum())


class LowRank:
    """The inverse of F'F + S by Woodbury's identity, for F of few rows and a whitening of S.

    F is overwritten, since it may be the largest thing in memory.
    """

    def __init__(self, factor: Tensor, rest: Whitening) -> None:
        self._rest, self._factor = rest, factor
        for rows in factor.split(64):
            rows.copy_(rest.matvec(rows))
        self._values, self._vectors = spectrum(self._factor)

    def __call__(self, vectors: Tensor) -> Tensor:
        white = self._rest.matvec(vectors)
        inner = (white @ self._factor.T).double() @ self._vectors / (1 + self._values)
        inner = (inner @ self._vectors.T).to(white.dtype)
        return self._rest.rmatvec(white.addmm_(inner, self._factor, alpha=-1))

    def root(self, vectors: Tensor) -> Tensor:
        """Return R v, where R'R is this inverse."""
        return self._shrunk(self._rest.matvec(vectors))

    def root_transpose(self, vectors: Tensor) -> Tensor:
        return self._rest.rmatvec(self._shrunk(vectors))

    def _shrunk(self, white: Tensor) -> Tensor:
        """Multiply by (I + F'F)^-1/2, for the whitened F."""
        roots = (1 + self._values).sqrt()
        inner = (white @ self._factor.T).double() @ self._vectors / (roots * (1 + roots))
        return white.addmm((inner @ self._vectors.T).to(white.dtype), self._factor, alpha=-1)

    def log_determinant(self) -> float:
        """Return that of F'F + S."""
        return float(self._values.log1p().sum()) + self._rest.log_determinant()


def spectrum(factor: Tensor) -> tuple[Tensor, Tensor]:
    """Return the rising eigenvalues, and the eigenvectors, of F F' in float64."""
    gram = factor.new_zeros(len(factor), len(factor), dtype=torch.float64)
    for part in factor.split(8192, dim=1):
        gram.addmm_(part.double(), part.double().T)
    values, vectors = torch.linalg.eigh(gram)
    return values.clamp(min=0), vectors


def inverse_root(gram: Tensor, floor: float) -> Tensor:
    """Return R with R gram R' = I, leaving out eigenvalues below `floor` times the largest."""
    values, vectors = torch.linalg.eigh((gram + gram.T).double() / 2)
    kept = values > floor * values[-1].clamp(min=1e-300)
    return (vectors[:, kept] * values[kept].rsqrt()).T.to(gram.dtype)


def noisy_factor(matrix: Tensor, noise: Tensor | float) -> Tensor:
    """Return Cholesky's factor of matrix + diag(noise), without a copy of the matrix."""
    diagonal = matrix.diagonal().clone()
    matrix.diagonal().add_(noise)
    factor = cholesky(matrix)
    matrix.diagonal().copy_(diagonal)
    return factor


def cholesky(matrix: Tensor, size: float | None = None) -> Tensor:
    """Factorise matrices that rounding may have left indefinite. They may be overwritten.

    `size` is that of the numbers which were rounded, if they were larger than the diagonal.
    """
    diagonal = matrix.diagonal(dim1=-2, dim2=-1)
    scale = diagonal.detach().abs().mean(-1, keepdim=True).clamp(min=size or 0)
    for jitter in _JITTERS:
        factor, failed = torch.linalg.cholesky_ex(matrix)
        if not failed.any():
            return factor
        diagonal += jitter * scale * (failed > 0)[..., None]
    raise ValueError(
        "The kernel's matrix is not positive semi-definite. Check that the kernel is a valid "
        "covariance function and that its values are finite."
    )
