"""`linlap.estimate`: what a fit would cost, from timing its own steps on a few examples."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from torch import Tensor, nn

from linlap.data.sources import open_source
from linlap.laplace.ggn import cost
from linlap.laplace.inference import posing, preparation
from linlap.laplace.model import diagonal
from linlap.laplace.model.offset import find_offset
from linlap.laplace.model.prior import Hyperparameters, Precision, check_precision
from linlap.laplace.model.training_set import TrainingSet
from linlap.laplace.predictive import fitted_rule
from linlap.likelihoods import Likelihood, names
from linlap.network.inputs import count
from linlap.network.modes import isolated
from linlap.network.network import Network, Output
from linlap.solvers.budget import Budget
from linlap.solvers.registry import Method
from linlap.solvers.resources import Limits, Resources, check_choice, check_solve
from linlap.solvers.solve import Options, clock, solve

_TRIAL_SECONDS = 1.0  # for reading the examples, and for each solver once it is warm
_MOST_EXAMPLES = 1024
# The rows that are timed, for the prior's diagonal and in a block, by their forward passes' flops.
_DIAGONAL_FLOPS, _BLOCK_FLOPS = 1e10, 3e10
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


@dataclass(frozen=True)
class Job:
    """Those of `fit`'s options that decide its cost."""

    prior: str
    prior_precision: Precision
    n_samples: int
    solver: str
    tolerance: float | None
    mixed_precision: bool

    def for_other_weights(self) -> "Job":
        """Return it without a precision that names these weights' layers."""
        named = isinstance(self.prior_precision, Mapping)
        return replace(self, prior_precision=None) if named else self


class Trial:
    """A fit's own steps on a few of its examples. `whole` is left as it is.

    Making one surveys those examples, which settles the `method`.
    """

    def __init__(self, whole: TrainingSet, job: Job, resources: Resources) -> None:
        self._job, self._resources = job, resources
        data = TrainingSet(whole.source, whole.jacobian, whole.likelihood, False, whole.batch_size)
        self._data, self._clock = data, partial(clock, data.jacobian.network.device)
        reading, batches, start = 0.0, 0, self._clock()
        for batches, _ in enumerate(data.read(range(data.n_batches)), 1):
            reading = self._clock() - start
            if reading > _TRIAL_SECONDS or batches * data.batch_size >= _MOST_EXAMPLES:
                break
        data.restrict(batches)
        start = self._clock()
        if not data.likelihood.classifies:  # a classifier's takes only a few examples
            data.learnt, data.last = find_offset(data)
        found_origin = self._clock()
        preparation.take_survey(data)
        self._setup = found_origin - start + (reading + self._clock() - found_origin) / data.share
        self.method = cost.choose(data, job.solver, job.tolerance, job.n_samples, resources)

    def run(self, opening_seconds: float = 0.0) -> Estimate:
        """Time the rest. The checks took `opening_seconds`, if they are to be counted."""
        data, job, method = self._data, self._job, self.method
        weights = data.jacobian.network.size
        rows, start = _DIAGONAL_FLOPS / data.jacobian.example_flops, self._clock()
        find_diagonal = partial(diagonal.estimate, data, seed=0, rough=job.prior != "g", most=rows)
        hyper = Hyperparameters(data, job.prior, job.prior_precision, find_diagonal)
        timed = (
            diagonal.share_of_rows(data, rows) if job.prior == "g" else diagonal.rough_share(data)
        )
        setup = opening_seconds + self._setup + (self._clock() - start) / timed

        few = min(job.n_samples, max(2, _TRIAL_NUMBERS // weights))
        block = min(method.size.block_rows, max(1.0, _BLOCK_FLOPS / data.jacobian.example_flops))
        small = cost.choose(data, method.name, method.tolerance, few, self._resources, block)
        how = posing.Provenance(
            small.name, small.tolerance, 0, 0, mixed_precision=job.mixed_precision
        )
        budget = Budget(None, None, progress=False)
        problem = posing.tuned(data, hyper, small, how, budget)[0]
        found = solve(problem, Options(small, budget, trial_seconds=_TRIAL_SECONDS))
        samples, mode = (seconds / data.share for seconds in (*found.pass_seconds, 0.0)[:2])
        samples *= _flops_in_a_pass(method) / _flops_in_a_pass(small)
        if hyper.tune_precision and data.likelihood.classifies:
            setup += self._guard_seconds(hyper.scale())
        counts = zip(method.cost.passes, method.mode_passes, strict=True)
        fewest, most = (setup + own * samples + of_mode * mode for own, of_mode in counts)
        return Estimate(
            data.n_examples,
            weights,
            method.name,
            method.memory / 2**30,
            setup,
            samples,
            mode,
            (fewest, most),
            None if found.rows is None else round(found.rows / data.share),
            None if found.rows is None else method.size.block_rows,
        )

    def _guard_seconds(self, like: Tensor) -> float:
        """Time J v, of which the choice of a classifier's rule takes a known number."""
        data = self._data
        inputs, start = next(data.read([0])).inputs, self._clock()
        data.jacobian.jvp(inputs, like[None])
        each = (self._clock() - start) / count(inputs)
        return each * fitted_rule.products(data, self._job.n_samples)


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
    check_choice("prior", prior, ("g", "isotropic"))
    check_solve(solver, n_samples, tolerance)
    network = Network(model, likelihood.paired, output)
    resources = Resources(Limits(max_memory_gib=max_memory_gib, progress=False), network.device)
    with isolated(network.device):
        source = open_source(data, network.module)
        examples = preparation.open_training_set(
            network, source, likelihood, weights, memory=resources.memory_limit, model=model
        )
        check_precision(prior_precision, network)
        job = Job(prior, prior_precision, n_samples, solver, tolerance, mixed_precision)
        opened = resources.budget.seconds
        return Trial(examples, job, resources).run(opened)
