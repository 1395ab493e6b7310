"""The value of a Gaussian process's evidence."""

import math

from torch import Tensor

from linlap.gp.conditioning import Representers, Settings, choose_method
from linlap.gp.matrix import KernelMatrix
from linlap.gp.operator import KernelOperator
from linlap.kernels import Kernel
from linlap.metrics import Score
from linlap.solvers.budget import finish
from linlap.solvers.determinant import Determinant, log_determinant, probe_count
from linlap.solvers.resources import Resources


def log_evidence(
    kernel: Kernel,
    x: Tensor,
    residuals: Tensor,
    weights: Tensor,
    units: Tensor,
    solution: Representers,
    settings: Settings,
    resources: Resources,
) -> tuple[Score, Determinant]:
    """Return the log-density of `residuals`, (outputs, points), under units^2 (K + noise).

    `weights` are their representer weights w. With A = K + noise and the gap g = r - A w,
    r'A^-1 r is w'(r + g) + g'A^-1 g, however rough w is.
    """
    outputs, points = residuals.shape
    count = probe_count(settings.n_samples, points)
    asked = Settings(solution.solver, solution.tolerance, count, settings.seed)
    method = choose_method(asked, x, outputs, True, resources)
    # Some solvers bear any rounding in K, and a determinant does not.
    x = x.double()
    operator = KernelOperator(
        KernelMatrix(kernel, x, method.dense),
        x.new_zeros(count, points),
        solution.noise,
        count,
        settings.seed,
        None,
        resources.allowed_bytes(),
    )
    residuals, weights = (part.double() / units[:, None] for part in (residuals, weights))
    gap = residuals - finish(operator.gram_matvec(weights)) - operator.variances * weights
    found = log_determinant(operator, method, resources.budget, gap)
    misfit = float((weights * (residuals + gap)).sum()) + found.form
    volume = found.value + float((2 * math.pi * operator.variances).log().sum())
    value = -(misfit + outputs * volume) / 2 - points * float(units.double().log().sum())
    return Score(value, math.hypot(outputs * found.error, found.form_error) / 2), found
