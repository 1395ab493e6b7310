"""MacKay's updates of the prior precision and the noise."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from linlap.laplace.ggn.operator import GGNOperator
from linlap.laplace.inference.preparation import Setup
from linlap.laplace.inference.record import Round
from linlap.laplace.model.prior import Hyperparameters
from linlap.laplace.model.training_set import TrainingSet
from linlap.runtime.precision import TINY
from linlap.solvers.interface import Record
from linlap.solvers.solve import Problem, Solution

# A plain update of the precision closes about half of the distance, and most of a classifier's.
_USUAL_GAIN, _CLASSIFIER_GAIN = 2.0, 1.5
# Where the classes can be separated, |m|^2 falls with the precision, about as its root, so that a
# plain update overshoots. Wrong answers hold |m|^2 up. These are the first gains at two errors.
_ERRORS, _FIRST_GAINS = (0.0, 0.15), (0.75, _CLASSIFIER_GAIN)
# At the same errors: by how much one sweep leaves |m|^2 too small, beside the gamma of one sweep.
# These and the gains were measured on three CIFAR ResNets and four smaller networks.
_EARLY_SHORTFALLS = (1.1, 1.35)
_GAINS = (1 / 1.5, 5.0)  # a secant outside these is the solves' error, and not the slope
_LONGEST_STEP = 2.5  # in a logarithm. Further than this, a solve is no start for the next.
_NOISE_WEIGHT = 2.0  # in the distance, since users see the noise undiluted in their intervals
_NOISE_FLOOR = 1e-6  # of the starting variance: on noise-free targets the evidence has no maximum
_IDLE_LAYER = 0.01  # a layer with a smaller gamma would have its precision raised for ever


def summary(found: Solution, setup: Setup, precision: Any, noise_std: Any) -> Round:
    norm = None if found.mode is None else float(found.mode.square().sum())
    gamma, error = float(_shares(found, setup.data).sum()), found.statistics.error
    spent = setup.job.budget.totals()
    return Round(precision, noise_std, gamma, error, norm, found.outcome.error, *spent)


def _shares(found: Solution, data: TrainingSet) -> Tensor:
    """Return each weight's share of gamma, which cannot exceed the number of weights or of rows."""
    shares = found.statistics.shares
    return shares * (min(len(shares), data.n_rows) / shares.sum()).clamp(max=1)


@dataclass
class Secant:
    """Lengthens the steps of a slow fixed-point iteration, from how its gap has been closing."""

    gain: float
    usual: float = 0.0  # the gain that is taken after the first step, until there is a slope
    is_rough: bool = False  # whether the solves make slopes too steep, so that none is kept
    # The last step taken, the gap before it, and the error of that gap's solves.
    last: list[Any] = field(default_factory=list)

    def left(self, gap: Tensor, weights: Tensor) -> Tensor:
        """Return the way left. Rough rounds can understate it, so it is never less than usual."""
        return self._propose(gap, weights).abs().maximum(self.usual * gap.abs())

    def step(self, gap: Tensor, weights: Tensor, error: float) -> Tensor:
        is_first, step = not self.last, self._propose(gap, weights)
        self.last = [step, gap, error]
        if is_first or self.is_rough:
            self.gain = max(self.gain, self.usual)
        return step

    def _propose(self, gap: Tensor, weights: Tensor) -> Tensor:
        if not self.last:
            return (self.gain * gap).clamp(-_LONGEST_STEP, _LONGEST_STEP)
        step, before, error = self.last
        if not weights.any():  # no slope can be had, and an old one may overshoot for ever
            self.gain = 1.0
        # A step that was shorter than the solves' error says too little about the slope, unless it
        # went past the fixed point. That lies between the two rounds then.
        length = float(weights @ step.square())
        if length > error**2 or float(weights @ (step * gap)) < 0:
            slope = float(weights @ (step * (before - gap))) / length
            self.gain = 1 / min(max(slope, 1 / _GAINS[1]), 1 / _GAINS[0])
        return (self.gain * gap).clamp(-_LONGEST_STEP, _LONGEST_STEP)


class MacKay:
    """The `Tuner` that moves the hyper-parameters to the fixed point of

    alpha <- gamma / |m|^2,    noise^2 <- |y - h|^2 / (N - gamma).

    The draws stay fixed.
    """

    def __init__(self, setup: Setup, hyper: Hyperparameters) -> None:
        self.hyper, self._setup = hyper, setup
        self.history: list[Round] = []
        data, precision = setup.data, Secant(1.0, _USUAL_GAIN)
        if data.likelihood.classifies:
            first = float(np.interp(data.totals.error, _ERRORS, _FIRST_GAINS))
            precision = Secant(first, _CLASSIFIER_GAIN, is_rough=True)
        self._secants = [precision, Secant(1.0)]

    def problem(self) -> Problem:
        """Return that of a first fit, at the present values."""
        setup, prior, is_tuned = self._setup, self.hyper.prior(), self.hyper.tuned
        centres, mode = setup.prior_draws(prior.scale), None
        if is_tuned and not setup.data.likelihood.classifies:  # the mode solves the samples' system
            centres = F.pad(centres, (0, 0, 0, 1))
        elif is_tuned and setup.data.solves_mode:
            mode = torch.zeros_like(centres[0])
        operator = setup.operator(prior, centres, True, key=(setup.job.seed, 0), mode_start=mode)
        return setup.problem(operator, self if is_tuned else None)

    def distance(self, found: Solution) -> float:
        (gap, weights), noise = self._gaps(found)
        left = self._secants[0].left(gap, weights)
        noise_left = float(self._secants[1].left(*noise).max())
        return max(math.sqrt(float(weights @ left**2)), _NOISE_WEIGHT * noise_left)

    def move(self, found: Solution) -> tuple[GGNOperator, Tensor | None]:
        self.history.append(self.summary(found))
        pairs = zip(self._secants, self._gaps(found), strict=True)
        self.hyper.move(*(secant.step(*gap, found.outcome.error) for secant, gap in pairs))
        before = cast(GGNOperator, found.operator)
        fresh = self._setup.operator(self.hyper.prior(), before.centres, True, key=before.key)
        # A regression can grow so stiff that the solve must start again in finer arithmetic.
        new, old = ((x.centres.itemsize, x.row_dtype.itemsize) for x in (fresh, before))
        if new > old and not before.data.likelihood.classifies:
            return fresh, None
        return before.retuned(fresh), (fresh.scale / before.scale).to(before.centres)

    def summary(self, found: Solution) -> Round:
        values = self.hyper.prior_precision(), self.hyper.noise_std()
        return summary(self._with_mode(found), self._setup, *values)

    def _with_mode(self, found: Solution) -> Solution:
        """Where the mode is not solved for, the trained weights stand in."""
        data = self._setup.data
        if data.solves_mode or not self.hyper.tuned:
            return found
        weights = [value.detach().flatten() for value in data.jacobian.network.weights.values()]
        return replace(found, mode=torch.cat(weights) / self.hyper.scale())

    def _gaps(self, found: Solution) -> list[tuple[Tensor, Tensor]]:
        """Return MacKay's steps in log precision and log noise, and how much each entry matters."""
        hyper, data, mode = self.hyper, self._setup.data, self._with_mode(found).mode
        assert mode is not None
        gamma = hyper.by_layer(_shares(found, data)).clamp(min=TINY)
        norm = hyper.by_layer(mode.square()).clamp(min=TINY)
        if found.mode_is_early:
            norm *= float(np.interp(data.totals.error, _ERRORS, _EARLY_SHORTFALLS))
        active = hyper.tune_precision & ((gamma > _IDLE_LAYER) | (norm > gamma))
        noise_gap = torch.zeros_like(hyper.noise)
        if hyper.tune_noise:
            # An example's weight counts as that many observations.
            freedom = found.statistics.freedom + (data.totals.curvature - data.totals.rows)
            ratio = found.statistics.misfit / freedom.clamp(min=TINY)
            above_floor = hyper.noise > _NOISE_FLOOR * hyper.start_noise
            noise_gap = ratio.double().log().clamp(min=-_LONGEST_STEP) * (above_floor | (ratio > 1))
        return [
            ((gamma / norm).log() * active, (gamma + norm) / (gamma + norm).sum()),
            hyper.pooled(noise_gap),
        ]

    def record(self) -> Record:
        hyper = self.hyper
        secants = [{"gain": secant.gain, "last": secant.last} for secant in self._secants]
        values = [hyper.precision, hyper.noise, hyper.logit_variance]
        return {"hyper": values, "tuner": {"secants": secants, "history": self.history}}

    def restore(self, record: Record) -> None:
        self.hyper.precision, self.hyper.noise, self.hyper.logit_variance = record["hyper"]
        pairs = zip(self._secants, record["tuner"]["secants"], strict=True)
        self._secants = [replace(secant, **saved) for secant, saved in pairs]
        self.history = [Round(**entry) for entry in record["tuner"]["history"]]
