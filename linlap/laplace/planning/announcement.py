"""What a fit says at its start: its size, and for a long one its time and a cheaper call."""

import math
import sys
import warnings
from contextlib import suppress

from linlap.laplace.inference.job import Job
from linlap.laplace.model.training_set import TrainingSet
from linlap.laplace.planning.estimation import Estimate, duration, trial
from linlap.runtime.devices import clock
from linlap.solvers.registry import Method

# A trial takes seconds. For a fit that is counted at less than this, the bar is forecast enough.
_WORTH_A_TRIAL = 60.0
_LONG = 600.0  # seconds, past which a user wants to hear of another way


def announce_early(job: Job, data: TrainingSet) -> bool:
    """Before the data is read, refuse what cannot fit. Return whether the job is announced.

    A quick one is not, since its line can wait until its solver is certain.
    """
    guess, found = job.method(data), None
    with suppress(MemoryError):  # in every process, since they agree on the free memory
        guess = job.method(data, guess_rows=True)
    # Other processes would wait on a trial's reads, and a resumed fit has only a part left.
    if not job.budget.shows_progress or data.group.size > 1 or job.settled:
        announce(job, data, guess)
        return True
    # One batch is timed, since the counted arithmetic leaves out loading and a frozen trunk.
    start, size = clock(job.network.device), guess.size
    next(data.read([0]))
    counted = (clock(job.network.device) - start) * data.n_batches
    counted += guess.cost.flops * size.product_seconds / size.product_flops
    if counted <= _WORTH_A_TRIAL:
        return False
    if counted > _LONG:  # too large for the data to change the solver
        announce(job, data, guess)
    # A few examples can lack a class or an output. The fit judges all of them itself.
    with warnings.catch_warnings(action="ignore"), suppress(ValueError, MemoryError):
        guess, found = trial(job, data)
    if counted <= _LONG:
        announce(job, data, guess)
    if found:
        _say(_forecast(job, found))
    return True


def announce(job: Job, data: TrainingSet, method: Method) -> None:
    gib = method.memory / 2**30
    size = f"{gib:,.1f} GiB" if gib >= 0.1 else f"{math.ceil(1024 * gib)} MiB"
    if job.budget.shows_progress:
        _say(
            f"{method.size.weights:,} weights, {data.n_examples:,} examples, "
            f"{job.n_samples} samples, solver {method.name!r}, about {size}."
        )


def _forecast(job: Job, found: Estimate) -> str:
    def span(share: float) -> str:
        return " to ".join(duration(share * seconds) for seconds in found.total_seconds)

    text = f"This will take {span(1)}{', unless its limit stops it' * job.budget.is_limited}."
    if (likely := math.sqrt(math.prod(found.total_seconds))) <= _LONG:
        return text
    share = min(1 / 2, _LONG / likely)
    head = " weights='last_layer' is often far quicker, and linlap.estimate tells by how much."
    return (
        f"{text} On {math.ceil(share * found.n_examples):,} of the examples it would take about "
        f"{span(share)}, and no more memory.{head * (job.weights != 'last_layer')}"
    )


def _say(text: str) -> None:
    print(f"linlap: {text}", file=sys.stderr, flush=True)
