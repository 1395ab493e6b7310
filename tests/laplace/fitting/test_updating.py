import pytest
import torch
from torch import nn

import dense
import trained


@pytest.mark.parametrize("solver", ["dual", "sgd", "cg", "exact"])
@pytest.mark.parametrize("likelihood", ["classification", "regression"])
def test_an_update_gives_the_dense_posterior_of_all_the_data(likelihood, solver):
    classifies = likelihood == "classification"
    model, (x, y), (points, _) = trained.blobs() if classifies else trained.diabetes()
    old, new = (x[:40], y[:40]), (x[40:96], y[40:96])
    posterior = trained.fit(model, old, likelihood, solver=solver, n_samples=256)
    before, precision = posterior.predict(points), dense.prior_precision(posterior)
    posterior.update(new, seen=old, progress=False)

    outputs, matrix = dense.batched_jacobian(model, list(posterior.prior_std), x[:96])
    if classifies:
        curvature = dense.softmax_curvature(outputs, matrix)
    else:
        curvature = matrix[:, 0].T @ matrix[:, 0] / posterior.noise_std**2
    at_points = dense.batched_jacobian(model, list(posterior.prior_std), points)[1]
    expected = dense.variance(at_points, dense.covariance(curvature, precision))
    after = posterior.predict(points)
    assert posterior.converged and torch.equal(after.mean, before.mean)
    assert dense.median_error(after.variance, expected) < 0.12
    assert dense.median_error(before.variance, expected) > 0.2


def test_a_failed_update_leaves_the_posterior_whole():
    model, x = nn.Linear(2, 1), torch.randn(30, 2)
    old = x[:20], torch.randn(20, 1)
    posterior = trained.fit_fixed(model, old, "regression", noise_std=0.5)
    before = posterior.predict(x).samples
    with pytest.raises(ValueError, match="NaN"):
        posterior.update((x[20:], torch.full((10, 1), torch.nan)), seen=old, progress=False)
    with pytest.raises(ValueError, match="data"):
        posterior.update((x[20:], x[20:, :1]), seen=(x[:20] + 1, old[1]), progress=False)
    assert torch.equal(posterior.predict(x).samples, before) and len(posterior.history) == 1
