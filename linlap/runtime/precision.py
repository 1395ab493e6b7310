"""Keeps float32 products at float32, in a process that has told torch to round them.

Finite differences and the solvers need all the digits. torch has this setting only for the whole
process, so it is lifted while any thread is inside linlap. At torch's default nothing is touched.
"""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from typing import Any

import torch

TINY = 1e-30  # a floor for divisors and logarithms, which float32 can hold
_EXACT = ("none", "ieee")
_lock, _lifted = threading.Lock(), ExitStack()
_inside = 0


@contextmanager
def full_precision() -> Iterator[None]:
    global _inside
    if torch.compiler.is_compiling():  # a traced program runs under its user's settings
        yield
        return
    with _lock:
        _lift()
        _inside += 1
    try:
        yield
    finally:
        with _lock:
            _inside -= 1
            if not _inside:
                _lifted.close()


def _lift() -> None:
    cpu: Any = torch.backends.mkldnn
    settings = torch.backends.cuda.matmul, cpu.matmul, cpu.conv, cpu.rnn
    found = [(setting, setting.fp32_precision) for setting in settings]
    if all(value in _EXACT for _, value in found):
        return
    for setting, value in found:
        _lifted.callback(_restore, setting, value)
    with suppress(RuntimeError):  # torch refuses the older call once the two disagree
        if (older := torch.get_float32_matmul_precision()) != "highest":
            _lifted.callback(torch.set_float32_matmul_precision, older)
            torch.set_float32_matmul_precision("highest")
    for setting, _ in found:
        setting.fp32_precision = "ieee"


def _restore(setting: Any, value: str) -> None:
    setting.fp32_precision = "none"  # under which it follows its backend's, as it may have done
    if setting.fp32_precision != value:
        setting.fp32_precision = value


@contextmanager
def unrounded(device: torch.device) -> Iterator[None]:
    """Undo the caller's autocast, and its lower precision for float32 products."""
    lowered = device.type != "meta" and torch.is_autocast_enabled(device.type)
    with full_precision(), torch.autocast(device.type, enabled=False) if lowered else nullcontext():
        yield


@contextmanager
def isolated(device: torch.device) -> Iterator[None]:
    """Undo the caller's inference mode, no_grad and any rounding."""
    with torch.inference_mode(False), torch.enable_grad(), unrounded(device):
        yield
