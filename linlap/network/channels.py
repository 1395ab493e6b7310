"""Which axis of the outputs holds the channels of a last layer that is a convolution."""

import torch
from torch import Tensor

from linlap.network.affine import Affine, Convolution
from linlap.network.inputs import Inputs
from linlap.network.network import Network


def channel_axis(network: Network, inputs: Inputs) -> int | None:
    """Return it, counted from the end, or None if the last layer is of another kind.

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
