"""Small trained networks and their data, shared by the tests."""

from functools import cache
from itertools import pairwise

import torch
from sklearn.datasets import load_diabetes
from torch import nn
from torch.nn import functional as F

import linlap
from linlap import models
from linlap.data.sources import open_source
from linlap.laplace.inference.job import Job
from linlap.laplace.inference.mackay import MacKay
from linlap.laplace.inference.preparation import open_training_set, prepare
from linlap.laplace.model import diagonal
from linlap.laplace.model.prior import Hyperparameters
from linlap.likelihoods import names
from linlap.likelihoods.targets import read_weights
from linlap.network.network import Network
from linlap.solvers.budget import Budget

# Settings of `factored_rows` with which a tiny network takes a large one's path.
ALWAYS_FACTORED = {
    **dict.fromkeys(("_LEAST_WEIGHTS", "_LEAST_LAYER"), 0),
    **dict.fromkeys(("_MOST_POSITIONS", "_MOST_PRODUCTS"), 10**6),
    "_LEAST_SHARE": 0.1,
}


class Net(nn.Module):
    """A model from a function of (the model, its input), and its parts."""

    def __init__(self, run, **parts):
        super().__init__()
        self.run = run
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.run(self, x)


def train(model, x, y, loss, steps=150):
    optimiser = torch.optim.Adam(model.parameters(), 0.02, weight_decay=1e-3)
    for _ in range(steps):
        optimiser.zero_grad()
        loss(model(x), y).backward()
        optimiser.step()
    return model.eval()


def mlp(*widths):
    layers = [nn.Linear(widths[0], widths[1])]
    for width_in, width in pairwise(widths[1:]):
        layers += [nn.Tanh(), nn.Linear(width_in, width)]
    return nn.Sequential(*layers)


@cache
def digits():
    """A convolutional network with BatchNorm, on real digits: model, training pair, test pair."""
    torch.manual_seed(0)
    (x, y), test = models.digits_data()
    model = nn.Sequential(
        nn.Conv2d(1, 4, 3),
        nn.BatchNorm2d(4),
        nn.ReLU(inplace=True),
        nn.Conv2d(4, 5, 3, stride=2),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(20, 10),
    )
    return train(model, x[:600], y[:600], F.cross_entropy, 40), (x[:600], y[:600]), test


@cache
def diabetes():
    """A regression network on real data."""
    torch.manual_seed(0)
    x, y = (torch.tensor(a).float() for a in load_diabetes(return_X_y=True))
    x, y = (x - x.mean(0)) / x.std(0), ((y - y.mean()) / y.std())[:, None]
    model = train(mlp(10, 8, 1), x[:350], y[:350], F.mse_loss, 40)
    return model, (x[:350], y[:350]), (x[350:], y[350:])


@cache
def blobs():
    """A three-class network that fits in a fraction of a second."""
    torch.manual_seed(0)
    y = torch.arange(400) % 3
    x = torch.randn(400, 4) + 1.5 * F.one_hot(y, 4)
    return (
        train(mlp(4, 6, 3), x[:96], y[:96], F.cross_entropy, 60),
        (x[:96], y[:96]),
        (x[96:], y[96:]),
    )


def _with_waves(net, x):
    x = x.flatten(1)
    return net.head(torch.cat([x, (x @ net.waves).cos()], 1))


@cache
def memoriser():
    """A head on rough features that fits its 240 labels, and gets many others wrong.

    As with photographs, a point between two training examples is new to it.
    """
    torch.manual_seed(0)
    y = torch.arange(2240) % 3
    x = torch.randn(2240, 4) + 2.4 * F.one_hot(y, 4)
    model = Net(_with_waves, head=nn.Linear(164, 3))
    model.register_buffer("waves", 30 * torch.randn(4, 160))
    train(model, x[:240], y[:240], lambda *pair: 3 * F.cross_entropy(*pair))
    return model, (x[:240], y[:240]), (x[240:], y[240:])


@cache
def memoriser_posterior():
    return fit(*memoriser()[:2], n_samples=16)


def fit(model, data, likelihood="classification", **options):
    return linlap.fit(model, data, likelihood, **{"progress": False} | options)


def fit_fixed(model, data, likelihood="classification", **options):
    """Fit exactly, with nothing to tune."""
    fixed = {"solver": "exact", "prior": "isotropic", "prior_precision": 2.0, "n_samples": 8}
    return fit(model, data, likelihood, **fixed | options)


@cache
def blobs_posterior():
    return fit(*blobs()[:2], n_samples=16)


def job(model, likelihood="classification", n_samples=4, solver="auto", tolerance=None, **limits):
    network = Network(model)
    budget = Budget(network.device, **limits)
    return Job(
        network, names.resolve(likelihood), budget, None, n_samples, solver, tolerance, False
    )


def opened(job, data, sample_weight=None):
    source = open_source(data, job.network.module)
    return open_training_set(job, source, read_weights(sample_weight, source.n_rows))


def prepared(job, data):
    return prepare(job, opened(job, data))


def dual_operator(model, train, prior):
    """Return the operator of a fit by the dual solver."""
    setup = prepared(job(model, solver="dual", tolerance=0.2), train)
    setup = setup.with_options(settled={"block rows": 32})
    hyper = Hyperparameters(
        setup.data, prior, None, lambda x: diagonal.estimate(setup.data, x, 0, True)
    )
    return MacKay(setup, hyper).problem().operator
