"""Other tensors in place of a module's parameters, for the length of a forward pass.

torch.func.functional_call does this too, but leaves its tensors behind in a layer that is
registered under two names.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn


class Substitution:
    def __init__(self, module: nn.Module) -> None:
        names = {id(value): name for name, value in module.named_parameters()}
        # Every place that holds each parameter: several, if it is tied.
        self._places: dict[str, list[tuple[Any, str, Tensor]]] = {
            name: [] for name in names.values()
        }
        for layer in module.modules():
            for attribute, value in layer._parameters.items():
                if value is not None:
                    self._places[names[id(value)]].append((layer, attribute, value))

    @contextmanager
    def using(self, weights: dict[str, Tensor]) -> Iterator[None]:
        try:
            for name, value in weights.items():
                for layer, attribute, original in self._places[name]:
                    layer._parameters[attribute] = _without_padding(layer, value, original)
            yield
        finally:
            for name in weights:
                for layer, attribute, original in self._places[name]:
                    layer._parameters[attribute] = original


def _without_padding(layer: nn.Module, value: Tensor, original: Tensor) -> Tensor:
    """Hold an embedding's padding row fixed: autograd does, and forward mode does not."""
    if not isinstance(layer, nn.Embedding) or layer.padding_idx is None:
        return value
    padding = torch.arange(len(value), device=value.device) == layer.padding_idx
    return torch.where(padding[:, None], original, value)
