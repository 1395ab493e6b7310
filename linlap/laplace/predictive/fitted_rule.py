"""The predictive rule that a fit chooses from its training data."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from linlap.calibration import softening
from linlap.calibration.softening import Baseline
from linlap.laplace.model.examples import Examples
from linlap.laplace.model.training_set import TrainingSet
from linlap.laplace.predictive import midpoints
from linlap.likelihoods import Likelihood
from linlap.network.autograd import failure_reason
from linlap.network.pytree import Inputs
from linlap.prediction import Prediction
from linlap.rule import MOST_DOF, Rule, logit_variance
from linlap.runtime import seeding

# What `_guarded` looks at. On ResNet-20 that costs as much as 15,000 images do in a forward pass.
# The midpoints take as many samples.
_EXAMPLES, _SAMPLES = 512, 16
_NUMBERS, _AT_ONCE = 2**28, 2**24  # in the outputs for those, in all and at one time
# By how much a sample may raise a label's training loss: in nats, or as a share of that loss if
# that is more. Networks whose samples raise it by less have predicted best at the full width.
_BEARABLE_RISE, _BEARABLE_SHARE = 0.03, 0.25
_SAY = 0.3  # of the linear model in the mean logits. At a half, calibrated networks begin to lose.
_FEW_LABELS = 10  # of the rarest class, at which that say is halved
# The mean of a log-normal rate or variance grows exponentially with the variance of its logarithm,
# far past anything that the data allows. At this one it is 1.65 times the network's.
_CEILING = 1.0
_FEWEST_DOF = 4.0  # at which the kurtosis becomes infinite
_TAILS_BY_LEVERAGE = 0.5  # what a mean leverage of one adds to one over the degrees of freedom
_RESIDUALS = 2**14  # that show the kurtosis


@dataclass(frozen=True, eq=False)
class FittedRule:
    """A rule, and its linear model: h = f + J (mode - learnt), or J mode with nothing `learnt`."""

    rule: Rule = field(default_factory=Rule)
    mode: Tensor | None = None
    learnt: Tensor | None = None
    consults: bool = False  # whether predictions compute h
    temperature: float = 1.0
    baseline: Baseline | None = None  # from which a classifier's rule is softened
    estimated: bool = False  # whether midpoints have shown the error on new inputs
    shift: Tensor | None = None  # of the weights, by which updates have moved a regression's centre

    @property
    def extra_vectors(self) -> int:
        return self.consults + (self.shift is not None)

    def vectors(self, samples: Tensor) -> Tensor:
        """Return the samples, then any shift, and then the vector for h if predictions need it."""
        extra = [] if self.shift is None else [self.shift[None]]
        if self.mode is not None and self.consults:
            extra.append((self.mode - (0 if self.learnt is None else self.learnt))[None])
        return torch.cat([samples, *extra]) if extra else samples

    def prediction(self, outputs: Tensor, products: Tensor, likelihood: Likelihood) -> Prediction:
        """Return the default prediction, from f and J `vectors`."""
        gap = shift = None
        if self.consults:
            gap = products[-1] - outputs if self.learnt is None else products[-1]
            products = products[:-1]
        if self.shift is not None:
            products, shift = products[:-1], likelihood.shift_from(products[-1])
            gap = None if gap is None else gap - shift
        return Prediction(
            outputs, products, likelihood, self.temperature, rule=self.rule, gap=gap, shift=shift
        )


def baseline_of(data: TrainingSet, rule: Rule) -> Baseline | None:
    """Return what softening starts from. Without labels, nothing says which tokens count."""
    softens = data.likelihood.classifies and len(data.jacobian.output_shape) <= 1
    return Baseline(rule, data.totals.error, data.totals.doubt) if softens else None


def choose(
    data: TrainingSet, samples: Tensor, mode: Tensor | None, gamma: float, seed: int
) -> FittedRule:
    """Pick the rule from the training set, on which the effective dimension is `gamma`."""
    likelihood = data.likelihood
    # A linear model with no origin need not be able to express the network.
    consults = mode is not None and data.learnt is not None and not likelihood.is_large
    if likelihood.classifies:
        width, reach = _guarded(data, samples[:_SAMPLES], seed)
        # The linear model knows only this data, and the network may know classes that it lacks.
        say = consults * _SAY * data.totals.rarest_class / (data.totals.rarest_class + _FEW_LABELS)
        rule = Rule(say, reach=reach).widened(width)
    elif likelihood.has_noise and not data.likelihood.has_operator:
        dof, factor = _dof_and_factor(data, gamma)
        rule = Rule(width=factor**0.5, disagreement=factor * consults, dof=dof)
        return FittedRule(rule, mode, data.learnt, consults, temperature=factor)
    else:
        rule, consults = Rule(ceiling=None if likelihood.has_noise else _CEILING), False
    fitted = FittedRule(rule, mode, data.learnt, consults, baseline=baseline_of(data, rule))
    return _softened(fitted, data, samples[:_SAMPLES], seed)


def products(data: TrainingSet, n_samples: int) -> int:
    """Return at most how many times `choose` takes J v for one example of a classifier."""
    examples = min(_EXAMPLES, data.n_examples) + min(midpoints.WANTED, data.n_examples)
    return examples * min(_SAMPLES, n_samples)


def _softened(fitted: FittedRule, data: TrainingSet, samples: Tensor, seed: int) -> FittedRule:
    """Soften a classifier's rule to the error that midpoints of its training examples foretell."""
    if (baseline := fitted.baseline) is None:
        return fitted
    likelihood, jacobian = data.likelihood, data.jacobian
    room = _AT_ONCE // (len(samples) * jacobian.output_shape.numel())
    batches = midpoints.midpoints(data, room, seed)
    seen: list[tuple[Inputs, Tensor, Tensor]] = []

    def accepts_them() -> bool:
        for inputs, targets in batches:
            inputs, outputs = data.own_jacobian.features(jacobian.network.prepare(inputs))
            seen.append((inputs, outputs, likelihood.align(outputs, targets)))
        return all(outputs.isfinite().all() for _, outputs, _ in seen)

    if not batches or failure_reason(accepts_them):
        return fitted
    doubts = torch.cat([softening.doubts(likelihood, f) for _, f, _ in seen])
    answers = torch.cat([softening.answers(likelihood, f) for _, f, _ in seen])
    labels = torch.cat([likelihood.labels(y) for _, _, y in seen])
    doubt, error = float(doubts.double().mean()), baseline.estimate(doubts, answers != labels)
    # Midpoints of embeddings, or of a table's rows, are often easier than the examples themselves.
    if doubt <= baseline.doubt or midpoints.change_class(answers, labels):
        return fitted
    fitted = replace(fitted, estimated=True)
    if error <= doubt:  # which spares the samples' products
        return fitted
    vectors = fitted.vectors(samples)
    found = [fitted.prediction(f, jacobian.jvp(x, vectors), likelihood) for x, f, _ in seen]
    rule, temperature = baseline.softened(found, error)
    return replace(fitted, rule=rule, temperature=temperature)


def _guarded(data: TrainingSet, samples: Tensor, seed: int) -> tuple[float, float]:
    """Return the width that the training loss bears, and the logits' largest variance on it.

    Where the softmax is saturated, nothing in Laplace's quadratic holds the logits. A sample then
    raises the true loss by many times what the quadratic says.
    """
    likelihood = data.likelihood
    loss = rise = total = reach = 0.0
    labels = 0
    for batch in _some_batches(data, len(samples), seed):
        deviations, counts = data.jacobian.jvp(batch.inputs, samples), batch.counts().double()
        log_probs = likelihood.to_classes(batch.outputs).flatten(0, -2).double().log_softmax(-1)
        weight = counts.sum(-1)
        for move in likelihood.to_classes(deviations).flatten(1, -2):
            # The labels' own terms cancel between a sample and its opposite.
            both = (log_probs + move).logsumexp(-1) + (log_probs - move).logsumexp(-1)
            rise += float(both @ weight) / (2 * len(samples))
        loss -= float((counts * log_probs).sum())
        total, labels = total + float(weight.sum()), labels + int((weight > 0).sum())
        variance = logit_variance(deviations, likelihood).flatten()
        reach = max(reach, float((variance * (weight > 0)).max()))
    bearable = max(_BEARABLE_RISE * total, _BEARABLE_SHARE * loss)
    # The largest of a few falls short of what ordinary inputs reach, by about their number's root.
    few = _EXAMPLES / min(_EXAMPLES, max(labels, 1))
    return bearable / rise if rise > bearable else 1.0, reach * few**0.5


def _some_batches(data: TrainingSet, n_vectors: int, seed: int) -> Iterator[Examples]:
    """Yield some of the examples that count."""
    each = n_vectors * data.jacobian.output_shape.numel()
    wanted = max(1, min(_EXAMPLES, _NUMBERS // each))
    for whole in data.read(seeding.permutation(data.n_batches, seed, "predictive")):
        counted = whole.counts().reshape(len(whole.outputs), -1).any(1).nonzero()[:wanted, 0]
        if len(counted):
            yield from whole.take(counted).split(max(1, _AT_ONCE // each))
        if (wanted := wanted - len(counted)) <= 0:
            return


def _dof_and_factor(data: TrainingSet, gamma: float) -> tuple[float, float]:
    """Return a regression's degrees of freedom, and its variance's factor, from 1 to 2.

    The features were learnt from the very data that the posterior counts as evidence. That hides
    the more of the errors, the larger the share of the targets that the weights can absorb. The
    forms and the constants here did best on 54 small networks.
    """
    parameters = data.jacobian.network.module.named_parameters()
    others = sum(x.numel() for name, x in parameters if name not in data.last)
    if others <= data.jacobian.output_shape.numel():  # only biases, so Laplace's posterior is exact
        return MOST_DOF, 1.0
    leverage, excess = min(1.0, gamma / float(data.totals.rows.sum())), _excess_kurtosis(data)
    # A t with that excess has 4 + 6 / excess degrees of freedom.
    tails = excess / (4 * excess + 6) + _TAILS_BY_LEVERAGE * leverage
    dof = 1 / min(max(tails, 1 / MOST_DOF), 1 / _FEWEST_DOF)
    return dof, 1 + _FEWEST_DOF / dof * leverage**0.5


def _excess_kurtosis(data: TrainingSet) -> float:
    """Return that of the network's errors on its training data, each output in its own unit."""
    variances, squares = data.totals.squared_residual / data.totals.rows, []
    for batch in data.read(seeding.permutation(data.n_batches, "tails")):
        values = batch.residual()[0].double().square() / batch.by_direction(variances)
        squares.append(values[(batch.curvature.weights > 0) & values.isfinite()])
        if sum(map(len, squares)) >= _RESIDUALS:
            break
    found = torch.cat(squares)
    return max(0.0, float((found.square().mean() / found.mean().square()).nan_to_num()) - 3)
