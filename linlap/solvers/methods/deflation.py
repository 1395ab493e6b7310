"""A proximal term that takes the data's strongest directions off the dual solver's hands.

With more rows than weights, every block pulls those directions to its own least-squares answer,
and the dual variables need about as many sweeps to agree as the eigenvalues are large. Adding
|F (z - anchor)|^2, with F'F a part of G'G / noise, holds them still. Moving the anchor to the
answer after each sweep removes the term's effect.
"""

from collections.abc import Generator, Iterable

import torch
from torch import Tensor

from linlap.runtime import seeding
from linlap.solvers.operator import Operator
from linlap.solvers.preconditioning import inverse_root, spectrum
from linlap.solvers.rows import HeldRows

# Of the curvature. Each move of the anchor leaves this / (1 + this) of the error; with less, the
# dual variables are slower to settle.
_STIFFNESS = 0.5
# Past the first, a row's projection costs more than its block does. Fewer than the second gain
# too little for the sweep that finds them.
_FIRST_DIRECTIONS, _FEWEST_DIRECTIONS = 512, 128
_NUMBERS = 2**24  # in F
# Nystrom's core is cut off this many rounding errors above zero.
_CUT_OFF = 10


def rank(weights: int, is_first: bool) -> int:
    """Return the number of directions to take for so many weights, or zero if none pays.

    If the first few leave the sweeps slow, the next try takes as many as there is room for.
    """
    affordable = min(_FIRST_DIRECTIONS if is_first else weights, _NUMBERS // weights)
    return min(weights, affordable) if affordable >= min(weights, _FEWEST_DIRECTIONS) else 0


def is_resolved(factor: Tensor) -> bool:
    """Return whether M^-1, a difference, keeps a digit in the direction where it is smallest."""
    return len(factor) > 0 and float(spectrum(factor)[0][-1]) * torch.finfo(factor.dtype).eps < 0.1


class Deflation:
    """The prior's precision with the term in it, M = I + F'F."""

    def __init__(self, factor: Tensor) -> None:
        self.factor = factor
        values, vectors = spectrum(factor)
        # W, with M^-1 = I - W'W.
        self.whitened = ((vectors / (1 + values).sqrt()).T @ factor.double()).to(factor.dtype)

    def solve(self, vectors: Tensor) -> Tensor:
        """Return M^-1 v."""
        return vectors - vectors @ self.whitened.T @ self.whitened

    def force(self, offsets: Tensor) -> Tensor:
        """Return F'F d."""
        return offsets @ self.factor.T @ self.factor

    def squared_error(self, offsets: Tensor) -> Tensor:
        """Bound the squared error that the term causes where z - anchor is `offsets`."""
        return _STIFFNESS * (offsets @ self.factor.T).square().sum(1)


def sketch(
    operator: Operator, blocks: Iterable[HeldRows], count: int, directions: int
) -> Generator[float, None, Tensor]:
    """Return F, from Nystrom's approximation of G'G / noise in one pass over `count` rows."""
    weights = operator.centres.shape[1]
    vectors = seeding.normal((directions, weights), operator.centres, "deflation")
    vectors = torch.linalg.qr(vectors.T).Q.T.contiguous()
    images = torch.zeros_like(vectors)
    for block in blocks:
        block.add_rmatvec(images, block.matvec(vectors) / block.noise)
        yield operator.peers.count(len(block.ids)) / count
    images = operator.peers.total(images).double()
    root = inverse_root(vectors.double() @ images.T, _CUT_OFF * torch.finfo(vectors.dtype).eps)
    return (_STIFFNESS**0.5 * root @ images).to(vectors.dtype)
