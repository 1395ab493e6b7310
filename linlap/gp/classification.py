"""Classification as regression."""

from typing import Any

import torch
from torch import Tensor

from linlap.arrays import as_tensor
from linlap.runtime.devices import on_working_device
from linlap.runtime.memory import check_room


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
