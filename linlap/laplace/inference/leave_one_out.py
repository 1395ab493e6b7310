"""Each training example as the linear model would predict it without that example.

Let V be the posterior covariance of an example's outputs, B = L L' the curvature that the example
added, and g the gradient of its log-likelihood at the mode's outputs h. Without the example, the
covariance is W = (V^-1 - B)^-1 and the mean is h - W g. For a Gaussian likelihood this is exact.

With V from K samples, the inverse is too large by a share that grows as the leverages' sum over K.
Shrinking V by one factor for each example takes that away, by random matrix theory.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from linlap.laplace.inference.linear_model import LinearModel
from linlap.laplace.model.examples import Examples
from linlap.likelihoods.targets import along
from linlap.prediction import Prediction
from linlap.solvers.budget import ConvergenceWarning, finish
from linlap.solvers.interface import Solver

_HELD = 2**24  # numbers in the rows of J, or in the samples' outputs, that exist at one time
_ERRORS = 3  # a leverage within so many of its errors of one cannot be told from one
# The error of an exact leverage. In float32 it is the residual's rounding, and in float64 that of
# V, which is a small difference between the prior's variance and what the data explains.
_ROUNDING = 1e-5
_CROWDING = 0.25  # past which the samples' noise in the means shows in the scores
_BISECTIONS = 30


def leave_one_out(model: LinearModel, converged: bool) -> tuple[Prediction, list[Warning]]:
    """Return the predictions in the order of the user's data, and any doubts about them."""
    data, vectors = model.operator.data, torch.cat([model.samples, model.move])
    if data.likelihood.has_operator:
        raise ValueError(
            "leave_one_out leaves out whole examples, which says little about an operator's single "
            "measurements. Fit without some measurements, and score the prediction of those."
        )
    data.source.check_order()
    if exact := model.method.kind.FACTORISES and model.method.make(model.operator):
        finish(exact.advance(model.method.tolerance))
    count, parts, places, factors, unsure = len(model.samples), [], [], [], 0
    for batch in _pieces(model, len(vectors) + (vectors.shape[1] if exact else 0)):
        products = data.jacobian.jvp(batch.inputs, vectors)
        outputs, deviations = model.outputs(batch, products[-1]), products[:-1]
        roots = _exact_roots(model, exact, batch) if exact else deviations / math.sqrt(count)
        part, is_unsure, factor = _without(model, batch, outputs, deviations, roots, not exact)
        factors.append(factor)
        parts.append(part)
        places.append(batch.rows)
        unsure += int(is_unsure.sum())
    # How many directions of its outputs an example decides, for each sample.
    crowding = float((1 / torch.cat(factors) - 1).median())
    found = Prediction.joined(parts)[torch.cat(places).argsort()]
    return found, list(_doubts(model, unsure, crowding, converged))


def _doubts(model: LinearModel, unsure: int, crowding: float, converged: bool) -> Iterator[Warning]:
    data = model.operator.data
    if not converged:
        yield ConvergenceWarning(
            "The fit did not converge, and these predictions magnify its errors. Fit again with a "
            "higher max_passes or max_minutes."
        )
    if data.noise_by_example:
        yield UserWarning(
            "The noise in these predictions is the typical level, and not each example's own. To "
            "score a target, use `mean`, and `variance` plus that example's noise_std squared."
        )
    means, remedy = f"{len(model.samples)} samples", "Call add_samples, or fit with solver='exact'."
    if model.method.kind.FACTORISES:
        means, remedy = "the arithmetic", "Fit with a larger noise_std or prior_precision."
    if crowding > _CROWDING:
        needed = math.ceil(len(model.samples) * crowding / _CROWDING)
        yield UserWarning(
            f"An example has too many outputs for {means}, so these predictions are noisy and "
            f"their log_prob is too low. Call add_samples until there are about {needed:,}, or fit "
            "with solver='exact'."
        )
    if unsure:
        yield UserWarning(
            f"{unsure:,} of the {data.n_examples:,} examples decide their own fit so much that "
            f"{means} cannot tell what is left without them. Their predictions are rough, and may "
            f"be too sure and too close to their own targets. {remedy}"
        )


def _pieces(model: LinearModel, per_output: int) -> Iterator[Examples]:
    data = model.operator.data
    for batch in data.read_with_bar(list(range(data.n_batches)), "leaving out"):
        if len(batch.rows) != len(batch.outputs):
            raise ValueError(
                f"The loader made {len(batch.outputs)} examples out of {len(batch.rows)} rows, so "
                "they have no place in the data's order. Use a data set of the examples."
            )
        size = max(1, _HELD // (per_output * batch.outputs[0].numel()))
        yield from [batch] if size >= len(batch.outputs) else batch.split(size)


def _without(
    model: LinearModel,
    batch: Examples,
    outputs: Tensor,
    deviations: Tensor,
    roots: Tensor,
    is_sampled: bool,
) -> tuple[Prediction, Tensor, Tensor]:
    """Return the batch's predictions, which of them are rough, and each one's shrinkage.

    `roots` is U with V = U'U, (k, *outputs.shape), so that no matrix has a side of outputs.
    With A = U L, the leverages are the eigenvalues of A A', and W is U'(I - A A')^-1 U.
    """

    def by_example(values: Tensor) -> Tensor:
        return values.reshape(*values.shape[:2], -1).transpose(0, 1).double()

    def whitened(values: Tensor) -> Tensor:
        return by_example(batch.curvature.transpose(values) * model.noise(batch).rsqrt())

    factor, roots = whitened(roots), by_example(roots)
    is_wide = factor.shape[1] < factor.shape[2]
    # Of the smaller Gram matrix. A GPU would take an SVD of one example after another.
    values, vectors = torch.linalg.eigh(factor @ factor.mT if is_wide else factor.mT @ factor)
    values = values.clamp(min=torch.finfo(values.dtype).tiny)[..., None]
    # Of a leverage, as a share of it. Capping there keeps I - B V away from singular.
    error = math.sqrt(2 / len(deviations)) if is_sampled else _ROUNDING
    shrinkage = (
        _shrinkage(values, len(deviations)) if is_sampled else torch.ones_like(values[:, :1])
    )
    # Sampling spreads the leverages of n directions up to (1 + sqrt(n / K))^2 times their own.
    total, largest = values.sum((1, 2)), values[:, -1, 0]
    others = (total**2 / values.square().sum((1, 2))).nan_to_num(1.0) - 1
    spread = (1 + (others.clamp(min=0) / len(deviations)).sqrt()) ** 2 if is_sampled else 1
    # With more directions than samples, only the mean says anything.
    mean = total / factor.shape[2]
    is_swamped = (others > len(deviations) / 2) & is_sampled
    leverage = mean.where(is_swamped, mean.maximum(largest / spread))
    is_unsure, most_leverage = leverage > math.exp(-_ERRORS * error), 1 / (1 + error)
    shrinkage = shrinkage.masked_fill(is_unsure[:, None, None], 1)  # the cap understates those
    values, factor, roots = values * shrinkage, factor * shrinkage.sqrt(), roots * shrinkage.sqrt()
    deviations = deviations * along(shrinkage.flatten().sqrt().to(outputs), -outputs.ndim)
    kept = (1 - values.clamp(max=most_leverage)).sqrt()
    # (1 / kept - 1) / values, in a form that does not cancel.
    gain = vectors @ (vectors.mT * (most_leverage / values).clamp(max=1) / (kept * (1 + kept)))

    def widening(moves: Tensor) -> Tensor:
        return moves @ factor.mT @ (gain @ roots) if is_wide else moves @ gain @ (factor.mT @ roots)

    # The same for the samples, which need not be the roots.
    extra, roots = widening(whitened(deviations)).transpose(0, 1), roots + widening(factor)
    gradient = by_example(model.log_likelihood(batch, outputs)[1][None])
    shift = (gradient @ roots.mT @ roots).reshape(outputs.shape)
    found = Prediction(
        (outputs - shift).to(outputs),
        deviations + extra.reshape(deviations.shape).to(outputs),
        batch.likelihood,
        known_variance=roots.square().sum(1).reshape(outputs.shape).to(outputs),
    )
    return found, is_unsure, shrinkage.flatten()


def _shrinkage(leverages: Tensor, count: int) -> Tensor:
    """Solve k^2 sum(l / (1 - k l)) / K = 1 - k, for sampled leverages l, (examples, n, 1)."""
    high = (1 / leverages[:, -1:]).clamp(max=1)
    low = torch.zeros_like(high)
    for _ in range(_BISECTIONS):
        k = (low + high) / 2
        is_large = k**2 * (leverages / (1 - k * leverages)).sum(1, keepdim=True) > count * (1 - k)
        low, high = low.where(is_large, k), k.where(is_large, high)
    return low


def _exact_roots(model: LinearModel, solver: Solver, batch: Examples) -> Tensor:
    """Return the root of J H^-1 J' for each example, from the dense solver's covariance."""
    like, scale, jacobian = batch.outputs, model.operator.scale, model.operator.data.own_jacobian
    count, width = len(like), like[0].numel()
    units = torch.eye(width, dtype=like.dtype, device=like.device).repeat(count, 1)
    examples = torch.arange(count, device=like.device).repeat_interleave(width)
    rows = scale.new_empty(count * width, len(scale))
    jacobian.write_rows(batch.inputs, units.view(-1, *like.shape[1:]), scale, rows, examples)
    # With more outputs than weights, QR keeps the matrix as small as the weights' own.
    basis, rows = torch.linalg.qr(rows.double().view(count, width, -1))
    values, axes = torch.linalg.eigh(solver.covariance(rows) @ rows.mT)
    roots = (basis @ (axes * values.clamp(min=0).sqrt()[:, None])).permute(2, 0, 1)
    return roots.reshape(-1, *like.shape).to(like)
