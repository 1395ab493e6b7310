"""The prior's precision and the noise, and where their tuning starts."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from linlap.laplace.model.training_set import DataStatistics, TrainingSet
from linlap.likelihoods.targets import along
from linlap.network.network import Network

Precision = float | Mapping[str, float] | str | None
PER_LAYER = "per_layer"
# A weight that the training data hardly moves keeps this share of its tensor's mean curvature.
# Without it, a unit that is dead in training and alive in a test would have infinite variance.
_FLOOR = 0.01
_UNUSED = 1e-10  # of the mean curvature: a tensor with less holds only rounding errors
# An output that is fitted perfectly starts with this share of what the weights produce as noise,
# and of its targets' square. Sums and stored numbers in float32 resolve no less.
_LEAST_NOISE, _RESOLUTION = 1e-8, 1e-13
# Of this many noise levels or more, none falls further than this factor beyond the typical one.
# Such an output's deviation is then half of what the network's own errors suggest.
_MANY_LEVELS, _FURTHEST_FALL = 16, 4.0
_SHORT_STEP = 0.1  # in their logarithms. Once none takes a longer one, all move in proportion.
_START_LOGIT_VARIANCE = 4.0  # tuned classifiers tend to end within a factor of ten of it


def layers(network: Network) -> dict[str, int]:
    """Return the module that owns each uncertain tensor, as an index by name."""
    names = dict.fromkeys(layer_of(name) for name in network.weights)
    return {name: index for index, name in enumerate(names)}


def layer_of(name: str) -> str:
    return name.rpartition(".")[0] or name


def check_precision(precision: Precision, network: Network) -> None:
    if precision is None or (isinstance(precision, str) and precision == PER_LAYER):
        return
    if isinstance(precision, Mapping) and set(precision) != set(layers(network)):
        raise ValueError(
            f"prior_precision names the layers {sorted(precision)}. Give one value for each of "
            f"{list(layers(network))}."
        )
    values = precision.values() if isinstance(precision, Mapping) else [precision]
    if not all(not isinstance(value, str) and 0 < value < math.inf for value in values):
        raise ValueError(
            f"prior_precision must be positive, {PER_LAYER!r} or a dict by layer; got "
            f"{precision!r}. Leave it out to have it tuned."
        )


class Prior(NamedTuple):
    scale: Tensor  # (weights,), the standard deviations
    noise: Tensor  # (groups,), the variances
    logit_variance: float  # of the outputs under it


class Hyperparameters:
    """Weight j has the prior precision `precision[layer of j] * shape[j]`.

    `shape` is one for the isotropic prior. For the g-prior it is diag(M) at the starting noise, so
    the alpha that users see, which multiplies diag(M) at the current noise, differs by a factor.
    `find_diagonal` returns diag(M) at a noise.
    """

    def __init__(
        self,
        data: TrainingSet,
        prior: str,
        given: Precision,
        find_diagonal: Callable[[Tensor], Tensor],
    ) -> None:
        network, likelihood = data.jacobian.network, data.likelihood
        self._data = data
        self._follows_noise = prior == "g"
        self.tune_precision = given is None or isinstance(given, str)
        self.tune_noise = likelihood.tunes_noise
        self.tuned = self.tune_precision or self.tune_noise

        self.noise = torch.ones_like(data.totals.curvature)
        if self.tune_noise:
            self.noise = _starting_noise(data.totals)
        else:
            self.noise *= self.noise.new_tensor(likelihood.noise_level).square()
        self.start_noise = self.noise

        self.diagonal = find_diagonal(self.noise.to(network.dtype))
        if not (self.diagonal.isfinite().all() and self.diagonal.any()):
            raise ValueError(
                "The curvature of the data is zero or not finite. Check the scale of the inputs, "
                "and look for a square root or a norm taken at zero in the model."
            )
        self._shape = (
            _floored(self.diagonal, data) if prior == "g" else torch.ones_like(self.diagonal)
        )

        self._layers = layers(network) if isinstance(given, Mapping | str) else {}
        owners = [self._layers.get(layer_of(name), 0) for name in network.weights]
        sizes = [value.numel() for value in network.weights.values()]
        self._owner = (
            torch.tensor(owners, device="cpu")
            .repeat_interleave(torch.tensor(sizes, device="cpu"))
            .to(network.device)
        )
        self.precision = self.noise.new_ones(len(self._layers) or 1)
        if isinstance(given, Mapping):
            self.precision = self.noise.new_tensor([given[name] for name in self._layers])
        elif given is not None and not isinstance(given, str):
            self.precision *= given
        else:
            # Start where the prior's outputs are as large as the targets, if those are not classes.
            size = float(
                (data.totals.squared_response / self.noise).sum()
                / (data.totals.curvature / self.noise).sum()
            )
            self.precision *= self.output_variance() / (size or _START_LOGIT_VARIANCE)
        # What the rows are thinned by. It only ever grows, so that no row is dropped.
        self.logit_variance = self.output_variance()

    def scale(self) -> Tensor:
        """Return the prior's standard deviation of each weight."""
        return (self.precision.to(self._shape)[self._owner] * self._shape).rsqrt()

    def output_variance(self) -> float:
        return output_variance(self._data, self.diagonal, self.scale(), self.start_noise)

    def by_layer(self, values: Tensor) -> Tensor:
        return torch.zeros_like(self.precision).index_add_(0, self._owner, values.double())

    def move(self, precision_step: Tensor, noise_step: Tensor) -> None:
        """Take these steps in the logarithms. A precision that was given stays as users see it."""
        if self._follows_noise and not self.tune_precision:
            precision_step = precision_step - noise_step.mean()
        self.precision = self.precision * precision_step.exp()
        self.noise = self.noise * noise_step.exp()
        self.logit_variance = max(self.logit_variance, self.output_variance())

    def pooled(self, noise_step: Tensor) -> tuple[Tensor, Tensor]:
        """Return the step in log noise as it may be taken, and each level's say in its length.

        Among many outputs some are nearly constant, as the pixels at an image's edge are. Their
        noise would creep towards zero for many rounds, and take the variance of the weights that
        they share with it. A step that was lengthened for their sake would overshoot the others.
        """
        if len(noise_step) < _MANY_LEVELS:
            return noise_step, torch.ones_like(noise_step) / len(noise_step)
        so_far = (self.noise / self.start_noise).log()
        lowest = (so_far + noise_step).median() - math.log(_FURTHEST_FALL)
        step = noise_step.maximum(lowest - so_far)
        return step, torch.ones_like(step) / len(step) * (step.abs().max() < _SHORT_STEP)

    def noise_share(self) -> float:
        """Return the least ratio of a noise level to its start, or the typical one of many."""
        shares = self.noise / self.start_noise
        return float(shares.min() if len(shares) < _MANY_LEVELS else shares.median())

    def prior(self) -> Prior:
        return Prior(self.scale(), self.noise, self.logit_variance)

    def prior_precision(self) -> float | dict[str, float]:
        factor = (self.noise / self.start_noise).log().mean().exp() if self._follows_noise else 1
        values = (self.precision * factor).tolist()
        return dict(zip(self._layers, values, strict=True)) if self._layers else values[0]

    def noise_std(self) -> float | tuple[float, ...] | None:
        levels = tuple(self.noise.sqrt().tolist())
        if not self._data.likelihood.has_noise:
            return None
        return levels if len(levels) > 1 else levels[0]


def output_variance(data: TrainingSet, diagonal: Tensor, scale: Tensor, noise: Tensor) -> float:
    """Return the prior variance of the outputs, averaged with the curvature as weight.

    `diagonal` is diag(M) at this noise, and `scale` the prior's standard deviations.
    """
    return float(diagonal @ scale.square()) / float((data.totals.curvature / noise).sum())


def _starting_noise(totals: DataStatistics) -> Tensor:
    """Return the network's own squared error, or the least that arithmetic can resolve."""
    least = _LEAST_NOISE * totals.squared_response + _RESOLUTION * totals.squared_targets
    errors = totals.squared_residual.maximum(least)
    # An output that is zero throughout has no units, so it borrows the largest output's.
    unitless = _RESOLUTION * totals.squared_targets.max().clamp(min=_LEAST_NOISE)
    return errors.where(errors > 0, unitless) / totals.curvature


def _floored(diagonal: Tensor, data: TrainingSet) -> Tensor:
    """Return diag(M) with each weight's floor. No output's units set the floor of another's."""
    network, floored = data.jacobian.network, diagonal.clone()
    parts = network.unflatten(floored)
    # The rise in the loss when a tensor moves by its own size, which no choice of units changes.
    rises = {name: parts[name] * x.square() for name, x in network.weights.items()}
    usual_rise = sum(rise.sum() for rise in rises.values()) / len(diagonal)
    layers = set() if data.likelihood.classifies else set(map(layer_of, data.last))
    outputs = [
        (size,) for size in (*data.jacobian.output_shape, data.jacobian.output_shape.numel())
    ]
    for name, part in parts.items():
        floor = _FLOOR * part.mean()
        # A tensor with nothing but rounding error is unused, or cancels as a key's bias does.
        if part.mean() < _UNUSED * diagonal.mean() and rises[name].mean() <= _UNUSED * usual_rise:
            floor = diagonal.mean()
        elif layer_of(name) in layers and part.shape[:1] in outputs:
            own = _FLOOR * part.reshape(len(part), -1).mean(1)
            floor = along(own.where(own > 0, floor), -part.ndim)
        part.clamp_(min=floor)
    return floored
