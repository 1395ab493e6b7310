"""What a sweep asks of a GPU, counted on the simulated device. test_simulated.py runs this."""

import os
from collections import Counter
from itertools import islice

import pytest
import torch

from linlap import models
from linlap.laplace.inference.dual_mode import DualMode
from linlap.solvers.budget import finish
from linlap.solvers.methods.dual import DualSolver
from linlap.solvers.rows import RowMatrix

import trained

if os.environ.get("SIMULATED_DEVICE") != "plain":
    pytest.skip("needs the simulated device", allow_module_level=True)

import simdevice


@pytest.fixture(scope="module")
def operator():
    x, y = (part[:512] for part in models.digits_data()[0])
    return trained.dual_operator(models.digits_resnet(trained=True).to("sim"), (x, y), "g")


def test_the_count_notices_each_kind_of_wait():
    x = torch.ones(3, device="sim")
    for wait in (x.cpu, x[0].item, lambda: x[[0]], lambda: x[x > 0], lambda: x.new_tensor([1])):
        with simdevice.counting() as count:
            wait()
        assert count.waits


@pytest.mark.parametrize("part", ["samples", "mode", "lottery"])
def test_no_step_inside_a_sweep_waits(operator, part):
    solver = DualSolver(operator, 0.2) if part == "samples" else DualMode(operator, None)
    if part == "lottery":
        finish(solver.advance(0.2))
        assert solver.subsamples
    steps = solver.advance(0.2)
    next(steps)
    with simdevice.counting() as count:
        share = sum(islice(steps, 8))
    assert count.waits == Counter()
    if part != "samples":  # of which the network's own passes take half
        assert 4 < count.launches.total() / (share * 512) < 11


def test_a_gram_matrix_takes_a_few_launches_however_long_its_rows_are():
    rows = RowMatrix(None, torch.ones(2, 2**21 + 5).bfloat16().to("sim"), None, None, None)
    with simdevice.counting() as count:
        rows.gram()
    assert 0 < count.launches.total() < 15
