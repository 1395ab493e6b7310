import copy
from functools import cache

import pandas as pd
import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

import linlap
from linlap.laplace.predictive import compression, glm

import trained


@cache
def fitted(name):
    """The model, its posterior, and its training and test pairs."""
    model, train, test = getattr(trained, name)()
    likelihood = "regression" if name == "diabetes" else "classification"
    return model, trained.fit(model, train, likelihood, n_samples=16), train, test


def divergence(full, light):
    if full.likelihood.classifies:
        return float((full.probs * (full.probs / light.probs).log()).sum(1).mean())
    ratio = full.variance / light.variance
    return float((ratio - ratio.log() - 1).mean() / 2)


@pytest.mark.parametrize("name", ["digits", "diabetes"])
def test_from_training_inputs_it_is_near_the_full_posterior_and_directions_bring_it_nearer(name):
    _, posterior, train, (x, _) = fitted(name)
    full = posterior.predict(x)
    found = [posterior.compressed(train, number).predict(x) for number in (0, 1, 2, 4, 8, 16)]
    gaps = [divergence(full, light) for light in found]
    assert gaps == sorted(gaps, reverse=True)
    assert float(found[0].variance.mean() / full.variance.mean()) == pytest.approx(1, abs=0.3)
    assert (found[1].variance > full.variance / 10).all()  # though one sample may be near zero
    torch.testing.assert_close(found[0].mean, full.mean)
    torch.testing.assert_close(found[0].gap, full.gap, atol=1e-3, rtol=1e-3)
    torch.testing.assert_close(found[-1].deviations, full.deviations, atol=1e-3, rtol=1e-3)
    if name == "digits":
        assert gaps[0] < divergence(full, full.plain()) / 5


@pytest.mark.parametrize("likelihood", ["classification", "binary", "poisson"])
def test_a_posterior_of_the_last_layer_loses_nothing(likelihood):
    model, (x, y), (other, _) = trained.blobs()
    y = y if likelihood == "classification" else (x[:, :3] > 0).float()
    posterior = trained.fit_fixed(model, (x, y), likelihood, weights="last_layer")
    light = posterior.compressed(x)
    expected = posterior.predict(other).deviations
    for found in (light.predict(other), light.module().predict(other)):
        assert (found.deviations - expected).norm() < 0.01 * expected.norm()


def test_a_frozen_last_layer_without_a_bias_and_an_output_for_each_position():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 2, bias=False))
    x = torch.randn(90, 3, 2)
    options = {"weights": ["0.*"], "noise_std": 0.5, "n_samples": 32}
    posterior = trained.fit_fixed(model, (x[:60], model(x[:60]).detach()), "regression", **options)
    light, expected = posterior.compressed(x[:60], 1), posterior.predict(x[60:])
    found = light.predict(x[60:])
    assert divergence(expected, found) < 0.05
    torch.testing.assert_close(light.module()(x[60:])["variance"], found.variance)


@pytest.mark.parametrize("directions", [0, 2])
def test_it_saves_loads_and_exports_as_it_predicts(directions, tmp_path):
    model, posterior, train, (x, _) = fitted("digits")
    light = posterior.compressed(train, directions)
    light.save(tmp_path / "light")
    size = sum(value[0].numel() for value in posterior.weight_samples.values())
    held = [v for v in load_file(tmp_path / "light").values() if v.shape[-1:] == (size,)]
    assert sum(value.numel() for value in held) == (directions + 1) * size  # one is for h
    loaded, expected = linlap.load(tmp_path / "light", model), light.predict(x[:9])
    assert loaded.n_samples == 16
    assert torch.equal(loaded.predict(x[:9]).probs, expected.probs)
    batch = ({0: torch.export.Dim("batch")},)
    program = torch.export.export(loaded.module(), (x[:4],), dynamic_shapes=batch)
    for name, value in program.module()(x[:9]).items():
        torch.testing.assert_close(value, getattr(expected, name), atol=2e-3, rtol=1e-3)


def test_it_calibrates_evaluates_and_acquires_and_leaves_the_original_alone():
    _, posterior, train, (x, y) = fitted("blobs")
    posterior = copy.copy(posterior).calibrate((x, y), progress=False)
    before, state = posterior.predict(x), torch.get_rng_state()
    light = posterior.compressed(train)
    assert torch.equal(torch.get_rng_state(), state)
    assert (light.temperature, light.predict(x).rule) == (posterior.temperature, before.rule)
    with pytest.raises(ValueError, match="calibrate"):
        light.predict(x).sets()
    sets = light.calibrate((x[:200], y[:200]), progress=False).predict(x[200:]).sets(0.9)
    assert sets[range(len(sets)), y[200:]].float().mean() > 0.8
    nll = linlap.evaluate(light, (x, y), progress=False).linlap["nll"]
    assert nll == pytest.approx(-float(before.log_prob(y).mean()), rel=0.05)
    assert len(set(light.acquire(x, 3, progress=False).tolist())) == 3
    light.notes["seen"] = True
    assert not posterior.notes
    assert torch.equal(posterior.predict(x).sets(), before.sets())


def test_gradients_in_the_inputs_match_differences():
    model, train, (x, _) = trained.diabetes()
    posterior = trained.fit(copy.deepcopy(model).double(), train, "regression", n_samples=4)
    light = posterior.compressed(train, 1)
    inputs = x[:2].double().requires_grad_()
    assert torch.autograd.gradcheck(lambda x: light.predict(x).total_variance, inputs)


def test_data_comes_in_any_form():
    _, posterior, (x, y), (other, _) = fitted("diabetes")
    expected = posterior.compressed(x).predict(other)
    labelled, frame = TensorDataset(x, y), pd.DataFrame(x.numpy())
    loader = DataLoader(labelled, 50, shuffle=True)
    whole = (x, y), [x, y], x.numpy(), frame, (frame, y.numpy())
    batched = labelled, TensorDataset(x), loader, list(DataLoader(labelled, 9)), iter(x.split(70))
    for data in (*whole, *batched):
        found = posterior.compressed(data).predict(other)
        torch.testing.assert_close(found.variance, expected.variance, atol=1e-4, rtol=1e-2)


def test_an_optional_second_input_is_not_taken_for_labels():
    class Masked(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = trained.blobs()[0]

        def forward(self, x, mask=None):
            return self.inner(x if mask is None else x * mask)

    _, (x, y), _ = trained.blobs()
    inputs = x, (x > 0).float()
    posterior = trained.fit_fixed(Masked(), (inputs, y))
    forms = inputs, (inputs, y), {"x": x, "mask": inputs[1]}, x
    found = [posterior.compressed(data).predict(inputs).variance for data in forms]
    assert [torch.equal(found[0], other) for other in found[1:]] == [True, True, False]


@pytest.mark.parametrize("offset", [0, 1e4])
def test_a_large_batch_takes_differences_only_where_they_are_accurate(offset, monkeypatch):
    model, (x, y), _ = trained.diabetes()
    model = copy.deepcopy(model)
    model[-1].bias.data += offset  # which float32 cannot hold a small difference beside
    posterior = trained.fit_fixed(
        model, (x, y + offset), "regression", weights=["*.weight"], noise_std=1
    )
    light = posterior.compressed(x, 8)
    exact = light.predict(x).deviations
    monkeypatch.setattr(glm, "_SLOW_FLOPS", 0)
    found = light.predict(x).deviations
    assert torch.equal(found, exact) == bool(offset)
    assert (found - exact).norm() < 0.01 * exact.norm()
    assert torch.equal(light.predict(x, approximate=False).deviations, exact)


def test_of_large_data_it_uses_a_few_from_all_over(monkeypatch):
    _, posterior, (x, _), _ = fitted("diabetes")
    read, used = [], []

    class Large(Dataset):
        def __len__(self):
            return 10**5

        def __getitem__(self, index):
            read.append(index)
            return x[index % len(x)]

    posterior.compressed(Large())
    assert len(set(read)) == len(read) == 1024
    record = compression.surrogate.with_features
    spy = lambda network, layer, x: used.append(x[:, 0]) or record(network, layer, x)  # noqa: E731
    monkeypatch.setattr(compression.surrogate, "with_features", spy)
    posterior.compressed(iter(torch.linspace(0, 1, 5000)[:, None].repeat(1, 10).split(500)))
    assert len(torch.cat(used).unique()) == 1024
    for places in (torch.cat(used), torch.tensor(read) / 10**5):
        assert float(places.mean()) == pytest.approx(0.5, abs=0.04)


def test_what_needs_all_the_samples_is_refused():
    _, posterior, train, test = fitted("blobs")
    light = posterior.compressed(train, 1)
    for call in (
        lambda: light.update(test, seen=train),
        lambda: light.add_samples(train, 4),
        lambda: light.compressed(train),
        lambda: light.weight_samples,
        lambda: light.prior_std,
    ):
        with pytest.raises(ValueError, match="Use the full posterior"):
            call()


def test_bad_requests_are_refused():
    model, posterior, (x, y), _ = fitted("blobs")
    for data, directions, message in (
        (x, 17, "0 to the 16"),
        (x[:9], 0, "32"),
        (x[:0], 0, "empty"),
    ):
        with pytest.raises(ValueError, match=message):
            posterior.compressed(data, directions)
    doubled = trained.Net(lambda self, x: self.inner(x).mul_(2), inner=model)
    with pytest.raises(ValueError, match="Fit with fewer samples"):
        trained.fit_fixed(doubled, (x, y)).compressed(x)


@pytest.mark.filterwarnings("ignore:The tuned noise")
@pytest.mark.parametrize(("directions", "outputs"), [(0, 1), (4, 1), (0, 3)])
def test_training_inputs_give_the_variance_of_new_ones(directions, outputs):
    x = torch.randn(900, 12)
    y = (
        x[:, :3].sin().sum(1, keepdim=True)
        + x[:, 3:4] * x[:, 4:5]
        + 0.1 * torch.randn(900, outputs)
    )
    model = nn.Sequential(nn.Linear(12, 32), nn.ReLU(), nn.Linear(32, outputs))
    trained.train(model, x[:150], y[:150], nn.functional.mse_loss)
    full = trained.fit(model, (x[:150], y[:150]), "regression")
    seen, new = (full.predict(part).variance.median() for part in (x[:150], x[500:]))
    assert new > 3 * seen
    for given in (x[:150], x[150:500], x[75:225].flip(0)):
        found = full.compressed(given, directions).predict(x[500:]).variance.median()
        assert 0.6 < found / new < 1.6


@pytest.mark.parametrize("head", ["first", "second"])
def test_either_of_two_heads_can_be_compressed(head):
    def run(net, x):
        features = net.body(x).tanh()
        return {"first": net.first(features), "second": net.second(features)}

    model = trained.Net(run, body=nn.Linear(3, 8), first=nn.Linear(8, 2), second=nn.Linear(8, 2))
    x = torch.randn(400, 3)
    y = model(x)[head].detach() + 0.05 * torch.randn(400, 2)
    full = trained.fit(model, (x[:200], y[:200]), "regression", output=head)
    found, expected = (p.predict(x[300:]) for p in (full.compressed(x[200:300]), full))
    torch.testing.assert_close(found.mean, expected.mean)
    assert 0.7 < (found.variance / expected.variance).median() < 1.4
