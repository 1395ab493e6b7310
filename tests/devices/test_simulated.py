"""The tests of this folder on a simulated device, which stays in a process once it is there."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent


@pytest.mark.parametrize("setting", ["plain", "no float64", "the default device"])
def test_the_calls_on_a_simulated_device(setting):
    command = [sys.executable, "-m", "pytest", "-q", "-n0", "--tb=short"]
    command += [HERE / "test_calls.py", HERE / "test_hot_path.py"]
    environment = os.environ | {"SIMULATED_DEVICE": setting}
    run = subprocess.run(
        command, cwd=HERE.parents[1], env=environment, capture_output=True, text=True
    )
    assert run.returncode == 0 and " passed" in run.stdout, run.stdout[-6000:]
