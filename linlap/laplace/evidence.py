"""MacKay's updates of the prior precision and the noise, interleaved with the solves."""

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor

from linlap.laplace.prior import Hyperparameters
from linlap.laplace.problem import LinearisedProblem
from linlap.solvers.budget import Budget
from linlap.solvers.convergence import OUT_OF_BUDGET, STALLED, StallWatch
from linlap.solvers.interface import Iteration, Solver

MAX_ROUNDS = 100
_ROUGH = 0.7  # the solves' error at which an update is worth making, far from the fixed point
_USUAL_GAIN = 2.0  # a plain update of the precision closes about half of the distance
_NOISE_FLOOR = 1e-6  # of the starting variance: on noise-free targets the evidence has no maximum


@dataclass(frozen=True)
class Round:
    """One round of tuning: the values that were solved at, and what the solves found."""

    prior_precision: float | dict[str, float]
    noise_std: float | tuple[float, ...] | None
    effective_dimension: float  # gamma
    effective_dimension_error: float  # its standard error
    mode_norm: float | None  # m' (prior precision) m, which equals gamma at the fixed point
    error: float  # of the solves, relative
    passes: float  # so far
    seconds: float  # so far


class Secant:
    """Lengthens the steps of a slow fixed-point iteration, from how its gap has been closing."""

    def __init__(self, usual_gain: float) -> None:
        self.gain = usual_gain
        self.last: list[Tensor] = []  # the last step taken, and the gap before it

    def propose(self, gap: Tensor, weights: Tensor, least: float) -> Tensor:
        """Return the step. A last step shorter than `least` says too little about the slope."""
        if not self.last:
            return gap.clamp(-2.5, 2.5)
        step, before = self.last
        length = float(weights @ step.square())
        if length > least**2:
            slope = float(weights @ (step * (before - gap))) / length
            self.gain = 1 / min(max(slope, 0.2), 1.5)
        return (self.gain * gap).clamp(-2.5, 2.5)


class Tuning:
    """Solves for the samples and the mode, and moves the hyper-parameters to their fixed point:

    alpha <- gamma / |m|^2,    noise^2 <- |y - J m|^2 / (N - gamma).

    The draws stay fixed and each solve starts from the last. The samples that come out were
    solved at the values that are reported.
    """

    def __init__(
        self,
        problem: LinearisedProblem,
        solver: Solver,
        tolerance: float,
        hyper: Hyperparameters,
        mode: Iteration | None = None,
    ) -> None:
        self.problem, self.solver, self.tolerance, self.hyper = problem, solver, tolerance, hyper
        self.parts: list[Iteration] = [solver] if mode is None else [solver, mode]
        self._tuned = hyper.tuned
        self._needed = max(tolerance, _ROUGH) if self._tuned else tolerance
        self._secants = [Secant(_USUAL_GAIN), Secant(1.0)]
        self._blur = 0.0  # the mode's error in the last round, which blurs that round's gap
        self._distance = 1.0 if self._tuned else 0.0
        self.history: list[Round] = []
        self.converged = False

    @property
    def error(self) -> float:
        return max(part.error for part in self.parts)

    @property
    def _settled(self) -> bool:
        """A third of the tolerance, since the solves' own errors add to the step not taken."""
        return self._distance <= self.tolerance / 3

    def run(self, budget: Budget, after_step: Callable[[], None]) -> str | None:
        """Work until converged, or else return the reason for stopping short."""
        costs = dict.fromkeys(self.parts, 1.0)
        watch = StallWatch()
        while not self.converged:
            part = next((part for part in self.parts if not self._ready(part)), None)
            if part is None:
                if not self._update(budget):
                    return OUT_OF_BUDGET
                watch = StallWatch()
                continue
            # After an update take a step in any case, so that the samples belong to the new prior.
            if budget.spent and not (self.history and self.solver.error == math.inf):
                return OUT_OF_BUDGET
            if len(self.history) >= MAX_ROUNDS:
                return f"the evidence had not settled after {MAX_ROUNDS} rounds"
            budget.forecast(self._passes_left(costs), self._note())
            start = budget.passes
            if not budget.run(part.advance(), whole=part.ATOMIC and part.error == math.inf):
                return OUT_OF_BUDGET
            costs[part] = budget.passes - start
            after_step()
            if self._ready(part):
                watch = StallWatch()
            elif watch.stalled(part.error):
                return STALLED
        return None

    def _ready(self, part: Iteration) -> bool:
        return part.error <= self._needed * (1 if self._settled else part.LENIENCY)

    def _passes_left(self, costs: dict[Iteration, float]) -> float:
        """Guess that errors halve with each step, and the distance to go with each round."""
        rounds = math.log2(max(1.0, 3 * self._distance / self.tolerance))
        return 1 + sum(
            cost * (rounds + math.log2(max(1.0, min(part.error, 2) / self.tolerance)))
            for part, cost in costs.items()
        )

    def _note(self) -> str:
        error = f", error {self.error:.2g}" if self.error < math.inf else ""
        return f"round {len(self.history) + 1}{error}"

    def _mode(self) -> Tensor | None:
        return self.parts[-1].solution()[-1] if self._tuned else None

    def record(self, budget: Budget) -> Round:
        shares, standard_error = self.solver.determined()
        mode = self._mode()
        return Round(
            self.hyper.prior_precision(),
            self.hyper.noise_std(),
            float(shares.sum()),
            standard_error,
            None if mode is None else float(mode.square().sum()),
            self.error,
            *budget.totals(),
        )

    def _update(self, budget: Budget) -> bool:
        """Settle or move the hyper-parameters. Return False if they must move and time is up."""
        hyper = self.hyper
        if not self._tuned:
            self.converged = True
            return True
        gaps, weights = self._gaps(hyper)
        steps = [
            secant.propose(gap, weight, max(self.tolerance / 2, self._blur))
            for secant, gap, weight in zip(self._secants, gaps, weights, strict=True)
        ]
        # A secant from rough rounds can understate the way left, so never count on less than usual.
        left = steps[0].abs().maximum(_USUAL_GAIN * gaps[0].abs())
        self._distance = max(math.sqrt(float(weights[0] @ left**2)), float(steps[1].abs().max()))
        if self._settled:
            self.converged = self.error <= self.tolerance
            self._needed = min(self._needed, self.tolerance)
            return True
        if budget.spent:
            return False
        self.history.append(self.record(budget))
        last = self._secants[0].last
        # Going back over most of the last step means that the solves were too rough to steer by.
        overshot = bool(last) and weights[0] @ ((steps[0] + 0.6 * last[0]) * last[0]) < 0
        self._blur = self.parts[-1].error / self.parts[-1].LENIENCY
        wanted = max(1.5 * self.tolerance, min(self._needed, self._distance / 2))
        self._needed = self._needed / 2 if overshot else min(self._needed, wanted)
        for secant, step, gap in zip(self._secants, steps, gaps, strict=True):
            secant.last = [step, gap]
        hyper.move(*steps)
        before = self.problem.scale
        apply(hyper, self.problem)
        for part in self.parts:
            part.retune(self.problem.scale / before)
        return True

    def _gaps(self, hyper: Hyperparameters) -> tuple[list[Tensor], list[Tensor]]:
        """Return MacKay's steps in log precision and log noise, and how much each entry matters."""
        mode = self._mode()
        assert mode is not None
        gamma = hyper.by_layer(self.solver.determined()[0]).clamp(min=1e-30)
        norm = hyper.by_layer(mode.square()).clamp(min=1e-30)
        # A layer that explains nothing would have its precision raised for ever.
        active = hyper.tune_precision & ((gamma > 1e-2) | (norm > gamma))
        precision_gap = (gamma / norm).log() * active
        noise_gap = torch.zeros_like(hyper.noise)
        if hyper.tune_noise:
            ratio = self.solver.misfit[-1] / self.solver.freedom().clamp(min=1e-12)
            above_floor = hyper.noise > _NOISE_FLOOR * hyper.start_noise
            noise_gap = ratio.double().log().clamp(min=-2.5) * (above_floor | (ratio > 1))
        even = torch.ones_like(noise_gap) / len(noise_gap)
        return [precision_gap, noise_gap], [(gamma + norm) / (gamma + norm).sum(), even]

    def state(self) -> dict[str, Any]:
        return {
            "parts": [part.state() for part in self.parts],
            "secants": [vars(secant) for secant in self._secants],
            "hyper": [self.hyper.precision, self.hyper.noise, self.problem.logit_variance],
            "progress": [self._needed, self._distance, self._blur],
            "history": [asdict(entry) for entry in self.history],
        }

    def restore(self, state: dict[str, Any]) -> None:
        self.hyper.precision, self.hyper.noise, self.problem.logit_variance = state["hyper"]
        apply(self.hyper, self.problem)
        for part, saved in zip(self.parts, state["parts"], strict=True):
            part.restore(saved)
        for secant, saved in zip(self._secants, state["secants"], strict=True):
            vars(secant).update(saved)
        self._needed, self._distance, self._blur = state["progress"]
        self.history = [read_round(entry) for entry in state["history"]]


def apply(hyper: Hyperparameters, problem: LinearisedProblem) -> None:
    """Make the problem use these hyper-parameters."""
    problem.scale = hyper.scale()
    problem.noise = hyper.noise.to(problem.scale)
    problem.logit_variance = max(problem.logit_variance, hyper.output_variance())


def read_round(entry: dict[str, Any]) -> Round:
    noise = entry["noise_std"]
    return Round(**{**entry, "noise_std": tuple(noise) if isinstance(noise, list) else noise})
