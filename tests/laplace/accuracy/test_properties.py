"""Random regressions: a fit matches the dense posterior, or warns that it did not converge."""

import random
import warnings
from collections import Counter

import pytest
import torch

import linlap

import dense
import trained

SOLVERS = ["auto", "dual", "sgd", "cg", "exact"]


def outcome(seed):
    """Return the solver, and "right", "warned" or "wrong"."""
    choices, solver = random.Random(seed), SOLVERS[seed % len(SOLVERS)]
    torch.manual_seed(seed)
    rows, width = choices.choice([(300, 6), (20, 24)])  # tall and wide
    dtype, noise = choices.choice([torch.float32, torch.float64]), 10 ** choices.uniform(-3, 1)
    model, x = trained.mlp(3, width, 1).to(dtype), torch.randn(rows + 30, 3, dtype=dtype)
    y = model(x[:rows]).detach() + noise * torch.randn(rows, 1, dtype=dtype)
    prior = {"prior": choices.choice(["g", "isotropic"]), "noise_std": noise}
    prior["prior_precision"] = choices.choice([None, 10 ** choices.uniform(-2, 1)])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        posterior = trained.fit(
            model,
            (x[:rows], y),
            "regression",
            solver=solver,
            n_samples=256,
            max_passes=150,
            **prior,
        )
    warned = any(issubclass(item.category, linlap.ConvergenceWarning) for item in caught)
    assert warned != posterior.converged
    if warned:
        return solver, "warned"

    # In the prior's own units, where the dense inverse is as accurate as it can be.
    std = dense.prior_precision(posterior).rsqrt()
    matrix = dense.batched_jacobian(model, list(posterior.prior_std), x)[1][:, 0] * std
    covariance = dense.covariance(matrix[:rows].T @ matrix[:rows] / noise**2, 1.0)
    expected, found = dense.variance(matrix, covariance), posterior.predict(x).variance[:, 0]
    parts = slice(rows), slice(rows, None)
    # Three standard errors of a variance from 256 samples.
    close = all(dense.median_error(found[part], expected[part]) < 0.27 for part in parts)
    return solver, "right" if close else "wrong"


@pytest.mark.parametrize("seed", range(20))
def test_a_fit_is_right_or_warns(seed):
    solver, result = outcome(seed)
    assert result == "right" or (result == "warned" and solver == "sgd")


@pytest.mark.slow
def test_many_fits_are_right_or_warn():
    results = {seed: outcome(seed) for seed in range(300)}
    print(*sorted(Counter(results.values()).items()), sep="\n")
    assert not [seed for seed, (_, result) in results.items() if result == "wrong"]
    assert {solver for solver, result in results.values() if result == "warned"} <= {"sgd"}
