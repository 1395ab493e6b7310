"""The family of rules that turn the outputs and their samples into a predictive distribution.

With f the network's outputs, h its linear model's, d a draw of J z and e noise of unit variance,
the likelihood is averaged over

    f                                              in the share `plain` of the draws,
    f + blend (h - f) + s(x) d + r(x) e            in the others.

For real targets, one random scale may multiply d, e and the noise, which makes them Student's t.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from linlap.likelihoods import Likelihood, student
from linlap.likelihoods.targets import along

# Of the t. With fewer its variance says little about it, and with more it is as good as normal.
LEAST_DOF, MOST_DOF = 3.0, 1e4
_PRIME, _MULTIPLIER = 2**31 - 1, 48271  # of Lehmer's generator
_TINY = 1e-12  # a variance that is never so small that its root has no gradient


@dataclass(frozen=True)
class Rule:
    """The defaults are the paper's rule, and a `width` of zero is the plain network."""

    blend: float = 0.0
    width: float = 1.0  # s near the training data
    reach: float | None = None  # the logits' variance, past which s grows to one
    plain: float = 0.0
    disagreement: float = 0.0  # r^2, over the variance of h - f
    ceiling: float | None = None  # on the variance of a logarithm, such as a rate's
    dof: float | None = None  # the degrees of freedom of that t, where None is a normal
    offsets: Sequence[float] | None = None  # of each class's logit in every draw, for its base rate

    def spread(self, factor: float) -> "Rule":
        """Return the rule that does to deviations `factor` times as large what this does."""
        reach = None if self.reach is None else self.reach * factor**2
        return replace(self, reach=reach, disagreement=self.disagreement * factor**2)

    def widened(self, width: float) -> "Rule":
        """Return this rule at another width, where the plain network's share is (1 - width) / 2.

        The linear model keeps its say in the mean logits.
        """
        plain = (1 - width) / 2
        blend = self.blend * (1 - self.plain) / (1 - plain)
        return replace(self, blend=blend, width=width, plain=plain)

    def deviations(
        self, outputs: Tensor, gap: Tensor | None, samples: Tensor, likelihood: Likelihood
    ) -> Tensor:
        """Return s(x) d + r(x) e for each sample d. It can be traced and differentiated."""
        found = samples if self.width == 1 else self.width * samples
        if self.reach is not None and self.width < 1:
            reach = max(self.reach, _TINY)
            beyond = 1 - reach / logit_variance(samples, likelihood).clamp(min=reach)
            scale = beyond.clamp(min=max(self.width**2, _TINY)).sqrt()
            found = likelihood.from_classes(scale * likelihood.to_classes(samples))
        if self.ceiling is not None:
            variance = (found * likelihood.log_slopes(outputs)).square().mean(0)
            found = found * (self.ceiling / variance.clamp(min=self.ceiling)).sqrt()
        if gap is None or not self.disagreement:
            return found
        if likelihood.classifies:
            noise = _logit_noise(outputs + self.blend * gap, gap, len(samples), likelihood)
        elif self.dof is None:
            noise = -along(_signs(len(samples), 1, gap)[0], -samples.ndim) * gap
        else:
            noise = along(student.normal_scores(len(samples), gap), -samples.ndim) * gap
        return found + math.sqrt(self.disagreement) * noise


def logit_variance(deviations: Tensor, likelihood: Likelihood) -> Tensor:
    """Return (*positions, 1). A shift of all the logits changes nothing, so it does not count."""
    classes = likelihood.to_classes(deviations)
    return (classes - classes.mean(-1, keepdim=True)).square().mean(0).mean(-1, keepdim=True)


def _logit_noise(centre: Tensor, gap: Tensor, count: int, likelihood: Likelihood) -> Tensor:
    """Return draws as large as `gap`, (count, *gap.shape), which similar inputs share.

    They come from a random sparse layer on the standardised logits, so that two inputs' draws are
    as correlated as their logits are.
    """
    logits = likelihood.to_classes(centre)
    classes = logits.shape[-1]
    centred = logits - logits.mean(-1, keepdim=True)
    standard = centred / (_variance(logits) * max(1, classes - 1) / classes).sqrt()
    signs, picks = _signs(count, classes, logits)
    unit = (standard.index_select(-1, picks) * signs).unflatten(-1, (count, classes)).movedim(-2, 0)
    noise = _variance(likelihood.to_classes(gap)).sqrt() * unit
    return likelihood.from_classes(noise if likelihood.exclusive else noise - noise[..., :1])


def _variance(logits: Tensor) -> Tensor:
    squares = (logits - logits.mean(-1, keepdim=True)).square().sum(-1, keepdim=True)
    return (squares / max(1, logits.shape[-1] - 1)).clamp(min=_TINY)


def _signs(count: int, classes: int, like: Tensor) -> tuple[Tensor, Tensor]:
    """Return fixed random signs and classes, each (count * classes,), by steps that export."""
    state = (torch.arange(count * classes, device=like.device) + _MULTIPLIER) * _MULTIPLIER % _PRIME
    for _ in range(2):
        state = state * state % _PRIME
    return (2 * (state % 2) - 1).to(like.dtype), state // 2 % classes
