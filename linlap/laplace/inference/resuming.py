"""A first fit's solve, which goes on from a state file and keeps its progress there."""

from functools import partial

from torch import Tensor

from linlap.files.states import StateFile
from linlap.laplace.inference.mackay import MacKay
from linlap.laplace.inference.preparation import Setup
from linlap.laplace.model import diagonal
from linlap.laplace.model.prior import Hyperparameters
from linlap.network import signature
from linlap.solvers.interface import Record
from linlap.solvers.solve import Run, Solution, solve


def resumed_tuner(setup: Setup, file: StateFile) -> MacKay:
    """Return the tuner where the file left it, or refuse the file of another fit."""
    job = setup.job
    file.check(partial(_identity, setup))
    hyper = Hyperparameters(setup.data, job.prior, job.prior_precision, partial(_diagonal, setup))
    tuner = MacKay(setup, hyper)
    if file.saved:
        tuner.restore(file.saved)
        job.budget.carry_over(*file.saved["spent"])
    return tuner


def solve_and_keep(setup: Setup, tuner: MacKay, file: StateFile) -> Solution:
    data, budget = setup.data, setup.job.budget
    layout = {key: getattr(data.likelihood, key, None) for key in ("shared_noise", "channel_axis")}
    settled = {
        "origin": [data.learnt, data.last],
        "solves mode": data.solves_mode,
        "noise layout": layout,
        "class weight divisor": setup.class_weight_divisor,
        "survey": data.totals,
        "diagonal": tuner.hyper.diagonal,
        "block rows": setup.method.size.block_rows,
    }

    def record(run: Run) -> Record:
        return settled | tuner.record() | {"solve": run.record(), "spent": budget.totals()}

    start = file.saved.get("solve")
    return solve(
        tuner.problem(), budget, start, lambda run, last: file.save(partial(record, run), last)
    )


def _diagonal(setup: Setup, noise: Tensor) -> Tensor:
    job = setup.job
    if (saved := job.settled.get("diagonal")) is not None:
        return saved
    # A state without one began with probes.
    estimate = diagonal.by_probes if job.settled else diagonal.estimate
    return estimate(setup.data, noise, job.seed, rough=job.prior != "g")


def _identity(setup: Setup) -> Record:
    """Return what must be the same for a fit to go on from a state file."""
    job, data, network = setup.job, setup.data, setup.job.network
    batch, has_operator = next(data.read([0])), data.likelihood.has_operator
    # As the likelihood sees them, where no mask or offset hides the rest.
    seen = batch.curvature.transpose(batch.outputs[None])[0]
    outputs = signature.sample(seen - seen.mean(0) if len(seen) > 1 else seen)
    is_whole = job.settled.get("model") == network.fingerprint  # which counts unused weights too
    return {
        "model": network.fingerprint if is_whole else network.identity(),
        "data": data.fingerprint(ordered=True),
        "labels": data.fingerprint("zeros"),
        "batch size": data.batch_size,
        "weights": list(network.weights),
        "likelihood": repr(job.likelihood),
        "prior": repr((job.prior, job.prior_precision)),
        "n_samples": int(job.n_samples),
        "solver": setup.method.name,
        "tolerance": setup.method.tolerance,
        "seed": job.seed,
        "n_examples": data.n_examples,
        "operator's outputs" if has_operator else "outputs": signature.entry(outputs, seen.is_cpu),
        # What earlier formats have in place of those.
        "data's bytes": data.digest,
        "operator": lambda: f"{float(seen.norm()):.3e}",
        "operator's residual": lambda: f"{float(data.totals.squared_residual.sum()):.4e}",
    }
