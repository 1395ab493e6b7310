"""A low-rank approximation of a matrix that is known only through its products."""

import torch
from torch import Tensor

from linlap.solvers.preconditioning import Diagonal, LowRank, Preconditioner, inverse_root, spectrum

# The core's eigenvalues are kept above this many times their estimated error, and float64's own.
_MARGIN, _ROUNDING = 3, 1e-12
_GROWTH = 1.1  # of the sketch, at which a better preconditioner repays restarting the recurrence


def capacity(rows: int) -> int:
    """Past 2,048 vectors the sketch's own factorisations cost more than products do."""
    return min(2048, rows, max(16, 2**24 // rows))


class Sketch:
    """Nystrom's approximation of K from every product K v that has been made, up to `capacity`.

    It starts from random vectors (Frangella, Tropp and Udell, 2021). CG's directions then point to
    what it still lacks, so keeping their products improves it at no cost in products.
    """

    def __init__(self, rows: int) -> None:
        self.capacity = capacity(rows)
        self._built: tuple[int, Preconditioner] | None = None
        self._vectors: list[Tensor] = []
        self._images: list[Tensor] = []

    def __len__(self) -> int:
        return sum(map(len, self._vectors))

    def add(self, vectors: Tensor, images: Tensor) -> None:
        # At K's unit length, each pair's rounding error is about as large as any other's.
        lengths = (vectors * images).sum(1, keepdim=True).sqrt()
        kept = (lengths[:, 0] > 0).nonzero()[: max(0, self.capacity - len(self)), 0]
        self._vectors.append(vectors[kept] / lengths[kept])
        self._images.append(images[kept] / lengths[kept])

    def rescale(self, ratio: float) -> None:
        """Follow K as it is multiplied by the square of `ratio`."""
        self._vectors = [vectors / ratio for vectors in self._vectors]
        self._images = [images * ratio for images in self._images]
        self._built = None

    def preconditioner(self, noise: Tensor) -> Preconditioner:
        """Return an approximate inverse of K + diag(noise): the same one, until it can improve."""
        last = self._built[0] if self._built else 0
        if self._built is None or last < len(self) >= min(_GROWTH * last, self.capacity):
            self._built = len(self), self._inverse(noise)
        return self._built[1]

    def _inverse(self, noise: Tensor) -> Preconditioner:
        vectors, images = torch.cat(self._vectors), torch.cat(self._images)
        core = vectors @ images.T
        # The products' errors show as asymmetry, and what is no larger than those is not kept.
        errors = float((core - core.T).square().mean().sqrt()) * len(core) ** 0.5
        factor = inverse_root(core, max(_ROUNDING, _MARGIN * errors / float(core.norm()))) @ images
        # What the sketch lacks is about as large as the least that it holds.
        rest = spectrum(factor)[0][0] if len(factor) == len(core) else 0
        return LowRank(factor, Diagonal(noise + rest))
