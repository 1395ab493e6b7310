"""A regression's one predictive distribution, its bands, and what calibration does to them."""

import copy
from functools import cache

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn
from torch.nn import functional as F

import linlap
from linlap.likelihoods import Gaussian, Poisson, student
from linlap.rule import Rule

import trained

TIMES = torch.linspace(0, 3, 20)
pytestmark = pytest.mark.filterwarnings("ignore:The tuned noise")


def curves(count, noise=0.0):
    x = 2 * torch.rand(count, 2) - 1
    y = (-(0.5 + 0.3 * x[:, 1:]) * TIMES).exp() * ((3 + x[:, :1]) * TIMES).cos()
    return x, y + noise * torch.randn_like(y)


@cache
def simulator(noise):
    torch.manual_seed(0)
    x, y = curves(30, noise)
    model = trained.train(
        trained.mlp(2, 12, 20, 20), x, y, lambda *pair: 300 * F.mse_loss(*pair), 500
    )
    return trained.fit(model, (x, y), "regression")


def share(flags):
    return float(flags.float().mean())


def holds(ends, y):
    return (ends[0] <= y) & (y <= ends[1])


def test_every_summary_describes_one_students_t():
    model, train, (x, y) = trained.diabetes()
    found = trained.fit(model, train, "regression", n_samples=2000).predict(x)
    dof = found.dof
    assert 4 <= dof < 30
    torch.testing.assert_close(
        found.predictive_variance + found.noise_variance, found.total_variance
    )
    law = stats.t(
        dof, found.centre.double(), (found.total_variance.double() * (1 - 2 / dof)).sqrt()
    )
    np.testing.assert_allclose(found.log_prob(y), law.logpdf(y), rtol=1e-4)
    np.testing.assert_allclose(found.interval(0.99), law.interval(0.99), rtol=1e-4, atol=1e-5)
    np.testing.assert_allclose(found.entropy, law.entropy(), rtol=1e-4)
    np.testing.assert_allclose(found.distribution.cdf(y), law.cdf(y), atol=1e-5)
    standard = (found.samples - found.centre) / (found.predictive_variance * (1 - 2 / dof)).sqrt()
    assert stats.kstest(standard.flatten(), stats.t(dof).cdf).statistic < 0.015
    assert share(standard.abs() > stats.t(dof).ppf(0.995)) == pytest.approx(0.01, rel=0.3)
    by_draw = found.log_prob_by_draw(y)
    marginal = by_draw.logsumexp(1) - np.log(by_draw.shape[1])
    assert float((marginal - found.log_prob(y)[:, 0]).abs().max()) < 0.05


def test_the_draws_noise_has_the_tails_too():
    deviations = 0.01 * torch.randn(8, 1)
    found = linlap.Prediction(torch.zeros(1), deviations, Gaussian(1.0), rule=Rule(dof=4.0))
    by_draw = found.log_prob_by_draw([5.0])
    marginal = float(by_draw.logsumexp(1)) - np.log(by_draw.shape[1])
    assert marginal == pytest.approx(stats.t(4, scale=0.5**0.5).logpdf(5), abs=0.2)


def test_a_linear_model_keeps_its_exact_normal_posterior():
    x = torch.randn(200, 3)
    y = x @ torch.ones(3, 1) + 0.3 * torch.randn(200, 1)
    posterior = trained.fit(trained.train(nn.Linear(3, 1), x, y, F.mse_loss), (x, y), "regression")
    found = posterior.predict(x)
    assert float(found.noise_variance[0]) == pytest.approx(posterior.noise_std**2)
    normal = torch.distributions.Normal(found.mean, found.total_variance.sqrt())
    torch.testing.assert_close(found.log_prob(y), normal.log_prob(y), atol=0.01, rtol=0)


def test_samples_are_functions_that_cover_sums_differences_and_maxima():
    posterior, (x, truth) = simulator(0.0), curves(400)
    samples = posterior.predict(x).samples
    torch.testing.assert_close(posterior.predict(x[7:9]).samples, samples[:, 7:9])
    for summary in (
        lambda y: y.sum(-1),
        lambda y: y[..., 3:].amax(-1),
        lambda y: y[..., :200, 5] - y[..., 200:, 9],
    ):
        ends = summary(samples).quantile(torch.tensor([0.05, 0.95]), dim=0)
        assert share(holds(ends, summary(truth))) > 0.8


@pytest.mark.parametrize("noise", [0.0, 0.05])
def test_a_calibrated_band_holds_whole_curves(noise, tmp_path):
    posterior, (x, y) = copy.copy(simulator(noise)), curves(1500, noise)
    before = posterior.predict(x).log_prob(y).mean()
    posterior.calibrate(curves(600, noise), progress=False).save(tmp_path / "saved")
    found = posterior.predict(x)
    assert found.log_prob(y).mean() > before
    assert share(holds(found.interval(0.9), y).all(1)) < 0.75
    for conformal in (False, True):
        band = found.interval(0.9, conformal, simultaneous=True)
        assert share(holds(band, y).all(1)) == pytest.approx(0.9, abs=0.05)
    served = posterior.module().deciding(simultaneous=True)
    exported = torch.export.export(served, (x[:4],)).module()(x[:4])
    torch.testing.assert_close((exported["lower"], exported["upper"]), (band[0][:4], band[1][:4]))
    assert ("centre" in exported) == (not torch.equal(found.centre, found.mean))


@pytest.mark.parametrize("dof", [None, 5.0])
@pytest.mark.parametrize("noise", [0.01, 1.0])
def test_a_band_has_its_level_under_the_prediction(dof, noise):
    directions = torch.randn(3, 2, 4, 5)
    deviations = torch.tensordot(torch.randn(64, 3), directions, 1)
    found = linlap.Prediction(torch.ones(2, 4, 5), deviations, Gaussian(noise), rule=Rule(dof=dof))
    errors = torch.tensordot(torch.randn(20_000, 64), deviations, 1) / 8
    errors += noise * torch.randn_like(errors)
    if dof:
        errors *= ((dof - 2) / torch.distributions.Chi2(dof).sample((20_000, 1, 1, 1))).sqrt()
    held = holds(found.interval(0.9, simultaneous=True), 1 + errors).flatten(2).all(2)
    assert held.float().mean(0).tolist() == pytest.approx([0.9, 0.9], abs=0.02)


@pytest.mark.parametrize("shape", [(5,), (5, 1)])
def test_the_band_of_one_output_is_its_interval(shape):
    found = linlap.Prediction(torch.zeros(shape), torch.randn(8, *shape), Gaussian(1.0))
    torch.testing.assert_close(found.interval(0.8, simultaneous=True), found.interval(0.8))


def test_a_band_of_counts_holds_them_all():
    found = linlap.Prediction(torch.full((1, 6), 3.0), 0.01 * torch.randn(8, 1, 6), Poisson())
    counts = torch.poisson(found.mean.exp().expand(4000, 6))
    assert 0.9 < share(holds(found.interval(0.9, simultaneous=True), counts).all(1)) < 0.96


@pytest.mark.parametrize(("dof", "least", "most"), [(3.5, 3, 5.5), (1e3, 15, 1e4)])
def test_calibration_finds_the_tails(dof, least, most):
    x, model = torch.randn(4200, 2), nn.Linear(2, 1)
    y = model(x).detach() + torch.distributions.StudentT(dof).sample((4200, 1))
    posterior = trained.fit(model, (x[:200], y[:200]), "regression")
    found = posterior.calibrate((x[200:], y[200:]), progress=False).predict(x[:3])
    assert least <= found.dof <= most
    assert torch.equal(found.centre, found.mean)


def test_the_fixed_draws_keep_their_places_when_more_are_added():
    like = torch.zeros(())
    for draw in (lambda n: student.scales(n, 6.0, like), lambda n: student.normal_scores(n, like)):
        assert np.corrcoef(draw(64), draw(96)[:64])[0, 1] > 0.95
    assert abs(np.corrcoef(student.scales(64, 6.0, like), draw(64).abs())[0, 1]) < 0.15


@pytest.mark.parametrize(("dof", "least", "most"), [(3.0, 4, 4.6), (1e3, 20, 1e4)])
def test_with_much_data_the_default_has_the_tails_of_the_noise(dof, least, most):
    x, model = torch.randn(4000, 2), trained.mlp(2, 4, 2)
    y = model(x).detach() + torch.tensor([0.01, 1]) * torch.distributions.StudentT(dof).sample(
        x.shape
    )
    posterior = trained.fit(model, (x, y), "regression")
    assert least <= posterior.predict(x[:2]).dof <= most
    assert 1 < posterior.temperature < 1.06


def test_a_linear_model_keeps_its_normal_errors_after_an_update():
    x, model = torch.randn(22, 4), nn.Linear(4, 1)
    y = model(x).detach() + 0.1 * torch.randn(22, 1)
    posterior = linlap.fit(model, (x[:20], y[:20]), "regression", progress=False)
    before = posterior.predict(x).dof
    posterior.update((x[20:], y[20:]), seen=(x[:20], y[:20]), progress=False)
    assert posterior.predict(x).dof == before > 1000 and posterior.temperature == 1
