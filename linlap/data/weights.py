"""Values that the user gives for each example: its weight, and its known level of noise."""

from typing import Any

from torch import Tensor

from linlap.likelihoods.targets import as_numbers, refuse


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
