"""A second device must give what the CPU gives. Draws are made on the CPU, so samples agree."""

import copy
import os

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import linlap
from linlap.kernels import NNGP, Matern32
from linlap.network import affine
from linlap.runtime import devices
from linlap.solvers.rows import RowMatrix

import dense
import trained

SETTING = os.environ.get("SIMULATED_DEVICE")  # test_simulated.py sets it, in a process of its own
GPU = "sim" if SETTING else "cuda"
pytestmark = [
    pytest.mark.skipif(not (SETTING or torch.cuda.is_available()), reason="needs a GPU"),
    pytest.mark.usefixtures("rough_joint_scores"),
]
# Each simulated operation is slow. Both devices take the same steps, so a few will do.
ROUGH = {"tolerance": 0.4} if SETTING else {}
real = pytest.mark.skipif(bool(SETTING), reason="tests/gp simulates these, and the rest is slow")

if SETTING:
    import simdevice

    # Made before any default device is, as a user's data is.
    trained.blobs(), linlap.models.digits_data()
if SETTING == "no float64":  # as Apple's MPS
    devices._WITHOUT_FLOAT64 = ("sim",)
    torch.Tensor.is_cuda = property(lambda x: False)

    def refusing(host, into=None, move=simdevice._to_device):
        assert host.dtype != torch.float64, "this device has no float64"
        return move(host, into)

    simdevice._to_device = refusing


@pytest.fixture(autouse=True)
def _default_device():
    torch.set_default_device(simdevice.DEVICE if SETTING == "the default device" else None)
    yield
    torch.set_default_device(None)


@pytest.mark.parametrize("solver", ["dual", "sgd", "cg", "exact"])
def test_a_network_on_the_gpu_with_data_on_the_cpu(solver, tmp_path):
    model, train, (x, y) = trained.blobs()
    moved, options = copy.deepcopy(model).to(GPU), {"solver": solver, "n_samples": 8} | ROUGH
    expected, found = (trained.fit(m, train, **options) for m in (model, moved))
    deviations = found.predict(x).deviations
    assert deviations.device.type == GPU
    assert dense.relative_error(deviations.cpu(), expected.predict(x).deviations) < 0.05
    assert linlap.evaluate(found, (x, y), progress=False).linlap["accuracy"] > 0.6
    found.save(tmp_path / "posterior")
    loaded = linlap.load(tmp_path / "posterior", model)
    assert dense.relative_error(deviations.cpu(), loaded.predict(x).deviations) < 1e-2


@real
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


@real
def test_the_default_call_on_a_resnet_is_not_spoilt_by_tf32():
    (x, y), (images, _) = linlap.models.digits_data()
    model = linlap.models.digits_resnet(trained=True)
    before = torch.backends.cudnn.allow_tf32
    found = trained.fit(copy.deepcopy(model).to(GPU), (x, y), solver="dual", n_samples=4)
    assert found.converged and torch.backends.cudnn.allow_tf32 == before
    matrix = dense.batched_jacobian(model, list(found.prior_std), images[:8])[1]
    expected = torch.einsum("ndp,kp->knd", matrix, dense.flat(found.weight_samples).cpu())
    for approximate, bound in ((None, 0.02), (False, 1e-3), (True, 0.1)):
        deviations = found.predict(images[:8], approximate=approximate).deviations
        assert dense.relative_error(deviations.cpu(), expected) < bound


class Packed(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = torch.nn.LSTM(2, 4, batch_first=True), torch.nn.Linear(4, 3)

    def forward(self, x, lengths):
        packed = torch.nn.utils.rnn.pack_padded_sequence(x, lengths, True, enforce_sorted=False)
        return self.head(self.lstm(packed)[1][0][0])


@real
def test_packed_sequences_keep_their_lengths_on_the_cpu():
    model, inputs = Packed(), (torch.randn(20, 5, 2), torch.randint(1, 6, (20,)))
    expected, found = (
        trained.fit_fixed(m, (inputs, torch.arange(20) % 3)).predict(inputs).deviations.cpu()
        for m in (model, copy.deepcopy(model).to(GPU))
    )
    assert dense.relative_error(found, expected) < 0.01


@pytest.mark.filterwarnings("ignore::linlap.ConvergenceWarning")
def test_the_calls_after_a_fit(tmp_path):
    model, (x, y), test = trained.blobs()
    model, options = copy.deepcopy(model).to(GPU), {"solver": "dual", "state": tmp_path / "state"}
    options |= ROUGH
    trained.fit(model, (x, y), max_passes=1.5, **options)
    posterior = trained.fit(model, (x, y), **options)
    posterior.update((test[0][:9], test[1][:9]), seen=(x, y), progress=False)
    assert posterior.converged and len(posterior.acquire(test[0], 3).unique()) == 3
    prediction = posterior.calibrate(test).predict(test[0])
    assert 0.8 < prediction.sets(0.9).cpu().gather(1, test[1][:, None]).float().mean() < 0.97
    assert "temperature scaling" in str(linlap.evaluate(posterior, test))
    served = posterior.module().deciding(by_class=True, error=0.2)(test[0])
    decided = {"sets": prediction.sets(0.9, by_class=True), "accepted": prediction.accepted(0.2)}
    for name, flags in (decided | {"unfamiliar": prediction.unfamiliar()}).items():
        assert flags.device.type == served[name].device.type == GPU
        assert flags.any() and (flags != served[name]).float().mean() < 0.02
    assert posterior.add_samples(
        (torch.cat([x, test[0][:9]]), torch.cat([y, test[1][:9]])), 2
    ).converged
    prediction = posterior.predict(DataLoader(TensorDataset(*test), 100))
    for device in (GPU, "cpu"):
        probs = posterior.module().to(device)(test[0])["probs"]
        torch.testing.assert_close(probs, prediction.probs.to(device), atol=0.01, rtol=0)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "likelihood", ["classification", "binary", "regression", "heteroscedastic", "poisson"]
)
def test_each_likelihood_is_fitted_calibrated_scored_and_compressed(likelihood, tmp_path):
    _, (x, labels), _ = trained.blobs()
    with torch.device("cpu"):
        y = {"classification": labels, "binary": x[:, :3] > 0, "poisson": x[:, :3].abs().round()}
        y = y.get(likelihood, x[:, :3].double().numpy() ** 2)
        model = trained.mlp(4, 5, 6 if likelihood == "heteroscedastic" else 3)
    data, results = DataLoader(list(zip(x, y, strict=True)), 32), []
    for own in (model, copy.deepcopy(model).to(GPU)):
        weights = [2.0] * len(x)
        posterior = trained.fit(own, data, likelihood, n_samples=4, sample_weight=weights, **ROUGH)
        posterior.calibrate(DataLoader(list(zip(1.01 * x, y, strict=True)), 32)).save(
            tmp_path / "posterior"
        )
        posterior = linlap.load(tmp_path / "posterior", own)
        found, light = posterior.predict(x), posterior.module(x, directions=1)(x)
        assert found.mean.device == light["variance"].device == own[0].weight.device
        scores = linlap.evaluate(posterior, data).linlap, linlap.metrics.score(found, y).linlap
        values = found.log_prob(y), found.entropy, found.interval()[1], light["variance"]
        assert 0 < found.unfamiliar(0.3).float().mean() < 0.5
        results.append([*(s["nll"] for s in scores), *(float(v.mean()) for v in values)])
    assert results[1] == pytest.approx(results[0], rel=0.02)


@pytest.mark.filterwarnings("ignore:.* examples decide their own fit")
@pytest.mark.parametrize("solver", ["dual", "exact"])
@pytest.mark.parametrize("likelihood", ["classification", "regression"])
def test_leave_one_out_and_the_evidence(likelihood, solver):
    model, (x, y), _ = trained.blobs()
    data, results = (x[:32], y[:32] if likelihood == "classification" else x[:32, :3]), []
    options = {"solver": solver} | ({"noise_std": 1.0} if likelihood == "regression" else {})
    for own in (model, copy.deepcopy(model).to(GPU)):
        posterior = trained.fit_fixed(own, data, likelihood, **options, **ROUGH)
        found = posterior.leave_one_out(data, progress=False).log_prob(data[1])
        assert found.device == own[0].weight.device
        results.append([float(found.sum()), posterior.log_evidence(data, progress=False)])
    assert results[1] == pytest.approx(results[0], rel=0.02)


def test_a_convolutional_network_and_its_views():
    with torch.device("cpu"):
        x, y = (part[:40] for part in linlap.models.digits_data()[0])
        layers = (
            nn.Conv2d(1, 2, 3, 2),
            nn.BatchNorm2d(2),
            nn.Tanh(),
            nn.Flatten(),
            nn.Linear(18, 10),
        )
        model = trained.train(nn.Sequential(*layers), x, y, F.cross_entropy, 20)
    expected, found = (
        linlap.evaluate(trained.fit_fixed(own, (x, y)), (x, y)).linlap["views_ll_2"]
        for own in (model, copy.deepcopy(model).to(GPU))
    )
    assert found == pytest.approx(expected, rel=0.01)


@pytest.mark.skipif(SETTING == "no float64", reason="that device computes on the CPU")
@pytest.mark.parametrize("groups", [1, 2])
@pytest.mark.parametrize(("stride", "dilation", "extra"), [(1, 1, None), (3, 2, None), (2, 3, 2)])
def test_a_convolutions_gradients_avoid_tf32(groups, stride, dilation, extra):
    shapes = (2, 4, 10, 9), (4, 4 // groups, 3, 2), (4,)
    given = [torch.randn(s, device="cpu").double().requires_grad_() for s in shapes]
    options = {"stride": stride, "padding": 1, "dilation": dilation, "groups": groups}
    function = F.conv2d if extra is None else F.conv_transpose2d
    options |= {} if extra is None else {"output_padding": extra}
    output = function(*given, **options)
    expected = torch.autograd.grad(output, given, output.detach())
    moved = [value.detach().float().to(GPU) for value in (output, *given[:2])]
    found = affine.recognise(function, given, options)[0].backward(*moved, [True] * 3)
    for ours, exact in zip(found, expected, strict=True):
        assert dense.relative_error(ours.cpu(), exact) < 1e-5


def test_a_gram_matrix_of_bfloat16_rows_is_added_up_in_float32():
    rows = torch.randn(3, 200_000, device="cpu").bfloat16()
    found = RowMatrix(None, rows.to(GPU), None, None, None).gram()
    assert dense.relative_error(found.cpu(), rows.double() @ rows.double().T) < 1e-4
