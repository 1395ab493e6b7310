"""BatchNorm folded into the convolution before it, while derivatives are taken.

The function of the weights is unchanged. Scaling a kernel is far cheaper than scaling every
activation and tangent, which is a third of the time of a ResNet's Jacobian products.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


@dataclass
class Fold:
    convolution: Any
    norm: Any

    def __post_init__(self) -> None:
        norm = self.norm
        self.scale = (norm.running_var + norm.eps).rsqrt() * (norm.weight if norm.affine else 1)
        self.shift = (0 if norm.bias is None else norm.bias) - norm.running_mean * self.scale


def find_folds(module: nn.Module, uncertain: set[int], run: Callable[[], Any]) -> list[Fold]:
    """Return the pairs in which a convolution's output goes straight into a fixed BatchNorm.

    `uncertain` holds the ids of the parameters that vary.
    """
    calls: Counter[nn.Module] = Counter()
    produced: dict[int, tuple[nn.Module, Tensor]] = {}
    pairs = []

    def note(layer: nn.Module, args: tuple[Any, ...], output: Tensor) -> None:
        calls[layer] += 1
        if type(layer) in _CONVOLUTIONS:
            produced[id(output)] = layer, output
        elif args and id(args[0]) in produced:
            pairs.append((produced[id(args[0])][0], layer))

    hooks = [
        layer.register_forward_hook(note)
        for layer in module.modules()
        if type(layer) in _CONVOLUTIONS + _NORMS
        and not (layer._forward_hooks or layer._forward_pre_hooks)
        and (type(layer) in _CONVOLUTIONS or not uncertain & set(map(id, layer.parameters())))
        and "weight" in layer._parameters
    ]
    run()
    for hook in hooks:
        hook.remove()
    return [
        Fold(convolution, norm)
        for convolution, norm in pairs
        if calls[convolution] == calls[norm] == 1 and norm.running_var is not None
    ]


@contextmanager
def folded(folds: list[Fold]) -> Iterator[None]:
    """Fold the BatchNorms into the convolutions' current weights, and skip them meanwhile."""
    originals = [dict(fold.convolution._parameters) for fold in folds]
    try:
        for fold, original in zip(folds, originals, strict=True):
            kernel, bias = original["weight"], original["bias"]
            fold.convolution._parameters.update(
                weight=kernel * fold.scale.view(-1, *[1] * (kernel.ndim - 1)),
                bias=fold.shift if bias is None else torch.addcmul(fold.shift, bias, fold.scale),
            )
            fold.norm.forward = lambda activations: activations
        yield
    finally:
        for fold, original in zip(folds, originals, strict=True):
            fold.convolution._parameters.update(original)
            vars(fold.norm).pop("forward", None)
