"""Frames, lists, loaders and lone examples; outputs in different units; states and sizes."""

import warnings

import pandas as pd
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset, TensorDataset

import linlap

import dense
import trained
from trained import fit, fit_fixed

pytestmark = pytest.mark.usefixtures("rough_joint_scores")


def frame(x):
    return pd.DataFrame(x.numpy(), index=range(len(x), 0, -1), columns=list("abcd"))


FORMS = {
    "frame": lambda x, y: (frame(x), pd.Series(y.numpy())),
    "frame in a dict": lambda x, y: {"input": frame(x), "y": y.tolist()},
    "lists": lambda x, y: (x.tolist(), y.tolist()),
    "rows": lambda x, y: list(zip(x.tolist(), y.tolist(), strict=True)),
    "rows as lists": lambda x, y: [[a.tolist(), int(b)] for a, b in zip(x, y, strict=True)],
    "a loader of dicts": lambda x, y: DataLoader(
        [{"input": a.tolist(), "label": int(b)} for a, b in zip(x, y, strict=True)], 7
    ),
    "batches of frames": lambda x, y: iter([(frame(x[:50]), y[:50]), (frame(x[50:]), y[50:])]),
}


@pytest.mark.parametrize("form", FORMS)
def test_data_in_any_form_gives_the_posterior_of_the_tensors(form):
    model, train, test = trained.blobs()
    found, expected = fit_fixed(model, FORMS[form](*train)), fit_fixed(model, train)
    assert found.effective_dimension == pytest.approx(expected.effective_dimension, rel=1e-4)
    scores = (linlap.evaluate(found, data).linlap["nll"] for data in (FORMS[form](*test), test))
    assert next(scores) == pytest.approx(next(scores), rel=1e-5)


def test_columns_are_matched_by_name_in_every_call(tmp_path):
    model, (x, y), _ = trained.blobs()
    targets = pd.DataFrame(F.one_hot(y).float().numpy(), columns=list("uvw"))
    fit_fixed(model, (frame(x), targets)).save(tmp_path / "posterior")
    posterior, expected = linlap.load(tmp_path / "posterior", model), model(x).detach()
    mixed = frame(x)[list("dbca")].assign(name="text"), targets[list("wuv")]
    torch.testing.assert_close(posterior.predict(mixed[0]).mean, expected)
    torch.testing.assert_close(posterior.predict(x.tolist()).mean, expected)
    torch.testing.assert_close(posterior.module()(mixed[0])["mean"], expected)
    assert torch.equal(posterior.acquire(mixed[0], 3), posterior.acquire(x, 3))
    nll = F.cross_entropy(expected, y)
    assert linlap.evaluate(posterior, mixed).plain["nll"] == pytest.approx(float(nll), rel=1e-5)
    assert posterior.add_samples(mixed, 2).update(mixed, seen=mixed).converged
    with pytest.raises(ValueError, match=r"lacks the columns \['c'\]"):
        posterior.predict(mixed[0].drop(columns="c"))
    with pytest.raises(ValueError, match="column 'name' is not all numbers"):
        fit_fixed(model, mixed)


def test_weights_and_noise_levels_may_be_series():
    model, (x, y), _ = trained.diabetes()
    levels = torch.rand(len(x)) + 0.5
    found, expected = (
        fit_fixed(model, (x, y), "regression", noise_std=values, sample_weight=values)
        for values in (pd.Series(levels.numpy(), range(len(x), 0, -1)), levels)
    )
    assert found.effective_dimension == expected.effective_dimension


def test_predict_takes_a_data_set_or_a_loader():
    posterior, (x, y) = trained.blobs_posterior(), trained.blobs()[2]
    expected, examples = posterior.predict(x).probs, TensorDataset(x, y)
    for data in (examples, TensorDataset(x), DataLoader(examples, 50, True, drop_last=True)):
        torch.testing.assert_close(posterior.predict(data).probs, expected)
    chosen = posterior.predict(DataLoader(examples, 2, sampler=[9, 2, 5])).probs
    torch.testing.assert_close(chosen, expected[[9, 2, 5]])


@pytest.mark.parametrize("case", [trained.blobs, trained.digits])
def test_one_example_without_a_batch_axis_is_named(case):
    model, (x, y), _ = case()
    with pytest.raises(ValueError, match=r"one example without a batch axis.*x\[None\]"):
        fit_fixed(model, (x[:20], y[:20])).predict(x[0])


@pytest.mark.parametrize("solver", ["exact", "dual", "cg", "sgd"])
def test_each_series_of_a_forecast_has_its_own_noise(solver):
    x, noise = torch.randn(60, 2), torch.tensor([0.2, 0.6])
    y = torch.stack([x, x.sin(), x / 2], 1) + noise * torch.randn(60, 3, 2)
    model = trained.train(nn.Sequential(nn.Linear(2, 6), nn.Unflatten(1, (3, 2))), x, y, F.mse_loss)
    posterior = fit(model, (x, y), "regression", solver=solver, prior="isotropic", n_samples=128)
    matrix = dense.batched_jacobian(model, list(posterior.prior_std), x)[1].flatten(0, 1)
    targets, one = dense.centred(model, x, y).flatten(0, 1), torch.ones(2).double()
    expected = dense.regression_fixed_point(matrix, targets, torch.zeros(18).long(), one[:1], one)
    assert posterior.noise_std.tolist() == pytest.approx(expected[1].tolist(), rel=0.05)
    assert posterior.predict(x).noise_variance[0, 2].sqrt().tolist() == pytest.approx(
        posterior.noise_std.tolist()
    )
    assert len(posterior.add_samples((x, y), 2).acquire(x, 2)) == 2


def test_a_state_refuses_another_function_and_other_labels(tmp_path):
    model, (x, y), _ = trained.blobs()
    posterior = fit_fixed(model, (x, y), state=tmp_path / "state")
    with pytest.raises(ValueError, match="differs in: outputs"):
        fit_fixed(
            nn.Sequential(model[0], nn.Hardtanh(), model[2]), (x, y), state=tmp_path / "state"
        )
    ignored = x, y.masked_fill(y == 0, -100)
    with pytest.raises(ValueError, match="differs in: labels"):
        fit_fixed(model, ignored, state=tmp_path / "state")
    with pytest.raises(ValueError, match="not the data"):
        posterior.add_samples(ignored, 2)


@pytest.mark.parametrize("solver", ["exact", "dual", "cg", "sgd"])
def test_budgets_of_less_than_a_pass_add_up(solver, tmp_path):
    model, train, _ = trained.blobs()  # with more rows than weights, which `dual` sketches first
    options = {"solver": solver, "n_samples": 4, "weights": "last_layer", "tolerance": 0.2}
    options["predictive"] = "laplace"  # or each call would choose a rule
    whole = fit(model, train, **options)
    with warnings.catch_warnings(action="ignore", category=linlap.ConvergenceWarning):
        for _ in range(round(3 * whole.history[-1].passes)):
            if (
                found := fit(model, train, max_passes=0.6, state=tmp_path / "s", **options)
            ).converged:
                break
    assert found.converged and found.prior_precision == pytest.approx(
        whole.prior_precision, rel=0.2
    )


def test_sizes_that_cannot_fit_are_refused_before_they_are_allocated():
    model, (x, y), _ = trained.blobs()

    class Endless(Dataset):
        def __len__(self):
            return 10**13

        def __getitem__(self, index):
            return x[index % 9], y[index % 9]

    for data in (Endless(), DataLoader(Endless(), 8, shuffle=True)):
        with pytest.raises(MemoryError, match="10,000,000,000,000 examples"):
            fit(model, data)
    with pytest.raises(MemoryError, match="Lower n_samples"):
        fit_fixed(model, (x, y)).add_samples((x, y), 10**12)


def test_very_many_samples_give_probabilities(monkeypatch):
    deviations, likelihood = torch.randn(10**6, 1, 2), linlap.likelihoods.Categorical(-1)
    monkeypatch.setattr(linlap.prediction, "_MOST_SAMPLES", 1024)
    found = linlap.Prediction(torch.tensor([[2.0, 0]]), deviations, likelihood)
    torch.testing.assert_close(found.probs, found.samples.softmax(-1).mean(0), atol=0.01, rtol=0)
