"""Further solves at a posterior's own prior and noise: more samples, more data, and its mode."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from linlap.arrays import Layout
from linlap.data.chaining import ChainedSource
from linlap.data.sources import Source
from linlap.files.identity import differences
from linlap.laplace.inference.job import Job
from linlap.laplace.inference.linear_model import LinearModel
from linlap.laplace.inference.mackay import summary
from linlap.laplace.inference.preparation import Setup, offsets, open_training_set, prepare
from linlap.laplace.inference.record import FitRecord
from linlap.laplace.model import diagonal
from linlap.laplace.model.distributed import open_shared
from linlap.laplace.model.prior import Prior, output_variance
from linlap.likelihoods.targets import read_weights
from linlap.solvers.determinant import probe_count
from linlap.solvers.solve import Outcome, Solution, solve


@dataclass(frozen=True)
class Continuation:
    """What a further solve needs of a posterior. Its vectors are offsets of the weights."""

    job: Job
    fit: FitRecord
    layout: Layout
    prior_std: Tensor
    samples: Tensor
    mode: Tensor | None
    learnt: Tensor | None

    def more_samples(self, data: Any, count: int) -> Solution:
        # Samples need no mode, and so no offset.
        setup, prior = self._prepare(self._seen(data), {"origin": (None, [])}, n_samples=count)
        centres = setup.prior_draws(self.prior_std, len(self.samples))
        return _solve(setup, prior, centres, key=(self.job.seed, len(self.samples)))

    def more_data(
        self, new: Any, seen: Any, sample_weight: Any, shift: Tensor | None
    ) -> tuple[Setup, Solution, FitRecord]:
        """Condition each sample on the new rows, as if it were a draw of the prior.

        The old rows get the targets that the sample fits already, which makes the system's answer
        z + S G'(G S G' + noise)^-1 (e - G z) for the new rows' G and the old covariance S. For real
        targets the `shift` is the next column, conditioned with the network's errors as e.
        """
        job, fit, last = self.job, self.fit, self.fit.history[-1]
        added = open_shared(new, job.network.module, job.budget.group, self.layout)
        source = ChainedSource(self._seen(seen), added)
        weight = source.joined_weights(fit.row_weights, read_weights(sample_weight, added.n_rows))
        free = {"solver": "auto", "tolerance": None} if fit.provenance.automatic else {}
        parts = {} if self.learnt is None else job.network.unflatten(self.learnt)
        origin = self.learnt, [name for name, values in parts.items() if values.any()]
        setup, prior = self._prepare(source, {"origin": origin}, weight, **free)
        start = None if self.mode is None else self.mode / self.prior_std
        columns, separate = [self.samples / self.prior_std], job.likelihood.classifies
        if not separate:
            shift = torch.zeros_like(self.prior_std) if shift is None else shift
            columns += [x[None] for x in (shift / self.prior_std, start) if x is not None]
        found = _solve(
            setup,
            prior,
            torch.cat(columns),
            key=(job.seed, "update", source.n_examples),
            mode_start=start if separate else None,
            first_new=len(source.first),
            known_dimension=last.effective_dimension,
            shifts=not separate,
        )
        found = found if start is not None else replace(found, mode=None)
        job.budget.carry_over(last.passes, last.seconds)
        this = summary(found, setup, last.prior_precision, last.noise_std)
        error = math.hypot(this.effective_dimension_error, last.effective_dimension_error)
        fit = replace(
            fit,
            history=[*fit.history, replace(this, effective_dimension_error=error)],
            converged=fit.converged and found.outcome.shortfall is None,
            provenance=replace(setup.provenance(), ways=fit.provenance.ways),
            row_weights=source.row_weights,
            seen=setup.data.seen(),
        )
        return setup, found, fit

    def linear_model(self, data: Any) -> LinearModel:
        """Return the linear model on the fit's own data. Without a `mode`, solve for it."""
        if self.job.likelihood.is_large:
            raise ValueError(
                "Leave-one-out and the evidence need the exact curvature of every output, which a "
                "language model has too many of. Score held-out text with linlap.evaluate."
            )
        mode, outcome, count = self.mode, Outcome(None, 0, 0, 0), probe_count(*self.samples.shape)
        settled: dict[str, Any] = {} if mode is None else {"origin": (self.learnt, [])}
        setup, prior = self._prepare(
            self._seen(data), settled, n_samples=count, mixed_precision=False
        )
        zero, seed = torch.zeros_like(self.prior_std), self.job.seed
        if mode is None:  # with the fewest samples that a solve takes
            few = setup.with_options(n_samples=2, mixed_precision=self.job.mixed_precision)
            centres, start = few.prior_draws(zero), zero if self.job.likelihood.classifies else None
            centres = torch.cat([centres, zero[None]]) if start is None else centres
            found = _solve(few, prior, centres, key=(seed, "mode"), mode_start=start)
            mode, outcome = offsets(found)[1], found.outcome
        assert mode is not None
        operator = setup.operator(prior, zero.repeat(count, 1), True, key=(seed, "probes"))
        return LinearModel(operator, setup.method, mode, self.samples, outcome)

    def _seen(self, data: Any) -> Source:
        source = open_shared(data, self.job.network.module, self.job.budget.group, self.layout)
        weight, n_examples = self.fit.row_weights, self.fit.provenance.n_examples
        rows = source.n_rows if weight is None else len(weight)
        if (source.n_examples, source.n_rows) != (n_examples, rows):
            raise ValueError(
                f"The posterior was fitted on {n_examples:,} examples out of {rows:,} rows, and "
                f"this data has {source.n_examples:,} out of {source.n_rows:,}. Pass the same "
                "training data, in the form that the fit had."
            )
        return source

    def _prepare(
        self, source: Source, settled: dict[str, Any], weight: Tensor | None = None, **options: Any
    ) -> tuple[Setup, Prior]:
        """Prepare data that is the fit's own, or a chain that begins with that."""
        how, scale = self.fit.provenance, self.prior_std
        settled = settled | {"class weight divisor": 1.0, "noise by example": how.noise_by_example}
        job = replace(self.job, settled=settled, **options)
        opened = open_training_set(job, source, self.fit.row_weights if weight is None else weight)
        batches = len(source.first) if isinstance(source, ChainedSource) else None
        then = {key: x for key, x in (("data", how.data), ("zeros", how.zeros)) if x is not None}
        if differences(then, {key: opened.fingerprint(key, batches=batches) for key in then}):
            raise ValueError(
                "This is not the data that the posterior was fitted on. Pass the same training "
                "data, with the same transform and, if it had weights, in the same order."
            )
        setup = prepare(job, opened)
        data = setup.data
        noise = data.totals.curvature.new_tensor(job.likelihood.noise_level).square().reshape(-1)
        curvature = diagonal.estimate(data, noise.to(scale), job.seed, rough=True)
        return setup, Prior(scale, noise, output_variance(data, curvature, scale, noise))


def _solve(setup: Setup, prior: Prior, centres: Tensor, **fields: Any) -> Solution:
    operator = setup.operator(prior, centres, **fields)
    found = solve(setup.problem(operator), setup.job.budget)
    # A budget may run out before a softmax's mode has had its first step.
    return found if found.mode is not None else replace(found, mode=operator.mode_start)
