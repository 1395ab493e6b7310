"""When a solve stops, and what it says if that is too soon."""

import math
import warnings
from collections.abc import Callable
from numbers import Integral

from linlap.solvers.budget import Budget, ConvergenceWarning
from linlap.solvers.interface import Iteration

OUT_OF_BUDGET = "its budget ran out"
STALLED = "its error stopped falling"
_PATIENCE = 40  # steps of a solver without a new best error


class StallWatch:
    def __init__(self) -> None:
        self._best, self._idle = math.inf, 0

    def stalled(self, error: float) -> bool:
        improved = error < 0.99 * self._best
        self._best, self._idle = (error, 0) if improved else (self._best, self._idle + 1)
        return self._idle >= _PATIENCE or math.isnan(error)


def converge(
    solver: Iteration,
    tolerance: float,
    budget: Budget,
    after_step: Callable[[], None] = lambda: None,
) -> str | None:
    """Step until the error is within tolerance, or else return the reason for stopping short."""
    watch, cost = StallWatch(), 1.0
    while not solver.error <= tolerance:
        if budget.spent and budget.passes:
            return OUT_OF_BUDGET
        steps = math.log2(max(2.0, min(solver.error, 100) / tolerance))  # if each halves the error
        budget.forecast(cost * steps, f"error {solver.error:.2g}" if budget.passes else "")
        start = budget.passes
        if not budget.run(solver.advance(), whole=solver.ATOMIC and not budget.passes):
            return OUT_OF_BUDGET
        cost = budget.passes - start
        after_step()
        if not solver.error <= tolerance and watch.stalled(solver.error):
            return STALLED
    return None


def warn_unconverged(
    reason: str, budget: Budget, error: float, tolerance: float, depth: int = 1
) -> None:
    """Warn at the user's line, which is `depth` calls above the caller."""
    where = f"at error {error:.2g}" if error < math.inf else "during a pass"
    warnings.warn(
        f"The fit did not converge: {reason} after {budget.passes:.1f} passes, {where} "
        f"(tolerance {tolerance:g}). The posterior is usable, but less accurate. Raise "
        "max_passes, max_minutes or tolerance, or try another solver.",
        ConvergenceWarning,
        stacklevel=2 + depth,
    )


def check_limits(n_samples: int, **limits: float | None) -> None:
    if not isinstance(n_samples, Integral) or n_samples < 2:
        raise ValueError(f"n_samples must be a whole number, at least 2; got {n_samples!r}.")
    for name, value in limits.items():
        if value is not None and not value > 0:
            raise ValueError(
                f"{name} must be positive; got {value!r}. Leave it out for the default."
            )


def check_choice(name: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {choices}, not {value!r}.")
