"""`solve`, which serves every fit, update and estimate."""

import math
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Protocol

import torch
from torch import Tensor

from linlap.solvers.budget import Budget, ConvergenceWarning
from linlap.solvers.interface import Iteration, Record, Solver, Statistics
from linlap.solvers.methods.conjugate_mode import ConjugateMode
from linlap.solvers.methods.dual_mode import DualMode
from linlap.solvers.operator import GramOperator, Operator
from linlap.solvers.registry import Method
from linlap.solvers.stopping import OUT_OF_BUDGET, StoppingRule


@dataclass(frozen=True)
class Outcome:
    shortfall: str | None  # why the solve stopped early
    error: float
    tolerance: float
    passes: float

    def warn(self, depth: int = 1) -> None:
        """Warn if it stopped early, at the user's line, which is `depth` calls above the caller."""
        if self.shortfall is not None:
            where = f"at error {self.error:.2g}" if self.error < math.inf else "during a pass"
            warnings.warn(
                f"The fit did not converge: {self.shortfall} after {self.passes:.1f} passes, "
                f"{where} (tolerance {self.tolerance:g}). The posterior is usable, but less "
                "accurate. Raise max_passes, max_minutes or tolerance, or try another solver.",
                ConvergenceWarning,
                stacklevel=2 + depth,
            )


@dataclass(frozen=True)
class Solution:
    answers: Tensor  # (k, weights)
    mode: Tensor | None  # the last column, or a softmax's mode, if there is one
    statistics: Statistics | None  # unless the operator is a `GramOperator`
    factor: Tensor | None  # Cholesky's, of G G' + noise, if the solver made one
    outcome: Outcome
    rows: int | None  # in a sweep, if they are thinned
    mode_is_early: bool = False  # whether it is from a single stochastic sweep
    pass_seconds: tuple[float, ...] = ()  # in a trial: for the samples, and for a softmax's mode


class Tuner(Protocol):
    """Moves the hyper-parameters towards their fixed point."""

    def distance(self, found: Solution) -> float:
        """Return how far that is, in a logarithm."""

    def move(self, found: Solution) -> tuple[Operator, Tensor | None]:
        """Return the next operator, and the ratio of its columns to the last one's.

        With no ratio, the samples' solve starts again.
        """


@dataclass(frozen=True)
class Problem:
    operator: Operator
    tuner: Tuner | None = None


@dataclass(frozen=True)
class Options:
    method: Method
    budget: Budget
    # Called wherever the solve could be saved, and at its end with True.
    keep: Callable[["Run", bool], None] = lambda run, last: None
    trial_seconds: float | None = None  # if given, each part is only timed, for about so long


def solve(problem: Problem, options: Options, start: Record | None = None) -> Solution:
    """Solve and tune until the stopping rule is met. `start` is an interrupted solve's `record`."""
    run = Run(problem, options)
    if start:
        run.restore(start)
    if options.trial_seconds is not None:
        return run.trial(options.trial_seconds)
    with closing(options.budget):
        shortfall = run.to_the_end()
    options.keep(run, True)
    return run.solution(shortfall)


class Run:
    """A solve in progress. Its parts are the samples' solver, and a softmax's mode if wanted."""

    def __init__(self, problem: Problem, options: Options) -> None:
        self._operator, self._tuner = problem.operator, problem.tuner
        self._method, self._budget, self._keep = options.method, options.budget, options.keep
        self._solver: Solver = self._method.make(self._operator)
        self._modes: list[Iteration] = []
        if (labels := self._operator.labels()) is not None:
            # The mode is found as accurately as the samples are.
            self._modes.append(
                ConjugateMode(self._operator, labels, self._solver.covariance)
                if self._method.dense
                else DualMode(self._operator, labels)
            )
        samples = [self._operator.n_samples] + [0] * len(self._modes)
        self._stopping = StoppingRule(self._method.tolerance, self._tuner is not None, samples)
        self._has_stepped = False  # in this call
        if isinstance(self._operator, GramOperator):
            self._budget.unless_limited(self._solver.most_passes)

    @property
    def _parts(self) -> list[Iteration]:
        return [self._solver, *self._modes]

    def to_the_end(self) -> str | None:
        """Return why the solve stopped early, if it did."""
        stopping = self._stopping
        while True:
            while (index := stopping.pending()) is not None:
                if shortfall := self._step(index):
                    return shortfall
            if self._tuner is None:
                return None
            found = self.solution()
            if stopping.needs_retuning(self._tuner.distance(found)):
                if shortfall := stopping.reason_not_to_retune(self._budget.spent):
                    return shortfall
                self._retune(*self._tuner.move(found))
            elif stopping.pending() is None:
                return None

    def _step(self, index: int) -> str | None:
        part, stopping, budget = self._parts[index], self._stopping, self._budget
        # A new operator gets a step in any case, so that the samples belong to it.
        if budget.spent and stopping.error(0) < math.inf:
            return OUT_OF_BUDGET
        budget.forecast(*stopping.forecast())
        whole = part.ATOMIC and stopping.error(index) == math.inf
        # What no state can hold would be begun anew by each resumed call with a small budget.
        again, before = budget.resumed and not self._has_stepped, budget.passes
        step = budget.run(
            part.advance(stopping.target),
            lambda: not whole and (part.resumable or not again),
            lambda: self._keep(self, False),
        )
        if step is None:
            return OUT_OF_BUDGET
        outputs = None if step.contraction is None else self._operator.monitor(part.solution())
        shortfall = stopping.observe(index, step, outputs, budget.passes - before)
        self._has_stepped = True
        self._keep(self, False)
        return shortfall

    def _retune(self, operator: Operator, ratio: Tensor | None) -> None:
        self._operator, goes_on = operator, False
        if ratio is not None:
            goes_on = self._solver.retune(operator, ratio)
            for mode in self._modes:
                mode.retune(operator, ratio)
        if not goes_on:
            self._solver = self._method.make(operator)
        self._stopping.begin_round(lambda index: operator.monitor(self._parts[index].solution()))

    def answers(self) -> Tensor:
        return self._solver.solution()

    def solution(self, shortfall: str | None = None) -> Solution:
        operator, solver, answers = self._operator, self._solver, self.answers()
        mode = answers[-1] if len(answers) > operator.n_samples else None
        if self._modes and self._stopping.has_stepped(1):
            mode = self._modes[0].solution()[0]
        statistics = None if isinstance(operator, GramOperator) else solver.statistics()
        outcome = Outcome(shortfall, self._stopping.error(), solver.tolerance, self._budget.passes)
        rows, is_early = solver.rows_in_use, self._parts[-1].has_swept_once
        return Solution(answers, mode, statistics, solver.factor, outcome, rows, is_early)

    def trial(self, seconds: float) -> Solution:
        device = self._operator.centres.device
        paces = tuple(_seconds_per_pass(part.advance(0.0), seconds, device) for part in self._parts)
        return replace(self.solution(OUT_OF_BUDGET), pass_seconds=paces)

    def record(self) -> Record:
        return {"parts": [part.record() for part in self._parts], "judge": self._stopping.record()}

    def restore(self, record: Record) -> None:
        for part, saved in zip(self._parts, record["parts"], strict=False):
            if saved:
                part.restore(saved)
        self._stopping.restore(record["judge"], list(map(bool, record["parts"])))


def clock(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def _seconds_per_pass(steps: Iterator[float], seconds: float, device: torch.device) -> float:
    """Time the work after the first yield, which also picks strategies and touches fresh memory."""
    marks = [(0.0, clock(device))]
    for passes in steps:
        marks.append((marks[-1][0] + passes, clock(device)))
        if marks[-1][1] - marks[1][1] > seconds:
            break
    first, last = marks[1 if len(marks) > 2 else 0], marks[-1]
    # Among examples that the network is sure of, the dual solver may keep no row.
    return (last[1] - first[1]) / (last[0] - first[0]) if last[0] > first[0] else 0.0
