"""The posterior of a Gaussian process: predictions, updates and its file."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from linlap.acquisition import acquire
from linlap.arrays import Columns, is_table
from linlap.data.pools import read_pool
from linlap.files import migrations
from linlap.gp import evidence, inputs
from linlap.gp.conditioning import Model, Representers, Settings, condition
from linlap.gp.matrix import cross, sparse_cross
from linlap.gp.prior import PriorFunctions
from linlap.gp.variance import SubspaceVariance, Variance, dense_variance
from linlap.kernels import Kernel, names
from linlap.kernels.base import as_kernel, tiled
from linlap.likelihoods import Gaussian
from linlap.metrics import Score
from linlap.prediction import Prediction
from linlap.runtime import seeding, transforms
from linlap.runtime.devices import check_room, working_device
from linlap.runtime.precision import TINY, isolated, unrounded
from linlap.solvers.budget import Budget
from linlap.solvers.interface import Solver
from linlap.solvers.preconditioning import noisy_factor
from linlap.solvers.registry import SOLVERS

_PREDICTION_COPIES = 4  # of the samples, while `predict` joins, scales and orders them


class Posterior:
    """A mean and samples that can be evaluated anywhere. `gp.fit` and `gp.load` make one."""

    def __init__(
        self, model: Model, settings: Settings, solution: Representers, factor: Tensor | None = None
    ) -> None:
        self.notes: dict[str, Any] = {}  # the user's own JSON, saved with the posterior
        self._model, self._settings, self._solution = model, settings, solution
        self._x = model.x.to(solution.weights.dtype)
        sizes = (settings.n_samples, settings.n_samples + len(model.mean))
        self._draws, self._means, self._probes = solution.weights.tensor_split(sizes)
        self._variance: Variance | None = None
        self._is_factorised = SOLVERS.get(solution.solver, Solver).FACTORISES  # for exact variances
        if factor is not None:
            self._variance = partial(dense_variance, model.prior.kernel, self._x, factor)

    def __repr__(self) -> str:
        return (
            f"Posterior({len(self._x):,} points, {self.n_samples} samples, solver "
            f"{self.solver!r}, converged={self.converged})"
        )

    @property
    def kernel(self) -> Kernel:
        """The kernel, with the hyper-parameters that were learnt filled in."""
        return self._model.prior.kernel

    @property
    def noise_std(self) -> float:
        """The noise at new points. If points or outputs have their own, the root mean square."""
        return self._level * self._model.typical_unit

    @property
    def output_noise_std(self) -> Tensor:
        """Each output's noise at new points, (outputs,)."""
        units = self._model.units
        return self._level * (torch.ones_like(self._model.mean) if units is None else units)

    @property
    def output_scales(self) -> Tensor:
        """Each output's prior covariance is `kernel` times the square of its entry, (outputs,)."""
        scales = self._model.scales
        return torch.ones_like(self._model.mean) if scales is None else scales.clone()

    @property
    def _level(self) -> float:
        level = self._model.noise_std
        return float(level.square().mean().sqrt()) if isinstance(level, Tensor) else level

    @property
    def n_samples(self) -> int:
        """How many functions were drawn from the posterior, as `gp.fit` was told."""
        return self._settings.n_samples

    @property
    def solver(self) -> str:
        """The name of the solver that was used, also if `"auto"` chose it."""
        return self._solution.solver

    @property
    def converged(self) -> bool:
        """Whether the solve reached its tolerance before its budget ran out."""
        return self._solution.shortfall is None

    @property
    def error(self) -> float:
        """The solve's estimate of its relative error; infinite if it stopped in its first pass."""
        return self._solution.error

    @property
    def passes(self) -> float:
        """How many times the last solve went over the kernel's matrix."""
        return self._solution.passes

    @property
    def representer_weights(self) -> Tensor:
        """(K + noise)^-1 (y - prior mean), shaped like y: the mean is kernel(x, inputs) @ these."""
        return self._means.T.reshape(self._model.y.shape).clone()

    def predict(self, x: Any) -> Prediction:
        """Return the mean and the samples. They are differentiable in inputs that require it.

        >>> posterior = linlap.gp.fit(linlap.kernels.RBF(1.0, 1.0), [0.0], [1.0], noise_std=0.1)
        >>> [round(value, 2) for value in posterior.predict([0.0, 9.0]).variance.tolist()]
        [0.01, 1.0]
        """
        if isinstance(x, Tensor) and transforms.is_transformed(x):
            return Prediction.transformed(self.predict, x)
        x = self._points(x)
        each = _PREDICTION_COPIES * self._x.itemsize * self.n_samples * len(self._means)
        remedy = "Predict fewer points at a time, or call mean."
        check_room(len(x), each, self._x.device, "points' samples", remedy)
        shared = self._model.units is None
        with torch.device("cpu"):  # the default device may have no float64
            noise = Gaussian(self.noise_std if shared else self.output_noise_std.tolist(), shared)
        with unrounded(self._x.device):
            return Prediction.joined([self._predict(part, noise) for part in x.split(1024)])

    def mean(self, x: Any) -> Tensor:
        """Return `predict(x).mean`, without the work of the samples and the variances."""
        if isinstance(x, Tensor) and transforms.is_transformed(x):
            return transforms.by_example(lambda plain: [self.mean(plain)], x)[0]
        x = self._points(x)
        with unrounded(self._x.device):
            means = sparse_cross(self.kernel, self._means, self._x, x.to(self._x)).T
        means = means + self._model.mean
        return means.reshape(len(x), *self._model.y.shape[1:]).to(x.dtype)

    def acquire(self, pool: Any, n: int, *, progress: bool = True) -> Tensor:
        """Return the indices of the `n` points in `pool` that are worth labelling together.

        >>> posterior = linlap.gp.fit(linlap.kernels.RBF(1.0, 1.0), [0.0], [1.0], noise_std=0.1)
        >>> posterior.acquire([0.1, 5.0, 5.0, -1.0], 2)
        tensor([1, 3])
        """

        def read(part: Any) -> Any:
            return self._points(part) if is_table(part) else part

        if isinstance(pool, Iterator) or (isinstance(pool, list) and any(map(is_table, pool))):
            pool = map(read, pool)
        return acquire(self.predict, read_pool(read(pool)), n, progress)

    def log_evidence(
        self,
        *,
        max_passes: float | None = None,
        max_minutes: float | None = None,
        progress: bool = True,
    ) -> Score:
        """Return the log marginal likelihood of the training targets, in nats.

        Of two kernels on the same data, the one with the higher value explains it better. The
        value is exact after the "exact" solver, and is otherwise estimated from random probes.
        Each process that makes this call works alone.

        Args:
            max_passes: Stop, with a warning, after this many passes over the kernel's matrix.
            max_minutes: Stop, with a warning, after this long.
            progress: Whether to show a progress bar.

        Returns:
            A float. Its `error` is the standard error, which includes what the solves have left.

        >>> posterior = linlap.gp.fit(linlap.kernels.RBF(1.0, 0.6), [0.0], [1.0], noise_std=0.8)
        >>> print(posterior.log_evidence())
        -1.4189 +- 0.0000
        """
        budget = Budget(self._x.device, max_passes, max_minutes, progress=progress)
        with isolated(budget.device), torch.no_grad():
            value, found = evidence.log_evidence(
                self._model, self._settings, self._solution, self._means, self.output_scales, budget
            )
        found.warn()
        return value

    def _points(self, x: Any) -> Tensor:
        return inputs.as_points(x, self._x, self._model.x_columns)

    def _predict(self, points: Tensor, noise: Gaussian) -> Prediction:
        prior, count, x = self._model.prior, self.n_samples, points.to(self._x)
        shape, scales = (len(x), *self._model.y.shape[1:]), self.output_scales.to(points.dtype)
        weights = self._solution.weights[: count + len(self._means)]
        values = sparse_cross(self.kernel, weights, self._x, x)
        deviations, known = values[:count] + prior(x), None
        if prior.approximate or self._is_factorised:
            variance = self._variance_function()(x).clamp(min=TINY)
            known = (variance.to(scales)[:, None] * scales.square()).reshape(shape)
            if prior.approximate:
                deviations = deviations * (variance / (deviations.square().mean(0) + TINY)).sqrt()
        mean = (values[count:].T + self._model.mean).to(scales).reshape(shape)
        deviations = self._for_each_output(deviations.to(scales)) * scales
        return Prediction(
            mean,
            deviations.reshape(-1, *shape),
            noise,
            known_variance=known,
            columns=self._model.y_columns,
        )

    def _variance_function(self) -> Variance:
        if self._variance is None:
            kernel, x, noise = self.kernel, self._x, self._solution.noise
            with torch.inference_mode(False), torch.no_grad():
                if self._is_factorised:
                    factor = noisy_factor(tiled(kernel, x, x), noise)
                    self._variance = partial(dense_variance, kernel, x, factor)
                else:
                    self._variance = SubspaceVariance(
                        kernel, x, noise, self._probes, self._settings.seed
                    )
        return self._variance

    def _for_each_output(self, deviations: Tensor) -> Tensor:
        """Outputs share one covariance, so each takes the same draws in another order and sign."""
        outputs = len(self._model.mean)
        signs = seeding.normal((outputs, self.n_samples, 1), deviations, "outputs").sign()
        signs[0] = 1
        return torch.stack([signs[c] * deviations.roll(c, 0) for c in range(outputs)], dim=-1)

    def update(
        self,
        x: Any,
        y: Any,
        *,
        noise_std: Any = None,
        max_passes: float | None = None,
        max_minutes: float | None = None,
        distributed: bool | None = None,
        progress: bool = True,
    ) -> "Posterior":
        """Add points, in place, and return self. The solve starts from the present weights.

        `noise_std` is theirs: a number, or one for each. By default it is the posterior's own.
        Outputs with a noise each keep their proportions, and it is their root mean square.

        >>> posterior = linlap.gp.fit(linlap.kernels.RBF(1.0, 1.0), [0.0], [1.0], noise_std=0.1)
        >>> round(float(posterior.update([9.0], [4.0], noise_std=1.0).mean([9.0])), 2)
        2.0
        """
        old, budget = self._model, Budget(self._x.device, max_passes, max_minutes, None, progress)
        job = ("update", self._settings, self._means[:, :8].tolist())
        with (
            budget.shared(lambda: job, distributed) as group,
            isolated(budget.device),
            torch.no_grad(),
        ):
            x, y = inputs.as_data(x, y, old.x, old.x_columns, old.y_columns)
            x, y, level = inputs.pooled(x, y, inputs.as_noise(noise_std, x), group)
            if y[0].numel() != len(old.mean):
                raise ValueError(
                    f"The training targets have shape {tuple(old.y.shape)}, so these cannot have "
                    f"shape {tuple(y.shape)}. Give the same outputs."
                )
            y = y.to(old.y).reshape(len(y), *old.y.shape[1:])
            model = replace(old, x=torch.cat([old.x, x.to(old.x)]), y=torch.cat([old.y, y]))
            if level is not None or isinstance(old.noise_std, Tensor):
                levels = (
                    (old.noise_std, len(old.x)),
                    (self._level if level is None else level / old.typical_unit, len(x)),
                )
                parts = [
                    torch.as_tensor(v, dtype=y.dtype, device=y.device).expand(n) for v, n in levels
                ]
                model = replace(model, noise_std=torch.cat(parts))
            start = {"weights": self._solution.weights}
            solution, found = condition(model, self._settings, budget, start)
            updated = Posterior(model, self._settings, solution, found.factor)
        found.outcome.warn()
        vars(self).update(vars(updated), notes=self.notes)
        return self

    def save(self, path: str | Path) -> None:
        """Write one safetensors file, which holds the training data too."""
        model = self._model
        record = {
            "kernel": names.describe(self.kernel, model.x),
            "model": vars(model) | {"prior": model.prior.numbers},
            "settings": self._settings,
            "solution": self._solution,
            "notes": self.notes,
        }
        migrations.write(path, "gaussian process", record)


def sample_values(posterior: Posterior, x: Tensor, which: slice) -> Tensor:
    """Return some samples of a lone output, up to a constant: (samples, points)."""
    prior = posterior._model.prior
    if prior.approximate:
        return posterior.predict(x).samples[which]
    x, weights = x.to(posterior._x), posterior._draws[which] + posterior._means
    return cross(prior.kernel, weights, posterior._x, x) + prior(x, which)


def with_columns(posterior: Posterior, x: Columns, y: Columns = None) -> Posterior:
    """Have a posterior that was fitted on a frame's numbers match later frames by these names."""
    posterior._model = replace(posterior._model, x_columns=x, y_columns=y)
    return posterior


def load(path: str | Path, kernel: Any = None, device: torch.device | str = "cpu") -> Posterior:
    """Read a saved posterior. A kernel that holds your own code must be given again.

    >>> linlap.gp.fit(linlap.kernels.RBF(1.0, 1.0), [0.0], [1.0], noise_std=0.5).save("gp")
    >>> linlap.gp.load("gp").noise_std
    0.5
    """
    device = working_device(device)
    with isolated(device), torch.no_grad():
        record = migrations.read(path, "gaussian process", device)
        x, solution = record["model"]["x"], Representers(**record["solution"])
        kernel = names.rebuild(record["kernel"], None if kernel is None else as_kernel(kernel), x)
        prior = PriorFunctions(inputs.checked_kernel(kernel, x), record["model"]["prior"])
        model = Model(**record["model"] | {"prior": prior})
        posterior = Posterior(model, Settings(**record["settings"]), solution)
    posterior.notes = record["notes"]
    return posterior
