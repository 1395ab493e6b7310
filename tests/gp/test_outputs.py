"""Several outputs in different units."""

from pathlib import Path

import pytest
import torch

from linlap import gp
from linlap.gp import hyperparameters
from linlap.kernels import Matern52

import processes

UNITS = torch.tensor([1.0, 500.0, 1e-3], dtype=torch.float64)


def data(n, noise=(0.1, 0.1, 0.1), units=UNITS):
    x = torch.rand(n, 1, dtype=torch.float64)
    signals = torch.cat([(6 * x).sin(), (5 * x).cos(), (7 * x).cos()], dim=1)
    return x, (signals + torch.tensor(noise) * torch.randn(n, 3)) * units


def fit(kernel, x, y, **options):
    return gp.fit(kernel, x, y, **{"n_samples": 2, "progress": False} | options)


@pytest.mark.parametrize("solver", ["exact", "cg", "dual"])
def test_each_output_has_the_dense_posterior_of_its_scale_and_noise(solver, tmp_path):
    (x, y), points = data(150), torch.rand(30, 1).double()
    posterior = fit(Matern52(), x[:120], y[:120], solver=solver, n_samples=256)
    noise, kernel = posterior.output_noise_std, posterior.kernel
    assert noise.tolist() == pytest.approx((0.1 * UNITS).tolist(), rel=0.25)
    assert posterior.noise_std == pytest.approx(float(noise.square().mean().sqrt()))
    posterior.update(x[120:], y[120:], noise_std=2 * posterior.noise_std, progress=False)
    posterior.save(tmp_path / "gp")
    prediction = gp.load(tmp_path / "gp").predict(points)
    factors = torch.cat([torch.ones(120), torch.full((30,), 2.0)])
    for c, scale in enumerate(posterior.output_scales):
        dense = processes.stationary("Matern52", kernel.lengthscale, scale * kernel.signal_std)
        mean, covariance = processes.posterior(dense, x, y[:, c], noise[c] * factors, points)
        assert ((prediction.mean[:, c] - mean).square() / covariance.diag()).mean().sqrt() < 0.1
        for variance in (prediction.variance, prediction.deviations.square().mean(0)):
            assert (variance[:, c] / covariance.diag() - 1).abs().median() < 0.2
        level = noise[c].square() * factors.square().mean()
        assert float(prediction.noise_variance[0, c]) == pytest.approx(float(level))


@pytest.mark.parametrize("neighbours", [False, True])
@pytest.mark.parametrize("noise", [(0.02, 0.5, 0.1), (0.001, 0.3, 0.3)])
def test_intervals_cover_outputs_of_unlike_signal_to_noise(noise, neighbours, monkeypatch):
    if neighbours:
        monkeypatch.setattr(hyperparameters, "EXACT_UP_TO", 0)
        monkeypatch.setattr(hyperparameters, "_TRIAL", 64)
    (x, y), (points, targets) = data(250, noise), data(2000, noise)
    low, high = fit(Matern52(), x, y).predict(points).interval(0.9)
    covered = ((low < targets) & (targets < high)).double().mean(0)
    assert covered.min() > 0.84 and covered.max() < 0.99


def test_an_output_without_noise_does_not_have_the_others_interpolated():
    (x, y), (points, signals) = data(150, (0.0, 0.3, 0.3)), data(300, (0.0, 0.0, 0.0))
    posterior = fit(Matern52(), x, y)
    assert (posterior.output_noise_std / UNITS)[1:].tolist() == pytest.approx([0.3] * 2, rel=0.2)
    assert ((posterior.mean(points) - signals) / UNITS).square().mean(0).sqrt().max() < 0.15


def test_a_given_kernel_stays_the_prior_of_outputs_with_a_noise_each():
    far = fit(Matern52(0.4, 1.0), *data(150)).predict([[50.0]])
    torch.testing.assert_close(far.variance, torch.ones(1, 3).double())
    assert (far.noise_variance[0].sqrt() / UNITS).tolist() == pytest.approx([0.1] * 3, rel=0.25)


def test_a_given_noise_is_that_of_every_output():
    prediction = fit(Matern52(), *data(40), noise_std=0.5).predict([[0.5]])
    assert prediction.noise_variance.tolist() == [[0.25] * 3]


def test_alike_outputs_and_classes_share_one_scale():
    x, y = data(120, units=1.0)
    rare = gp.class_targets((x[:, 0] > 0.5).long() + (x[:, 0] > 0.98) + (torch.rand(120) < 0.1), 5)
    for targets in (y[:, :1] * torch.tensor([1.0, -1.1]), rare):
        assert (fit(Matern52(), x, targets).output_scales == 1).all()


def test_a_constant_output_leaves_the_others_their_noise():
    x, y = data(120)
    y[:, 2] = 7.0
    posterior = fit(Matern52(), x, y, prior_mean="average")
    assert posterior.output_noise_std[:2].tolist() == pytest.approx([0.1, 50], rel=0.25)
    assert posterior.predict(x).log_prob(y).isfinite().all()


def test_a_state_holds_outputs_in_their_own_units(tmp_path):
    x, y = data(100)
    first, again = (fit(Matern52(0.4), x, y, solver="dual", state=tmp_path / "s") for _ in "12")
    assert again.passes < first.passes


def test_a_file_of_version_3():
    pandas = pytest.importorskip("pandas")
    posterior = gp.load(Path(__file__).parents[1] / "files" / "gaussian-process-3.safetensors")
    prediction = posterior.predict(pandas.DataFrame({"speed": [0.8, 0.1], "depth": [0.3, 2.5]}))
    for name, expected in posterior.notes.items():  # what the release that wrote it predicted
        torch.testing.assert_close(getattr(prediction, name).float(), torch.tensor(expected))
