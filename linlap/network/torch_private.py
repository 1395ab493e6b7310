"""Every use of torch's private API, for the models that have no public way.

Nothing is looked up on import, and a plain network calls none of this. So a release of torch that
changes one of these breaks only the models that need it.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.utils import checkpoint

PACKING = "_pack_padded_sequence"  # as a function mode sees it


def is_grad_switch(func: Any) -> bool:
    """Tell the function behind no_grad and enable_grad, as a function mode sees it."""
    return func is torch._C._set_grad_enabled


def is_reentrant_checkpoint(frame: FrameType) -> bool:
    return frame.f_code is checkpoint.CheckpointFunction.forward.__code__


def checkpoint_drops_activations() -> bool:
    """Return whether the innermost hooks for saved tensors are a checkpoint's."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    return bool(hooks) and getattr(hooks[0], "__module__", "") == checkpoint.__name__


def map_arguments(function: Callable[[Tensor], Any], values: Any) -> Any:
    """Apply `function` to each tensor among the arguments or the results of a torch function."""
    return torch.utils._pytree.tree_map_only(Tensor, function, values)


@contextmanager
def without_gradient_hooks(tensor: Tensor) -> Iterator[None]:
    hooks, tensor._backward_hooks = tensor._backward_hooks, None
    try:
        yield
    finally:
        tensor._backward_hooks = hooks


def convolution_without_tf32(*args: Any) -> Tensor:
    """Take the arguments of torch.convolution, which reads TF32 from the process's setting."""
    cudnn = torch.backends.cudnn
    repeatable = cudnn.deterministic or torch.are_deterministic_algorithms_enabled()
    return torch._convolution(*args, cudnn.benchmark, repeatable, cudnn.enabled, False)  # type: ignore[call-overload]


def cpu_capabilities() -> dict[str, bool]:
    """Stand in for torch.cpu.get_capabilities, in a torch that does not have it yet."""
    return {
        "avx512_bf16": torch.cpu._is_avx512_bf16_supported(),
        "amx_tile": torch.cpu._is_amx_tile_supported(),
    }


def positional_defaults(op: Any) -> list[tuple[str, Any]]:
    """Return the name and the default of each positional argument of an ATen operation."""
    arguments = op._schema.arguments if hasattr(op, "overloadpacket") else []
    return [(x.name, x.default_value) for x in arguments if not x.kwarg_only]


def traced_size(size: Any) -> tuple[Any, int | None]:
    """Return a traced size as a number or a symbolic expression, and its value in the example."""
    return (size, size) if isinstance(size, int) else (size.node.expr, size.node.hint)


def shape_guards(size: Any) -> list[Any]:
    """Return the conditions on sizes that were assumed by the trace of this free size."""
    shapes = size.node.shape_env
    return [shapes.replace(guard.expr) for guard in shapes.guards]
