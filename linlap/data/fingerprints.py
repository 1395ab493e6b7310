"""A hash of each example, from which data is recognised in any order and batching."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache

import torch
from scipy.stats import binom
from torch import Tensor

from linlap.network.pytree import Inputs, Joined, tensors

# Two sets with the very same counts of so many values, and of so many examples, are one set.
_FEWEST_KINDS, _FEWEST_EQUAL = 6, 100


@dataclass(frozen=True, eq=False)
class Seen:
    """What a posterior keeps of its training data, to recognise it. No input can be read back."""

    hashes: Tensor  # (examples, 2) in int32: of each input, and of it with its target
    n_targets: float  # the real numbers that were observed

    def occurrences(self, batches: list[Inputs]) -> Tensor:
        """Return how often the training data has each input of these batches."""
        known = self.hashes[:, 0].sort().values
        hashes = torch.cat([hash_inputs(inputs) for inputs in batches]).int()
        return torch.searchsorted(known, hashes, right=True) - torch.searchsorted(known, hashes)

    def overlap(self, others: Tensor, with_targets: bool, doubt: float) -> int:
        """Return about how many of these are training examples, or 0 if chance explains them.

        Take the values that occur exactly twice in the two sets together. If both sets are draws
        from one distribution, the two copies fall into them at random, however common duplicates
        are. An overlap puts one copy in each. `doubt` is the chance of a false report.
        """
        ours, theirs = (x[:, int(with_targets)] for x in (self.hashes, others))
        values, places = torch.cat([ours, theirs]).unique(return_inverse=True)
        old, new = (
            x.bincount(minlength=len(values)) for x in places.split([len(ours), len(theirs)])
        )
        if len(values) >= _FEWEST_KINDS and len(theirs) >= _FEWEST_EQUAL and torch.equal(old, new):
            return len(theirs)
        twins, apart = int((old + new == 2).sum()), int(((old == 1) & (new == 1)).sum())
        chance = 2 * len(ours) * len(theirs) / max(1, len(places) * (len(places) - 1))
        is_clear = binom.sf(apart - 1, twins, min(chance, 1)) < doubt
        if not is_clear:
            return 0
        # A new example is unseen as often as a training example has no twin (Good and Turing).
        novelty = int((old == 1).sum()) / len(ours)
        return max(1, round(len(theirs) - int(new[old == 0].sum()) / novelty))


def hash_examples(inputs: Inputs, targets: Tensor, weight: Tensor | None) -> dict[str, Tensor]:
    """Return "data", an int64 for each example, and "seen", the rows of `Seen.hashes` that count.

    They guard against mistakes, and not against forgery. Values count as float32. Trailing zeros,
    masked tokens and labels of -100 add nothing, as padding depends on the batch.
    """
    labels = _hash_rows(targets.float().masked_fill(targets == -100, 0))
    total = labels + (0 if weight is None else 3 * _hash_rows(weight - 1))
    if isinstance(inputs, Joined):
        # Indices depend on the batch, and rows cannot be traced to their examples.
        values = [x for x in tensors(inputs) if x.is_floating_point() and x.ndim and len(x)]
        total, whole = _scramble(total), sum(_hash_rows(x).sum() for x in values)
        total[0] += (0 in inputs.picks) * whole
        own = _scramble(whole + torch.tensor(inputs.picks, device="cpu"))
    else:
        own = hash_inputs(inputs).expand_as(labels)
        total = _scramble(total + own)
    counts = labelled(targets) & (True if weight is None else weight.cpu().any(1))
    return {"data": total, "seen": torch.stack([own, labels + own], dim=1)[counts].int()}


def labelled(targets: Tensor) -> Tensor:
    """Return which examples have any target."""
    return ~((targets == -100) | targets.isnan()).reshape(len(targets), -1).all(1).cpu()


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
