"""`linlap.gp.fit`."""

import math
from numbers import Real
from pathlib import Path
from typing import Any, Literal

import torch

from linlap.files import storage
from linlap.files.states import StateFile
from linlap.gp import inputs
from linlap.gp.conditioning import Model, Settings, choose_method, condition
from linlap.gp.hyperparameters import learn
from linlap.gp.inputs import are_classes
from linlap.gp.posterior import Posterior
from linlap.gp.prior import draw_prior
from linlap.kernels.base import as_kernel
from linlap.runtime.devices import working_device
from linlap.runtime.precision import isolated
from linlap.solvers.budget import Budget
from linlap.solvers.interface import Record
from linlap.solvers.registry import check_solve


def fit(
    kernel: Any,
    x: Any,
    y: Any,
    *,
    noise_std: Any = None,
    prior_mean: float | Literal["average"] = 0.0,
    n_samples: int = 64,
    solver: str = "auto",
    tolerance: float | None = None,
    max_passes: float | None = None,
    max_minutes: float | None = None,
    max_memory_gib: float | None = None,
    state: str | Path | None = None,
    seed: int = 0,
    distributed: bool | None = None,
    progress: bool = True,
) -> Posterior:
    """Return the posterior of a Gaussian process f, given the targets y = f(x) + noise.

    Args:
        kernel: A kernel from `linlap.kernels`, or a function of `(x1, x2)` that returns their
            matrix. Hyper-parameters that it leaves as None are learnt by the evidence.
        x: The inputs, with a row for each point. A frame's columns are matched by name later.
        y: The targets, of shape (points,) or (points, outputs). If the noise is learnt, each
            output gets its own, and its own scale too unless the kernel's amplitude is given.
        noise_std: The standard deviation of the noise. None learns it. Give a number, or a known
            level for each point, in which case new points get the root mean square of those.
        prior_mean: The mean of f far from the data: a number, or `"average"` for the targets'.
        n_samples: How many samples to draw.
        solver: `"exact"`, `"cg"`, `"dual"`, `"sgd"`, or `"auto"` to choose by size.
        tolerance: The error at which the solve stops. It is roughly the mean's error in posterior
            standard deviations. The default is 0.05, or 0.1 for `"sgd"` and 0.005 for `"exact"`.
        max_passes: Stop after this many passes over the kernel's matrix, with a
            `ConvergenceWarning`. Without this or `max_minutes` the limit is 1,000 passes, or for
            `"sgd"` 20,000 steps and at least 200 passes.
        max_minutes: Stop after this long, with a `ConvergenceWarning`. Learning the kernel, the
            set-up and the first step always run.
        max_memory_gib: The memory that the solve may add on the device of `x`, if that is less
            than is free. It limits the choice of solver and the size of the preconditioner.
        state: A file that keeps the progress, every few minutes and at the end. The same call
            goes on from it, and gives the same result within the tolerance. That call may have
            another solver, tolerance or budget.
        seed: Fixes every random draw.
        distributed: Under torchrun the processes share the work, if all make this call within a
            minute. True waits for them without limit, and False has each work alone.
        progress: Whether to show progress bars.

    >>> x = torch.linspace(0, 3, 30)
    >>> posterior = linlap.gp.fit(linlap.kernels.RBF(1.0, 1.0), x, x.sin(), noise_std=0.01)
    >>> round(float(posterior.predict([1.5708]).mean), 1)
    1.0
    """
    check_solve(solver, n_samples, tolerance)
    if prior_mean != "average" and not (isinstance(prior_mean, Real) and math.isfinite(prior_mean)):
        raise ValueError(f"prior_mean must be a number or 'average', not {prior_mean!r}.")
    settings = Settings(solver, tolerance, int(n_samples), int(seed))
    first = x[0] if isinstance(x, list | tuple) and x else x
    device = working_device(first.device if isinstance(first, torch.Tensor) else "cpu")
    columns = {"x_columns": inputs.names_of(x), "y_columns": inputs.names_of(y)}
    shared_noise = noise_std if isinstance(noise_std, Real | None) else "given"
    job = (kernel, shared_noise, prior_mean, settings, state is None, columns)
    budget = Budget(device, max_passes, max_minutes, max_memory_gib, progress)

    with budget.shared(lambda: job, distributed) as group, isolated(device), torch.no_grad():
        x, y = inputs.as_data(x, y)
        x, y, level = inputs.pooled(x, y, inputs.as_noise(noise_std, x), group)
        table = y.reshape(len(y), -1)
        choose_method(settings, x, table.shape[1], True, budget)  # to refuse before learning
        kernel = inputs.checked_kernel(as_kernel(kernel), x, group)

        def describe() -> Record:
            some = x[:8].double()
            return {
                "data": storage.digest([x, y]),
                "kernel": f"{float(kernel(some, some).norm()):.4e}",  # it may be the user's code
                "noise_std": storage.digest([level]) if isinstance(level, torch.Tensor) else level,
                "prior_mean": str(prior_mean if prior_mean == "average" else float(prior_mean)),
                "n_samples": settings.n_samples,
                "seed": settings.seed,
            }

        file = StateFile(state, "gaussian process state", device, group)
        file.check(describe)
        shares = inputs.precision_shares(level, table)
        mean = shares @ table if prior_mean == "average" else table[0] * 0 + float(prior_mean)
        # Classes are compared with each other, so they have one unit.
        apart = not are_classes(table)
        learnt = learn(kernel, x, table - mean, level, settings.seed, progress, group, apart)
        prior = draw_prior(learnt.kernel, x, settings.n_samples, settings.seed)
        model = Model(prior, mean, learnt.noise_std, x, y, learnt.units, learnt.scales, **columns)
        solution, found = condition(model, settings, budget, file.saved, file)
        posterior = Posterior(model, settings, solution, found.factor)
    found.outcome.warn()
    return posterior
