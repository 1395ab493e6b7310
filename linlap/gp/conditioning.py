"""From a prior and data to representer weights."""

from dataclasses import dataclass

import torch
from torch import Tensor

from linlap.arrays import Columns
from linlap.files.states import StateFile
from linlap.gp import operator
from linlap.gp.dual_descent import DualDescent
from linlap.gp.matrix import KernelMatrix, diagonal, rounding_error
from linlap.gp.prior import SAMPLE_BYTES, PriorFunctions
from linlap.gp.variance import probes
from linlap.solvers import registry
from linlap.solvers.budget import Budget
from linlap.solvers.interface import Record, Size
from linlap.solvers.registry import Method
from linlap.solvers.solve import Problem, Run, Solution, solve

# Of the prior variance. With less noise, repeated inputs make the weights too large for float64.
_NOISE_FLOOR = 1e-10
_ORDERS_PER_CALL = 2**32  # more than any call has passes
_ENTRY_FLOPS = 30  # for an entry of K, besides three for each number in a point
_COSTLY_ENTRY_FLOPS = 640  # for a kernel with no random features, such as a deep network's
# A faster solver may take this much: enough for CG on 600,000 points. Past that a pass takes
# hours on a CPU, and the dual solver has an answer within its first.
_SPARE_BYTES = 8e9
# A pass on one typical core: seconds for each entry, and for each point. A GPU is this much faster.
_ENTRY_SECONDS, _POINT_SECONDS, _GPU_SPEED = 2.5e-9, 2e-5, 100


@dataclass(frozen=True)
class Model:
    """The prior and the data. `y` has the user's shape, and `mean` one entry for each output."""

    prior: PriorFunctions
    mean: Tensor
    noise_std: Tensor | float  # one level, or each point's
    x: Tensor
    y: Tensor
    units: Tensor | None = None  # each output's noise, in multiples of `noise_std`
    scales: Tensor | None = None  # each output's prior deviation, in multiples of the kernel's
    x_columns: Columns = None
    y_columns: Columns = None

    @property
    def typical_unit(self) -> float:
        return 1.0 if self.units is None else float(self.units.square().mean().sqrt())

    @property
    def residuals(self) -> Tensor:
        """The targets less their mean, (outputs, points)."""
        return (self.y.reshape(len(self.x), -1) - self.mean).T


@dataclass(frozen=True)
class Settings:
    """What the user asked for, which also holds for later updates."""

    solver: str
    tolerance: float | None
    n_samples: int
    seed: int


@dataclass(frozen=True)
class Representers:
    weights: Tensor  # (samples + outputs + any probes, points), in the precision of the solve
    noise: Tensor | float  # the variance that was solved at, or each point's
    solver: str
    tolerance: float
    error: float
    shortfall: str | None  # why the solve stopped early
    passes: float


def choose_method(
    settings: Settings, x: Tensor, outputs: int, has_features: bool, budget: Budget
) -> Method:
    """Return the method to use, or refuse a job that cannot fit."""
    n, rows = len(x), min(len(x), operator.block_size(len(x)))
    columns = settings.n_samples + outputs
    entry = max(_ENTRY_FLOPS + 3 * x[0].numel(), 0 if has_features else _COSTLY_ENTRY_FLOPS)
    seconds = n * (_ENTRY_SECONDS * n + _POINT_SECONDS) / (_GPU_SPEED if x.is_cuda else 1)
    size = Size(
        rows=n,
        kept_rows=n,
        weights=n,
        columns=columns,
        groups=1,
        itemsize=x.itemsize,
        explicit=False,
        block_rows=rows,
        batch_outputs=operator.BATCH,
        base_bytes=4 * x.itemsize * n * columns
        + SAMPLE_BYTES * settings.n_samples
        + 2 * x.nbytes
        + 24 * rows**2,
        preconditioner_bytes=n
        * (12 * operator.preconditioner_rank(x, budget.allowed_bytes()) + 64 * operator.NEIGHBOURS),
        spare_bytes=_SPARE_BYTES,
        row_flops=n * entry,
        product_flops=n**2 * (entry + 2 * columns),
        stiff=True,
        own_solvers={"sgd": DualDescent},
        product_seconds=seconds,
    )
    remedy = f"Lower n_samples from {settings.n_samples}, or use fewer than {len(x):,} points."
    return registry.choose(settings.solver, settings.tolerance, [size], budget, remedy)


def condition(
    model: Model, settings: Settings, budget: Budget, saved: Record, file: StateFile | None = None
) -> tuple[Representers, Solution]:
    """Solve for the model's targets, from any "weights" in `saved`. `file` keeps the progress.

    Each output is solved in its own unit, so that the tolerance means the same for all.
    """
    prior, kernel, x, units = model.prior, model.prior.kernel, model.x, model.units
    start, calls = saved.get("weights"), saved.get("calls", 0)
    method = choose_method(settings, x, len(model.mean), not prior.approximate, budget)
    factorises = method.kind.FACTORISES
    floor = _NOISE_FLOOR * float(diagonal(kernel, x.double()).mean())
    levels = torch.as_tensor(model.noise_std, dtype=torch.float64, device=x.device)
    levels = levels.square().clamp(min=floor)
    noise = levels if levels.ndim else float(levels)
    bearable = method.kind.BEARABLE_ROUNDING * method.tolerance * float(levels.min())
    if x.dtype != torch.float64 and not (bearable and rounding_error(kernel, x) < bearable):
        x = x.double()

    extra = [probes(x, settings.seed)] if prior.approximate and not factorises else []
    targets = torch.cat([prior(x).neg_(), model.residuals.to(x), *extra])
    sizes = targets.new_ones(len(targets), 1)
    if units is not None:
        sizes[settings.n_samples : settings.n_samples + len(units), 0] = units
        targets /= sizes
    if start is not None:
        padding = (0, len(x) - start.shape[1], 0, len(targets) - len(start))
        start = torch.nn.functional.pad(start.to(x), padding) / sizes
    matrix = operator.KernelOperator(
        KernelMatrix(kernel, x, factorises, budget.group),
        targets,
        noise,
        settings.n_samples,
        settings.seed,
        None if factorises else start,
        budget.allowed_bytes(),
        # Calls that each end within a pass must not all visit the same points.
        calls * _ORDERS_PER_CALL,
    )

    def keep(run: Run, last: bool) -> None:
        def record() -> Record:
            return {
                "weights": (run.solver.solution() * sizes).nan_to_num_(0, 0, 0),
                "calls": calls + 1,
            }

        if file is not None:
            file.save(record, last)

    found = solve(Problem(matrix, method), budget, keep=keep)
    weights = budget.group.copy(found.answers if units is None else found.answers * sizes)
    if not all(column.isfinite().all() for column in weights):
        raise ValueError(
            "The solve gave NaN or infinity. Check that the kernel is finite and positive "
            "semi-definite at every input, or raise noise_std."
        )
    return Representers(weights, noise, method.name, **vars(found.outcome)), found
