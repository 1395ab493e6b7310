"""One batch of the training data, as the linearised network sees it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from torch import Tensor

from linlap.likelihoods import Likelihood
from linlap.likelihoods.curvature import Curvature, WeightedCurvature
from linlap.likelihoods.targets import along, numbered
from linlap.network.pytree import Inputs, take


@dataclass(frozen=True, eq=False)
class Examples:
    """One batch, with the network's outputs and the likelihood's curvature at them."""

    index: int
    inputs: Inputs
    targets: Tensor
    outputs: Tensor
    likelihood: Likelihood
    rows: Tensor  # their places in the user's data
    weight: Tensor | None = None  # (examples, 1), or (examples, directions) for known noise
    produced: Callable[[], Tensor] | None = None  # gives J u; without it, that is all of f

    @cached_property
    def curvature(self) -> Curvature:
        with numbered(self.rows):
            factor = self.likelihood.training_curvature(self.outputs, self.targets, self.rows)
        return factor if self.weight is None else WeightedCurvature(factor, self.weight)

    def take(self, chosen: slice | Tensor | list[int]) -> "Examples":
        produced = self.produced
        return replace(
            self,
            inputs=take(self.inputs, chosen),
            targets=self.targets[chosen],
            outputs=self.outputs[chosen],
            rows=self.rows[chosen],
            weight=None if self.weight is None else self.weight[chosen],
            produced=produced and (lambda: produced()[chosen]),
        )

    def split(self, size: float) -> list["Examples"]:
        pieces = np.array_split(range(len(self.outputs)), max(1, round(len(self.outputs) / size)))
        return [self.take(slice(piece[0], piece[-1] + 1)) for piece in pieces]

    def by_direction(self, levels: Tensor) -> Tensor:
        """Return each direction's entry of values by noise group."""
        if len(levels) == 1:  # which spares a classifier its curvature
            return levels
        return levels.repeat(self.curvature.weights.shape[1] // len(levels))

    def response(self) -> Tensor:
        """Return what J m is fitted to unless it is `counts`, (1, examples, directions)."""
        if self.produced is None:
            return self.targets_by_direction()
        return self.residual() + self.curvature.transpose(self.produced()[None])

    def residual(self) -> Tensor:
        return self.targets_by_direction() - self.curvature.transpose(self.outputs[None])

    def targets_by_direction(self) -> Tensor:
        response = self.likelihood.directed_response(self.outputs, self.targets)
        return response if self.weight is None else response * self.weight.sqrt()

    def counts(self) -> Tensor:
        """Return what a classifier's mode is fitted to, (positions, classes).

        Each row is a weight times a label, and is zero at a position that does not count.
        """
        counts = self.likelihood.counts(self.outputs, self.targets)
        if self.weight is not None:
            counts = counts * along(self.weight.view(-1), -counts.ndim)
        return counts.flatten(0, -2)
