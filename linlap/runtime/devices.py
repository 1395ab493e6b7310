"""Where work that needs float64 is done, and how work on a device is timed."""

import time

import torch
from torch import Tensor

_WITHOUT_FLOAT64 = ("mps",)  # which the solvers need


def working_device(device: torch.device | str) -> torch.device:
    """Return this device, or the CPU if it has no float64, as Apple's MPS has not."""
    device = torch.device(device)
    return torch.device("cpu") if device.type in _WITHOUT_FLOAT64 else device


def on_working_device(values: Tensor) -> Tensor:
    return values.to(working_device(values.device))


def clock(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()
