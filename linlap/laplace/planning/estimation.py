"""`linlap.estimate`: what a fit would cost, from timing its own steps on a few examples."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from torch import nn

from linlap.data.sources import open_source
from linlap.laplace.inference.job import Job
from linlap.laplace.inference.mackay import MacKay
from linlap.laplace.inference.preparation import open_training_set, prepare
from linlap.laplace.model import diagonal
from linlap.laplace.model.offset import find_offset
from linlap.laplace.model.prior import Hyperparameters, Precision
from linlap.laplace.model.training_set import TrainingSet
from linlap.laplace.predictive import fitted_rule
from linlap.likelihoods import Likelihood, names
from linlap.network.network import Network, Output
from linlap.network.pytree import count
from linlap.runtime.devices import clock
from linlap.runtime.precision import isolated
from linlap.solvers.budget import Budget
from linlap.solvers.registry import Method
from linlap.solvers.solve import Run

_TRIAL_SECONDS = 1.0  # for reading the examples, and for each solver once it is warm
_MOST_EXAMPLES = 1024
# The rows that are timed, for the prior's diagonal and in a block, by their forward passes' flops.
_DIAGONAL_FLOPS, _BLOCK_FLOPS = 1e10, 3e10
_DIAGONAL_ROWS = (4, 128)  # the fewest and the most, since only the entries' size is needed
# Numbers in the samples that are timed. All of a large fit's take longer than that just to draw.
_TRIAL_NUMBERS = 2**25


@dataclass(frozen=True)
class Estimate:
    """The cost of a fit in one process. The times for a pass are measured; their number is not.

    Attributes:
        n_examples: The size of the training set.
        n_weights: The number of uncertain weights.
        solver: The solver that the fit would take.
        memory_gib: What the fit would add on the model's device.
        setup_seconds: The time before the first pass, and that of choosing a classifier's rule.
        sample_pass_seconds: The time of one pass for the samples.
        mode_pass_seconds: The time of one pass for a classifier's mode, or zero if none is needed.
        total_seconds: A low and a high guess for the whole fit.
        rows: The rows in a pass of the `"dual"` solver, or None for another solver.
        block_rows: The rows in one of that solver's blocks.
    """

    n_examples: int
    n_weights: int
    solver: str
    memory_gib: float
    setup_seconds: float
    sample_pass_seconds: float
    mode_pass_seconds: float
    total_seconds: tuple[float, float]
    rows: int | None
    block_rows: int | None

    def __str__(self) -> str:
        rows = f", {self.rows:,} rows in blocks of {self.block_rows}" if self.rows else ""
        lines = {
            "job": f"{self.n_examples:,} examples, {self.n_weights:,} weights",
            "solver": self.solver + rows,
            "memory": f"about {self.memory_gib:.1f} GiB more",
            "set-up": duration(self.setup_seconds),
            "a pass for the samples": duration(self.sample_pass_seconds),
            "a pass for the mode": self.mode_pass_seconds and duration(self.mode_pass_seconds),
            "the whole fit, at a guess": " to ".join(map(duration, self.total_seconds)),
        }
        return "\n".join(f"{name:<27}{value}" for name, value in lines.items() if value)


def duration(seconds: float) -> str:
    for unit, length in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:,.1f} {unit}"
    return f"{seconds:.1f} seconds"


def trial(job: Job, whole: TrainingSet, opening_seconds: float = 0.0) -> tuple[Method, Estimate]:
    """Time a fit's own steps on a few examples. The checks before took `opening_seconds`."""
    now = partial(clock, job.network.device)
    data = TrainingSet.of(whole.source, whole.jacobian, whole.likelihood, whole.batch_size, False)
    reading, batches, start = 0.0, 0, now()
    for batches, _ in enumerate(data.read(range(data.n_batches)), 1):
        reading = now() - start
        if reading > _TRIAL_SECONDS or batches * data.batch_size >= _MOST_EXAMPLES:
            break
    data, start = replace(data, n_batches=batches, solves_mode=whole.solves_mode), now()
    # A classifier's offset takes only a few examples, and no offset's time grows with the data.
    origin = (None, []) if data.likelihood.classifies else find_offset(data)
    found_offset = now()
    setup = prepare(replace(job, settled={"origin": origin}), data)
    data, method, flops = setup.data, setup.method, data.jacobian.example_flops
    seconds = opening_seconds + found_offset - start + (reading + now() - found_offset) / data.share

    rows = min(max(_DIAGONAL_FLOPS / flops, _DIAGONAL_ROWS[0]), _DIAGONAL_ROWS[1])
    part, start = rows / diagonal.row_count(data), now()
    if is_rough := job.prior != "g":
        part = min(1.0, data.n_batches / min(diagonal.ROUGH_BATCHES, whole.n_batches))
    find_diagonal = partial(diagonal.estimate, data, seed=0, rough=is_rough, part=part)
    hyper = Hyperparameters(data, job.prior, job.prior_precision, find_diagonal)
    seconds += (now() - start) / part

    few = min(job.n_samples, max(2, _TRIAL_NUMBERS // job.network.size))
    block = min(method.size.block_rows, max(1.0, _BLOCK_FLOPS / flops))
    same = {"solver": method.name, "tolerance": method.tolerance, "block rows": block}
    small = setup.with_options(n_samples=few, settled=same)
    run = Run(MacKay(small, hyper).problem(), Budget(job.network.device))
    paces = [_seconds_per_pass(x.advance(0.0), now) / data.share for x in run.parts]
    samples, mode = (*paces, 0.0)[:2]
    samples *= _flops_in_a_pass(method) / _flops_in_a_pass(small.method)
    if hyper.tune_precision and data.likelihood.classifies:  # whose rule takes J v so many times
        inputs, start = next(data.read([0])).inputs, now()
        data.jacobian.jvp(inputs, hyper.scale()[None])
        seconds += (now() - start) / count(inputs) * fitted_rule.products(data, job.n_samples)
    counts = zip(method.cost.passes, setup.mode_iteration.PASSES, strict=True)
    fewest, most = (seconds + own * samples + of_mode * mode for own, of_mode in counts)
    used = run.solver.rows_in_use
    sizes = (None, None) if used is None else (round(used / data.share), method.size.block_rows)
    size = data.n_examples, job.network.size, method.name, method.memory / 2**30
    return method, Estimate(*size, seconds, samples, mode, (fewest, most), *sizes)


def _seconds_per_pass(steps: Iterator[float], now: Callable[[], float]) -> float:
    """Time the work after the first yield, which also picks strategies and touches fresh memory."""
    marks = [(0.0, now())]
    for passes in steps:
        marks.append((marks[-1][0] + passes, now()))
        if marks[-1][1] - marks[1][1] > _TRIAL_SECONDS:
            break
    first, last = marks[1 if len(marks) > 2 else 0], marks[-1]
    # Among examples that the network is sure of, the dual solver may keep no row.
    return (last[1] - first[1]) / (last[0] - first[0]) if last[0] > first[0] else 0.0


def _flops_in_a_pass(method: Method) -> float:
    return method.cost.flops / method.cost.passes[1] if method.cost.flops < math.inf else 1.0


def estimate(
    model: nn.Module,
    data: object,
    likelihood: str | Likelihood,
    *,
    weights: str | Sequence[str] | None = None,
    output: Output = None,
    prior: str = "g",
    prior_precision: Precision = None,
    n_samples: int = 64,
    solver: str = "auto",
    tolerance: float | None = None,
    mixed_precision: bool = True,
    max_memory_gib: float | None = None,
) -> Estimate:
    """Return the time and memory that `fit` would need with these arguments, without fitting.

    It times the fit's own steps on a few examples. Print the result, or read its attributes.

    >>> data = torch.randn(50, 2), torch.randn(50, 1)
    >>> linlap.estimate(nn.Linear(2, 1), data, "regression").solver
    'exact'
    """
    likelihood = names.resolve(likelihood, None)
    network = Network(model, likelihood.paired, output)
    budget = Budget(network.device, max_memory_gib=max_memory_gib)
    options = weights, n_samples, solver, tolerance, mixed_precision, 0, prior, prior_precision
    job = Job(network, likelihood, budget, *options)
    with isolated(network.device):
        opened = open_training_set(job, open_source(data, network.module), None, model)
        return trial(job, opened, budget.seconds)[1]
