import pytest
import torch

from linlap.solvers.determinant import Lanczos


@pytest.mark.parametrize("least", [1.0, 0.2], ids=["at the floor", "below it"])
def test_the_bounds_close_on_the_resolvents(least):
    values = least * torch.logspace(0, 3, 50).double()
    vectors, shifts = torch.randn(4, 50).double(), torch.tensor([0.0, 1.0, 100.0]).double()
    vectors[2], vectors[3] = 2 * vectors[0], 0
    expected = (1 / (values + shifts[:, None])) @ vectors.square().T
    lanczos = Lanczos(vectors, shifts, 0.99)
    for _ in range(40):
        lower, upper = lanczos.advance(lanczos.basis * values)
        assert (lower <= expected + 1e-8).all()
        assert least < 1 or (expected <= upper + 1e-8).all()
    torch.testing.assert_close(
        torch.stack([lower, upper]), expected.expand(2, -1, -1), atol=1e-3, rtol=1e-3
    )
