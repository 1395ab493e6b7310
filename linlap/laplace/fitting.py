"""`linlap.fit`."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from linlap.files.states import StateFile
from linlap.laplace.ggn import cost
from linlap.laplace.inference import posing, preparation
from linlap.laplace.inference.posing import Provenance
from linlap.laplace.model import diagonal
from linlap.laplace.model.distributed import open_shared
from linlap.laplace.model.prior import Hyperparameters, Precision, check_precision
from linlap.laplace.model.training_set import TrainingSet
from linlap.laplace.planning.announcement import Announcer
from linlap.laplace.planning.estimation import Job
from linlap.laplace.posterior import Posterior
from linlap.laplace.predictive.fitted_rule import FittedRule, baseline_of, choose
from linlap.laplace.predictive.glm import GLMPredictive
from linlap.laplace.serialisation import FitRecord
from linlap.likelihoods import Gaussian, Likelihood, names
from linlap.network import signature
from linlap.network.modes import isolated
from linlap.network.network import Network, Output
from linlap.rule import Rule
from linlap.runtime import processes
from linlap.solvers.interface import Record
from linlap.solvers.resources import Limits, Resources, check_choice, check_solve
from linlap.solvers.solve import Options, Run, solve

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
    check_choice("prior", prior, ("g", "isotropic"))
    check_choice("predictive", predictive, ("auto", "laplace"))
    check_solve(solver, n_samples, tolerance)
    limits = Limits(max_passes, max_minutes, max_memory_gib, state, progress)
    network = Network(model, likelihood.paired, output)
    options: list[object] = [
        likelihood,
        weights,
        callable(output) or output,
        prior,
        prior_precision,
        predictive,
        n_samples,
        seed,
    ]
    options += [solver, tolerance, mixed_precision, sample_weight is None, *limits.shared()]

    with (
        processes.joining(
            lambda: (network.fingerprint, options), network.device, distributed
        ) as group,
        isolated(network.device),
    ):
        resources = Resources(limits, network.device, group)
        file = StateFile(state, "fit state", network.device, group)
        if file.saved.get("shares noise") and isinstance(likelihood, Gaussian):
            likelihood = replace(likelihood, shared_noise=True)
        # A resumed fit keeps the choices that followed from the memory that was free.
        data = preparation.open_training_set(
            network,
            open_shared(data, network.module, group),
            likelihood,
            weights,
            sample_weight=sample_weight,
            group=group,
            memory=resources.memory_limit,
            batch_size=file.job.get("batch size"),
            progress=progress,
            model=model,
            finds_channels="channel_axis" in file.job.get("likelihood", "channel_axis"),
        )
        check_precision(prior_precision, network)
        asked = (
            file.job.get("solver", solver) if solver == "auto" else solver,
            tolerance or file.job.get("tolerance"),
        )
        most_rows = file.saved.get("block rows", math.inf)
        choose_method = partial(cost.choose, data, *asked, n_samples, resources, most_rows)
        job = Job(prior, prior_precision, n_samples, *asked, mixed_precision)
        announcer = Announcer(
            data, job, resources, partial(Network, model, likelihood.paired, output)
        )
        # Choosing also refuses what cannot fit, before all of it is read.
        announcer.before_survey(choose_method(), resumed=bool(file.saved))
        preparation.check_derivatives(data)
        asked_for = {"likelihood": repr(data.likelihood), "prior": repr((prior, prior_precision))}
        set_up, method = preparation.set_up(data, file.saved), choose_method()
        announcer.describe(method)
        how = Provenance(
            method.name,
            method.tolerance,
            int(seed),
            data.n_examples,
            data.fingerprint(),
            automatic=solver == "auto" and tolerance is None,
            mixed_precision=bool(mixed_precision),
            zeros=data.fingerprint("zeros"),
            noise_by_example=data.noise_by_example,
        )
        named = asked_for | {"n_samples": int(n_samples)}
        saved = file.take(partial(_describe, data, how, named, file.job.get("model")))
        outputs = _same_outputs(data, saved.get("outputs"), state)
        find_diagonal = partial(_diagonal, data, prior, how.seed, saved)
        hyper = Hyperparameters(data, prior, prior_precision, find_diagonal)
        if hyper.tune_precision and not (data.solves_mode or network.is_adapter):
            warnings.warn(
                f"The data has {data.n_outputs:,} logits, too many to solve for the linear model's "
                "mode. The trained weights stand in for it, which can make the variances several "
                "times too large. Tune on fewer sequences, and give that prior_precision.",
                stacklevel=2,
            )
        if saved:
            hyper.restore(saved["hyper"])
            resources.budget.carry_over(*saved["spent"])
        # Half of what is left, since other programs may want memory too.
        spare = max(0.0, resources.allowed_bytes() - method.memory) / 2 / group.size
        problem, tuner = posing.tuned(data, hyper, method, how, resources.budget, spare)
        if saved:
            tuner.restore(saved["tuner"])
        set_up |= {"diagonal": hyper.diagonal, "block rows": method.size.block_rows}
        set_up |= {"outputs": outputs, "shares noise": saved.get("shares noise")}

        def record(run: Run) -> Record:
            tuning = {"hyper": hyper.record(), "tuner": tuner.record()}
            return set_up | tuning | {"solve": run.record(), "spent": resources.budget.totals()}

        found = solve(
            problem,
            Options(
                method, resources.budget, lambda run, last: file.save(partial(record, run), last)
            ),
            saved.pop("solve", None),
        )
        samples, outcome = posing.offsets(found.answers[:n_samples], tuner.operator), found.outcome
        outcome.warn()
        history = [*tuner.history, tuner.summary(found)]
        fitted, seen = FittedRule(baseline=baseline_of(data, Rule())), data.seen()
        if hyper.tune_precision and predictive == "auto":
            mode = None if data.likelihood.is_large else found.mode
            mode = None if mode is None else posing.offsets(mode, tuner.operator)
            fitted = choose(data, samples, mode, history[-1].effective_dimension, how.seed)

    converged = outcome.shortfall is None
    if converged:
        _warn_of_degenerate_evidence(hyper, history[-1].effective_dimension, fitted.consults)
    likelihood = data.likelihood.with_noise(hyper.noise_std())
    glm = GLMPredictive(
        network,
        likelihood,
        fitted.vectors(samples),
        fitted,
        data.source.layout,
        temperature=fitted.temperature,
    )
    how = replace(how, ways=data.jacobian.ways())
    weighted = data.source.row_weights
    return Posterior(glm, FitRecord(hyper.scale(), history, converged, how, weighted, seen=seen))


def _describe(data: TrainingSet, how: Provenance, asked_for: Record, model: str | None) -> Record:
    """Return what must be the same for a fit to go on from a state file, which names `model`."""
    network = data.jacobian.network
    job = {
        "model": model if model == network.fingerprint else network.identity(),
        "data": data.fingerprint(ordered=True),
        "data's bytes": data.digest,
        "labels": how.zeros,
        "batch size": data.batch_size,
        "weights": list(network.weights),
        **asked_for,
        **{key: getattr(how, key) for key in ("solver", "tolerance", "seed", "n_examples")},
    }
    if data.has_operator:  # known by what it makes of the outputs
        batch = next(data.read([0]))
        job["operator"] = f"{float(batch.curvature.transpose(batch.outputs[None]).norm()):.3e}"
        job["operator's residual"] = lambda: f"{float(data.totals.squared_residual):.4e}"
    return job


def _same_outputs(data: TrainingSet, then: Record | None, path: str | Path | None) -> Record:
    """Return some outputs for a state to keep, and refuse a state that has others."""
    batch, network = next(data.read([0])), data.jacobian.network
    # As the likelihood sees them, where no mask or offset hides the rest.
    seen = batch.curvature.transpose(batch.outputs[None])[0]
    values = signature.sample(seen - seen.mean(0) if len(seen) > 1 else seen)
    if then and not signature.agrees(values, then["values"], network, then["cpu"]):
        raise ValueError(
            f"{path} holds the state of a fit of these weights in another function: the outputs "
            "differ. Build the model as it was, or give another path."
        )
    return {"values": values, "cpu": network.device.type == "cpu"}


def _diagonal(data: TrainingSet, prior: str, seed: int, saved: Record, noise: Tensor) -> Tensor:
    if not saved:
        return diagonal.estimate(data, noise, seed, rough=prior != "g")
    if saved["diagonal"] is None:
        return diagonal.by_probes(data, noise, seed, rough=prior != "g")
    return saved["diagonal"]


def _warn_of_degenerate_evidence(
    hyper: Hyperparameters, effective_dimension: float, blends: bool
) -> None:
    if hyper.tune_precision and effective_dimension < _LEAST_DIMENSION:
        warnings.warn(
            "The evidence found no signal for the uncertain weights to explain, and shrank the "
            "posterior to a point. Check that the targets belong to the inputs, select the weights "
            "that were trained on them, or give prior_precision.",
            stacklevel=3,
        )
    if hyper.noise_share() < _LEAST_NOISE_SHARE:
        effect = "mostly show that error" if blends else "will be too narrow"
        warnings.warn(
            "The tuned noise is less than half the network's own error on its training data, so "
            f"intervals around its predictions {effect}. Train the network further, give "
            "noise_std, or call calibrate.",
            stacklevel=3,
        )
