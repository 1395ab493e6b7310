"""A solver from outside the package, which serves a network and a Gaussian process."""

import pytest
import torch

import linlap
from linlap.solvers import registry
from linlap.solvers.interface import Solver, Step

import dense
import processes
import trained


class Spectral(Solver):
    """z = t + G'(G G' + noise)^-1 (y - G t), by the eigenvectors of G G' / noise."""

    def __init__(self, operator, tolerance):
        super().__init__(operator, tolerance)
        self.answers = operator.centres

    def advance(self, target):
        rows = yield from self.operator.all_rows()
        answers, std = self.operator.centres.double().clone(), rows.noise.sqrt()
        values, vectors = torch.linalg.eigh(rows.gram() / std / std[:, None])
        gaps = (rows.targets - rows.matvec(answers)) / std
        duals = (gaps @ vectors / (1 + values)) @ vectors.T / std
        rows.add_rmatvec(answers, duals)
        misses = (rows.targets - rows.matvec(answers)) / std
        self.answers = answers.to(self.answers)
        self.misfit.index_add_(1, rows.groups, misses.square().to(self.misfit))
        return Step(self.relative((misses - std * duals).square().sum(1)))

    def solution(self):
        return self.answers


@pytest.fixture(autouse=True)
def _registered(monkeypatch):
    monkeypatch.setitem(registry.SOLVERS, "spectral", Spectral)


def test_it_tunes_a_network():
    model, (x, y), (points, _) = trained.diabetes()
    options = {"solver": "spectral", "prior": "isotropic", "n_samples": 256}
    posterior = trained.fit(model, (x, y), "regression", **options)
    matrix, at_points = (
        dense.batched_jacobian(model, list(posterior.prior_std), v)[1] for v in (x, points)
    )
    one, owner = torch.ones(1).double(), torch.zeros(matrix.shape[-1]).long()
    alpha, noise = dense.regression_fixed_point(matrix, dense.centred(model, x, y), owner, one, one)
    assert posterior.solver == "spectral"
    assert posterior.noise_std == pytest.approx(float(noise), rel=0.05)
    covariance = dense.covariance(matrix[:, 0].T @ matrix[:, 0] / noise**2, alpha)
    expected = dense.variance(at_points, covariance)
    assert dense.median_error(posterior.predict(points).variance, expected) < 0.12


def test_it_conditions_a_gaussian_process():
    (x, points), kernel = torch.randn(240, 2).split([200, 40]), processes.stationary("RBF", 0.7)
    y = processes.draw(kernel, x, 0.2)
    options = {"noise_std": 0.2, "solver": "spectral", "n_samples": 256, "progress": False}
    posterior = linlap.gp.fit(linlap.kernels.RBF(0.7, 1.0), x.double(), y, **options)
    expected = processes.posterior(kernel, x, y, 0.2, points)
    in_mean, in_variance = processes.errors(posterior.predict(points), *expected)
    assert in_mean < 1e-3 and in_variance < 0.12
