"""`linlap.fit`."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from linlap.autodiff.gradcheck import warn_of_false_derivatives
from linlap.files.states import StateFile
from linlap.laplace.inference.job import Job
from linlap.laplace.inference.mackay import MacKay
from linlap.laplace.inference.preparation import Setup, offsets, open_training_set, prepare
from linlap.laplace.inference.record import FitRecord
from linlap.laplace.inference.resuming import resumed_tuner, solve_and_keep
from linlap.laplace.model.distributed import open_shared
from linlap.laplace.model.prior import Hyperparameters, Precision
from linlap.laplace.model.training_set import TrainingSet
from linlap.laplace.planning.announcement import announce, announce_early
from linlap.laplace.posterior import Posterior
from linlap.laplace.predictive.fitted_rule import FittedRule, baseline_of, choose
from linlap.laplace.predictive.glm import GLMPredictive
from linlap.likelihoods import Likelihood, names
from linlap.likelihoods.targets import read_weights
from linlap.network.network import Network, Output
from linlap.rule import Rule
from linlap.runtime.arguments import check_choice
from linlap.runtime.precision import isolated
from linlap.solvers.budget import Budget
from linlap.solvers.solve import Solution

_LEAST_DIMENSION = 0.05  # a gamma below this is a posterior that has shrunk to a point
_LEAST_NOISE_SHARE = 0.25  # of the network's own squared error, for intervals that still cover


def fit(
    model: nn.Module,
    data: Any,
    likelihood: str | Likelihood,
    *,
    weights: str | Sequence[str] | None = None,
    output: Output = None,
    prior: str = "g",
    prior_precision: Precision = None,
    noise_std: float | Sequence[float] | Tensor | None = None,
    sample_weight: Any = None,
    predictive: str = "auto",
    n_samples: int = 64,
    solver: str = "auto",
    tolerance: float | None = None,
    mixed_precision: bool = True,
    max_passes: float | None = None,
    max_minutes: float | None = None,
    max_memory_gib: float | None = None,
    state: str | Path | None = None,
    seed: int = 0,
    distributed: bool | None = None,
    progress: bool = True,
) -> Posterior:
    """Return the posterior of a trained network: samples of weights that also explain its data.

    The network is linearised in its weights, and the samples come from the Laplace approximation
    N(0, (J'BJ + prior precision)^-1), where J is the Jacobian and B the loss's curvature.

    Args:
        model: A trained network. It is copied, and left as it is.
        data: Its whole training set, without augmentation: a DataLoader, a Dataset,
            `(inputs, targets)` or an iterable of batches. A part of it gives a smaller gain.
        likelihood: The training loss: `"classification"`, `"binary"`, `"regression"`,
            `"heteroscedastic"`, `"poisson"`, or an object from `linlap.likelihoods`.
        weights: Which weights are uncertain: `"last_layer"`, or a list of parameter names, layer
            names and globs. The default is the trainable weights outside normalisation layers.
            If no weight is trainable, all of them count as trainable.
        output: Picks the outputs from what the model returns: a key, an index or a function. A key
            or an index is saved with the posterior, and `load` asks for a function again.
        prior: `"g"` scales each weight's prior precision by its curvature, so that one number
            suits all layers. `"isotropic"` gives every weight the same precision.
        prior_precision: How strongly the prior holds the weights. None tunes one number on the
            training data by the evidence, and `"per_layer"` tunes one for each layer. A number, or
            a dict by layer, fixes it.
        noise_std: The standard deviation of a regression's noise. None tunes it by the evidence.
            A number, or one for each output or example, fixes it.
        sample_weight: A number for each example, which multiplies its log-likelihood.
        predictive: The rule that turns samples into probabilities and intervals. `"auto"` checks
            the samples against the training data, adds the linear model's own prediction, and
            softens a classifier to the error that it is estimated to make on new inputs.
            `"laplace"` is the paper's rule, which averages the likelihood over the samples as
            they are. A fixed `prior_precision` always gets the paper's rule.
        n_samples: How many samples to draw. Memory and the time to predict grow with it. A
            variance has a relative error of sqrt(2 / n_samples).
        solver: `"dual"`, `"sgd"`, `"cg"`, `"exact"`, or `"auto"` for the cheapest that fits.
        tolerance: The relative error at which the solves stop. The default is 0.2, or 0.1 for a
            problem that takes only seconds, or 0.005 for `"exact"`. At 0.2, the precision and the
            variances end within about a quarter of their exact values.
        mixed_precision: Whether products may be rounded to bfloat16, on a device that is faster
            at it and where a check on one block shows that it is accurate enough.
        max_passes: Stop after this many passes over the data, with a `ConvergenceWarning`. The
            set-up costs about two forward passes. It always runs, and is not counted.
        max_minutes: Stop after this long, with a `ConvergenceWarning`.
        max_memory_gib: The memory that the fit may add on the model's device, if that is less than
            is free. Its batches and blocks shrink to fit.
        state: A file that keeps the set-up and the progress, also within a pass. A kill loses
            about four minutes, or one run of `"sgd"`. The same call goes on from the file with a
            new budget, keeps its solver and batch size, and gives the same result within the
            tolerance. A resumed call finishes its first step even past its budget, unless the file
            can hold a part of a step, so small budgets add up. Other data, labels or outputs are
            refused. The file is left in place.
        seed: Fixes every random draw, and on one machine the result.
        distributed: Under torchrun the processes share the work, if all make this call within a
            minute. True waits for them without limit, and False has each work alone.
        progress: Whether to print the job's size and cost, and progress bars, to standard error.

    >>> x, model = torch.randn(50, 2), nn.Linear(2, 1)
    >>> y = model(x).detach() + 0.1 * torch.randn(50, 1)
    >>> posterior = linlap.fit(model, (x, y), "regression", progress=False)
    >>> posterior.converged, posterior.predict(x).variance.shape
    (True, torch.Size([50, 1]))
    """
    likelihood = names.resolve(likelihood, noise_std)
    check_choice("predictive", predictive, ("auto", "laplace"))
    network = Network(model, likelihood.paired, output)
    budget = Budget(network.device, max_passes, max_minutes, max_memory_gib, progress)
    options = n_samples, solver, tolerance, mixed_precision, int(seed), prior, prior_precision
    job = Job(network, likelihood, budget, weights, *options)
    others = callable(output) or output, predictive, sample_weight is None, state is None
    call = network.fingerprint, likelihood, weights, options, others

    with budget.shared(lambda: call, distributed) as group, isolated(network.device):
        file = StateFile(state, "fit state", network.device, group)
        job = replace(job, settled=file.job | file.saved)
        source = open_shared(data, network.module, group)
        opened = open_training_set(job, source, read_weights(sample_weight, source.n_rows), model)
        is_announced = announce_early(job, opened)
        # The dearest check, which takes dozens of forward passes and only ever warns.
        warn_of_false_derivatives(opened.own_jacobian, network.example)
        setup = prepare(job, opened)
        if not is_announced:
            announce(job, opened, setup.method)
        tuner = resumed_tuner(setup, file)
        _warn_of_a_missing_mode(setup.data, tuner.hyper)
        found = solve_and_keep(setup, tuner, file)
        found.outcome.warn()
        return _posterior(setup, tuner, found, predictive)


def _posterior(setup: Setup, tuner: MacKay, found: Solution, predictive: str) -> Posterior:
    """Choose the predictive rule, and put the posterior together."""
    data, hyper, (answers, mode) = setup.data, tuner.hyper, offsets(found)
    samples = answers[: setup.job.n_samples]
    history, converged = [*tuner.history, tuner.summary(found)], found.outcome.shortfall is None
    gamma, fitted = history[-1].effective_dimension, FittedRule(baseline=baseline_of(data, Rule()))
    if hyper.tune_precision and predictive == "auto":
        mode = None if data.likelihood.is_large else mode
        fitted = choose(data, samples, mode, gamma, setup.job.seed)
    if converged:
        _warn_of_degenerate_evidence(hyper, gamma, fitted.consults)
    likelihood, vectors = data.likelihood.with_noise(hyper.noise_std()), fitted.vectors(samples)
    source, temperature = data.source, fitted.temperature
    glm = GLMPredictive(
        setup.job.network, likelihood, vectors, fitted, source.layout, None, temperature
    )
    how, weighted = setup.provenance(), source.row_weights
    record = FitRecord(hyper.scale(), history, converged, how, weighted, seen=data.seen())
    return Posterior(glm, record, {})


def _warn_of_a_missing_mode(data: TrainingSet, hyper: Hyperparameters) -> None:
    if hyper.tune_precision and not (data.solves_mode or data.jacobian.network.is_adapter):
        warnings.warn(
            f"The data has {data.n_outputs:,} logits, too many to solve for the linear model's "
            "mode. The trained weights stand in for it, which can make the variances several "
            "times too large. Tune on fewer sequences, and give that prior_precision.",
            stacklevel=3,
        )


def _warn_of_degenerate_evidence(
    hyper: Hyperparameters, effective_dimension: float, blends: bool
) -> None:
    if hyper.tune_precision and effective_dimension < _LEAST_DIMENSION:
        warnings.warn(
            "The evidence found no signal for the uncertain weights to explain, and shrank the "
            "posterior to a point. Check that the targets belong to the inputs, select the weights "
            "that were trained on them, or give prior_precision.",
            stacklevel=4,
        )
    if hyper.noise_share() < _LEAST_NOISE_SHARE:
        effect = "mostly show that error" if blends else "will be too narrow"
        warnings.warn(
            "The tuned noise is less than half the network's own error on its training data, so "
            f"intervals around its predictions {effect}. Train the network further, give "
            "noise_std, or call calibrate.",
            stacklevel=4,
        )
