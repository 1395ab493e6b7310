import pytest
import torch

from linlap import kernels
from linlap.kernels import RBF, Constant, Linear, Matern12, Matern32, Matern52

import processes


@pytest.mark.parametrize("name", processes.PROFILES)
@pytest.mark.parametrize(("dtype", "slack"), [(torch.float32, 2e-5), (torch.float64, 1e-12)])
def test_matches_the_formula_even_far_from_the_origin(name, dtype, slack):
    x = (torch.randn(40, 3) + 1000).to(dtype)
    kernel = getattr(kernels, name)([0.5, 1.0, 3.0], 1.5)
    expected = processes.stationary(name, [0.5, 1.0, 3.0], 1.5)(x, x[:25])
    assert kernel(x, x[:25]).dtype == dtype
    torch.testing.assert_close(kernel(x, x[:25]).double(), expected, atol=slack, rtol=0)
    torch.testing.assert_close(kernel.diagonal(x), torch.full((40,), 2.25, dtype=dtype))


def test_sums_products_and_numbers_combine_the_matrices():
    x, other = torch.randn(9, 2).double(), torch.randn(5, 2).double()
    kernel = 2 * RBF(0.7) * Linear(0.5) + sum([Matern12(2.0), Constant(3.0)]) + 1
    rbf, matern = processes.stationary("RBF", 0.7), processes.stationary("Matern12", 2.0)
    expected = 2 * rbf(x, other) * 0.25 * (x @ other.T) + matern(x, other) + 10
    torch.testing.assert_close(kernel(x, other), expected)
    torch.testing.assert_close(kernel.diagonal(x), kernel(x, x).diagonal())
    torch.testing.assert_close(kernel.grams(x.view(3, 3, 2))[1], kernel(x[3:6], x[3:6]))


@pytest.mark.parametrize("dimension", [1, 3, 8])
@pytest.mark.parametrize(
    "make",
    [RBF, Matern12, Matern32, Matern52, lambda s: Matern32(s) * RBF(s) * 0.5 + Linear(0.2) + 0.1],
)
def test_features_have_the_kernel_as_their_gram_matrix(make, dimension):
    # With a chi-square for each dimension, Matern 1/2 in 8 dimensions would be 0.2 too low.
    x = torch.randn(12, dimension).double()
    kernel = make(torch.linspace(1, 2, dimension) * dimension**0.5)
    features = kernel.features(x, kernel.draw(40_000, dimension, torch.Generator().manual_seed(0)))
    torch.testing.assert_close(features @ features.T / 40_000, kernel(x, x), atol=0.025, rtol=0)


def test_features_reach_the_tail_that_close_points_depend_on():
    # A fourth difference at this spacing has a millionth of the prior's variance.
    x, stencil = 0.004 * torch.arange(5.0).double()[:, None], torch.tensor([1.0, -4, 6, -4, 1])
    kernel, stencil = Matern32(1.0), stencil.double()
    expected = stencil @ processes.stationary("Matern32", 1.0)(x, x) @ stencil
    found = [
        (stencil @ kernel.features(x, kernel.draw(4096, 1, torch.Generator().manual_seed(seed))))
        for seed in range(40)
    ]
    assert 0.4 < torch.stack(found).square().mean() / expected < 2.5


@pytest.mark.parametrize("make", [RBF, Matern12, Matern32, Matern52])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_gradients_are_right_and_finite_at_repeated_points(make, dtype):
    x = torch.randn(4, 2, dtype=dtype, requires_grad=True)
    assert torch.autograd.grad(make(0.8)(x, x).sum(), x)[0].isfinite().all()
    other = torch.randn(3, 2).double()
    assert torch.autograd.gradcheck(lambda x: make(0.8)(x, other), x.double())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: RBF(-1.0), "lengthscale must be a positive"),
        (lambda: RBF(signal_std=[1.0, 2.0]), "signal_std must be a positive"),
        (lambda: RBF([1.0, 2.0])(torch.ones(2, 3), torch.ones(2, 3)), "2 entries.*3 columns"),
        (lambda: RBF()(torch.ones(2, 3), torch.ones(2, 4)), "3 and 4 columns"),
        (lambda: -1 * RBF(), "must be positive"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_large_matrix_and_its_gradient_are_the_same_in_tiles(monkeypatch):
    x, weights = torch.randn(11, 2).double().requires_grad_(), torch.randn(11, 11).double()
    whole = Matern32(0.5)(x, x)
    monkeypatch.setattr(kernels.base, "tile_side", lambda x: 3)
    torch.testing.assert_close(Matern32(0.5)(x[:2], x), whole[:2])
    found, expected = (torch.autograd.grad(k, x, weights) for k in (Matern32(0.5)(x, x), whole))
    torch.testing.assert_close(found, expected)
