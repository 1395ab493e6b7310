"""A layer's part of some rows of the Jacobian, held as its inputs and its gradients.

Where a layer sees few positions these are far smaller than the rows, which are never formed.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

# The share of the weights in a `sketch` is one over this. On ResNet-18 that is half as many as
# are written out anyway, and a sweep gains as much as with small blocks that are exact.
SKETCH_GROUPS = 32


@dataclass(frozen=True)
class Factors:
    """Row r is the sum of gradients[m] patches[sources[m]]' over the terms m with rows[m] = r.

    The methods take the weight's scales, and vectors, shaped (outputs, inputs).
    """

    patches: Tensor  # (the examples' positions, inputs)
    gradients: Tensor  # (terms, outputs)
    sources: Tensor
    rows: Tensor

    @staticmethod
    def of(patches: Tensor, gradients: Tensor, examples: Tensor, first_row: int) -> "Factors":
        """Take (examples, positions, inputs), (rows, positions, outputs) and each row's example."""
        positions = patches.shape[1]
        terms = torch.arange(len(examples) * positions, device=examples.device)
        rows = terms // positions
        sources = examples[rows] * positions + terms % positions
        return Factors(patches.flatten(0, 1), gradients.flatten(0, 1), sources, first_row + rows)

    @staticmethod
    def join(parts: Sequence["Factors"], dtype: torch.dtype) -> "Factors":
        sources, start = [], 0
        for part in parts:
            sources.append(start + part.sources)
            start += len(part.patches)
        return Factors(
            torch.cat([part.patches for part in parts]).to(dtype),
            torch.cat([part.gradients for part in parts]).to(dtype),
            torch.cat(sources),
            torch.cat([part.rows for part in parts]),
        )

    def matvec(self, vectors: Tensor, scale: Tensor, out: Tensor) -> None:
        """Add the rows' products with these vectors to `out`, (k, rows)."""
        for vector, products in zip(vectors, out, strict=True):
            moves = self.patches @ (vector * scale).to(self.patches).T
            terms = moves.index_select(0, self.sources).mul_(self.gradients)
            products.index_add_(0, self.rows, terms.sum(1, dtype=out.dtype))

    def add_rmatvec(self, vectors: Tensor, scale: Tensor, values: Tensor) -> None:
        """Add to each vector the rows times its `values`, (k, rows)."""
        gradients = self.gradients.to(values)
        for vector, coefficients in zip(vectors, values, strict=True):
            pushed = gradients.new_zeros(len(self.patches), gradients.shape[1])
            pushed.index_add_(0, self.sources, gradients * coefficients[self.rows, None])
            vector.addcmul_((pushed.to(self.patches).T @ self.patches).to(vector), scale)


def _groups(outputs: int, inputs: int) -> tuple[int, int, int]:
    count = min(SKETCH_GROUPS, outputs, inputs)
    return count, outputs // count, inputs // count


def sketched(matrices: Tensor) -> Tensor:
    """Return the diagonal blocks of (..., outputs, inputs), enlarged to stand for all of it.

    Unlike a choice of channels, they miss no channel that is rare and so has a large scale.
    """
    count, height, width = _groups(*matrices.shape[-2:])
    blocks = matrices[..., : count * height, : count * width].unflatten(-1, (count, width))
    blocks = blocks.unflatten(-3, (count, height)).diagonal(dim1=-4, dim2=-2).movedim(-1, -3)
    return blocks.flatten(-3) * (matrices.shape[-2:].numel() / (count * height * width)) ** 0.5


def sketch(patches: Tensor, gradients: Tensor) -> Tensor:
    """Return the entries that `sketched` takes, for rows given as (rows, positions, ...)."""
    count, height, width = _groups(gradients.shape[-1], patches.shape[-1])
    left = gradients[..., : count * height].unflatten(-1, (count, height))
    right = patches[..., : count * width].unflatten(-1, (count, width))
    return (left.permute(0, 2, 3, 1) @ right.transpose(1, 2)).flatten(1)
