"""The losses that people train with: each posterior against the dense Hessian of that loss."""

import pytest
import torch
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import linlap
from linlap.likelihoods import Bernoulli, Categorical, Gaussian

import dense
import trained

pytestmark = pytest.mark.usefixtures("rough_joint_scores")

torch.manual_seed(0)
X, MODEL = torch.randn(24, 3), trained.mlp(3, 4, 3)
LABELS, REAL, SHARES = torch.arange(24) % 3, torch.randn(24, 3), torch.rand(24, 3)
WEIGHT, NOISE, SEEN = torch.logspace(-1, 1, 24), torch.linspace(0.2, 2, 24), torch.rand(24, 3) < 0.6
CLASSES, COUNTS = torch.tensor([0.5, 1.0, 4.0]), torch.poisson(REAL.exp())
BCE = F.binary_cross_entropy_with_logits


def entropy(f, y, **options):
    return F.cross_entropy(f, y, reduction="none", **options)


# likelihood, targets, options of fit, and the loss of each target
CASES = {
    "soft labels": (
        Categorical(),
        SHARES.softmax(1),
        {},
        lambda f: entropy(f, SHARES.softmax(1).to(f)),
    ),
    "soft multi-label": ("binary", SHARES, {}, lambda f: BCE(f, SHARES.to(f), reduction="none")),
    "sample_weight": (
        Categorical(),
        LABELS,
        {"sample_weight": WEIGHT},
        lambda f: WEIGHT * entropy(f, LABELS),
    ),
    "class_weight": (
        Categorical(class_weight=CLASSES),
        LABELS,
        {},
        lambda f: len(f) * F.cross_entropy(f, LABELS, weight=CLASSES.to(f)),
    ),
    "missing labels": (
        Bernoulli(missing="ignore"),
        SHARES.round().where(SEEN, torch.nan),
        {},
        lambda f: SEEN * BCE(f, SHARES.round().to(f), reduction="none"),
    ),
    "missing targets": (
        Gaussian(0.5, missing="ignore"),
        REAL.where(SEEN, torch.nan),
        {},
        lambda f: 2 * SEEN * (f - REAL) ** 2,
    ),
    "known noise": (
        "regression",
        REAL,
        {"noise_std": NOISE},
        lambda f: ((f - REAL) / NOISE[:, None]) ** 2 / 2,
    ),
    "counts": ("poisson", COUNTS, {}, lambda f: f.exp() - COUNTS * f),
}


@pytest.mark.parametrize("name", CASES)
def test_every_solver_samples_the_posterior_of_the_loss(name):
    likelihood, y, options, loss = CASES[name]
    exact = trained.fit_fixed(MODEL, (X, y), likelihood, n_samples=600, **options)
    outputs, matrix = dense.jacobian(MODEL, list(exact.prior_std), X)
    curvature = dense.curvature(outputs, matrix, lambda f: loss(f).sum())
    assert exact.effective_dimension == pytest.approx(
        dense.effective_dimension(curvature, 2.0), rel=1e-3
    )
    expected = dense.variance(matrix, dense.covariance(curvature, 2.0))
    assert dense.median_error(exact.predict(X).variance, expected) < 0.08
    few = dense.flat(trained.fit_fixed(MODEL, (X, y), likelihood, **options).weight_samples)
    for solver in ("dual", "sgd", "cg"):
        found = trained.fit_fixed(
            MODEL, (X, y), likelihood, solver=solver, tolerance=0.01, **options
        )
        assert dense.relative_error(dense.flat(found.weight_samples), few) < 0.02


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", CASES)
def test_each_loss_is_tuned_calibrated_saved_and_scored(name, tmp_path):
    likelihood, y, options, _ = CASES[name]
    posterior = trained.fit(MODEL, (X, y), likelihood, n_samples=4, **options)
    posterior.calibrate((1.01 * X, y))
    posterior.save(tmp_path / "posterior")
    before, after = (
        linlap.evaluate(p, (X, y)).linlap["nll"]
        for p in (posterior, linlap.load(tmp_path / "posterior", MODEL))
    )
    assert posterior.converged and before == after and 0 < before < 5


@pytest.mark.parametrize("case", ["classification", "regression"])
def test_a_weight_of_two_is_the_example_twice_and_zero_leaves_it_out(case):
    model, (x, y), _ = trained.blobs() if case == "classification" else trained.diabetes()
    weight, options = (
        torch.arange(len(x)) % 3,
        {"solver": "exact", "prior": "isotropic", "n_samples": 2},
    )
    loader = DataLoader(TensorDataset(x, y), 7, shuffle=True)
    found = trained.fit(model, loader, case, sample_weight=weight, **options)
    rows = torch.repeat_interleave(weight)
    expected = trained.fit(model, (x[rows], y[rows]), case, **options)
    for name in ("prior_precision", "effective_dimension", *["noise_std"] * (case == "regression")):
        assert getattr(found, name) == pytest.approx(getattr(expected, name), rel=0.02)


def at_row_seven(values, value):
    return values.float().index_fill(0, torch.tensor(7), value)


@pytest.mark.parametrize(
    ("likelihood", "y", "options", "words"),
    [
        ("classification", LABELS, {"sample_weight": at_row_seven(WEIGHT, -1)}, "negative"),
        ("classification", LABELS, {"sample_weight": at_row_seven(WEIGHT, torch.inf)}, "finite"),
        ("classification", at_row_seven(SHARES.softmax(1), 0.5), {}, "sums to 1.5"),
        ("poisson", at_row_seven(COUNTS, 0.5), {}, "whole"),
        ("regression", at_row_seven(REAL, torch.nan), {}, "missing="),
    ],
)
def test_a_bad_value_is_named_with_its_row(likelihood, y, options, words):
    with pytest.raises(ValueError, match=words) as error:
        trained.fit(MODEL, (X, y), likelihood, **options)
    assert "row 7" in str(error.value).lower()
