"""A classifier's error on new inputs, estimated without their labels, and a rule that expects it.

The *doubt* is the mean of one minus the top probability. A network that has memorised its data
doubts new inputs more than its training examples, but by much less than its error rises.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache

import torch
from scipy.optimize import brentq
from torch import Tensor

from linlap.likelihoods import Likelihood
from linlap.likelihoods.discrete import ClassDistribution
from linlap.prediction import Prediction
from linlap.rule import Rule

_RISE = 2.8  # of the error, over that of the doubt: right for CIFAR networks, and high for others
# Taken off the estimate, which is often that much too high. Where errors are few, a network loses
# far more by too much doubt than it gains by enough.
_MARGIN = 0.04
_WIDENING = 4  # the width grows as this power of the temperature, since joint scores need it
_HOTTEST = 5.0  # beyond the best temperature of any network that was tried
_TRIAL_DRAWS = 128


@dataclass(frozen=True)
class Baseline:
    """What the training set shows: the rule that it bears, and the network's error and doubt."""

    rule: Rule
    error: float
    doubt: float

    def estimate(self, doubts: Tensor, errors: Tensor | None = None) -> float:
        """Return the error on inputs that have these `doubts`.

        Where the `errors` are known they can only lower it, to the doubt itself unless they exceed
        that by the margin.
        """
        doubt, uncertainty = _mean_and_error(doubts)
        found = self.error + _RISE * (doubt - self.doubt) - max(_MARGIN, _RISE * uncertainty)
        if errors is None:
            return found
        counted, uncertainty = _mean_and_error(errors)
        return min(found, counted + uncertainty if counted > doubt + _MARGIN else doubt)

    @torch.no_grad()
    def softened(self, predictions: Sequence[Prediction], error: float) -> tuple[Rule, float]:
        """Return the rule and the temperature whose doubt at these inputs is `error`.

        A baseline that doubts them more than that already stays as it is.
        """

        @cache
        def excess(log_temperature: float) -> float:
            rule, temperature = self._at(log_temperature)
            tried = (
                replace(p, rule=rule, temperature=temperature, n_draws=_TRIAL_DRAWS)
                for p in predictions
            )
            top = [ClassDistribution(p.likelihood, p).class_probs.amax(-1) for p in tried]
            return 1 - float(torch.cat(top).double().mean()) - error

        most = math.log(_HOTTEST)
        if excess(0.0) >= 0:
            return self.rule, 1.0
        return self._at(most if excess(most) <= 0 else brentq(excess, 0.0, most, xtol=1e-3))

    def _at(self, log_temperature: float) -> tuple[Rule, float]:
        rule, temperature = self.rule, math.exp(log_temperature)
        return rule.widened(min(1.0, rule.width * temperature**_WIDENING)), temperature


def doubts(likelihood: Likelihood, outputs: Tensor) -> Tensor:
    """Return the plain network's doubt at each position."""
    return 1 - likelihood.to_classes(outputs).softmax(-1).amax(-1)


def answers(likelihood: Likelihood, outputs: Tensor) -> Tensor:
    """Return the plain network's class at each position."""
    return likelihood.to_classes(outputs).argmax(-1)


def _mean_and_error(values: Tensor) -> tuple[float, float]:
    """The error is taken over examples, whose several labels are not independent."""
    by_example = values.reshape(len(values), -1).double().mean(1)
    return float(by_example.mean()), float(by_example.std()) / math.sqrt(len(values))
