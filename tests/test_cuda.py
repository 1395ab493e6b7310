"""A GPU must give what the CPU gives. Draws are made on the CPU, so the samples agree too."""

import copy

import pytest
import torch

import linlap
from linlap.kernels import NNGP, Matern32

import dense
import trained

GPU = "cuda"
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("solver", ["dual", "sgd", "cg", "exact"])
def test_a_network_on_the_gpu_with_data_on_the_cpu(solver, tmp_path):
    model, train, (x, y) = trained.blobs()
    moved = copy.deepcopy(model).to(GPU)
    expected, found = (trained.fit(m, train, solver=solver, n_samples=8) for m in (model, moved))
    deviations = found.predict(x).deviations
    assert deviations.device.type == GPU
    assert dense.relative_error(deviations.cpu(), expected.predict(x).deviations) < 0.05
    assert linlap.evaluate(found, (x, y), progress=False).linlap["accuracy"] > 0.6
    found.save(tmp_path / "posterior")
    loaded = linlap.load(tmp_path / "posterior", model)
    assert dense.relative_error(deviations.cpu(), loaded.predict(x).deviations) < 1e-2


@pytest.mark.parametrize("solver", ["dual", "sgd", "cg", "exact"])
@pytest.mark.parametrize("kernel", [Matern32(), NNGP(2, "tanh")], ids=["learnt", "no features"])
def test_a_gaussian_process_on_the_gpu(kernel, solver, tmp_path):
    x = torch.randn(200, 2)
    y, options = x[:, 0].sin() + 0.3 * torch.randn(200), {"solver": solver, "progress": False}
    expected = linlap.gp.fit(kernel, x, y, **options).predict(x)
    found = linlap.gp.fit(kernel, x.to(GPU), y, **options)
    found.save(tmp_path / "gp")
    for posterior in (found, linlap.gp.load(tmp_path / "gp")):
        assert dense.relative_error(posterior.predict(x).mean.cpu(), expected.mean) < 0.05
    assert found.predict(x).mean.device.type == GPU
