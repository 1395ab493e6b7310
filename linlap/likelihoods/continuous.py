"""Real-valued targets with Gaussian noise."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from linlap.likelihoods import bands, student
from linlap.likelihoods.base import Belief, TargetDistribution, WithMissing
from linlap.likelihoods.curvature import Curvature, DiagonalCurvature, WeightedCurvature
from linlap.likelihoods.operators import Operator, OperatorCurvature, check_operator, on_draws
from linlap.likelihoods.targets import (
    along,
    as_numbers,
    match_shape,
    refuse,
)
from linlap.runtime.arguments import check_choice


class Continuous(WithMissing):
    """Targets that are normal given the outputs."""

    @abstractmethod
    def location(self, outputs: Tensor) -> Tensor:
        """Return the targets' mean."""

    def location_variance(self, deviations: Tensor, variance: Tensor) -> Tensor:
        """Return the variance of the targets' mean, from the outputs' draws and variance."""
        return self.location(variance)

    @abstractmethod
    def noise_variance(self, outputs: Tensor, variance: Tensor) -> Tensor:
        """Return the expected variance of the noise, for outputs that have this variance."""

    def align(self, outputs: Tensor, targets: Tensor) -> Tensor:
        targets = match_shape(targets, self.location(outputs).shape, outputs).to(outputs.dtype)
        self.check_finite(targets)
        return targets

    def whiten(self, outputs: Tensor, deviations: Tensor) -> Tensor:
        factor = self.curvature(outputs, torch.zeros_like(self.location(outputs)))
        whitened, levels = factor.transpose(deviations), outputs.new_tensor(self.noise_level)
        return (whitened.unflatten(-1, (-1, levels.numel())) / levels).flatten(-2)

    def distribution(self, belief: Belief) -> TargetDistribution:
        return RealDistribution(self, belief)

    def _log_density(self, targets: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        if self.missing != "ignore":
            return student.log_density(targets - mean, variance, None)
        errors = targets.nan_to_num() - mean
        return student.log_density(errors, variance, None) * self.observed(targets)


class RealDistribution(TargetDistribution):
    """Targets that are normal or Student's t, in closed form."""

    likelihood: Continuous

    def has(self, method: str) -> bool:
        return True

    @cached_property
    def location(self) -> Tensor:
        return self.likelihood.location(self.belief.centre)

    @cached_property
    def model_variance(self) -> Tensor:
        belief = self.belief
        return self.likelihood.location_variance(belief.deviations, belief.predictive_variance)

    @cached_property
    def noise_variance(self) -> Tensor:
        noise = self.likelihood.noise_variance(self.belief.mean, self.belief.predictive_variance)
        return self.belief.temperature * noise

    def log_prob(self, targets: Tensor) -> Tensor:
        errors = targets.nan_to_num() - self.location
        density = student.log_density(errors, self.total_variance, self.belief.dof)
        return density.where(self.likelihood.observed(targets), 0)

    def _entropy(self, variance: Tensor) -> Tensor:
        return super()._entropy(variance) - student.entropy_deficit(self.belief.dof)

    def cdf(self, values: Tensor) -> Tensor:
        return student.cdf((values - self.location) / self.total_variance.sqrt(), self.belief.dof)

    def quantile(self, share: float) -> Tensor:
        return self.location + student.quantile(share, self.belief.dof) * self.total_variance.sqrt()

    def band(self, level: float, held_out: Tensor | None) -> tuple[Tensor, Tensor]:
        location, dof = self.location, self.belief.dof

        def simulate() -> Tensor:
            deviations = on_draws(self.likelihood.location, self.belief.predictive_deviations)
            model, noise = (x.flatten(1) for x in (self.model_variance, self.noise_variance))
            return bands.largest_errors(deviations.flatten(2), model, noise, dof)

        multiples = bands.multiples(simulate, held_out, location[0].numel(), dof, level)
        width = along(multiples.to(location), -location.ndim) * self.total_variance.sqrt()
        return location - width, location + width


@dataclass(frozen=True, repr=False)
class Gaussian(Continuous):
    """Targets are the outputs plus noise; `noise_std=None` has the evidence tune its level.

    Each entry of `channel_axis` gets a level, unless `shared_noise` is set. If the last layer is a
    convolution, a fit finds the axis of its channels. Otherwise outputs of shape (N, D) or
    (N, steps, D) get D levels, and those with more axes share one. A known `noise_std` may also
    have a row for each training example.

    With an `operator`, the targets are operator(outputs) plus noise of one level. It must be linear
    and differentiable, and take a batch. With `missing="ignore"`, a target of NaN is unobserved.

    >>> linlap.likelihoods.Gaussian(0.5, missing="ignore")
    Gaussian(noise_std=0.5, shared_noise=False, missing='ignore')
    """

    noise_std: float | Sequence[float] | Tensor | None = None
    shared_noise: bool = False
    operator: Operator | None = field(default=None, repr=False)
    missing: str = field(default="refuse", kw_only=True)
    channel_axis: int | None = field(default=None, kw_only=True)

    has_noise = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.operator is not None and not callable(self.operator):
            raise TypeError(
                f"operator must be a function of a batch, not a {type(self.operator).__name__}. "
                "For a matrix A, give lambda outputs: outputs.flatten(1) @ A.T."
            )
        if self.noise_std is None:
            return
        levels = as_numbers(self.noise_std).squeeze()
        wrong = ~(levels.isfinite() & (levels > 0))
        if self.missing == "ignore" and levels.ndim > 1:
            wrong &= ~levels.isnan()  # a missing target has no noise either
        remedy = "noise_std must be a positive number, or one for each output or each example"
        if levels.ndim:
            refuse(wrong, levels, f"{remedy}; got {{}}.")
        elif wrong:
            raise ValueError(f"{remedy}; got {self.noise_std}. Leave it out to have it tuned.")
        plain = tuple(levels.tolist()) if levels.ndim else levels.item()
        object.__setattr__(self, "noise_std", plain)

    def by_example(self, n_rows: int, outputs: Tensor) -> tuple["Gaussian", Tensor | None]:
        """The level that remains, for new inputs, is the root mean square of the examples'."""
        if not isinstance(self.noise_std, tuple):
            return self, None
        levels = torch.tensor(self.noise_std, dtype=torch.float64, device="cpu")
        shape = self.location(outputs).shape[1:]
        if len(levels) != n_rows or levels.shape in (shape, self._levels(outputs)):
            return self, None
        if levels.ndim > 1 and levels.shape[1:] != tuple(size for size in shape if size != 1):
            raise ValueError(
                f"noise_std has shape {tuple(levels.shape)}, and an example's targets "
                f"{tuple(shape)}. Give one level for each example, or one for each of its targets."
            )
        levels = levels.view(n_rows, -1)
        by_output = len(shape) == 1 and self.operator is None
        typical = (levels.square().nanmean(0) if by_output else levels.square().nanmean()).sqrt()
        return self.with_noise(typical), (typical / levels).square().nan_to_num()

    def bind(self, outputs: Tensor, targets: Tensor) -> "Gaussian":
        if self.operator is not None:
            if isinstance(self.noise_std, tuple):
                raise ValueError(
                    "With an operator, noise_std is one number, or has a row for each example. For "
                    "a level for each measurement, divide the operator's results and the targets "
                    "by them."
                )
            check_operator(self.operator, outputs)
            return replace(self, shared_noise=True)
        if isinstance(self.noise_std, tuple) and self._levels(outputs) != (len(self.noise_std),):
            raise ValueError(
                f"noise_std has {len(self.noise_std)} entries, but the outputs have shape "
                f"{tuple(outputs.shape)}. Give one number, one for each output, or one for each "
                "example."
            )
        shared = self.shared_noise or not self._levels(outputs)
        shared = shared if self.noise_std is None else isinstance(self.noise_std, float)
        axis = self.channel_axis
        return replace(self, shared_noise=shared, channel_axis=axis and axis % -outputs.ndim)

    def _levels(self, outputs: Tensor) -> tuple[int, ...]:
        """Return the shape of the noise levels that outputs get."""
        if self.channel_axis is None:
            return tuple(outputs.shape[-1:]) if outputs.ndim in (2, 3) else ()
        if not 0 < abs(self.channel_axis) < outputs.ndim:
            raise ValueError(
                f"channel_axis is {self.channel_axis}, but the outputs have shape "
                f"{tuple(outputs.shape)}. Give one of their axes after the batch axis."
            )
        return (outputs.shape[self.channel_axis],)

    def with_channels(self, outputs: Tensor, axis: int | None) -> "Gaussian":
        """Take the model's axis of channels, unless the user's options name or imply another."""
        given = self.noise_std if isinstance(self.noise_std, tuple) else ()
        if axis is None or (axis == -1 and outputs.ndim == 3):
            return self
        fits_last = outputs.ndim == 3 and len(given) == outputs.shape[-1] != outputs.shape[axis]
        is_settled = self.channel_axis is not None or self.has_operator or fits_last
        return self if is_settled else replace(self, channel_axis=axis)

    @property
    def channels(self) -> int | None:
        if self.has_operator:
            return None
        return self.channel_axis or (None if self.shared_noise else -1)

    @property
    def _noise_axis(self) -> int:
        return -1 if self.shared_noise else self.channel_axis or -1

    def _noise(self, like: Tensor) -> Tensor:
        return along(like.new_tensor(self.noise_std).square(), self._noise_axis)

    @property
    def tunes_noise(self) -> bool:
        return self.noise_std is None

    @property
    def has_operator(self) -> bool:
        return self.operator is not None

    @property
    def noise_level(self) -> Any:
        return self.noise_std

    def noise_groups(self, output_shape: torch.Size) -> int:
        return 1 if self.shared_noise else output_shape[self._noise_axis]

    def with_noise(self, noise_std: Any) -> "Gaussian":
        return replace(self, noise_std=noise_std)

    def location(self, outputs: Tensor) -> Tensor:
        return outputs if self.operator is None else self.operator(outputs.clone())

    def location_variance(self, deviations: Tensor, variance: Tensor) -> Tensor:
        if self.operator is None:
            return variance
        return on_draws(self.location, deviations).square().mean(0)

    def noise_variance(self, outputs: Tensor, variance: Tensor) -> Tensor:
        return self._noise(outputs).expand_as(self.location(outputs))

    def log_prob(self, draws: Tensor, targets: Tensor, temperature: float = 1.0) -> Tensor:
        noise = temperature * self._noise(draws)
        return self._log_density(targets, on_draws(self.location, draws), noise)

    def directed_response(self, outputs: Tensor, targets: Tensor) -> Tensor:
        # An operator has made them already, and no outputs need exist that would give them.
        return targets.nan_to_num().movedim(self._noise_axis, -1).reshape(1, len(targets), -1)

    def curvature(self, outputs: Tensor, targets: Tensor) -> Curvature:
        """Return the factor at unit noise: the solvers apply the level, as it is being tuned."""
        observed = self.observed(targets).to(outputs.dtype)
        if self.operator is None:
            return DiagonalCurvature(observed, self._noise_axis)
        return WeightedCurvature(OperatorCurvature(self.location, outputs, targets), observed)


_SCALES = ("log_variance", "log_std", "variance", "std")


@dataclass(frozen=True, repr=False)
class Heteroscedastic(Continuous):
    """The network predicts its own noise.

    It returns a pair (mean, scale), or one tensor whose last axis holds the means and then the
    scales. `scale` says what the second part is: "log_variance", "log_std", "variance" or "std".
    With `missing="ignore"`, a target of NaN is unobserved.

    >>> linlap.likelihoods.Heteroscedastic("std").location(torch.tensor([[3.0, 0.1]]))
    tensor([[3.]])
    """

    scale: str = "log_variance"
    missing: str = field(default="refuse", kw_only=True)

    paired = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("scale", self.scale, _SCALES)

    def bind(self, outputs: Tensor, targets: Tensor) -> "Heteroscedastic":
        if outputs.ndim < 2 or outputs.shape[-1] % 2:
            raise ValueError(
                "A heteroscedastic head gives a mean and a scale for each target, but the outputs "
                f"have shape {tuple(outputs.shape)}. For means alone, use 'regression'."
            )
        if not self._log_variance(outputs)[0].isfinite().all():
            raise ValueError(
                f"The second half of the outputs is not positive, so it is not a {self.scale}. "
                "Use scale='log_variance' or 'log_std'."
            )
        return self

    def _log_variance(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        """Return the noise's log-variance, and its slope in the output that sets it."""
        raw = outputs.chunk(2, dim=-1)[1]
        power = 2.0 if self.scale.endswith("std") else 1.0
        if self.scale.startswith("log"):
            return power * raw, torch.full_like(raw, power)
        # A linearised draw can cross zero, where the network itself cannot.
        raw = raw.clamp(min=0)
        return power * raw.log(), power / raw

    def other_parameterisations(self, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        found = {}
        for scale in set(_SCALES) - {self.scale}:
            remedy = (
                f"with a {scale}, and not with a {self.scale}. If that is what the model returns, "
                f"use linlap.likelihoods.Heteroscedastic(scale={scale!r})"
            )
            found[remedy] = replace(self, scale=scale).log_prob(outputs[None], targets)
        return found

    def log_slopes(self, outputs: Tensor) -> Tensor:
        slope = self._log_variance(outputs)[1].clamp(max=torch.finfo(outputs.dtype).max ** 0.25)
        return torch.cat([torch.zeros_like(slope), slope], dim=-1)

    def location(self, outputs: Tensor) -> Tensor:
        return outputs.chunk(2, dim=-1)[0]

    def shift_targets(self, outputs: Tensor, residual: Tensor) -> Tensor:
        return self.shift_from(residual.reshape(outputs.shape)).reshape(residual.shape)

    def shift_from(self, step: Tensor) -> Tensor:
        """The noise stays, since it would rise by the very errors that the means now explain."""
        means = self.location(step)
        return torch.cat([means, torch.zeros_like(means)], dim=-1)

    def log_prob(self, draws: Tensor, targets: Tensor, temperature: float = 1.0) -> Tensor:
        noise = self.noise_variance(draws, torch.zeros_like(draws))
        return self._log_density(targets, self.location(draws), temperature * noise)

    def noise_variance(self, outputs: Tensor, variance: Tensor) -> Tensor:
        log_variance, slope = self._log_variance(outputs)
        spread = variance.chunk(2, dim=-1)[1]
        if self.scale.startswith("log"):
            return (log_variance + 0.5 * slope.square() * spread).exp()
        noise = log_variance.exp() + (spread if self.scale == "std" else 0)
        return noise.clamp(min=torch.finfo(noise.dtype).eps ** 2)

    def curvature(self, outputs: Tensor, targets: Tensor) -> Curvature:
        log_variance, slope = self._log_variance(outputs)
        roots = (-0.5 * log_variance).exp(), slope / 2**0.5
        return DiagonalCurvature(torch.cat([root * self.observed(targets) for root in roots], -1))
