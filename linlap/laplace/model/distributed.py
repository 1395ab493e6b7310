"""The data and the Jacobian, with their work split over the processes."""

import copy
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from linlap.arrays import Layout
from linlap.autodiff.jacobian import Jacobian
from linlap.data import graphs
from linlap.data.batches import Pair, pack, unpack
from linlap.data.fingerprints import hash_examples
from linlap.data.sources import Source, open_source
from linlap.network.pytree import Inputs, count, take
from linlap.runtime.processes import ALONE, ProcessGroup


def open_shared(
    data: Any,
    model: nn.Module,
    group: ProcessGroup,
    layout: Layout | None = None,
    mask: str = graphs.TRAIN,
) -> Source:
    source = open_source(data, model, layout, mask)
    return source if group.size == 1 else SharedSource(source, group)


class SharedSource(Source):
    """Each batch has a process that reads it, and that hands it round if all need it.

    Processes that hold the same examples count them once. Otherwise each holds a shard of them.
    """

    def __init__(self, own: Source, members: ProcessGroup) -> None:
        self._own, self._group, self._structure = own, members, own.peek()
        self._weights: list[Tensor] = []
        self.layout, self.decodes = own.layout, own.decodes
        sizes = members.poll(own.n_examples)
        alike = len(set(sizes)) == 1
        self._identical = alike and len(set(members.poll(_digest([self._structure])))) == 1
        self._holders = range(1 if self._identical else members.size)
        if alike and not self._identical:
            # They may still be the same examples, which each process has shuffled its own way.
            own.arrange(64)
            if len(set(members.poll(_digest(own.read(range(len(own))))))) == 1:
                self._holders = range(1)
        self.n_examples = sum(sizes[rank] for rank in self._holders)

    def __len__(self) -> int:
        return len(self._places)

    def arrange(self, batch_size: int, shuffle: bool = True) -> None:
        self._own.arrange(batch_size, shuffle)
        rows = self._group.poll([self._own.rows(index).tolist() for index in range(len(self._own))])
        self._places = [(rank, index) for rank in self._holders for index in range(len(rows[rank]))]
        self.members = [
            torch.tensor(rows[rank][index], device="cpu") for rank, index in self._places
        ]

    @property
    def n_rows(self) -> int:
        return self._own.n_rows

    def weigh(self, weight: Tensor) -> None:
        """Each process gives the weights of its own data."""
        self._own.weigh(weight)
        self.row_weights = weight
        self._weights = [weight.new_tensor(own) for own in self._group.poll(weight.tolist())]

    def weight(self, index: int) -> Tensor | None:
        return self._weights[self._places[index][0]][self.rows(index)] if self._weights else None

    def owner(self, index: int) -> int:
        return index % self._group.size if self._identical else self._places[index][0]

    def read_own(self, order: Iterable[int]) -> Iterator[Pair]:
        return self._own.read([self._places[index][1] for index in order])

    def read(self, order: Iterable[int]) -> Iterator[Pair]:
        rank, size, order = self._group.rank, self._group.size, list(order)
        own = self.read_own([index for index in order if self.owner(index) == rank])
        for start in range(0, len(order), size):
            # All read before any waits, so that they decode at the same time.
            readers = [self.owner(index) for index in order[start : start + size]]
            packed = [pack(next(own)) if reader == rank else b"" for reader in readers]
            for reader, data in zip(readers, packed, strict=True):
                yield unpack(self._group.receive(data, reader), self._structure)


def _digest(pairs: Iterable[Pair]) -> int:
    """Return a hash of the examples that does not depend on their order."""
    return int(torch.cat([hash_examples(*pair, None)["data"] for pair in pairs]).sum())


class SharedJacobian(Jacobian):
    """Splits a product by examples, or by vectors where there are too few examples."""

    group = ALONE

    def among(self, group: ProcessGroup) -> "SharedJacobian":
        """Return the same Jacobian, with its products split over this group."""
        if group == self.group:
            return self
        other = copy.copy(self)
        other.group = group
        return other

    def outputs(self, inputs: Inputs) -> Tensor:
        local = super().outputs
        return self.group.split(count(inputs), lambda part: local(take(inputs, part)))

    def jvp(self, inputs: Inputs, vectors: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        members, local = self.group, partial(super().jvp, dtype=dtype)
        if members.size == 1 or count(inputs) < members.size:
            return members.split(len(vectors), lambda part: local(inputs, vectors[part]))
        return members.split(
            count(inputs), lambda part: local(take(inputs, part), vectors).transpose(0, 1)
        ).transpose(0, 1)

    def vjp(self, inputs: Inputs, cotangents: Tensor) -> Tensor:
        members, local = self.group, super().vjp
        if count(inputs) < members.size:
            return members.split(len(cotangents), lambda part: local(inputs, cotangents[part]))
        own = members.share(count(inputs))
        return members.total(local(take(inputs, own), cotangents[:, own]))
