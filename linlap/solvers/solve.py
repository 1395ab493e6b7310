"""`solve`, which serves every fit and update."""

import math
import warnings
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from linlap.solvers.budget import Budget, ConvergenceWarning
from linlap.solvers.interface import Iteration, Record, Solver, Statistics
from linlap.solvers.operator import Operator
from linlap.solvers.registry import Method
from linlap.solvers.stopping import OUT_OF_BUDGET, StoppingRule


@dataclass(frozen=True)
class Outcome:
    shortfall: str | None  # why the solve stopped early
    error: float
    tolerance: float
    passes: float

    def warn(self) -> None:
        """Warn if it stopped early, at the line that called the caller."""
        if self.shortfall is not None:
            where = f"at error {self.error:.2g}" if self.error < math.inf else "during a pass"
            warnings.warn(
                f"The fit did not converge: {self.shortfall} after {self.passes:.1f} passes, "
                f"{where} (tolerance {self.tolerance:g}). The posterior is usable, but less "
                "accurate. Raise max_passes, max_minutes or tolerance, or try another solver.",
                ConvergenceWarning,
                stacklevel=3,
            )


@dataclass(frozen=True)
class Solution:
    operator: Operator  # which the answers belong to
    answers: Tensor  # (k, weights)
    mode: Tensor | None  # the last column, or a softmax's mode, if there is one
    statistics: Statistics
    factor: Tensor | None  # Cholesky's, of G G' + noise, if the solver made one
    outcome: Outcome
    mode_is_early: bool  # whether it is from a single stochastic sweep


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
    method: Method
    mode: Callable[[Solver], Iteration] | None = None  # for a softmax's, which is no column
    tuner: Tuner | None = None


def solve(
    problem: Problem,
    budget: Budget,
    start: Record | None = None,
    keep: Callable[["Run", bool], None] = lambda run, last: None,
) -> Solution:
    """Solve and tune until the stopping rule is met. `start` is an interrupted solve's `record`.

    `keep` is called wherever the solve could be saved, and at its end with True.
    """
    run = Run(problem, budget)
    if start:
        run.restore(start)
    with closing(budget):
        shortfall = run.to_the_end(lambda: keep(run, False))
    keep(run, True)
    return run.solution(shortfall)


class Run:
    """A solve in progress. Its `solver` owns the operator."""

    def __init__(self, problem: Problem, budget: Budget) -> None:
        self._method, self._tuner, self._budget = problem.method, problem.tuner, budget
        self.solver = self._method.make(problem.operator)
        self._modes = [problem.mode(self.solver)] if problem.mode else []
        samples = [problem.operator.n_samples] + [0] * len(self._modes)
        self._stopping = StoppingRule(self._method.tolerance, self._tuner is not None, samples)
        self._has_stepped = False  # in this call
        budget.unless_limited(self.solver.most_passes)

    @property
    def parts(self) -> list[Iteration]:
        return [self.solver, *self._modes]

    def to_the_end(self, pause: Callable[[], None]) -> str | None:
        """Return why the solve stopped early, if it did. It can be saved at each `pause`."""
        stopping = self._stopping
        while True:
            while (index := stopping.pending()) is not None:
                if shortfall := self._step(index, pause):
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

    def _step(self, index: int, pause: Callable[[], None]) -> str | None:
        part, stopping, budget = self.parts[index], self._stopping, self._budget
        # A new operator gets a step in any case, so that the samples belong to it.
        if budget.spent and stopping.error(0) < math.inf:
            return OUT_OF_BUDGET
        budget.forecast(*stopping.forecast())
        whole = part.ATOMIC and stopping.error(index) == math.inf
        # What no state can hold would be begun anew by each resumed call with a small budget.
        again, before = budget.resumed and not self._has_stepped, budget.passes
        work = part.advance(stopping.target)
        step = budget.run(work, lambda: not whole and (part.resumable or not again), pause)
        if step is None:
            return OUT_OF_BUDGET
        outputs = (
            None if step.contraction is None else self.solver.operator.monitor(part.solution())
        )
        shortfall = stopping.observe(index, step, outputs, budget.passes - before)
        self._has_stepped = True
        pause()
        return shortfall

    def _retune(self, operator: Operator, ratio: Tensor | None) -> None:
        if ratio is None or not self.solver.retune(operator, ratio):
            self.solver = self._method.make(operator)
        if self._modes and ratio is not None:
            self._modes[0].retune(operator, ratio)
        self._stopping.begin_round(lambda index: operator.monitor(self.parts[index].solution()))

    def solution(self, shortfall: str | None = None) -> Solution:
        solver, answers = self.solver, self.solver.solution()
        mode = answers[-1] if len(answers) > solver.operator.n_samples else None
        if self._modes and self._stopping.has_stepped(1):
            mode = self._modes[0].solution()[0]
        outcome = Outcome(shortfall, self._stopping.error(), solver.tolerance, self._budget.passes)
        statistics, is_early = solver.statistics(), self.parts[-1].has_swept_once
        return Solution(
            solver.operator, answers, mode, statistics, solver.factor, outcome, is_early
        )

    def record(self) -> Record:
        return {"parts": [part.record() for part in self.parts], "judge": self._stopping.record()}

    def restore(self, record: Record) -> None:
        for part, saved in zip(self.parts, record["parts"], strict=False):
            if saved:
                part.restore(saved)
        self._stopping.restore(record["judge"], list(map(bool, record["parts"])))
