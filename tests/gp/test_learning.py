import numpy as np
import pytest
import torch
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process import kernels as sklearn_kernels
from sklearn.utils.estimator_checks import parametrize_with_checks

from linlap import gp
from linlap.gp import hyperparameters
from linlap.kernels import RBF, Constant, Linear, Matern32, Matern52

import processes


def log_marginal(posterior, x, y):
    dense = processes.stationary(
        "Matern32", posterior.kernel.lengthscale, posterior.kernel.signal_std
    )
    return processes.log_marginal(dense, x, y, posterior.noise_std)


def test_reaches_the_marginal_likelihood_that_scikit_learn_reaches():
    x = torch.randn(150, 2).double()
    y = processes.draw(processes.stationary("Matern32", [0.5, 2.0], 1.5), x, 0.2)
    theirs = 1.0 * sklearn_kernels.Matern([1.0, 1.0], nu=1.5) + sklearn_kernels.WhiteKernel(0.1)
    best = GaussianProcessRegressor(theirs).fit(x, y).log_marginal_likelihood_value_
    assert log_marginal(gp.fit(Matern32(), x, y, progress=False), x, y) > best - 0.05


def test_sampled_neighbour_terms_come_close_to_the_exact_maximum(monkeypatch):
    x = torch.randn(600, 3).double()
    y = processes.draw(processes.stationary("Matern32", [0.5, 2.0, 50.0], 1.5), x, 0.2)
    exact = gp.fit(Matern32(), x, y, progress=False)
    monkeypatch.setattr(hyperparameters, "EXACT_UP_TO", 0)
    monkeypatch.setattr(hyperparameters, "_TERMS", 400)
    found = gp.fit(Matern32(), x, y, progress=False)
    assert log_marginal(found, x, y) > log_marginal(exact, x, y) - 5
    assert found.noise_std == pytest.approx(0.2, rel=0.15)
    assert found.kernel.lengthscale[2] > 5 * found.kernel.lengthscale[1]


def test_given_values_stay_and_units_do_not_matter():
    x = torch.rand(120, 1).double()
    y = (40 * x[:, 0]).sin() + 0.1 * torch.randn(120)
    plain = gp.fit(RBF(), x, y, progress=False)
    assert plain.noise_std == pytest.approx(0.1, rel=0.3)  # and not the optimum that is all noise
    scaled = gp.fit(RBF(), 1e9 + 1e5 * x, 1e-4 * y, progress=False)
    assert scaled.kernel.lengthscale == pytest.approx(1e5 * plain.kernel.lengthscale, rel=1e-3)
    assert scaled.noise_std == pytest.approx(1e-4 * plain.noise_std, rel=1e-3)
    partly = gp.fit(RBF(0.05), x, y, noise_std=0.2, progress=False)
    assert (partly.kernel.lengthscale, partly.noise_std) == (0.05, 0.2)
    assert 0.4 < partly.kernel.signal_std < 2


def test_the_parts_of_a_sum_are_learnt():
    x = torch.rand(150, 1).double() * 6
    y = 20 + 3 * x[:, 0] + (5 * x[:, 0]).sin() + 0.05 * torch.randn(150)
    posterior = gp.fit(Constant() + Linear() + RBF(), x, y, progress=False)
    assert float(posterior.mean([[20.0]])) == pytest.approx(80, abs=8)
    assert posterior.noise_std == pytest.approx(0.05, rel=0.3)


def test_the_regressor_works_in_the_datas_units():
    x = np.linspace(0, 5000, 200)[:, None]
    y = 1e4 + 30 * np.sin(x[:, 0] / 400) + 2 * np.random.default_rng(0).normal(size=200)
    mean, std = gp.GPRegressor().fit(x[::2], y[::2]).predict(x[1::2], return_std=True)
    assert 0.75 < np.std((y[1::2] - mean) / std) < 1.3 and std.mean() < 3


@parametrize_with_checks([gp.GPRegressor(n_samples=2)])
def test_the_regressor_passes_scikit_learns_checks(estimator, check):
    check(estimator)


def test_a_small_wide_table_keeps_its_noise_and_finds_the_columns_that_matter():
    x = torch.randn(700, 30).double()
    y = x[:, 0].sin() + 0.5 * x[:, 1] + 0.4 * torch.randn(700)
    posterior = gp.fit(Matern52(), x[:100], y[:100], progress=False)
    assert posterior.noise_std == pytest.approx(0.4, rel=0.25)
    assert set(np.argsort(posterior.kernel.lengthscale)[:2]) == {0, 1}
    lower, upper = posterior.predict(x[100:]).interval(0.9)
    assert float(((lower <= y[100:]) & (y[100:] <= upper)).float().mean()) > 0.83


@pytest.mark.filterwarnings("error")
def test_a_noise_at_its_bound_is_reported_where_that_matters():
    x, kernel = 10 * torch.rand(80).double(), Matern52()
    y = 1e5 + 0.5 * x.sin() + 0.05 * torch.randn(80)
    with pytest.warns(UserWarning, match="lower bound.*prior_mean='average'"):
        gp.fit(kernel, x, y, progress=False)
    assert gp.fit(kernel, x, y, prior_mean="average", progress=False).noise_std < 0.1
    assert gp.fit(kernel, x, x.sin(), progress=False).noise_std < 1e-3
