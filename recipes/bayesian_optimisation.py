"""Bayesian optimisation with BoTorch's acquisition functions on a network's posterior.

    python recipes/bayesian_optimisation.py

The network is trained once, on the first points, and `update` takes in each later one. Beside it
run BoTorch's own Gaussian process and random search, from the same first points. It needs botorch.
"""

import argparse
import math

import torch
from botorch import fit_gpytorch_mll, test_functions
from botorch.acquisition import qLogExpectedImprovement
from botorch.models import SingleTaskGP
from botorch.models.ensemble import EnsembleModel
from botorch.optim import optimize_acqf
from botorch.posteriors.ensemble import EnsemblePosterior
from botorch.sampling import MCSampler
from gpytorch.mlls import ExactMarginalLogLikelihood
from torch import Tensor, nn

import linlap

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--seeds", type=int, default=10)
parser.add_argument("--steps", type=int, default=30, help="evaluations after the first points")
args = parser.parse_args()


class Surrogate(EnsembleModel):
    """Each of the posterior's samples is one function, and so one member of an ensemble."""

    _num_outputs = 1

    def __init__(self, x: Tensor, y: Tensor) -> None:
        super().__init__()
        layers = nn.Linear(x.shape[1], 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh()
        model = nn.Sequential(*layers, nn.Linear(32, 1)).double()
        for value in model[0].parameters():
            value.data *= 3  # sharper features, with which the samples can bend between the points
        optimiser = torch.optim.Adam(model.parameters(), 0.01)
        for _ in range(300):
            optimiser.zero_grad()
            nn.functional.mse_loss(model(x), y).backward()
            optimiser.step()
        # The objective has no noise, so a small level stands for none.
        self.fitted = linlap.fit(model, (x, y), "regression", noise_std=1e-3, progress=False)

    def forward(self, X: Tensor) -> Tensor:
        samples = self.fitted.predict(X.flatten(0, -2)).samples
        return samples.unflatten(1, X.shape[:-1]).movedim(0, -3)


class EverySample(MCSampler):
    """Takes each member once, where BoTorch would draw others for each candidate."""

    def forward(self, posterior: EnsemblePosterior) -> Tensor:
        return posterior.values.movedim(-3, 0)


def regret(function: test_functions.SyntheticTestFunction, method: str, seed: int) -> float:
    """Return how far the best value found is from the maximum. The inputs are in [-1, 1]."""
    torch.manual_seed(seed)
    box = torch.tensor([[-1.0], [1.0]]).double().repeat(1, function.dim)

    def evaluate(x: Tensor) -> Tensor:
        return function(torch.lerp(*function.bounds, (x + 1) / 2))[:, None]

    x = 2 * torch.rand(5 * function.dim + args.steps, function.dim).double() - 1
    if method == "random":
        return function.optimal_value - float(evaluate(x).max())
    x = x[: -args.steps]
    offset, unit = evaluate(x).mean(), evaluate(x).std()
    y = (evaluate(x) - offset) / unit
    model = Surrogate(x, y) if method == "linlap" else None
    for _ in range(args.steps):
        if method == "linlap":
            sampler = EverySample(torch.Size([model.fitted.n_samples]))
        else:
            model, sampler = SingleTaskGP(x, y), None
            fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
        gain = qLogExpectedImprovement(model, y.max(), sampler)
        x_new, _ = optimize_acqf(gain, box, 1, 2, 256, options={"maxiter": 20})
        y_new = (evaluate(x_new) - offset) / unit
        if method == "linlap":
            model.fitted.update((x_new, y_new), seen=(x, y), progress=False)
        x, y = torch.cat([x, x_new]), torch.cat([y, y_new])
    return function.optimal_value - float(evaluate(x).max())


METHODS = "random", "linlap", "Gaussian process"
print(f"| Mean regret | {' | '.join(METHODS)} |")
for function in test_functions.Branin(negate=True), test_functions.Hartmann(6, negate=True):
    runs = (torch.tensor([regret(function, m, s) for s in range(args.seeds)]) for m in METHODS)
    cells = (f"{run.mean():.3f} ± {run.std() / math.sqrt(len(run)):.3f}" for run in runs)
    print(f"| {type(function).__name__}, {function.dim} inputs | {' | '.join(cells)} |", flush=True)
