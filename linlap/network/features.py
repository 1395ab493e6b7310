"""What a network's last layer shows: the features that it is given, and its axis of channels."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from linlap.network import selection
from linlap.network.affine import Affine, Convolution
from linlap.network.autograd import close, failure_reason
from linlap.network.network import Network
from linlap.network.pytree import Inputs, Joined, count, take, tensors

_AGREEMENT = 1e-2  # of one example's features in two batches


class Recorder:
    """Give its `wrappers` to a forward pass. It keeps each call's layer and first argument."""

    def __init__(self, layers: Iterable[str]) -> None:
        self.calls: list[tuple[str, Tensor]] = []
        self.wrappers = {name: partial(self._record, name) for name in layers}

    def _record(self, name: str, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if args and isinstance(args[0], Tensor):
            self.calls.append((name, args[0]))
        return forward(*args, **kwargs)


@dataclass(frozen=True)
class FeatureLayer:
    """The last layer with a matrix or a kernel. Features are its input's mean over positions."""

    name: str
    axis: int  # of the channels
    adds_size: bool = False  # whether a last feature is the size of the network's own inputs

    def features(self, recorder: Recorder, inputs: Inputs, size: int) -> Tensor | None:
        """Return (`size` examples, features), or None if this batch has gone another way."""
        given = [x for name, x in recorder.calls if name == self.name]
        joined = isinstance(inputs, Joined)
        if (
            not given
            or given[-1].ndim < 2
            or given[-1].shape[0] != (inputs.size if joined else size)
        ):
            return None
        x = (inputs.choose(given[-1]) if joined else given[-1]).detach().movedim(self.axis, -1)
        x = x.flatten(1, -2).mean(1) if x.ndim > 2 else x.clone()
        return torch.cat([x, _sizes(inputs, x)], 1) if self.adds_size else x


def _sizes(inputs: Inputs, like: Tensor) -> Tensor:
    """Return (examples, 1): the root mean square of the real inputs, which nothing saturates."""
    parts = [] if isinstance(inputs, Joined) else tensors(inputs)
    real = (x.detach() for x in parts if x.is_floating_point() and x.layout == torch.strided)
    squares = (x[..., None].flatten(1).square().mean(1, keepdim=True) for x in real)
    return sum(squares, torch.zeros_like(like[:, :1])).sqrt()


def find_layer(network: Network, example: Inputs) -> FeatureLayer | None:
    """Return the layer, if it shows features that belong to each example alone."""
    layers = selection.with_matrices(network.module)
    recorder = Recorder(layers)
    outputs = network(example, wrappers=recorder.wrappers)
    if not recorder.calls:
        return None
    name, x = recorder.calls[-1]
    convolves = isinstance(getattr(layers[name], "kernel_size", None), tuple)
    layer, size = FeatureLayer(name, 1 if convolves else -1), count(example)
    # Positions that the outputs lack, as in GPT-2's classifier, may be padding.
    if not x.is_floating_point() or (x.ndim > max(2, outputs.ndim) and not convolves):
        return None

    def keeps_the_order() -> bool:
        order = [*range(1, size), 0]
        again, turned = Recorder([name]), take(example, order)
        network(turned, wrappers=again.wrappers)
        first, second = layer.features(recorder, example, size), layer.features(again, turned, size)
        return first is not None and second is not None and close(second, first[order], _AGREEMENT)

    return None if failure_reason(keeps_the_order) else layer


def channel_axis(network: Network, inputs: Inputs) -> int | None:
    """Return the outputs' axis of a last convolution's channels, counted from the end, or None.

    The model may permute or shuffle that layer's output, so one channel is moved to see where
    it shows.
    """
    layers: list[tuple[Affine, int]] = []
    moved = -1

    def run(operation: Affine, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        output = operation(x, weight, bias)
        if len(layers) == moved:
            output[:, 0] += 1 + output.abs().max()
        layers.append((operation, output.shape[1] if output.ndim > 1 else 1))
        return output

    before = network(inputs, layers=run)
    if not layers or not isinstance(layers[-1][0], Convolution):
        return None
    moved, channels = len(layers) - 1, layers[-1][1]
    layers.clear()
    changed = ~torch.isclose(network(inputs, layers=run), before)
    sizes = {axis: before.shape[axis] for axis in range(1 - before.ndim, 0)}
    shown = {axis: int(changed.movedim(axis, 0).flatten(1).any(1).sum()) for axis in sizes}
    confined = [axis for axis, size in sizes.items() if shown[axis] == 1 < size]
    return next(iter(confined or [axis for axis in sizes if sizes[axis] == channels]), None)
