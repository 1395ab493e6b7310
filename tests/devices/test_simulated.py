"""The tests of this folder on a simulated device, which stays in a process once it is there."""

from pathlib import Path

import pytest

import fresh

HERE = Path(__file__).parent


@pytest.mark.parametrize("setting", ["plain", "no float64", "the default device"])
def test_the_calls_on_a_simulated_device(setting):
    tests = HERE / "test_calls.py", HERE / "test_hot_path.py"
    options = {"cwd": HERE.parents[1], "env": {"SIMULATED_DEVICE": setting}}
    run = fresh.python("-m", "pytest", "-q", "-n0", "--tb=short", *tests, **options)
    assert run.returncode == 0 and " passed" in run.stdout, run.stdout[-6000:]
