"""Draws from a Gaussian process prior, as functions that can be evaluated anywhere."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from linlap.gp import approximation
from linlap.kernels import RBF, Kernel
from linlap.kernels.base import rows_in_tile, tiled
from linlap.runtime import seeding
from linlap.solvers.preconditioning import inverse_root

_FEATURES = 4096  # their error in a covariance, 1 / 64, is well below that of 64 samples
SAMPLE_BYTES = 20 * _FEATURES  # a draw's weights in float64, and the copies that make and use them
# For a kernel without features. Each costs a value of the kernel at every point of a draw.
# As many random features stand for the little that they leave.
_LANDMARKS = 512
_RESOLVED = 1e-11  # of the largest eigenvalue of the landmarks' matrix; less is rounding


@dataclass(frozen=True)
class PriorFunctions:
    """Sums of random features. `numbers` holds all that is random, so a file can keep it."""

    kernel: Kernel
    numbers: dict[str, Any]

    @property
    def approximate(self) -> bool:
        """Whether the kernel has no features of its own, so that only variances are exact."""
        return "landmarks" in self.numbers

    def __call__(self, x: Tensor, which: slice = slice(None)) -> Tensor:
        """Return these functions' values, (functions, points)."""
        values = x.new_empty(len(self.numbers["weights"][which]), len(x))
        step = rows_in_tile(x, _FEATURES)
        for start in range(0, len(x), step):
            values[:, start : start + step] = self._values(x[start : start + step], which)
        return values

    def _values(self, x: Tensor, which: slice) -> Tensor:
        numbers, weights = self.numbers, self.numbers["weights"][which].to(x)
        if not self.approximate:
            return weights @ self.kernel.features(x, numbers["draws"]).T
        # What the landmarks leave unexplained is given the correlations of an RBF kernel.
        exact = x.double()
        explained = numbers["root"].to(exact) @ self.kernel(numbers["landmarks"].to(exact), exact)
        total = self.kernel.diagonal(exact)
        rest = (total - explained.square().sum(0)).clamp(min=0) + 1e-12 * total + 1e-300
        filler = weights @ RBF(numbers["lengthscale"]).features(x, numbers["draws"]).T
        shared = numbers["landmark weights"][which].to(exact) @ explained
        return (shared + rest.sqrt() * filler).to(x)


def draw_prior(kernel: Kernel, x: Tensor, n_samples: int, seed: int) -> PriorFunctions:
    generator, like = seeding.generator(seed, "features"), x.new_zeros((), dtype=torch.float64)
    weights = seeding.normal((n_samples, _FEATURES), like, seed, "prior") / math.sqrt(_FEATURES)
    draws = kernel.draw(_FEATURES, x[0].numel(), generator)
    if draws is not None:
        return PriorFunctions(kernel, {"weights": weights, "draws": draws})

    some = x[seeding.permutation(len(x), "landmarks")[: 8 * _LANDMARKS]].double()
    points = some[approximation.landmarks(kernel, some, min(_LANDMARKS, len(some)))[0]]
    gram = tiled(kernel, points, points)
    root = inverse_root(gram, _RESOLVED)
    numbers = {
        "weights": weights[:, :_LANDMARKS] * math.sqrt(_FEATURES / _LANDMARKS),
        "draws": RBF().draw(_LANDMARKS, x[0].numel(), generator),
        "lengthscale": _local_lengthscale(gram, points.flatten(1)),
        "landmarks": points,
        "root": root,
        "landmark weights": seeding.normal((n_samples, len(root)), like, seed, "landmarks"),
    }
    return PriorFunctions(kernel, numbers)


def _local_lengthscale(gram: Tensor, points: Tensor) -> float:
    """Return that of the RBF kernel which is as correlated between neighbouring points."""
    spreads = gram.diagonal().sqrt()
    correlations, others = (gram / spreads / spreads[:, None]).fill_diagonal_(0).max(1)
    scales = (points - points[others]).norm(dim=1) / (-2 * correlations.log()).sqrt()
    scales = scales[scales.isfinite() & (scales > 0)]
    return float(scales.median()) if len(scales) else 1.0
