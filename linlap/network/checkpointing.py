"""Activation checkpointing, bypassed in one thread.

It would recompute after the replica has been handed back, and its reentrant form refuses
torch.autograd.grad. torch has no switch for it.
"""

import inspect
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import checkpoint

from linlap.network import torch_private
from linlap.network.pytree import tensors

_RUNNER = f"{__package__}.network"


class WithoutCheckpoints(TorchFunctionMode):
    """Makes autograd record the operations inside a checkpoint as it does any others."""

    def __init__(self) -> None:
        super().__init__()
        self._recording = True  # as the model's own no_grad and enable_grad have set it
        self._has_met_one = False
        self._open: list[FrameType] = []  # reentrant checkpoints
        # Results inside them, with aliases that keep their history when a checkpoint replaces it.
        self._inside: dict[int, tuple[Tensor, Tensor]] = {}
        self._left: dict[int, tuple[Tensor, Tensor]] = {}
        self._cloned: set[int] = set()  # of `_left`

    def call(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        return func(*args, **kwargs)

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        caller: Any = inspect.currentframe().f_back  # type: ignore[union-attr]
        self._has_met_one = self._has_met_one or _is_in_checkpoint(caller)
        if not self._has_met_one:
            before, result = torch.is_grad_enabled(), self.call(func, args, kwargs or {})
            if torch.is_grad_enabled() != before:
                self._recording = not before
            return result
        if torch_private.is_grad_switch(func):
            return func(self._grad_mode(caller, *args))
        if torch_private.checkpoint_drops_activations():
            # The other form drops activations by these hooks. It will remove ours as it ends.
            keeping = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x)
            keeping.__exit__()
            keeping.__enter__()
        args, kwargs = self.recorded((args, kwargs))
        result = self.call(func, args, kwargs or {})
        if self._open:
            for value in tensors(result):
                if value.grad_fn is not None:
                    self._inside[id(value)] = value, value.view_as(value)
        return result

    def _grad_mode(self, frame: Any, enabled: bool) -> bool:
        while frame.f_globals["__name__"] == torch.no_grad.__module__:
            frame = frame.f_back
        if not torch_private.is_reentrant_checkpoint(frame):
            self._recording = enabled
        elif frame in self._open:
            self._open.remove(frame)
            self._left |= self._inside
            self._inside = {}
        else:
            self._open.append(frame)
            return self._recording
        return enabled

    def recorded(self, values: Any) -> Any:
        """Replace the outputs of reentrant checkpoints by tensors with their true history."""

        def swap(value: Tensor) -> Tensor:
            if id(value) not in self._left:
                return value
            if id(value) not in self._cloned and torch.is_grad_enabled():
                self._cloned.add(id(value))  # since the model may change it in place
                self._left[id(value)] = value, self._left[id(value)][1].clone()
            return self._left[id(value)][1]

        return torch_private.map_arguments(swap, values) if self._left else values


def _is_in_checkpoint(frame: FrameType | None) -> bool:
    """Look through the model's own calls, which end where linlap called it."""
    while frame is not None and (name := frame.f_globals.get("__name__")) != _RUNNER:
        if name == checkpoint.__name__:
            return True
        frame = frame.f_back
    return False
