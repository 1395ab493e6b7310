"""More rows than weights, with a noise for each of many outputs."""

from functools import cache
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import linlap
from linlap.solvers.methods.primal_cg import PrimalCG

import dense
import trained
from trained import fit


@cache
def autoencoder():
    """Its 64 outputs have noise of many sizes, and the first is constant."""
    torch.manual_seed(0)
    x = torch.randn(500, 4).tanh() @ torch.randn(4, 64) / 2
    x += torch.logspace(-1.5, -0.5, 64) * torch.randn_like(x)
    x[:, 0] = 0.5
    model = nn.Sequential(nn.Linear(64, 4), nn.Tanh(), nn.Linear(4, 64))
    optimiser = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(200):
        optimiser.zero_grad()
        F.mse_loss(model(x), x).backward()
        optimiser.step()
    return model, x


def test_the_default_fit_of_an_autoencoder_has_the_dense_variances():
    model, x = autoencoder()
    with mock.patch.object(PrimalCG, "retune", side_effect=PrimalCG.retune, autospec=True) as spy:
        posterior = fit(model, (x, x), "regression")
    assert posterior.converged and posterior.solver == "cg" and spy.called

    noise = posterior.noise_std.double()
    matrix = dense.batched_jacobian(model, list(posterior.prior_std), x)[1]
    rows = (matrix / noise[:, None]).flatten(0, 1)
    curvature, precision = rows.T @ rows, dense.prior_precision(posterior)
    exact = dense.variance(matrix[:20], dense.covariance(curvature, precision))
    ratios = posterior.predict(x[:20]).deviations.square().mean(0) / exact
    assert float(ratios.mean()) == pytest.approx(1, abs=0.05) and ratios.std() < 0.22
    gamma = dense.effective_dimension(curvature, precision)
    assert posterior.history[-1].mode_norm == pytest.approx(gamma, rel=0.1)

    errors = (model(x).detach() - x).square().mean(0).sqrt()
    falls = noise / errors
    assert float(falls[0] / falls.median()) == pytest.approx(0.5, rel=0.1)


def test_such_a_fit_goes_on_from_its_state(tmp_path):
    model, x = autoencoder()
    options = {"solver": "cg", "n_samples": 32, "tolerance": 0.02}
    with pytest.warns(linlap.ConvergenceWarning):
        fit(model, (x, x), "regression", state=tmp_path / "state", max_passes=24, **options)
    resumed = fit(model, (x, x), "regression", state=tmp_path / "state", **options)
    whole = fit(model, (x, x), "regression", **options)
    expected = whole.predict(x[:20]).deviations.double()
    assert resumed.converged
    assert dense.relative_error(resumed.predict(x[:20]).deviations, expected) < 0.03


@pytest.mark.filterwarnings("ignore:The tuned noise")
def test_the_noise_levels_of_a_noiseless_curve_do_not_swing_for_ever():
    times, x = torch.linspace(0, 3, 20), 2 * torch.rand(40, 2) - 1
    y = (-(0.5 + 0.3 * x[:, 1:]) * times).exp() * ((3 + x[:, :1]) * times).cos()
    model = trained.train(trained.mlp(2, 12, 20), x, y, lambda *pair: 300 * F.mse_loss(*pair), 500)
    assert trained.fit(model, (x, y), "regression").converged
