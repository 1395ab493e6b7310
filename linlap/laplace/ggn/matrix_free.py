"""One batch's rows of G, and its logits, through products with the Jacobian.

Vectors come and go in the solvers' precision, which may be higher than the network's.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain, islice, repeat
from typing import Any

import torch
from torch import Tensor

from linlap.autodiff.jacobian import Jacobian
from linlap.laplace.model.training_set import Examples, TrainingSet
from linlap.solvers.labels import residuals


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

    @cached_property
    def groups(self) -> Tensor:
        rows = self.batch.curvature.weights.numel()
        return torch.arange(rows, device=self.levels.device) % len(self.levels)

    @cached_property
    def noise(self) -> Tensor:
        return self.levels[self.groups]

    def matvec(self, weights: Tensor) -> Tensor:
        tangents = self.jacobian.jvp(self.batch.inputs, weights.to(self.scale) * self.scale)
        return self.batch.curvature.transpose(tangents).flatten(1).to(self.levels)

    def add_rmatvec(self, weights: Tensor, values: Tensor) -> None:
        curvature = self.batch.curvature
        cotangents = curvature.apply(values.to(self.scale).unflatten(1, curvature.weights.shape))
        weights.addcmul_(self.jacobian.vjp(self.batch.inputs, cotangents), self.scale)


@dataclass(frozen=True, eq=False)
class TrainingLabels:
    """A classifier's `Labels`, under its linear model."""

    data: TrainingSet
    scale: Tensor
    start: Tensor
    first_new: int
    order: Callable[[int], list[int]]  # of the batches, by its number
    dtype: torch.dtype  # to which products may be rounded
    # The relative error allowed in the logits, within which finite differences stand in for J v.
    tolerance: float

    @property
    def n_classes(self) -> int:
        return self.data.likelihood.n_classes(self.data.jacobian.output_shape)

    @property
    def mean_curvature(self) -> float:
        return float(self.data.totals.curvature.sum()) / self.data.n_examples

    @property
    def one_position_each(self) -> bool:
        one = torch.empty(1, *self.data.jacobian.output_shape, device="meta")
        logits = self.data.likelihood.to_classes(one).numel()
        return self.data.totals.all_observed and logits == self.n_classes

    def batches(self) -> Iterator["BatchLogits"]:
        exact, jacobian = {"trusted": False}, self.data.jacobian
        return (BatchLogits(self, x, jacobian, exact) for x in self.data.read(self.order(0)))

    def own_batches(
        self, order: int, skipped: Sequence[int], notes: dict[str, Any]
    ) -> Iterator["BatchLogits | None"]:
        data, done = self.data, set(skipped)
        pending = [index for index in self.order(order) if index not in done]
        own = (BatchLogits(self, x, data.own_jacobian, notes) for x in data.read_own(pending))
        return islice(chain(own, repeat(None)), max(map(len, data.shares(pending))))


@dataclass(eq=False)
class BatchLogits:
    """Finite differences stand in for J v during a pass, if the first is close enough."""

    labels: TrainingLabels
    batch: Examples
    jacobian: Jacobian
    notes: dict[str, Any]  # shared by the pass
    _vjp: Callable[[Tensor], Tensor] | None = None  # shares the last product's forward pass

    @property
    def index(self) -> int:
        return self.batch.index

    def split(self, size: float) -> list["BatchLogits"]:
        return [replace(self, batch=part) for part in self.batch.split(size)]

    def take(self, examples: Tensor) -> "BatchLogits":
        return replace(self, batch=self.batch.take(examples))

    @cached_property
    def _observed(self) -> Tensor:
        return self.batch.likelihood.observed(self.batch.targets)

    @cached_property
    def _labelled(self) -> Tensor | slice:
        """Index the labelled positions. A mask makes the host wait for the device."""
        return slice(None) if self.labels.data.totals.all_observed else self._observed.flatten()

    @cached_property
    def counts(self) -> Tensor:
        return self.batch.counts()[self._labelled].to(self.labels.start)

    def at(self, weights: Tensor) -> Tensor:
        scale, learnt = self.labels.scale, self.labels.data.learnt
        if learnt is None:
            return self.slopes(weights)
        return self._by_position(
            self.batch.outputs + self._push(weights.to(scale) * scale - learnt)
        )

    def slopes(self, direction: Tensor) -> Tensor:
        return self._by_position(self._push(direction.to(self.labels.scale) * self.labels.scale))

    def _push(self, vector: Tensor) -> Tensor:
        product = partial(self.jacobian.jvp_and_vjp, self.batch.inputs, vector)
        if self.notes.get("trusted"):
            found, self._vjp = product(self.batch.outputs, self.labels.dtype)
            return found
        if "trusted" not in self.notes:
            self._try_differences(vector)
        found, self._vjp = product()
        return found

    def _try_differences(self, vector: Tensor) -> None:
        """Decide at the pass's first step, since that makes the host wait for the device."""
        if not vector.any():  # a gradient shows where the search will go
            gradient = self.vjp(residuals(torch.zeros_like(self.counts), self.counts))
            vector = gradient.to(vector) * self.labels.scale
        product = partial(self.jacobian.jvp_and_vjp, self.batch.inputs, vector)
        if size := float((found := product()[0]).norm()):
            error = float((product(self.batch.outputs)[0] - found).norm())
            self.notes["trusted"] = error <= self.labels.tolerance * size

    def _by_position(self, outputs: Tensor) -> Tensor:
        classes = self.batch.likelihood.to_classes(outputs)
        return classes.flatten(0, -2)[self._labelled].to(self.labels.start)

    def vjp(self, values: Tensor) -> Tensor:
        full = self.batch.outputs.new_zeros(*self._observed.shape, values.shape[1])
        full.view(-1, values.shape[1])[self._labelled] = values.to(full)
        cotangent = self.batch.likelihood.from_classes(full)
        vjp, self._vjp = self._vjp, None
        if vjp is None:
            gradient = self.jacobian.vjp(self.batch.inputs, cotangent[None])[0]
        else:
            gradient = vjp(cotangent)
        return gradient.mul_(self.labels.scale).to(self.labels.start)
