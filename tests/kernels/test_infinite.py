import math

import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge
from torch import nn

from linlap import gp, kernels, models
from linlap.gp import variance
from linlap.kernels import NNGP, NTK, EmpiricalNTK

import dense
import processes

FUNCTIONS = {"relu": torch.relu, "erf": torch.erf, "tanh": torch.tanh}


def awkward_inputs():
    """Unequal norms, a zero, a repeat and an opposite."""
    x = torch.randn(7, 4).double() * torch.linspace(0.2, 2, 7)[:, None]
    return torch.cat([x, torch.zeros(1, 4), x[:1], -x[3:4]])


class Wide(nn.Module):
    """A network whose parameters are standard normal, with the variances as multipliers."""

    def __init__(self, sizes, activation, weight_variance, bias_variance):
        super().__init__()
        self.layers = nn.ModuleList(map(nn.Linear, sizes[:-1], sizes[1:])).double()
        self.activation, self.variances = activation, (weight_variance, bias_variance)
        for parameter in self.parameters():
            nn.init.normal_(parameter)

    def forward(self, x):
        for number, layer in enumerate(self.layers):
            x = (self.activation(x) if number else x) @ layer.weight.T
            x = (
                x * (self.variances[0] / layer.in_features) ** 0.5
                + layer.bias * self.variances[1] ** 0.5
            )
        return x


def test_depth_zero_is_ridge_regression():
    x, y, points = torch.randn(50, 5).double(), torch.randn(50).double(), torch.randn(9, 5).double()
    posterior = gp.fit(NNGP(0, "tanh", 2.0, 0.0), x, y, noise_std=0.5, progress=False)
    ridge = Ridge(alpha=0.25 * 5 / 2.0, fit_intercept=False).fit(x.numpy(), y.numpy())
    np.testing.assert_allclose(posterior.mean(points), ridge.predict(points.numpy()), atol=1e-9)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_wide_random_networks_approach_both_kernels(name):
    x, gaps = awkward_inputs(), {}
    for width in (16, 512):
        networks = [Wide([4, width, width, 256], FUNCTIONS[name], 1.5, 0.2) for _ in range(8)]
        with torch.no_grad():
            covariances = [network(x) @ network(x).T / 256 for network in networks]
        tangents = [EmpiricalNTK(network, output=0)(x, x) for network in networks]
        for kind, found in ((NNGP, covariances), (NTK, tangents)):
            expected = kind(2, name, 1.5, 0.2)(x, x)
            gaps[kind, width] = float(dense.relative_error(torch.stack(found).mean(0), expected))
    for kind in (NNGP, NTK):
        assert gaps[kind, 512] < min(0.07, gaps[kind, 16])


@pytest.mark.parametrize("bias", [0.0, 0.3])
@pytest.mark.parametrize(
    ("kind", "name", "slack"),
    [(NNGP, "erf", 1e-9), (NTK, "erf", 1e-7), (NNGP, "relu", 1e-5), (NTK, "relu", 3e-3)],
)
def test_quadrature_matches_the_closed_forms(kind, name, slack, bias):
    x = awkward_inputs()
    found, expected = (kind(3, phi, 1.6, bias)(x, x) for phi in (FUNCTIONS[name], name))
    torch.testing.assert_close(found, expected, atol=slack * float(expected.max()), rtol=0)


def test_tanh_matches_a_two_dimensional_quadrature():
    x = awkward_inputs()[:7]
    nodes = torch.linspace(-9, 9, 901, dtype=torch.float64)
    weights = 0.02 * (-(nodes**2) / 2).exp()
    first = 0.1 + 1.8 * x @ x.T / 4
    factor = torch.linalg.cholesky(first[[2, 5]][:, [2, 5]])
    u, v = factor[0, 0] * nodes[:, None], factor[1, 0] * nodes[:, None] + factor[1, 1] * nodes
    expected = 0.1 + 1.8 * weights @ (u.tanh() * v.tanh()) @ weights / (2 * math.pi)
    assert float(NNGP(1, "tanh", 1.8, 0.1)(x, x)[2, 5]) == pytest.approx(float(expected), abs=1e-7)


@pytest.mark.parametrize("kind", [NNGP, NTK])
@pytest.mark.parametrize(("name", "depth"), [("relu", 20), ("erf", 5), ("tanh", 40)])
@pytest.mark.parametrize("equal_norms", [True, False])
def test_tables_agree_with_the_recursion(kind, name, depth, equal_norms):
    x = torch.randn(12, 3).double()
    x = torch.cat([x, x[:1] + 1e-3])
    x = nn.functional.normalize(x) if equal_norms else x
    kernel = kind(depth, name, 2.2, 0.1)
    # Inputs that require gradients never go through a table.
    expected = kernel(x.clone().requires_grad_(), x).detach()
    torch.testing.assert_close(kernel(x, x), expected, atol=0, rtol=1e-9 if kind is NNGP else 1e-6)
    torch.testing.assert_close(kernel.diagonal(x), expected.diagonal(), atol=0, rtol=1e-6)
    assert torch.linalg.eigvalsh(kernel(x, x))[0] > 0


@pytest.mark.parametrize("kind", [NNGP, NTK])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_gradients_are_finite_on_the_diagonal_and_right_off_it(kind, name):
    x = awkward_inputs().requires_grad_()
    for dtype in (torch.float32, torch.float64):
        values = kind(2, name, 1.5, 0.0)(x.to(dtype), x.to(dtype))
        assert values.dtype == dtype and torch.autograd.grad(values.sum(), x)[0].isfinite().all()
    kernel, other = kind(2, name, 1.5, 0.1), torch.randn(2, 4).double()
    assert torch.autograd.gradcheck(lambda x: kernel(x, other), x[:2].detach().requires_grad_())


@pytest.mark.parametrize("solver", ["exact", "cg", "dual"])
def test_classification_has_choleskys_mean_and_variance(solver, monkeypatch, tmp_path):
    monkeypatch.setattr(variance, "_RANK", 256)
    (x, labels), (points, answers) = models.digits_data()
    kernel, targets = NNGP(2, "relu", 2.0, 0.1), gp.class_targets(labels)
    assert sorted(targets[0].unique().tolist()) == pytest.approx([-0.1, 0.9])
    options = {"noise_std": 0.05, "n_samples": 8, "solver": solver, "progress": False}
    gp.fit(kernel, x, targets, **options).save(tmp_path / "gp")
    prediction = gp.load(tmp_path / "gp").predict(points[:100])
    mean, covariance = processes.posterior(kernel, x, targets, 0.05, points[:100])
    gaps = (prediction.mean - mean) / covariance.diagonal()[:, None].sqrt()
    assert gaps.square().mean().sqrt() < (1e-4 if solver == "exact" else 0.05)  # the tolerance
    ratio = prediction.variance / covariance.diagonal()[:, None]
    # Without the probes, the iterative solvers' variances would be 2% to 7% too large.
    assert (ratio - 1).abs().max() < (0.001 if solver == "exact" else 0.05)
    assert ratio.mean() == pytest.approx(1, abs=0.01)
    assert (prediction.mean.argmax(1) == answers[:100]).float().mean() > 0.95


def test_the_empirical_kernel_is_the_product_of_dense_jacobians(monkeypatch):
    monkeypatch.setattr(kernels.empirical, "_HELD", 200)
    model = nn.Sequential(nn.Conv2d(1, 2, 3), nn.Tanh(), nn.Flatten(), nn.Linear(8, 3)).double()
    x = torch.randn(11, 1, 4, 4).double()
    rows = torch.stack(
        [
            torch.cat(
                [g.flatten() for g in torch.autograd.grad(o, model.parameters(), retain_graph=True)]
            )
            for o in model(x).flatten()
        ]
    ).view(11, 3, -1)
    expected = torch.einsum("icw,jcw->ij", rows, rows) / 3
    torch.testing.assert_close(EmpiricalNTK(model)(x, x[:5]), expected[:, :5])
    torch.testing.assert_close(EmpiricalNTK(model, output=1)(x, x), rows[:, 1] @ rows[:, 1].T)
    y = torch.randn(8).double()
    prediction = gp.fit(EmpiricalNTK(model), x[:8], y, noise_std=0.1, progress=False).predict(x[8:])
    gain = torch.linalg.solve(expected[:8, :8] + 0.01 * torch.eye(8), expected[:8, 8:]).T
    torch.testing.assert_close(prediction.mean, gain @ y)
    torch.testing.assert_close(
        prediction.variance, (expected[8:, 8:] - gain @ expected[:8, 8:]).diag()
    )


def test_the_empirical_kernel_takes_tokens():
    model, tokens = nn.Sequential(nn.Embedding(5, 1), nn.Flatten()), torch.tensor([[0], [3], [0]])
    posterior = gp.fit(EmpiricalNTK(model), tokens, [1.0, 2.0, 2.0], noise_std=1.0, progress=False)
    assert posterior.mean([[0], [3], [4]]).tolist() == pytest.approx([1.0, 1.0, 0.0])


@pytest.mark.parametrize(
    ("activation", "bias", "expected"),
    [
        ("tanh", 0.05, 1.761),
        ("tanh", 0.5, 2.843),
        ("tanh", 0, 1),
        ("relu", 0, 2),
        ("relu", 0.3, 2),
        (nn.LeakyReLU(0.5, inplace=True), 0, 2 / 1.25),
        ("erf", 0, math.pi / 4),
    ],
)
def test_the_critical_line(activation, bias, expected):
    assert kernels.critical_weight_variance(activation, bias) == pytest.approx(expected, abs=1e-3)
    assert NNGP(1, activation, bias_variance=bias).weight_variance == pytest.approx(
        expected, abs=1e-3
    )


@pytest.mark.parametrize(
    ("name", "weight"), [("tanh", 1.2), ("tanh", 3.0), ("erf", 2.5), ("relu", 1.5)]
)
def test_propagation_describes_what_deep_kernels_do(name, weight):
    found, x = kernels.propagation(name, weight, 0.05), torch.eye(2).double()
    first, second = (NNGP(depth, name, weight, 0.05)(x, x) for depth in (70, 71))
    assert float(second[0, 0]) == pytest.approx(found.fixed_point, rel=1e-6)
    assert (found.chi > 1) == (found.correlation < 1)
    gaps = [float(k[0, 1] / k[0, 0]) - found.correlation for k in (first, second)]
    assert 1 / math.log(gaps[0] / gaps[1]) == pytest.approx(found.depth_scale, rel=0.02)


def test_relu_past_the_critical_line_has_no_fixed_point():
    found = kernels.propagation("relu", 3.0, 0.1)
    assert (found.fixed_point, found.chi) == (math.inf, pytest.approx(1.5))


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        (NNGP(200, "tanh", 0.5, 0.5), "lost its inputs.*critical line.*2.843"),
        (NNGP(300, "tanh", 9.0, 0.5), "lost its inputs"),
        (NTK(400, "relu", 50.0, 0.0), "overflows.*critical line.*weight_variance 2 "),
    ],
)
def test_a_degenerate_kernel_points_to_the_critical_line(kernel, message):
    with pytest.raises(ValueError, match=message):
        gp.fit(kernel, torch.randn(5, 3), torch.randn(5), noise_std=0.1)


def test_a_kernel_that_only_float32_loses_is_fitted_in_float64():
    kernel, x, y = NNGP(12, "tanh", 0.5, 0.5), torch.randn(20, 3), torch.randn(20)
    with pytest.raises(ValueError, match="give the inputs in float64"):
        kernel(x, x)
    posterior = gp.fit(kernel, x, y, noise_std=1e-3, solver="cg", tolerance=1e-4, progress=False)
    mean = processes.posterior(kernel, x, y, 1e-3, x)[0]
    torch.testing.assert_close(posterior.mean(x), mean.float(), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: NNGP(-1), "depth must be a whole number"),
        (lambda: NNGP(1, "swoosh"), "activation must be"),
        (lambda: NNGP(1, nn.ReLU), "activation must be"),
        (lambda: NTK(1, "relu", -1.0), "must be positive"),
        (lambda: gp.class_targets([0.5]), "class numbers"),
        (lambda: gp.class_targets([3], 3), "go up to 3"),
        (lambda: EmpiricalNTK(nn.Linear(1, 2), output=2).diagonal(torch.ones(1, 1)), "2 outputs"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize(("dtype", "noise"), [(torch.float32, 0.1), (torch.float64, 1e-4)])
def test_variances_survive_a_zero_input_and_a_subspace_that_holds_all_the_data(dtype, noise):
    x = torch.cat([torch.randn(199, 3), torch.zeros(1, 3)]).to(dtype)
    kernel, points = NNGP(2, "relu", 2.0, 0.0), torch.cat([torch.randn(9, 3), torch.zeros(1, 3)])
    posterior = gp.fit(kernel, x, x[:, 0], noise_std=noise, solver="cg", progress=False)
    expected = processes.posterior(kernel, x, x[:, 0], noise, points)[1].diagonal()
    torch.testing.assert_close(
        posterior.predict(points).variance, expected.float(), atol=1e-9, rtol=0.01
    )
