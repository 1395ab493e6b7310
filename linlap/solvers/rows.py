"""Some rows of the matrix G, and their reduction to as few as have the same answers."""

from collections.abc import Generator, Iterable
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from linlap.runtime.processes import ProcessGroup

_WIDENED_PARTS = 4  # in which bfloat16 rows are copied to float32, each half of their own size
_PANEL = 64  # rows of a Gram matrix at a time. A block of 256 is then a third faster on a CPU
# Rows are reduced when there are this many times more than are kept. Sooner repeats more work.
BACKLOG = 4


class Rows(Protocol):
    """Some rows of G, with their targets and their noise."""

    noise: Tensor  # (rows,), variances
    groups: Tensor  # (rows,), the noise level that each row has

    @property
    def targets(self) -> Tensor:
        """(k, rows)"""

    def matvec(self, weights: Tensor) -> Tensor:
        """Return G z: (k, weights) -> (k, rows)."""

    def add_rmatvec(self, weights: Tensor, values: Tensor) -> None:
        """Add G'a to `weights`."""


class HeldRows(Rows, Protocol):
    """Rows that are in memory, so that their Gram matrix is cheap."""

    ids: Tensor

    def gram(self) -> Tensor:
        """Return G G', or an estimate of it unless the operator has `exact_grams`."""


@dataclass
class RowMatrix:
    """Rows that are written out, perhaps in a lower precision than the answers have.

    `matrix` may be overwritten by the next rows.
    """

    ids: Tensor
    matrix: Tensor  # (rows, weights)
    targets: Tensor
    noise: Tensor
    groups: Tensor

    def gram(self) -> Tensor:
        if self.matrix.is_cpu and len(self.matrix) >= 2 * _PANEL:
            return _symmetric_gram(self.matrix)
        if self.matrix.is_cpu or self.matrix.dtype != torch.bfloat16:
            return self.matrix @ self.matrix.T
        # cuBLAS may add up in bfloat16, which over millions of weights can leave this indefinite.
        total = self.matrix.new_zeros(len(self.matrix), len(self.matrix), dtype=torch.float32)
        for part in map(Tensor.float, self.matrix.chunk(_WIDENED_PARTS, dim=1)):
            total.addmm_(part, part.T)
        return total

    def matvec(self, weights: Tensor) -> Tensor:
        # On a CPU this order of the factors is up to twice as fast as the other.
        return (self.matrix @ weights.to(self.matrix.dtype).T).T.to(weights.dtype)

    def add_rmatvec(self, weights: Tensor, values: Tensor) -> None:
        if weights.dtype == self.matrix.dtype:
            weights.addmm_(values, self.matrix)
        else:
            weights += values.to(self.matrix.dtype) @ self.matrix


def _symmetric_gram(matrix: Tensor) -> Tensor:
    """Compute the lower triangle and mirror it, since torch has no symmetric product."""
    gram = matrix.new_empty(len(matrix), len(matrix))
    for start in range(0, len(matrix), _PANEL):
        end = start + _PANEL
        panel = matrix[start:end] @ matrix[:end].T
        gram[start:end, :end], gram[:start, start:end] = panel, panel[:, :start].T
    return gram


@dataclass
class Reduced(RowMatrix):
    """Rotating the rows of one noise group changes no answer, so QR keeps at most weights + k."""

    counts: Tensor  # (groups,), the rows that these stand for

    @classmethod
    def of(cls, by_group: list[Tensor], counts: Tensor, weights: int, noise: Tensor) -> "Reduced":
        """Join each group's rows [G, y]."""
        groups = torch.repeat_interleave(counts.new_tensor([len(rows) for rows in by_group]).long())
        matrix, targets = torch.cat(by_group).tensor_split([weights], dim=1)
        ids = torch.arange(len(groups), device=groups.device)
        return cls(ids, matrix, targets.T, noise.double()[groups], groups, counts.double())


def reduced(
    blocks: Iterable[RowMatrix], count: int, centres: Tensor, noise: Tensor, peers: ProcessGroup
) -> Generator[float, None, Reduced]:
    """Reduce `count` rows, in memory that does not grow with their number."""
    pending = [[centres.new_zeros(0, sum(centres.shape)).double()] for _ in noise]
    counts = torch.zeros_like(noise).double()
    for block in blocks:
        rows = torch.cat([block.matrix.double(), block.targets.T.double()], dim=1)
        for group, parts in enumerate(pending):
            parts.append(rows[block.groups == group])
            counts[group] += len(parts[-1])
            if sum(map(len, parts)) > BACKLOG * rows.shape[1]:
                parts[:] = [_rotated(parts)]
        yield peers.count(len(rows)) / count
    kept = [_rotated(peers.gather(_rotated(parts))) for parts in pending]
    return Reduced.of(kept, peers.total(counts), centres.shape[1], noise)


def _rotated(parts: list[Tensor]) -> Tensor:
    rows = torch.cat(parts)
    return rows if len(rows) <= rows.shape[1] else torch.linalg.qr(rows, mode="r").R
