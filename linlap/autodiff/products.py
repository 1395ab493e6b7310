"""Ways to take J v, J'u and rows that suit any kind of weight. `Dispatch` picks one."""

import threading
import warnings
from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor
from torch.func import vmap

from linlap.autodiff.forward import Forward
from linlap.autodiff.layers import Layers
from linlap.network import autograd, pytree
from linlap.network.autograd import flat_gradient, gradients, leaves
from linlap.network.pytree import Inputs

# vmap says this of each operation that it loops over. Hiding it call by call is not thread-safe.
warnings.filterwarnings("ignore", "There is a performance drop", module=r"linlap|torch\.autograd")
# torch keeps the level of forward-mode differentiation for the whole process.
_FORWARD_MODE = threading.Lock()


def in_groups(function: Callable[[Tensor], Tensor], stack: Tensor, width: int) -> Tensor:
    """Map over axis 0, with `width` items vectorised in each call."""
    return torch.cat(
        [vmap(function)(x) if len(x) > 1 else function(x[0])[None] for x in stack.split(width)]
    )


class Linearisation:
    """One forward pass on a batch, kept for any number of products.

    J v is the derivative of <J'u, v> in u. `layers` computes those of the affine layers.
    """

    def __init__(
        self,
        forward: Forward,
        inputs: Inputs,
        layers: Layers | None = None,
        weights: dict[str, Tensor] | None = None,
    ) -> None:
        self._forward, self._inputs = forward, inputs
        self._weights = leaves(weights or forward.network.weights)
        with torch.enable_grad():
            self.outputs = forward(inputs, self._weights, layers)

    def vjp(self, cotangent: Tensor) -> Tensor:
        return flat_gradient(self.outputs, self._weights, cotangent.view_as(self.outputs))

    @cached_property
    def _transposed(self) -> tuple[Tensor, dict[str, Tensor]]:
        autograd.demand_differentiable_backward(self.outputs)
        cotangent = torch.zeros_like(self.outputs, requires_grad=True)
        found = zip(
            self._weights, gradients(self.outputs, self._weights, cotangent, keep=True), strict=True
        )
        return cotangent, {name: x for name, x in found if x is not None and x.requires_grad}

    def jvp(self, vectors: Tensor, width: int) -> Tensor:
        (cotangent, parts), keep = self._transposed, pytree.needs_gradient(self._inputs)

        def product(vector: Tensor) -> Tensor:
            change = self._forward.network.unflatten(vector)
            changes = [change[name] for name in parts]
            return torch.autograd.grad(list(parts.values()), cotangent, changes, True, keep)[0]

        if not parts:
            return cotangent.new_zeros(len(vectors), *cotangent.shape)
        return in_groups(product, vectors, width)


class ForwardMode(Linearisation):
    """For an operation with no second derivative, such as hardsigmoid."""

    def jvp(self, vectors: Tensor, width: int) -> Tensor:
        network = self._forward.network

        def product(vector: Tensor) -> Tensor:
            function = lambda weights: self._forward(self._inputs, weights)  # noqa: E731
            return torch.func.jvp(function, (network.weights,), (network.unflatten(vector),))[1]

        with _FORWARD_MODE:
            return in_groups(product, vectors, width)


class ByOutputs(Linearisation):
    """A backward pass for each output: the last resort, for a backward with no derivative."""

    def jvp(self, vectors: Tensor, width: int) -> Tensor:
        if pytree.needs_gradient(self._inputs):
            raise RuntimeError(
                "Gradients in the inputs need second derivatives, and a custom autograd function "
                "in this model has none. Detach the inputs, or make its backward differentiable."
            )
        products = []
        for index in range(pytree.count(self._inputs)):
            outputs = self._forward(
                pytree.take(self._inputs, slice(index, index + 1)), self._weights
            )
            products += [vectors @ flat_gradient(y, self._weights, None) for y in outputs.flatten()]
        return torch.stack(products, dim=1).view(len(vectors), *self.outputs.shape)


def rows_by_vmap(forward: Forward, inputs: Inputs, cotangents: Tensor) -> dict[str, Tensor]:
    def row(parts: list[Tensor], cotangent: Tensor) -> dict[str, Tensor]:
        example = pytree.with_tensors(inputs, (part[None] for part in parts))
        vjp = torch.func.vjp(lambda w: forward(example, w)[0], forward.network.weights)[1]
        return vjp(cotangent)[0]

    # Per-example gradients of a convolution are slower in the channels-last layout.
    return vmap(row)(pytree.tensors(pytree.map_tensors(Tensor.contiguous, inputs)), cotangents)


def rows_by_loop(forward: Forward, inputs: Inputs, cotangents: Tensor) -> dict[str, Tensor]:
    rows = [
        Linearisation(forward, pytree.take(inputs, slice(index, index + 1))).vjp(cotangent)
        for index, cotangent in enumerate(cotangents)
    ]
    return forward.network.unflatten(torch.stack(rows))
