"""The settings under which derivatives are available and right. Each holds in one thread only."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from linlap.network import affine, torch_private, unfused
from linlap.network.checkpointing import WithoutCheckpoints
from linlap.network.randomness import DRAWS, PrivateRandomness

Layers = Callable[[affine.Affine, Tensor, Tensor, Tensor | None], Tensor]
Resolve = Callable[[nn.Parameter, bool], Tensor]

_RECURRENT = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)
_PRODUCTS = {torch.matmul, torch.mm, torch.bmm, Tensor.matmul, Tensor.mm, Tensor.bmm}
# What lets the data choose which operations run: values that reach Python, or that set a shape.
_READINGS = {
    *("__bool__", "__int__", "__float__", "__index__", "__array__", "item", "tolist", "numpy"),
    *("nonzero", "argwhere", "where", "unique", "masked_select", "equal", "allclose"),
}


class Rewriting(WithoutCheckpoints):
    """Runs a forward pass on operations that give the same result and can be differentiated.

    `order` is the highest derivative that will be taken. `layers` computes the affine layers.
    `resolve` gives what stands for a parameter, and is told whether its numbers are computed with.
    """

    def __init__(
        self, order: int, layers: Layers | None = None, resolve: Resolve | None = None
    ) -> None:
        super().__init__()
        self._order, self._layers, self._resolve = order, layers, resolve
        self._assigned: dict[int, tuple[Tensor, Tensor]] = {}  # by id: a tensor, and its new data
        self._randomness = PrivateRandomness(seed=None)

    def call(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        if self._resolve and any(isinstance(x, nn.Parameter) for x in args):
            computes = func.__name__ not in ("__get__", "size")
            args = [self._resolve(x, computes) if isinstance(x, nn.Parameter) else x for x in args]
        if func == Tensor.data.__set__:  # type: ignore[attr-defined]
            return self._assign(*args)
        args, kwargs = self._current((args, kwargs))
        if found := affine.recognise(func, args, kwargs):
            return found[0](*found[1:]) if self._layers is None else self._layers(*found)
        if func in DRAWS:
            return self._randomness.__torch_function__(func, (), args, kwargs)
        if func.__name__ == torch_private.PACKING:
            return func(args[0], args[1].cpu(), *args[2:])  # as it must be, on any device
        if func is F.multi_head_attention_forward:
            with self:
                return unfused.multi_head_attention(*args, **kwargs)
        if func in _RECURRENT and (self._order or args[0].is_cuda):  # cuDNN's would use TF32
            return unfused.recurrence(func, *args)
        if not self._order:
            return func(*args, **kwargs)
        if func is F.scaled_dot_product_attention:
            return unfused.attention(*args, **kwargs)
        if func is F.layer_norm and self._order > 2:
            return unfused.layer_norm(*args, **kwargs)
        if func is F.embedding or func is F.embedding_bag:
            return _embedding(func, args, kwargs)
        if func is torch.autograd.grad:
            if self._layers is not None:
                raise NotImplementedError("The forward pass differentiates its own layers.")
            # Force fields often keep this graph only in training mode.
            kwargs = kwargs | {"create_graph": True, "retain_graph": True}
        return func(*args, **kwargs)

    def _assign(self, tensor: Tensor, value: Tensor) -> None:
        """Have later operations see these data, and leave the tensor as it is.

        Other calls share it, and under torch.func the assignment would crash the interpreter.
        """
        value = self._current(value).detach()
        if tensor.is_floating_point() and tensor.shape == value.shape:
            value = value + (tensor - tensor.detach())  # its derivatives stay
        self._assigned[id(tensor)] = tensor, value

    def _current(self, values: Any) -> Any:
        if not self._assigned:
            return values
        return torch_private.map_arguments(lambda x: self._assigned.get(id(x), (x, x))[1], values)

    def result(self, outputs: Tensor) -> Tensor:
        """Return what the forward pass's outputs stand for."""
        return self._current(self.recorded(outputs))


def _embedding(func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor:
    """Ask for dense gradients, and hold the padding row fixed, which forward mode does not."""
    output = func(*args, **kwargs | {"sparse": False})
    padding = kwargs.get("padding_idx") if func is F.embedding else None
    if padding is not None and forward_ad.unpack_dual(args[1]).tangent is not None:
        return torch.where(args[0][..., None] == padding % len(args[1]), output.detach(), output)
    return output


class Counting(TorchFunctionMode):
    """Under `Rewriting`, adds up the arithmetic of matrix products, and the size of all results.

    torch's FlopCounterMode hooks every module in the process.
    """

    flops = bytes = 0
    may_branch = False

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        output = func(*args, **kwargs or {})
        self.may_branch |= func.__name__ in _READINGS
        if isinstance(output, Tensor):
            self.bytes += output.numel() * output.element_size()
        if args and (func in _PRODUCTS or func is F.linear):
            self.flops += 2 * output.numel() * args[0].shape[-1]
        elif func.__name__.endswith("convolution"):
            transposed = args[6]
            self.flops += 2 * (args[0] if transposed else output).numel() * args[1][0].numel()
        return output
