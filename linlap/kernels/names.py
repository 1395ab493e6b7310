"""Kernels as JSON, for files."""

from typing import Any

import torch

from linlap.files.identity import differences, rounded
from linlap.kernels.base import Constant, Kernel, Linear, Product, Sum, in_any_precision
from linlap.kernels.infinite import NNGP, NTK
from linlap.kernels.stationary import RBF, Matern12, Matern32, Matern52

_KINDS = (RBF, Matern12, Matern32, Matern52, Linear, Constant, Sum, Product, NNGP, NTK)
_SAME = 1e-4  # relative difference in values that another device or float32 may cause
_BY_NAME: dict[str, Any] = {kind.__name__: kind for kind in _KINDS}


def describe(kernel: Kernel, x: torch.Tensor) -> dict[str, Any]:
    """Return a record for `rebuild`. A user's code is known only by its values on `x`."""
    if type(kernel) not in _KINDS or any(_is_code(value) for value in vars(kernel).values()):
        return {"name": None, "values": _values(kernel, x)}
    options = {
        name: describe(value, x) if isinstance(value, Kernel) else value
        for name, value in vars(kernel).items()
    }
    return {"name": type(kernel).__name__, "options": options}


def rebuild(record: dict[str, Any], given: Kernel | None, x: torch.Tensor) -> Kernel:
    """Return the kernel, taking the parts that are a user's code from `given`."""
    if record["name"] is not None:
        options = {
            name: rebuild(value, getattr(given, name, None), x)
            if isinstance(value, dict)
            else value
            for name, value in record["options"].items()
        }
        return _BY_NAME[record["name"]](**options)
    if given is None:
        raise ValueError(
            "This posterior's kernel holds your own code, which a file cannot keep. Give it "
            "again as it was given to the fit: gp.load(path, kernel)."
        )
    then, now = ({"values": rounded(v, _SAME)} for v in (record["values"], _values(given, x)))
    if differences(then, now):
        raise ValueError(
            "This kernel's values differ from those of the one that the posterior was fitted "
            "with. Give the same kernel, or fit again."
        )
    return given


def _is_code(value: Any) -> bool:
    return callable(value) and not isinstance(value, Kernel)


def _values(kernel: Kernel, x: torch.Tensor) -> torch.Tensor:
    some = x[:16].double()
    return in_any_precision(kernel, some)(some, some).detach()
