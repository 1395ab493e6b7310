"""The value of a Gaussian process's evidence."""

import math
from collections.abc import Generator
from dataclasses import replace

from torch import Tensor

from linlap.gp.conditioning import Model, Representers, Settings, choose_method
from linlap.gp.matrix import KernelMatrix
from linlap.gp.operator import KernelOperator
from linlap.metrics import Score
from linlap.runtime import seeding
from linlap.solvers.budget import Budget, finish
from linlap.solvers.determinant import Determinant, by_cholesky, by_quadrature, probe_count
from linlap.solvers.registry import Method

_FLOOR = 0.1  # what no eigenvalue of the preconditioned matrix is expected to be below


def log_evidence(
    model: Model,
    settings: Settings,
    solution: Representers,
    weights: Tensor,
    units: Tensor,
    budget: Budget,
) -> tuple[Score, Determinant]:
    """Return the log-density of the model's residuals r under units^2 (K + noise).

    `weights` are their representer weights w. With A = K + noise and the gap g = r - A w,
    r'A^-1 r is w'(r + g) + g'A^-1 g, however rough w is.
    """
    # Some solvers bear any rounding in K, and a determinant does not.
    x, (outputs, points) = model.x.double(), weights.shape
    count = probe_count(settings.n_samples, points)
    asked = Settings(solution.solver, solution.tolerance, count, settings.seed)
    method = choose_method(asked, model.x.to(weights), outputs, True, budget)
    matrix = KernelMatrix(model.prior.kernel, x, method.kind.FACTORISES)
    targets, memory = x.new_zeros(count, points), budget.allowed_bytes()
    operator = KernelOperator(matrix, targets, solution.noise, count, settings.seed, None, memory)
    residuals, weights = (part.double() / units[:, None] for part in (model.residuals, weights))
    gap = residuals - finish(operator.gram_matvec(weights)) - operator.variances * weights
    found = _determinant(operator, method, budget, gap)
    misfit = float((weights * (residuals + gap)).sum()) + found.form
    volume = found.value + float((2 * math.pi * operator.variances).log().sum())
    value = -(misfit + outputs * volume) / 2 - points * float(units.double().log().sum())
    return Score(value, math.hypot(outputs * found.error, found.form_error) / 2), found


def _determinant(
    operator: KernelOperator, method: Method, budget: Budget, vectors: Tensor
) -> Determinant:
    """Return the log-determinant, and the quadratic form of `vectors`, (k, points) in float64.

    The preconditioner's determinant is known, so the probes estimate only what it misses.
    """
    if method.kind.FACTORISES:
        return by_cholesky(operator, lambda rows: vectors)
    inverse, noise = operator.preconditioner(), operator.variances.double()

    def product(white: Tensor) -> Generator[float, None, Tensor]:
        values = inverse.root_transpose(white)
        return inverse.root((yield from operator.gram_matvec(values)).double() + noise * values)

    probes = seeding.normal((operator.n_samples, len(noise)), noise, "determinant").sign()

    def logarithm(shifts: Tensor, resolvents: Tensor) -> Tensor:
        return len(noise) / (1 + shifts) - resolvents

    found = by_quadrature(product, probes, inverse.root(vectors), logarithm, _FLOOR, budget)
    return replace(found, value=found.value + inverse.log_determinant() - float(noise.log().sum()))
