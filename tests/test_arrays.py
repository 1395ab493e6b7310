"""Each form of the same numbers, through each public call, gives the same result."""

import copy
from datetime import date
from functools import cache

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Sampler, TensorDataset

import linlap
from linlap.likelihoods import Gaussian, Heteroscedastic

import trained

pytestmark = pytest.mark.usefixtures("rough_joint_scores")

QUIET = {"progress": False}


class Jealous(torch.Tensor):
    """Like MONAI's tensors, it spreads to all results, and refuses what it cannot keep track of."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        assert func is not torch.Tensor.__getitem__
        return super().__torch_function__(func, types, args, kwargs)


def frame(values):
    return pd.DataFrame(values, columns=list("abc" if values.shape[1] == 3 else "uv"))


FORMS = {
    "integers": lambda a: a.astype("i2"),
    "unsigned": lambda a: a.astype("u4"),
    "big-endian": lambda a: a.astype(">f8"),
    "reversed in memory": lambda a: a[::-1].copy()[::-1],
    "objects": lambda a: a.astype(object),
    "nothing masked": lambda a: np.ma.array(a, mask=a < 0),
    "lists": np.ndarray.tolist,
    "subclass": lambda a: torch.tensor(a).as_subclass(Jealous),
    "frame": frame,
    "whole frame": lambda a: frame(a.astype(int)),
    "nullable frame": lambda a: frame(a).convert_dtypes(),
    "frame with a boolean": lambda a: frame(a).astype({"a" if a.shape[1] == 3 else "u": bool}),
}


@cache
def numbers(seed):
    generator = np.random.default_rng(seed)
    x, y = generator.integers(0, 40, (150, 3)), generator.integers(0, 9, (150, 2))
    x[:, 0], y[:, 0] = x[:, 0] % 2, y[:, 0] % 2
    return x.astype(float), (y + x[:, 1:] // 8 * [0, 1]).astype(float)


def network_results(form, seed, later=None):
    """Fit on one form, and make all other calls with `later` applied to that."""
    (x, y), later = numbers(seed), later or (lambda value: value)
    a, b, c = ([form(v[rows]) for v in (x, y)] for rows in np.split(np.arange(150), 3))
    torch.manual_seed(seed)
    posterior = trained.fit_fixed(nn.Linear(3, 2), tuple(a), "regression", noise_std=2.0)
    a, b, c = (tuple(map(later, pair)) for pair in (a, b, c))
    found = [
        posterior.leave_one_out(a, **QUIET).log_prob(a[1]),
        float(posterior.log_evidence(a, **QUIET)),
        posterior.add_samples(a, 4, **QUIET).predict(b[0]).samples,
        posterior.acquire(b[0], 3, **QUIET),
        posterior.compressed(b[0], **QUIET).predict(c[0]).variance,
        copy.copy(posterior).calibrate(b[0], **QUIET).predict(c[0]).unfamiliar(0.2),
        float(linlap.evaluate(posterior, b, **QUIET).linlap["nll"]),
        float(linlap.metrics.score(posterior.predict(b[0]), b[1]).linlap["rmse"]),
    ]
    prediction = posterior.update(b, seen=a, **QUIET).calibrate(c, **QUIET).predict(c[0])
    return [*found, prediction.interval(0.9, True), prediction.log_prob_by_draw(c[1])]


def process_results(form, seed, later=None):
    (x, y), later = numbers(seed), later or (lambda value: value)
    kernel = linlap.kernels.RBF(9.0, 2.0)
    posterior = linlap.gp.fit(kernel, form(x[:50]), form(y[:50]), noise_std=1.0, **QUIET)
    new, targets = later(form(x[50:70])), later(form(y[50:70]))
    return [
        posterior.predict(new).log_prob(targets),
        posterior.acquire(new, 3, **QUIET),
        posterior.update(new, targets, **QUIET).mean(new),
        kernel(form(x[:4]), form(x[:4])).double(),
    ]


@cache
def expected(results, seed):
    return results(torch.tensor, seed)


@pytest.mark.parametrize("results", [network_results, process_results])
@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_results(name, results):
    seed = list(FORMS).index(name) % 2
    # A frame's columns come in another order after the fit.
    later = (lambda table: table.iloc[:, ::-1]) if "frame" in name else None
    torch.testing.assert_close(
        results(FORMS[name], seed, later), expected(results, seed), rtol=1e-4, atol=1e-5
    )


@pytest.mark.parametrize("index", [np.int64(3), torch.tensor(3), np.array(3)])
def test_any_whole_number_picks_one_example(index):
    found = trained.blobs_posterior().predict(trained.blobs()[2][0])
    assert torch.equal(found[index].probs, found[3].probs)


def calls(x, y):
    yield lambda: trained.fit_fixed(nn.Linear(1, 1), (x, y), "regression")
    yield lambda: linlap.gp.fit(linlap.kernels.RBF(1.0, 1.0), x, y, **QUIET)
    yield lambda: linlap.gp.GPRegressor().fit(x, y)
    good = torch.rand(20, 1)
    posterior = trained.fit_fixed(nn.Linear(1, 1), (good, good), "regression")
    yield lambda: posterior.predict(x).log_prob(y)
    yield lambda: linlap.evaluate(posterior, (x, y), **QUIET)


@pytest.mark.parametrize("side", [0, 1])
@pytest.mark.parametrize(
    ("values", "cause"),
    [
        (np.datetime64("2024-01-01") + np.arange(20), "dates"),
        (np.arange(20).astype("m8[s]"), "durations"),
        (np.array([date(2024, 1, day + 1) for day in range(20)]), "date"),
        (np.ma.masked_equal(np.arange(20), 7), "masked|NaN"),
    ],
)
def test_dates_and_masked_entries_are_never_read_as_numbers(values, cause, side):
    pair = [np.random.default_rng(0).random((20, 1))] * 2
    pair[side] = values[:, None]
    for call in calls(*pair):
        with pytest.raises((ValueError, TypeError), match=cause):
            call()


def test_gaps_of_any_kind_can_be_missing_targets():
    (x, y), model = numbers(0), nn.Linear(3, 2)
    gaps = np.where(y == 3, np.nan, y)
    forms = gaps, np.ma.masked_equal(y.astype(int), 3), frame(gaps).convert_dtypes()
    fits = [trained.fit(model, (x, form), Gaussian(missing="ignore")) for form in forms]
    assert len({fit.history[-1].noise_std for fit in fits}) == 1


class Drawing(Sampler):
    def __init__(self, draw):
        self.draw = draw

    def __iter__(self):
        return iter(self.draw())


@pytest.mark.parametrize(
    ("draw", "count"),
    [
        (lambda: torch.randint(96, (96,)), 96),
        (lambda: torch.randint(60, (60,)), 60),
        (lambda: torch.randperm(96)[:90], 96),
        (lambda: [*range(96), *range(30)], 96),
        (lambda: torch.randperm(50), 50),
        (lambda: torch.randint(96, (96,), generator=torch.Generator().manual_seed(0)), None),
    ],
)
def test_a_sampler_stands_for_all_that_it_can_draw_or_is_refused(draw, count):
    model, (x, y), _ = trained.blobs()
    loader = DataLoader(TensorDataset(x, y), 16, sampler=Drawing(draw))
    if count is None:
        with pytest.raises(ValueError, match=r"sampler, a Drawing.*loader\.dataset"):
            trained.fit_fixed(model, loader)
    else:
        found, whole = (trained.fit_fixed(model, d) for d in (loader, (x[:count], y[:count])))
        assert found.effective_dimension == pytest.approx(whole.effective_dimension)


@pytest.mark.parametrize("meant", ["log_variance", "log_std", "variance", "std", "rate", "log"])
def test_outputs_of_another_meaning_are_noticed(meant, recwarn):
    x = torch.rand(300, 1)
    std, rate = 0.05 + 0.2 * x, 1 + 5 * x
    scales = {"log_variance": 2 * std.log(), "log_std": std.log(), "variance": std**2, "std": std}
    if meant in scales:
        outputs, y, given = (
            torch.cat([x, scales[meant]], 1),
            torch.normal(x, std),
            Heteroscedastic(),
        )
    else:
        outputs, y, given = rate.log() if meant == "log" else rate, torch.poisson(rate), "poisson"
    model = nn.Linear(*[outputs.shape[1]] * 2, bias=False)
    nn.init.eye_(model.weight)
    trained.fit_fixed(model, (outputs, y), given)
    said = [
        str(each.message) for each in recwarn if "does not fit the outputs" in str(each.message)
    ]
    if meant in ("log_variance", "log"):
        assert not said
    else:
        assert ("as rates" if meant == "rate" else f"scale={meant!r}") in said[0]


def test_a_list_of_masked_rows_keeps_its_masks():
    rows = list(np.ma.masked_equal(np.arange(6.0).reshape(3, 2), 3))
    with pytest.raises(ValueError, match="masked entries, first in row 1"):
        linlap.gp.fit(linlap.kernels.RBF(1.0, 1.0), rows, [0.0, 1, 2], **QUIET)


def test_the_regressor_refuses_a_frame_of_dates():
    days = pd.DataFrame({"day": pd.date_range("2024", periods=9)})
    with pytest.raises(ValueError, match=r"'day' .* dates"):
        linlap.gp.GPRegressor().fit(days, np.arange(9.0))
