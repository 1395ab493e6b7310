import pytest
import torch

from linlap import gp
from linlap.kernels import Matern52

BOX = [(-1.0, 3.0), (100.0, 200.0)]


def hill(x):
    return -((x[:, 0] - 0.7) ** 2) - ((x[:, 1] - 180) / 40) ** 2


def test_finds_a_maximum_in_few_evaluations_and_stays_in_the_box():
    search = gp.Thompson(BOX)
    for _ in range(6):
        x = search.ask(5)
        assert x.shape == (5, 2) and (x >= x.new_tensor([-1, 100])).all() and (x[:, 0] <= 3).all()
        search.tell(x, hill(x))
    # Thirty uniform points would come this close one time in two hundred.
    assert search.best[1] > -5e-4


def test_each_point_is_the_maximum_of_its_own_sample():
    search = gp.Thompson([(0.0, 1.0)] * 2, Matern52(0.3, 1.0), noise_std=0.1)
    search.tell(torch.rand(15, 2), torch.randn(15))
    x = search.ask(36)
    grid = torch.cartesian_prod(*[torch.linspace(0, 1, 60).double()] * 2)
    on_grid = search.posterior.predict(grid).samples.amax(1)
    gains = search.posterior.predict(x).samples.diagonal() - on_grid
    assert gains.median() > 0 and (gains > -1e-3).float().mean() > 0.85


def test_a_seed_fixes_the_points_and_each_ask_draws_new_ones():
    def run(seed):
        search = gp.Thompson(BOX, Matern52([1.0, 30.0], 2.0), noise_std=0.1, seed=seed)
        for point in search.ask(6):
            search.tell(point, float(hill(point[None])))
        return search.ask(3), search.ask(3)

    first, second = run(0)
    assert torch.equal(run(0)[0], first)
    assert not torch.equal(first, second) and not torch.equal(run(1)[0], first)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: gp.Thompson([(1.0, 0.0)]), "low, high"),
        (lambda: gp.Thompson(BOX, solver="lu"), "solver must be"),
        (lambda: gp.Thompson(BOX, n_samples=8), "to ask"),
        (lambda: gp.Thompson(BOX).tell([[0.0, 150.0]], [float("nan")]), "NaN"),
        (lambda: gp.Thompson(BOX).tell([[0.0]], [1.0]), "same columns"),
        (lambda: gp.Thompson(BOX).ask(0), "at least 1"),
        (lambda: gp.Thompson(BOX).best, "Call tell"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
