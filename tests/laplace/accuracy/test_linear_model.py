"""The linear model keeps what the uncertain weights do not produce."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import linlap
from linlap.likelihoods import Categorical

import dense
import trained
from trained import fit, mlp


class Around(nn.Module):
    def __init__(self, run, *parts):
        super().__init__()
        self.run, self.parts = run, nn.ModuleList(parts)

    def forward(self, x):
        return self.run(x, *self.parts)


def curve(n=150):
    x = torch.randn(n, 2)
    return x, x[:, :1].sin() + 0.3 * x[:, 1:] + 0.1 * torch.randn(n, 1)


def tuned(posterior):
    noise = torch.as_tensor(posterior.noise_std or 0.0)
    return [posterior.prior_precision, posterior.effective_dimension, *noise.flatten().tolist()]


@pytest.mark.parametrize("solver", ["exact", "dual", "cg", "sgd"])
@pytest.mark.parametrize("rest", ["skip", "frozen base"])
def test_what_is_added_to_a_regression_could_as_well_be_taken_from_its_targets(rest, solver):
    x, y = curve(32 if solver == "sgd" else 150)
    net = trained.train(mlp(2, 6, 1), x, y, F.mse_loss)
    base = nn.Identity() if rest == "skip" else mlp(2, 5, 2).requires_grad_(False)
    whole = Around(lambda x, base, net: 9 * base(x)[:, :1] + net(x), base, net)
    rough = {"tolerance": 0.3} if solver == "sgd" else {}  # both take the same steps
    found, expected = (
        fit(model, (x, targets), "regression", solver=solver, n_samples=16, **rough)
        for model, targets in ((whole, y + 9 * base(x)[:, :1]), (net, y))
    )
    assert tuned(found) == pytest.approx(tuned(expected), rel=0.02)
    torch.testing.assert_close(
        found.predict(x).total_variance, expected.predict(x).total_variance, rtol=0.05, atol=0
    )


def test_the_targets_mean_is_no_signal_whichever_weights_produce_it():
    x, y = curve()
    net = trained.train(mlp(2, 6, 1), x, y, F.mse_loss)
    net[0].weight.data[0], net[0].bias.data[0] = 0, 20  # a unit that is always one
    trained.train(net, x, y, F.mse_loss, 30)
    results = []
    for in_bias, in_matrix in ((0, 0), (273, 0), (0, 273)):
        model = copy.deepcopy(net)
        model[0].weight.data[0], model[0].bias.data[0] = 0, 20
        model[2].bias.data += in_bias
        model[2].weight.data[0, 0] += in_matrix
        results.append(tuned(fit(model, (x, y + in_bias + in_matrix), "regression")))
    assert results[1] == pytest.approx(results[0], rel=0.02)
    assert results[2] == pytest.approx(results[0], rel=0.02)


def test_an_exposure_is_not_learnt_again():
    x = torch.randn(200, 2) * torch.tensor([1, 2.0])
    y = torch.poisson((x[:, :1].sin() + x[:, 1:]).exp())
    model = Around(lambda x, net: net(x[:, :1]) + x[:, 1:], mlp(1, 4, 1))
    trained.train(model, x, y, F.poisson_nll_loss)
    posterior = fit(model, (x, y), "poisson", prior="isotropic")
    outputs, matrix = dense.jacobian(model, list(posterior.prior_std), x)
    rate, own = outputs.exp(), outputs - x[:, 1:]
    response = own - (rate * own).sum() / rate.sum() + (y - rate) / rate
    rows, alpha = rate.sqrt() * matrix[:, 0], posterior.prior_precision
    mode = dense.covariance(rows.T @ rows, alpha) @ rows.T @ (rate.sqrt() * response)[:, 0]
    gamma = dense.effective_dimension(rows.T @ rows, alpha)
    assert alpha == pytest.approx(gamma / float(mode @ mode), rel=0.02)


@pytest.mark.parametrize("solver", ["exact", "dual"])
@pytest.mark.parametrize("rest", ["mask", "adapter"])
def test_a_classifiers_mode_starts_from_the_rest_of_the_network(rest, solver):
    y = torch.arange(200) % 4
    closed = (torch.rand(200, 4) < 0.3) & ~F.one_hot(y).bool()
    x = torch.cat([torch.randn(200, 4) + 1.5 * F.one_hot(y), closed], dim=1)
    if rest == "mask":
        model = Around(lambda x, net: net(x[:, :4]).masked_fill(x[:, 4:] > 0, -1e9), mlp(4, 5, 4))
    else:  # two branches, each of which reaches the logits
        parts = nn.Linear(8, 4).requires_grad_(False), mlp(8, 2, 4), mlp(4, 2, 4)
        model = Around(lambda x, base, one, two: (z := base(x) + one(x)) + two(z), *parts)
    trained.train(model, x, y, F.cross_entropy, 60)
    posterior = fit(model, (x, y), prior="isotropic", solver=solver, n_samples=128)
    names = list(posterior.prior_std)
    logits, matrix = dense.batched_jacobian(model, names, x)
    last = [model.get_parameter(n).detach().flatten() * n.endswith(".2.weight") for n in names]
    offset = logits - matrix @ torch.cat(last).double()
    curvature, ones = dense.softmax_curvature(logits, matrix), torch.ones(matrix.shape[-1]).double()
    alpha = dense.softmax_fixed_point(curvature, matrix, offset, y, ones, 1.0)
    close = 0.02 if solver == "exact" else 0.25
    assert posterior.prior_precision == pytest.approx(alpha, rel=close)
    found = posterior.predict(x)
    mode = dense.softmax_mode(matrix, offset, y, posterior.prior_precision * ones)
    linear = (offset + matrix @ mode).softmax(1)
    assert dense.relative_error((found.mean + found.gap).softmax(1), linear) < close / 4
    assert rest != "mask" or not found.probs[closed].any()


def test_a_cosine_head_is_tuned_though_its_weights_size_has_no_effect():
    _, (x, y), _ = trained.blobs()
    parts = mlp(4, 6, 5), nn.Linear(5, 3, bias=False)
    model = Around(lambda x, a, b: 5 * F.normalize(a(x)) @ F.normalize(b.weight).T, *parts)
    trained.train(model, x, y, F.cross_entropy, 60)
    assert fit(model, (x, y)).effective_dimension > 3


def test_only_the_ratios_of_class_weights_count(tmp_path):
    model, (x, y), _ = trained.blobs()
    x, y = x[(y > 0) | (x[:, 0] > 1.5)], y[(y > 0) | (x[:, 0] > 1.5)]
    weight = torch.tensor([0.05, 0.01, 0.02])
    found = trained.fit_fixed(model, (x, y), Categorical(class_weight=weight), state=tmp_path / "s")
    again = trained.fit_fixed(model, (x, y), Categorical(class_weight=weight), state=tmp_path / "s")
    logits, matrix = dense.jacobian(model, list(found.prior_std), x)
    curvature = dense.curvature(
        logits, matrix, lambda f: len(y) * F.cross_entropy(f, y, weight.double())
    )
    for posterior in (found, again):
        expected = dense.effective_dimension(curvature, 2.0)
        assert posterior.effective_dimension == pytest.approx(expected, rel=1e-3)
    assert again.likelihood == found.add_samples((x, y), 2, progress=False).likelihood


@pytest.mark.parametrize("unit", [1e-6, 1e6])
def test_one_outputs_units_do_not_touch_anothers(unit):
    x, y = curve()
    y = torch.cat([y, x[:, :1] * x[:, 1:] + 0.2 * torch.randn_like(y)], dim=1)
    model = trained.train(mlp(2, 8, 2), x, y, F.mse_loss, 300)
    expected, units = fit(model, (x, y), "regression"), torch.tensor([1, unit])
    model[2].weight.data[1] *= unit
    model[2].bias.data[1] *= unit
    found = fit(model, (x, y * units), "regression")
    torch.testing.assert_close(found.noise_std / units, expected.noise_std, rtol=0.01, atol=0)
    variances = found.predict(x).variance / units**2, expected.predict(x).variance
    torch.testing.assert_close(*variances, rtol=0.02, atol=0)


def test_an_update_keeps_the_linear_model(tmp_path):
    x, y = curve()
    model = Around(
        lambda x, net: 9 * x[:, :1] + net(x), trained.train(mlp(2, 6, 1), x, y, F.mse_loss)
    )
    y = y + 9 * x[:, :1]
    fit(model, (x[:100], y[:100]), "regression").save(tmp_path / "posterior")
    posterior = linlap.load(tmp_path / "posterior", model)
    posterior.update((x[100:], y[100:]), seen=(x[:100], y[:100]), progress=False)
    variance = posterior.predict(x).total_variance / posterior.temperature  # the rule's factor
    assert variance.sqrt().median() < 0.15


def sites(name, shape, trend):
    """Return a fit of a trend and of a level for each of 60 sites, and its data."""
    torch.manual_seed(0)
    site, x = torch.arange(60).repeat(2), torch.randn(120, 3)
    y = 0.3 * x.sum(1) + torch.randn(60)[site] + 0.5 * torch.randn(120)
    best = torch.linalg.lstsq(torch.cat([x, F.one_hot(site)], 1), y[:, None]).solution[:, 0]

    def run(net, inputs):
        levels = getattr(net, name).flatten()[inputs[:, 3].long()]
        return inputs[:, :3] @ net.slopes.flatten() + levels

    parts = {"slopes": best[:3].view(trend), name: best[3:].view(shape)}
    model = trained.Net(run, **{key: nn.Parameter(value.clone()) for key, value in parts.items()})
    data = torch.cat([x, site[:, None]], 1), y
    return trained.fit(model, data, "regression"), data


@pytest.mark.parametrize(
    ("name", "shape", "trend"),
    [("level", (60,), (1, 3)), ("site_bias", (60, 1), (1, 3)), ("bias", (60,), (3,))],
)
def test_no_name_or_shape_makes_trained_values_count_as_known(name, shape, trend):
    (column, data), (other, _) = sites("level", (60, 1), (1, 3)), sites(name, shape, trend)
    assert other.prior_precision == pytest.approx(column.prior_precision, rel=1e-3)
    # That of a level with variance one, which is seen twice with a noise of a half.
    assert float(other.predict(data[0]).variance.mean()) == pytest.approx(1 / 9, rel=0.4)
    assert other.log_evidence(data) == pytest.approx(column.log_evidence(data), abs=0.01)


@pytest.mark.parametrize("shape", [(2,), (1, 2)])
def test_an_offset_of_any_name_or_shape_is_no_signal(shape):
    found = []
    for offset in (0.0, 500.0):
        torch.manual_seed(0)
        model = trained.Net(
            lambda net, x: net.gain * (net.layer(x) + net.level),
            layer=nn.Linear(3, 2, bias=False),
            level=nn.Parameter(torch.full(shape, offset)),
            gain=nn.Parameter(torch.tensor(1.0), requires_grad=False),
        )
        x = torch.randn(100, 3)
        y = model(x).detach() + 0.3 * torch.randn(100, 2)
        found.append(trained.fit(model, (x, y), "regression").prior_precision)
    assert found[1] == pytest.approx(found[0], rel=0.01)
