"""The points, targets and kernel that a user gives, and their checks."""

import hashlib
from typing import Any

import torch
from safetensors.torch import load, save
from torch import Tensor

from linlap.arrays import Columns, as_tensor, columns_of, is_frame, is_table
from linlap.kernels.base import Kernel, in_any_precision
from linlap.likelihoods import Gaussian
from linlap.runtime import seeding
from linlap.runtime.devices import check_room, on_working_device
from linlap.runtime.processes import ALONE, ProcessGroup

_CHECKED = 24  # points: enough to show up an invalid kernel, and cheap for a costly one
_SLACK = 1e-3  # of the largest entry, for a kernel that rounds in low precision


def _in_order(table: Any, columns: Columns) -> Tensor:
    """Return a frame's or a series' numbers. A series labelled by the columns is one row."""
    if columns and not is_frame(table) and hasattr(table, "index"):
        labels = table.index
        if set(columns["columns"]) <= set(map(str, labels)) and labels.dtype.kind not in "iu":
            table = table.to_frame().T
    return as_tensor(table, columns)


def as_floats(values: Any, name: str, columns: Columns = None) -> Tensor:
    """Return a finite float32 or float64 tensor, with at least one axis.

    A frame gives these `columns`, if there are any.
    """
    values = _in_order(values, columns) if is_table(values) else as_tensor(values)
    if values.is_complex():
        raise ValueError(f"The {name} are complex. Give their two parts as separate columns.")
    single = values.is_floating_point() and values.dtype != torch.float64
    values = torch.atleast_1d(on_working_device(values))
    values = values.to(torch.float32 if single else torch.float64)
    if not values.numel():
        raise ValueError(f"The {name} are empty: their shape is {tuple(values.shape)}.")
    if not values.isfinite().all():
        row = int((~values.isfinite()).nonzero()[0, 0])
        raise ValueError(
            f"The {name} contain NaN or infinity, or masked entries, first in row {row}. "
            "Remove or fill in such rows."
        )
    return values


def as_points(x: Any, like: Tensor | None = None, columns: Columns = None) -> Tensor:
    """Return one point to a row, shaped as those of `like` are. A vector is points on a line."""
    x = as_floats(x, "inputs", columns)
    points = x[:, None] if x.ndim == 1 else x
    if like is not None and points.shape[1:] != like.shape[1:]:
        raise ValueError(
            f"The training inputs have shape {tuple(like.shape)}, so these cannot have shape "
            f"{tuple(x.shape)}. Give each point a row, with the same columns."
        )
    return points


def as_data(
    x: Any, y: Any, like: Tensor | None = None, x_columns: Columns = None, y_columns: Columns = None
) -> tuple[Tensor, Tensor]:
    """Return private copies of the inputs, and of the targets in float64."""
    x, y = as_points(x, like, x_columns), as_floats(y, "targets", y_columns)
    if len(x) != len(y) or y.ndim > 2:
        raise ValueError(
            f"Inputs of shape {tuple(x.shape)} need targets of shape ({len(x)},) or ({len(x)}, "
            f"outputs), but the targets have shape {tuple(y.shape)}."
        )
    return x.detach().clone(), y.detach().to(x.device, torch.float64, copy=True)


def names_of(values: Any) -> Columns:
    """Return a frame's column names, or None for anything else."""
    return columns_of(values) if is_frame(values) else None


def class_targets(labels: Any, n_classes: int | None = None) -> Tensor:
    """Return (points, classes) targets: 0.9 for the label and -0.1 elsewhere (Lee et al., 2018).

    Fit them, and take the largest entry of the mean as the class.

    >>> linlap.gp.class_targets([1], n_classes=3)
    tensor([[-0.1000,  0.9000, -0.1000]], dtype=torch.float64)
    """
    labels = on_working_device(as_tensor(labels))
    if labels.ndim != 1 or not len(labels) or (labels != labels.long()).any() or labels.min() < 0:
        raise ValueError("labels must be a vector of class numbers that count from 0.")
    n_classes = n_classes or int(labels.max()) + 1
    if labels.max() >= n_classes:
        raise ValueError(f"The labels go up to {int(labels.max())}, but n_classes is {n_classes}.")
    remedy = "Number the classes from 0, with no gaps."
    check_room(n_classes, 24 * len(labels), labels.device, "classes", remedy)
    return torch.nn.functional.one_hot(labels.long(), n_classes).double() - 0.1


def are_classes(y: Tensor) -> bool:
    """Tell (points, outputs) targets that mark one class in each row, as `class_targets` does."""
    marked = y == y.max()
    return bool((marked.sum(1) == 1).all() and (marked | (y == y.min())).all())


def as_noise(noise_std: Any, x: Tensor) -> Tensor | float | None:
    """Return None, one level, or a private copy of each point's in float64."""
    with torch.device("cpu"):  # the default device may have no float64
        level = Gaussian(noise_std).noise_std
    if level is None or isinstance(level, float):
        return level
    levels = x.new_tensor(level, dtype=torch.float64)
    if levels.shape != (len(x),):
        raise ValueError(
            f"noise_std must be one number, or one for each of the {len(x):,} points; its shape is "
            f"{tuple(levels.shape)}. Leave it out to have each output's noise learnt."
        )
    return levels


def precision_shares(noise_std: Tensor | float | None, y: Tensor) -> Tensor:
    """Return the points' weights in an average. Only those noisier than the median count less."""
    levels = noise_std if isinstance(noise_std, Tensor) else y.new_ones(len(y))
    weights = levels.clamp(min=levels.median()) ** -2
    return weights / weights.sum()


def pooled(
    x: Tensor, y: Tensor, noise_std: Tensor | float | None, group: ProcessGroup
) -> tuple[Tensor, Tensor, Tensor | float | None]:
    """Return the whole group's data: its shards in order, or one copy if they are all the same."""
    if group.size == 1:
        return x, y, noise_std
    parts = {"x": x, "y": y} | ({"noise": noise_std} if isinstance(noise_std, Tensor) else {})
    own = save({name: part.cpu().contiguous() for name, part in parts.items()})
    if len(set(group.poll(hashlib.sha256(own).hexdigest()))) > 1:
        shards = [load(group.receive(own, rank)) for rank in range(group.size)]
        parts = {name: torch.cat([shard[name] for shard in shards]).to(x.device) for name in parts}
    return parts["x"], parts["y"], parts.get("noise", noise_std)


def checked_kernel(kernel: Kernel, x: Tensor, group: ProcessGroup = ALONE) -> Kernel:
    """Return a kernel that works in either precision, having checked it on a few of the points."""
    some = x[seeding.permutation(len(x), "check")[:_CHECKED]]
    kernel = in_any_precision(kernel, some)
    square = kernel(some.double(), some.double())
    sums = group.poll(float(square.sum()))
    if max(sums) - min(sums) > 1e-6 * square.abs().sum():
        raise ValueError("The processes' kernels differ. Pass distributed=False for separate fits.")
    slack = _SLACK * square.abs().max()
    if not (
        slack > 0
        and (square - square.T).abs().max() <= slack
        and torch.linalg.eigvalsh(square)[0] >= -slack
    ):
        raise ValueError(
            "The kernel's matrix on these inputs is not finite, symmetric, positive semi-definite "
            "and other than zero. Check that the kernel is a valid covariance function."
        )
    return kernel
