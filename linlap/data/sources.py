"""Any source of examples as a fixed list of batches that can be read in any order.

A batch keeps its members from pass to pass. Its random draws and dual variables can then be
looked up by its index, and padding that depends on the batch stays the same.
"""

import math
import tempfile
import weakref
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils import data as torch_data

from linlap import arrays
from linlap.arrays import Layout
from linlap.data import graphs
from linlap.data.batches import (
    Pair,
    check_unambiguous,
    collate,
    collating,
    layout_of,
    pack,
    run_once,
    skeleton,
    split_batch,
    unpack,
)
from linlap.data.samplers import check_count, chosen_indices
from linlap.network.pytree import Joined, count, is_graph, lengths, take, tensors
from linlap.network.randomness import PrivateRandomness, privately
from linlap.runtime import seeding

_EMPTY = "The data is empty. Check its path, its filters and that an iterator is not used up."
SIZE_SAMPLE = 64  # examples whose sizes are taken to show those of all the data
_GRAPHS = 16  # in a joined batch: each row of the Jacobian runs all of them


class Source(ABC):
    """Examples in batches. `arrange` fixes the batches, and `read` yields them."""

    n_examples: int
    joined = False  # whether the batches' inputs are `Joined`
    decodes = False  # whether each reading runs the user's own code, which may be slow
    layout = Layout()
    members: list[Tensor]
    row_weights: Tensor | None = None

    def __len__(self) -> int:
        return len(self.members)

    def arrange(self, batch_size: int, shuffle: bool = True) -> None:
        order = torch.arange(self.n_examples, device="cpu")
        if shuffle:
            order = order[seeding.permutation(self.n_examples, "batches")]
        self.members = list(order.tensor_split(-(-self.n_examples // batch_size)))

    @abstractmethod
    def read(self, order: Iterable[int]) -> Iterator[Pair]: ...

    def owner(self, index: int) -> int:
        """Return the rank of the process that works on a batch."""
        return 0

    def read_own(self, order: Iterable[int]) -> Iterator[Pair]:
        """Read batches of which this process is the `owner`, without the others."""
        return self.read(order)

    def rows(self, index: int) -> Tensor:
        """Return the places of a batch's examples in the user's data."""
        return self.members[index]

    @property
    def n_rows(self) -> int:
        """The length of the user's data, of which a sampler may use only a part."""
        return self.n_examples

    def check_order(self) -> None:  # noqa: B027
        """Refuse data whose examples have no fixed places."""

    def weigh(self, weight: Tensor) -> None:
        """Give each of the `n_rows` rows its weight, (rows, 1 or targets)."""
        self.row_weights = weight

    def weight(self, index: int) -> Tensor | None:
        """Return the weights of a batch's examples, (examples, 1 or targets), if there are any."""
        return None if self.row_weights is None else self.row_weights[self.rows(index)]

    def peek(self) -> Pair:
        """Return a few examples, to learn their shapes and their cost from."""
        self.arrange(4)
        return next(self.read([0]))


class TensorSource(Source):
    def __init__(self, pair: Pair) -> None:
        self._pair = pair
        self.n_examples = check_count(count(pair))

    def read(self, order: Iterable[int]) -> Iterator[Pair]:
        return (take(self._pair, self.members[index]) for index in order)


class DatasetSource(Source):
    """A map-style dataset, read with the user's collate function and workers."""

    decodes = True

    def __init__(self, loader: torch_data.DataLoader, model: nn.Module) -> None:
        self._loader, self._model = loader, model
        self._indices = chosen_indices(loader)
        self.n_examples = check_count(len(self._indices))
        self._groups: list[Tensor] = []  # examples that can share a batch, if not all can

    @property
    def n_rows(self) -> int:
        return len(self._loader.dataset)  # type: ignore[arg-type]

    def rows(self, index: int) -> Tensor:
        keys = [self._indices[i] for i in self.members[index].tolist()]
        numbered = isinstance(keys[0], int | np.integer)
        return torch.tensor(keys, device="cpu") if numbered else self.members[index]

    def group_by_size(self, sampled: float) -> None:
        """If the collate function cannot mix the examples' sizes, keep each size to its batches."""
        some = range(0, self.n_examples, max(1, int(self.n_examples // sampled)))
        groups = self._by_size(some)
        try:
            next(self._load([[members[0] for members in groups[:SIZE_SAMPLE]]]))
        except (RuntimeError, ValueError):
            groups = (
                groups if len(some) == self.n_examples else self._by_size(range(self.n_examples))
            )
            self._groups = [torch.tensor(members, device="cpu") for members in groups]

    def _by_size(self, places: range) -> list[list[int]]:
        """Return the largest first, since the first batch sets what the memory can hold."""
        groups = defaultdict(list)
        for place, batch in zip(places, self._load([[place] for place in places]), strict=True):
            groups[tuple(tensor.shape for tensor in tensors(batch))].append(place)
        return [groups[key] for key in sorted(groups, key=lambda key: -sum(map(math.prod, key)))]

    def arrange(self, batch_size: int, shuffle: bool = True) -> None:
        super().arrange(batch_size, shuffle)
        if self._groups:
            turns = torch.cat(self.members).argsort()
            groups = (group[turns[group].argsort()] for group in self._groups)
            self.members = [
                part
                for group in groups
                for part in group.tensor_split(-(-len(group) // batch_size))
            ]

    def _load(self, members: Iterable[list[int]]) -> Iterator[Any]:
        batches = [[self._indices[i] for i in places] for places in members]
        several = len(batches) > 1
        loader = torch_data.DataLoader(
            self._loader.dataset,
            batch_sampler=batches,
            collate_fn=collating(self._loader),
            num_workers=self._loader.num_workers if several else 0,
            pin_memory=self._loader.pin_memory and torch.accelerator.is_available(),
            worker_init_fn=self._loader.worker_init_fn,
            multiprocessing_context=self._loader.multiprocessing_context if several else None,
            generator=torch.Generator(),  # or it would draw from the process's
        )
        try:
            yield from started(loader)
        except RuntimeError as error:
            if "equal size" in str(error) or "not resizable" in str(error):
                raise ValueError(
                    "The examples differ in size, and the loader cannot put them in one batch. "
                    "Pass DataLoader(dataset, batch_size=1), or a collate_fn that pads them."
                ) from error
            raise

    def batches(self, order: Iterable[int]) -> Iterator[Any]:
        """Yield batches as the collate function makes them."""
        return self._load(self.members[index].tolist() for index in order)

    def read(self, order: Iterable[int]) -> Iterator[Pair]:
        return (split_batch(batch, self._model) for batch in self.batches(order))


def started(batches: Iterable[Any]) -> Iterator[Any]:
    """A loader draws its seed on the default device, and from a generator that is the CPU's."""
    with torch.device("cpu"):
        iterator = iter(batches)
    yield from iterator


def reads_by_index(data: Any) -> bool:
    """Return whether this is a plain loader, whose examples can be read in any order."""
    return (
        isinstance(data, torch_data.DataLoader)
        and type(data).__iter__ is torch_data.DataLoader.__iter__
        and data.batch_sampler is not None
        and not isinstance(data.dataset, torch_data.IterableDataset)
    )


class StreamSource(Source):
    """An iterable of batches, read once into a file with no name, which no kill leaves behind.

    The solvers must meet the same batches again, and a stream may shuffle or run only once.
    """

    def __init__(
        self,
        batches: Iterable[Any],
        model: nn.Module,
        joined: bool = False,
        layout: Layout | None = None,
    ) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._starts = [0]
        self._batches, self._model, self.joined = batches, model, joined
        self._spooled: list[tuple[Pair, int]] = []
        self._chosen: dict[int, Tensor] = {}  # the nodes that count, where not all do
        for batch in privately(started(batches)):
            if not self._spooled:
                check_unambiguous(batch, model)
                self.layout = layout or layout_of(batch, model)
            pair = split_batch(batch, model, self.layout)
            self.joined |= _is_joined(pair)
            if size := len(torch.atleast_1d(pair[1])) if self.joined else count(pair):
                self._starts.append(self._starts[-1] + self._file.write(pack(pair)))
                self._spooled.append((skeleton(pair), size))
        self.n_examples = self.n_rows

    @property
    def n_rows(self) -> int:
        return sum(size for _, size in self._spooled)

    def apply_mask(self, name: str) -> None:
        """Leave out the nodes of each graph that do not count under the mask of this name."""
        for number, (structure, size) in enumerate(self._spooled):
            pair = unpack(self._bytes(number), structure) if is_graph(structure[0]) else None
            if pair and (chosen := graphs.chosen_nodes(pair, name)) is not None:
                self._chosen[number] = chosen
                self.n_examples -= size - len(chosen)

    def check_order(self) -> None:
        with PrivateRandomness(seed=None):
            again = iter(self._batches)
            first = None if again is self._batches else next(again, None)
        pair = None if first is None else split_batch(first, self._model, self.layout)
        if pair and pack(pair) != self._bytes(0):
            raise ValueError(
                "This data comes in another order each time, so values for each example cannot be "
                "matched to it. Turn its shuffling off, or pass a Dataset or a plain DataLoader."
            )

    def weigh(self, weight: Tensor) -> None:
        self.check_order()
        super().weigh(weight)

    def _bytes(self, number: int) -> bytes:
        self._file.seek(self._starts[number])
        return self._file.read(self._starts[number + 1] - self._starts[number])

    def arrange(self, batch_size: int, shuffle: bool = True) -> None:
        self._places, self.members, start = [], [], 0
        for number, (_, size) in enumerate(self._spooled):
            chosen = self._chosen.get(number, torch.arange(size, device="cpu"))
            for members in chosen.split(batch_size) if len(chosen) else ():
                self._places.append((number, members))
                self.members.append(start + members)
            start += size

    def read(self, order: Iterable[int]) -> Iterator[Pair]:
        for index in order:
            number, members = self._places[index]
            structure, size = self._spooled[number]
            inputs, targets = unpack(self._bytes(number), structure)
            inputs = Joined.of(inputs, size) if self.joined else inputs
            yield take((inputs, torch.atleast_1d(targets)), members)


def _is_joined(pair: Pair) -> bool:
    """Tell graphs, whose features come with indices, from inputs that merely lack some targets."""
    inputs = tensors(pair[0])
    indexed = any(not x.is_floating_point() or x.layout != torch.strided for x in inputs)
    features = any(x.is_floating_point() or x.ndim == 1 for x in inputs)
    return is_graph(pair[0]) or (
        len(lengths(pair)) > 1 and len(inputs) > 1 and indexed and features
    )


def open_source(
    data: Any, model: nn.Module, layout: Layout | None = None, mask: str = graphs.TRAIN
) -> Source:
    """Open a DataLoader, a Dataset, (inputs, targets) or an iterable of batches.

    Frames give the columns that `layout` names, which is that of an earlier fit. Of a graph, the
    nodes count that its `mask` marks.
    """
    source = _open(data, model, layout)
    if isinstance(source, StreamSource):
        source.apply_mask(mask)
    if not source.n_examples:
        raise ValueError(_EMPTY)
    return source


def _open(data: Any, model: nn.Module, layout: Layout | None) -> Source:
    if is_graph(data):
        return StreamSource([data], model)
    if arrays.is_table(data):
        raise TypeError("Say which columns are the inputs and which the targets: pass (X, y).")
    if is_whole(data):
        check_unambiguous(data, model)
        pair = split_batch(data, model, layout)
        source = StreamSource([data], model) if _is_joined(pair) else TensorSource(pair)
        source.layout = layout_of(data, model)
        return source
    if isinstance(data, torch_data.IterableDataset):
        data = torch_data.DataLoader(data, batch_size=64, collate_fn=collate)
    if reads_by_index(data):
        # A loader that takes one example at a time, or has its own batches, may do so for a reason.
        return _open_dataset(data, model, math.inf if data.batch_size in (1, None) else 0)
    if isinstance(data, Tensor | np.ndarray | str | Path) or not (
        isinstance(data, Iterable | torch_data.Dataset)
    ):
        raise TypeError(
            f"Cannot read examples from a {type(data).__name__}. Pass a DataLoader, a Dataset or "
            "(inputs, targets)."
        )
    if not hasattr(data, "__getitem__") or (
        isinstance(data, list | tuple) and (not data or _is_batch(data[0], model))
    ):
        return StreamSource(data, model, layout=layout)
    if len(data) and is_graph(data[0]):  # type: ignore[arg-type, index]
        return StreamSource(data, model)  # type: ignore[arg-type]
    loader = torch_data.DataLoader(data)  # type: ignore[arg-type]
    return _open_dataset(loader, model, math.inf if isinstance(data, list) else SIZE_SAMPLE)


def _open_dataset(loader: torch_data.DataLoader, model: nn.Module, sampled: float) -> Source:
    source = DatasetSource(loader, model)
    if not source.n_examples:
        return source
    if sampled:
        source.group_by_size(sampled)
    source.arrange(4)
    batch = next(source.batches([0]))
    check_unambiguous(batch, model)
    pair = split_batch(batch, model)
    if _is_joined(pair) or (count(pair) > len(source.rows(0)) and len(tensors(pair[0])) > 1):
        source.arrange(_GRAPHS, shuffle=False)
        return StreamSource(source.batches(range(len(source))), model, joined=True)
    return source


def is_whole(data: Any) -> bool:
    """Tell a dict or (inputs, targets, ...) from a list of examples or of batches."""
    if isinstance(data, Mapping):
        return True
    if not isinstance(data, tuple | list) or len(data) < 2:
        return False
    targets = data[1]
    if isinstance(targets, list):  # in a list of examples it would be one, as [x, y]
        flat = all(isinstance(y, int | float) for y in targets)
        return flat or ((isinstance(data, tuple) or len(data) == 2) and arrays.holds_rows(targets))
    return isinstance(targets, Tensor | np.ndarray) or arrays.is_table(targets)


def _is_batch(item: Any, model: nn.Module) -> bool:
    if is_graph(item):
        return True
    item = arrays.as_tensors(tuple(item) if isinstance(item, list) else item, strict=False)
    parts = item.values() if isinstance(item, Mapping) else item
    found = lengths(item)
    scalars = any(isinstance(part, int | float | np.number) for part in parts)
    if -1 in found or scalars or len(found) < 2:
        return len(found) == 1 and -1 not in found and not scalars
    # Joined graphs, or one example of several parts? Only the model can tell.
    inputs, targets = pair = split_batch(item, model)
    named = isinstance(inputs, Mapping)
    outputs = _is_joined(pair) and (
        run_once(model, **inputs) if named else run_once(model, *inputs)
    )
    return isinstance(outputs, Tensor) and outputs.ndim > 1 and len(outputs) == len(targets)
