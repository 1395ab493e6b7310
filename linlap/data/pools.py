"""Unlabelled inputs, read once, each with its place in what the user gave."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils import data as torch_data

from linlap import arrays
from linlap.data.batches import TARGET_KEYS, collate, collating, split_batch
from linlap.data.samplers import chosen_indices
from linlap.data.sources import is_whole, reads_by_index, started
from linlap.network.pytree import Inputs, Joined, count, is_graph, map_tensors, tensors
from linlap.network.randomness import privately

_BATCH = 256  # examples read at once from a data set, or from an array that may be on disk
_RANDOM = (
    torch_data.RandomSampler,
    torch_data.SubsetRandomSampler,
    torch_data.WeightedRandomSampler,
    torch_data.DistributedSampler,
)


def is_batched(pool: Any) -> bool:
    """Tell a Dataset, a DataLoader or an iterator from one batch of inputs."""
    if isinstance(pool, Tensor | np.ndarray | Mapping | tuple | list) or is_graph(pool):
        return False
    return not arrays.is_table(pool) and isinstance(pool, Iterable | torch_data.Dataset)


def read_pool(
    pool: Any, model: nn.Module | None = None, columns: arrays.Columns = None, in_turn: bool = False
) -> Iterator[tuple[Sequence[int], Inputs]]:
    """Yield (places, inputs) from inputs, a Dataset, a DataLoader or an iterable of batches.

    A loader's places are those in its data set, whatever its order. With `in_turn`, only a random
    order is undone. Batches lose their labels. `columns` are those that frames must give.
    """
    if isinstance(pool, str | Path) or not isinstance(pool, Iterable | torch_data.Dataset):
        raise TypeError(
            f"Cannot read inputs from a {type(pool).__name__}. Pass a tensor, a Dataset or a "
            "DataLoader."
        )
    if arrays.is_table(pool) or isinstance(pool, Mapping | tuple):
        pool = arrays.as_tensors(pool, columns)
    if isinstance(pool, Tensor | Mapping | tuple) and tensors(pool):
        inputs = map_tensors(Tensor.detach, pool)
        yield range(count(inputs)), inputs
        return
    places: Sequence[int] = range(2**62)
    if hasattr(pool, "__array__") or (isinstance(pool, list | tuple) and not tensors(pool)):
        array = np.asanyarray(pool)
        pool = (array[start : start + _BATCH] for start in range(0, len(array), _BATCH))
    elif isinstance(pool, torch_data.IterableDataset):
        pool = torch_data.DataLoader(
            pool, _BATCH, collate_fn=partial(collate, labelled=False), generator=torch.Generator()
        )
    elif hasattr(pool, "__getitem__") and not isinstance(pool, list):
        places, pool = _in_order(torch_data.DataLoader(pool, _BATCH), False)
    elif reads_by_index(pool):
        places, pool = _in_order(pool, in_turn)
    start = 0
    for batch in privately(started(pool)):
        inputs = _without_labels(
            map_tensors(
                Tensor.detach,
                arrays.as_tensors(batch, columns, strict=isinstance(batch, np.ndarray)),
            ),
            model or nn.Identity(),
        )
        yield places[start : start + count(inputs)], inputs
        start += count(inputs)


def _in_order(loader: Any, in_turn: bool) -> tuple[Sequence[int], torch_data.DataLoader]:
    places = chosen_indices(loader)
    if in_turn and loader.batch_size and not isinstance(loader.sampler, _RANDOM):
        places = list(privately(loader.sampler))
    kept = ("num_workers", "worker_init_fn", "multiprocessing_context")
    return places, torch_data.DataLoader(
        loader.dataset,
        loader.batch_size or _BATCH,
        sampler=places,
        collate_fn=collating(loader, labelled=False),
        generator=torch.Generator(),
        **{name: getattr(loader, name) for name in kept},
    )


def _without_labels(batch: Any, model: nn.Module) -> Inputs:
    """Split the batch as `fit` would if it had a label."""
    label = torch.zeros(0, device="cpu")
    if isinstance(batch, Mapping):
        labelled = any(key in batch for key in TARGET_KEYS)
        return split_batch(batch if labelled else {**batch, TARGET_KEYS[0]: label}, model)[0]
    return split_batch([*batch, label], model)[0] if isinstance(batch, tuple | list) else batch


def has_targets(data: Any, example: Inputs) -> tuple[bool, Any]:
    """Tell examples from inputs alone. `example` is a batch of the inputs that the fit had.

    Also return the data, since a look at a stream takes its first batch.
    """
    example = example.whole if isinstance(example, Joined) else example
    if isinstance(data, Tensor | np.ndarray) or arrays.is_table(data):
        return False, data
    if isinstance(data, list) and arrays.holds_rows(data) and isinstance(example, Tensor):
        return np.shape(data[0]) != example.shape[1:], data
    if is_whole(data) or is_graph(data):
        first = data
    elif reads_by_index(data):
        first = next(privately(started(data)), None)
    elif isinstance(data, str | Path) or not isinstance(data, Iterable | torch_data.Dataset):
        return True, data  # which `open_source` refuses
    elif hasattr(data, "__getitem__") and not isinstance(data, torch_data.IterableDataset):
        first = data[0] if len(data) else None  # type: ignore[arg-type]
    else:
        rest = privately(started(data))
        taken = list(islice(rest, 1))
        first, again = next(iter(taken), None), chain(taken, rest)
        data = _Examples(again) if isinstance(data, torch_data.IterableDataset) else again
    return first is None or _holds_targets(first, example), data


class _Examples(torch_data.IterableDataset):
    def __init__(self, examples: Iterator[Any]) -> None:
        self._examples = examples

    def __iter__(self) -> Iterator[Any]:
        return self._examples


def _holds_targets(item: Any, example: Inputs) -> bool:
    """`item` is a batch or one example."""
    if is_graph(item):
        return getattr(item, "y", None) is not None
    if isinstance(item, Mapping):
        own = example if isinstance(example, Mapping) else ()
        return any(key in item and key not in own for key in TARGET_KEYS)
    if not isinstance(item, tuple | list) or len(item) < 2:
        return False
    if not isinstance(example, tuple | list) or len(item) != len(example):
        return True
    # The model's several inputs, unless one that is optional has given its place to the targets.
    given, usual = tensors(arrays.as_tensors(tuple(item), strict=False)), tensors(example)
    missing_axes = {b.ndim - a.ndim for a, b in zip(given, usual, strict=False)}
    return isinstance(item[0], tuple | list | Mapping) or len(missing_axes) > 1
