"""The evidence's value against dense float64."""

import math

import pytest
import torch
from torch import nn
from torch.distributions import MultivariateNormal, Poisson
from torch.nn import functional as F

import linlap
from linlap.laplace.ggn import operator

import dense
import trained

SOLVERS = ["exact", "dual", "cg", "sgd"]


def log_determinant(curvature, precision):
    return float(torch.logdet(torch.eye(len(precision)) + curvature / precision))


def check(found, expected, determinant, solver):
    assert abs(found - expected) < 3 * found.error + 2e-3
    assert found.error < (1e-3 if solver == "exact" else 0.02 * determinant)


@pytest.mark.parametrize("solver", SOLVERS)
def test_regression_has_the_density_of_its_targets(solver):
    x = torch.randn(60, 8)
    y = x[:, :2].sin() + 0.3 * torch.randn(60, 2)
    model, noise = trained.mlp(8, 12, 2), torch.tensor([0.4, 0.8])
    options = {"noise_std": noise, "solver": solver, "n_samples": 64}
    posterior = trained.fit_fixed(model, (x, y), "regression", **options)
    matrix = dense.batched_jacobian(model, list(posterior.prior_std), x)[1].flatten(0, 1)
    variances = noise.double().square().repeat(60)
    cov = matrix @ matrix.T / 2 + variances.diag()
    expected = MultivariateNormal(0 * variances, cov).log_prob(dense.centred(model, x, y).flatten())
    determinant = float(cov.logdet() - variances.log().sum())
    check(posterior.log_evidence((x, y), progress=False), float(expected), determinant, solver)


def dense_softmax_evidence(model, posterior, x, y):
    logits, matrix = dense.batched_jacobian(model, list(posterior.prior_std), x)
    precision, bias = dense.prior_precision(posterior), model[-1].bias.detach().double()
    mode = dense.softmax_mode(matrix, bias, y, precision)
    height = -F.cross_entropy(bias + matrix @ mode, y, reduction="sum") - precision @ mode**2 / 2
    determinant = log_determinant(dense.softmax_curvature(logits, matrix), precision)
    return float(height) - determinant / 2, determinant


@pytest.mark.parametrize("solver", [*SOLVERS[:3], pytest.param("sgd", marks=pytest.mark.slow)])
def test_classes_have_laplaces_value_at_the_linear_models_mode(solver):
    model, (x, y), _ = trained.digits()
    x, y = x[:200], y[:200]
    posterior = trained.fit_fixed(model, (x, y), solver=solver, prior_precision=50.0, n_samples=64)
    found = posterior.log_evidence((x, y), progress=False)
    check(found, *dense_softmax_evidence(model, posterior, x, y), solver)


def test_the_error_covers_thinned_rows_and_a_tuned_fits_rough_mode(monkeypatch):
    monkeypatch.setattr(operator, "_CHEAP_ROWS", 1)
    model, (x, y), _ = trained.digits()
    posterior = trained.fit(model, (x, y), solver="dual", tolerance=0.2, n_samples=32)
    expected, determinant = dense_softmax_evidence(model, posterior, x, y)
    found = posterior.log_evidence((x, y), progress=False)
    assert abs(found - expected) < 3 * found.error < 0.1 * determinant


def test_a_budget_that_runs_out_warns_and_widens_the_error():
    model, data, _ = trained.diabetes()
    exact, rough = (
        trained.fit_fixed(model, data, "regression", noise_std=0.3, solver=solver)
        for solver in ("exact", "cg")
    )
    with pytest.warns(linlap.ConvergenceWarning) as caught:
        found = rough.log_evidence(data, max_passes=1, progress=False)
    assert "evidence did not converge" in str(caught[-1].message)
    assert caught[-1].filename == __file__
    assert abs(found - exact.log_evidence(data, progress=False)) < 3 * found.error
    assert found.error > 5 * rough.log_evidence(data, progress=False).error


@pytest.mark.parametrize("likelihood", ["regression", "classification"])
def test_a_weight_of_two_is_a_repeated_example(likelihood):
    x, model = torch.randn(20, 3), nn.Linear(3, 2, bias=False)
    y = torch.randn(20, 2) if likelihood == "regression" else torch.arange(20) % 2
    options = {"noise_std": 0.7} if likelihood == "regression" else {}
    weight = torch.arange(20) % 3
    repeated = x.repeat_interleave(weight, 0), y.repeat_interleave(weight, 0)
    weighted = trained.fit_fixed(model, (x, y), likelihood, sample_weight=weight, **options)
    expected = trained.fit_fixed(model, repeated, likelihood, **options).log_evidence(repeated)
    assert weighted.log_evidence((x, y)) == pytest.approx(expected, abs=1e-3)


def test_counts_come_close_to_the_integral_over_one_weight():
    x, model = torch.randn(40, 1), nn.Linear(1, 1, bias=False)
    y, grid = torch.poisson((0.8 * x).exp()), torch.linspace(-3, 3, 6001).double()
    heights = Poisson((x * grid).exp()).log_prob(y).sum(0) - grid**2 - math.log(math.pi) / 2
    model.weight.data.fill_(grid[heights.argmax()])
    found = trained.fit_fixed(model, (x, y), "poisson").log_evidence((x, y))
    expected = float(heights.logsumexp(0)) + math.log(1e-3)
    assert found == pytest.approx(expected, abs=0.02) and found.error < 0.02
    model.weight.data -= 0.5  # far from the mode, where the quadratic misleads
    found = trained.fit_fixed(model, (x, y), "poisson").log_evidence((x, y))
    assert 0.2 < abs(found - expected) < 3 * found.error


@pytest.mark.parametrize("solver", ["exact", "cg"])
def test_a_known_noise_for_each_target_and_a_missing_one(solver, tmp_path):
    x, y, noise = torch.randn(20, 3), torch.randn(20, 2), 0.2 + torch.rand(20, 2)
    x, y[4, 1], model = x - x.mean(0), math.nan, nn.Linear(3, 2, bias=False)
    likelihood = linlap.likelihoods.Gaussian(noise, missing="ignore")
    trained.fit_fixed(model, (x, y), likelihood, solver=solver).save(tmp_path / "posterior")
    found, expected = linlap.load(tmp_path / "posterior", model).log_evidence((x, y)), 0
    for targets, levels, seen in zip(y.T, noise.T, y.T.isfinite(), strict=True):
        cov = (x @ x.T / 2 + levels.square().diag())[seen][:, seen]
        expected += MultivariateNormal(0 * targets[seen], cov).log_prob(targets[seen])
    assert abs(found - expected) < 3 * found.error + 2e-3


def test_an_operators_measurements_have_their_density():
    x, y, matrix = torch.randn(10, 3), torch.randn(10, 2), torch.randn(2, 4)
    x, model = x - x.mean(0), nn.Linear(3, 4, bias=False)
    likelihood = linlap.likelihoods.Gaussian(0.5, operator=lambda outputs: outputs @ matrix.T)
    cov = torch.kron(x @ x.T / 2, matrix @ matrix.T) + 0.25 * torch.eye(20)
    expected = MultivariateNormal(torch.zeros(20), cov).log_prob(y.flatten())
    found = trained.fit_fixed(model, (x, y), likelihood).log_evidence((x, y))
    assert found == pytest.approx(float(expected), abs=2e-3)


def test_the_error_is_the_spread_over_seeds():
    x, model = torch.randn(30, 40), nn.Linear(40, 1)
    data, options = (x, x[:, :1] + torch.randn(30, 1)), {"noise_std": 1.0, "n_samples": 16}
    expected = trained.fit_fixed(model, data, "regression", **options).log_evidence(data)
    fits = (
        trained.fit_fixed(model, data, "regression", solver="cg", seed=seed, **options)
        for seed in range(20)
    )
    found = [posterior.log_evidence(data, progress=False) for posterior in fits]
    scores = torch.tensor([(value - expected) / value.error for value in found])
    assert scores.mean().abs() < 0.7 and 0.5 < scores.std() < 1.5
