"""Which of its data set's examples a loader stands for."""

from collections.abc import Iterator, Sequence, Sized
from typing import Any

import torch
from torch import Tensor
from torch.utils import data as torch_data

from linlap.network.randomness import privately
from linlap.runtime.devices import check_room

_BYTES_TO_LIST = 64  # for an example: its place in a shuffled list, and in its batch
# A sampler that draws at random has shown all its examples after so many epochs with no new one.
_IDLE_EPOCHS, _MOST_EPOCHS = 12, 100
_MOST_DRAWS = 20_000_000  # which take some seconds


def check_count(n_examples: int) -> int:
    """Refuse more examples than there is memory to list."""
    remedy = "Pass a torch.utils.data.Subset of those that are distinct."
    check_room(n_examples, _BYTES_TO_LIST, torch.device("cpu"), "examples' indices", remedy)
    return n_examples


def chosen_indices(loader: torch_data.DataLoader) -> Sequence[int]:
    """Return each example that the loader can yield, once, whatever its order or drop_last."""
    batches: Any = loader.batch_sampler
    sampler = batches.sampler if type(batches) is torch_data.BatchSampler else None
    if isinstance(sampler, torch_data.WeightedRandomSampler):
        return sampler.weights.nonzero()[:, 0].tolist()
    if isinstance(sampler, torch_data.RandomSampler | torch_data.SequentialSampler):
        return range(len(sampler.data_source))
    if isinstance(sampler, torch_data.DistributedSampler):
        return range(len(loader.dataset))  # type: ignore[arg-type]
    check_count(len(sampler) if isinstance(sampler, Sized) else 0)

    def epochs() -> Iterator[list[Any]]:
        for _ in range(_MOST_EPOCHS):
            drawn = (index for batch in batches for index in batch) if sampler is None else sampler
            yield [int(index) if isinstance(index, Tensor) else index for index in drawn]

    size = len(loader.dataset) if isinstance(loader.dataset, Sized) else None
    if (found := _all_drawn(privately(epochs()), size)) is None:
        raise ValueError(
            f"The loader's sampler, a {type(batches if sampler is None else sampler).__name__}, "
            "repeats some examples and skips others, so it does not show which the network was "
            "trained on. Pass loader.dataset, or a Subset of it."
        )
    return sorted(found)


def _all_drawn(epochs: Iterator[list[Any]], size: int | None) -> set[Any] | None:
    """Return the indices that any epoch yields, or None if the epochs cannot show them."""
    first = next(epochs)
    seen, idle, varies = set(first), 0, False
    if len(seen) == size:
        return seen
    for number, epoch in enumerate(epochs, 2):
        varies |= set(epoch) != seen and bool(epoch)  # an iterator has only one epoch
        if not varies:  # a fixed subset, or one seeded draw with replacement
            return seen if len(seen) == len(first) else None
        idle = idle + 1 if seen.issuperset(epoch) else 0
        seen.update(epoch)
        if len(seen) == size or idle == _IDLE_EPOCHS:
            return seen
        if number * len(epoch) > _MOST_DRAWS:
            break
    return None
