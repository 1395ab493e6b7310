"""Whole fits on real data against the dense float64 posterior."""

from functools import cache

import pytest
import torch
from torch.nn import functional as F

from linlap.laplace.ggn import factored_rows

import dense
import trained
from trained import fit

DIGITS_WEIGHTS = ["0.weight", "0.bias", "3.weight", "3.bias", "6.weight", "6.bias"]


@cache
def digits_reference():
    model, (x, _), (x_test, _) = trained.digits()
    logits, matrix = dense.batched_jacobian(model, DIGITS_WEIGHTS, x)
    at_test = dense.batched_jacobian(model, DIGITS_WEIGHTS, x_test[:200])[1]
    return dense.softmax_curvature(logits, matrix), matrix, at_test


@pytest.mark.parametrize(
    ("solver", "prior"),
    [
        ("dual", "g"),
        ("dual", "isotropic"),
        ("exact", "g"),
        pytest.param("sgd", "g", marks=pytest.mark.slow),
    ],
)
def test_default_classification_fit_matches_the_dense_posterior(solver, prior):
    model, train, (x_test, _) = trained.digits()
    posterior = fit(model, train, solver=solver, prior=prior, n_samples=256)
    assert posterior.converged
    assert list(posterior.weight_samples) == DIGITS_WEIGHTS
    curvature, matrix, at_test = digits_reference()
    shape = dense.prior_precision(posterior) / posterior.prior_precision
    alpha = dense.softmax_fixed_point(
        curvature, matrix, model[-1].bias.detach(), train[1], shape, posterior.prior_precision
    )
    assert posterior.prior_precision == pytest.approx(
        alpha, rel=0.02 if solver == "exact" else 0.06
    )
    expected = dense.variance(at_test, dense.covariance(curvature, alpha * shape))
    assert dense.median_error(posterior.predict(x_test[:200]).variance, expected) < 0.065


@pytest.mark.parametrize("noise", [None, 1.0, 0.003])
def test_factored_rows_give_the_exact_samples(noise, monkeypatch):
    for name, value in trained.ALWAYS_FACTORED.items():
        monkeypatch.setattr(factored_rows, name, value)
    blocks, block = [], factored_rows.FactoredWriter.block
    monkeypatch.setattr(
        factored_rows.FactoredWriter, "block", lambda *a: blocks.append(1) or block(*a)
    )
    model, x = trained.mlp(100, 100, 1 if noise else 3), torch.randn(300, 100)
    data = x, model(x).detach() if noise else model(x).argmax(1)
    likelihood = "regression" if noise else "classification"
    found, exact = (
        trained.fit_fixed(model, data, likelihood, noise_std=noise, **options)
        for options in ({"solver": "dual", "tolerance": 0.01}, {})
    )
    assert blocks and found.converged
    assert dense.relative_error(*(dense.flat(p.weight_samples) for p in (found, exact))) < 0.01


def test_g_prior_is_the_diagonal_of_the_curvature():
    posterior = fit(*trained.digits()[:2], prior_precision=3.0, n_samples=2)
    expected = 3.0 * digits_reference()[0].diagonal()
    assert dense.median_error(dense.prior_precision(posterior), expected) < 0.1


@pytest.mark.parametrize("solver", ["dual", "sgd", "exact"])
def test_default_regression_fit_matches_the_dense_posterior(solver):
    model, (x, y), (x_test, _) = trained.diabetes()
    posterior = fit(model, (x, y), "regression", solver=solver, n_samples=256)
    names = list(posterior.weight_samples)
    # The g-prior is the isotropic one in these coordinates.
    std = (dense.prior_precision(posterior) / posterior.prior_precision).rsqrt()
    matrix, at_test = (dense.batched_jacobian(model, names, v)[1] * std for v in (x, x_test))
    one = torch.ones(1).double()
    alpha, noise = dense.regression_fixed_point(
        matrix, dense.centred(model, x, y), torch.zeros(len(std)).long(), one, one
    )
    close = 0.02 if solver == "exact" else 0.06
    assert posterior.prior_precision == pytest.approx(float(alpha), rel=close)
    assert posterior.noise_std == pytest.approx(
        float(noise), rel=0.004 if solver == "exact" else close / 4
    )
    covariance = dense.covariance(matrix[:, 0].T @ matrix[:, 0] / noise**2, alpha)
    assert (
        dense.median_error(posterior.predict(x_test).variance, dense.variance(at_test, covariance))
        < 0.12
    )
    assert dense.median_error(std**-2, (matrix[:, 0] / std / noise).square().sum(0)) < 0.1


@pytest.mark.filterwarnings("ignore:The tuned noise is less than half")
def test_a_tuning_that_outgrows_float32_goes_on_in_float64():
    # The linear model fits far better than the network, so noise and precision fall a long way.
    model, x = trained.mlp(3, 30, 1), torch.randn(600, 3)
    y = x[:, :1].sin() + x[:, 1:2] * x[:, 2:] / 2 + 0.003 * torch.randn(600, 1)
    exact, dual = (
        fit(model, (x, y), "regression", solver=solver, max_passes=100)
        for solver in ("exact", "dual")
    )
    assert dual.effective_dimension == pytest.approx(exact.effective_dimension, rel=0.05)
    assert dual.noise_std == pytest.approx(exact.noise_std, rel=0.05)
    assert dense.median_error(dual.predict(x).variance, exact.predict(x).variance) < 0.12


@pytest.mark.parametrize("solver", ["dual", "sgd"])
@pytest.mark.parametrize("case", ["classification", "regression"])
def test_the_same_draws_give_the_same_samples(solver, case):
    model, train, _ = trained.digits() if case == "classification" else trained.diabetes()
    train = tuple(part[: 100 if solver == "sgd" else None] for part in train)
    options = {
        "prior_precision": 2.0,
        "n_samples": 4,
        "noise_std": 0.7 if case == "regression" else None,
    }
    expected = fit(model, train, case, solver="exact", **options).weight_samples
    found = fit(model, train, case, solver=solver, tolerance=1e-3, **options).weight_samples
    assert dense.relative_error(dense.flat(found), dense.flat(expected)) < 2e-3


def test_exact_samples_have_the_dense_covariance():
    model, (x, y), _ = trained.blobs()
    posterior = trained.fit_fixed(model, (x, y), n_samples=4000)
    curvature = dense.softmax_curvature(
        *dense.batched_jacobian(model, list(posterior.prior_std), x)
    )
    whitened = dense.flat(posterior.weight_samples) @ torch.linalg.cholesky(
        curvature + 2 * torch.eye(51)
    )
    assert (whitened.T @ whitened / 4000 - torch.eye(51)).abs().max() < 0.08


def test_standard_error_of_gamma_describes_its_scatter():
    model, train, _ = trained.blobs()
    exact = trained.fit_fixed(model, train).effective_dimension
    rounds = [
        trained.fit_fixed(
            model, train, solver="dual", tolerance=0.02, n_samples=32, seed=seed
        ).history[-1]
        for seed in range(16)
    ]
    scores = torch.tensor(
        [(r.effective_dimension - exact) / r.effective_dimension_error for r in rounds]
    )
    assert 0.5 < scores.square().mean().sqrt() < 1.7


@pytest.mark.parametrize("solver", ["exact", "dual"])
def test_precision_by_layer_and_noise_by_output_reach_the_dense_fixed_point(solver):
    x = torch.randn(200, 3)
    y = torch.stack([x[:, 0].sin() + x[:, 2], (x[:, 1] * x[:, 0]).tanh()], 1) + torch.randn(
        200, 2
    ) * torch.tensor([0.15, 0.5])
    model = trained.train(trained.mlp(3, 8, 2), x, y, F.mse_loss)
    posterior = fit(
        model,
        (x, y),
        "regression",
        prior="isotropic",
        prior_precision="per_layer",
        solver=solver,
        n_samples=128,
    )
    matrix = dense.batched_jacobian(model, list(posterior.prior_std), x)[1]
    owner, ones = torch.tensor([0] * 32 + [1] * 18), torch.ones(2).double()
    alpha, noise = dense.regression_fixed_point(
        matrix, dense.centred(model, x, y), owner, ones, ones
    )
    close = 0.03 if solver == "exact" else 0.2
    assert posterior.prior_precision == pytest.approx(
        dict(zip("02", alpha.tolist(), strict=True)), rel=close
    )
    assert posterior.noise_std.tolist() == pytest.approx(noise.tolist(), rel=close / 4)

    again = trained.fit_fixed(
        model,
        (x, y),
        "regression",
        prior_precision=posterior.prior_precision,
        noise_std=posterior.noise_std,
    )
    assert again.effective_dimension == pytest.approx(posterior.effective_dimension, rel=0.08)


@pytest.mark.parametrize("solver", ["exact", "dual"])
def test_added_samples_are_new_draws_from_the_same_posterior(solver):
    model, train, (x_test, _) = trained.digits()
    posterior = fit(model, train, solver=solver, n_samples=4, prior_precision=1.5)
    first = dense.flat(posterior.weight_samples)
    posterior.add_samples(train, 252, progress=False)
    samples = dense.flat(posterior.weight_samples)
    assert torch.equal(samples[:4], first)
    assert F.cosine_similarity(samples[:4], samples[4:8]).abs().max() < 0.8
    curvature, _, at_test = digits_reference()
    expected = dense.variance(
        at_test, dense.covariance(curvature, dense.prior_precision(posterior))
    )
    assert dense.median_error(posterior.predict(x_test[:200]).variance, expected) < 0.12
    with pytest.raises(ValueError, match="same training data"):
        posterior.add_samples((train[0][:50], train[1][:50]), 2)
