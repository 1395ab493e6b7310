"""What every observation model supplies, and the targets' distribution that follows from it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import fields, is_dataclass
from functools import cached_property
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor

from linlap.likelihoods import conformal
from linlap.likelihoods.curvature import Curvature
from linlap.likelihoods.targets import along, match_shape, refuse
from linlap.runtime.arguments import check_choice

_BISECTIONS = 24  # the digits of a float32
_NO_SETS = "sets and accepted are for classification. Use interval(level, conformal=True)."


class Belief(Protocol):
    """A distribution of the outputs for some examples. `linlap.Prediction` is one."""

    @property
    def mean(self) -> Tensor: ...
    @property
    def centre(self) -> Tensor: ...
    @property
    def deviations(self) -> Tensor: ...
    @property
    def predictive_deviations(self) -> Tensor: ...
    @property
    def dof(self) -> float | None: ...
    @property
    def predictive_variance(self) -> Tensor: ...
    @property
    def temperature(self) -> float: ...
    @property
    def features(self) -> Tensor | None: ...
    def parts(self) -> Iterator[tuple[slice, "Belief"]]: ...
    def basis(self) -> Tensor: ...
    def tables(self) -> Sequence[Tensor]: ...
    def draws(self) -> Iterator[Tensor]: ...


class Likelihood(ABC):
    """An observation model. `outputs` is one batch, and `draws` is (k, *outputs.shape).

    A subclass needs only `log_prob` and `curvature`. With `moments` its predictions also have
    variances, and with `cdf` too they have intervals.

    >>> class Exponential(linlap.likelihoods.Likelihood):  # outputs are logarithms of the mean
    ...     def log_prob(self, draws, targets, temperature=1.0):
    ...         return -draws - targets * (-draws).exp()
    ...     def curvature(self, outputs, targets):
    ...         return linlap.likelihoods.DiagonalCurvature(torch.ones_like(outputs))
    >>> Exponential().log_prob(torch.zeros(1, 2), torch.tensor([1.0, 3.0]))
    tensor([[-1., -3.]])
    """

    # The outputs are logits. The mode is then fitted to `counts`, and not to `directed_response`.
    classifies: ClassVar[bool] = False
    exclusive: ClassVar[bool] = False  # an axis of the outputs holds classes, of which one is true
    paired: ClassVar[bool] = False  # the model may return two tensors, to be joined
    has_noise: ClassVar[bool] = False  # a level of noise divides the curvature

    def bind(self, outputs: Tensor, targets: Tensor) -> "Likelihood":
        """Return this likelihood with everything settled that depends on the shapes."""
        return self

    def by_example(self, n_rows: int, outputs: Tensor) -> tuple["Likelihood", Tensor | None]:
        """Turn an option that differs by example into weights, (rows, 1 or directions)."""
        return self, None

    def align(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Check the user's targets, and return them as the other methods take them."""
        return match_shape(targets, outputs.shape, outputs).to(outputs.dtype)

    @abstractmethod
    def log_prob(self, draws: Tensor, targets: Tensor, temperature: float = 1.0) -> Tensor:
        """Return the log-likelihood of each target under each draw, (k, *observed.shape)."""

    @abstractmethod
    def curvature(self, outputs: Tensor, targets: Tensor) -> Curvature:
        """Return the factor of the Fisher information in the outputs."""

    def training_curvature(self, outputs: Tensor, targets: Tensor, rows: Tensor) -> Curvature:
        """Return `curvature`, or an estimate that the examples' rows in the data keep fixed."""
        return self.curvature(outputs, targets)

    def observed(self, targets: Tensor) -> Tensor:
        """Return which targets count."""
        return torch.ones_like(targets, dtype=torch.bool)

    def directed_response(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return L'r, (1, examples, directions), where r is the working response.

        That is the peak of the log-likelihood's quadratic model around the outputs. This default
        holds for directions that are orthogonal.
        """
        with torch.enable_grad():
            draws = outputs.detach()[None].clone().requires_grad_()
            gradient = torch.autograd.grad(self.log_prob(draws, targets).sum(), draws)[0]
        factor = self.curvature(outputs, targets)
        step = (factor.transpose(gradient) / factor.weights).where(factor.weights > 0, 0)
        return factor.transpose(outputs[None]) + step

    def shift_targets(self, outputs: Tensor, residual: Tensor) -> Tensor:
        """Return the part of L'(r - outputs) that an update is to move the outputs by."""
        return residual

    def shift_from(self, step: Tensor) -> Tensor:
        """Return how far the outputs move, from the step that the quadratic model takes."""
        return step

    def whiten(self, outputs: Tensor, deviations: Tensor) -> Tensor:
        """Return L'd, (k, examples, directions), for a target not yet seen, noise included."""
        return self.curvature(outputs, torch.zeros_like(outputs)).transpose(deviations)

    def log_slopes(self, outputs: Tensor) -> Tensor:
        """Return the slope, in each output, of the logarithm of any rate or variance it sets."""
        return torch.zeros_like(outputs)

    def distribution(self, belief: Belief) -> "TargetDistribution":
        """Return the distribution of the targets, given a belief about the outputs."""
        return TargetDistribution(self, belief)

    def moments(self, draws: Tensor, temperature: float = 1.0) -> tuple[Tensor, Tensor]:
        """Return the mean and the variance of the targets under each draw."""
        raise AttributeError(f"{type(self).__name__} gives no variances: it has no `moments`.")

    def cdf(self, draws: Tensor, values: Tensor, temperature: float = 1.0) -> Tensor:
        """Return the probability, under each draw, that a target is at most its value."""
        raise AttributeError(f"{type(self).__name__} gives no intervals: it has no `cdf`.")

    @property
    def is_large(self) -> bool:
        """Whether one example has millions of outputs, as a language model's has.

        Predictions then take few draws, and do without the linear model.
        """
        return False

    @property
    def tunes_noise(self) -> bool:
        return False

    @property
    def has_operator(self) -> bool:
        return False

    @property
    def noise_level(self) -> Any:
        """The standard deviation by which `curvature` is still to be divided, by noise group."""
        return 1.0

    def noise_groups(self, output_shape: torch.Size) -> int:
        """Return the number of noise levels. Direction d has level d modulo this."""
        return 1

    @property
    def channels(self) -> int | None:
        """The outputs' axis of channels or of classes, counted from the end, if they have one."""
        return None

    def with_noise(self, noise_std: Any) -> "Likelihood":
        """Return this likelihood at the level of noise that a fit ended with."""
        return self

    def with_class_weights_over(self, divisor: float) -> "Likelihood":
        """Return this likelihood with its class weights divided, if their scale means nothing."""
        return self

    def squashed(self, outputs: Tensor, moved: Iterable[Tensor]) -> bool:
        """Return whether these are probabilities in place of logits.

        `moved` yields the outputs at other weights, far from the trained ones.
        """
        return False

    def other_parameterisations(self, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        """Return `log_prob` under each other meaning that outputs often have, by its remedy."""
        return {}

    def to_classes(self, outputs: Tensor) -> Tensor:
        """Return logits, or changes in them, with the classes on a last axis."""
        raise self._no_classes()

    def from_classes(self, values: Tensor) -> Tensor:
        """The transpose of `to_classes`; it also lays probabilities out like the outputs."""
        raise self._no_classes()

    def labels(self, targets: Tensor) -> Tensor:
        """Return the likeliest class at each position, and 0 where it is not observed."""
        raise self._no_classes()

    def counts(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return n, (*positions, classes), such that the training loss is -sum n log softmax."""
        raise self._no_classes()

    def _no_classes(self) -> AttributeError:
        return AttributeError(f"This is for classification, and not for {type(self).__name__}.")

    def n_classes(self, output_shape: torch.Size) -> int:
        return self.to_classes(torch.empty(1, *output_shape, device="meta")).shape[-1]

    def options(self) -> dict[str, Any]:
        """Return what tells this likelihood from others of its class.

        Keyword-only options at their defaults are left out, so that adding one changes no repr.
        """
        if not is_dataclass(self):
            return dict(vars(self))
        return {
            item.name: getattr(self, item.name)
            for item in fields(self)
            if item.repr and not (item.kw_only and getattr(self, item.name) == item.default)
        }

    def __repr__(self) -> str:
        options = ", ".join(f"{name}={value!r}" for name, value in self.options().items())
        return f"{type(self).__name__}({options})"


class WithMissing(Likelihood):
    """One with the option `missing`, which says whether a target of NaN is refused or ignored."""

    missing: str

    def __post_init__(self) -> None:
        check_choice("missing", self.missing, ("refuse", "ignore"))

    def observed(self, targets: Tensor) -> Tensor:
        return ~targets.isnan()

    def check_finite(self, targets: Tensor) -> None:
        refuse(
            targets.isinf() if self.missing == "ignore" else ~targets.isfinite(),
            targets,
            "the targets contain NaN or infinity, or masked entries. Remove those examples or, for "
            f'missing targets, use linlap.likelihoods.{type(self).__name__}(missing="ignore").',
        )


class TargetDistribution:
    """Averages of any likelihood over the belief's draws. Targets are aligned already."""

    # Whole numbers add the variance of a unit step, which gives Massey's bound on their entropy.
    rounding_variance = 0.0

    def __init__(self, likelihood: Likelihood, belief: Belief) -> None:
        self.likelihood, self.belief = likelihood, belief

    def has(self, method: str) -> bool:
        """Return whether the targets have "moments", or a "cdf"."""
        return getattr(type(self.likelihood), method) is not getattr(Likelihood, method)

    def average(self, function: Callable[[Tensor, slice], Tensor]) -> Tensor:
        """Return the mean of function(draws, their examples) over the draws."""
        means = []
        for rows, part in self.belief.parts():
            total = sum(function(draws, rows).sum(0) for draws in part.draws())
            means.append(torch.div(total, sum(table.shape[0] for table in part.tables())))
        return torch.cat(means)

    def log_prob(self, targets: Tensor) -> Tensor:
        """Return each target's log-probability, and 0 where it is not observed."""
        means = []
        for rows, part in self.belief.parts():
            totals = [
                self.likelihood.log_prob(draws, targets[rows], part.temperature).logsumexp(0)
                for draws in part.draws()
            ]
            means.append(torch.stack(totals).logsumexp(0) - math.log(sum(map(len, part.tables()))))
        return torch.cat(means).where(self.likelihood.observed(targets), 0)

    def moments(self, draws: Tensor) -> tuple[Tensor, Tensor]:
        return self.likelihood.moments(draws, self.belief.temperature)

    @cached_property
    def location(self) -> Tensor:
        """The mean of the targets."""
        return self.average(lambda draws, _: self.moments(draws)[0])

    @cached_property
    def model_variance(self) -> Tensor:
        """The variance of that mean, from the uncertainty in the weights."""
        centre = self.location
        return self.average(lambda draws, rows: (self.moments(draws)[0] - centre[rows]).square())

    @cached_property
    def noise_variance(self) -> Tensor:
        return self.average(lambda draws, _: self.moments(draws)[1])

    @property
    def total_variance(self) -> Tensor:
        return self.model_variance + self.noise_variance

    def _entropy(self, variance: Tensor) -> Tensor:
        """Return that of a normal distribution with this variance, which bounds any other's."""
        return 0.5 * (math.log(2 * math.pi * math.e) + (variance + self.rounding_variance).log())

    @property
    def entropy(self) -> Tensor:
        return self._entropy(self.total_variance)

    @property
    def noise_entropy(self) -> Tensor:
        return self._entropy(self.noise_variance)

    @property
    def mutual_information(self) -> Tensor:
        # The second term first, since a classifier's comes with the probabilities.
        return (-self.noise_entropy + self.entropy).clamp(min=0)

    @property
    def probs(self) -> Tensor:
        raise AttributeError("probs is for classification. Use interval or total_variance.")

    def cdf(self, values: Tensor) -> Tensor:
        temperature = self.belief.temperature
        return self.average(lambda d, rows: self.likelihood.cdf(d, values[rows], temperature))

    @torch.no_grad()
    def quantile(self, share: float) -> Tensor:
        """Bisect between Cantelli's bounds, which hold for any distribution."""
        std = self.total_variance.sqrt()
        low = self.location - std * math.sqrt((1 - share) / share)
        high = self.location + std * math.sqrt(share / (1 - share))
        for _ in range(_BISECTIONS):
            middle = (low + high) / 2
            below = self.cdf(middle) < share
            low, high = middle.where(below, low), high.where(below, middle)
        return high

    def interval(self, level: float) -> tuple[Tensor, Tensor]:
        return self.quantile((1 - level) / 2), self.quantile((1 + level) / 2)

    def band(self, level: float, held_out: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return intervals that hold all of an example's targets at once, by Bonferroni's bound.

        A subclass may do better with the `held_out` examples' "simultaneous" scores.
        """
        return self.interval(1 - (1 - level) / self.belief.mean[0].numel())

    def scores(self, targets: Tensor) -> dict[str, Tensor]:
        """Return finite values for each target. Where "count" is false they mean nothing."""
        values = {"count": self.likelihood.observed(targets), "nll": -self.log_prob(targets)}
        if self.has("moments"):
            values["rmse"] = (targets.nan_to_num() - self.location).square()
            values["variance"] = self.total_variance
        if self.has("cdf"):
            lower, upper = self.interval(0.9)
            values["coverage"] = (lower <= targets) & (targets <= upper)
            values["level"] = self.covering_level(targets.nan_to_num())
        return values

    def covering_level(self, targets: Tensor) -> Tensor:
        """Return the least level at which the central interval holds each target."""
        return (2 * self.cdf(targets) - 1).abs()

    @property
    def novelty(self) -> Tensor:
        """How unlike the training data each input is: the mean log-variance of its outputs.

        With logarithms, no output's units decide.
        """
        variance = self.belief.deviations.square().mean(0)[..., None].flatten(1)
        return variance.clamp(min=torch.finfo(variance.dtype).tiny).log().mean(1)

    def held_out_scores(self, targets: Tensor, key: int) -> dict[str, Tensor]:
        """Return what these targets add to a `decisions.HeldOut`. `key` fixes any random choice.

        The conformal score is the error in predictive deviations. Each entry of a vector of
        outputs has its own column, as each channel has. An example's largest is "simultaneous".
        """
        if not self.has("moments"):
            return {}
        scores = (targets - self.location).abs() / self.total_variance.sqrt()
        scores = scores.where(self.likelihood.observed(targets), math.nan)
        flat, axis = scores.reshape(len(scores), -1), self.likelihood.channels
        largest = flat.nan_to_num(-1.0).amax(1, keepdim=True)
        if scores.ndim > 2:
            scores = scores if axis is None else scores.movedim(axis, 1).flatten(0, 1)
            flat = conformal.one_of_each(scores, key).view(len(flat), -1)
        return {"conformal": flat, "simultaneous": largest.where(largest >= 0, math.nan)}

    def conformal_interval(self, threshold: Tensor) -> tuple[Tensor, Tensor]:
        std = self.total_variance.sqrt()
        width = along(threshold.to(std), self.likelihood.channels) * std
        return self.location - width, self.location + width

    def conformal_results(self, threshold: Tensor, targets: Tensor) -> dict[str, Tensor]:
        """Return, for each target, whether it is covered and by how large a set or interval."""
        lower, upper = self.conformal_interval(threshold)
        return {"coverage": (lower <= targets) & (targets <= upper), "size": upper - lower}

    def sets(self, threshold: Tensor) -> Tensor:
        raise AttributeError(_NO_SETS)

    @property
    def confidence(self) -> Tensor:
        """What ranks the answers from the surest down."""
        raise AttributeError(_NO_SETS)

    def columns(self, level: float) -> dict[str, Tensor]:
        """Return what a table of predictions shows."""
        lower, upper = self.interval(level)
        return {
            "mean": self.location,
            "model_std": self.model_variance.sqrt(),
            "total_std": self.total_variance.sqrt(),
            f"lower_{100 * level:g}": lower,
            f"upper_{100 * level:g}": upper,
        }
