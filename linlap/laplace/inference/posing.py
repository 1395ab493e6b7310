"""From a training set and a prior to the solvers' problem, and from its answers to samples."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from linlap.laplace.ggn import factored_rows
from linlap.laplace.ggn.operator import GGNOperator
from linlap.laplace.ggn.row_cache import RowCache
from linlap.laplace.inference.mackay import MacKay
from linlap.laplace.model.prior import Hyperparameters
from linlap.laplace.model.training_set import TrainingSet
from linlap.runtime import seeding
from linlap.solvers.budget import Budget
from linlap.solvers.registry import Method
from linlap.solvers.solve import Problem

# Rows in bfloat16 leave a few percent of error in the samples, which a finer tolerance would show.
_LEAST_MIXED_TOLERANCE = 0.1
# The mean |g|^2 / noise of a row, past which bfloat16, and then float32, cannot tell the noise
# from the rounding in a block's Gram matrix.
_HALF_STIFFNESS, _SINGLE_STIFFNESS = 50, 3e3
_LOGIT_TOLERANCE = 1 / 8  # of the solve's, so that finite differences add nothing that shows


@dataclass(frozen=True)
class Provenance:
    """How the samples were drawn, so that more can be drawn in the same way."""

    solver: str
    tolerance: float
    seed: int
    n_examples: int
    data: str | None = None  # its fingerprint, where that is known
    automatic: bool = False  # whether the solver and the tolerance were left to the defaults
    mixed_precision: bool = True
    zeros: str | None = None  # the fingerprint of its labels of class 0, where that is known
    ways: dict[str, str] = field(default_factory=dict)  # in which each derivative was taken
    noise_by_example: bool = False  # whether the rows' weights hold their known levels of noise


def prior_draws(like: Tensor, n_samples: int, seed: int, first: int = 0) -> Tensor:
    """Return draws for the samples from number `first` on, in the solvers' coordinates."""
    return seeding.normal((n_samples, len(like)), like, seed, first, "prior")


def pose(
    data: TrainingSet,
    method: Method,
    mixed_precision: bool,
    centres: Tensor,
    scale: Tensor,
    noise: Tensor,
    logit_variance: float,
    spare_bytes: float = 0.0,
    **fields: Any,
) -> GGNOperator:
    """Return the operator, in the lowest precisions that its conditioning allows."""
    trace = logit_variance * float((data.totals.curvature / noise).sum())
    stiffness, row_dtype = trace / max(data.totals.typical_rows, 1), scale.dtype
    if stiffness > _SINGLE_STIFFNESS:
        centres = centres.double()
    is_rough = method.tolerance >= _LEAST_MIXED_TOLERANCE
    rounds = mixed_precision and is_rough and centres.dtype == torch.float32
    if rounds and stiffness < _HALF_STIFFNESS * method.bearable_rounding:
        row_dtype = data.jacobian.fast_dtype()
    size = method.size
    return GGNOperator(
        data=data,
        centres=centres,
        n_samples=size.columns - 1,
        scale=scale,
        noise=noise.to(centres),
        logit_variance=logit_variance,
        block_rows=size.block_rows,
        row_dtype=row_dtype,
        logit_tolerance=_LOGIT_TOLERANCE * method.tolerance,
        kept=RowCache(spare_bytes, data.jacobian.example_flops, rounds),
        factoring=factored_rows.choose(data.jacobian, size.columns) if size.row_numbers else None,
        **fields,
    )


def tuned(
    data: TrainingSet,
    hyper: Hyperparameters,
    method: Method,
    how: Provenance,
    budget: Budget,
    spare_bytes: float = 0.0,
) -> tuple[Problem, MacKay]:
    """Return a first fit's problem, and what keeps its hyper-parameters and their history."""
    centres, mode = prior_draws(hyper.scale(), method.size.columns - 1, how.seed), None
    if hyper.tuned and not data.likelihood.classifies:  # the mode solves the samples' own system
        centres = F.pad(centres, (0, 0, 0, 1))
    elif hyper.tuned and data.solves_mode:
        mode = torch.zeros_like(centres[0])

    def at_present() -> GGNOperator:
        prior = hyper.scale(), hyper.noise, hyper.logit_variance
        fields: dict[str, Any] = {"key": (how.seed, 0), "mode_start": mode}
        return pose(data, method, how.mixed_precision, centres, *prior, spare_bytes, **fields)

    tuner = MacKay(hyper, at_present, budget)
    return Problem(tuner.operator, tuner if hyper.tuned else None), tuner


def offsets(answers: Tensor, operator: GGNOperator) -> Tensor:
    """Return a solver's answers as offsets of the weights, the same in every process."""
    found = operator.peers.copy((answers * operator.scale).to(operator.scale))
    if not found.isfinite().all():
        raise ValueError(
            "The samples contain NaN or infinity, so some example's gradient does. Look for a "
            "square root, a norm or a logarithm taken at zero, or use the model in float64."
        )
    return found
