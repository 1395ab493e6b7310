"""A classifier's logits under its linear model, whose mode is no column of a linear system.

Vectors are in the solvers' coordinates and precision, where the prior is standard normal.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from linlap.laplace.ggn.operator import GGNOperator
from linlap.laplace.model.distributed import SharedJacobian
from linlap.laplace.model.examples import Examples

# In prior standard deviations. A mode nearer zero than this is mostly rounding, as when the
# targets hold no signal, so its error is judged against this instead.
LEAST_NORM = 0.01
_LOGIT_TOLERANCE = 1 / 8  # of the solve's, so that finite differences add nothing that shows


def residuals(logits: Tensor, counts: Tensor) -> Tensor:
    """Return the log-likelihood's gradient in the logits."""
    return counts - counts.sum(-1, keepdim=True) * logits.softmax(-1)


@dataclass(eq=False)
class Logits:
    """Those at a batch's labelled positions, as an affine function of the weights.

    Finite differences stand in for J v during a pass, if the first is close enough.
    """

    operator: GGNOperator
    examples: Examples
    jacobian: SharedJacobian
    notes: dict[str, Any]  # shared by the pass, and saved with it
    _vjp: Callable[[Tensor], Tensor] | None = None  # shares the last product's forward pass

    def split(self, size: float) -> list["Logits"]:
        return [replace(self, examples=part) for part in self.examples.split(size)]

    def take(self, chosen: Tensor) -> "Logits":
        return replace(self, examples=self.examples.take(chosen))

    @cached_property
    def _observed(self) -> Tensor:
        return self.examples.likelihood.observed(self.examples.targets)

    @cached_property
    def _labelled(self) -> Tensor | slice:
        """Index the labelled positions. A mask makes the host wait for the device."""
        return slice(None) if self.operator.data.totals.all_observed else self._observed.flatten()

    @cached_property
    def counts(self) -> Tensor:
        """(positions, classes): each position's weight times its label, which may be soft."""
        return self.examples.counts()[self._labelled].to(self.operator.centres)

    def at(self, weights: Tensor) -> Tensor:
        """(weights,) -> (positions, classes), the logits."""
        scale, learnt = self.operator.scale, self.operator.data.learnt
        if learnt is None:
            return self.jvp(weights)
        return self._by_position(
            self.examples.outputs + self._push(weights.to(scale) * scale - learnt)
        )

    def jvp(self, direction: Tensor) -> Tensor:
        return self._by_position(
            self._push(direction.to(self.operator.scale) * self.operator.scale)
        )

    def _push(self, vector: Tensor) -> Tensor:
        if self.jacobian.group.size > 1:  # whose processes split the product
            return self.jacobian.jvp(self.examples.inputs, vector[None])[0]
        product = partial(self.jacobian.jvp_and_vjp, self.examples.inputs, vector)
        if self.notes.get("trusted"):
            found, self._vjp = product(self.examples.outputs, self.operator.row_dtype)
            return found
        if "trusted" not in self.notes:
            self._try_differences(vector)
        found, self._vjp = product()
        return found

    def _try_differences(self, vector: Tensor) -> None:
        """Decide at the pass's first step, since that makes the host wait for the device."""
        if not vector.any():  # a gradient shows where the search will go
            gradient = self.vjp(residuals(torch.zeros_like(self.counts), self.counts))
            vector = gradient.to(vector) * self.operator.scale
        product = partial(self.jacobian.jvp_and_vjp, self.examples.inputs, vector)
        if size := float((found := product()[0]).norm()):
            error = float((product(self.examples.outputs)[0] - found).norm())
            self.notes["trusted"] = error <= _LOGIT_TOLERANCE * self.operator.tolerance * size

    def _by_position(self, outputs: Tensor) -> Tensor:
        classes = self.examples.likelihood.to_classes(outputs)
        return classes.flatten(0, -2)[self._labelled].to(self.operator.centres)

    def vjp(self, values: Tensor) -> Tensor:
        """(positions, classes) -> (weights,), the transpose of `jvp`."""
        full = self.examples.outputs.new_zeros(*self._observed.shape, values.shape[1])
        full.view(-1, values.shape[1])[self._labelled] = values.to(full)
        cotangent = self.examples.likelihood.from_classes(full)
        vjp, self._vjp = self._vjp, None
        if vjp is None:
            gradient = self.jacobian.vjp(self.examples.inputs, cotangent[None])[0]
        else:
            gradient = vjp(cotangent)
        return gradient.mul_(self.operator.scale).to(self.operator.centres)
