"""What a fit says at its start: its size, and for a long one its time and a cheaper call."""

import math
import sys
import warnings
from collections.abc import Callable
from contextlib import suppress

from linlap.laplace.ggn import cost
from linlap.laplace.inference import preparation
from linlap.laplace.model.training_set import TrainingSet
from linlap.laplace.planning.estimation import Estimate, Job, Trial, duration
from linlap.network.network import Network
from linlap.solvers.registry import Method
from linlap.solvers.resources import Resources
from linlap.solvers.solve import clock

# A trial takes seconds. For a fit that is counted at less than this, the bar is forecast enough.
_WORTH_A_TRIAL = 60.0
_LONG = 600.0  # seconds, past which a user wants to hear of another way
_GAIN = 2.0  # another call is worth naming if it is this many times faster


class Announcer:
    """Prints to standard error, where the fit shows progress. `copy` makes a fresh `Network`."""

    def __init__(
        self, data: TrainingSet, job: Job, resources: Resources, copy: Callable[[], Network]
    ) -> None:
        self._data, self._job, self._resources, self._copy = data, job, resources, copy
        self._due = resources.shows_progress

    def before_survey(self, least: Method, resumed: bool) -> None:
        """Speak now, unless the job is so quick that the line can wait for the survey."""
        guess, job = least, self._job
        with suppress(MemoryError):  # in every process, since they agree on the free memory
            asked = job.solver, job.tolerance, job.n_samples
            guess = cost.choose(self._data, *asked, self._resources, guess_rows=True)
        if not self._due:
            return
        # Other processes would wait on a trial's reads, and a resumed fit has only a part left.
        if self._data.group.size > 1 or resumed:
            self.describe(guess)
        elif (counted := self._survey_seconds() + cost.seconds(self._data, guess)) > _WORTH_A_TRIAL:
            if counted > _LONG:  # too large for the survey to change the solver
                self.describe(guess)
            # A few examples can lack a class or an output. The fit judges all of them itself.
            with warnings.catch_warnings(action="ignore"), suppress(ValueError, MemoryError):
                self._forecast()
            self.describe(guess)

    def describe(self, method: Method) -> None:
        """Print the job's line, if that has not been done."""
        if self._due:
            self._due = False
            _say(
                f"{method.size.weights:,} weights, {self._data.n_examples:,} examples, "
                f"{self._job.n_samples} samples, solver {method.name!r}, "
                f"about {_size(method.memory / 2**30)}."
            )

    def _survey_seconds(self) -> float:
        """Time one batch, since the counted arithmetic leaves out loading and a frozen trunk."""
        data = self._data
        start = clock(data.jacobian.network.device)
        next(data.read([0]))
        return (clock(data.jacobian.network.device) - start) * data.n_batches

    def _forecast(self) -> None:
        data, limits = self._data, self._resources.limits
        trial = Trial(data, self._job, self._resources)
        self.describe(trial.method)
        found = trial.run()
        is_limited = limits.max_passes or limits.max_minutes
        text = f"This will take {_span(found)}{', unless its limit stops it' * bool(is_limited)}."
        if _likely(found) > _LONG:
            text += " " + self._cheaper(found)
        _say(text)

    def _cheaper(self, found: Estimate) -> str:
        data, network = self._data, self._copy()
        with suppress(ValueError, MemoryError):  # a model may have no last layer, or a huge one
            head = preparation.open_training_set(
                network, data.source, data.likelihood, "last_layer", batch_size=data.batch_size
            )
            if network.size < found.n_weights:
                other = Trial(head, self._job.for_other_weights(), self._resources).run()
                if _GAIN * _likely(other) < _likely(found):
                    return (
                        f"With weights='last_layer' it would take {_span(other)}, "
                        f"and {_size(other.memory_gib)}."
                    )
        share = min(1 / _GAIN, _LONG / _likely(found))
        return (
            f"On {math.ceil(share * found.n_examples):,} of the examples it would take about "
            f"{_span(found, share)}, and no more memory."
        )


def _likely(found: Estimate) -> float:
    return math.sqrt(math.prod(found.total_seconds))


def _span(found: Estimate, share: float = 1.0) -> str:
    return " to ".join(duration(share * seconds) for seconds in found.total_seconds)


def _say(text: str) -> None:
    print(f"linlap: {text}", file=sys.stderr, flush=True)


def _size(gib: float) -> str:
    return f"{gib:,.1f} GiB" if gib >= 0.1 else f"{math.ceil(1024 * gib)} MiB"
