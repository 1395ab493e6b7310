"""The one check that a model, a kernel or some data is what an earlier fit had."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor


def rounded(values: Tensor | list[float], error: float) -> dict[str, Any]:
    """Return an entry for numbers that another machine may compute to this relative error."""
    return {
        "values": values.flatten().tolist() if isinstance(values, Tensor) else values,
        "error": error,
    }


def differences(then: Mapping[str, Any], now: Mapping[str, Any]) -> str:
    """Name the entries of the earlier record that do not hold now, or return "".

    An entry of `now` that is a function is called only if the earlier record has its name.
    """
    return ", ".join(name for name, old in then.items() if not _agree(old, now.get(name)))


def _agree(old: Any, new: Any) -> bool:
    new = new() if callable(new) else new
    if not (isinstance(old, dict) and new and len(old["values"]) == len(new["values"])):
        return old == new
    before, after = (
        torch.tensor(x["values"], dtype=torch.float64, device="cpu") for x in (old, new)
    )
    return bool((after - before).norm() <= max(old["error"], new["error"]) * before.norm())
