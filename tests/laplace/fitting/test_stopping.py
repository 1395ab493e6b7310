"""What `converged` promises at a large job's tolerance, and how a fit gets there."""

import math
from dataclasses import replace
from functools import cache

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import linlap
from linlap.solvers import registry

import dense
import trained
from trained import fit

LARGE_JOB = {"solver": "dual", "tolerance": 0.2}


def test_that_is_the_default_of_a_job_that_no_solver_finishes_in_seconds(monkeypatch):
    monkeypatch.setattr(registry, "_NEGLIGIBLE_FLOPS", 0)
    model, data, _ = trained.digits()
    method = trained.prepared(trained.job(model, solver="dual"), data).method
    assert {"solver": method.name, "tolerance": method.tolerance} == LARGE_JOB


@cache
def classifier(kind):
    """Return a network that is sure of all its data or gets a fifth wrong, and its data."""
    torch.manual_seed(0)
    y = torch.arange(900) % 5
    x = torch.randn(900, 12) + {"sure": 4.0, "unsure": 1.5}[kind] * F.one_hot(y, 12)
    model = nn.Sequential(nn.Linear(12, 32), nn.ReLU(), nn.Linear(32, 5))
    steps = {"sure": 150, "unsure": 15}[kind]
    return (
        trained.train(model, x[:700], y[:700], F.cross_entropy, steps),
        (x[:700], y[:700]),
        x[700:],
    )


@pytest.mark.parametrize("kind", ["sure", "unsure"])
def test_a_converged_fit_keeps_its_promises(kind):
    model, (x, y), x_test = classifier(kind)
    cases = [(LARGE_JOB, 0.25), ({"solver": "dual", "tolerance": 0.1}, 0.08)]
    cases += [({"solver": "cg", "tolerance": 0.2}, 0.25)] if kind == "sure" else []
    fits = [(fit(model, (x, y), n_samples=256, **options), bound) for options, bound in cases]
    posterior = fits[0][0]  # all have the same shape of prior
    names, bias = list(posterior.weight_samples), model[-1].bias.detach()
    logits, matrix = dense.batched_jacobian(model, names, x)
    mean, at_test = dense.batched_jacobian(model, names, x_test)
    curvature = dense.softmax_curvature(logits, matrix)
    shape = dense.prior_precision(posterior) / posterior.prior_precision
    alpha = dense.softmax_fixed_point(curvature, matrix, bias, y, shape, posterior.prior_precision)
    covariance = dense.covariance(curvature, alpha * shape)
    draws = torch.randn(1024, len(shape)).double() @ torch.linalg.cholesky(covariance).T
    linear = bias + at_test @ dense.softmax_mode(matrix, bias, y, alpha * shape)
    deviations = torch.einsum("ndp,kp->knd", at_test, draws)

    for posterior, bound in fits:
        assert posterior.converged
        assert abs(math.log(posterior.prior_precision / alpha)) < bound
        found = posterior.predict(x_test)
        ratios = found.variance / dense.variance(at_test, covariance)
        assert abs(float(ratios.log().mean())) < bound
        # The same rule, on the dense posterior and the dense mode.
        expected = replace(found, deviations=deviations.float(), gap=(linear - mean).float())
        assert float((found.probs - expected.probs).abs().sum(1).mean()) / 2 < 0.01


@pytest.mark.parametrize(("prior", "solver"), [("g", "dual"), ("isotropic", "dual"), ("g", "cg")])
def test_a_converged_regression_keeps_its_promises(prior, solver):
    x = torch.randn(700, 8)
    y = x[:, :2].sin() * x[:, 2:4] + 0.2 * torch.randn(700, 2)
    model = trained.train(trained.mlp(8, 30, 2), x[:500], y[:500], F.mse_loss)
    options = LARGE_JOB | {"prior": prior, "solver": solver}
    posterior = fit(model, (x[:500], y[:500]), "regression", **options)
    assert posterior.converged
    matrix, at_test = dense.batched_jacobian(model, list(posterior.weight_samples), x)[1].split(500)
    found, targets = dense.prior_precision(posterior), dense.centred(model, x[:500], y[:500])
    owner, start = torch.zeros(len(found)).long(), torch.ones(1).double()
    factor, noise = dense.regression_fixed_point(
        matrix / found.sqrt(), targets, owner, start, posterior.noise_std.double().square()
    )
    assert abs(float(factor.log())) < 0.25
    rows = (matrix / noise[:, None]).flatten(0, 1)
    expected = dense.variance(at_test, dense.covariance(rows.T @ rows, factor * found))
    assert abs(float((posterior.predict(x[500:]).variance / expected).log().mean())) < 0.25


@pytest.mark.parametrize("kind", ["sure", "unsure"])
def test_the_first_move_of_the_precision_goes_most_of_the_way(kind):
    model, train, _ = classifier(kind)
    goal = fit(model, train, solver="exact", n_samples=2).prior_precision
    history = fit(model, train, **LARGE_JOB).history
    start, moved = (abs(math.log(entry.prior_precision / goal)) for entry in history[:2])
    assert moved < max(start / 2, 0.25)


@pytest.mark.parametrize("kind", ["sure", "unsure"])
def test_a_fit_that_is_stopped_after_every_sweep_takes_no_more_of_them(kind, tmp_path):
    model, train, _ = classifier(kind)
    options = LARGE_JOB | {"n_samples": 4, "predictive": "laplace"}
    whole = fit(model, train, **options)
    sweeps, options = round(whole.history[-1].passes), options | {"state": tmp_path / "state"}
    for _ in range(sweeps - 1):
        with pytest.warns(linlap.ConvergenceWarning):
            fit(model, train, max_passes=1, **options)
    resumed = fit(model, train, max_passes=1, **options)
    assert resumed.converged and len(resumed.history) == len(whole.history) > 1
    assert torch.equal(dense.flat(resumed.weight_samples), dense.flat(whole.weight_samples))


def test_a_tall_classifier_with_a_weak_prior_converges():
    """Its 804 weights are more than the first deflation has directions.

    The prior's variance in a shift of all the logits is thousands of times any that matters.
    """
    x = torch.randn(1000, 20)
    y = (x @ torch.randn(20, 4) + 3 * torch.randn(1000, 4)).argmax(1)
    model = trained.train(trained.mlp(20, 32, 4), x, y, F.cross_entropy, 20)
    posterior = trained.fit_fixed(model, (x, y), prior_precision=1e-4, n_samples=64, **LARGE_JOB)
    assert posterior.converged
    logits, matrix = dense.batched_jacobian(model, list(posterior.weight_samples), x)
    covariance = dense.covariance(dense.softmax_curvature(logits, matrix), 1e-4)
    contrast = dense.variance(matrix[:, 0] - matrix[:, 1], covariance)
    deviations = posterior.predict(x).deviations
    ratios = (deviations[..., 0] - deviations[..., 1]).square().mean(0) / contrast
    assert float(ratios.mean()) == pytest.approx(1, abs=0.2)


@pytest.mark.parametrize(("noise", "solver"), [(0.0, "exact"), (0.3, "dual")])
def test_a_noiseless_regression_is_factorised_at_a_size_where_a_noisy_one_is_not(noise, solver):
    model, x = trained.mlp(3, 32, 32, 20), torch.randn(100, 3)
    y = model(x).detach() + (noise + 1e-4) * torch.randn(100, 20)
    assert linlap.estimate(model, (x, y), "regression").solver == solver


@pytest.mark.filterwarnings("ignore:The tuned noise is less than half")
def test_twenty_noise_levels_of_a_noiseless_simulator_settle():
    times, x = torch.linspace(0, 3, 20), 2 * torch.rand(40, 2) - 1
    y = (-(0.5 + 0.3 * x[:, 1:]) * times).exp() * ((3 + x[:, :1]) * times).cos()
    model = trained.train(trained.mlp(2, 12, 12, 20), x, y, F.mse_loss, 300)
    posterior = fit(model, (x, y), "regression", n_samples=4)
    assert posterior.converged and len(posterior.history) < 40
