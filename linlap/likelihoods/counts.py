"""Counts, from the logarithms of their rates."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from linlap.likelihoods.base import Belief, TargetDistribution, WithMissing
from linlap.likelihoods.curvature import Curvature, DiagonalCurvature
from linlap.likelihoods.targets import refuse

_NODES, _NODE_WEIGHTS = np.polynomial.hermite_e.hermegauss(32)
_MAX_LOG_RATE = 40.0  # its square still fits in a float32
_NEWTON_STEPS = 8  # from the start in `log_prob`, five reach the digits of a float32


@dataclass(frozen=True, repr=False)
class Poisson(WithMissing):
    """A count for each output, which is the logarithm of its rate. It has no temperature.

    With `missing="ignore"`, a target of NaN is unobserved.

    >>> rates, counts = torch.tensor([[2.0]]), torch.tensor([0.0])
    >>> linlap.likelihoods.Poisson().log_prob(rates.log(), counts)
    tensor([[-2.]])
    """

    missing: str = field(default="refuse", kw_only=True)

    def align(self, outputs: Tensor, targets: Tensor) -> Tensor:
        targets = super().align(outputs, targets)
        self.check_finite(targets)
        refuse(
            (targets < 0) | (targets.frac() > 0),
            targets,
            "the target {} is not a count. 'poisson' takes whole numbers from 0 up; for other "
            "values, use 'regression'.",
        )
        return targets

    def log_prob(self, draws: Tensor, targets: Tensor, temperature: float = 1.0) -> Tensor:
        # float64, as the three terms nearly cancel at large counts.
        values = _log_poisson(_wide(targets.nan_to_num()), _wide(draws))
        return _like(values, draws) * self.observed(targets)

    def curvature(self, outputs: Tensor, targets: Tensor) -> Curvature:
        refuse(
            outputs > _MAX_LOG_RATE,
            outputs,
            "the model's output {} is too large for the logarithm of a rate. If the model returns "
            "rates, remove its final exp or take the logarithm.",
        )
        return DiagonalCurvature((outputs / 2).exp() * self.observed(targets))

    def other_parameterisations(self, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        remedy = "as rates, and not as their logarithms. Have the model return the logarithm"
        return {remedy: self.log_prob(outputs.log()[None], targets)}

    def log_slopes(self, outputs: Tensor) -> Tensor:
        return torch.ones_like(outputs)

    def shift_from(self, step: Tensor) -> Tensor:
        """The step is the relative change in the rate, whose exponential would overshoot."""
        return step.clamp(max=0) + step.clamp(min=0).log1p()

    def distribution(self, belief: Belief) -> TargetDistribution:
        return CountDistribution(self, belief)

    def moments(self, draws: Tensor, temperature: float = 1.0) -> tuple[Tensor, Tensor]:
        return draws.exp(), draws.exp()

    def cdf(self, draws: Tensor, values: Tensor, temperature: float = 1.0) -> Tensor:
        return torch.special.gammaincc(values.floor().clamp(min=-1) + 1, draws.exp())


def _wide(values: Tensor) -> Tensor:
    """Return them in float64, and on the CPU since some devices have none."""
    return values.cpu().double()


def _like(values: Tensor, other: Tensor) -> Tensor:
    return values.to(other.dtype).to(other.device)


def _log_poisson(counts: Tensor, log_rates: Tensor) -> Tensor:
    return counts * log_rates - log_rates.exp() - (counts + 1).lgamma()


class CountDistribution(TargetDistribution):
    """Poisson counts whose rate is log-normal, by closed forms and Gauss-Hermite quadrature."""

    rounding_variance = 1 / 12

    @cached_property
    def location(self) -> Tensor:
        log_rate = self.belief.centre + self.belief.predictive_variance / 2
        return log_rate.clamp(max=_MAX_LOG_RATE).exp()

    @cached_property
    def model_variance(self) -> Tensor:
        largest = torch.finfo(self.location.dtype).max / 2
        return (self.location.square() * self.belief.predictive_variance.expm1()).clamp(max=largest)

    @cached_property
    def noise_variance(self) -> Tensor:
        return self.location

    @cached_property
    def _normal(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The log rate's mean and variance, and the nodes and weights for a standard normal."""
        mean, variance = _wide(self.belief.centre), _wide(self.belief.predictive_variance)
        nodes, weights = mean.new_tensor(_NODES), mean.new_tensor(_NODE_WEIGHTS)
        return mean[..., None], variance[..., None].clamp(min=1e-14), nodes, weights / weights.sum()

    def log_prob(self, targets: Tensor) -> Tensor:
        """Centre the nodes on the integrand's peak, which a large count makes very narrow."""
        mean, variance, nodes, weights = self._normal
        counts = _wide(targets.nan_to_num())[..., None]
        with torch.no_grad():
            # The peak is mean + variance count - u, where u + log u = level.
            level = variance.log() + mean + variance * counts
            log_u = level.where(level < 1, level.clamp(min=1).log())
            for _ in range(_NEWTON_STEPS):
                log_u = log_u - (log_u.exp() + log_u - level) / (log_u.exp() + 1)
            width = (variance / (1 + log_u.exp())).sqrt()
            points = log_u - variance.log() + width * nodes
        prior = (nodes.square() - (points - mean).square() / variance - variance.log()) / 2
        terms = _log_poisson(counts, points) + prior + (width * weights).log()
        return _like(terms.logsumexp(-1), targets) * self.likelihood.observed(targets)

    def cdf(self, values: Tensor) -> Tensor:
        """A count is at most k if its rate is below a Gamma(k + 1) variable.

        The quadrature runs over the narrower of the two, in which the integrand is smooth.
        """
        mean, variance, nodes, weights = self._normal
        shape = _wide(values)[..., None].floor() + 1
        by_rate = torch.special.gammaincc(shape, (mean + variance.sqrt() * nodes).exp()) @ weights
        points = shape.digamma() + shape.polygamma(1).sqrt() * nodes
        masses = (shape * points - points.exp() + nodes.square() / 2 + weights.log()).softmax(-1)
        by_gamma = (masses * torch.special.ndtr((points - mean) / variance.sqrt())).sum(-1)
        return by_rate.where((variance * shape)[..., 0] < 1, by_gamma)

    def covering_level(self, targets: Tensor) -> Tensor:
        below = self.cdf((targets - 1).clamp(min=0)) * (targets.cpu() > 0)
        return _like((2 * below - 1).maximum(1 - 2 * self.cdf(targets)).clamp(min=0), targets)

    def conformal_interval(self, threshold: Tensor) -> tuple[Tensor, Tensor]:
        lower, upper = super().conformal_interval(threshold)
        return lower.ceil().clamp(min=0), upper.floor()

    @torch.no_grad()
    def quantile(self, share: float) -> Tensor:
        """Return the least count with this share of the probability at or below it."""
        high = (_wide(self.location) / (1 - share)).ceil()  # Markov's bound
        low = torch.zeros_like(high)
        for _ in range(int(high.nan_to_num(0.0, 0.0).max()).bit_length()):
            middle = ((low + high) / 2).floor()
            below = self.cdf(middle) < share
            low, high = (middle + 1).where(below, low), high.where(below, middle)
        return _like(high, self.location)
