"""Factors of a likelihood's curvature in the outputs."""

from typing import Protocol

from torch import Tensor


class Curvature(Protocol):
    """A factor L of the likelihood's curvature B = L L' in the outputs of a batch.

    L has D columns, called directions, for each example.
    """

    weights: Tensor  # the squared norm of each direction, (examples, D)

    def apply(self, coefficients: Tensor) -> Tensor:
        """Return L c: (k, examples, D) -> (k, *outputs.shape)."""

    def transpose(self, tangents: Tensor) -> Tensor:
        """Return L' v: (k, *outputs.shape) -> (k, examples, D)."""


class DiagonalCurvature:
    """The curvature of outputs that are observed independently, from its square root.

    The directions run fastest along `axis`, which is counted from the end.
    """

    def __init__(self, root: Tensor, axis: int = -1) -> None:
        root = root.movedim(axis, -1)
        self._shape, self._axis = root.shape, axis
        self._root = root.reshape(len(root), -1)
        self.weights = self._root.square()

    def apply(self, coefficients: Tensor) -> Tensor:
        return (coefficients * self._root).reshape(-1, *self._shape).movedim(-1, self._axis)

    def transpose(self, tangents: Tensor) -> Tensor:
        return tangents.movedim(self._axis, -1).reshape(-1, *self._root.shape) * self._root


class WeightedCurvature:
    """Another curvature times a weight for each example, or for each of its directions."""

    def __init__(self, inner: Curvature, weight: Tensor) -> None:
        weight = weight.reshape(len(weight), -1).to(inner.weights)
        self._inner, self._root = inner, weight.sqrt()
        self.weights = inner.weights * weight

    def apply(self, coefficients: Tensor) -> Tensor:
        return self._inner.apply(coefficients * self._root)

    def transpose(self, tangents: Tensor) -> Tensor:
        return self._inner.transpose(tangents) * self._root
