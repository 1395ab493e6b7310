"""A posterior's linear model at its mode, on the data that it was fitted to."""

import math
from dataclasses import dataclass

from torch import Tensor

from linlap.laplace.ggn.operator import GGNOperator
from linlap.laplace.model.training_set import Examples
from linlap.solvers.labels import residuals
from linlap.solvers.registry import Method
from linlap.solvers.solve import Outcome


@dataclass(frozen=True, eq=False)
class LinearModel:
    """h = f + J (mode - u). The mode and the samples are offsets of the weights."""

    operator: GGNOperator
    method: Method
    mode: Tensor
    samples: Tensor
    outcome: Outcome | None  # of the solve for the mode, if the posterior held none

    @property
    def move(self) -> Tensor:
        """The vector whose product with J gives h, (1, weights)."""
        learnt = self.operator.data.learnt
        return (self.mode if learnt is None else self.mode - learnt)[None]

    def outputs(self, batch: Examples, product: Tensor) -> Tensor:
        """Return h, from J `move`."""
        return product if self.operator.data.learnt is None else batch.outputs + product

    def noise(self, batch: Examples) -> Tensor:
        """Return the variance of each direction's noise."""
        return batch.by_direction(self.operator.noise).to(batch.outputs)

    def log_likelihood(self, batch: Examples, outputs: Tensor) -> tuple[float, Tensor]:
        """Return the batch's weighted log-likelihood at these outputs, and its gradient in them.

        A softmax is taken as it is. Any other likelihood is its quadratic around the network's
        outputs, as it is for the mode. That changes nothing for a Gaussian.
        """
        likelihood = batch.likelihood
        if likelihood.classifies:
            logits = likelihood.to_classes(outputs)
            counts = batch.counts().view(logits.shape)
            value = (counts * logits.log_softmax(-1)).where(counts > 0, 0).double().sum()
            return float(value), likelihood.from_classes(residuals(logits, counts))
        gap = batch.targets_by_direction() - batch.curvature.transpose(outputs[None])
        noise = self.noise(batch)
        rise = (batch.residual().double().square() - gap.double().square()) / (2 * noise)
        value = _weighted(batch, batch.outputs) + rise.sum()
        if self.operator.data.noise_by_example:
            # These weights divide the noise's variance, and do not repeat its normaliser.
            weights = batch.curvature.weights.double()
            change = (weights - 1) * (2 * math.pi * noise).log() + weights.log()
            value += change.where(weights > 0, 0).sum() / 2
        return float(value), batch.curvature.apply(gap / noise)[0]

    def excess(self, batch: Examples, outputs: Tensor, value: float) -> float:
        """Return by how much this `value` of `log_likelihood` is above the true one."""
        is_exact = batch.likelihood.classifies or batch.likelihood.has_noise
        return 0.0 if is_exact else value - float(_weighted(batch, outputs))


def _weighted(batch: Examples, outputs: Tensor) -> Tensor:
    values = batch.likelihood.log_prob(outputs[None], batch.targets).reshape(len(outputs), -1)
    return (values if batch.weight is None else values * batch.weight).double().sum()
