"""The one thing that a model supplies to the solvers.

The model is y = G z + noise, in coordinates where the prior on z is standard normal. Each of k
columns has a centre t and targets y, and its answer minimises |y - G z|^2 / noise + |z - t|^2.
If t and y are draws of the prior and of the noise, the answer is a posterior sample. If t is zero
and y is the data, it is the mode.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator
from typing import cast

import torch
from torch import Tensor

from linlap.runtime.processes import ALONE, ProcessGroup
from linlap.solvers.preconditioning import LowRank
from linlap.solvers.rows import HeldRows, RowMatrix, Rows, reduced

_HELD = 2**25  # numbers in the weight vectors that exist at one time, within a product


class Operator(ABC):
    """G, as a stream of its rows. It never changes: tuning makes a new one.

    The columns are `n_samples` samples and then any modes. The methods that are generators yield
    the passes over the data as they spend them.
    """

    centres: Tensor  # (k, weights)
    noise: Tensor  # (groups,), variances
    n_samples: int
    n_batches: int
    explicit = True  # whether z is held as weights, and not as the coefficients of G's rows
    most_passes = math.inf  # after which a solve gives up, unless the user sets a limit
    # The processes among which `blocks` shares out the rows. Each gets as many blocks.
    peers: ProcessGroup = ALONE
    # If the blocks' Gram matrices are estimates, a step through them needs a line search.
    exact_grams = True
    # The gamma of the data that the centres are samples for already, if they are not the prior's.
    known_dimension: float = 0.0

    @abstractmethod
    def batches(self, order: int | None) -> Iterator[Rows]:
        """Yield all the rows as products, in their own order or in the random one of a number."""

    @abstractmethod
    def row_ids(self, thinning: float) -> Tensor:
        """Return the sorted ids of the rows to use, where light rows may be subsampled."""

    @abstractmethod
    def blocks(self, ids: Tensor, thinning: float, order: int) -> Iterator[HeldRows]:
        """Yield these rows once, in the random order with this number."""

    def monitor(self, answers: Tensor) -> Tensor | None:
        """Return the outputs that these answers give at fixed inputs, (k, inputs, outputs)."""
        return None

    def sizes(self, answers: Tensor) -> Tensor:
        """Return what errors are relative to, |z - t|^2 by column."""
        return (answers - self.centres).square_().sum(1) + self.known_dimension

    def dual_sizes(self, dual: Tensor, fitted: Tensor, prior: Tensor) -> Tensor:
        """Return the same from a, G G'a and G t, where z is t + G'a."""
        return (dual * fitted).sum(1).clamp(min=0) + self.known_dimension

    def preconditioner(self) -> LowRank | None:
        """Return an approximate inverse of G G' + noise in float64, if the model knows one."""
        return None

    def all_rows(self) -> Generator[float, None, HeldRows]:
        """Return rows in float64 that have the same answers as all of G's together."""
        ids = self.row_ids(0.0)
        blocks = cast(Iterator[RowMatrix], self.blocks(ids, 0.0, 0))
        return (yield from reduced(blocks, len(ids), self.centres, self.noise, self.peers))

    def observations(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return the targets, the noise and the groups of all the rows, in their own order."""
        parts = [(rows.targets, rows.noise, rows.groups) for rows in self.batches(None)]
        targets, noise, groups = (torch.cat(x, dim=-1) for x in zip(*parts, strict=True))
        return targets, noise, groups

    def matvec(self, weights: Tensor) -> Generator[float, None, Tensor]:
        """Return G z."""
        parts = []
        for rows in self.batches(None):
            parts.append(rows.matvec(weights))
            yield len(weights) / len(self.centres) / self.n_batches / 2
        return torch.cat(parts, dim=1)

    def add_rmatvec(self, weights: Tensor, values: Tensor) -> Iterator[float]:
        """Add G'a to `weights`."""
        for rows in self.batches(None):
            own, values = values.tensor_split([len(rows.groups)], dim=1)
            rows.add_rmatvec(weights, own.to(weights))
            yield len(weights) / len(self.centres) / self.n_batches / 2

    def gram_matvec(self, values: Tensor) -> Generator[float, None, Tensor]:
        """Return G G'a."""
        parts = []
        for some in values.split(max(1, _HELD // self.centres.shape[1])):
            weights = self.centres.new_zeros(len(some), self.centres.shape[1])
            yield from self.add_rmatvec(weights, some)
            parts.append((yield from self.matvec(weights)))
        return torch.cat(parts)
