"""Checks of targets and of the options that describe them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from linlap.arrays import as_tensor


class RowError(ValueError):
    """A fault in one example."""

    def __init__(self, row: int, fault: str) -> None:
        super().__init__(row, fault)

    def __str__(self) -> str:
        return "In row {} (counting from 0), {}".format(*self.args)


def refuse(wrong: Tensor, values: Tensor, fault: str) -> None:
    """Name the first row in which `wrong` holds. Its value there fills the braces in `fault`."""
    if wrong.any():
        place = tuple(wrong.nonzero()[0].tolist())
        raise RowError(place[0], fault.format(f"{values[place].item():.7g}"))


@contextmanager
def numbered(rows: Sequence[int] | Tensor) -> Iterator[None]:
    """Have a fault in a batch name its row in the whole data, where the batch has these rows."""
    try:
        yield
    except RowError as error:
        error.args = (int(rows[error.args[0]]), error.args[1])
        raise


def match_shape(targets: Tensor, shape: tuple[int, ...], outputs: Tensor) -> Tensor:
    """Give `targets` this shape if only axes of length one differ. Nothing is broadcast."""
    if [size for size in targets.shape if size != 1] != [size for size in shape if size != 1]:
        raise ValueError(
            f"Outputs of shape {tuple(outputs.shape)} need targets of shape {tuple(shape)}, "
            f"but the targets have shape {tuple(targets.shape)}. Check the targets and the "
            "choice of likelihood."
        )
    if targets.dtype == torch.float64 and not outputs.is_cpu:
        targets = targets.to(outputs.dtype)  # before it moves, since the device may have no float64
    return targets.reshape(shape).to(outputs.device)


def as_numbers(given: Any) -> Tensor:
    """Return a number, a tensor, an array, a list or a series in float64, on the CPU."""
    return as_tensor(given).detach().cpu().double()


def as_weights(name: str, given: Any) -> tuple[float, ...] | None:
    """Return weights by class as plain numbers, which compare and go into a file."""
    if given is None:
        return None
    values = as_numbers(given).flatten()
    if not ((values.isfinite() & (values >= 0)).all() and values.any()):
        raise ValueError(f"{name} must be finite, not negative and not all zero; got {given}.")
    return tuple(values.tolist())


def read_weights(sample_weight: Any, n_rows: int) -> Tensor | None:
    """Return checked weights, (rows, 1)."""
    if sample_weight is None:
        return None
    weight = as_numbers(sample_weight).clone()
    if weight.shape not in ((n_rows,), (n_rows, 1)):
        raise ValueError(
            f"sample_weight has shape {tuple(weight.shape)}, but the data has {n_rows:,} rows. "
            "Give one number for each, in the order of the data set."
        )
    refuse(
        ~(weight.isfinite() & (weight >= 0)),
        weight,
        "sample_weight is {}. Weights must be finite and not negative; 0 leaves an example out.",
    )
    if not weight.any():
        raise ValueError("sample_weight is zero everywhere, which leaves no data.")
    return weight.view(-1, 1)


def along(values: Tensor, axis: int | None) -> Tensor:
    """Return a vector so that it broadcasts along this axis, which is counted from the end."""
    return values.view(*values.shape, *[1] * (-1 - (axis or -1))) if values.ndim else values
