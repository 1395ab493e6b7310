"""`linlap.estimate`: what a fit would cost, from timing its own steps on a few examples."""

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import nn

from linlap.autodiff.modes import isolated
from linlap.autodiff.network import Network
from linlap.laplace import cost, sampling
from linlap.laplace.prior import Hyperparameters, Precision, check_precision
from linlap.likelihoods import Heteroscedastic, Likelihood, names
from linlap.solvers.convergence import check_choice, check_limits

_TRIAL_FLOPS = 2e11  # in a forward pass over the examples that are timed
_TRIAL_SECONDS = 10.0  # for each solver, once it is warm
# Guesses at the passes of a tuned fit: few and many.
_PASSES = {"dual": (4, 10), "sgd": (40, 160), "cg": (15, 60), "exact": (1, 1)}
_MODE_PASSES = {"exact": (20, 100)}


@dataclass(frozen=True)
class Estimate:
    """The cost of a fit in one process. The times for a pass are measured; their number is not."""

    n_examples: int
    n_weights: int
    solver: str
    memory_gib: float  # what the fit adds on the model's device
    setup_seconds: float
    sample_pass_seconds: float
    mode_pass_seconds: float  # zero if the fit needs no separate mode
    total_seconds: tuple[float, float]  # with few and with many passes
    rows: int | None  # in a pass of the dual solver
    block_rows: int | None

    def __str__(self) -> str:
        rows = f", {self.rows:,} rows in blocks of {self.block_rows}" if self.rows else ""
        lines = {
            "job": f"{self.n_examples:,} examples, {self.n_weights:,} weights",
            "solver": self.solver + rows,
            "memory": f"about {self.memory_gib:.1f} GiB more",
            "set-up": _duration(self.setup_seconds),
            "a pass for the samples": _duration(self.sample_pass_seconds),
            "a pass for the mode": self.mode_pass_seconds and _duration(self.mode_pass_seconds),
            "the whole fit, at a guess": " to ".join(map(_duration, self.total_seconds)),
        }
        return "\n".join(f"{name:<27}{value}" for name, value in lines.items() if value)


def _duration(seconds: float) -> str:
    for unit, length in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:,.1f} {unit}"
    return f"{seconds:.1f} seconds"


def estimate(
    model: nn.Module,
    data: object,
    likelihood: str | Likelihood,
    *,
    weights: str | Sequence[str] | None = None,
    prior: str = "g",
    prior_precision: Precision = None,
    n_samples: int = 64,
    solver: str = "auto",
    tolerance: float | None = None,
    max_memory_gib: float | None = None,
) -> Estimate:
    """Return the time and memory that `fit` would need with these arguments, without fitting."""
    likelihood = names.resolve(likelihood, None)
    check_choice("prior", prior, ("g", "isotropic"))
    check_choice("solver", solver, ("auto", *sampling.TOLERANCES))
    check_limits(n_samples, tolerance=tolerance, max_memory_gib=max_memory_gib)
    network = Network(model, paired=isinstance(likelihood, Heteroscedastic))
    allowed = 2**30 * (max_memory_gib or math.inf)
    with isolated(network.device):
        examples = sampling.open_training_set(network, data, likelihood, weights, False, allowed)
        check_precision(prior_precision, network)
        examples.restrict(min(1024, max(16, _TRIAL_FLOPS / examples.jacobian.example_flops)))
        start = _clock(network.device)
        solver = cost.settle(examples, solver, n_samples, allowed)
        surveyed = _clock(network.device)
        hyper = Hyperparameters(examples, prior, prior_precision, seed=0)
        # Only the g-prior reads all the data for its scale.
        scaling = (_clock(network.device) - surveyed) / (examples.share if prior == "g" else 1)
        setup = (surveyed - start) / examples.share + scaling

        tolerance = tolerance or sampling.TOLERANCES[solver]
        tuning = sampling.prepare_tuning(examples, hyper, solver, tolerance, n_samples, seed=0)
        samples, *modes = (
            _seconds_per_pass(part.advance(), network.device) / examples.share
            for part in tuning.parts
        )
    mode = sum(modes)
    counts = zip(_PASSES[solver], _MODE_PASSES.get(solver, _PASSES["dual"]), strict=True)
    few, many = (setup + own * samples + of_mode * mode for own, of_mode in counts)
    ids = getattr(tuning.solver, "ids", None)
    return Estimate(
        examples.n_examples,
        network.size,
        solver,
        cost.memory(examples, solver, n_samples) / 2**30,
        setup,
        samples,
        mode,
        (few, many),
        None if ids is None else round(len(ids) / examples.share),
        None if ids is None else examples.block_rows,
    )


def _clock(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def _seconds_per_pass(steps: Iterator[float], device: torch.device) -> float:
    """Time the steps after the first, which also settles the roads and touches fresh memory."""
    marks = [(0.0, _clock(device))]
    for passes in steps:
        marks.append((marks[-1][0] + passes, _clock(device)))
        if marks[-1][1] - marks[1][1] > _TRIAL_SECONDS:
            break
    first, last = marks[1 if len(marks) > 2 else 0], marks[-1]
    # Among examples that the network is sure of, the dual solver may keep no row.
    return (last[1] - first[1]) / (last[0] - first[0]) if last[0] > first[0] else 0.0
