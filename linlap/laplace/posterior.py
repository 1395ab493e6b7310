"""The posterior of a network: predictions, more samples and calibration."""

import copy
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from linlap import arrays
from linlap.acquisition import acquire
from linlap.data.pools import is_batched, read_pool
from linlap.data.sources import reads_by_index
from linlap.laplace import serialisation
from linlap.laplace.inference import leave_one_out
from linlap.laplace.inference.job import Job
from linlap.laplace.inference.linear_model import log_evidence
from linlap.laplace.inference.preparation import offsets
from linlap.laplace.inference.record import FitRecord, Round
from linlap.laplace.inference.updating import Continuation
from linlap.laplace.predictive.compression import compress
from linlap.laplace.predictive.fitted_rule import baseline_of, choose
from linlap.laplace.predictive.glm import GLMPredictive
from linlap.laplace.predictive.held_out import calibrate
from linlap.laplace.predictive.module import PosteriorModule
from linlap.likelihoods import Likelihood
from linlap.likelihoods.operators import Operator
from linlap.metrics import Score
from linlap.network.network import Output
from linlap.network.pytree import Inputs, joined
from linlap.prediction import Prediction
from linlap.rule import Rule
from linlap.runtime.precision import isolated
from linlap.solvers.budget import Budget


class Posterior:
    """Samples of a linearised network's weights. `linlap.fit` and `linlap.load` make one."""

    def __init__(self, glm: GLMPredictive, fit: FitRecord, notes: dict[str, Any]) -> None:
        self.temperature, self.spread = glm.temperature, glm.spread
        self.notes = notes  # the user's own JSON, saved with the posterior
        self._glm, self._fit = glm, fit

    def __repr__(self) -> str:
        glm = self._glm
        kept = f" compressed to {len(glm.samples)} directions" if glm.compression else ""
        return (
            f"Posterior({glm.network.size:,} weights, {self.n_samples} samples{kept}, "
            f"effective dimension {self.effective_dimension:,.1f}, converged={self.converged})"
        )

    @property
    def likelihood(self) -> Likelihood:
        return self._glm.likelihood

    @property
    def history(self) -> list[Round]:
        return self._fit.history

    @property
    def converged(self) -> bool:
        return self._fit.converged

    @property
    def prior_precision(self) -> float | dict[str, float]:
        return self.history[-1].prior_precision

    @property
    def noise_std(self) -> float | Tensor | None:
        """The regression noise: a number, or a tensor with one for each output."""
        noise = self.history[-1].noise_std
        return self._glm.samples.new_tensor(noise) if isinstance(noise, tuple) else noise

    @property
    def effective_dimension(self) -> float:
        """The number of directions in weight space that the data determines."""
        return self.history[-1].effective_dimension

    @property
    def n_samples(self) -> int:
        return self._glm.n_samples

    @property
    def solver(self) -> str:
        return self._fit.provenance.solver

    @property
    def ways(self) -> dict[str, str]:
        """For each derivative that the fit took: the way, and why faster ones were refused."""
        return dict(self._fit.provenance.ways)

    @property
    def weight_samples(self) -> dict[str, Tensor]:
        """The samples as offsets from the trained weights, by name: (K, *weight.shape)."""
        self._prior_std("weight_samples")
        return self._glm.network.unflatten(self._glm.samples)

    @property
    def prior_std(self) -> dict[str, Tensor]:
        """The prior's standard deviation of each uncertain weight, by name."""
        return self._glm.network.unflatten(self._prior_std("prior_std"))

    def _prior_std(self, wanted: str) -> Tensor:
        """Return it for a call that needs the full posterior."""
        if self._fit.prior_std is None:
            raise ValueError(
                f"{wanted} needs what compression drops: the samples of all the weights and their "
                "prior. Use the full posterior for that, and then compress it again."
            )
        return self._fit.prior_std

    def predict(
        self, inputs: Inputs, *, approximate: bool | None = None, progress: bool = True
    ) -> Prediction:
        """Return f(x) + J(x) z for each sample z, for a batch of any size, a Dataset or a loader.

        A loader's examples come in its order, or in its data set's if it shuffles.
        If the inputs require gradients, the prediction can be differentiated in them.
        By default a large batch has J(x) z rounded to bfloat16 where that is faster, which moves it
        by about 0.5%. `approximate=False` prevents that, and True takes finite differences.

        >>> x, model = torch.randn(20, 1), nn.Linear(1, 1)
        >>> posterior = linlap.fit(model, (x, x), "regression", noise_std=0.1, progress=False)
        >>> posterior.predict(x[:3]).samples.shape
        torch.Size([64, 3, 1])
        """
        glm = predictive_of(self)
        batches: Iterable[Inputs] = [arrays.as_tensors(inputs, glm.columns.inputs)]
        if is_batched(inputs):
            read = read_pool(inputs, glm.network.module, glm.columns.inputs, in_turn=True)
            total = len(inputs) if reads_by_index(inputs) else None
            batches = tqdm((x for _, x in read), "predicting", total, disable=not progress, delay=1)
        if self.likelihood.is_large:
            batches = [joined(list(batches))]
        parts = [glm.predict(batch, approximate) for batch in batches]
        if not parts:
            raise ValueError("There are no inputs to predict at: the data is empty.")
        return Prediction.joined(parts)

    def acquire(self, pool: Any, n: int, *, progress: bool = True) -> Tensor:
        """Return the indices of the `n` inputs in `pool` that are worth labelling together.

        `pool` is a batch as `predict` takes it, a Dataset, a DataLoader or an iterable of batches.

        >>> x, model = torch.linspace(-1, 1, 9)[:, None], nn.Linear(1, 1)
        >>> posterior = linlap.fit(model, (x, x), "regression", noise_std=0.1, progress=False)
        >>> posterior.acquire(torch.tensor([[0.0], [3.0], [3.0], [-2.0]]), 2)
        tensor([1, 3])
        """
        batches = read_pool(pool, self._glm.network.module, self._glm.columns.inputs)
        return acquire(self._glm.linearise, batches, n, progress)

    def compressed(self, data: Any, directions: int = 0, *, progress: bool = True) -> "Posterior":
        """Return a new posterior that predicts at the cost of a few forward passes.

        Samples of the last layer stand in for those of all the weights, but for `directions`
        combinations of them. They are fitted on at most 1,024 random inputs of `data`, which is
        anything that `predict` or `fit` takes. Calibrate again for conformal sets and intervals.

        >>> x, model = torch.randn(50, 1), nn.Linear(1, 1)
        >>> posterior = linlap.fit(model, (x, x), "regression", noise_std=0.1, progress=False)
        >>> posterior.compressed(x).predict(x[:3]).samples.shape
        torch.Size([64, 3, 1])
        """
        self._prior_std("compressed")
        glm = compress(predictive_of(self), self._fit, data, directions, progress)
        fit = replace(self._fit, prior_std=None, row_weights=None, history=list(self.history))
        return Posterior(glm, fit, copy.deepcopy(self.notes))

    def module(self, example: Inputs = None, *, directions: int | None = None) -> PosteriorModule:
        """Return the network and its uncertainty as one nn.Module, to serve or to export.

        `example` is a batch that shows the inputs' shape, if that is not the fit's. With
        `directions` it is `compressed(example, directions).module(example)`.

        >>> x, model = torch.randn(20, 1), nn.Linear(1, 1)
        >>> posterior = linlap.fit(model, (x, x), "regression", noise_std=0.1, progress=False)
        >>> list(posterior.module()(x))
        ['mean', 'variance', 'total_variance']
        """
        if directions is None:
            return PosteriorModule(predictive_of(self), example)
        if example is None:
            raise ValueError(
                "Compression needs inputs: call posterior.module(inputs, directions=0)."
            )
        return self.compressed(example, directions).module(example)

    def add_samples(
        self,
        data: Any,
        n_samples: int,
        *,
        max_passes: float | None = None,
        max_minutes: float | None = None,
        distributed: bool | None = None,
        progress: bool = True,
    ) -> "Posterior":
        """Draw more samples at the tuned precision, from the training data, and return self.

        >>> data = (torch.randn(20, 1),) * 2
        >>> posterior = linlap.fit(nn.Linear(1, 1), data, "regression", noise_std=1, progress=False)
        >>> posterior.add_samples(data, 16, progress=False).n_samples
        80
        """
        limits = max_passes, max_minutes, None, progress
        with self._continuing(limits, distributed, "add_samples", n_samples) as further:
            found = further.more_samples(data, n_samples)
            samples = offsets(found)[0]
        found.outcome.warn()
        old = self._glm
        vectors = old.fitted.vectors(torch.cat([old.samples, samples]))
        # The conformal scores were those of other predictions.
        tuned = old.calibration and replace(old.calibration, scores=None)
        self._glm = replace(old, vectors=vectors, calibration=tuned)
        self._fit = replace(self._fit, converged=self.converged and found.outcome.shortfall is None)
        return self

    def update(
        self,
        new_data: Any,
        *,
        seen: Any,
        sample_weight: Any = None,
        max_passes: float | None = None,
        max_minutes: float | None = None,
        distributed: bool | None = None,
        progress: bool = True,
    ) -> "Posterior":
        """Condition on more data, in place, starting from the present samples, and return self.

        `seen` is all the data so far, and `sample_weight` is for the new. A regression's `centre`,
        samples and intervals move to what was observed. The network and so `mean`, the prior and
        the noise stay as they are. What `calibrate` found is dropped.

        >>> x, model = torch.linspace(-1, 1, 9)[:, None], nn.Linear(1, 1)
        >>> posterior = linlap.fit(model, (x, x), "regression", noise_std=0.1, progress=False)
        >>> _ = posterior.update((x + 5, x + 5), seen=(x, x), progress=False)
        >>> round(float(posterior.predict(torch.tensor([[5.0]])).centre))
        5
        """
        limits, old = (max_passes, max_minutes, None, progress), self._glm.fitted
        with self._continuing(limits, distributed, "update") as further:
            setup, found, fit = further.more_data(new_data, seen, sample_weight, old.shift)
            answers, mode = offsets(found)
            samples, gamma = answers[: self.n_samples], fit.history[-1].effective_dimension
            fitted = replace(old, mode=mode, baseline=baseline_of(setup.data, Rule()))
            if old.rule != Rule():
                fitted = choose(setup.data, samples, mode, gamma, setup.job.seed)
        found.outcome.warn()
        if not self.likelihood.classifies:
            fitted = replace(fitted, shift=answers[self.n_samples].clone())
        self.temperature, self.spread, self._fit = fitted.temperature, 1.0, fit
        self._glm = replace(
            self._glm, vectors=fitted.vectors(samples), fitted=fitted, calibration=None
        )
        return self

    def leave_one_out(self, training_data: Any, *, progress: bool = True) -> Prediction:
        """Predict each training example as if the linear model had not seen it.

        The examples with the lowest `log_prob` of their own targets are the likeliest to be wrong.
        This is no estimate of the test error, since the network's features have seen every
        example. After the "exact" solver it uses the exact covariance. After any other it uses the
        samples, and warns of examples for which they are too few. A fit with a fixed
        `prior_precision` first solves for its mode. Each process that makes this call works alone.

        Args:
            training_data: The data of the fit, with that of any `update` after it.
            progress: Whether to show progress bars.

        Returns:
            The linear model's predictions in the data's order, under the predictive rule that the
            fit chose for its training data. `calibrate` does not change them.

        Raises:
            ValueError: For other data, a compressed posterior, an operator or a language model.

        >>> x, model = torch.linspace(-1, 1, 20)[:, None], nn.Linear(1, 1)
        >>> y = x.index_fill(0, torch.tensor([7]), 3.0)
        >>> posterior = linlap.fit(model, (x, y), "regression", noise_std=0.5, progress=False)
        >>> posterior.leave_one_out((x, y), progress=False).log_prob(y).argmin()
        tensor(7)
        """
        with self._continuing((None, None, None, progress), False, "leave_one_out") as further:
            model = further.linear_model(training_data)
            found, doubts = leave_one_out.leave_one_out(model, self.converged)
        model.outcome.warn()
        for doubt in doubts:
            warnings.warn(doubt, stacklevel=2)
        fitted = self._glm.fitted
        rule = fitted.baseline.rule if fitted.baseline else fitted.rule
        rule = Rule() if self.likelihood.has_noise else rule  # for which the result is exact
        return replace(found, rule=rule, columns=self._glm.columns.targets).to(
            self._glm.network.model_device
        )

    def log_evidence(
        self,
        training_data: Any,
        *,
        max_passes: float | None = None,
        max_minutes: float | None = None,
        progress: bool = True,
    ) -> Score:
        """Return the log marginal likelihood of the training targets, in nats.

        It is the linear model's evidence at this posterior's prior and noise, and not the
        network's. Unless the likelihood is Gaussian it is Laplace's approximation, with the
        curvature at the network's outputs. It is computed densely after the "exact" solver, and is
        otherwise estimated from random probes. Each process that makes this call works alone.

        Args:
            training_data: The data of the fit, with that of any `update` after it.
            max_passes: Stop, with a warning, after this many passes over the data.
            max_minutes: Stop, with a warning, after this long.
            progress: Whether to show progress bars.

        Returns:
            A float. Its `error` is the standard error, which includes what the solves have left.

        Raises:
            ValueError: For other data, a compressed posterior or a language model.

        >>> data, model = (torch.linspace(-1, 1, 20)[:, None],) * 2, nn.Linear(1, 1)
        >>> fits = [linlap.fit(model, data, "regression", noise_std=s) for s in (0.1, 1.0)]
        >>> fits[0].log_evidence(data) > fits[1].log_evidence(data)
        True
        """
        limits = max_passes, max_minutes, None, progress
        with self._continuing(limits, False, "log_evidence") as further:
            model = further.linear_model(training_data)
            value, found = log_evidence(model, further.job.budget)
        model.outcome.warn()
        found.warn()
        return value

    @contextmanager
    def _continuing(
        self, limits: tuple[Any, ...], distributed: bool | None, *call: Any
    ) -> Iterator[Continuation]:
        glm, how, prior_std = predictive_of(self), self._fit.provenance, self._prior_std(call[0])
        network, budget = glm.network, Budget(glm.network.device, *limits)
        options = self.n_samples, how.solver, how.tolerance, how.mixed_precision, how.seed
        job = Job(network, glm.likelihood, budget, list(network.weights), *options)
        vectors = prior_std, glm.samples, glm.fitted.mode, glm.fitted.learnt
        with budget.shared(lambda: (glm.identity(), call), distributed), isolated(network.device):
            yield Continuation(job, self._fit, glm.columns, *vectors)

    def calibrate(
        self,
        validation_data: Any,
        objective: str = "nll",
        progress: bool = True,
        *,
        distributed: bool | None = None,
    ) -> "Posterior":
        """Tune the temperature and the predictive rule on held-out data, and return self.

        A random half of the examples does the tuning. The other half sets the thresholds of
        `Prediction.unfamiliar`, `accepted`, `sets` and conformal intervals.

        Args:
            validation_data: Examples that training has not seen, in any form that `fit` takes, or
                inputs alone, as `predict` takes them. Inputs alone soften a classifier to the error
                that is estimated at them, and prepare `unfamiliar`. Other decisions need labels.
            objective: With labels, "nll", or "joint" for the best joint score at which the NLL
                stays below the plain network's.
            progress: Whether to show progress bars.
            distributed: As for `fit`.

        Raises:
            ValueError: If the examples overlap the fit's data by more than chance.
            MemoryError: If their samples would not fit in memory.

        >>> x, model = torch.randn(200, 2), nn.Linear(2, 3)
        >>> posterior = linlap.fit(model, (x[:100], model(x[:100]).argmax(1)), "classification")
        >>> posterior.calibrate(x[100:]).predict(100 * x[:2]).unfamiliar()
        tensor([True, True])
        """
        glm = calibrate(
            predictive_of(self), self._fit.seen, validation_data, objective, progress, distributed
        )
        self._glm, self.temperature, self.spread = glm, glm.temperature, glm.spread
        return self

    def save(self, path: str | Path) -> None:
        """Write one safetensors file. Of the network's own weights it holds only the last ones."""
        serialisation.write(path, predictive_of(self), self._fit, self.notes)


def predictive_of(posterior: Posterior) -> GLMPredictive:
    """Return what the posterior predicts with now. No later change to it reaches this value."""
    return replace(posterior._glm, temperature=posterior.temperature, spread=posterior.spread)


def load(
    path: str | Path, model: nn.Module, operator: Operator | None = None, *, output: Output = None
) -> Posterior:
    """Read a saved posterior, for a model that holds the weights it was fitted to.

    A likelihood's `operator` is needed again only for what concerns the measurements. `output`
    is needed again if it was a function.

    >>> x, model = torch.randn(20, 1), nn.Linear(1, 1)
    >>> linlap.fit(model, (x, x), "regression", noise_std=0.5, progress=False).save("posterior")
    >>> linlap.load("posterior", model).noise_std
    0.5
    """
    return Posterior(*serialisation.read(path, model, operator, output))
