"""A posterior's outputs at some inputs, and what follows from them through the likelihood."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from itertools import repeat
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from linlap.arrays import Columns, as_tensor
from linlap.likelihoods import Likelihood, ood, student
from linlap.likelihoods.base import TargetDistribution
from linlap.likelihoods.decisions import HeldOut, warn_if_nothing_is_accepted
from linlap.likelihoods.targets import along
from linlap.rule import Rule
from linlap.runtime import seeding, transforms
from linlap.runtime.arguments import check_rate
from linlap.runtime.precision import full_precision

N_DRAWS = 1024
_FEW_DRAWS = 32  # where each costs about as much as a forward pass
_MOST_SAMPLES = 4096  # that are recombined. The table grows as their square, and more add little.
_BY_EXAMPLE = ("mean", "deviations", "known_variance", "gap", "features", "shift")
CHUNK = 2**20  # numbers in the draws that exist at one time


@lru_cache(maxsize=8)
def _table(
    n_samples: int, draws: int, plain: float, dtype: torch.dtype, device: torch.device
) -> Tensor:
    """Return each draw's coefficients of the samples, of the rule's shift and of the mean.

    The samples' are Gaussian. They come in opposite pairs and have orthogonal columns, which gives
    the draws exactly the samples' covariance. The share `plain` of the draws is the mean alone.
    """
    half = max(round(draws * (1 - plain) / 2), n_samples + n_samples % 2)
    with torch.inference_mode(False):
        like = torch.zeros((), dtype=torch.float64, device="cpu")
        basis = torch.linalg.qr(seeding.normal((half, n_samples), like, "recombination")).Q
        table = F.pad(torch.cat([basis, -basis]) * math.sqrt(half / n_samples), (0, 1), value=1)
        table = F.pad(table, (0, 0, 0, round(2 * half * plain / (1 - plain))))
        return F.pad(table, (0, 1), value=1).to(dtype).to(device)


@dataclass(frozen=True, eq=False)
class Prediction:
    """The distribution of the outputs and the targets at some inputs.

    `mean` is the network's output, and `deviations` holds K draws from the Laplace posterior of the
    change in it. The predictive rule makes everything else from those.

    Everything here is differentiable in the inputs. Quantities without a closed form are averages
    over seeded recombinations of the K draws, which are the same functions in every call.
    """

    mean: Tensor  # the network's own output, or a Gaussian process's posterior mean
    deviations: Tensor  # (K, *mean.shape)
    likelihood: Likelihood
    temperature: float = 1.0  # divides logits, or multiplies the noise's variance
    # Where a model can compute the variance, so that it need not be estimated from the draws.
    known_variance: Tensor | None = None
    rule: Rule = field(default_factory=Rule)  # what the targets' distribution averages over
    gap: Tensor | None = None  # the linear model's outputs less `mean` and `shift`
    # The held-out examples' conformal scores, if `calibrate` found them for this very posterior.
    held_out_scores: Tensor | None = None
    n_draws: int = N_DRAWS
    decision_scores: Mapping[str, Tensor] = field(default_factory=dict)  # their other scores
    features: Tensor | None = None  # (examples, features), where `unfamiliar` uses them
    shift: Tensor | None = None  # what updates have taught beyond `mean`
    columns: Columns = None  # of the fit's targets, by which a frame of targets is matched

    def __repr__(self) -> str:
        return f"Prediction({len(self.deviations)} samples of shape {tuple(self.mean.shape)})"

    def __len__(self) -> int:
        return len(self.mean)

    def __getitem__(self, index: Any) -> "Prediction":
        """Return the prediction for some of the examples."""
        if isinstance(index, int) or getattr(index, "ndim", None) == 0:
            index = [int(index)]
        return self._mapped(lambda name, x: x[:, index] if name == "deviations" else x[index])

    def _mapped(self, change: Callable[[str, Tensor], Tensor]) -> "Prediction":
        """Return this prediction with a change to each tensor that has an axis of examples."""
        held = {name: getattr(self, name) for name in _BY_EXAMPLE}
        new: dict[str, Any] = {name: change(name, x) for name, x in held.items() if x is not None}
        return replace(self, **new)

    def to(self, device: torch.device | str) -> "Prediction":
        """Return this prediction on another device."""
        return self._mapped(lambda _, x: x.to(device))

    @staticmethod
    def joined(parts: Sequence["Prediction"]) -> "Prediction":
        """Return one posterior's predictions for several batches as one."""
        if len(shapes := {part.mean.shape[1:] for part in parts}) > 1:
            raise ValueError(
                f"The batches' outputs have the shapes {sorted(map(tuple, shapes))}, which do not "
                "join. Pad all the examples to one size, or predict one batch at a time."
            )
        if len(parts) == 1:
            return parts[0]
        lacks = any(part.features is None for part in parts)
        return (replace(parts[0], features=None) if lacks else parts[0])._mapped(
            lambda name, _: torch.cat([getattr(p, name) for p in parts], int(name == "deviations"))
        )

    @staticmethod
    def transformed(predict: Callable[..., "Prediction"], *inputs: Tensor) -> "Prediction":
        """Return predict(*inputs) for tensors that a transform of torch.func has wrapped."""
        templates: list[Prediction] = []

        def examples_first(name: str, values: Tensor) -> Tensor:
            return values.transpose(0, 1) if name == "deviations" else values

        def run(*plain: Tensor) -> list[Tensor]:
            found = predict(*plain)._mapped(examples_first)
            templates[:] = [found]
            return [x for name in _BY_EXAMPLE if (x := getattr(found, name)) is not None]

        flat = iter(transforms.by_example(run, *inputs))
        return templates.pop()._mapped(lambda name, _: examples_first(name, next(flat)))

    def adjusted(self, temperature: float = 1.0, spread: float = 1.0) -> "Prediction":
        """Return this prediction with its temperature and its deviations multiplied by these."""
        return replace(
            self if temperature == spread == 1 else self.with_held_out(HeldOut()),
            deviations=self.deviations * spread,
            temperature=self.temperature * temperature,
            known_variance=None if self.known_variance is None else self.known_variance * spread**2,
            rule=self.rule.spread(spread),
        )

    @property
    def held_out(self) -> HeldOut:
        """What the decisions' thresholds come from."""
        own = {} if self.held_out_scores is None else {"conformal": self.held_out_scores}
        return HeldOut({**self.decision_scores, **own})

    def with_held_out(self, held_out: HeldOut) -> "Prediction":
        scores = dict(held_out.scores)
        return replace(self, held_out_scores=scores.pop("conformal", None), decision_scores=scores)

    def plain(self) -> "Prediction":
        """Return the network's own prediction, with no uncertainty in the weights."""
        return Prediction(
            self.mean, torch.zeros_like(self.mean)[None], self.likelihood, columns=self.columns
        )

    @property
    def samples(self) -> Tensor:
        """Draws of the outputs without the noise, (K, *mean.shape). Each is one function.

        For real targets they have the distribution that `interval` adds the noise to. A
        classifier's are `mean + deviations`.
        """
        if self.likelihood.classifies:
            return self.mean + self.deviations
        deviations = self.predictive_deviations
        scales = student.scales(len(deviations), self.dof, deviations)
        return self.centre + along(scales, -deviations.ndim) * deviations

    @property
    def centre(self) -> Tensor:
        """The middle of the outputs' distribution: `mean`, as `update` and `calibrate` move it."""
        return self.mean + self._offset()

    def _offset(self) -> Tensor:
        blended = torch.zeros_like(self.mean) if self.gap is None else self.rule.blend * self.gap
        return blended if self.shift is None else blended + self.shift

    @property
    def dof(self) -> float | None:
        """The degrees of freedom of a regression's Student's t, or None if it is normal."""
        return self.rule.dof

    @property
    def variance(self) -> Tensor:
        """The Laplace posterior's variance of the outputs, which is that of `deviations`."""
        if self.known_variance is not None:
            return self.known_variance
        return self.deviations.square().mean(0)

    @property
    def predictive_variance(self) -> Tensor:
        """The model's uncertainty under the predictive rule: a regression's `samples` have it."""
        rule = self.rule
        if rule.dof is not None:  # in closed form, which `calibrate` can afford many trials of
            disagreement = 0 if self.gap is None else rule.disagreement * self.gap.square()
            return rule.width**2 * self.variance + disagreement
        ruled = self.predictive_deviations
        return self.variance if ruled is self.deviations else ruled.square().mean(0)

    @property
    def predictive_deviations(self) -> Tensor:
        """K normal draws around `centre` with that variance."""
        return self.rule.deviations(self.mean, self.gap, self.deviations, self.likelihood)

    @property
    def distribution(self) -> TargetDistribution:
        """The targets' distribution. Each one keeps what it has computed."""
        return self.likelihood.distribution(self)

    @property
    def probs(self) -> Tensor:
        """The predictive probabilities, shaped like `mean`."""
        return self.distribution.probs

    @property
    def noise_variance(self) -> Tensor:
        """The variance of the targets that no amount of data would remove."""
        return self.distribution.noise_variance

    @property
    def total_variance(self) -> Tensor:
        """The variance of the targets: the model's uncertainty plus the noise."""
        return self.distribution.total_variance

    @property
    def entropy(self) -> Tensor:
        """The entropy of each target's predictive distribution, in nats."""
        return self.distribution.entropy

    @property
    def noise_entropy(self) -> Tensor:
        """The entropy that would remain if the weights were known."""
        return self.distribution.noise_entropy

    @property
    def mutual_information(self) -> Tensor:
        """What each target would tell about the weights: `entropy` less `noise_entropy`."""
        return self.distribution.mutual_information

    def log_prob(self, targets: Any) -> Tensor:
        """Return the predictive log-probability of each target, shaped like `targets`.

        A soft label over classes gets one number, the mean for labels drawn from it. A prompt's
        virtual tokens keep their positions, with zeros.
        """
        targets = as_tensor(targets, self.columns)
        values = self.distribution.log_prob(self.likelihood.align(self.mean, targets))
        return values.reshape(targets.shape) if values.numel() == targets.numel() else values

    def log_prob_by_draw(self, targets: Any) -> Tensor:
        """Return each example's log-likelihood under each recombined draw, (examples, draws).

        Sum over examples and take the log of the mean over draws for their joint probability.
        """
        aligned, table = self.likelihood.align(self.mean, as_tensor(targets, self.columns)), []
        for rows, part in self.parts():
            pairs = zip(part.draws(), part._temperatures(aligned.ndim), strict=False)
            chunks = (self.likelihood.log_prob(d, aligned[rows], t) for d, t in pairs)
            table.append(torch.cat([c.reshape(len(c), len(part), -1).sum(2) for c in chunks]).T)
        return torch.cat(table)

    def _temperatures(self, ndim: int) -> Iterable[Any]:
        """Return one for each chunk of draws. The scale that makes a t is also the noise's."""
        if self.dof is None:
            return repeat(self.temperature)
        sizes = list(map(len, self.tables()))
        squares = student.scales(sum(sizes), self.dof, self.mean).square()
        return along(self.temperature * squares, -1 - ndim).split(sizes)

    def interval(
        self, level: float = 0.9, conformal: bool = False, *, simultaneous: bool = False
    ) -> tuple[Tensor, Tensor]:
        """Return the central interval of the targets, noise included, or of class probabilities.

        Args:
            level: The probability with which it holds the target.
            conformal: Whether to take its width from `calibrate`'s held-out examples. It then holds
                a new target with probability at least `level`, whatever the model.
            simultaneous: Whether it is to hold all of an example's targets at once, such as a whole
                curve, and not each on its own.

        >>> x, model = torch.randn(90, 1), nn.Linear(1, 1)
        >>> y = model(x).detach() + torch.randn(90, 1)
        >>> posterior = linlap.fit(model, (x[:40], y[:40]), "regression", progress=False)
        >>> prediction = posterior.calibrate((x[40:], y[40:])).predict(x[:2])
        >>> [end.shape for end in prediction.interval(0.9, conformal=True)]
        [torch.Size([2, 1]), torch.Size([2, 1])]
        """
        check_rate("level", level, 0.9)
        targets = self.distribution
        if conformal:
            return targets.conformal_interval(self.held_out.conformal(level, simultaneous))
        if simultaneous:
            return targets.band(level, self.decision_scores.get("bands"))
        return targets.interval(level)

    def sets(self, level: float = 0.9, by_class: bool = False) -> Tensor:
        """Return which classes are in each conformal set, shaped like `probs`.

        After `calibrate`, a new example's set holds its class, or with "binary" all its true
        labels, with probability at least `level`. A single-label classifier's set always holds the
        likeliest class.

        Args:
            level: The probability with which a set holds the truth.
            by_class: Whether that is to hold for the examples of each class separately, and not
                only on average. With "binary" it then holds for each label that is true.

        >>> x, y = torch.randn(200, 2), torch.arange(200) % 3
        >>> model, held_out = nn.Linear(2, 3), (x[100:], y[100:])
        >>> posterior = linlap.fit(model, (x[:100], y[:100]), "classification", prior_precision=1)
        >>> posterior.calibrate(held_out).predict(x[:5]).sets(0.9).shape
        torch.Size([5, 3])
        """
        held = self.held_out
        return self.distribution.sets(held.by_class(level) if by_class else held.conformal(level))

    def accepted(self, error: float = 0.05) -> Tensor:
        """Return which inputs to answer with their likeliest class, after a labelled `calibrate`.

        With 90% confidence, at most the share `error` of the accepted answers is wrong. If the
        held-out examples cannot show that for any threshold, nothing is accepted, and it warns.

        Args:
            error: The share of wrong answers that can be borne. With "binary", an answer is wrong
                if any of the example's labels is.

        Returns:
            A bool for each example, or for each token or pixel where those have a class each.

        >>> x, model = 9 * torch.randn(400, 2), nn.Linear(2, 3)
        >>> y = torch.distributions.Categorical(logits=model(x)).sample()
        >>> posterior = linlap.fit(model, (x[:100], y[:100]), "classification", progress=False)
        >>> posterior.calibrate((x[100:], y[100:])).predict(x[:5]).accepted(error=0.1).shape
        torch.Size([5])
        """
        confidence, threshold = self.distribution.confidence, self.held_out.confidence(error)
        warn_if_nothing_is_accepted(threshold, error)
        return confidence > threshold.to(confidence)

    def unfamiliar(self, false_alarms: float = 0.05) -> Tensor:
        """Return which inputs are unlike the held-out ones. It needs `calibrate`, but no labels.

        The score adds a distance in the network's features to the prediction's own uncertainty.

        Args:
            false_alarms: An input like the held-out ones is flagged with at most this probability.

        Returns:
            A bool for each example, or for each token or pixel where those have a class each.

        >>> x, model = torch.randn(140, 1), nn.Linear(1, 1)
        >>> y = model(x).detach() + torch.randn(140, 1)
        >>> posterior = linlap.fit(model, (x[:40], y[:40]), "regression", progress=False)
        >>> posterior.calibrate((x[40:], y[40:])).predict(torch.tensor([[0.0], [9.0]])).unfamiliar()
        tensor([False,  True])
        """
        threshold = self.held_out.novelty(false_alarms)
        novelty = ood.score(self.distribution, self.held_out.scores)
        return novelty > threshold.to(novelty)

    def conformal_scores(self, targets: Any, key: int = 0) -> Tensor | None:
        """Return what `held_out_scores` holds for these examples, if the likelihood has a way."""
        aligned = self.likelihood.align(self.mean, as_tensor(targets, self.columns))
        return self.distribution.held_out_scores(aligned, key).get("conformal")

    def parts(self) -> Iterator[tuple[slice, "Prediction"]]:
        """Yield a few examples at a time: as many as have all their draws fit in the cache."""
        step = max(1, CHUNK // len(self.table()) // self.mean[0].numel())
        for start in range(0, len(self), step):
            yield slice(start, start + step), self[start : start + step]

    def draws(self) -> Iterator[Tensor]:
        """Yield the recombined draws of the outputs, a few at a time: (draws, *mean.shape)."""
        basis = self.basis()
        combine = full_precision()(torch.tensordot)
        return (combine(rows, basis, dims=1) for rows in self.tables())

    def tables(self) -> Sequence[Tensor]:
        """Return `table` in chunks of a few draws."""
        return self.table().split(max(1, CHUNK // max(1, self.mean.numel())))

    def basis(self) -> Tensor:
        """Return what `table` combines into the draws, (terms, *mean.shape)."""
        if self.deviations.shape[0] == 1:  # only `plain` has a single sample
            return self.mean[None]
        deviations = self.predictive_deviations[:_MOST_SAMPLES]
        mean = self.mean
        if self.rule.offsets is not None:
            mean = mean + along(mean.new_tensor(self.rule.offsets), self.likelihood.channels)
        return torch.cat([deviations, self._offset()[None], mean[None]])

    def table(self) -> Tensor:
        """Return the coefficients of `basis` in each draw, (draws, terms)."""
        like = self.deviations
        if len(like) == 1:
            return like.new_ones(1, 1)
        draws = _FEW_DRAWS if self.likelihood.is_large else self.n_draws
        sizes = min(len(like), _MOST_SAMPLES), draws, self.rule.plain
        table = transforms.constant(partial(_table, *sizes, like.dtype, like.device))
        if self.dof is None:
            return table
        scales = student.scales(len(table), self.dof, table)[:, None]
        return torch.cat([scales * table[:, :-2], table[:, -2:]], dim=1)
