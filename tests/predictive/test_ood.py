"""The distance in the network's features that `unfamiliar` adds to the outputs' uncertainty."""

import copy

import onnxruntime
import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional as F

import linlap
from linlap import Prediction
from linlap.calibration import tuning
from linlap.likelihoods import Bernoulli, ood
from linlap.network.features import FeatureLayer, find_layer
from linlap.network.network import Network

import trained


def share(flags):
    return float(flags.float().mean())


def with_features(features):
    """A prediction whose outputs say nothing of the input."""
    mean = torch.zeros(len(features), 1)
    return Prediction(mean, torch.ones(2, *mean.shape), Bernoulli(), features=features)


def test_the_distance_is_mahalanobis_from_the_nearest_class():
    mixing, centres = torch.randn(6, 6) * torch.logspace(-1.5, 0, 6)[:, None], 6 * torch.eye(6)[:2]
    group = torch.arange(100) // 50
    features = centres[group] + 0.2 * torch.randn(100, 6) @ mixing
    units, new = F.normalize(features.double()), F.normalize(torch.randn(30, 6).double())
    means = torch.stack([units[group == number].mean(0) for number in range(2)])
    covariance = (units - means[group]).T @ (units - means[group]) / 100
    covariance += ood._SHRINKAGE * covariance.trace() / 6 * torch.eye(6)
    gaps = new[:, None] - means
    expected = ((gaps @ covariance.inverse()) * gaps).sum(2).amin(1).sqrt()
    found = ood._distance(new, ood._gaussians(units, group))
    torch.testing.assert_close(found / found[0], expected / expected[0])


def test_false_alarms_keep_their_rate_with_fewer_inputs_than_features():
    rates, pool = [], torch.randn(4000, 100).relu()
    for _ in range(60):
        rows = torch.randperm(4000)
        held = with_features(pool[rows[:38]])
        tuned = tuning.calibrate_unlabelled([(held, held.mean)], None)
        rates.append(share(tuned.of(with_features(pool[rows[38:438]])).unfamiliar(0.2)))
    assert sum(rates) / 60 == pytest.approx(0.2, abs=0.03)
    assert share(tuned.of(with_features(-pool[:100])).unfamiliar(0.2)) == 1


@pytest.mark.parametrize("factor", [255, 1 / 255])
def test_inputs_on_another_scale_are_flagged(factor):
    y = torch.arange(700) % 3
    x = torch.randn(700, 12) + 2 * F.one_hot(y, 12) + 1
    model = nn.Sequential(nn.Linear(12, 24, bias=False), nn.ReLU(), nn.Linear(24, 3))
    trained.train(model, x[:200], y[:200], F.cross_entropy, 15)
    posterior = trained.fit(model, (x[:200], y[:200]), n_samples=16).calibrate(x[200:500])
    assert share(posterior.predict(x[500:]).unfamiliar()) < 0.12
    assert share(posterior.predict(factor * x[500:]).unfamiliar()) > 0.9


def test_saturated_units_do_not_hide_far_inputs_of_a_regression():
    x, model = torch.randn(900, 1), trained.mlp(1, 4, 1)
    model[0].weight.data.fill_(6)  # so that most of the data saturates every unit too
    y = model(x).detach() + 0.3 * torch.randn(900, 1)
    posterior = trained.fit_fixed(model, (x[:300], y[:300]), "regression", noise_std=0.3)
    beyond = 15 * x[600:].sign()
    near, far = map(posterior.calibrate(x[300:600]).predict, (x[600:], beyond))
    assert far.variance.max() < near.variance.quantile(0.9)
    assert share(near.unfamiliar()) < 0.12 and far.unfamiliar().all()
    served = posterior.module()
    assert served.traced is not None and served(beyond)["unfamiliar"].all()


@pytest.mark.parametrize("kind", ["all", "last layer", "compressed"])
def test_the_flags_are_the_same_in_a_file_a_module_and_onnx(kind, tmp_path):
    model, (x, y), (new, _) = trained.digits()
    weights = "last_layer" if kind == "last layer" else None
    posterior = trained.fit_fixed(model, (x[:100], y[:100]), weights=weights, n_samples=4)
    posterior = posterior.compressed(x[:100], 1) if kind == "compressed" else posterior
    inputs = torch.cat([new[:20], 1 - new[:20], 10 * new[:20]])
    found = posterior.calibrate(new[200:500]).predict(inputs)
    torch.testing.assert_close(found.features, model[:-1](inputs).detach())
    flags = found.unfamiliar()
    assert share(flags[:20]) < 0.3 and share(flags[40:]) > 0.9

    posterior.save(tmp_path / "posterior")
    loaded = linlap.load(tmp_path / "posterior", model)
    served = loaded.module()
    assert served.traced is not None
    for other in (loaded.predict(inputs), served.predict(inputs)):
        assert torch.equal(other.unfamiliar(), flags)
    assert torch.equal(served(inputs)["unfamiliar"], flags)
    if kind == "compressed":
        shapes = ({0: torch.export.Dim.DYNAMIC},)
        program = torch.onnx.export(served, (inputs[:3],), dynamic_shapes=shapes, verbose=False)
        session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
        outputs = session.run(None, {session.get_inputs()[0].name: inputs.numpy()})
        assert outputs[-1].tolist() == flags.tolist()


def test_the_file_of_a_linear_head_holds_no_input(tmp_path):
    x = torch.randn(160, 50)
    x[100] *= 100  # far from every other
    model = nn.Linear(50, 40)
    posterior = trained.fit_fixed(model, (x[:60], model(x[:60]).argmax(1)), n_samples=2)
    posterior.calibrate(x[60:]).save(tmp_path / "posterior")
    rows = [
        t.view(-1, 50) for t in load_file(tmp_path / "posterior").values() if t.shape[-1:] == (50,)
    ]
    assert len(rows) == 2  # the classes' means and their directions
    assert (F.normalize(torch.cat(rows)) @ F.normalize(x).T).abs().max() < 0.8


def test_a_frozen_trunk_gives_the_features_in_the_pass_that_gives_the_outputs():
    model = copy.deepcopy(trained.mlp(300, 300, 3))
    seen, x = [], torch.randn(100, 300)
    model[1].register_forward_hook(lambda *call: seen.append(not call[2].isnan().any()))
    posterior = trained.fit_fixed(model, (x, model(x).argmax(1)), weights="last_layer")
    counts = []
    for _ in range(2):
        posterior.predict(x)
        seen.clear()
        found = posterior.predict(x)
        counts.append(len(seen))
        posterior.calibrate(-x)
    assert counts[0] == counts[1]
    torch.testing.assert_close(found.features, model[:2](x).detach())


def _sorting(net, x):
    order = x[:, 0, 0].argsort()
    return net.head(x[order, 0])[order.argsort()]


@pytest.mark.parametrize(
    ("run", "expected"),
    [
        (lambda net, x: net.head(net.conv(x).mean(2)), FeatureLayer("head", -1)),
        (lambda net, x: net.conv(x).mean(2), FeatureLayer("conv", 1)),
        (lambda net, x: net.head(x), FeatureLayer("head", -1)),
        (lambda net, x: net.head(x)[:, 0], None),
        (lambda net, x: net.head(x.flatten(0, 1))[::4], None),
        (_sorting, None),
    ],
)
def test_features_come_only_from_a_layer_that_sees_each_example_in_its_place(run, expected):
    model = trained.Net(run, conv=nn.Conv1d(4, 4, 1), head=nn.Linear(4, 2))
    assert find_layer(Network(model), torch.randn(3, 4, 4)) == expected
