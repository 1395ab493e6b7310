"""How much heavier than Laplace's a regression's errors are taken to be.

The features were learnt from the very data that the posterior counts as evidence. That hides the
more of the errors, the larger the share of the targets that the weights can absorb. The forms and
the constants here did best on 54 small networks.
"""

import torch

from linlap.laplace.model.training_set import TrainingSet
from linlap.rule import MOST_DOF
from linlap.runtime import seeding

_FEWEST_DOF = 4.0  # at which the kurtosis becomes infinite
_TAILS_BY_LEVERAGE = 0.5  # what a mean leverage of one adds to one over the degrees of freedom
_RESIDUALS = 2**14  # that show the kurtosis


def dof_and_factor(data: TrainingSet, gamma: float) -> tuple[float, float]:
    """Return the degrees of freedom of the errors, and their variance's factor, from 1 to 2."""
    parameters = data.jacobian.network.module.named_parameters()
    others = sum(x.numel() for name, x in parameters if name not in data.last)
    if others <= data.jacobian.output_shape.numel():  # only biases, so Laplace's posterior is exact
        return MOST_DOF, 1.0
    leverage, excess = min(1.0, gamma / float(data.totals.rows.sum())), _excess_kurtosis(data)
    # A t with that excess has 4 + 6 / excess degrees of freedom.
    tails = excess / (4 * excess + 6) + _TAILS_BY_LEVERAGE * leverage
    dof = 1 / min(max(tails, 1 / MOST_DOF), 1 / _FEWEST_DOF)
    return dof, 1 + _FEWEST_DOF / dof * leverage**0.5


def _excess_kurtosis(data: TrainingSet) -> float:
    """Return that of the network's errors on its training data, each output in its own unit."""
    variances, squares = data.totals.squared_residual / data.totals.rows, []
    for batch in data.read(seeding.permutation(data.n_batches, "tails")):
        values = batch.residual()[0].double().square() / batch.by_direction(variances)
        squares.append(values[(batch.curvature.weights > 0) & values.isfinite()])
        if sum(map(len, squares)) >= _RESIDUALS:
            break
    found = torch.cat(squares)
    return max(0.0, float((found.square().mean() / found.mean().square()).nan_to_num()) - 3)
