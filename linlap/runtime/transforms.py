"""Lets torch.func's `grad`, `jacrev` and `vmap` pass through code that could not run under them.

Such code checks its values, draws seeded numbers or calls autograd itself. Here it is given plain
tensors, and the transforms see one operation.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

Function = Callable[..., Sequence[Tensor]]


def is_transformed(tensor: Tensor) -> bool:
    return torch.func.debug_unwrap(tensor) is not tensor


def by_example(function: Function, *tensors: Tensor) -> tuple[Tensor, ...]:
    """Call a function whose arguments and results all have independent examples on axis 0."""
    return _ByExample.apply(function, *tensors)


def constant(make: Callable[[], Tensor]) -> Tensor:
    """Return a tensor that depends on nothing that is being transformed."""
    return by_example(lambda: [make()])[0]


class _ByExample(torch.autograd.Function):
    @staticmethod
    def forward(function: Function, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(x.detach() for x in function(*map(Tensor.detach, tensors)))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.function = inputs[0]
        ctx.save_for_backward(*inputs[1:])

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        wanted = ctx.needs_input_grad[1:]
        pull_back = partial(_vjp, ctx.function, wanted)
        found = iter(by_example(pull_back, *ctx.saved_tensors, *cotangents))
        return None, *(next(found) if is_wanted else None for is_wanted in wanted)

    @staticmethod
    def vmap(info: Any, axes: Any, function: Function, *tensors: Tensor) -> Any:
        """Make one larger batch of examples."""
        stacks = [
            x.expand(info.batch_size, *x.shape) if axis is None else x.movedim(axis, 0)
            for x, axis in zip(tensors, axes[1:], strict=True)
        ]
        if any(x.ndim < 2 for x in stacks):
            raise ValueError("Under vmap each input still needs an axis of examples. Pass x[None].")
        found = by_example(function, *(x.flatten(0, 1) for x in stacks))
        return tuple(x.unflatten(0, (info.batch_size, -1)) for x in found), (0,) * len(found)


@torch.enable_grad()
def _vjp(function: Function, wanted: Sequence[bool], *tensors: Tensor) -> Sequence[Tensor]:
    """Return the gradients in the `wanted` arguments, which the cotangents follow in `tensors`."""
    is_nested = any(x.requires_grad for x in tensors)
    arguments = [
        x.detach().requires_grad_() if is_wanted and not x.requires_grad else x
        for x, is_wanted in zip(tensors, wanted, strict=False)
    ]
    pairs = zip(function(*arguments), tensors[len(wanted) :], strict=True)
    leaves = [x for x, is_wanted in zip(arguments, wanted, strict=True) if is_wanted]
    # The zero keeps the sum in the graph, whatever the results depend on.
    total = sum(((x * cotangent).sum() for x, cotangent in pairs), 0 * leaves[0].sum())
    return torch.autograd.grad(total, leaves, create_graph=is_nested, materialize_grads=True)
