"""BatchNorm folded into the convolution before it, while derivatives are taken.

The function of the weights is unchanged. Scaling a kernel is far cheaper than scaling every
activation and tangent, which is a third of the time of a ResNet's Jacobian products.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from linlap.network.autograd import leaves, readers
from linlap.network.copying import copy_module
from linlap.network.network import Network

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


class Folding:
    """For pairs of names, each of a convolution and of the BatchNorm that follows it."""

    def __init__(self, network: Network, pairs: Iterable[tuple[str, str]] = ()) -> None:
        self.wrappers: dict[str, Callable[..., Any]] = {}  # which skip the norms
        self.gains: dict[str, Tensor] = {}  # the factor on each parameter, shaped to broadcast
        self._shifts: dict[str, Tensor] = {}
        self._fixed: dict[str, Tensor] = {}
        for path, norm_path in pairs:
            layer, norm = (dict(network.module.named_modules())[p] for p in (path, norm_path))
            gain = (norm.running_var + norm.eps).rsqrt() * (norm.weight if norm.affine else 1)
            shift = (0 if norm.bias is None else norm.bias) - norm.running_mean * gain
            weight, bias = f"{path}.weight", f"{path}.bias"
            self.wrappers[norm_path] = _skip
            self.gains |= {weight: gain.view(-1, *[1] * (layer.weight.ndim - 1)), bias: gain}
            self._shifts[bias] = shift
            own = {weight: layer.weight, bias: 0 * gain if layer.bias is None else layer.bias}
            self._fixed = self({name: x for name, x in own.items() if name not in network.weights})

    def __call__(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return the parameters to run with, for these uncertain weights."""
        folded = self._fixed | dict(weights)
        for name, value in weights.items():
            if name in self._shifts:
                folded[name] = torch.addcmul(self._shifts[name], value, self.gains[name])
            elif name in self.gains:
                folded[name] = value * self.gains[name]
        return folded

    def copy_of(self, network: Network) -> nn.Module:
        """Return its module with the folded parameters. It is to run under `wrappers`."""
        module, folded = copy_module(network.module), self(network.weights)
        for name in self.gains:
            path, _, key = name.rpartition(".")
            module.get_submodule(path).register_parameter(key, nn.Parameter(folded[name], False))
        return module


def _skip(forward: Any, activations: Tensor) -> Tensor:
    return activations


def find_pairs(network: Network, run: Callable[..., Tensor]) -> list[tuple[str, str]]:
    """Return the pairs in which a convolution's output goes into a fixed BatchNorm, and only there.

    `run` takes parameters and wrappers, and returns the outputs on an example.
    """
    layers = dict(network.module.named_modules())
    owners = Counter(id(x) for layer in layers.values() for x in layer.parameters(recurse=False))
    calls: Counter[str] = Counter()
    produced: dict[Any, str] = {}  # by the node of the autograd graph
    pairs = []

    def can_fold(path: str, layer: Any) -> bool:
        if type(layer) in _NORMS:
            uncertain = {f"{path}.weight", f"{path}.bias"} & set(network.weights)
            usual = layer.running_var is not None and not uncertain
        else:
            usual = type(layer) in _CONVOLUTIONS and isinstance(layer.weight, nn.Parameter)
        return usual and all(owners[id(x)] == 1 for x in layer.parameters())

    def note(path: str, forward: Any, *args: Any, **kwargs: Any) -> Tensor:
        output = forward(*args, **kwargs)
        calls[path] += 1
        if type(layers[path]) in _CONVOLUTIONS:
            produced[output.grad_fn] = path
        elif args and args[0].grad_fn is not None and args[0].grad_fn in produced:
            pairs.append((args[0].grad_fn, path))
        return output

    wrappers = {path: partial(note, path) for path, x in layers.items() if can_fold(path, x)}
    if not any(type(layers[path]) in _NORMS for path in wrappers):
        return []
    uses = readers(run(leaves(dict(network.module.named_parameters())), wrappers))
    found = [(produced[node], norm) for node, norm in pairs if uses[node] == 1]
    return [pair for pair in found if calls[pair[0]] == calls[pair[1]] == 1]
