"""Files that a release wrote must open in every later one. Never write these again."""

import shutil
from pathlib import Path

import pytest
import torch
from torch import nn

import linlap
from linlap import models
from linlap.files import migrations, storage
from linlap.solvers.methods import primal_cg

import trained

FILES = Path(__file__).parent / "files"


@pytest.fixture
def model():
    checkpoint = Path(models.__file__).parent / "digits.safetensors"
    return linlap.load_checkpoint(models.digits_resnet(), checkpoint)


@pytest.mark.parametrize("kind", ["1", "4-compressed"])
def test_posterior(model, kind):
    posterior = linlap.load(FILES / f"posterior-{kind}.safetensors", model)
    x, y = (part[:100] for part in models.digits_data()[1])
    # What the release that wrote the file predicted.
    assert float(posterior.predict(x).variance.mean()) == pytest.approx(
        posterior.notes["variance"], rel=1e-4
    )
    assert float(posterior.predict(x).log_prob(y).mean()) == pytest.approx(
        posterior.notes["log_prob"], rel=1e-3
    )


def test_fit_state_version_1(model, tmp_path):
    state = shutil.copy(FILES / "fit-state-1.safetensors", tmp_path)
    train = tuple(part[:100] for part in models.digits_data()[1])
    options = {"weights": "last_layer", "n_samples": 4, "solver": "dual"}
    resumed = trained.fit(model, train, state=state, **options)
    finished = linlap.load(FILES / "posterior-1.safetensors", model)
    assert resumed.history[0] == finished.history[0]
    assert resumed.prior_precision == pytest.approx(finished.prior_precision, rel=0.1)


def test_posterior_version_2(model):
    posterior = linlap.load(FILES / "posterior-2.safetensors", model, lambda out: out[:, ::2])
    found = posterior.predict(models.digits_data()[1][0][:40]).total_variance.mean()
    assert float(found) == pytest.approx(posterior.notes["total_variance"], rel=1e-4)


@pytest.mark.parametrize("kind", ["1-features", "1-nngp", "2"])
def test_gaussian_process(kind):
    posterior = linlap.gp.load(FILES / f"gaussian-process-{kind}.safetensors")
    prediction = posterior.predict(torch.tensor([[0.3], [2.5]]))
    for name, expected in posterior.notes.items():
        torch.testing.assert_close(
            getattr(prediction, name), torch.tensor(expected), atol=1e-5, rtol=1e-3
        )


def test_gaussian_process_state_version_1(tmp_path):
    state = shutil.copy(FILES / "gaussian-process-state-1.safetensors", tmp_path)
    x = torch.arange(40.0) / 8
    options = {"noise_std": 0.25, "n_samples": 2, "solver": "dual", "progress": False}
    arguments = linlap.kernels.RBF(1.0, 1.0), x, x * (x - 4)
    resumed, fresh = (linlap.gp.fit(*arguments, state=file, **options) for file in (state, None))
    assert resumed.passes < fresh.passes
    torch.testing.assert_close(resumed.mean(x), fresh.mean(x), atol=1e-2, rtol=0)


@pytest.mark.parametrize("version", [3, 4, 5])
def test_calibrated_posterior(model, version):
    posterior = linlap.load(FILES / f"posterior-{version}.safetensors", model)
    x, y = (part[:100] for part in models.digits_data()[1])
    prediction = posterior.predict(x)
    sets = prediction.sets(0.9)
    assert sets.any(1).all()
    if version == 3:  # whose sets did not have to hold the likeliest class
        released = prediction.probs >= -prediction.held_out.conformal(0.9)
        assert torch.equal(sets, released.scatter(1, prediction.probs.argmax(1)[:, None], True))
        sets = released
        for call in (
            prediction.accepted,
            prediction.unfamiliar,
            lambda: prediction.sets(0.9, True),
        ):
            with pytest.raises(ValueError, match=r"Call posterior\.calibrate"):
                call()
    found = {
        "variance": prediction.variance.mean(),
        "log_prob": prediction.log_prob(y).mean(),
        "set size": sets.sum(1).float().mean(),
    }
    if version == 5:
        found |= {
            "temperature": prediction.temperature,
            "flagged": prediction.unfamiliar(0.3).sum(),
        }
    assert {name: float(value) for name, value in found.items()} == pytest.approx(
        posterior.notes, rel=2e-3
    )


@pytest.mark.parametrize("version", [1, 2, 3])
def test_an_old_posterior_is_the_same_once_saved_in_the_current_format(model, version, tmp_path):
    operator = (lambda out: out[:, ::2]) if version == 2 else None
    old = linlap.load(FILES / f"posterior-{version}.safetensors", model, operator)
    old.save(tmp_path / "new")
    x = models.digits_data()[1][0][:5]
    new = linlap.load(tmp_path / "new", model, operator)
    assert torch.equal(new.predict(x).entropy, old.predict(x).entropy)
    first = {"averaged": False, "transform_input": False}
    assert migrations.read(tmp_path / "new", "posterior")["build"] == (first if version < 3 else {})


@pytest.mark.parametrize(("preparation", "averaged"), [({"crop": None}, True), ({}, False)])
def test_the_commands_build_the_model_as_the_release_that_fitted_it(
    preparation, averaged, tmp_path
):
    tensors, record = storage.read(FILES / "posterior-3.safetensors", "posterior", 3)[:2]
    record["notes"] = {"preparation": {"size": [8, 8]} | preparation}
    storage.write(tmp_path / "old", "posterior", 3, tensors, record)
    assert migrations.read(tmp_path / "old", "posterior")["build"].get("averaged", True) == averaged


def test_a_posterior_of_version_4_flags_what_it_did_and_gains_the_distance_when_calibrated(model):
    posterior = linlap.load(FILES / "posterior-4.safetensors", model)
    x = models.digits_data()[1][0]
    flags = posterior.predict(torch.cat([x[:100], 1 - x[:100]])).unfamiliar(0.2)
    # What the release that wrote the file flagged.
    assert [int(half.sum()) for half in flags.chunk(2)] == [12, 77]
    before = posterior.predict(x[:5])
    with pytest.warns(UserWarning, match="an earlier linlap made the fit"):
        after = posterior.calibrate(x[100:300]).predict(x[:5])
    assert before.features is None and after.features.shape == (5, 24)


@pytest.mark.parametrize("version", [2, 3, 4, 5, 6])
def test_fit_state_within_a_pass(model, tmp_path, version):
    state = shutil.copy(FILES / f"fit-state-{version}.safetensors", tmp_path)
    train = tuple(part[:100] for part in models.digits_data()[1])
    options = {"weights": "last_layer", "n_samples": 4, "solver": "dual"}
    resumed = trained.fit(model, train, state=state, **options)
    finished = linlap.load(FILES / f"posterior-{min(version + 1, 5)}.safetensors", model)
    saved = storage.read(FILES / f"fit-state-{version}.safetensors", "fit state", 6)[1]["state"]
    first = saved["tuner" if version > 2 else "tuning"]["history"][0]
    assert vars(resumed.history[0]) == first
    if version < 5:  # which has no posterior from the same fit
        assert resumed.history[0] == finished.history[0]
    assert resumed.prior_precision == pytest.approx(finished.prior_precision, rel=0.1)


@pytest.mark.parametrize("name", ["1-exact", "1-sgd", "2-exact", "2-cg", "2-sgd"])
def test_fit_state_of_each_solver(name, tmp_path):
    state = shutil.copy(FILES / f"fit-state-{name}.safetensors", tmp_path)
    x, slopes = (torch.arange(120.0) * 7 % 23 / 8 - 1.4).view(40, 3), torch.tensor([1, -0.5, 0.25])
    y = (x @ slopes + (torch.arange(40.0) * 5 % 7 - 3) / 4)[:, None]
    model = torch.nn.Linear(3, 1)
    model.load_state_dict({"weight": slopes[None], "bias": torch.zeros(1)})
    options = {"solver": name[2:], "n_samples": 4}
    resumed = trained.fit(model, (x, y), "regression", state=state, **options)
    spent = storage.read(FILES / f"fit-state-{name}.safetensors", "fit state", 2)[1]["state"][
        "spent"
    ]
    assert resumed.history[-1].passes == spent[0]  # so no row was read again
    # The same draws, solved afresh at the prior and the noise that the resumed fit has.
    options |= {"solver": "exact", "noise_std": resumed.noise_std}
    exact = trained.fit(
        model, (x, y), "regression", prior_precision=resumed.prior_precision, **options
    )
    torch.testing.assert_close(resumed.weight_samples, exact.weight_samples, atol=3e-3, rtol=0)


def test_a_state_of_cg_in_row_space_goes_on_in_weight_space(tmp_path, monkeypatch):
    monkeypatch.setattr(primal_cg, "suits", lambda size: True)
    test_fit_state_of_each_solver("2-cg", tmp_path)


@pytest.mark.parametrize("version", [4, 5])
def test_an_updated_and_calibrated_regression_keeps_its_intervals(version):
    model = nn.Sequential(nn.Conv1d(1, 2, 1), nn.Tanh(), nn.Conv1d(2, 2, 1))
    for number, value in enumerate(model.parameters()):
        value.data = (torch.arange(value.numel()) + number + 1.0).sin().view_as(value)
    x = (torch.arange(360.0) * 7 % 367 / 100 - 1.8).view(120, 1, 3)
    y = model(1.2 * x).detach() + (torch.arange(720.0) * 5 % 7 - 3).view(120, 2, 3) / 20
    posterior = linlap.load(FILES / f"posterior-{version}-regression.safetensors", model)
    prediction = posterior.predict(2 * x[:2])
    found = {
        "interval": torch.stack(prediction.interval(0.9)),
        "conformal": torch.stack(prediction.interval(0.9, conformal=True)),
        "log_prob": prediction.log_prob(y[:2]),
    }
    for name, expected in posterior.notes.items():
        torch.testing.assert_close(found[name], torch.tensor(expected), atol=1e-4, rtol=1e-4)
    if version == 5:
        with pytest.raises(ValueError, match="fitted on"):
            posterior.calibrate((x[:60], y[:60]))
