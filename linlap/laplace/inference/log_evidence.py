"""The value of the linear model's evidence. `evidence.py` finds its maximum without it."""

import math

from linlap.laplace.inference.linear_model import LinearModel
from linlap.metrics import Score
from linlap.solvers.budget import Budget
from linlap.solvers.determinant import Determinant, log_determinant


def log_evidence(model: LinearModel, budget: Budget) -> tuple[Score, Determinant]:
    """Return log p(y | h) - |m|^2 / 2 - log det(H) / 2, with the mode m in the prior's units.

    A mode that was solved for roughly has a gradient g, and the peak is g'H^-1 g / 2 higher.
    Where a likelihood's quadratic stands in for it, their difference at the mode counts as error.
    """
    operator, data = model.operator, model.operator.data
    mode, move = (model.mode / operator.scale).double(), model.move
    height, gradient, excess = -float(mode.square().sum()) / 2, -mode, 0.0
    for batch in data.read_with_bar(list(range(data.n_batches)), "scoring the mode"):
        outputs = model.outputs(batch, data.jacobian.jvp(batch.inputs, move)[0])
        value, slope = model.log_likelihood(batch, outputs)
        height += value
        excess += model.excess(batch, outputs, value)
        gradient += data.jacobian.vjp(batch.inputs, slope[None])[0] * operator.scale
    classifies = data.likelihood.classifies
    samples = model.samples[: operator.n_samples] / operator.scale if classifies else None
    found = log_determinant(operator, model.method, budget, gradient[None], samples)
    # A softmax's H is that at the network's outputs, which are often the surer and so the flatter.
    doubt = found.form / 2 if classifies else 0.0
    error = math.hypot(found.error, found.form_error, doubt, 2 * excess) / 2
    return Score(height + (found.form - doubt - found.value) / 2, error), found
