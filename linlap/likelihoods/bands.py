"""How many deviations wide a band must be to hold all of an example's targets at once."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from linlap.likelihoods import student
from linlap.runtime import seeding, transforms
from linlap.runtime.precision import full_precision

_DRAWS = 2048  # which fix the coverage of a 90% band to 0.7%
_FEWEST_BEYOND = 10  # draws or examples past a quantile, without which it is too rough
_NUMBERS = 2**20  # in the simulated errors that exist at one time


def multiples(
    simulate: Callable[[], Tensor],
    held_out: Tensor | None,
    size: int,
    dof: float | None,
    level: float,
) -> Tensor:
    """Return the quantile of an example's largest standardised error among `size` targets.

    It is that of the `held_out` examples if they are enough, since no tuning of single targets gets
    the correlations right. It lies between one target's own quantile and Bonferroni's.
    """
    least, most = (student.quantile(1 - (1 - level) / (2 * n), dof) for n in (1, size))
    needed = round(_FEWEST_BEYOND / (1 - level))
    if held_out is not None and len(errors := held_out[~held_out.isnan()]) >= needed:
        return errors.quantile(level).clamp(least, most)
    if size == 1 or needed > _DRAWS:
        return torch.tensor(most, dtype=torch.float64, device="cpu")
    return simulate().sort(0).values[math.ceil(level * _DRAWS) - 1].clamp(least, most)


@full_precision()
def largest_errors(deviations: Tensor, model: Tensor, noise: Tensor, dof: float | None) -> Tensor:
    """Return draws of each example's largest standardised error, (draws, examples).

    `deviations`, (samples, examples, targets), give the correlations of the model's part. `model`
    and `noise` are the two parts' variances, (examples, targets).
    """
    total, size = model + noise, model.shape[1]
    squares = deviations.square().sum(0).clamp(min=torch.finfo(total.dtype).tiny)
    # Never the root of zero, which has no gradient.
    basis = deviations * (model / total).clamp(min=torch.finfo(total.dtype).eps ** 2).sqrt()
    basis, noise = basis / squares.sqrt(), (noise / total).sqrt()
    draws = min(_DRAWS, max(1, _NUMBERS // size))
    examples, largest = max(1, _NUMBERS // (draws * size)), []
    like = torch.zeros((), dtype=torch.float32, device="cpu")
    for start in range(0, _DRAWS, draws):
        shape = min(draws, _DRAWS - start), len(basis) + size
        normal = transforms.constant(partial(seeding.normal, shape, like, "band", start)).to(total)
        mixture, own = normal[:, : len(basis)], normal[:, None, len(basis) :]
        parts = zip(basis.split(examples, 1), noise.split(examples), strict=True)
        errors = (torch.tensordot(mixture, x, dims=1) + own * std for x, std in parts)
        largest.append(torch.cat([x.abs().amax(2) for x in errors], dim=1))
    return torch.cat(largest) * student.scales(_DRAWS, dof, total)[:, None]
