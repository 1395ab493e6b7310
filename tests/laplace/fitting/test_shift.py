"""An update moves a regression's predictions to what was observed."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import linlap

import trained


def ridge(x, y):
    design = F.pad(x, (0, 1), value=1).double()
    covariance = torch.linalg.inv(design.T @ design / 0.25 + 2 * torch.eye(design.shape[1]))
    return covariance @ design.T @ y.double() / 0.25, covariance


@pytest.mark.parametrize("solver", ["exact", "cg", "dual", "sgd"])
def test_a_linear_model_gets_the_closed_form(solver, tmp_path):
    x, model = torch.randn(60, 3), nn.Linear(3, 2)
    y = x[:, :2] + 0.5 * torch.randn(60, 2) + (torch.arange(60) >= 20)[:, None]
    best = ridge(x[:20], y[:20])[0].float()
    model.load_state_dict({"weight": best[:3].T, "bias": best[3]})
    options = {"noise_std": 0.5, "solver": solver, "n_samples": 512, "tolerance": 0.02}
    posterior = trained.fit_fixed(model, (x[:20], y[:20]), "regression", **options)
    for end in (20, 40):
        new = x[end : end + 20], y[end : end + 20]
        posterior.update(new, seen=(x[:end], y[:end]), progress=False).save(tmp_path / "saved")
        posterior = linlap.load(tmp_path / "saved", model)
    (weights, covariance), design = ridge(x, y), F.pad(x, (0, 1), value=1).double()
    found = posterior.predict(x)
    assert torch.equal(found.mean, model(x))
    for centre in (found.centre, found.samples.mean(0), sum(found.interval()) / 2):
        torch.testing.assert_close(centre.double(), design @ weights, atol=0.04, rtol=0)
    expected = (design @ covariance * design).sum(1).mean()
    assert float(found.variance.mean()) == pytest.approx(float(expected), rel=0.1)


def test_a_network_learns_far_from_its_data_and_every_form_of_it_follows():
    x, far = 2 * torch.rand(40, 1) - 1, torch.full((20, 1), 2.5)
    y, y_far = ((3 * a).sin() + 0.05 * torch.randn_like(a) for a in (x, far))
    model = trained.train(trained.mlp(1, 16, 1), x, y, lambda *pair: 10 * F.mse_loss(*pair), 400)
    posterior = trained.fit(model, (x, y), "regression")
    before = posterior.predict(x)
    assert abs(posterior.predict(far[:1]).centre - y_far.mean()) > 0.5
    posterior.update((far, y_far), seen=(x, y), progress=False)
    posterior.add_samples((torch.cat([x, far]), torch.cat([y, y_far])), 8, progress=False)
    found = posterior.predict(far[:1])
    centres = [found.samples.mean(), posterior.module()(far[:1])["centre"]]
    for centre in (*centres, posterior.compressed(x).predict(far[:1]).centre):
        assert float(centre) == pytest.approx(float(y_far.mean()), abs=0.03)
    assert float(found.predictive_variance.sqrt()) < 0.03
    assert float((posterior.predict(x).centre - before.centre).abs().max()) < 0.05


def test_a_rate_moves_towards_large_counts_and_not_past_them():
    model, x = nn.Linear(2, 1, bias=False), torch.eye(2).repeat_interleave(200, 0)
    nn.init.zeros_(model.weight)
    counts = torch.poisson(x @ torch.tensor([[1.0], [30.0]]))
    posterior = trained.fit_fixed(model, (x[:200], counts[:200]), "poisson")
    posterior.update((x[200:], counts[200:]), seen=(x[:200], counts[:200]), progress=False)
    assert posterior.predict(torch.eye(2)).centre.exp().flatten().tolist() == pytest.approx(
        [1, 30], rel=0.05
    )


def test_a_predicted_noise_stays_while_its_mean_moves():
    model, x = nn.Linear(2, 2, bias=False), torch.eye(2).repeat_interleave(200, 0)
    nn.init.zeros_(model.weight)
    y = x @ torch.tensor([[0.0], [8.0]]) + torch.randn(400, 1)
    posterior = trained.fit_fixed(model, (x[:200], y[:200]), "heteroscedastic")
    posterior.update((x[200:], y[200:]), seen=(x[:200], y[:200]), progress=False)
    ends = torch.cat(posterior.predict(x[-1:]).interval(0.9)).flatten().tolist()
    assert ends == pytest.approx([8 - 1.645, 8 + 1.645], abs=0.25)
