import pytest
import torch

from linlap.gp import approximation
from linlap.kernels import RBF, Linear, Matern32

import processes


@pytest.mark.parametrize(("n", "count"), [(3, 5), (700, 5), (1001, 2)])
def test_conditioning_sets_are_the_nearest_earlier_points(n, count):
    x = torch.rand(n, 3).double()
    sets = approximation.conditioning_sets(RBF(1.0), x, torch.arange(n), count)
    order = (torch.cdist(x, x) + 9 * torch.ones(n, n).triu()).argsort(1)
    for row in range(n):
        expected = order[row, : min(row, count)].tolist() + [-1] * max(0, count - row)
        assert sorted(sets[row, :-1].tolist()) == sorted(expected) and sets[row, -1] == row


def test_with_every_neighbour_the_whitening_is_exact():
    x = torch.randn(30, 2).double()
    factor = approximation.landmarks(Matern32(1.0), x, 5)[1]
    white = approximation.Neighbours(Matern32(1.0), x, factor, 0.1, 30)
    rest = processes.stationary("Matern32", 1.0)(x, x) - factor.T @ factor + 0.1 * torch.eye(30)
    torch.testing.assert_close(white.rmatvec(white.matvec(rest)), torch.eye(30).double())


def test_landmarks_stop_at_the_rank_of_the_matrix():
    x = torch.randn(200, 3).double()
    factor = approximation.landmarks(Linear(1.0), x, 100)[1]
    assert len(factor) == 3
    torch.testing.assert_close(factor.T @ factor, x @ x.T)
