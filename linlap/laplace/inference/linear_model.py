"""A posterior's linear model at its mode, on the data that it was fitted to, and its evidence."""

import math
from dataclasses import dataclass

from torch import Tensor

from linlap.laplace.ggn.operator import GGNOperator
from linlap.laplace.inference.logits import residuals
from linlap.laplace.model.examples import Examples
from linlap.metrics import Score
from linlap.solvers.budget import Budget
from linlap.solvers.determinant import Determinant, of_weights
from linlap.solvers.registry import Method
from linlap.solvers.solve import Outcome


@dataclass(frozen=True, eq=False)
class LinearModel:
    """h = f + J (mode - u). The mode and the samples are offsets of the weights."""

    operator: GGNOperator
    method: Method
    mode: Tensor
    samples: Tensor
    outcome: Outcome  # of the solve for the mode, which is empty if the posterior held one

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


def log_evidence(model: LinearModel, budget: Budget) -> tuple[Score, Determinant]:
    """Return log p(y | h) - |m|^2 / 2 - log det(H) / 2, with the mode m in the prior's units.

    A mode that was solved for roughly has a gradient g, and the peak is g'H^-1 g / 2 higher.
    Where a likelihood's quadratic stands in for it, their difference at the mode counts as error.
    """
    operator, data = model.operator, model.operator.data
    mode, move = (model.mode / operator.scale).double(), model.move
    height, gradient, excess = -float(mode.square().sum()) / 2, -mode, 0.0
    for batch in data.read_with_bar(list(range(data.n_batches)), "scoring the mode"):
        outputs = model.outputs(batch, data.jacobian.jvp(batch.inputs, move)[0])
        value, slope = model.log_likelihood(batch, outputs)
        height += value
        if not (batch.likelihood.classifies or batch.likelihood.has_noise):
            excess += value - float(_weighted(batch, outputs))
        gradient += data.jacobian.vjp(batch.inputs, slope[None])[0] * operator.scale
    classifies = data.likelihood.classifies
    samples = model.samples[: operator.n_samples] / operator.scale if classifies else None
    found = of_weights(operator, model.method, budget, gradient[None], samples)
    # A softmax's H is that at the network's outputs, which are often the surer and so the flatter.
    doubt = found.form / 2 if classifies else 0.0
    error = math.hypot(found.error, found.form_error, doubt, 2 * excess) / 2
    return Score(height + (found.form - doubt - found.value) / 2, error), found


def _weighted(batch: Examples, outputs: Tensor) -> Tensor:
    values = batch.likelihood.log_prob(outputs[None], batch.targets).reshape(len(outputs), -1)
    return (values if batch.weight is None else values * batch.weight).double().sum()
