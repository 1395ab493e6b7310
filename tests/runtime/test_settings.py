"""Results do not depend on how torch was built or set, and a kill leaves nothing behind."""

import os
import subprocess
import sys
import tempfile

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import linlap
from linlap.data.sources import open_source
from linlap.files import storage

import trained

pytestmark = pytest.mark.usefixtures("rough_joint_scores")

ATEN = torch.ops.aten


class Products(TorchDispatchMode):
    """Notes the precision at which torch would take each float32 product."""

    def __init__(self):
        super().__init__()
        self.precisions = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket in (ATEN.mm, ATEN.bmm, ATEN.addmm) and args[0].itemsize == 4:
            self.precisions.add(torch.backends.mkldnn.matmul.fp32_precision)
        return func(*args, **kwargs or {})


@pytest.fixture(params=["older call", "newer setting"])
def lowered(request):
    settings = torch.backends.mkldnn.matmul, torch.backends.cuda.matmul
    if request.param == "older call":
        torch.set_float32_matmul_precision("medium")
    else:
        settings[0].fp32_precision = "bf16"
    before = [setting.fp32_precision for setting in settings]
    yield
    after = [setting.fp32_precision for setting in settings]
    older = request.param == "older call" and torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    for setting in settings:
        setting.fp32_precision = "none"
    assert after == before and older in ("medium", False)


@pytest.mark.filterwarnings("ignore:The held-out labels")
def test_no_product_is_rounded_by_the_users_setting(lowered):
    (model, train, (x, y)), (regressor, real, _) = trained.blobs(), trained.diabetes()
    module = trained.blobs_posterior().module()
    with Products() as seen:
        posterior = trained.fit(model, train, n_samples=8).compressed(x[:40], 2)
        found = posterior.calibrate((x[:100], y[:100])).predict(x[100:130])
        found.unfamiliar(), found.interval(), module(x[:3]), posterior.acquire(x, 2)
        linlap.evaluate(posterior, (x[100:130], y[100:130]))
        process = linlap.gp.fit(linlap.kernels.RBF(1.0, 1.0), x[:30], x[:30], noise_std=0.1)
        process.predict(x[:5]).interval(simultaneous=True), process.mean(x[:5])
        trained.fit(regressor, real, "regression").predict(real[0]).log_prob_by_draw(real[1])
    assert seen.precisions == {"ieee"}


@pytest.mark.parametrize("groups", [1, 2])
def test_convolutions_under_vmap_leave_no_choice_to_cudnn(groups, monkeypatch):
    model = nn.Sequential(nn.Conv2d(2, 4, 3, groups=groups), nn.Tanh(), nn.Flatten())
    model.append(nn.Linear(16, 10))
    x, dtypes = torch.randn(10, 2, 4, 4), set()
    posterior = trained.fit_fixed(model, (x, torch.arange(10)))
    expected = posterior.predict(x).deviations

    class Convolutions(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            dtypes.update([args[0].dtype] if func is ATEN.convolution.default else [])
            return func(*args, **kwargs or {})

    monkeypatch.setattr(torch.Tensor, "is_cuda", property(lambda _: True), raising=False)
    with Convolutions():
        found = posterior.predict(x, approximate=False).deviations
    assert torch.float32 not in dtypes
    torch.testing.assert_close(found, expected)


def test_a_build_without_distributed_can_fit(monkeypatch):
    expected = trained.fit_fixed(*trained.blobs()[:2]).effective_dimension
    monkeypatch.setattr(torch.distributed, "is_available", lambda: False)
    for name in ("is_torchelastic_launched", "is_initialized"):
        monkeypatch.delattr(torch.distributed, name)
    assert trained.fit_fixed(*trained.blobs()[:2]).effective_dimension == expected


def test_a_stream_is_kept_in_a_file_with_no_name(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    model, train, _ = trained.blobs()
    source = open_source(iter([train]), model)
    assert source.n_examples == 96 and (os.name == "nt" or not list(tmp_path.iterdir()))


def test_the_next_write_removes_what_a_killed_one_left(tmp_path):
    ended = subprocess.Popen([sys.executable, "-S", "-c", ""])
    ended.wait()
    with storage.scratch_folder(tmp_path) as running:
        left = running.with_name(running.name.replace(f"-{os.getpid()}-", f"-{ended.pid}-"))
        left.mkdir()
        (left / "state").write_bytes(b"half")
        storage.write(tmp_path / "state", "fit state", 1, {}, {})
        assert set(tmp_path.iterdir()) == {running, tmp_path / "state"}
