import copy

import numpy as np
import pytest
import torch
from torch.distributions import Normal

from linlap import Prediction
from linlap.likelihoods import Bernoulli, Categorical, Gaussian

import trained


def test_binary_prediction_matches_quadrature():
    prediction = Prediction(torch.tensor([-2.0, 0.3, 1.0]), torch.randn(32, 3), Bernoulli())
    nodes, weights = (torch.tensor(a) for a in np.polynomial.hermite_e.hermegauss(80))
    weights, std = weights / weights.sum(), prediction.variance.sqrt()
    inner = torch.distributions.Bernoulli(logits=prediction.mean[:, None] + std[:, None] * nodes)
    outer = torch.distributions.Bernoulli(inner.probs @ weights)
    labels = torch.tensor([1.0, 0.0, 1.0]).double()
    pairs = [
        (prediction.probs, outer.probs),
        (prediction.log_prob(labels).exp(), outer.log_prob(labels).exp()),
        (prediction.entropy, outer.entropy()),
        (prediction.noise_entropy, inner.entropy() @ weights),
        (prediction.mutual_information, outer.entropy() - inner.entropy() @ weights),
    ]
    for found, expected in pairs:
        torch.testing.assert_close(found.double(), expected, atol=4e-3, rtol=0)
    upper = (prediction.mean + 1.645 * std).sigmoid()
    torch.testing.assert_close(prediction.interval(0.9)[1], upper, atol=0.03, rtol=0)


@pytest.mark.parametrize(("classes", "chunk"), [(3, 2**20), (3, 2**10), (40, 2**20), (40, 2**10)])
def test_class_summaries_are_those_of_the_draws_however_they_are_cut(classes, chunk, monkeypatch):
    mean, deviations = torch.randn(5, classes).double(), torch.randn(6, 5, classes).double()
    prediction = Prediction(mean, deviations, Categorical(), temperature=1.5)
    each = torch.distributions.Categorical(logits=torch.cat(list(prediction.draws())) / 1.5)
    monkeypatch.setattr("linlap.prediction.CHUNK", chunk)
    torch.testing.assert_close(prediction.probs, each.probs.mean(0))
    torch.testing.assert_close(prediction.noise_entropy, each.entropy().mean(0))
    other = Prediction(mean, deviations, Categorical(), temperature=1.5)
    assert torch.equal(other.mutual_information, prediction.mutual_information)
    assert torch.equal(other.probs, prediction.probs)  # whichever is asked for first


def test_regression_prediction_is_the_sum_of_two_gaussians():
    prediction = Prediction(torch.randn(5, 2), torch.randn(7, 5, 2), Gaussian([0.5, 2.0]))
    noise = Normal(prediction.mean, torch.tensor([0.5, 2.0]))
    total = Normal(prediction.mean, (prediction.variance + noise.variance).sqrt())
    y = torch.randn(5, 2)
    torch.testing.assert_close(prediction.log_prob(y), total.log_prob(y))
    torch.testing.assert_close(prediction.interval(0.8)[0], total.icdf(torch.tensor(0.1)))
    torch.testing.assert_close(prediction.noise_variance, noise.variance)
    torch.testing.assert_close(prediction.mutual_information, total.entropy() - noise.entropy())
    with pytest.raises(AttributeError, match="for classification"):
        _ = prediction.probs


@pytest.mark.parametrize("count", [2, 32, 700])
def test_recombined_draws_have_the_samples_covariance(count):
    deviations = torch.randn(count, 6).double()
    draws = torch.cat(list(Prediction(torch.zeros(6).double(), deviations, Bernoulli()).draws()))
    torch.testing.assert_close(draws.T @ draws / len(draws), deviations.T @ deviations / count)


def test_classes_may_lie_on_any_axis():
    mean, deviations = torch.randn(2, 3, 4), torch.randn(5, 2, 3, 4)
    first = Prediction(mean, deviations, Categorical(-2))
    last = Prediction(mean.mT, deviations.mT, Categorical(-1))
    torch.testing.assert_close(first.probs.mT, last.probs)
    torch.testing.assert_close(first.probs.sum(1), torch.ones(2, 4))
    torch.testing.assert_close(first.mutual_information, last.mutual_information)


def test_a_sample_is_the_same_function_in_every_call():
    model, _, (x, _) = trained.blobs()
    whole, part = (trained.blobs_posterior().predict(inputs) for inputs in (x, x[7:9]))
    assert torch.equal(whole.mean, model(x))
    torch.testing.assert_close(whole.samples[:, 7:9], part.samples)
    torch.testing.assert_close(whole.probs[7:9], part.probs)
    assert not whole.samples.requires_grad


@pytest.mark.parametrize("name", ["mean", "variance", "samples", "probs", "mutual_information"])
def test_gradients_in_the_inputs_match_finite_differences(name):
    model, train, (x, _) = trained.blobs()
    posterior = trained.fit_fixed(copy.deepcopy(model).double(), train, n_samples=3)
    inputs = x[:2].double().requires_grad_()
    assert torch.autograd.gradcheck(lambda x: getattr(posterior.predict(x), name), inputs)
