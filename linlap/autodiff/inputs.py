"""Batches of inputs: a tensor, or tuples, lists and dicts of them, with examples on axis 0."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

Inputs = Any


def map_tensors(function: Callable[[Tensor], Any], inputs: Inputs) -> Inputs:
    """Apply `function` to each tensor or array, keeping the structure and any other values."""
    if isinstance(inputs, np.ndarray) and inputs.dtype.kind in "biuf":
        inputs = torch.from_numpy(inputs.copy())
    if isinstance(inputs, Tensor):
        return function(inputs)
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


def take(inputs: Inputs, index: slice | Tensor | list[int]) -> Inputs:
    return map_tensors(lambda tensor: tensor[index], inputs)


def needs_gradient(inputs: Inputs) -> bool:
    return any(tensor.requires_grad for tensor in tensors(inputs))


def lengths(inputs: Inputs) -> set[int]:
    """Return the lengths of the tensors, with -1 for a scalar."""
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
