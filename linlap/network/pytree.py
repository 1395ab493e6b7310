"""A batch as a pytree: a tensor, or tuples, lists and dicts of them, with examples on axis 0.

A batch that cannot be cut along axis 0, such as graphs with their nodes joined, is `Joined`.
"""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import chain, groupby, repeat
from typing import Any

import numpy as np
import torch
from torch import Tensor

from linlap.arrays import as_tensor, is_numeric

Inputs = Any


@dataclass(frozen=True)
class Joined:
    """A batch that runs only as a whole. Of its `size` rows of outputs, `picks` count."""

    whole: Inputs
    size: int
    picks: tuple[int, ...]

    @staticmethod
    def of(whole: Inputs, size: int) -> "Joined":
        return Joined(whole, size, tuple(range(size)))

    def choose(self, outputs: Tensor) -> Tensor:
        """Return the picked rows of the whole batch's outputs."""
        if self.size == 1 and outputs.shape[:1] != (1,):
            outputs = outputs[None]
        if outputs.shape[:1] != (self.size,):
            raise ValueError(
                f"A batch with {self.size} targets gave outputs of shape {tuple(outputs.shape)}. "
                "The targets and the outputs need a row for each graph, or for each node."
            )
        return outputs[list(self.picks)]


def is_graph(inputs: Inputs) -> bool:
    """Tell torch_geometric's graphs and batches of graphs, without importing it."""
    return hasattr(type(inputs), "edge_stores") and hasattr(type(inputs), "apply")


def map_tensors(function: Callable[[Tensor], Any], inputs: Inputs) -> Inputs:
    """Apply `function` to each tensor or array, keeping the structure and any other values."""
    if isinstance(inputs, Tensor) or (isinstance(inputs, np.ndarray) and is_numeric(inputs)):
        return function(as_tensor(inputs))
    if isinstance(inputs, Joined):
        return replace(inputs, whole=map_tensors(function, inputs.whole))
    if is_graph(inputs):
        inputs = copy.copy(inputs)
        for store in inputs.stores:
            for key, value in list(store.items()):
                store[key] = map_tensors(function, value)
        return inputs
    if isinstance(inputs, Mapping):
        return {key: map_tensors(function, value) for key, value in inputs.items()}
    if isinstance(inputs, tuple | list):
        items = [map_tensors(function, item) for item in inputs]
        return getattr(type(inputs), "_make", type(inputs))(items)
    return inputs


def tensors(inputs: Inputs) -> list[Tensor]:
    found: list[Tensor] = []
    map_tensors(found.append, inputs)
    return found


def with_tensors(inputs: Inputs, replacements: Any) -> Inputs:
    """Return the structure of `inputs` around other tensors."""
    remaining = iter(replacements)
    return map_tensors(lambda _: next(remaining), inputs)


def floating_like(inputs: Inputs, example: Inputs) -> Inputs:
    """Turn whole numbers into floats wherever the example has those.

    Images of bytes are left to fail, since they have hardly been scaled as the example was.
    """
    if isinstance(inputs, Tensor) and isinstance(example, Tensor):
        is_whole = not (inputs.is_floating_point() or inputs.is_complex())
        is_image = inputs.dtype == torch.uint8 and inputs.ndim > 2
        converts = example.is_floating_point() and is_whole and not is_image
        return inputs.to(example.dtype) if converts else inputs
    if isinstance(inputs, Mapping) and isinstance(example, Mapping):
        return {key: floating_like(item, example.get(key)) for key, item in inputs.items()}
    if type(inputs) in (tuple, list) and isinstance(example, tuple | list):
        return type(inputs)(map(floating_like, inputs, chain(example, repeat(None))))
    return inputs


def take(inputs: Inputs, index: slice | Tensor | list[int]) -> Inputs:
    if isinstance(inputs, Joined):
        chosen = index.cpu() if isinstance(index, Tensor) else index
        return replace(
            inputs, picks=tuple(torch.tensor(inputs.picks, device="cpu")[chosen].tolist())
        )
    if type(inputs) is tuple:  # perhaps (joined inputs, targets)
        return tuple(take(item, index) for item in inputs)
    return map_tensors(lambda tensor: _rows(tensor, index), inputs)


def _rows(tensor: Tensor, index: slice | Tensor | list[int]) -> Tensor:
    if tensor.layout == torch.strided:
        return tensor[index]
    chosen = torch.arange(len(tensor), device=tensor.device)[index]
    return tensor.to_sparse_coo().index_select(0, chosen).coalesce().to_sparse(layout=tensor.layout)


def needs_gradient(inputs: Inputs) -> bool:
    return any(tensor.requires_grad for tensor in tensors(inputs))


def lengths(inputs: Inputs) -> set[int]:
    """Return the lengths of the tensors, with -1 for a scalar."""
    if isinstance(inputs, Joined):
        return {len(inputs.picks)}
    if type(inputs) is tuple:
        return set().union(*map(lengths, inputs))
    return {len(tensor) if tensor.ndim else -1 for tensor in tensors(inputs)}


def count(inputs: Inputs) -> int:
    """Return the number of examples."""
    found = lengths(inputs)
    if len(found) != 1 or -1 in found:
        raise ValueError(
            "Inputs and targets must be tensors with one example for each index of axis 0, but "
            f"their shapes are {[tuple(tensor.shape) for tensor in tensors(inputs)]}. "
            "Convert images and text to tensors, and give each the same length."
        )
    return found.pop()


def joined(batches: list[Inputs]) -> Inputs:
    """Return several batches as one."""
    if len(batches) == 1:
        return batches[0]
    columns = list(zip(*map(tensors, batches), strict=True))
    if not columns or any(len({x.shape[1:] for x in column}) > 1 for column in columns):
        raise ValueError(
            "There are no batches, or they differ in shape. Pad all the examples to one size, or "
            "predict one batch at a time."
        )
    return with_tensors(batches[0], map(torch.cat, columns))


def is_separable(inputs: Inputs) -> bool:
    """Return whether its examples can be stacked anew, unlike a graph's or sparse ones."""
    parts = inputs if type(inputs) is tuple else (inputs,)
    is_whole = any(isinstance(part, Joined) or is_graph(part) for part in parts)
    return not is_whole and all(x.layout == torch.strided for x in tensors(inputs))


def form_of(inputs: Inputs) -> object:
    """Return what two batches must share to be joined."""
    return (
        repr(map_tensors(lambda x: (x.shape[1:], x.dtype), inputs))
        if is_separable(inputs)
        else object()
    )


def example_of(inputs: Inputs, size: int) -> Inputs:
    """Return the first examples, repeated so that even a lone one shows which axis is the batch."""
    return map_tensors(Tensor.detach, take(inputs, [i % count(inputs) for i in range(size)]))


def rebatched(batches: Iterable[Inputs], size: int) -> Iterator[Inputs]:
    """Yield the same examples in batches of at most `size`, with neighbours of one form joined."""
    for _, alike in groupby(batches, form_of):
        whole = joined(list(alike))
        yield from (take(whole, slice(at, at + size)) for at in range(0, count(whole), size))
