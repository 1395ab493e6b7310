"""Linear observations of a network's outputs, against the dense float64 posterior."""

from functools import cache

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import linlap
from linlap import models, tomography
from linlap.likelihoods import Gaussian

import dense
import trained
from trained import fit

OPERATORS = {
    "mask": lambda images: images[:, 0, ::2, 1:],
    "blur": lambda images: F.avg_pool2d(images, 3, 1),
    "in place": lambda images: images.mul_(2).sum((1, 2, 3)),
}


def dense_rows(operator, matrix):
    """Return A J, for J shaped (*outputs.shape, weights)."""
    return torch.stack([operator(part.clone()).flatten() for part in matrix.unbind(-1)], dim=1)


def small_problem(examples, name="blur"):
    model = nn.Sequential(nn.Conv2d(1, 3, 3, padding=1), nn.Tanh(), nn.Conv2d(3, 1, 3, padding=1))
    x = torch.randn(examples, 1, 5, 5)
    y = OPERATORS[name](model(x).detach())
    return model, x, y + 0.1 * torch.randn_like(y)


@cache
def scan():
    torch.manual_seed(0)
    project = tomography.Projector(16, torch.arange(10) * 18, 16)
    sinogram = project(tomography.phantom(16)) + 0.2 * torch.randn(10, 16)
    rough = project.rough_image(sinogram)
    model = models.UNet((4, 6, 8))
    tomography.fit_image_prior(model, rough, project, sinogram, steps=300, progress=False)
    return model, rough, project, sinogram[None]


@pytest.mark.parametrize("name", OPERATORS)
@pytest.mark.parametrize(
    ("solver", "examples"), [("cg", 1), ("cg", 40), ("exact", 1), ("dual", 3), ("sgd", 3)]
)
def test_samples_have_the_dense_covariance(name, solver, examples):
    model, x, y = small_problem(examples, name)
    options = {"prior": "isotropic", "prior_precision": 20.0, "n_samples": 400, "solver": solver}
    posterior = fit(model, (x, y), Gaussian(0.5, operator=OPERATORS[name]), **options)
    matrix = dense.batched_jacobian(model, list(posterior.weight_samples), x)[1]
    rows = dense_rows(OPERATORS[name], matrix)
    covariance = dense.covariance(rows.T @ rows / 0.25, 20.0)
    prediction = posterior.predict(x)
    assert dense.median_error(prediction.variance, dense.variance(matrix, covariance)) < 0.12
    total = dense.variance(rows, covariance).view(y.shape) + 0.25
    expected = torch.distributions.Normal(OPERATORS[name](model(x).detach()), total.sqrt())
    torch.testing.assert_close(
        prediction.log_prob(y), expected.log_prob(y).float(), atol=0.1, rtol=0
    )
    assert prediction.interval()[0].shape == y.shape and torch.equal(prediction.mean, model(x))


@pytest.mark.parametrize("solver", ["cg", "exact"])
def test_a_tuned_ct_fit_matches_the_dense_posterior(solver):
    model, rough, project, sinogram = scan()
    posterior = fit(
        model, (rough, sinogram), Gaussian(operator=project), n_samples=256, solver=solver
    )
    std = (dense.prior_precision(posterior) / posterior.prior_precision).rsqrt()
    matrix = dense.jacobian(model, list(posterior.weight_samples), rough)[1] * std
    rows = dense_rows(project, matrix)
    # The same evidence in the 160 directions that the measurements see.
    seen = rows @ torch.linalg.qr(rows.T).Q
    one, owner = torch.ones(1).double(), torch.zeros(160).long()
    kernel = model.last.weight.detach().flatten().double()  # u; a softplus follows its bias
    produced = (rows / std)[:, -len(kernel) - 1 : -1] @ kernel
    targets = (sinogram - project(model(rough).detach())).flatten() + produced
    alpha, noise = dense.regression_fixed_point(seen[:, None], targets[:, None], owner, one, one)
    assert posterior.converged
    assert posterior.prior_precision == pytest.approx(float(alpha), rel=0.15)
    assert posterior.noise_std == pytest.approx(float(noise), rel=0.06 if solver == "cg" else 0.05)
    # By Woodbury's identity, as the measurements are far fewer than the weights.
    explained = dense.variance(matrix @ rows.T, dense.covariance(rows @ rows.T, alpha * noise**2))
    expected = (matrix.square().sum(-1) - explained) / alpha
    assert dense.median_error(posterior.predict(rough).variance, expected) < 0.12


@pytest.mark.parametrize("case", ["classification", "regression"])
def test_cg_gives_the_exact_solvers_samples_and_precisions_by_layer(case):
    model, train, _ = trained.blobs() if case == "classification" else trained.diabetes()
    found, exact = (
        trained.fit_fixed(model, train, case, solver=solver, tolerance=1e-3, **options)
        for options in [{"noise_std": 0.7} if case == "regression" else {}]
        for solver in ("cg", "exact")
    )
    assert dense.relative_error(*(dense.flat(p.weight_samples) for p in (found, exact))) < 3e-3
    found, exact = (
        fit(model, train, case, solver=solver, prior_precision="per_layer", n_samples=128)
        for solver in ("cg", "exact")
    )
    assert found.effective_dimension == pytest.approx(exact.effective_dimension, rel=0.15)


def test_auto_solves_a_large_network_in_measurement_space():
    model, x = models.UNet((8, 32, 64)), torch.rand(1, 1, 48, 48)
    with pytest.warns(linlap.ConvergenceWarning):
        posterior = fit(
            model,
            (x, x[..., ::2, :]),
            Gaussian(0.1, operator=lambda images: images[..., ::2, :]),
            prior="isotropic",
            n_samples=2,
            max_passes=0.1,
        )
    assert posterior.solver == "cg"


def test_a_stopped_fit_resumes_and_refuses_another_operator(tmp_path):
    model, x, y = small_problem(12)
    likelihood = Gaussian(operator=OPERATORS["blur"])
    options = {"solver": "cg", "n_samples": 64, "tolerance": 0.05}
    with pytest.warns(linlap.ConvergenceWarning):
        fit(model, (x, y), likelihood, state=tmp_path / "state", max_passes=2, **options)
    assert (tmp_path / "state").exists()
    resumed = fit(model, (x, y), likelihood, state=tmp_path / "state", **options)
    whole = fit(model, (x, y), likelihood, **options)
    assert dense.relative_error(*(dense.flat(p.weight_samples) for p in (resumed, whole))) < 0.05
    other = Gaussian(operator=lambda images: 2 * OPERATORS["blur"](images))
    with pytest.raises(ValueError, match="differs in: operator"):
        fit(model, (x, y), other, state=tmp_path / "state", **options)


def test_a_saved_posterior_needs_its_operator_only_for_the_measurements(tmp_path):
    model, x, y = small_problem(12)
    posterior = fit(model, (x, y), Gaussian(operator=OPERATORS["blur"]), n_samples=4)
    posterior.save(tmp_path / "posterior")
    alone = linlap.load(tmp_path / "posterior", model).predict(x)
    assert torch.equal(alone.samples, posterior.predict(x).samples)
    with pytest.raises(ValueError, match="Give it again"):
        alone.log_prob(y)
    whole = linlap.load(tmp_path / "posterior", model, OPERATORS["blur"])
    scores = [linlap.evaluate(p, (x, y), progress=False).linlap for p in (whole, posterior)]
    assert scores[0] == scores[1] and 0.07 < scores[0]["rmse"] < 0.13
    assert whole.add_samples((x, y), 2, progress=False).n_samples == 6


class WrongAdjoint(torch.autograd.Function):
    @staticmethod
    def forward(context, images):
        return images.clone()

    @staticmethod
    def backward(context, cotangents):
        return 2 * cotangents


@pytest.mark.parametrize(
    ("operator", "message"),
    [
        (lambda images: images + 1, "not linear"),
        (torch.relu, "not linear"),
        (lambda images: images.flatten()[:25], "each example alike"),
        (lambda images: images - images.mean(0), "each example alike"),
        (lambda images: torch.from_numpy(images.detach().numpy()), "with torch operations"),
        (WrongAdjoint.apply, "not its adjoint"),
        (OPERATORS["mask"], r"shape \(1, 3, 4\), but the targets have shape \(1, 1, 3, 3\)"),
    ],
)
def test_a_bad_operator_is_named(operator, message):
    model, x, y = small_problem(1)
    with pytest.raises(ValueError, match=message):
        fit(model, (x, y), Gaussian(operator=operator))
