"""Further solves at a posterior's own prior and noise: more samples, more data, and its mode."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from linlap.arrays import Layout
from linlap.data.chaining import ChainedSource
from linlap.data.sources import Source
from linlap.data.weights import read_weights
from linlap.laplace.ggn import cost
from linlap.laplace.ggn.operator import GGNOperator
from linlap.laplace.inference import posing, preparation
from linlap.laplace.inference.linear_model import LinearModel
from linlap.laplace.inference.mackay import Round, summary
from linlap.laplace.inference.posing import Provenance
from linlap.laplace.model import diagonal
from linlap.laplace.model.distributed import open_shared
from linlap.laplace.model.offset import find_offset
from linlap.laplace.model.prior import output_variance
from linlap.laplace.model.statistics import survey
from linlap.laplace.model.training_set import TrainingSet
from linlap.laplace.predictive.fitted_rule import FittedRule
from linlap.likelihoods import Likelihood
from linlap.network.network import Network
from linlap.solvers.determinant import probe_count
from linlap.solvers.registry import Method
from linlap.solvers.resources import Resources
from linlap.solvers.solve import Options, Outcome, Problem, Solution, solve

_FEWEST_SAMPLES = 2  # that a solve takes, where only its mode is wanted


@dataclass(frozen=True)
class Update:
    """The posterior of all the data."""

    data: TrainingSet
    samples: Tensor
    mode: Tensor | None
    shift: Tensor | None
    summary: Round
    provenance: Provenance
    outcome: Outcome


@dataclass(frozen=True)
class Continuation:
    """What a further solve needs of a posterior."""

    network: Network
    likelihood: Likelihood
    prior_std: Tensor
    samples: Tensor
    learnt: Tensor | None  # the linear model's origin
    row_weights: Tensor | None  # of the training data
    layout: Layout
    how: Provenance
    resources: Resources

    def more_samples(self, data: Any, count: int) -> tuple[Tensor, Outcome]:
        examples = self._open(self._seen(data), self.row_weights, None)
        how, first = self.how, len(self.samples)
        method = cost.choose(examples, how.solver, how.tolerance, count, self.resources)
        centres = posing.prior_draws(self.prior_std, count, how.seed, first)
        samples, _, found = self._solve(examples, method, centres, key=(how.seed, first))
        return samples, found.outcome

    def more_data(
        self, new: Any, seen: Any, sample_weight: Any, fitted: FittedRule, last: Round
    ) -> Update:
        """Condition each sample on the new rows, as if it were a draw of the prior.

        The old rows get the targets that the sample fits already, which makes the system's answer
        z + S G'(G S G' + noise)^-1 (e - G z) for the new rows' G and the old covariance S.
        For real targets the shift is conditioned in the same way, with the network's errors as e.
        """
        module, group, count = self.network.module, self.resources.group, len(self.samples)
        source = ChainedSource(self._seen(seen), open_shared(new, module, group, self.layout))
        weights = source.joined_weights(
            self.row_weights, read_weights(sample_weight, source.second.n_rows)
        )
        examples = self._open(source, weights, source.first)
        solver, tolerance = self.how.solver, None if self.how.automatic else self.how.tolerance
        method = cost.choose(
            examples, solver if tolerance else "auto", tolerance, count, self.resources
        )
        how = replace(
            self.how,
            solver=method.name,
            tolerance=method.tolerance,
            n_examples=examples.n_examples,
            data=examples.fingerprint(),
            zeros=examples.fingerprint("zeros"),
        )
        start = None if fitted.mode is None else fitted.mode / self.prior_std
        columns, separate = [self.samples / self.prior_std], examples.likelihood.classifies
        if not separate:
            shift = torch.zeros_like(self.prior_std) if fitted.shift is None else fitted.shift
            columns += [x[None] for x in (shift / self.prior_std, start) if x is not None]
        samples, mode, found = self._solve(
            examples,
            method,
            torch.cat(columns),
            key=(how.seed, "update", how.n_examples),
            mode_start=start if separate else None,
            first_new=len(source.first),
            known_dimension=last.effective_dimension,
            shifts=not separate,
        )
        shifted = (
            None if separate else group.copy((found.answers[count] * self.prior_std).to(samples))
        )
        if start is None:
            mode, found = None, replace(found, mode=None)
        self.resources.budget.carry_over(last.passes, last.seconds)
        this = summary(found, examples, last.prior_precision, last.noise_std, self.resources.budget)
        error = math.hypot(this.effective_dimension_error, last.effective_dimension_error)
        this = replace(this, effective_dimension_error=error)
        return Update(examples, samples, mode, shifted, this, how, found.outcome)

    def linear_model(self, data: Any, mode: Tensor | None) -> LinearModel:
        """Return the linear model on the fit's own data. Without a `mode`, solve for it."""
        if self.likelihood.is_large:
            raise ValueError(
                "Leave-one-out and the evidence need the exact curvature of every output, which a "
                "language model has too many of. Score held-out text with linlap.evaluate."
            )
        examples, how = self._open(self._seen(data), self.row_weights, None), self.how
        examples.learnt = find_offset(examples)[0] if mode is None else self.learnt
        examples.noise_by_example = how.noise_by_example
        count = probe_count(*self.samples.shape)
        solver, tolerance, outcome = how.solver, how.tolerance, None
        if mode is None:
            mode, outcome = self._mode(
                examples, cost.choose(examples, solver, tolerance, _FEWEST_SAMPLES, self.resources)
            )
        method = cost.choose(examples, solver, tolerance, count, self.resources)
        # Half of what is left, as in a fit.
        spare = max(0.0, self.resources.allowed_bytes() - method.memory) / 2
        centres = self.prior_std.new_zeros(count, len(self.prior_std))
        operator = self._pose(
            examples, method, False, centres, spare_bytes=spare, key=(how.seed, "probes")
        )
        return LinearModel(operator, method, mode, self.samples, outcome)

    def _mode(self, data: TrainingSet, method: Method) -> tuple[Tensor, Outcome]:
        centres = posing.prior_draws(self.prior_std, _FEWEST_SAMPLES, self.how.seed)
        zero, separate = torch.zeros_like(self.prior_std), data.likelihood.classifies
        _, mode, found = self._solve(
            data,
            method,
            centres if separate else torch.cat([centres, zero[None]]),
            key=(self.how.seed, "mode"),
            mode_start=zero if separate else None,
        )
        assert mode is not None
        return mode, found.outcome

    def _seen(self, data: Any) -> Source:
        source = open_shared(data, self.network.module, self.resources.group, self.layout)
        if source.n_examples != self.how.n_examples:
            raise ValueError(
                f"The posterior was fitted on {self.how.n_examples:,} examples, and this data has "
                f"{source.n_examples:,}. Pass the same training data."
            )
        if self.row_weights is not None and len(self.row_weights) != source.n_rows:
            raise ValueError(
                f"The posterior holds weights for {len(self.row_weights):,} rows, and this data "
                f"has {source.n_rows:,}. Pass the training data in the form that the fit had."
            )
        return source

    def _open(self, source: Source, weights: Tensor | None, seen: Source | None) -> TrainingSet:
        """Open and survey data that is the fit's own, or that begins with `seen`, which is."""
        examples = preparation.open_training_set(
            self.network,
            source,
            self.likelihood,
            list(self.network.weights),
            group=self.resources.group,
            row_weights=weights,
            progress=self.resources.limits.progress,
        )
        batches = len(seen) if seen else None
        known = {"data": self.how.data, "zeros": self.how.zeros}
        if any(
            x not in (None, examples.fingerprint(key, batches=batches)) for key, x in known.items()
        ):
            raise ValueError(
                "This is not the data that the posterior was fitted on. Pass the same training "
                "data, with the same transform and, if it had weights, in the same order."
            )
        examples.learnt = None if seen is None else self.learnt  # more samples need no mode
        examples.totals = survey(examples)
        return examples

    def _pose(
        self, data: TrainingSet, method: Method, may_round: bool, centres: Tensor, **fields: Any
    ) -> GGNOperator:
        level = data.totals.curvature.new_tensor(self.likelihood.noise_level)
        noise, scale = level.square().reshape(-1), self.prior_std
        curvature = diagonal.estimate(data, noise.to(scale), self.how.seed, rough=True)
        prior = scale, noise, output_variance(data, curvature, scale, noise)
        return posing.pose(data, method, may_round, centres, *prior, **fields)

    def _solve(
        self, data: TrainingSet, method: Method, centres: Tensor, **fields: Any
    ) -> tuple[Tensor, Tensor | None, Solution]:
        """Return the samples and any mode, as offsets of the weights, and all that was found."""
        operator = self._pose(data, method, self.how.mixed_precision, centres, **fields)
        found = solve(Problem(operator), Options(method, self.resources.budget))
        mode = operator.mode_start if found.mode is None else found.mode
        samples = posing.offsets(found.answers[: operator.n_samples], operator)
        return samples, None if mode is None else posing.offsets(mode, operator), found
