"""The program that test_devices.py runs: `python on_device.py SETTING FOLDER`."""

import sys
from pathlib import Path

import torch

from linlap import gp
from linlap.gp import hyperparameters, thompson
from linlap.kernels import NNGP, NTK, Constant, EmpiricalNTK, Linear, Matern32
from linlap.runtime import devices

sys.path[:0] = [str(Path(__file__).parents[1]), str(Path(__file__).parents[1] / "devices")]

import processes  # noqa: E402
import simdevice  # noqa: E402

SETTING, FOLDER, DEVICE = sys.argv[1], Path(sys.argv[2]), simdevice.DEVICE
WORKING = torch.device("cpu") if SETTING == "without float64" else DEVICE
QUIET = {"progress": False}

torch.manual_seed(0)
x, points, levels = torch.randn(30, 2), torch.randn(6, 2), 0.3 + 0.2 * torch.rand(30)
y = x[:, 0].sin() + 0.2 * torch.randn(30)
pair = torch.stack([y, 100 * (x[:, 1] + 0.2 * torch.randn(30))], dim=1)
mean, _ = processes.posterior(processes.stationary("Matern32", 1.0), x, y, levels.double(), points)
evidence = gp.fit(Matern32(1.0, 1.0), x, y, noise_std=levels, **QUIET).log_evidence()
deep = {
    kernel: (kernel(x, points), processes.posterior(kernel, x, y, 0.3, points)[0])
    for kernel in (NNGP(2), NTK(1, "tanh", 1.5))
}
hyperparameters._SHRINKAGES, thompson._CANDIDATES, thompson._STEPS = (0,), 128, 2
learnt = gp.fit(Matern32(), x, pair, n_samples=2, **QUIET)
layer = torch.nn.Linear(2, 1)
tangent = x @ points.T + 1
host_x, host_y = x, y

if SETTING == "default":
    torch.set_default_device(DEVICE)
if SETTING == "without float64":
    devices._WITHOUT_FLOAT64 = ("sim",)
    move = simdevice._to_device

    def refusing(host, into=None):
        assert host.dtype != torch.float64, "this device has no float64"
        return move(host, into)

    simdevice._to_device = refusing
x, y, pair, points, levels = (part.to(DEVICE) for part in (x, y, pair, points, levels))


def check(found, expected, device=WORKING, tolerance=0.05):
    assert found.device == device
    torch.testing.assert_close(found.cpu().double(), expected.double(), atol=tolerance, rtol=0.01)


kernel = Matern32(torch.ones(2, device=DEVICE), 1.0)
for solver in ("exact", "cg", "dual", "sgd"):
    options = {"solver": solver, "n_samples": 2, "state": FOLDER / "state"} | QUIET
    posterior = gp.fit(kernel, x[:25], y[:25], noise_std=levels[:25], **options)
    posterior.update(x[25:], y[25:], noise_std=levels[25:], **QUIET).save(FOLDER / "gp")
    check(posterior.mean(points), mean)
    assert abs(posterior.log_evidence(**QUIET) - evidence) < 0.1
    check(gp.load(FOLDER / "gp", device=DEVICE).predict(points).mean, mean)
check(gp.load(FOLDER / "gp").predict(points.tolist()).mean, mean, torch.device("cpu"))
assert posterior.predict(points).log_prob(y[:6].to(WORKING)).isfinite().all()
assert posterior.acquire(torch.cat([x[:3], 9 + x[:1]]), 1, **QUIET).tolist() == [3]

# Points on the host stay there, whatever the default device is.
on_host = gp.fit(Matern32(1.0) + Linear(), host_x, host_y, solver="cg", n_samples=2, **QUIET)
assert on_host.predict(points).interval()[0].device.type == "cpu"

found = gp.fit(Matern32(), x, pair, n_samples=2, **QUIET)
check(found.output_noise_std, learnt.output_noise_std)
assert found.predict(points).total_variance.device == WORKING
hyperparameters.EXACT_UP_TO, hyperparameters._TERMS, hyperparameters._NEIGHBOURS = 0, 20, 8
assert 0.05 < gp.fit(Constant() * kernel, x, y, n_samples=2, **QUIET).noise_std < 0.5

for (infinite, (matrix, expected)), solver in zip(deep.items(), ("cg", "exact"), strict=True):
    check(infinite(x, points), matrix, DEVICE, 1e-4)
    posterior = gp.fit(infinite, x, y, noise_std=0.3, solver=solver, n_samples=2, **QUIET)
    check(posterior.predict(points).mean, expected)
check(EmpiricalNTK(layer.to(DEVICE))(x, points), tangent, DEVICE, 1e-4)
assert gp.class_targets((y > 0).long()).device == WORKING

for bounds in ([(-3.0, 3.0)] * 2, torch.tensor([(-3.0, 3.0)] * 2, device=DEVICE)):
    search = gp.Thompson(bounds, kernel, noise_std=0.3)
    search.tell(search.ask(2), y[:2])
    search.tell(x, y)
    assert search.ask(2).abs().max() <= 3
