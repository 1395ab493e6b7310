"""The torch settings under which derivatives are available and right, set and then put back."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils import checkpoint


@contextmanager
def isolated(device: torch.device) -> Iterator[None]:
    """Undo the caller's inference mode and autocast, and keep their random state from changing."""
    devices = [device] if device.type == "cuda" else []
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast(device.type, enabled=False),
        torch.random.fork_rng(devices),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "There is a performance drop")
        # torch scripts its own forward-mode rules, and then warns of it.
        warnings.filterwarnings("ignore", "`torch.jit.script` is deprecated")
        torch.default_generator.manual_seed(0)  # for a sampler that picks its examples at random
        yield


@contextmanager
def differentiable(recurrent: bool) -> Iterator[None]:
    """Run a forward pass on the plain operations that fused or recomputed ones stand for."""
    with ExitStack() as stack:
        stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        stack.callback(
            torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled()
        )
        torch.backends.mha.set_fastpath_enabled(False)
        # Checkpointing would recompute after our weights have been swapped out again, and torch
        # has no switch for it. Models import `checkpoint` by name, so patch what it calls.
        _replace(stack, checkpoint, "CheckpointFunction", _Direct)
        for name in _RECOMPUTING:
            _replace(stack, checkpoint, name, _no_recomputation)
        if recurrent:
            stack.enter_context(_PlainRecurrence())
        yield


_RECOMPUTING = [
    name for name in vars(checkpoint) if name.startswith("_checkpoint_without_reentrant_gen")
]


def _replace(stack: ExitStack, owner: Any, name: str, value: Any) -> None:
    stack.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)


class _Direct:
    @staticmethod
    def apply(function: Callable[..., Any], preserve_rng_state: bool, *args: Any) -> Any:
        return function(*args)


def _no_recomputation(*args: Any, **kwargs: Any) -> Iterator[None]:
    yield


class _PlainRecurrence(TorchFunctionMode):
    def __torch_function__(
        self,
        func: Any,
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if func in (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu):
            # The fused recurrent kernels have neither forward mode nor a second derivative.
            with ExitStack() as stack:
                for backend in (torch.backends.mkldnn, torch.backends.cudnn):
                    _replace(stack, backend, "enabled", False)
                return func(*args, **kwargs)
        return func(*args, **kwargs)
