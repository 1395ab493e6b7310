"""What a call asks for, and the size of its problem, from which each solver states its cost."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from linlap.laplace.ggn import factored_rows
from linlap.laplace.inference.conjugate_mode import ConjugateMode
from linlap.laplace.model.prior import Precision
from linlap.laplace.model.training_set import TrainingSet
from linlap.likelihoods import Likelihood
from linlap.network.network import Network
from linlap.solvers import registry
from linlap.solvers.budget import Budget
from linlap.solvers.interface import Record, Size
from linlap.solvers.registry import Method

# Numbers in a block of rows, past which it falls out of the cache or crowds the device.
_BLOCK_NUMBERS = {"cpu": 25_000_000, "cuda": 2_000_000_000}
# Rows in a block. Fewer leave the device idle, and more make the factorisation the main cost.
_BLOCK_ROWS = {"cpu": (256, 1024), "cuda": (1024, 1024)}
# A block of factored rows: the most numbers, and the fewest and the most rows. Each block reads and
# writes all the samples several times, which the rows must outweigh.
_FACTORED_NUMBERS, _FACTORED_ROWS = 320_000_000, (32, 256)
_TILE = 16  # the products of a block of 14 rows take twice as long as those of 16
_PRODUCT_PASSES = 6  # a row, or a pair of products, takes as long as this many forward passes
_WRITING_FLOPS = 200  # for each weight: writing out a row is bound by memory
_FLOPS_PER_SECOND = {"cpu": 3e10, "cuda": 3e12}  # in products, on one core; the GPU's is a guess
_ROUNDS = 10  # of tuning, for a solver that is exact in each
_SPARE_BYTES = 2**30  # a user would rather wait than have a fit take more than this beyond need
# With an operator the spectrum is too wide for stochastic steps, unless there are so many batches.
_MANY_BATCHES = 16
# Of a regression's signal over its network's squared error. Each row then pins the weights down.
_NOISELESS = 1e3


@dataclass(frozen=True, eq=False)
class Job:
    """The arguments of `fit`, or those that a posterior goes on with."""

    network: Network
    likelihood: Likelihood
    budget: Budget
    weights: Any
    n_samples: int
    solver: str
    tolerance: float | None
    mixed_precision: bool
    seed: int = 0
    prior: str = "g"
    prior_precision: Precision = None
    # What an earlier call has decided, by the names in a state file. A resumed fit thus keeps the
    # choices that followed from the memory that was free.
    settled: Record = field(default_factory=dict)

    def __post_init__(self) -> None:
        registry.check_choice("prior", self.prior, ("g", "isotropic"))
        registry.check_solve(self.solver, self.n_samples, self.tolerance)

    def method(self, data: TrainingSet, guess_rows: bool = False) -> Method:
        """Return the method to use, or refuse what cannot fit.

        Unless `guess_rows`, no row counts until the data is read, so no job is refused in error.
        """
        size = _size(data, self.n_samples)
        if guess_rows:  # thinning leaves a classifier about a row for each example
            size = replace(
                size, kept_rows=data.n_examples if data.likelihood.classifies else size.rows
            )
        sizes = [
            replace(size, block_rows=rows, row_numbers=numbers)
            for rows, numbers in _blocks(data, size.columns)
            if rows <= self.settled.get("block rows", math.inf)
        ]
        remedy = (
            f"Lower n_samples from {self.n_samples}, or select fewer than these {size.weights:,} "
            "weights, as with weights='last_layer'."
        )
        solver = self.settled.get("solver", "auto") if self.solver == "auto" else self.solver
        tolerance = self.tolerance or self.settled.get("tolerance")
        return registry.choose(solver, tolerance, sizes, self.budget, remedy)


def _size(data: TrainingSet, n_samples: int) -> Size:
    jacobian = data.jacobian
    weights, columns = jacobian.network.size, n_samples + 1
    batch_outputs = data.batch_size * data.n_outputs / data.n_examples
    numbers = 6 * (columns + 2) * weights + 4 * columns * batch_outputs
    if data.likelihood.is_large:  # only a few sequences' outputs exist at a time
        numbers = 6 * (columns + 2) * weights + 8 * batch_outputs
    if data.likelihood.classifies and data.solves_mode:
        numbers += 3 * data.n_outputs
    itemsize, product = jacobian.network.dtype.itemsize, _PRODUCT_PASSES * jacobian.example_flops
    few_measurements = data.likelihood.has_operator and data.n_batches < _MANY_BATCHES
    totals = data.totals
    product_flops = data.n_examples * columns * product
    speed = _FLOPS_PER_SECOND.get(jacobian.network.device.type, _FLOPS_PER_SECOND["cpu"])
    return Size(
        rows=data.n_rows,
        kept_rows=data.totals.typical_rows,
        weights=weights,
        columns=columns,
        groups=len(data.totals.curvature),
        itemsize=itemsize,
        explicit=True,
        block_rows=1,
        batch_outputs=batch_outputs,
        base_bytes=itemsize * numbers + 4 * jacobian.example_bytes * data.batch_size,
        spare_bytes=_SPARE_BYTES,
        row_flops=product + _WRITING_FLOPS * weights,
        product_flops=product_flops,
        mode_flops=data.likelihood.classifies * ConjugateMode.PASSES[1] * data.n_examples * product,
        rounds=_ROUNDS,
        stiff=few_measurements,
        noiseless=bool((totals.squared_response > _NOISELESS * totals.squared_residual).any()),
        product_seconds=product_flops / speed,
    )


def _blocks(data: TrainingSet, columns: int) -> Iterator[tuple[int, int | None]]:
    """Yield the rows in a block and the numbers in a factored row, from fastest to smallest."""
    network = data.jacobian.network
    if (factoring := factored_rows.choose(data.jacobian, columns)) is not None:
        fewest, most = _FACTORED_ROWS
        rows = min(most, _FACTORED_NUMBERS // factoring.row_numbers // _TILE * _TILE)
        while rows >= fewest:
            yield rows, factoring.row_numbers
            rows //= 2
    kind = network.device.type if network.device.type in _BLOCK_ROWS else "cpu"
    fewest, most = _BLOCK_ROWS[kind]
    # A block's Gram matrix should cost no more than its rows do.
    balanced = _PRODUCT_PASSES * data.jacobian.example_flops // (2 * network.size)
    rows = int(min(max(balanced, fewest), most, _BLOCK_NUMBERS[kind] // network.size))
    rows = _TILE * max(1, rows // _TILE)
    while rows:
        yield rows, None
        rows //= 2
