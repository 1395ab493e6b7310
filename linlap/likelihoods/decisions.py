"""Decisions with a guarantee: what held-out examples leave behind, and the thresholds from it."""

import itertools
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch
from scipy.stats import binom
from torch import Tensor

from linlap.likelihoods import conformal, ood
from linlap.likelihoods.base import Likelihood, TargetDistribution
from linlap.likelihoods.conformal import TooFewExamplesError
from linlap.runtime.arguments import check_rate

LEVEL, ERROR, FALSE_ALARMS = 0.9, 0.05, 0.05  # the defaults everywhere
_DOUBT = 0.1  # the share of held-out sets after which the error may exceed what was asked
# The chances with which the numbers of examples that messages advise are enough.
_ADVICE, _POWER = 0.99, 0.9
Scored = Sequence[tuple[TargetDistribution, Tensor]]  # with aligned targets
_UNLABELLED = "unlabelled"  # marks the scores of inputs whose targets were not known


@dataclass(frozen=True)
class Guarantees:
    """What a table or a module is to decide.

    A rate of None stands for its default, and that decision is left out if the held-out examples
    are too few. What is asked for by name is refused instead.
    """

    level: float | None = None
    by_class: bool = False
    error: float | None = None
    false_alarms: float | None = None
    simultaneous: bool = False


@dataclass(frozen=True, eq=False)
class HeldOut:
    """Scores of held-out examples by name, on the CPU. With none, every decision is refused.

    "conformal" is (examples, columns). "novelty" and "simultaneous" are (examples, 1).
    "classes" is (labels, 2), with each true class and its score, and "counts" has their number by
    class. "answers" is (examples, 2), with the confidence and whether the answer is wrong. "trials"
    is the same for the half that tuned, from which the statistics of `familiarity` also come.
    "bands" is "simultaneous" for both halves, which is steadier and has no guarantee.
    """

    scores: Mapping[str, Tensor] = field(default_factory=dict)

    @staticmethod
    def of(tuning: Scored, kept: Scored, *, labelled: bool = True) -> "HeldOut":
        """Unless they are `labelled`, the targets only say which positions count."""
        scores = _novelty_scores(tuning, kept)
        if not labelled:
            return HeldOut(scores | {_UNLABELLED: torch.zeros(0, device="cpu")})
        found = [each.held_out_scores(y, key) for key, (each, y) in enumerate(kept)]
        scores |= {name: torch.cat([part[name].cpu() for part in found]) for name in found[0]}
        if "counts" in scores:
            scores["counts"] = scores["counts"].sum(0)
        trials = [each.held_out_scores(y, -1 - key) for key, (each, y) in enumerate(tuning)]
        if "answers" in scores:
            scores["trials"] = torch.cat([part["answers"].cpu() for part in trials])
        if "simultaneous" in scores:
            scores["bands"] = torch.cat([part["simultaneous"].cpu() for part in found + trials])
        return HeldOut(scores)

    def conformal(self, level: float, simultaneous: bool = False) -> Tensor:
        """Return the threshold of the sets or intervals: by column, or one for whole examples."""
        check_rate("level", level, LEVEL)
        wish = f"The level {level:g}"
        self._check_labels(wish)
        if simultaneous and "answers" in self.scores:
            raise ValueError("simultaneous is for real targets. Leave it out.")
        scores = self.scores.get("simultaneous" if simultaneous else "conformal")
        return conformal.threshold(scores, level, wish)

    def _check_labels(self, wish: str) -> None:
        if _UNLABELLED in self.scores:
            raise TooFewExamplesError(
                f"{wish} needs labels, and this posterior was calibrated on inputs alone. Call "
                "posterior.calibrate((inputs, targets)) with held-out examples."
            )

    def by_class(self, level: float) -> Tensor:
        """Return each class's own threshold, as in Mondrian conformal prediction."""
        check_rate("level", level, LEVEL)
        wish, needed = f"The level {level:g} by class", conformal.needed(level)
        self._check_labels(wish)
        if "novelty" in self.scores and "classes" not in self.scores:
            raise ValueError("by_class is for classes, or for a vector of binary labels.")
        if "classes" not in self.scores:
            raise conformal.uncalibrated(f"{wish}, for each class,", needed)
        (classes, scores), counts = self.scores["classes"].unbind(1), self.scores["counts"]
        if (fewest := int(counts.min())) < needed:
            raise TooFewExamplesError(
                f"{wish} needs {needed} labelled examples of each class for its thresholds, and "
                f"class {int(counts.argmin())} has {fewest}. Call posterior.calibrate with "
                f"{_enough_of_each(needed, len(counts))} held-out examples of each class, which is "
                f"enough {_ADVICE:.0%} of the time: a random half sets the thresholds."
            )
        parts = scores[classes.argsort()].split(counts.tolist())
        return torch.cat([conformal.threshold(part[:, None], level, wish) for part in parts])

    def novelty(self, false_alarms: float) -> Tensor:
        """Return the novelty that at most this share of familiar inputs exceeds."""
        check_rate("false_alarms", false_alarms, FALSE_ALARMS)
        wish = f"A rate of {false_alarms:g} false alarms"
        kind = _UNLABELLED if _UNLABELLED in self.scores else "labelled"
        return conformal.threshold(self.scores.get("novelty"), 1 - false_alarms, wish, kind, 1.0)

    def confidence(self, error: float) -> Tensor:
        """Return the confidence above which at most this share of the answers is wrong.

        This is a fixed sequence of exact binomial tests (Angelopoulos et al., 2021). The half that
        tuned proposes the thresholds, from its surest one downwards, so they are independent of
        the tests. The last to pass before one fails is taken, and infinity if the first fails.
        """
        check_rate("error", error, ERROR)
        wish, needed = f"An error of {error:g}", math.ceil(math.log(_DOUBT) / math.log1p(-error))
        self._check_labels(wish)
        if "answers" not in self.scores:
            raise conformal.uncalibrated(wish, needed)
        answers, trials = self.scores["answers"], self.scores["trials"]
        if len(answers) < needed:
            too_few = conformal.too_few(wish, needed, len(answers))
            raise TooFewExamplesError(f"{too_few} None of those may be wrong. {_advice(error)}")
        ranked = trials[:, 0].sort().values
        cuts = conformal.past_ties(ranked.unique()[None], ranked[None], 1.0)[0]
        cuts = torch.cat([cuts.unique().flip(0)[1:], trials.new_tensor([-math.inf])])
        cuts = cuts[int(_p_values(trials, cuts, error).argmin()) :]
        passed = int((_p_values(answers, cuts, error) <= _DOUBT).cumprod(0).sum())
        return cuts[passed - 1 : passed] if passed else cuts.new_tensor([math.inf])

    def thresholds(
        self,
        likelihood: Likelihood,
        guarantees: Guarantees,
        warn: bool = False,
        usual_level: float = LEVEL,
    ) -> dict[str, Tensor]:
        """Return what `decide` takes. With `warn`, say what a calibrated posterior cannot give."""
        if not likelihood.classifies and (guarantees.by_class or guarantees.error is not None):
            raise ValueError("by_class and error are for classification. Leave them out.")
        is_named = guarantees.by_class or guarantees.simultaneous
        level = LEVEL if is_named and guarantees.level is None else guarantees.level
        usual_sets = partial(self.conformal, simultaneous=guarantees.simultaneous)
        asked: dict[str, tuple[Callable[[float], Tensor], float | None, float]] = {
            "conformal": (self.by_class if guarantees.by_class else usual_sets, level, usual_level),
            "accepted": (self.confidence, guarantees.error, ERROR),
            "unfamiliar": (self.novelty, guarantees.false_alarms, FALSE_ALARMS),
        }
        found = {}
        for name, (find, rate, usual) in asked.items():
            try:
                found[name] = find(usual if rate is None else rate)
            except TooFewExamplesError as error:
                if rate is not None:
                    raise
                if warn and self.scores and (likelihood.classifies or name != "accepted"):
                    output = "sets" if name == "conformal" and likelihood.classifies else name
                    warnings.warn(f"The output `{output}` is left out. {error}", stacklevel=2)
        if warn and "accepted" in found:
            warn_if_nothing_is_accepted(found["accepted"], guarantees.error or ERROR)
        return found | (ood.statistics(self.scores) if "unfamiliar" in found else {})


def _novelty_scores(tuning: Scored, kept: Scored) -> dict[str, Tensor]:
    """Describe the familiar inputs by one half, and score the other, as new ones will be."""
    found, scores = ood.describe([each for each, _ in tuning]), []
    for key, (each, y) in enumerate(kept):
        values = ood.score(each, found)
        if each.likelihood.exclusive:
            values = values.where(each.likelihood.observed(y), math.nan)
        scores.append(conformal.one_of_each(values, key).cpu())
    return found | {"novelty": torch.cat(scores)}


def decide(targets: TargetDistribution, thresholds: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return "sets" or "lower" and "upper", "accepted" and "unfamiliar". It can be traced."""
    found = {}
    if "conformal" in thresholds and targets.likelihood.classifies:
        found["sets"] = targets.sets(thresholds["conformal"])
    elif "conformal" in thresholds:
        found["lower"], found["upper"] = targets.conformal_interval(thresholds["conformal"])
    scores = {
        "accepted": lambda: targets.confidence,
        "unfamiliar": lambda: ood.score(targets, thresholds),
    }
    for name, score in scores.items():
        if name in thresholds:
            values = score()
            found[name] = values > thresholds[name].to(values)
    return found


def warn_if_nothing_is_accepted(threshold: Tensor, error: float) -> None:
    if threshold == math.inf:
        warnings.warn(
            f"Nothing is accepted: the held-out examples cannot show an error below {error:g} at "
            f"any threshold. Calibrate on more of them, or allow a larger error. {_advice(error)}",
            stacklevel=3,
        )


def _advice(error: float) -> str:
    """Say how many examples give the binomial test its power, from there on."""
    sizes = np.unique(np.geomspace(1 / error, 200 / error, 400).astype(int))
    power = binom.cdf(binom.ppf(_DOUBT, sizes, error) - 1, sizes, error / 2)
    enough = int(sizes[np.flatnonzero(power < _POWER).max(initial=-1) + 1])
    return (
        f"Answers with a true error of {error / 2:g} pass the test {_POWER:.0%} of the time if "
        f"{2 * enough:,} held-out examples are among them."
    )


def _enough_of_each(needed: int, classes: int) -> int:
    """Return how many of each class leave `needed` of every one in a random half."""
    sizes = itertools.count(2 * needed)
    return next(n for n in sizes if classes * binom.cdf(needed - 1, n, 0.5) <= 1 - _ADVICE)


def _p_values(answers: Tensor, cuts: Tensor, error: float) -> Tensor:
    """Return, for each cut, the chance of so few wrong answers above it at this rate of error."""
    negated, order = (-answers[:, 0]).sort()
    counts = torch.searchsorted(negated, -cuts)
    wrong = torch.cat([answers.new_zeros(1), answers[order, 1]]).double().cumsum(0)[counts]
    return torch.from_numpy(binom.cdf(wrong.numpy(), counts.numpy(), error))
