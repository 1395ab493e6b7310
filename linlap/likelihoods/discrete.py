"""Class labels, from logits."""

import math
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor

from linlap.likelihoods import conformal
from linlap.likelihoods.base import Belief, TargetDistribution, WithMissing
from linlap.likelihoods.curvature import Curvature, DiagonalCurvature
from linlap.likelihoods.softmax import SoftmaxCurvature
from linlap.likelihoods.targets import as_weights, match_shape, refuse
from linlap.runtime import seeding
from linlap.runtime.precision import TINY, full_precision

_SUM_TOLERANCE = 0.01  # soft labels that were kept in bfloat16 miss one by up to 0.004
# In `novelty`. Of ten scores on seven small networks, with unseen classes and with other images,
# this had the best mean AUROC. A weight of one, or the information alone, is within 0.004 of it.
_INFORMATION_WEIGHT = 2.0


class Discrete(WithMissing):
    """A softmax over classes at each position. One logit f stands for the two logits (0, f).

    Aligned targets are integers, one for each position, or soft labels laid out like the outputs.
    Weights for the classes shape the training loss, and so the posterior, but no probability.
    """

    ignore_index: int

    classifies = True

    @abstractmethod
    def _shares(self, soft: Tensor) -> Tensor:
        """Return soft labels with the classes on a last axis, and zeros where unobserved."""

    @abstractmethod
    def _class_weights(self, outputs: Tensor) -> Tensor | None:
        """Return weights that broadcast to (*positions, classes)."""

    @abstractmethod
    def _factor(self, outputs: Tensor, total: Tensor) -> Curvature:
        """Return the curvature's factor, where the counts at each position sum to `total`."""

    def observed(self, targets: Tensor) -> Tensor:
        if targets.is_floating_point():
            return self._shares(targets).any(-1)
        return targets != self.ignore_index

    def labels(self, targets: Tensor) -> Tensor:
        if targets.is_floating_point():
            return self._shares(targets).argmax(-1)
        return targets.masked_fill(targets == self.ignore_index, 0)

    def of_labels(self, values: Tensor, targets: Tensor) -> Tensor:
        """Return each label's entry of (..., *positions, classes), and 0 where unobserved."""
        if targets.is_floating_point():
            return (values * self._shares(targets)).sum(-1)
        labels = self.labels(targets).expand(values.shape[:-1])
        return values.gather(-1, labels[..., None])[..., 0] * self.observed(targets)

    def log_prob(self, draws: Tensor, targets: Tensor, temperature: float = 1.0) -> Tensor:
        return self.of_labels((self.to_classes(draws) / temperature).log_softmax(-1), targets)

    def label_shares(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return the labels as (*positions, classes), with zeros where they are not observed."""
        if targets.is_floating_point():
            return self._shares(targets)
        shares = outputs.new_zeros(*targets.shape, self.n_classes(outputs.shape[1:]))
        observed = self.observed(targets).to(outputs.dtype)
        return shares.scatter_(-1, self.labels(targets)[..., None], observed[..., None])

    def counts(self, outputs: Tensor, targets: Tensor) -> Tensor:
        shares, weights = self.label_shares(outputs, targets), self._class_weights(outputs)
        return shares if weights is None else shares * weights

    def total_counts(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return the sum of the counts at each position, which multiplies its curvature."""
        observed, weights = self.observed(targets), self._class_weights(outputs)
        if weights is None:
            return observed.to(outputs.dtype)
        return self.of_labels(weights.expand(*observed.shape, -1), targets)

    def curvature(self, outputs: Tensor, targets: Tensor) -> Curvature:
        return self._factor(outputs, self.total_counts(outputs, targets))

    def whiten(self, outputs: Tensor, deviations: Tensor) -> Tensor:
        return self._factor(outputs, outputs.new_ones(())).transpose(deviations)

    def distribution(self, belief: Belief) -> TargetDistribution:
        return ClassDistribution(self, belief)

    def _filled(self, targets: Tensor) -> Tensor:
        """Return the targets with `ignore_index` for each missing one."""
        if not targets.is_floating_point():
            return targets
        self.check_finite(targets)
        return targets.nan_to_num(self.ignore_index)

    def _checked(self, targets: Tensor, classes: int, remedy: str = "") -> Tensor:
        labels = targets.long()
        outside = ((labels < 0) | (labels >= classes)) & (labels != self.ignore_index)
        refuse(
            (labels != targets) | outside,
            targets,
            f"the label {{}} is out of range: the model has {classes} classes, so labels are whole "
            f"numbers from 0 to {classes - 1}{remedy}. Renumber them, or give the likelihood an "
            "ignore_index for unlabelled positions.",
        )
        return labels


class ClassDistribution(TargetDistribution):
    """Classes. A soft label scores what labels drawn from it would score on average."""

    likelihood: Discrete

    def moments(self, draws: Tensor) -> tuple[Tensor, Tensor]:
        raise AttributeError("A target's variance is for regression. Use entropy or noise_entropy.")

    @cached_property
    def summary(self) -> list[Tensor]:
        """The draws' mean probabilities and mean entropy, from one pass that can be traced."""
        return self._means(with_entropy=True)

    @full_precision()
    def _means(self, with_entropy: bool) -> list[Tensor]:
        parts = [self._summarise(part, with_entropy) for _, part in self.belief.parts()]
        return parts[0] if len(parts) == 1 else [torch.cat(x) for x in zip(*parts, strict=True)]

    def _summarise(self, part: Belief, with_entropy: bool) -> list[Tensor]:
        basis, tables = self.likelihood.to_classes(part.basis()) / part.temperature, part.tables()
        count = sum(table.shape[0] for table in tables)
        totals: list[Tensor] = []
        for table in tables:
            # Over a last axis of few classes a softmax is ten times slower, so many draws go there.
            if table.shape[0] > basis.shape[-1] ** 2:
                logits, classes, draws = basis.movedim(0, -1) @ table.T, -2, -1
            else:
                logits, classes, draws = torch.tensordot(table, basis, dims=1), -1, 0
            each = logits.softmax(classes)
            sums = [each.sum(draws)]
            if with_entropy:
                sums.append(-(each * logits.log_softmax(classes)).sum(classes).sum(draws))
            totals = list(map(torch.add, totals, sums)) if totals else sums
        return [total / count for total in totals]

    @cached_property
    def class_probs(self) -> Tensor:
        """The probabilities, with the classes on a last axis. Alone they take half of the time."""
        return (self.summary if "summary" in vars(self) else self._means(with_entropy=False))[0]

    @property
    def probs(self) -> Tensor:
        return self.likelihood.from_classes(self.class_probs)

    @property
    def entropy(self) -> Tensor:
        return _entropy(self.class_probs)

    @property
    def noise_entropy(self) -> Tensor:
        return self.summary[1]

    def log_prob(self, targets: Tensor) -> Tensor:
        if targets.is_floating_point():
            return self.likelihood.of_labels(
                self.class_probs.clamp(min=torch.finfo(targets.dtype).tiny).log(), targets
            )
        return super().log_prob(targets)

    def interval(self, level: float) -> tuple[Tensor, Tensor]:
        """Return the central interval of each class's probability."""
        ends = []
        for _, part in self.belief.parts():
            logits = self.likelihood.to_classes(torch.cat(list(part.draws()))) / part.temperature
            ranked = logits.softmax(-1).sort(dim=0).values
            cut = int(len(ranked) * (1 - level) / 2)
            ends.append(ranked[[cut, -1 - cut]])
        lower, upper = torch.cat(ends, dim=1)
        return self.likelihood.from_classes(lower), self.likelihood.from_classes(upper)

    def scores(self, targets: Tensor) -> dict[str, Tensor]:
        likelihood, probs = self.likelihood, self.class_probs
        confidence, guess = probs.max(-1, keepdim=True)
        chosen = torch.zeros_like(probs).scatter_(-1, guess, 1.0)
        brier = probs.square().sum(-1) - 2 * likelihood.of_labels(probs, targets) + 1
        return {
            "count": likelihood.observed(targets),
            "nll": -self.log_prob(targets),
            "accuracy": likelihood.of_labels(chosen, targets),
            "confidence": confidence[..., 0],
            "brier": brier if likelihood.exclusive else brier / 2,
        }

    def _by_answer(self, values: Tensor) -> Tensor:
        """Put on a last axis the positions of one answer: all of an example's binary labels."""
        return values[..., None] if self.likelihood.exclusive else values[..., None].flatten(1)

    @property
    def confidence(self) -> Tensor:
        """The logarithm of the answer's odds, which float32 resolves where a probability is one."""
        probs = self.class_probs
        others = probs.masked_fill(self._is_top(), 0).sum(-1)
        doubt = self._by_answer(others / probs.amax(-1)).sum(-1)
        return -doubt.clamp(min=torch.finfo(probs.dtype).tiny).log()

    def _is_top(self) -> Tensor:
        probs = self.class_probs
        return probs.argmax(-1, keepdim=True) == torch.arange(probs.shape[-1], device=probs.device)

    @property
    def novelty(self) -> Tensor:
        """The entropy, plus a multiple of the samples' mutual information at their full width.

        The first finds inputs between the classes, and the second those that the network is sure
        of without cause. A rule that narrows the samples would hide most of the second.
        """
        return self._by_answer(self.entropy + _INFORMATION_WEIGHT * self.full_information).mean(-1)

    @property
    def full_information(self) -> Tensor:
        """The samples' mutual information at their full width."""
        return torch.cat([self._information(part) for _, part in self.belief.parts()])

    def _information(self, part: Belief) -> Tensor:
        both = torch.cat([part.mean + part.deviations, part.mean - part.deviations])
        each = self.likelihood.to_classes(both).softmax(-1)
        return _entropy(each.mean(0)) - _entropy(each).mean(0)

    def held_out_scores(self, targets: Tensor, key: int) -> dict[str, Tensor]:
        """The conformal score is minus the true class's probability: its sets are the smallest.

        The likeliest class is in every set, so it has the least score. A soft label stands for a
        label drawn from it. Of several true labels, the worst counts.
        """
        likelihood, probs = self.likelihood, self.class_probs
        shares = likelihood.label_shares(self.belief.mean, targets)
        uniform = torch.special.ndtr(seeding.normal(shares.shape[:-1], probs, "labels", key))
        passed = shares.cumsum(-1)[..., :-1] < uniform[..., None].clamp(min=TINY)
        labels, observed = passed.sum(-1), likelihood.observed(targets)
        scores = -probs.gather(-1, labels[..., None])[..., 0]
        wrong = observed & (labels != probs.argmax(-1))
        if likelihood.exclusive:
            columns = labels, scores.where(wrong, -1.0), self.confidence, wrong
            # The same lottery picks the same position for each column.
            drawn = (x.to(probs).where(observed, math.nan) for x in columns)
            table = torch.cat([conformal.one_of_each(x, key) for x in drawn], 1).cpu()
            table = table[~table[:, 0].isnan()]
            names = {"classes": (0, 2), "conformal": (1, 2), "answers": (2, 4)}
            found = {name: table[:, slice(*ends)] for name, ends in names.items()}
            return found | {"counts": table[:, 0].long().bincount(minlength=probs.shape[-1])[None]}
        true, scores = self._by_answer(observed & (labels == 1)), self._by_answer(scores)
        answers = torch.stack([self.confidence, self._by_answer(wrong).any(1).to(probs)], 1)
        found = {
            # An example with no true label, which any set covers, gets the least score.
            "conformal": scores.where(true, -1.0).amax(1, keepdim=True),
            "answers": answers.cpu()[self._by_answer(observed).any(1).cpu()],
        }
        if labels.ndim <= 2:
            true, scores = true.cpu(), scores.cpu()
            found["classes"] = torch.stack([true.nonzero()[:, 1].to(scores), scores[true]], 1)
            found["counts"] = true.sum(0, keepdim=True)
        return found

    def conformal_interval(self, threshold: Tensor) -> tuple[Tensor, Tensor]:
        raise AttributeError("A conformal interval is for real targets. Use sets(level).")

    def conformal_results(self, threshold: Tensor, targets: Tensor) -> dict[str, Tensor]:
        likelihood, sets = self.likelihood, self.sets(threshold)
        if likelihood.exclusive:
            members = likelihood.to_classes(sets).to(self.class_probs)
            return {"coverage": likelihood.of_labels(members, targets), "size": members.sum(-1)}
        missed = likelihood.label_shares(self.belief.mean, targets)[..., 1] * ~sets
        whole = [(1 - missed).reshape(len(sets), -1).prod(1), sets.reshape(len(sets), -1).sum(1)]
        coverage, size = (x.view(-1, *[1] * (sets.ndim - 1)).expand_as(sets) for x in whole)
        return {"coverage": coverage, "size": size}

    def sets(self, threshold: Tensor) -> Tensor:
        likelihood, least = self.likelihood, -threshold.to(self.class_probs)
        if not likelihood.exclusive:
            return self.probs >= least
        return likelihood.from_classes((self.class_probs >= least) | self._is_top())

    def wrong(self, targets: Tensor) -> Tensor:
        """Return the chance that each answer is wrong, shaped like `confidence`."""
        right = self.likelihood.of_labels(self._is_top().to(self.class_probs), targets)
        return 1 - self._by_answer(right.where(self.likelihood.observed(targets), 1)).prod(-1)

    def columns(self, level: float) -> dict[str, Tensor]:
        return {
            "probability": self.class_probs.amax(-1) if self.likelihood.exclusive else self.probs,
            "entropy": self.entropy,
            "mutual_information": self.mutual_information,
        }


def _entropy(probs: Tensor) -> Tensor:
    return -(probs * probs.clamp(min=torch.finfo(probs.dtype).tiny).log()).sum(-1)


def _unnormalised(soft: Tensor, axis: int) -> Tensor:
    return (soft.sum(axis, dtype=torch.float32) - 1).abs() > _SUM_TOLERANCE


@dataclass(frozen=True, repr=False)
class Categorical(Discrete):
    """One class for each example, token or pixel: its index, or a probability for each class.

    `class_axis` is the outputs' axis of classes, found from the targets' shape if left out.
    Labels equal to `ignore_index` do not count, nor does NaN with `missing="ignore"`.
    `class_weight` is the `weight` of torch's `cross_entropy`. As there, only its ratios count: a
    fit scales it to a mean of one over the training labels.

    >>> likelihood = linlap.likelihoods.Categorical(class_weight=[1.0, 5.0])
    >>> likelihood.counts(torch.zeros(2, 2), torch.tensor([0, 1])).tolist()
    [[1.0, 0.0], [0.0, 5.0]]
    """

    class_axis: int | None = None
    ignore_index: int = -100
    class_weight: Sequence[float] | Tensor | None = field(default=None, kw_only=True)
    missing: str = field(default="refuse", kw_only=True)

    exclusive = True

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "class_weight", as_weights("class_weight", self.class_weight))

    def bind(self, outputs: Tensor, targets: Tensor) -> "Categorical":
        axis = self._find_axis(outputs, targets) if self.class_axis is None else self.class_axis
        axis = axis - outputs.ndim if axis >= 0 else axis
        if not -outputs.ndim < axis < 0 or outputs.shape[axis] < 2:
            raise ValueError(
                f"Classification needs an axis of two or more classes after the batch axis, but "
                f"the outputs have shape {tuple(outputs.shape)}. For one logit, use 'binary'; "
                "otherwise check class_axis."
            )
        if self.class_weight is not None and len(self.class_weight) != outputs.shape[axis]:
            raise ValueError(
                f"class_weight has {len(self.class_weight)} entries, but the model has "
                f"{outputs.shape[axis]} classes. Give one for each class."
            )
        # Counted from the end, the axis is the same for outputs and for stacks of draws.
        return replace(self, class_axis=axis)

    @staticmethod
    def _find_axis(outputs: Tensor, targets: Tensor) -> int:
        shape = outputs.shape
        wanted = [size for size in targets.shape[1:] if size != 1]
        fits = [
            axis
            for axis in sorted({1, outputs.ndim - 1})
            if [size for size in shape[1:axis] + shape[axis + 1 :] if size != 1] == wanted
        ]
        if outputs.ndim > 2 and targets.shape == shape:  # soft labels
            fits = [
                axis for axis in (1, outputs.ndim - 1) if not _unnormalised(targets, axis).any()
            ]
        if outputs.ndim > 2 and len(fits) == 2 and min(shape[1], shape[-1]) > 1:
            raise ValueError(
                f"Outputs of shape {tuple(shape)} could have their classes on axis 1 or on the "
                "last axis. Pass linlap.likelihoods.Categorical(class_axis=...)."
            )
        return max(fits, key=lambda axis: shape[axis]) if outputs.ndim > 2 and fits else -1

    @property
    def channels(self) -> int | None:
        return self.class_axis

    def to_classes(self, outputs: Tensor) -> Tensor:
        return outputs.movedim(self.class_axis or -1, -1)

    def from_classes(self, values: Tensor) -> Tensor:
        return values.movedim(-1, self.class_axis or -1)

    def align(self, outputs: Tensor, targets: Tensor) -> Tensor:
        *positions, classes = self.to_classes(outputs).shape
        if targets.shape != outputs.shape:
            targets = match_shape(targets, tuple(positions), outputs)
            return self._checked(self._filled(targets), classes)
        targets = targets.to(outputs)
        self.check_finite(targets)
        shares = self.to_classes(targets)
        remedy = "Give a probability for each class or its index, or use 'binary' for multi-label."
        refuse(shares < 0, shares, f"the soft label holds {{}}, which is negative. {remedy}")
        fault = f"the soft label sums to {{}}, and not to one. {remedy}"
        refuse(_unnormalised(shares, -1), shares.sum(-1), fault)
        return self.from_classes(shares / shares.sum(-1, keepdim=True))

    def _shares(self, soft: Tensor) -> Tensor:
        return self.to_classes(soft).nan_to_num()

    def _class_weights(self, outputs: Tensor) -> Tensor | None:
        return None if self.class_weight is None else outputs.new_tensor(self.class_weight)

    def with_class_weights_over(self, divisor: float) -> "Categorical":
        if self.class_weight is None:
            return self
        return replace(self, class_weight=[weight / divisor for weight in self.class_weight])

    def _factor(self, outputs: Tensor, total: Tensor) -> Curvature:
        return SoftmaxCurvature(self, outputs, total)

    def squashed(self, outputs: Tensor, moved: Iterable[Tensor]) -> bool:
        sums = self.to_classes(outputs).sum(-1)
        return bool(outputs.min() >= 0 and ((sums - 1).abs() < 1e-3).all())


@dataclass(frozen=True, repr=False)
class Bernoulli(Discrete):
    """A yes or no for each logit, or the probability of a yes: binary and multi-label targets.

    Targets equal to `ignore_index` do not count, nor does NaN with `missing="ignore"`.
    `pos_weight` weighs a yes, as in torch's `binary_cross_entropy_with_logits`: one number, or
    one for each entry of the last axis.

    >>> likelihood = linlap.likelihoods.Bernoulli(missing="ignore")
    >>> likelihood.align(torch.zeros(3), torch.tensor([0.0, torch.nan, 1.0]))
    tensor([   0, -100,    1])
    """

    ignore_index: int = -100
    pos_weight: float | Sequence[float] | Tensor | None = field(default=None, kw_only=True)
    missing: str = field(default="refuse", kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "pos_weight", as_weights("pos_weight", self.pos_weight))

    def bind(self, outputs: Tensor, targets: Tensor) -> "Bernoulli":
        weights = self.pos_weight
        if isinstance(weights, tuple) and len(weights) not in (1, *outputs.shape[1:][-1:]):
            raise ValueError(
                f"pos_weight has {len(weights)} entries, but the outputs have shape "
                f"{tuple(outputs.shape)}. Give one number, or one for each entry of the last axis."
            )
        return self

    def to_classes(self, outputs: Tensor) -> Tensor:
        return torch.stack([torch.zeros_like(outputs), outputs], dim=-1)

    def from_classes(self, values: Tensor) -> Tensor:
        return values[..., 1]

    def align(self, outputs: Tensor, targets: Tensor) -> Tensor:
        targets = self._filled(match_shape(targets, outputs.shape, outputs))
        soft = (targets > 0) & (targets < 1)
        labels = self._checked(targets.masked_fill(soft, 0), 2, ", or probabilities")
        return targets.to(outputs.dtype) if soft.any() else labels

    def _shares(self, soft: Tensor) -> Tensor:
        return torch.stack([1 - soft, soft], dim=-1) * (soft != self.ignore_index)[..., None]

    def _class_weights(self, outputs: Tensor) -> Tensor | None:
        if self.pos_weight is None:
            return None
        weights = outputs.new_tensor(self.pos_weight)
        return torch.stack([torch.ones_like(weights), weights], dim=-1)

    def _factor(self, outputs: Tensor, total: Tensor) -> Curvature:
        variance = outputs.sigmoid() * (-outputs).sigmoid()
        return DiagonalCurvature((variance * total).sqrt())

    def squashed(self, outputs: Tensor, moved: Iterable[Tensor]) -> bool:
        # Logits can lie in [0, 1] by chance, but not whatever the weights are.
        def inside(values: Tensor) -> bool:
            return not ((values < 0) | (values > 1)).any()

        return inside(outputs) and all(map(inside, moved))
