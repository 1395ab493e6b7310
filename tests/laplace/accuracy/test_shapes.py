"""Each likelihood and layout of outputs, against the Hessian of torch's own loss."""

import sys

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import linlap
from linlap.likelihoods import Categorical, Gaussian, Heteroscedastic

import dense
import fresh
import trained
from trained import fit, fit_fixed, mlp

pytestmark = [
    pytest.mark.filterwarnings("ignore:The network is near chance"),
    pytest.mark.usefixtures("rough_joint_scores"),
]


class Reshaped(nn.Module):
    def __init__(self, width, finish):
        super().__init__()
        self.net, self.finish = mlp(3, 4, width), finish

    def forward(self, x):
        return self.finish(self.net(x))


def bce(f, y):
    return F.binary_cross_entropy_with_logits(f, y.view_as(f).double(), reduction="sum")


def squares(noise):
    return lambda f, y: ((f - y.view_as(f)) / torch.tensor(noise)).square().sum() / 2


def labels(*shape, ignored=-100):
    generator = torch.Generator().manual_seed(1)
    y = torch.randint(3, (10, *shape), generator=generator)
    return y.masked_fill(torch.rand(y.shape, generator=generator) < 0.3, ignored)


flags = labels(4) > 0
CASES = {
    "one logit (N, 1) against (N,)": (1, lambda f: f, "binary", flags[:, 0], bce),
    "one logit (N,) against (N, 1)": (
        1,
        lambda f: f.squeeze(),
        "binary",
        flags[:, :1].float(),
        bce,
    ),
    "multi-label": (4, lambda f: f, "binary", flags, bce),
    "value (N, 1) against (N,)": (1, lambda f: f, Gaussian(0.3), torch.ones(10), squares(0.3)),
    "value (N,) against (N, 1)": (
        1,
        lambda f: f[:, 0],
        Gaussian(0.3),
        torch.ones(10, 1),
        squares(0.3),
    ),
    "noise by output": (
        2,
        lambda f: f,
        Gaussian([0.2, 3.0]),
        torch.ones(10, 2),
        squares([0.2, 3.0]),
    ),
    "image to image": (
        8,
        lambda f: f.view(-1, 2, 2, 2),
        Gaussian(0.5),
        torch.ones(10, 2, 2, 2),
        squares(0.5),
    ),
    "labels (N, 1)": (
        3,
        lambda f: f,
        "classification",
        labels(1),
        lambda f, y: F.cross_entropy(f, y[:, 0], reduction="sum"),
    ),
    "sequence": (
        12,
        lambda f: f.view(-1, 4, 3),
        "classification",
        labels(4),
        lambda f, y: F.cross_entropy(f.mT, y, reduction="sum"),
    ),
    "segmentation": (
        12,
        lambda f: f.view(-1, 3, 2, 2),
        Categorical(ignore_index=255),
        labels(2, 2, ignored=255).byte(),
        lambda f, y: F.cross_entropy(f, y.long(), ignore_index=255, reduction="sum"),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_curvature_matches_the_losss_hessian(name, tmp_path):
    width, finish, likelihood, y, loss = CASES[name]
    model, x = Reshaped(width, finish), torch.randn(10, 3)
    posterior = fit_fixed(model, (x, y), likelihood)
    outputs, matrix = dense.jacobian(model, list(posterior.prior_std), x)
    curvature = dense.curvature(outputs, matrix, lambda f: loss(f, y))
    assert posterior.effective_dimension == pytest.approx(
        dense.effective_dimension(curvature, 2.0), rel=1e-4
    )
    for solver in ("dual", "sgd"):
        found = fit_fixed(model, (x, y), likelihood, solver=solver, tolerance=1e-3)
        assert (
            dense.relative_error(
                dense.flat(found.weight_samples), dense.flat(posterior.weight_samples)
            )
            < 2e-3
        )

    posterior.save(tmp_path / "posterior")
    loaded = linlap.load(tmp_path / "posterior", model)
    prediction = loaded.predict(x)
    assert prediction.variance.shape == outputs.shape
    assert prediction.log_prob(y).shape == y.shape
    torch.testing.assert_close(loaded.predict(x[:1]).samples, prediction.samples[:, :1])
    plain = linlap.evaluate(loaded, (x, y), progress=False).plain["nll"]
    if not isinstance(likelihood, Gaussian):
        counted = ((y != -100) & (y != 255)).sum() if y.dtype != torch.bool else y.numel()
        assert plain == pytest.approx(float(loss(outputs, y) / counted), rel=1e-4)


@pytest.mark.parametrize("solver", ["exact", "dual"])
@pytest.mark.parametrize("kind", ["multi-label", "sequence"])
def test_evidence_with_several_labels_an_example(kind, solver):
    x = torch.randn(150, 3)
    scores = (x @ torch.randn(3, 6) + torch.randn(150, 6)).view(-1, 2, 3)
    if kind == "sequence":
        model, y, likelihood = (
            Reshaped(6, lambda f: f.view(-1, 2, 3)),
            scores.argmax(2),
            "classification",
        )
        y[::3, 1] = -100
        trained.train(model, x, y, lambda f, y: F.cross_entropy(f.mT, y), 40)
    else:
        model, y, likelihood = mlp(3, 4, 2), (scores[..., 0] > 0).long(), "binary"
        trained.train(model, x, y.float(), F.binary_cross_entropy_with_logits, 40)
    posterior = fit(model, (x, y), likelihood, prior="isotropic", solver=solver, n_samples=128)
    logits, matrix = dense.batched_jacobian(model, list(posterior.prior_std), x)
    bias = [*model.parameters()][-1].detach().view(logits.shape[1:]).expand_as(logits)
    if kind == "multi-label":
        logits, matrix, bias = (torch.stack([0 * v, v], dim=2) for v in (logits, matrix, bias))
    logits, matrix, bias, y = (value[y >= 0] for value in (logits, matrix, bias, y))
    shape = torch.ones(matrix.shape[-1]).double()
    alpha = dense.softmax_fixed_point(
        dense.softmax_curvature(logits, matrix), matrix, bias, y, shape, 1.0
    )
    assert posterior.prior_precision == pytest.approx(
        alpha, rel=0.02 if solver == "exact" else 0.25
    )


@pytest.mark.parametrize("paired", [False, True])
def test_heteroscedastic_head(paired):
    x = torch.randn(200, 3)
    y = x[:, 0] + (0.5 * x[:, 1] - 1).exp() * torch.randn(200)
    model = Reshaped(2, lambda f: f)
    trained.train(model, x, y, lambda f, y: F.gaussian_nll_loss(f[:, 0], y, f[:, 1].exp()))
    outputs, matrix = dense.batched_jacobian(
        model, [name for name, _ in model.named_parameters()], x
    )
    if paired:
        model.finish = lambda f: f.unbind(1)
    posterior = fit(model, (x, y), Heteroscedastic(), prior="isotropic")

    mean, log_variance = outputs.T
    fisher = torch.stack([(-log_variance).exp(), torch.full_like(mean, 0.5)], 1)
    gradient = torch.stack([(y - mean) * fisher[:, 0], ((y - mean) ** 2 * fisher[:, 0] - 1) / 2], 1)
    curvature = torch.einsum("ndp,nd,ndq->pq", matrix, fisher, matrix)
    alpha, centred = posterior.prior_precision, outputs - (fisher * outputs).sum(0) / fisher.sum(0)
    mode = dense.covariance(curvature, alpha) @ torch.einsum(
        "ndp,nd->p", matrix, fisher * centred + gradient
    )
    assert alpha == pytest.approx(
        dense.effective_dimension(curvature, alpha) / float(mode @ mode), rel=0.01
    )
    prediction = posterior.predict(x)
    expected = (log_variance + prediction.variance[:, 1] / 2).exp()
    assert dense.relative_error(prediction.noise_variance[:, 0], expected) < 1e-4
    assert 0.84 < linlap.evaluate(posterior, (x, y), progress=False).linlap["coverage"] < 0.97


MEMORY = """
import sys, torch, linlap
from torch import nn
if sys.argv[1] == "head":
    model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 3100))
    x, y, likelihood = torch.randn(128, 16), torch.randint(3100, (128,)), "classification"
else:
    model = nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 3, 3, padding=1))
    x, likelihood = torch.randn(32, 3, 64, 64), "regression"
    y = x
posterior = linlap.fit(model, (x, y), likelihood, max_passes=1, progress=False)
prediction = posterior.predict(x[:16])
assert prediction.log_prob(y[:16]).isfinite().all() and prediction.entropy.isfinite().all()
# getrusage would count the memory of the process that started this one.
print(int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) / 2**20)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's peak resident memory")
@pytest.mark.parametrize("case", ["head", "image"])
def test_many_outputs_stay_under_two_gibibytes(case):
    done = fresh.python("-c", MEMORY, case)
    assert done.returncode == 0, done.stderr
    assert float(done.stdout) < 2
