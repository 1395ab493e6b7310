"""Sizes that cannot fit, and a package that is missing."""

import subprocess
import sys

import pytest
import torch

from linlap import gp
from linlap.gp import fitting
from linlap.kernels import RBF

KERNEL, X = RBF(1.0, 1.0), torch.linspace(0, 1, 4)


@pytest.mark.parametrize("options", [{"n_samples": 10**5}, {"n_samples": 10**30, "solver": "cg"}])
def test_the_priors_draws_count_towards_the_memory(options, monkeypatch):
    monkeypatch.delattr(fitting, "draw_prior")
    with pytest.raises(MemoryError, match="Lower n_samples"):
        gp.fit(KERNEL, X, X, noise_std=0.1, max_memory_gib=1, **options)


def test_too_large_a_batch_is_refused_before_and_after_there_is_data():
    search = gp.Thompson([(0.0, 1.0)], KERNEL, noise_std=0.1, max_memory_gib=1)
    with pytest.raises(MemoryError, match="Ask for fewer"):
        search.ask(10**13)
    search.tell(X, X)
    with pytest.raises(MemoryError):
        search.ask(10**5)
    assert search.ask(2).shape == (2, 1)


def test_too_large_a_result_is_refused(monkeypatch):
    posterior = gp.fit(KERNEL, X, X, noise_std=0.1, progress=False)
    monkeypatch.setattr("linlap.runtime.devices.available_memory", lambda *_: 2**26)
    with pytest.raises(MemoryError, match="fewer points"):
        posterior.predict(torch.zeros(10**5))
    with pytest.raises(MemoryError, match="classes"):
        gp.class_targets([0, 10**12])


def test_only_the_regressor_imports_scikit_learn():
    code = """import sys
import linlap
print(linlap.gp.fit(linlap.kernels.RBF(1.0, 1.0), [0.0], [1.0], noise_std=0.5).noise_std)
print("sklearn" in sys.modules)
linlap.gp.GPRegressor
print("sklearn" in sys.modules)"""
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert run.stdout.split() == ["0.5", "False", "True"], run.stderr
