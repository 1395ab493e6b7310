"""A noise and a conformal threshold for each channel of a convolution's output."""

import shutil

import pytest
import torch
from torch import nn

import linlap
from linlap.likelihoods import Gaussian

import dense
import trained

NOISE = torch.tensor([0.02, 0.1, 0.6])
# The model, an input's shape, and the outputs' axis of channels.
MODELS = {
    "as long as it is wide": (lambda: nn.Conv1d(2, 3, 3, padding=1), (2, 3), 1),
    "image": (lambda: nn.Sequential(nn.Conv2d(1, 2, 1), nn.ConvTranspose2d(2, 3, 2)), (1, 2, 2), 1),
    "shuffled": (lambda: nn.Sequential(nn.Conv2d(1, 12, 1), nn.PixelShuffle(2)), (1, 2, 2), 1),
    "channels last": (
        lambda: trained.Net(lambda net, x: net.conv(x).movedim(1, -1), conv=nn.Conv2d(2, 3, 1)),
        (2, 3, 3),
        3,
    ),
    "linear": (lambda: nn.Linear(2, 3), (4, 2), 2),
}


def problem(name, count):
    build, shape, axis = MODELS[name]
    model, x = build(), torch.randn(count, *shape)
    outputs = model(x).detach().movedim(axis, -1)
    return model, x, (outputs + NOISE * torch.randn_like(outputs)).movedim(-1, axis), axis


@pytest.mark.parametrize("name", MODELS)
def test_each_channel_has_its_noise_and_its_threshold(name, tmp_path):
    model, x, y, axis = problem(name, 2200)
    posterior = trained.fit(model, (x[:200], y[:200]), "regression")
    torch.testing.assert_close(posterior.noise_std, NOISE, rtol=0.12, atol=0)
    # One channel turns out to be noisier than it was in training.
    y.select(axis, 0).add_(0.1 * torch.randn_like(y.select(axis, 0)))
    posterior.calibrate((x[200:1400], y[200:1400]), progress=False).save(tmp_path / "saved")
    lower, upper = linlap.load(tmp_path / "saved", model).predict(x[1400:]).interval(0.9, True)
    held = ((lower <= y[1400:]) & (y[1400:] <= upper)).movedim(axis, 0).flatten(1).float()
    assert held.mean(1).tolist() == pytest.approx([0.9] * 3, abs=0.045)


@pytest.mark.parametrize("solver", ["exact", "cg", "dual"])
def test_given_levels_weigh_the_right_outputs(solver):
    model, x, y, _ = problem("as long as it is wide", 20)
    options = {"noise_std": NOISE, "n_samples": 1000, "solver": solver}
    posterior = trained.fit_fixed(model, (x, y), "regression", **options)
    matrix = dense.jacobian(model, list(posterior.prior_std), x)[1].reshape(20, 3, 3, -1)
    rows = (matrix / NOISE.view(3, 1, 1)).flatten(0, 2)
    expected = (matrix @ dense.covariance(rows.T @ rows, 2.0) * matrix).sum(-1)
    assert dense.median_error(posterior.predict(x).variance, expected) < 0.06


def test_the_user_can_name_the_axis_and_levels_for_the_last_one_still_serve():
    model, x = nn.Sequential(nn.Linear(2, 12), nn.Unflatten(1, (3, 4))), torch.randn(300, 2)
    y = model(x).detach() + NOISE[:, None] * torch.randn(300, 3, 4)
    found = trained.fit(model, (x, y), Gaussian(channel_axis=1))
    torch.testing.assert_close(found.noise_std, NOISE, rtol=0.1, atol=0)
    with pytest.raises(ValueError, match="channel_axis is 3"):
        trained.fit(model, (x, y), Gaussian(channel_axis=3))
    found = trained.fit(nn.Conv1d(3, 3, 1), (y, y), "regression", noise_std=[1.0, 2.0, 3.0, 4.0])
    assert found.predict(y).noise_variance[0, 0].tolist() == [1, 4, 9, 16]


def test_a_released_state_goes_on_with_the_levels_that_it_had(tmp_path, request):
    state = shutil.copy(request.path.parents[1] / "files/fit-state-3-conv.safetensors", tmp_path)
    model, x = nn.Conv1d(1, 2, 1), (torch.arange(120.0) * 7 % 23 / 8 - 1.4).view(40, 1, 3)
    model.load_state_dict({"weight": torch.ones(2, 1, 1), "bias": torch.zeros(2)})
    y = x + (torch.arange(240.0) * 5 % 7 - 3).view(40, 2, 3) / 4
    assert trained.fit(model, (x, y), "regression", state=state).noise_std.shape == (3,)
    assert trained.fit(model, (x, y), "regression").noise_std.shape == (2,)
