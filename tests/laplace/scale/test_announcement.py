"""What a fit prints at its start."""

from dataclasses import replace
from unittest import mock

import pytest
import torch

import linlap
from linlap.laplace import fitting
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
    with mock.patch.object(announcement, "trial") as trial:
        linlap.fit(*trained.blobs()[:2], "classification", n_samples=4)
    line = "linlap: 51 weights, 96 examples, 4 samples, solver 'exact', about 1 MiB."
    assert said(capsys) == [line] and not trial.called


def test_a_long_fit_gives_its_time_before_it_reads_the_data_and_the_same_samples(capsys, long_job):
    job, options = (*trained.blobs()[:2], "classification"), {"n_samples": 4, "solver": "dual"}
    lines, prepare = [], fitting.prepare

    def noting(*args):
        lines.extend(said(capsys))
        return prepare(*args)

    with mock.patch.object(fitting, "prepare", noting):
        loud = linlap.fit(*job, **options)
    assert len(lines) == 2 and "51 weights" in lines[0] and not said(capsys)
    assert "This will take" in lines[1] and "of the examples it would take" in lines[1]
    quiet = linlap.fit(*job, **options, progress=False)
    assert torch.equal(dense.flat(loud.weight_samples), dense.flat(quiet.weight_samples))


@pytest.mark.parametrize("weights", [None, "last_layer"])
def test_a_very_long_fit_names_cheaper_calls_after_one_trial(weights, capsys, long_job):
    def slow(job, data):
        method, found = estimation.trial(job, data)
        return method, replace(found, total_seconds=(1200.0, 4800.0))

    model, x = trained.mlp(9, 4, 1), torch.randn(64, 9)
    options = {"weights": weights, "noise_std": 0.1, "prior_precision": 1}
    with mock.patch.object(announcement, "trial", side_effect=slow) as trial:
        linlap.fit(model, (x, model(x).detach()), "regression", **options)
    line = said(capsys)[1]
    assert trial.call_count == 1 and ("weights='last_layer'" in line) == (weights is None)
    assert line.startswith(
        "linlap: This will take 20.0 minutes to 80.0 minutes. On 16 of the examples it would take "
        "about 5.0 minutes to 20.0 minutes, and no more memory."
    )
