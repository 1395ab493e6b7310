"""Every call on a second device. It can be set up only once in a process, so each test has one."""

from pathlib import Path

import pytest

import fresh

TESTS = Path(__file__).parents[1]


@pytest.mark.parametrize("setting", ["points", "default", "without float64"])
def test_the_calls_give_the_dense_answers(setting, tmp_path):
    run = fresh.python(TESTS / "gp" / "on_device.py", setting, tmp_path)
    assert run.returncode == 0, run.stderr[-3000:]
