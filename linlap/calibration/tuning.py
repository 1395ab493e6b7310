"""What held-out targets add: a point of the predictive rule, and the scores for decisions."""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from scipy.optimize import minimize, minimize_scalar
from torch import Tensor

from linlap import joint
from linlap.arrays import as_tensor
from linlap.calibration import base_rates, softening
from linlap.calibration.softening import Baseline
from linlap.likelihoods.conformal import needed
from linlap.likelihoods.decisions import LEVEL, HeldOut, Scored
from linlap.prediction import Prediction
from linlap.rule import LEAST_DOF, MOST_DOF, Rule
from linlap.runtime import seeding
from linlap.runtime.arguments import check_choice

Labelled = Sequence[tuple[Prediction, Tensor]]
OBJECTIVES = ("nll", "joint")
_RANGE = math.log(100)
# An NLL that only just beats the plain network's on these targets would lose on half of all others.
_MARGIN = 1.5  # standard errors
_SHORTFALL_COST = 30  # for each nat of that margin that is missed: more than any joint score gains
# The deviations of normal priors. Softening logits costs little if it is wrong, and a sample with
# few errors asks for sharpening that is not due. A noise's variance, and the spread, vary more.
_SOFTER, _SHARPER, _OTHER_DEVIATION = 0.5, 0.2, 1.0  # in logarithms
_BLEND_DEVIATION, _WIDTH_DEVIATION = 0.45, 0.25
_TAILS_DEVIATION = 0.1  # in one over the degrees of freedom
_CLEAR = 3.0  # standard errors. Short of that, a regression's centre stays the network's output.
_USUAL_WIDTH = 0.2  # about the best for small networks, which are those with few held-out labels
# A trial's draws. The joint score multiplies up to 40 probabilities, and needs more.
_TRIAL_DRAWS = {"nll": 128, "joint": 512}
# Held-out targets near the data cannot show what the spread is worth far from it, nor single ones
# what it is worth jointly. So narrowing it by a factor of e must gain this share of the loss.
_NARROWING_COST = 0.02
_TYPICAL_LOSS = 0.5  # nats for a real target, whose NLL has no natural zero
# With fewer wrong classes, or fewer real targets, the prior decides about as much as they do.
_FEWEST_ERRORS, _FEWEST_TARGETS = 5, 15


@dataclass(frozen=True, eq=False)
class Calibration:
    temperature: float
    spread: float
    rule: Rule
    # The plain network's best on the same examples, to compare with. It needs their labels.
    plain_temperature: float | None = None
    scores: dict[str, Tensor] | None = None  # as `HeldOut` has them

    def of(self, prediction: Prediction) -> Prediction:
        """Return a prediction from before any calibration, as this one makes it."""
        moved = replace(prediction, rule=self.rule, temperature=1.0)
        return moved.adjusted(self.temperature, self.spread).with_held_out(
            HeldOut(self.scores or {})
        )

    def applied(self, batches: Labelled) -> Labelled:
        return [(self.of(prediction), y) for prediction, y in batches]


def _check_size(batches: Labelled) -> int:
    size = sum(len(prediction) for prediction, _ in batches)
    if size < 2 * max(joint.KAPPAS):
        raise ValueError("Calibration needs at least 10 held-out examples. Pass more data.")
    return size


@torch.no_grad()
def calibrate(batches: Labelled, objective: str = "nll") -> Calibration:
    """Tune on a random half of the examples, and take the decisions' scores from the other."""
    first, second = halves(batches)
    _warn_of_few_labels(first)
    rule = replace(batches[0][0].rule, offsets=base_rates.offsets(first))
    first = [(replace(p, rule=rule), y) for p, y in first]
    tuner = _tune_tails if rule.dof else _tune_spread if rule.reach is None else _tune_rule
    found = tuner(first, objective)
    scores = HeldOut.of(*(_scored(found.applied(half)) for half in (first, second))).scores
    plain = [(prediction.plain(), y) for prediction, y in batches]
    best = minimize_scalar(
        lambda x: float(_losses(Calibration(math.exp(x), 1, Rule()).applied(plain)).mean()),
        bounds=(-_RANGE, _RANGE),
    )
    return replace(found, plain_temperature=math.exp(best.x), scores=dict(scores))


@torch.no_grad()
def calibrate_unlabelled(batches: Labelled, baseline: Baseline | None) -> Calibration:
    """Do what `calibrate` can without labels. The targets only say which positions count.

    With a `baseline`, the rule is softened to the error that is estimated at these inputs.
    """
    first, second = halves(batches)
    predictions, default = [prediction for prediction, _ in first], batches[0][0]
    rule, temperature = default.rule, default.temperature
    if baseline is not None:
        doubts = torch.cat([softening.doubts(p.likelihood, p.mean) for p in predictions])
        rule, temperature = baseline.softened(predictions, baseline.estimate(doubts))
    found = Calibration(temperature, 1.0, rule)
    tuning, kept = ([(p.distribution, y) for p, y in found.applied(x)] for x in (first, second))
    return replace(found, scores=dict(HeldOut.of(tuning, kept, labelled=False).scores))


def halves(batches: Labelled) -> tuple[Labelled, Labelled]:
    """Return the random half that tunes, and the other."""
    size = _check_size(batches)
    ranks = torch.tensor(seeding.permutation(size, "calibration"), device="cpu")
    tuning, labels = ranks < size // 2, _single_labels(batches)
    if labels is not None:
        # Where chance alone would deny some class its threshold, each class is halved.
        by_class = (ranks + size * labels).argsort().argsort() % 2 == 1
        fewest = (
            labels[~x].bincount(minlength=int(labels.max()) + 1).min() for x in (tuning, by_class)
        )
        tuning = by_class if next(fewest) < needed(LEVEL) <= next(fewest) else tuning
    return list(_chosen(batches, tuning)), list(_chosen(batches, ~tuning))


def _single_labels(batches: Labelled) -> Tensor | None:
    """Return each example's class, if it has one."""
    likelihood = batches[0][0].likelihood
    if not likelihood.classifies:
        return None
    labels = [likelihood.labels(likelihood.align(p.mean, as_tensor(y))) for p, y in batches]
    if any(own.numel() != len(own) for own in labels):
        return None
    return torch.cat([own.flatten().cpu() for own in labels])


def _scored(batches: Labelled) -> Scored:
    return [(p.distribution, p.likelihood.align(p.mean, as_tensor(y))) for p, y in batches]


def _chosen(batches: Labelled, mask: Tensor) -> Iterator[tuple[Prediction, Tensor]]:
    for (prediction, y), own in zip(batches, mask.split([len(p) for p, _ in batches]), strict=True):
        if rows := own.nonzero()[:, 0].tolist():
            yield prediction[rows], y[rows]


def _warn_of_few_labels(batches: Labelled) -> None:
    likelihood = batches[0][0].likelihood
    sums = [p.plain().distribution.scores(likelihood.align(p.mean, y)) for p, y in batches]
    count = sum(float(part["count"].sum()) for part in sums)
    if "accuracy" in sums[0]:
        errors = sum(float(((1 - part["accuracy"]) * part["count"]).sum()) for part in sums)
        lack = f"the network gets {errors:.0f} of them wrong" if errors < _FEWEST_ERRORS else ""
    else:
        lack = "that is too few" if count < _FEWEST_TARGETS else ""
    if lack:
        warnings.warn(
            f"The held-out labels tell too little: {count:.0f} tune the temperature, and {lack}. "
            "The probabilities stay close to their default, and more data would tune them better. "
            "The guarantees of sets and decisions hold all the same.",
            stacklevel=6,
        )


@torch.no_grad()
def tune(batches: Labelled, objective: str = "nll") -> tuple[float, float]:
    """Return the (temperature, spread) for `Prediction.adjusted` that score best here.

    Both are drawn towards one, the more the fewer targets there are.
    """
    check_choice("objective", objective, OBJECTIVES)
    _check_size(batches)
    found = _tune_spread(batches, objective)
    return found.temperature / batches[0][0].temperature, found.spread


def _tune_spread(batches: Labelled, objective: str) -> Calibration:
    default = batches[0][0]
    classifies, rule = default.likelihood.classifies, default.rule

    def candidate(x: Any) -> tuple[Calibration, float, float]:
        surprise = _logit_surprise(x[0]) if classifies else (x[0] / _OTHER_DEVIATION) ** 2 / 2
        surprise += (x[1] / _OTHER_DEVIATION) ** 2 / 2
        point = Calibration(default.temperature * math.exp(x[0]), math.exp(x[1]), rule)
        return point, surprise, math.exp(x[1])

    return _search(batches, objective, candidate, [0, 0], [0.15, 0.4])


def _tune_rule(batches: Labelled, objective: str) -> Calibration:
    """Tune the temperature, the width near the data and the blend. Far from it nothing narrows."""
    default = batches[0][0]
    rule, blends = default.rule, default.gap is not None

    def candidate(x: Any) -> tuple[Calibration, float, float]:
        width, blend = abs(float(x[1])), float(x[2]) if blends else rule.blend
        surprise = _logit_surprise(x[0]) + ((blend - rule.blend) / _BLEND_DEVIATION) ** 2 / 2
        surprise += ((width - _USUAL_WIDTH) / _WIDTH_DEVIATION) ** 2 / 2
        temperature = default.temperature * math.exp(x[0])
        point = Calibration(temperature, 1.0, replace(rule, width=width, blend=blend))
        return point, surprise, width / rule.width

    start = [0, (rule.width + _USUAL_WIDTH) / 2, rule.blend][: 2 + blends]
    return _search(batches, objective, candidate, start, [0.2, 0.25, 0.3][: 2 + blends])


def _tune_tails(batches: Labelled, objective: str) -> Calibration:
    """Tune a regression's noise, its samples, the linear model's part and the tails."""
    default = batches[0][0]
    rule, blends = default.rule, _linear_model_is_better(batches)
    assert rule.dof is not None
    usual_tails = 1 / rule.dof
    if objective == "nll":  # which needs only the samples' variance
        batches = [
            (replace(p, deviations=p.deviations[:2], known_variance=p.variance), y)
            for p, y in batches
        ]

    def candidate(x: Any) -> tuple[Calibration, float, float]:
        temperature, spread, disagreement = map(math.exp, x[:3])
        surprise = float(np.square(x[:3] / _OTHER_DEVIATION).sum() + (x[3] / _TAILS_DEVIATION) ** 2)
        tuned = replace(
            rule,
            disagreement=rule.disagreement * disagreement / spread**2,
            dof=1 / float(np.clip(usual_tails + x[3], 1 / MOST_DOF, 1 / LEAST_DOF)),
            blend=float(np.clip(x[4], 0, 1)) if blends else 0.0,
        )
        return Calibration(default.temperature * temperature, spread, tuned), surprise / 2, spread

    start, steps = [0, 0, 0, 0, 0.5], [0.3, 0.3, -0.5, 0.08, 0.3]
    return _search(batches, objective, candidate, start[: 4 + blends], steps[: 4 + blends])


def _linear_model_is_better(batches: Labelled) -> bool:
    """Return whether the targets are clearly nearer to it than to the network's outputs."""
    gains = []
    for p, y in batches:
        if p.gap is None:
            return False
        errors = p.likelihood.align(p.mean, as_tensor(y)) - p.centre
        gain = (errors.square() - (errors - p.gap).square()) / p.total_variance
        gains.append(gain.reshape(len(p), -1).nansum(1).cpu())
    gain = torch.cat(gains)
    return bool(gain.mean() > _CLEAR * gain.std() / math.sqrt(len(gain)))


def _logit_surprise(log_temperature: float) -> float:
    return (log_temperature / (_SOFTER if log_temperature > 0 else _SHARPER)) ** 2 / 2


def _search(
    batches: Labelled,
    objective: str,
    candidate: Callable[[Any], tuple[Calibration, float, float]],
    start: list[float],
    steps: list[float],
) -> Calibration:
    """`candidate` gives a point, minus the log of its prior, and its width over the default's."""
    plain = _losses([(prediction.plain(), y) for prediction, y in batches])
    classifies = batches[0][0].likelihood.classifies
    loss_scale = float(plain.mean()) if classifies else _TYPICAL_LOSS * batches[0][1][0].numel()
    batches = [(replace(p, n_draws=_TRIAL_DRAWS[objective]), y) for p, y in batches]

    def loss(x: Any) -> float:
        point, surprise, widening = candidate(x)
        current = point.applied(batches)
        misfit = _joint_loss(current, plain) if objective == "joint" else _losses(current).mean()
        narrowing = _NARROWING_COST * loss_scale * min(math.log(widening + 1e-12), 0) ** 2
        return float(misfit) + surprise / len(plain) + narrowing

    simplex = np.vstack([start, start + np.diag(steps)])
    result = minimize(
        loss,
        start,
        method="Nelder-Mead",
        bounds=[(-_RANGE, _RANGE)] * len(start),
        options={"initial_simplex": simplex, "xatol": 0.03, "fatol": 1e-3},
    )
    return candidate(result.x)[0]


def _joint_loss(batches: Labelled, plain: Tensor) -> float:
    """Return the joint NLL of a point, with a steep cost for an NLL above the plain network's."""
    table = torch.cat([p.log_prob_by_draw(y) for p, y in batches]).cpu()
    # With one class an example, the table already holds the marginal.
    one_label = all(p.likelihood.classifies and y.numel() == len(p) for p, y in batches)
    losses = math.log(table.shape[1]) - table.logsumexp(1) if one_label else _losses(batches)
    excess = losses - plain
    shortfall = float(excess.mean() + _MARGIN * excess.std() / math.sqrt(len(excess)))
    per_point = [
        joint.dyadic(table[:, None], kappa)[0] / (10 * (kappa - 1)) for kappa in joint.KAPPAS
    ]
    return -sum(per_point) / len(per_point) + _SHORTFALL_COST * max(0.0, shortfall)


def _losses(batches: Labelled) -> Tensor:
    return torch.cat([-p.log_prob(y).reshape(len(p), -1).sum(1) for p, y in batches]).cpu().double()
