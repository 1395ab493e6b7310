"""torch.func's transforms of predictions, against ordinary autograd and plain batches."""

from functools import cache

import pytest
import torch
from torch.autograd.functional import jacobian
from torch.func import grad, jacrev, vmap

import linlap

import trained


@cache
def posterior_and_inputs(kind):
    if kind == "classifier":
        return trained.blobs_posterior(), trained.blobs()[2][0][:3]
    model, (x, y), test = trained.diabetes()
    if kind == "process":
        return linlap.gp.fit(linlap.kernels.RBF(3.0, 1.0), x[:50], y[:50], noise_std=0.5), x[60:63]
    posterior = trained.fit(model, (x, y), "regression", n_samples=10)
    posterior.update(test, seen=(x, y), progress=False)
    return posterior.compressed(x, 2) if kind == "compressed" else posterior, x[:3]


def summary(posterior, x):
    found = posterior.predict(x)
    if found.likelihood.classifies:
        return torch.cat([found.probs, found.mutual_information[:, None]], 1)
    parts = found.mean, found.variance, found.interval(0.9)[1], found.samples.amax(0)
    return torch.cat(parts, 1)


@pytest.mark.parametrize("kind", ["regression", "compressed", "classifier", "process"])
def test_jacrev_and_vmap_agree_with_autograd(kind):
    posterior, x = posterior_and_inputs(kind)

    def one(point):
        return summary(posterior, point[None])[0]

    torch.testing.assert_close(vmap(one)(x), summary(posterior, x))
    expected = torch.stack([jacobian(one, point) for point in x])
    assert expected.abs().sum((0, 2)).all()
    torch.testing.assert_close(vmap(jacrev(one))(x), expected)
    whole = jacrev(lambda batch: summary(posterior, batch))(x)
    torch.testing.assert_close(whole.diagonal(dim1=0, dim2=2).movedim(-1, 0), expected)


def test_a_second_derivative():
    posterior, x = posterior_and_inputs("regression")

    def variance(point):
        return posterior.predict(point[None]).variance.sum()

    expected = torch.autograd.functional.hessian(variance, x[0])
    torch.testing.assert_close(jacrev(grad(variance))(x[0]), expected)
