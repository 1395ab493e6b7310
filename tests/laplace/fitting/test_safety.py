"""Bad input is named, and nothing is lost."""

import copy
import os
import signal
import warnings

import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.nn import functional as F

import linlap
from linlap import models
from linlap.files import storage

import dense
import fresh
import trained
from trained import fit, fit_fixed


class Flipped(torch.utils.data.TensorDataset):
    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return (x.flip(0) if torch.rand(()) < 0.5 else x), y


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def then(model, function):
    return nn.Sequential(model, Apply(function))


def changed(tensor, value):
    tensor = tensor.clone()
    tensor[-1] = value
    return tensor


def with_nan(model):
    model = copy.deepcopy(model)
    model[2].bias.data[0] = torch.nan
    return model


BAD = {
    "inputs contain NaN": lambda m, x, y: fit(m, (changed(x, torch.nan), y)),
    "2.bias contains NaN": lambda m, x, y: fit(with_nan(m), (x, y)),
    "targets contain NaN": lambda m, x, y: fit(m, (x, changed(x[:, :3], torch.nan)), "regression"),
    "outputs contain NaN": lambda m, x, y: fit(then(m, torch.log), (x, y)),
    "label 3 is out of range": lambda m, x, y: fit(m, (x, changed(y, 3))),
    "label -1 is out of range": lambda m, x, y: fit(m, (x, changed(y, -1))),
    "label 0.5 is out of range": lambda m, x, y: fit(m, (x, changed(y.float(), 0.5))),
    "soft label sums to": lambda m, x, y: fit(m, (x, 2 * F.one_hot(y))),
    "every label is ignored": lambda m, x, y: fit(m, (x, y * 0 - 100)),
    "data is empty": lambda m, x, y: fit(m, (x[:0], y[:0])),
    "is empty": lambda m, x, y: fit(m, iter([])),
    "same length": lambda m, x, y: fit(m, (x, y[:-1])),
    "Found no targets": lambda m, x, y: fit(m, torch.utils.data.DataLoader(x, 8)),
    "random augmentation": lambda m, x, y: fit(m, Flipped(x, y)),
    "two different outputs": lambda m, x, y: fit(then(m, F.dropout), (x, y)),
    "depends on the others": lambda m, x, y: fit(then(m, lambda f: f - f.mean(0)), (x, y)),
    "already probabilities": lambda m, x, y: fit(then(m, lambda f: f.softmax(1)), (x, y)),
    "softmax or sigmoid": lambda m, x, y: fit(then(m, torch.sigmoid), (x, F.one_hot(y)), "binary"),
    "use 'binary'": lambda m, x, y: fit(then(m, lambda f: f[:, :1]), (x, y % 2)),
    "failed on inputs": lambda m, x, y: fit(m, (x[:, :3], y)),
    "Unknown likelihood": lambda m, x, y: fit(m, (x, y), "softmax"),
    "solver must be": lambda m, x, y: fit(m, (x, y), solver="adam"),
    "n_samples must be": lambda m, x, y: fit(m, (x, y), n_samples=0),
    "max_minutes must be": lambda m, x, y: fit(m, (x, y), max_minutes=0),
    "prior_precision must be": lambda m, x, y: fit(m, (x, y), prior_precision=-1),
    "noise_std applies": lambda m, x, y: fit(m, (x, y), noise_std=1.0),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input_is_named(message):
    model, (x, y), _ = trained.blobs()
    with pytest.raises(ValueError, match=message):
        BAD[message](model, x, y)


def test_logits_that_happen_to_lie_between_zero_and_one_are_accepted():
    model, (x, y), _ = trained.blobs()
    with warnings.catch_warnings(action="ignore"):
        posterior = fit_fixed(then(model, lambda f: 0.5 + f / 50), (x, F.one_hot(y)), "binary")
    assert posterior.effective_dimension > 0


def test_warns_near_chance_and_only_then():
    model, (x, y), _ = trained.blobs()
    with pytest.warns(UserWarning, match="near chance.*order of the classes"):
        fit_fixed(model, (x, (y + 1) % 3))
    with warnings.catch_warnings(action="error"):
        fit_fixed(model, (x, y))


@pytest.mark.parametrize(
    ("predictive", "effect"), [("laplace", "too narrow"), ("auto", "mostly show that error")]
)
def test_warns_when_the_network_is_much_worse_than_the_tuned_noise(predictive, effect):
    x = torch.linspace(-2, 2, 60)[:, None]
    data = x, x.sin() + 0.02 * torch.randn(60, 1)
    with pytest.warns(UserWarning, match=f"intervals .* {effect}"):
        fit(trained.mlp(1, 8, 1), data, "regression", predictive=predictive)


def test_a_job_too_large_for_memory_is_refused_with_its_estimate():
    with pytest.raises(MemoryError, match=r"needs about [\d,.]+ GiB.*n_samples"):
        fit(*trained.blobs()[:2], n_samples=10**10)


@pytest.mark.parametrize("budget", [{"max_passes": 1}, {"max_passes": 0.3}, {"max_minutes": 1e-6}])
@pytest.mark.parametrize("solver", ["dual", "sgd", "exact"])
def test_a_spent_budget_warns_and_leaves_a_usable_posterior(solver, budget, tmp_path):
    model, train, (x, _) = trained.digits()
    with pytest.warns(linlap.ConvergenceWarning, match="budget ran out"):
        posterior = fit(model, train, solver=solver, n_samples=4, **budget)
    assert posterior.history[-1].passes < 1.4
    posterior.save(tmp_path / "posterior")
    loaded = linlap.load(tmp_path / "posterior", model)
    assert not loaded.converged
    assert (loaded.predict(x[:5]).variance > 0).all()


@pytest.mark.parametrize("solver", ["dual", "exact"])
def test_a_budget_that_ends_with_a_round_keeps_that_rounds_precision(solver):
    model, train, _ = trained.blobs()
    first = fit(model, train, solver=solver, n_samples=4).history[0]
    with pytest.warns(linlap.ConvergenceWarning):
        stopped = fit(model, train, solver=solver, n_samples=4, max_passes=first.passes)
    assert stopped.prior_precision == first.prior_precision
    assert stopped.effective_dimension == first.effective_dimension


def test_an_unreachable_tolerance_stops_and_says_so():
    with pytest.warns(linlap.ConvergenceWarning, match="stopped falling"):
        assert not fit_fixed(*trained.blobs()[:2], solver="dual", tolerance=1e-12).converged


def test_progress_shows_the_time_left_and_can_be_silenced(capsys):
    fit_fixed(*trained.blobs()[:2], solver="dual", progress=True)
    assert "passes [00:0" in capsys.readouterr().err
    fit_fixed(*trained.blobs()[:2], solver="dual")
    assert capsys.readouterr() == ("", "")


def test_auto_picks_by_cost():
    assert trained.blobs_posterior().solver == "exact"
    with warnings.catch_warnings(action="ignore"):
        x, y = torch.randn(1000, 1, 16, 16), torch.randint(10, (1000,))
        resnet = models.digits_resnet()
        assert fit(resnet, (x, y), prior="isotropic", max_minutes=1e-6).solver == "dual"
        x = torch.randn(8, 1, 48, 48)
        wide = nn.Sequential(
            nn.Conv2d(1, 40, 3, padding=1), nn.Conv2d(40, 40, 3, padding=1), nn.Conv2d(40, 1, 1)
        )
        assert (
            fit(wide, (x, x), "regression", prior="isotropic", n_samples=2, max_minutes=1e-6).solver
            == "sgd"
        )


@pytest.mark.parametrize(("outputs", "likelihood"), [(10, "classification"), (16, "regression")])
def test_auto_takes_the_dual_solver_for_an_mlp_with_several_uncertain_outputs(outputs, likelihood):
    model, x = trained.mlp(16, 64, 64, outputs), torch.randn(2000, 16)
    y = model(x).detach() + 0.01 * torch.randn(2000, outputs)
    y = y.argmax(1) if likelihood == "classification" else y
    with pytest.warns(linlap.ConvergenceWarning):
        posterior = fit(model, (x, y), likelihood, max_minutes=1e-6)
    assert posterior.solver == "dual"


@pytest.mark.parametrize(
    ("limits", "solver"),
    [
        ({}, "cg"),
        ({"max_minutes": 60}, "cg"),
        ({"max_minutes": 0.1}, "sgd"),
        ({"max_passes": 5}, "sgd"),
    ],
)
def test_auto_forms_the_hessian_of_dense_outputs_only_if_the_budget_allows(limits, solver):
    model = nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 3, 3, padding=1))
    x = torch.randn(32, 3, 64, 64)
    assert (
        trained.prepared(trained.job(model, "regression", 64, **limits), (x, x)).method.name
        == solver
    )


def test_the_model_and_the_random_state_are_left_as_found():
    model, train, test = trained.digits()
    model = copy.deepcopy(model).train()
    model.zero_grad()
    before, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(*train), 32, shuffle=True)
    posterior = fit_fixed(model, loader, solver="dual", prior_precision=50.0)
    linlap.evaluate(
        posterior, torch.utils.data.TensorDataset(test[0][:20], test[1][:20]), progress=False
    )
    assert torch.equal(torch.get_rng_state(), random_state)
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    assert all(layer.training for layer in model.modules())
    assert all(value.requires_grad and value.grad is None for value in model.parameters())


@pytest.mark.parametrize("solver", ["dual", "sgd", "exact"])
def test_the_seed_fixes_the_posterior(solver):
    def samples(seed):
        torch.rand(seed + 1)
        options = {"solver": solver, "seed": seed, "n_samples": 8, "tolerance": 0.4}
        return dense.flat(fit(*trained.blobs()[:2], **options).weight_samples)

    assert torch.equal(samples(1), samples(1))
    assert dense.relative_error(samples(2), samples(1)) > 0.5


def test_posteriors_are_safe_from_each_other_and_from_further_training():
    model, train, (x, _) = trained.blobs()
    model = copy.deepcopy(model)
    first = fit_fixed(model, train)
    before = first.predict(x).samples
    fit_fixed(model, train, weights="last_layer").predict(x)
    trained.train(model, *train, F.cross_entropy, 3)
    assert torch.equal(first.predict(x).samples, before)


def test_a_saved_posterior_comes_back_whole(tmp_path):
    model, train, test = trained.diabetes()
    posterior = fit(model, train, "regression", n_samples=4).calibrate(test)
    posterior.notes["units"] = "mg/dl"
    posterior.save(tmp_path / "posterior")
    loaded = linlap.load(tmp_path / "posterior", model)
    assert (loaded.history, loaded.notes, loaded.converged) == (
        posterior.history,
        posterior.notes,
        True,
    )
    assert loaded.ways == posterior.ways and "layer by layer" in loaded.ways["rows"]
    assert torch.equal(
        loaded.predict(test[0]).log_prob(test[1]), posterior.predict(test[0]).log_prob(test[1])
    )
    samples = [p.add_samples(train, 2, progress=False).weight_samples for p in (loaded, posterior)]
    torch.testing.assert_close(*samples, atol=0, rtol=0)


def test_files_that_do_not_belong_are_refused(tmp_path):
    model, path = trained.blobs()[0], tmp_path / "posterior"
    trained.blobs_posterior().save(path)
    other = copy.deepcopy(model)
    other[0].weight.data[0, 0] += 1e-3
    with pytest.raises(ValueError, match="other weights"):
        linlap.load(path, other)
    whole = path.read_bytes()
    for length in (0, 100, len(whole) - 1):
        path.write_bytes(whole[:length])
        with pytest.raises(ValueError, match="cut short"):
            linlap.load(path, model)
    storage.write(path, "posterior", 99, {"samples": torch.zeros(1)}, {})
    with pytest.raises(ValueError, match=r"version 99.*Upgrade"):
        linlap.load(path, model)
    save_file(model.state_dict(), path)
    with pytest.raises(ValueError, match="not a linlap posterior"):
        linlap.load(path, model)


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    def disk_full(tensors, path, metadata):
        path.write_bytes(b"half")
        raise OSError("No space left on device")

    path = tmp_path / "posterior"
    path.write_bytes(b"old")
    monkeypatch.setattr(storage, "save_file", disk_full)
    with pytest.raises(OSError, match="No space"):
        trained.blobs_posterior().save(path)
    assert [(file, file.read_bytes()) for file in tmp_path.iterdir()] == [(path, b"old")]


def test_a_saved_file_has_ordinary_permissions(tmp_path):
    (tmp_path / "other").touch()
    trained.blobs_posterior().save(tmp_path / "posterior")
    assert (tmp_path / "posterior").stat().st_mode == (tmp_path / "other").stat().st_mode


def test_an_unwritable_state_path_is_refused_before_the_data_is_read(tmp_path):
    with pytest.raises(FileNotFoundError, match="Cannot write"):
        fit(trained.blobs()[0], None, state=tmp_path / "missing" / "state")


KILLED = """
import os, signal, sys, torch, trained
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts deaf to it
from linlap.files import states
from linlap.laplace.inference.dual_mode import DualMode
states._WAIT_PER_SAVE = 0
torch.set_num_threads(1)
update = DualMode._update
def dying(self, *args):
    if self.sweeps == 1 and self._visited:
        os.kill(os.getpid(), int(sys.argv[2]))
    return update(self, *args)
DualMode._update = dying
trained.fit(*trained.blobs()[:2], solver="dual", state=sys.argv[1])
"""


@pytest.mark.skipif(os.name != "posix", reason="sends POSIX signals")
@pytest.mark.parametrize("name", ["SIGKILL", "SIGINT"])
def test_a_killed_fit_goes_on_to_the_same_result(name, tmp_path):
    state, number = tmp_path / "state", getattr(signal, name)
    killed = fresh.python("-c", KILLED, state, int(number))
    assert killed.returncode == -number, killed.stderr
    assert storage.read(state, "fit state", 6)[1]["state"]["spent"][0] >= 1
    whole = fit(*trained.blobs()[:2], solver="dual")
    # One pass too few to get there from the start.
    resumed = fit(
        *trained.blobs()[:2], solver="dual", state=state, max_passes=whole.history[-1].passes - 1
    )
    assert torch.equal(dense.flat(resumed.weight_samples), dense.flat(whole.weight_samples))
    assert [r.prior_precision for r in resumed.history] == [
        r.prior_precision for r in whole.history
    ]


@pytest.mark.parametrize("solver", ["dual", "sgd", "exact"])
@pytest.mark.parametrize("case", ["classification", "regression"])
def test_a_fit_in_instalments_equals_a_fit_in_one(solver, case, tmp_path):
    model, train, _ = trained.blobs() if case == "classification" else trained.diabetes()
    options = {"solver": solver, "n_samples": 4, "state": tmp_path / "state"}
    whole = fit(model, train, case, **options | {"state": None})
    with pytest.warns(linlap.ConvergenceWarning):
        fit(model, train, case, max_passes=0.6 * whole.history[-1].passes, **options)
    resumed = fit(model, train, case, **options)
    assert torch.equal(dense.flat(resumed.weight_samples), dense.flat(whole.weight_samples))
    with pytest.raises(ValueError, match="another fit, which differs in: data"):
        fit(model, (train[0] + 1e-3, train[1]), case, **options)
