"""What a fit prints at its start."""

from unittest import mock

import pytest
import torch

import linlap
from linlap.laplace.inference import preparation
from linlap.laplace.planning import announcement, estimation

import dense
import trained


def said(capsys):
    lines = capsys.readouterr().err.replace("\r", "\n").splitlines()
    return [line for line in lines if line.startswith("linlap: ")]


@pytest.fixture
def long_job(monkeypatch):
    """Every reading of the trial's clock is 100 seconds after the last."""
    ticks = iter(range(0, 10**9, 100))
    for module in (announcement, estimation):
        monkeypatch.setattr(module, "clock", lambda device: next(ticks))


def test_a_quick_fit_prints_one_line_and_runs_no_trial(capsys, monkeypatch):
    monkeypatch.setattr(announcement, "clock", lambda device: 0.0)
    with mock.patch.object(announcement, "Trial") as trial:
        linlap.fit(*trained.blobs()[:2], "classification", n_samples=4)
    line = "linlap: 51 weights, 96 examples, 4 samples, solver 'exact', about 1 MiB."
    assert said(capsys) == [line] and not trial.called


def test_a_long_fit_gives_its_time_before_the_survey_and_the_same_samples(capsys, long_job):
    job, options = (*trained.blobs()[:2], "classification"), {"n_samples": 4, "solver": "dual"}
    lines, set_up = [], preparation.set_up

    def noting(*args):
        lines.extend(said(capsys))
        return set_up(*args)

    with mock.patch.object(preparation, "set_up", noting):
        loud = linlap.fit(*job, **options)
    assert len(lines) == 2 and "51 weights" in lines[0] and not said(capsys)
    assert "This will take" in lines[1] and "of the examples it would take" in lines[1]
    quiet = linlap.fit(*job, **options, progress=False)
    assert torch.equal(dense.flat(loud.weight_samples), dense.flat(quiet.weight_samples))


def test_the_last_layer_is_named_where_it_is_much_cheaper(capsys, long_job):
    run = estimation.Trial.run

    def by_weights(trial):
        found = run(trial)
        total = (60.0 * found.n_weights, 120.0 * found.n_weights)
        return estimation.replace(found, total_seconds=total)

    model = torch.nn.Sequential(torch.nn.Linear(9, 4), torch.nn.Tanh(), torch.nn.Linear(4, 1))
    x = torch.randn(64, 9)
    with mock.patch.object(estimation.Trial, "run", by_weights):
        linlap.fit(model, (x, model(x).detach()), "regression", noise_std=0.1, prior_precision=1)
    assert said(capsys)[1] == (
        "linlap: This will take 45.0 minutes to 90.0 minutes. With weights='last_layer' it would "
        "take 5.0 minutes to 10.0 minutes, and 1 MiB."
    )
