"""From a job and its data to the problem that the solvers take, for every call that solves."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from linlap.autodiff import gradcheck
from linlap.data.language import count_virtual_tokens, labels_need_shift
from linlap.data.sources import Source
from linlap.laplace.ggn import factored_rows
from linlap.laplace.ggn.dense_rows import RowCache
from linlap.laplace.ggn.operator import GGNOperator
from linlap.laplace.inference.conjugate_mode import ConjugateMode
from linlap.laplace.inference.dual_mode import DualMode
from linlap.laplace.inference.job import Job
from linlap.laplace.inference.record import Provenance
from linlap.laplace.model import checks
from linlap.laplace.model.distributed import SharedJacobian
from linlap.laplace.model.offset import find_offset
from linlap.laplace.model.prior import Prior, check_precision
from linlap.laplace.model.statistics import collect
from linlap.laplace.model.training_set import DataStatistics, TrainingSet
from linlap.likelihoods import Gaussian
from linlap.likelihoods.targets import numbered
from linlap.likelihoods.tokens import for_sequences
from linlap.network.features import channel_axis
from linlap.runtime import seeding
from linlap.solvers.registry import Method
from linlap.solvers.solve import Problem, Solution, Tuner

_MODE_OUTPUTS = 2**27  # of a language model; the mode's solvers keep several numbers for each
# Rows in bfloat16 leave a few percent of error in the samples, which a finer tolerance would show.
_LEAST_MIXED_TOLERANCE = 0.1
# The mean |g|^2 / noise of a row, past which bfloat16, and then float32, cannot tell the noise
# from the rounding in a block's Gram matrix.
_HALF_STIFFNESS, _SINGLE_STIFFNESS = 50, 3e3


def open_training_set(
    job: Job, source: Source, weight: Tensor | None = None, model: nn.Module | None = None
) -> TrainingSet:
    """Select the weights, and run every check that needs only a few examples.

    `weight` is that of each row. `model` is the user's own, against which a first fit checks the
    network. Without it, the likelihood is a posterior's and is settled already.
    """
    network, likelihood = job.network, job.likelihood
    checks.check_no_augmentation(source)
    inputs, targets = source.peek()
    inputs = checks.as_the_model_takes(network, network.prepare(inputs, detach=True))
    outputs = checks.checked_outputs(network, inputs)
    network.select(job.weights, inputs)
    if isinstance(likelihood, Gaussian) and (layout := job.settled.get("noise layout")):
        likelihood = replace(likelihood, **{k: vars(likelihood)[k] or v for k, v in layout.items()})
    elif isinstance(likelihood, Gaussian) and model is not None and outputs.ndim > 2:
        likelihood = likelihood.with_channels(outputs, channel_axis(network, inputs))
    likelihood, precision = likelihood.by_example(source.n_rows, outputs)
    if precision is not None:
        weight = precision if weight is None else weight * precision
    if weight is not None:
        source.weigh(weight)
    if model is not None:
        shifted = partial(labels_need_shift, network.module, inputs, targets, outputs)
        virtual = count_virtual_tokens(network.module, inputs, outputs)
        likelihood = for_sequences(
            likelihood, outputs, targets, source.n_examples, shifted, virtual
        )
    likelihood = likelihood.bind(outputs, targets)
    with numbered(source.rows(0)):
        likelihood.align(outputs, targets)
    checks.check_logits(network, inputs, outputs, likelihood)
    jacobian = SharedJacobian(network, inputs, job.budget.max_bytes).among(job.budget.group)
    jacobian.dispatch.kind  # noqa: B018 - so that a model without J v fails before long work
    if model is not None:
        gradcheck.check_copy(model, network, inputs)
        checks.warn_of_merged_adapters(network, by_default=job.weights is None)
    check_precision(job.prior_precision, network)
    size, progress = job.settled.get("batch size"), job.budget.shows_progress
    data = TrainingSet.of(source, jacobian, likelihood, size, progress)
    # With a large vocabulary the trained weights can stand in, as they should for an adapter.
    solves = not likelihood.is_large or (data.n_outputs <= _MODE_OUTPUTS and not network.is_adapter)
    solves_mode = job.settled.get("solves mode", solves)
    by_example = job.settled.get("noise by example", precision is not None)
    return replace(data, solves_mode=solves_mode, noise_by_example=by_example)


def prepare(job: Job, opened: TrainingSet) -> "Setup":
    """Find the offset, read all the data and choose the method, as far as none is `settled`."""
    settled = job.settled
    learnt, last = settled.get("origin") or find_offset(opened)
    data = replace(opened, learnt=learnt, last=last)
    # As in torch's mean loss, only the ratios of class weights count.
    totals = None if "class weight divisor" in settled else collect(data)
    divisor = totals.mean_class_weight if totals else settled["class weight divisor"]
    data = replace(data, likelihood=data.likelihood.with_class_weights_over(divisor))
    if settled.get("survey"):
        totals = DataStatistics(**settled["survey"])
    elif totals is None or data.likelihood is not opened.likelihood:
        totals = collect(data)
    data = replace(data, totals=totals)
    return Setup(replace(job, likelihood=opened.likelihood), data, job.method(data), divisor)


@dataclass(frozen=True, eq=False)
class Setup:
    """All of a problem but its prior and its columns."""

    job: Job
    data: TrainingSet
    method: Method
    class_weight_divisor: float

    def with_options(self, **changes: Any) -> "Setup":
        job = replace(self.job, **changes)
        return replace(self, job=job, method=job.method(self.data))

    def prior_draws(self, like: Tensor, first: int = 0) -> Tensor:
        """Return draws for the samples from number `first` on, in the solvers' coordinates."""
        return seeding.normal((self.job.n_samples, len(like)), like, self.job.seed, first, "prior")

    def operator(
        self, prior: Prior, centres: Tensor, caches_rows: bool = False, **fields: Any
    ) -> GGNOperator:
        """Return the operator, in the lowest precisions that its conditioning allows."""
        data, method, size = self.data, self.method, self.method.size
        trace = prior.logit_variance * float((data.totals.curvature / prior.noise).sum())
        stiffness, row_dtype = trace / max(data.totals.typical_rows, 1), prior.scale.dtype
        if stiffness > _SINGLE_STIFFNESS:
            centres = centres.double()
        is_rough = method.tolerance >= _LEAST_MIXED_TOLERANCE
        rounds = self.job.mixed_precision and is_rough and centres.dtype == torch.float32
        if rounds and stiffness < _HALF_STIFFNESS * method.kind.BEARABLE_ROUNDING:
            row_dtype = data.jacobian.dispatch.fast_dtype
        # Half of what is left, since other programs may want memory too.
        spare = max(0.0, self.job.budget.allowed_bytes() - method.memory) / 2 / data.group.size
        return GGNOperator(
            data=data,
            centres=centres,
            n_samples=self.job.n_samples,
            scale=prior.scale,
            noise=prior.noise.to(centres),
            logit_variance=prior.logit_variance,
            block_rows=size.block_rows,
            row_dtype=row_dtype,
            tolerance=method.tolerance,
            kept=RowCache(spare * caches_rows, data.jacobian.example_flops, rounds),
            factoring=factored_rows.choose(data.jacobian, size.columns)
            if size.row_numbers
            else None,
            **fields,
        )

    @property
    def mode_iteration(self) -> type[ConjugateMode | DualMode]:
        """A softmax's mode is found as accurately as the samples are."""
        return ConjugateMode if self.method.kind.FACTORISES else DualMode

    def problem(self, operator: GGNOperator, tuner: Tuner | None = None) -> Problem:
        mode = None if operator.mode_start is None else partial(self.mode_iteration, operator)
        return Problem(operator, self.method, mode, tuner)

    def provenance(self) -> Provenance:
        job, data = self.job, self.data
        return Provenance(
            self.method.name,
            self.method.tolerance,
            job.seed,
            data.n_examples,
            data.fingerprint(),
            automatic=job.solver == "auto" and job.tolerance is None,
            mixed_precision=bool(job.mixed_precision),
            zeros=data.fingerprint("zeros"),
            ways=data.jacobian.forward.log.lines(),
            noise_by_example=data.noise_by_example,
        )


def offsets(found: Solution) -> tuple[Tensor, Tensor | None]:
    """Return the answers and any mode as offsets of the weights, the same in every process."""
    operator = cast(GGNOperator, found.operator)

    def unscaled(vectors: Tensor) -> Tensor:
        vectors = operator.peers.copy((vectors * operator.scale).to(operator.scale))
        if not vectors.isfinite().all():
            raise ValueError(
                "The samples contain NaN or infinity, so some example's gradient does. Look for a "
                "square root, a norm or a logarithm taken at zero, or use the model in float64."
            )
        return vectors

    return unscaled(found.answers), None if found.mode is None else unscaled(found.mode)
