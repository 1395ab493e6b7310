"""Two sources as one."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from linlap.data.sources import Pair, Source


class ChainedSource(Source):
    """The batches of `first` and then those of `second`. Each counts its rows from zero."""

    def __init__(self, first: Source, second: Source) -> None:
        self.first, self.second = first, second
        self.decodes = first.decodes or second.decodes
        self.n_examples = first.n_examples + second.n_examples

    def __len__(self) -> int:
        return len(self.first) + len(self.second)

    @property
    def n_rows(self) -> int:
        return self.first.n_rows + self.second.n_rows

    def arrange(self, batch_size: int, shuffle: bool = True) -> None:
        self.first.arrange(batch_size, shuffle)
        self.second.arrange(batch_size, shuffle)

    def _place(self, index: int) -> tuple[Source, int]:
        count = len(self.first)
        return (self.first, index) if index < count else (self.second, index - count)

    def owner(self, index: int) -> int:
        source, place = self._place(index)
        return source.owner(place)

    def rows(self, index: int) -> Tensor:
        source, place = self._place(index)
        return source.rows(place)

    def weight(self, index: int) -> Tensor | None:
        source, place = self._place(index)
        return source.weight(place)

    def joined_weights(self, first: Tensor | None, second: Tensor | None) -> Tensor | None:
        """Return the weights of all the rows, where a source that has none counts as ones."""
        if first is None and second is None:
            return None
        ones = torch.ones(1, 1, dtype=torch.float64, device="cpu")
        first, second = (ones if weight is None else weight for weight in (first, second))
        width = first.shape[1]
        return torch.cat(
            [first.expand(self.first.n_rows, width), second.expand(self.second.n_rows, width)]
        )

    def weigh(self, weight: Tensor) -> None:
        self.row_weights = weight
        self.first.weigh(weight[: self.first.n_rows])
        self.second.weigh(weight[self.first.n_rows :])

    def read(self, order: Iterable[int], own: bool = False) -> Iterator[Pair]:
        places, readers = [self._place(index) for index in order], {}
        for source in (self.first, self.second):
            read = source.read_own if own else source.read
            readers[source] = read([place for holder, place in places if holder is source])
        return (next(readers[source]) for source, _ in places)

    def read_own(self, order: Iterable[int]) -> Iterator[Pair]:
        return self.read(order, own=True)
