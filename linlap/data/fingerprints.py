"""A hash of each example, from which data is recognised in any order and batching."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor

from linlap.network.inputs import Inputs, Joined, tensors


@dataclass(frozen=True, eq=False)
class Seen:
    """What a posterior keeps of its training data, to recognise it. No input can be read back."""

    hashes: Tensor  # (examples, 2) in int32: of each input, and of it with its target
    n_targets: float  # the real numbers that were observed

    def occurrences(self, hashes: Tensor, with_targets: bool = False) -> Tensor:
        """Return how often the training data has each of these."""
        known, hashes = self.hashes[:, int(with_targets)].sort().values, hashes.int()
        return torch.searchsorted(known, hashes, right=True) - torch.searchsorted(known, hashes)


def hash_examples(inputs: Inputs, targets: Tensor, weight: Tensor | None) -> dict[str, Tensor]:
    """Return int64s by example: of its "inputs", of the "pair" with its target, and of all "data".

    They guard against mistakes, and not against forgery. Values count as float32. Trailing zeros,
    masked tokens and labels of -100 add nothing, as padding depends on the batch.
    """
    labels = _hash_rows(targets.float().masked_fill(targets == -100, 0))
    total = labels + (0 if weight is None else 3 * _hash_rows(weight - 1))
    if isinstance(inputs, Joined):
        # Indices depend on the batch, and rows cannot be traced to their examples.
        values = [x for x in tensors(inputs) if x.is_floating_point() and x.ndim and len(x)]
        total = _scramble(total)
        total[0] += (0 in inputs.picks) * sum(_hash_rows(x).sum() for x in values)
        return {"data": total, "inputs": total[:0], "pair": total[:0]}
    own = hash_inputs(inputs)
    return {"data": _scramble(total + own), "inputs": own, "pair": labels + own}


def hash_inputs(inputs: Inputs) -> Tensor:
    total = torch.zeros((), dtype=torch.int64, device="cpu")
    mask = inputs.get("attention_mask") if isinstance(inputs, Mapping) else None
    for part in tensors(inputs):
        if isinstance(mask, Tensor) and mask.shape == part.shape:
            part = part * mask
        total = total + 5 * _hash_rows(part)
    return total


def hash_zeros(examples: Tensor, targets: Tensor) -> Tensor:
    """Extend the examples' hashes by where their labels are 0, which they cannot tell from -100."""
    return _scramble(examples + _hash_rows(targets == 0))


def _hash_rows(values: Tensor) -> Tensor:
    values = values.detach().cpu().to_dense()
    values = torch.view_as_real(values.resolve_conj()) if values.is_complex() else values
    # Adding zero turns -0 into 0, and NaN has many bit patterns.
    values = (values.reshape(len(values), -1).float() + 0.0).nan_to_num_(torch.pi)
    return _scramble(values.view(torch.int32).long().mul_(_multipliers(values.shape[1])).sum(1))


@lru_cache(maxsize=4)
def _multipliers(size: int) -> Tensor:
    return _scramble(torch.arange(1, size + 1, device="cpu")) | 1


def _scramble(values: Tensor) -> Tensor:
    """Shifts and products that wrap round, with the constants of SplitMix64."""
    values = (values ^ (values >> 30)) * -0x40A7B892E31B1A47
    values = (values ^ (values >> 27)) * -0x6B2FB644ECCEEE15
    return values ^ (values >> 31)
