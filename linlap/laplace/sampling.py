"""From a model and data to a solver that is ready to run, and from its answers to samples."""

import math
from collections.abc import Callable
from contextlib import closing
from typing import Any

from torch import Tensor

from linlap import team
from linlap.autodiff.network import Network
from linlap.laplace import checks
from linlap.laplace.evidence import Tuning
from linlap.laplace.measurements import Measurements
from linlap.laplace.problem import LinearisedProblem
from linlap.laplace.sharing import SharedJacobian, open_shared
from linlap.laplace.training_set import TrainingSet
from linlap.likelihoods import Likelihood
from linlap.solvers.budget import Budget
from linlap.solvers.cg import CGSolver
from linlap.solvers.convergence import warn_unconverged
from linlap.solvers.dual import DualSolver
from linlap.solvers.exact import ExactSolver
from linlap.solvers.interface import Solver
from linlap.solvers.sgd import SGDSolver

TOLERANCES = {"dual": 0.2, "sgd": 0.2, "cg": 0.2, "exact": 0.005}


def open_training_set(
    network: Network,
    data: Any,
    likelihood: Likelihood,
    weights: Any,
    progress: bool,
    memory: float = math.inf,
) -> TrainingSet:
    """Select the weights, and run every check that needs only a few examples."""
    source = open_shared(data, network.module)
    checks.check_no_augmentation(source)
    inputs, targets = source.peek()
    inputs = network.prepare(inputs, detach=True)
    outputs = checks.checked_outputs(network, inputs)
    network.select(weights, inputs)
    likelihood = likelihood.bind(outputs, targets)
    likelihood.align(outputs, targets)
    checks.check_logits(network, inputs, outputs, likelihood)
    jacobian = SharedJacobian(network, inputs, memory)
    jacobian.verify()
    return TrainingSet(source, jacobian, likelihood, progress)


def make_solver(name: str, problem: LinearisedProblem, tolerance: float) -> Solver:
    if name == "dual":
        # Thinning's error in the samples falls more slowly than its square root, hence the cube.
        return DualSolver(problem, thinning=min(0.5 * (tolerance / 0.2) ** 3, 1.0))
    if name == "cg":
        return CGSolver(problem, Measurements(problem))
    return SGDSolver(problem) if name == "sgd" else ExactSolver(problem)


def draw(tuning: Tuning, budget: Budget, after_step: Callable[[], None] = lambda: None) -> Tensor:
    """Run the solves, warn if they stop short, and return the samples as offsets of the weights."""
    with closing(budget):
        reason = tuning.run(budget, after_step)
    problem = tuning.problem
    samples = team.current().copy(tuning.solver.solution()[: problem.n_samples] * problem.scale)
    if not samples.isfinite().all():
        raise ValueError(
            "The samples contain NaN or infinity, so some example's gradient does. Look for a "
            "square root, a norm or a logarithm taken at zero, or use the model in float64."
        )
    if reason is not None:
        warn_unconverged(reason, budget, tuning.error, tuning.tolerance)
    return samples
