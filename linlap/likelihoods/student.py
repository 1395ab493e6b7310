"""Student's t at unit variance, and as a normal variable times a random scale.

`dof` is its degrees of freedom, which are more than two. None stands for the normal distribution.
"""

import math
from functools import lru_cache

import numpy as np
import torch
from scipy import special, stats
from torch import Tensor

# The multiples of each fill the unit interval evenly, and the pairs of multiples fill the square.
_GOLDEN, _SILVER = (1 + 5**0.5) / 2, 2**0.5


def _scale(dof: float) -> float:
    return math.sqrt((dof - 2) / dof)


def log_density(errors: Tensor, variance: Tensor, dof: float | None) -> Tensor:
    if dof is None:
        return -0.5 * (errors.square() / variance + (2 * math.pi * variance).log())
    width = (dof - 2) * variance
    constant = math.lgamma((dof + 1) / 2) - math.lgamma(dof / 2)
    return constant - ((math.pi * width).log() + (dof + 1) * (errors.square() / width).log1p()) / 2


def cdf(values: Tensor, dof: float | None) -> Tensor:
    if dof is None:
        return (1 + (values / 2**0.5).erf()) / 2
    found = special.stdtr(dof, values.detach().cpu().numpy() / _scale(dof))
    return torch.as_tensor(found, dtype=values.dtype, device=values.device)


def quantile(share: float, dof: float | None) -> float:
    return float(special.ndtri(share) if dof is None else _scale(dof) * special.stdtrit(dof, share))


def entropy_deficit(dof: float | None) -> float:
    """Return by how much its entropy is below the normal distribution's."""
    if dof is None:
        return 0.0
    return float(stats.norm.entropy() - stats.t.entropy(dof, scale=_scale(dof)))


def scales(count: int, dof: float | None, like: Tensor) -> Tensor:
    """Return fixed factors that turn so many normal draws into draws of the t."""
    return like.new_ones(count) if dof is None else like.new_tensor(_draws(count, dof))


def normal_scores(count: int, like: Tensor) -> Tensor:
    """Return fixed standard normal draws, which are unrelated to the `scales`."""
    return like.new_tensor(_draws(count, None))


@lru_cache(maxsize=16)
def _draws(count: int, dof: float | None) -> list[float]:
    """Return evenly spaced quantiles, in a mixed order and with a mean square of one."""
    ranks = (np.arange(1, count + 1) * (_GOLDEN if dof else _SILVER) % 1).argsort().argsort()
    shares = (ranks + 0.5) / count
    draws = special.chdtri(dof, shares) ** -0.5 if dof else special.ndtri(shares)
    return (draws / (np.sqrt(np.mean(draws**2)) or 1)).tolist()
