"""Leave-one-out against refitting the dense linear model without each example."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import linlap

import dense
import trained


def regression():
    x = torch.randn(30, 3)
    y = torch.stack([x[:, 0].sin(), x[:, 1] * x[:, 2]], 1) + 0.2 * torch.randn(30, 2)
    return trained.train(trained.mlp(3, 5, 2), x, y, F.mse_loss, 30), x, y


def refitted_regression(model, posterior, x, y, weight):
    """Return each example's mean (N, D) and covariance (N, D, D), from N dense fits."""
    outputs, matrix = dense.batched_jacobian(model, list(posterior.prior_std), x)
    offset, precision = outputs.mean(0), dense.prior_precision(posterior)
    means, covariances = [], []
    for left in range(len(x)):
        shares = weight.double().index_fill(0, torch.tensor(left), 0)[:, None]
        shares = shares / torch.as_tensor(posterior.noise_std).double().expand(y.shape[1]) ** 2
        cov = dense.covariance(torch.einsum("ndp,nd,ndq->pq", matrix, shares, matrix), precision)
        mode = cov @ torch.einsum("ndp,nd->p", matrix, shares * (y - offset))
        means.append(offset + matrix[left] @ mode)
        covariances.append(matrix[left] @ cov @ matrix[left].T)
    return torch.stack(means), torch.stack(covariances)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"prior_precision": 1.0, "noise_std": [0.05, 0.3], "prior": "isotropic"},
        {"predictive": "laplace"},
    ],
    ids=["tuned", "fixed", "the paper's rule"],
)
def test_regression_is_exactly_a_refit(options):
    model, x, y = regression()
    posterior = trained.fit(model, (x, y), "regression", n_samples=512, **options)
    found = posterior.leave_one_out((x, y), progress=False)
    mean, cov = refitted_regression(model, posterior, x, y, torch.ones(30))
    assert dense.relative_error(found.mean, mean) < 1e-3
    assert dense.relative_error(found.variance, cov.diagonal(dim1=1, dim2=2)) < 1e-3
    sampled = torch.einsum("knd,kne->nde", found.deviations, found.deviations) / 512
    assert dense.relative_error(sampled, cov) < 0.2


def test_weights_count_and_a_shuffling_loader_keeps_the_order_of_its_data():
    x, model = torch.randn(30, 6), nn.Linear(6, 2, bias=False)
    x, weight = x - x.mean(0), torch.arange(30.0) % 4
    y = model(x).detach() + torch.randn(30, 2)
    loader = DataLoader(TensorDataset(x, y), 7, shuffle=True)
    posterior = trained.fit_fixed(model, loader, "regression", noise_std=0.5, sample_weight=weight)
    mean, cov = refitted_regression(model, posterior, x, y, weight)
    found = posterior.leave_one_out(loader, progress=False)
    assert dense.relative_error(found.mean, mean) < 1e-3
    assert dense.relative_error(found.variance, cov.diagonal(dim1=1, dim2=2)) < 1e-3


@pytest.mark.filterwarnings("error")
def test_samples_stand_in_for_the_covariance():
    model, x, y = regression()
    options = {"noise_std": 0.5, "prior_precision": 4.0, "tolerance": 0.01, "n_samples": 1000}
    posterior = trained.fit_fixed(model, (x, y), "regression", solver="cg", **options)
    found = posterior.leave_one_out((x, y), progress=False)
    mean, cov = refitted_regression(model, posterior, x, y, torch.ones(30))
    assert 1e-3 < dense.relative_error(found.mean - y, mean - y) < 0.05
    assert dense.median_error(found.variance, cov.diagonal(dim1=1, dim2=2)) < 0.1
    torch.testing.assert_close(found.variance, found.deviations.square().mean(0))


def test_few_samples_warn_and_stay_finite_where_every_leverage_is_nearly_one():
    x, y, model = torch.randn(20, 200), torch.randn(20, 10), nn.Linear(200, 10)
    options = {"noise_std": 0.1, "n_samples": 4, "solver": "cg"}
    posterior = trained.fit_fixed(model, (x, y), "regression", **options)
    with pytest.warns(UserWarning, match="20 of the 20 examples .* 4 samples .* add_samples"):
        found = posterior.leave_one_out((x, y), progress=False)
    assert (found.variance >= 0.999 * posterior.predict(x).variance).all()
    assert found.variance.max() < 200 / 2  # the prior's
    assert found.log_prob(y).isfinite().all()


@pytest.mark.parametrize("seed", range(5))
def test_a_lone_example_of_high_leverage_is_noticed(seed):
    x, y = F.pad(torch.randn(60, 1), (0, 1)), torch.randn(60, 1)
    x[0, 1], options = 30, {"noise_std": 1.0, "n_samples": 32, "solver": "cg", "seed": seed}
    posterior = trained.fit_fixed(nn.Linear(2, 1), (x, y), "regression", **options)
    with pytest.warns(UserWarning, match="1 of the 60 examples"):
        posterior.leave_one_out((x, y), progress=False)


def test_a_leverage_that_rounding_hides_warns_and_more_noise_mends_it():
    x, y, model = torch.randn(8, 20), torch.randn(8, 1), nn.Linear(20, 1)
    posterior = trained.fit_fixed(model, (x, y), "regression", noise_std=1e-3)
    with pytest.warns(UserWarning, match="larger noise_std"):
        posterior.leave_one_out((x, y), progress=False)
    posterior = trained.fit_fixed(model, (x, y), "regression", noise_std=0.1)
    mean = refitted_regression(model, posterior, x, y, torch.ones(8))[0]
    assert dense.relative_error(posterior.leave_one_out((x, y), progress=False).mean, mean) < 1e-3


def test_known_noise_and_missing_targets_with_more_outputs_than_weights():
    x, noise = torch.randn(12, 1), 0.2 + torch.rand(12)
    model = trained.Net(lambda m, x: m.layer(x) * torch.arange(1.0, 5), layer=nn.Linear(1, 1))
    y = torch.randn(12, 4).index_fill(0, torch.tensor(3), torch.nan)
    likelihood = linlap.likelihoods.Gaussian(noise, missing="ignore")
    posterior = trained.fit_fixed(model, (x, y), likelihood)
    with pytest.warns(UserWarning, match="not each example's own"):
        found = posterior.leave_one_out((x, y), progress=False)
    weight = (posterior.noise_std / noise).square() * y[:, 0].isfinite()
    cov = refitted_regression(model, posterior, x, y.nan_to_num(), weight)[1]
    assert dense.relative_error(found.variance, cov.diagonal(dim1=1, dim2=2)) < 1e-3


def test_counts_come_close_to_a_refit():
    x, model = torch.randn(40, 1), nn.Linear(1, 1, bias=False)
    y, grid = torch.poisson((0.5 * x).exp()), torch.linspace(-1, 2, 30001).double()
    heights = y * x * grid - (x * grid).exp()
    total = heights.sum(0) - grid**2
    model.weight.data.fill_(grid[total.argmax()])
    moves = x * (grid[(total - heights).argmax(1)] - grid[total.argmax()])[:, None]
    found = trained.fit_fixed(model, (x, y), "poisson").leave_one_out((x, y), progress=False)
    assert dense.relative_error(found.mean - model(x).detach(), moves) < 0.1


def test_a_stream_keeps_its_order_and_one_that_shuffles_is_refused():
    class Stream(DataLoader):
        def __iter__(self):
            yield from super().__iter__()

    posterior, data = trained.blobs_posterior(), TensorDataset(*trained.blobs()[1])
    expected, found = (posterior.leave_one_out(x).mean for x in (data, Stream(data, 50)))
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-3)
    with pytest.raises(ValueError, match="Turn its shuffling off"):
        posterior.leave_one_out(Stream(data, 50, shuffle=True))


@pytest.mark.filterwarnings("ignore:.* examples decide their own fit")
def test_an_unfinished_fit_warns_and_an_operator_is_refused():
    model, data, _ = trained.blobs()
    with pytest.warns(linlap.ConvergenceWarning):
        posterior = trained.fit(model, data, solver="dual", max_passes=2)
    with pytest.warns(linlap.ConvergenceWarning, match="magnify") as caught:
        posterior.leave_one_out(data, progress=False)
    assert caught[0].filename == __file__
    data = data[0], data[0][:, :2]
    likelihood = linlap.likelihoods.Gaussian(1.0, operator=lambda outputs: outputs[:, :2])
    with pytest.raises(ValueError, match="Fit without some measurements"):
        trained.fit_fixed(model, data, likelihood).leave_one_out(data)


@pytest.mark.parametrize("likelihood", ["classification", "binary"])
def test_classes_come_close_to_a_refit(likelihood):
    _, (x, y), _ = trained.blobs()
    x, y, is_binary = x[:48], y[:48] % (2 if likelihood == "binary" else 3), likelihood == "binary"
    model = nn.Linear(4, 1 if is_binary else 3, bias=False)
    outputs, matrix = dense.batched_jacobian(model, ["weight"], x)
    matrix = F.pad(matrix, (0, 0, int(is_binary), 0))
    precision = torch.full((matrix.shape[-1],), 2.0).double()
    mode = dense.softmax_mode(matrix, 0, y, precision)
    model.weight.data = mode.view_as(model.weight).float()
    others = [torch.arange(48) != left for left in range(48)]
    modes = torch.stack([dense.softmax_mode(matrix[k], 0, y[k], precision, mode) for k in others])
    moves = torch.einsum("ndp,np->nd", matrix, modes - mode)[:, -outputs.shape[1] :]
    posterior = trained.fit_fixed(model, (x, y), likelihood, tolerance=1e-4)
    found = posterior.leave_one_out((x, y), progress=False)
    # One step of Newton's method, from the mode with all the examples.
    steps = []
    for left, kept in enumerate(others):
        logits = matrix[kept] @ mode
        cov = dense.covariance(dense.softmax_curvature(logits, matrix[kept]), precision)
        slope = F.one_hot(y[left], matrix.shape[1]) - (matrix[left] @ mode).softmax(0)
        steps.append(-matrix[left] @ cov @ matrix[left].T @ slope)
    steps = torch.stack(steps)[:, -outputs.shape[1] :]
    assert dense.relative_error(found.mean - model(x).detach(), steps) < 2e-3
    assert dense.relative_error(found.mean - model(x).detach(), moves) < 0.1


@pytest.mark.filterwarnings("ignore:The network is near chance")
def test_an_image_of_one_pixel_is_a_row():
    x, y, linear = torch.randn(20, 2), torch.arange(20) % 3, nn.Linear(2, 3)
    conv = nn.Conv2d(2, 3, 1)
    conv.weight.data, conv.bias.data = linear.weight.data[..., None, None], linear.bias.data
    rows, images = (
        trained.fit_fixed(model, data).leave_one_out(data, progress=False).mean.flatten(1)
        for model, data in ((linear, (x, y)), (conv, (x[..., None, None], y[:, None, None])))
    )
    assert dense.relative_error(images, rows) < 0.01


def test_the_data_of_an_update_is_left_out_too():
    x, y, model = torch.randn(20, 3), torch.randn(20, 1), nn.Linear(3, 1, bias=False)
    x -= x.mean(0)
    posterior = trained.fit_fixed(model, (x[:12], y[:12]), "regression", noise_std=0.5)
    posterior.update((x[12:], y[12:]), seen=(x[:12], y[:12]), progress=False)
    mean = refitted_regression(model, posterior, x, y, torch.ones(20))[0]
    assert dense.relative_error(posterior.leave_one_out((x, y), progress=False).mean, mean) < 1e-3


@pytest.mark.parametrize("call", ["leave_one_out", "log_evidence"])
def test_other_data_and_a_compressed_posterior_are_refused(call):
    posterior, (x, y) = trained.blobs_posterior(), trained.blobs()[1]
    with pytest.raises(ValueError, match="not the data"):
        getattr(posterior, call)((x, y.roll(1)))
    with pytest.raises(ValueError, match="fitted on 96 examples"):
        getattr(posterior, call)((x[:50], y[:50]))
    with pytest.raises(ValueError, match=f"{call} needs what compression drops"):
        getattr(posterior.compressed(x, progress=False), call)((x, y))


@pytest.mark.filterwarnings("ignore:.* examples decide their own fit")
@pytest.mark.parametrize("options", [{"solver": "exact"}, {"solver": "dual", "prior_precision": 3}])
def test_saving_and_calibrating_change_nothing_and_nothing_is_touched(options, tmp_path):
    model, data, held_out = trained.blobs()
    posterior = trained.fit(model, data, n_samples=8, **options)
    posterior.save(tmp_path / "posterior")
    loaded = linlap.load(tmp_path / "posterior", model).calibrate(held_out, progress=False)
    state, weights = torch.get_rng_state(), copy.deepcopy(model.state_dict())
    one, other = (
        (p.leave_one_out(data, progress=False).probs, float(p.log_evidence(data, progress=False)))
        for p in (posterior, loaded)
    )
    torch.testing.assert_close(one, other)
    torch.testing.assert_close(model.state_dict(), weights, atol=0, rtol=0)
    assert torch.equal(state, torch.get_rng_state())


def test_many_outputs_for_the_samples_leave_no_bias_and_are_named():
    x, model = torch.randn(30, 8), nn.Linear(8, 120)
    data = x, model(x).detach() + torch.randn(30, 120)
    options = {"noise_std": 1.0, "prior": "isotropic", "prior_precision": 2.0}
    posterior = trained.fit(model, data, "regression", solver="sgd", tolerance=0.02, **options)
    with pytest.warns(UserWarning, match=r"too many outputs for 64 samples.* about \d\d\d,"):
        found = posterior.leave_one_out(data, progress=False)
    design = torch.cat([x, torch.ones(30, 1)], 1).double()
    leverage = (design @ torch.linalg.inv(design.T @ design + 2 * torch.eye(9)) * design).sum(1)
    ratios = found.variance.mean(1) / (leverage / (1 - leverage))
    assert float(ratios.median()) == pytest.approx(1, abs=0.1)
    found = posterior.add_samples(data, 336, progress=False).leave_one_out(data, progress=False)
    ratios = found.variance.mean(1) / (leverage / (1 - leverage))
    assert float(ratios.mean()) == pytest.approx(1, abs=0.08)
