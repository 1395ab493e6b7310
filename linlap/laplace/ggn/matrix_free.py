"""One batch's rows of G, through products with the Jacobian.

Vectors come and go in the solvers' precision, which may be higher than the network's.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from linlap.autodiff.jacobian import Jacobian
from linlap.laplace.model.examples import Examples


@dataclass(eq=False)
class Products:
    """`Rows` that are never written out."""

    batch: Examples
    jacobian: Jacobian
    scale: Tensor
    levels: Tensor  # the noise, by group
    find_targets: Callable[["Products"], Tensor]

    @cached_property
    def targets(self) -> Tensor:
        return self.find_targets(self)

    def __post_init__(self) -> None:
        rows = self.batch.curvature.weights.numel()
        self.groups = torch.arange(rows, device=self.levels.device) % len(self.levels)
        self.noise = self.levels[self.groups]

    def matvec(self, weights: Tensor) -> Tensor:
        tangents = self.jacobian.jvp(self.batch.inputs, weights.to(self.scale) * self.scale)
        return self.batch.curvature.transpose(tangents).flatten(1).to(self.levels)

    def add_rmatvec(self, weights: Tensor, values: Tensor) -> None:
        curvature = self.batch.curvature
        cotangents = curvature.apply(values.to(self.scale).unflatten(1, curvature.weights.shape))
        weights.addcmul_(self.jacobian.vjp(self.batch.inputs, cotangents), self.scale)
