"""The one way in for users' numbers: arrays, frames, lists and tensors of any kind become tensors.

A masked or missing entry becomes NaN, and a frame's columns are matched by name.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import date, timedelta
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

Columns = Any  # JSON: {"columns": names} for a frame, and a list or {"parts": ...} around those


@dataclass(frozen=True)
class Layout:
    """The columns of any frames among a fit's inputs, and among its targets."""

    inputs: Columns = None
    targets: Columns = None


def is_frame(value: Any) -> bool:
    """Tell pandas' and polars' frames, without importing either."""
    return all(hasattr(type(value), name) for name in ("columns", "to_numpy"))


def is_table(value: Any) -> bool:
    """Tell a frame or a series."""
    return hasattr(type(value), "to_numpy")


def columns_of(value: Any) -> Columns:
    """Return the column names of each frame in `value`, or None if it has no frame."""
    if is_frame(value):
        return {"columns": [str(name) for name in value.columns]}
    if isinstance(value, Mapping):
        parts = {key: found for key, item in value.items() if (found := columns_of(item))}
        return {"parts": parts} if parts else None
    if isinstance(value, tuple | list) and not holds_numbers(value):
        return items if any(items := [columns_of(item) for item in value]) else None
    return None


def as_tensor(value: Any, columns: Columns = None) -> Tensor:
    """Return a plain tensor, which stays where it is, or refuse what is not numbers.

    A frame for which `columns` has names gives those columns, in that order.
    """
    if isinstance(value, Tensor):
        return value if type(value) is Tensor else _plain(value)
    if is_frame(value):
        names = columns.get("columns") if isinstance(columns, dict) else None
        return torch.from_numpy(np.stack(list(map(_column, _selected(value, names))), axis=1))
    if is_table(value):
        return torch.from_numpy(_column(value))
    if isinstance(value, list | tuple) and value and all(map(torch.is_tensor, value)):
        if len({row.shape for row in value}) > 1:
            raise ValueError("The rows differ in shape. Give them all one shape.")
        return torch.stack(list(map(as_tensor, value)))
    return torch.from_numpy(_numbers(value, "The array"))


def _plain(tensor: Tensor) -> Tensor:
    """Drop a subclass's own behaviour. Those that stand for a device or a trace have none."""
    if isinstance(tensor, torch.masked.MaskedTensor):
        return tensor.get_data().where(tensor.get_mask(), torch.nan)
    is_wrapper = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return (
        tensor if is_wrapper or type(tensor) is torch.nn.Parameter else tensor.as_subclass(Tensor)
    )


def as_tensors(value: Any, columns: Columns = None, *, strict: bool = True) -> Any:
    """Do `as_tensor` for each array, frame and list of numbers in `value`, and keep the rest.

    Arrays of text stay as they are. Unless it is `strict`, so do those of dates and of objects.
    """
    known = columns if isinstance(columns, dict) else {}
    if isinstance(value, np.ndarray):
        is_text = value.dtype.kind in "SUT" or isinstance(next(value.flat, 0), str)
        return as_tensor(value) if is_numeric(value) or (strict and not is_text) else value
    is_list = isinstance(value, list) and holds_numbers(value)
    if is_list or isinstance(value, Tensor) or is_table(value):
        return as_tensor(value, columns)
    if isinstance(value, Mapping):
        parts = known.get("parts", {})
        return {key: as_tensors(item, parts.get(key), strict=strict) for key, item in value.items()}
    if type(value) in (tuple, list):
        places = dict(enumerate(columns)) if isinstance(columns, list) else {}
        return type(value)(
            as_tensors(item, places.get(i), strict=strict) for i, item in enumerate(value)
        )
    return value


def is_numeric(array: np.ndarray) -> bool:
    return array.dtype.kind in "biufc"


def holds_rows(value: list[Any]) -> bool:
    """Tell a list of lists of numbers."""
    return holds_numbers(value) and all(isinstance(row, list) for row in value)


def holds_numbers(value: Any) -> bool:
    """Tell a list of numbers, or of such lists, by its ends."""
    if not isinstance(value, list):
        return isinstance(value, Real)
    return bool(value) and holds_numbers(value[0]) and holds_numbers(value[-1])


def _selected(frame: Any, names: list[str] | None) -> list[Any]:
    own = [str(name) for name in frame.columns]
    if len(set(own)) < len(own):
        raise ValueError(f"The frame has columns that share a name: {own}. Rename them.")
    if missing := [name for name in names or () if name not in own]:
        raise ValueError(
            f"The frame lacks the columns {missing}. The fit had {names}, and columns are matched "
            "by name. Add or rename them, or pass an array in that order."
        )
    labels = dict(zip(own, frame.columns, strict=True))
    return [frame[labels[name]] for name in names or own]


def _column(column: Any) -> np.ndarray:
    return _numbers(column.to_numpy(), f"The column {getattr(column, 'name', 0)!r}")


def _numbers(given: Any, name: str) -> np.ndarray:
    """Return a copy, in a type that torch can compute with."""
    try:
        has_masks = isinstance(given, list | tuple) and any(map(np.ma.isMaskedArray, given))
        values = np.ma.stack(given) if has_masks else np.asanyarray(given)
        if values.dtype == object:  # numbers of mixed types, gaps, or a list in each cell
            cells = [np.nan if _is_gap(cell) else cell for cell in values.flat]
            found = np.array([float(x) if isinstance(x, Decimal) else x for x in cells])
            values = found.reshape(values.shape + found.shape[1:])
    except (ValueError, TypeError) as error:
        raise ValueError(
            f"{name} must be numbers, and rectangular ({error}). Pad its rows to one length."
        ) from error
    if values.dtype.kind in "Mm" or isinstance(next(values.flat, 0), date | timedelta):
        raise ValueError(
            f"{name} is not all numbers: it holds dates or durations, whose unit would be a guess. "
            'Give them in one unit throughout, as (dates - start) / np.timedelta64(1, "D") does.'
        )
    if not is_numeric(values):
        raise ValueError(
            f"{name} is not all numbers (it holds {values.dtype}). All values must be numbers: "
            "encode any text as it was for training, or leave it out."
        )
    kind, dtype = values.dtype.kind, values.dtype.newbyteorder("=")
    dtype = np.dtype("i8") if kind == "u" and dtype.itemsize > 1 else dtype
    dtype = np.dtype("f8") if kind == "f" and dtype.itemsize > 8 else dtype
    plain = np.array(values, dtype, order="C")
    return np.where(np.ma.getmask(values), np.nan, plain) if np.ma.is_masked(values) else plain


def _is_gap(cell: Any) -> bool:
    return cell is None or cell is np.ma.masked or type(cell).__name__ == "NAType"
