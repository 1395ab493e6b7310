"""The midpoints from which a fit estimates a classifier's error on new inputs."""

import pytest
import torch
from torch import nn

from linlap.laplace.predictive import midpoints
from linlap.network.pytree import joined

import trained


def found(model, data, likelihood="classification", **options):
    examples = trained.opened(trained.job(model, likelihood), data, **options)
    batches = midpoints.midpoints(examples, midpoints.WANTED, seed=0)
    return joined(batches) if batches else None


def by_search(x, groups):
    """Every example's midpoint with its nearest distinct neighbour in its group, in float64."""
    x = x.double().flatten(1)
    distances = (x[:, None] - x).norm(dim=2)
    distances[(groups[:, None] != groups) | (distances == 0)] = torch.inf
    return (x + x[distances.argmin(1)]) / 2


def check(points, expected, atol=1e-4):
    distances = torch.cdist(points.double().flatten(1), expected)
    assert len(points) == len(expected)
    assert max(distances.amin(0).max(), distances.amin(1).max()) < atol
    return distances.argmin(1)


@pytest.mark.parametrize("form", ["tensors", "sorted stream", "copies", "large mean", "binary"])
def test_each_example_is_averaged_with_the_nearest_of_its_class(form):
    x, y = torch.randn(150, 5), torch.arange(150) // (75 if form == "binary" else 50)
    x = x[torch.arange(150) // 2] if form == "copies" else x + 500 * (form == "large mean")
    data = zip(x.split(25), y.split(25), strict=True) if form == "sorted stream" else (x, y)
    if form == "binary":
        points, labels = found(nn.Linear(5, 1), data, "binary")
    else:
        points, labels = found(nn.Linear(5, 3), data)
    assert torch.equal(labels, y[check(points, by_search(x, y), atol=1e-3)])


def test_a_long_stream_that_is_sorted_gives_midpoints_of_every_class():
    x, y = torch.randn(4000, 3), torch.arange(4000) // 200
    labels = found(nn.Linear(3, 20), zip(x.split(100), y.split(100), strict=True))[1]
    assert len(labels) == midpoints.WANTED and labels.bincount(minlength=20).min() >= 10


def test_with_two_examples_of_each_class_it_reads_on_until_they_meet(monkeypatch):
    monkeypatch.setattr(midpoints, "_POOL", 100)
    x, y = torch.randn(2000, 2), torch.arange(2000) // 2
    points, labels = found(nn.Linear(2, 1000), (x, y))
    assert len(labels) >= midpoints.WANTED / 2
    torch.testing.assert_close(points, x.view(1000, 2, 2).mean(1)[labels])


def test_in_a_dict_only_the_measurements_are_averaged_and_the_codes_must_agree():
    x, site, y = torch.randn(120, 3), torch.arange(120) // 60, torch.arange(120) % 2
    model = trained.Net(
        lambda net, x: net.head(x["size"]) + x["site"][:, None], head=nn.Linear(3, 2)
    )
    points, _ = found(model, {"size": x, "site": site, "labels": y})
    assert torch.equal(points["site"], site[check(points["size"], by_search(x, 2 * site + y))])


def test_pixels_are_averaged_also_as_bytes():
    x, y = torch.randint(256, (60, 1, 3, 3), dtype=torch.uint8), torch.arange(60) % 2
    model = trained.Net(lambda net, x: net.head(x.flatten(1) / 255), head=nn.Linear(9, 2))
    points = found(model, (x, y))[0]
    assert points.dtype == torch.uint8
    check(points, by_search(x, y).floor())


def test_examples_that_do_not_count_take_no_part():
    x, y, weight = torch.randn(90, 3), torch.arange(90) % 2, (torch.arange(90) < 75).float()
    data = x, y.where(torch.arange(90) >= 15, -100)
    points = found(nn.Linear(3, 2), data, sample_weight=weight)[0]
    check(points, by_search(x[15:75], y[15:75]))


@pytest.mark.parametrize("kind", ["ids", "ids as floats", "one-hot", "a class each", "multi-label"])
def test_there_are_none_where_a_midpoint_makes_no_sense(kind):
    ids, y, likelihood = torch.randint(9, (80, 6)), torch.arange(80) % 2, "classification"
    x = {"ids": ids, "ids as floats": ids.float(), "one-hot": torch.eye(9)[ids]}.get(kind)
    x = torch.randn(80, 6) if x is None else x
    y = torch.arange(80) if kind == "a class each" else y
    if kind == "multi-label":
        y, likelihood = torch.ones(80, 80), "binary"
    model = trained.Net(lambda net, x: net.head(x.flatten(1)[:, :6].float()), head=nn.Linear(6, 80))
    assert found(model, (x, y), likelihood) is None
