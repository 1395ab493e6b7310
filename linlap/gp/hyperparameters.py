"""Hyper-parameters by the evidence: exact for few points, and Vecchia's for many."""

import math
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from scipy.optimize import OptimizeResult, minimize
from torch import Tensor
from tqdm.auto import tqdm

from linlap.gp.approximation import conditioning_sets, groups_at_once, last_conditionals
from linlap.gp.inputs import precision_shares
from linlap.kernels.base import Kernel
from linlap.runtime import seeding
from linlap.runtime.processes import ALONE, ProcessGroup
from linlap.solvers.budget import ConvergenceWarning
from linlap.solvers.preconditioning import cholesky

# This process's parts of -log p(y) / n, for a kernel and one noise_std or each point's, and y.
# With each comes its part of every output's y'(K + noise)^-1 y / n.
Parts = Iterator[tuple[Tensor, Tensor]]
Loss = Callable[[Kernel, Tensor, Tensor], Parts]

EXACT_UP_TO = 1000  # points, at which Cholesky costs what Vecchia's terms do
_TERMS = 4096  # of Vecchia's loss, which fix a hyper-parameter to a few percent
_TRIAL = 384  # terms, for comparing the starts
_NEIGHBOURS = 32  # in each term; the cost grows with their cube
_FIRST_NOISE = 0.3  # of the targets' size, which leaves most of them for the kernel to explain
# Logarithms by which the starts shorten the length-scales. From ones that are too long, the
# search ends by calling everything noise.
_SHRINKAGES = (0, 2, 4)
_SETTLED = 0.01  # nats, over all the terms
_RANGE = math.log(1e4)  # how far a hyper-parameter may go, either way, from its first guess
# Of the columns' log length-scales around their mean. Left free, those of a small, wide table fit
# the noise. The tails let the few columns that matter stand out.
_LENGTH_SPREAD, _LENGTH_DOF = 0.3, 3
_TALL = 15  # points for each column, from which that prior fades out
_AT_BOUND = 0.5  # in a logarithm: the search slows down before it gets there
_NEGLIGIBLE_NOISE = 1e-3  # of the targets' deviation, so that its bound does no harm
_FEWEST_FOR_UNITS = 3  # points; fewer, less their average, cannot tell a unit from chance
# Of the standardised outputs' mean misfit, added to each. Without it an output free of noise has
# the others interpolated. With it, none counts as more than some 30 times quieter than the rest.
_LEAST_MISFIT = 1e-3
_JITTER = 1e-10  # of the prior variance, as the solve has too
_TRIAL_STEPS, _ROUGH_STEPS, _MAX_STEPS = 20, 15, 200  # only the last search must settle


@dataclass(frozen=True)
class Learnt:
    kernel: Kernel
    noise_std: Any
    settled: bool = True
    units: Tensor | None = None  # each output's noise, in multiples of `noise_std`
    scales: Tensor | None = None  # each output's prior deviation, in multiples of the kernel's
    # Whether the last hyper-parameter, the noise if there is one, ended at its lower bound.
    is_quietest: bool = False


def learn(
    kernel: Kernel,
    x: Tensor,
    y: Tensor,
    noise_std: Tensor | float | None,
    seed: int,
    progress: bool,
    group: ProcessGroup = ALONE,
    apart: bool = False,
) -> Learnt:
    """Fill in what is left as None. `y` is (points, outputs), less its prior mean.

    With `apart` and a noise to learn, outputs that differ in size get a unit each.
    """
    size = float((precision_shares(noise_std, y) @ y.square()).mean().sqrt()) or 1.0
    order = torch.randperm(len(x), generator=seeding.generator(seed, "learning"), device="cpu")
    x, y = x[order], y[order]
    if noise_std is not None and not kernel.unknowns(x[:_TERMS].double(), size):
        return Learnt(kernel, noise_std)
    levels = noise_std[order] if isinstance(noise_std, Tensor) else noise_std
    with tqdm(
        desc="learning the kernel", disable=not (progress and group.leads), delay=1, leave=False
    ) as bar:
        search = _Search(kernel, x, y, levels, size, group, bar)
        learnt = search.shared()
        if apart and noise_std is None and search.outputs_differ(learnt):
            learnt = search.in_own_units()
    if not learnt.settled:
        warnings.warn(
            f"The hyper-parameters had not settled after {_MAX_STEPS} steps. The posterior is "
            "right for the values reached. Give some of them, or use a simpler kernel.",
            ConvergenceWarning,
            stacklevel=3,
        )
    if noise_std is not None:
        return replace(learnt, noise_std=noise_std)
    noise = learnt.noise_std * (y.new_ones(()) if learnt.units is None else learnt.units)
    spread = y.std(0, correction=0)
    if learnt.is_quietest and ((noise > _NEGLIGIBLE_NOISE * spread) & (spread > 0)).any():
        warnings.warn(
            f"The noise stopped at its lower bound, {float(noise.max()):.2g}, so the intervals are "
            "too wide and the mean too smooth. The targets lie far from the prior mean for how "
            "little they vary. Pass prior_mean='average', or centre them.",
            stacklevel=3,
        )
    return learnt


@dataclass(frozen=True)
class _Search:
    """Its points are the logarithms of the hyper-parameters over their first guesses."""

    kernel: Kernel
    x: Tensor
    y: Tensor
    noise_std: Tensor | float | None
    size: float  # of the targets
    group: ProcessGroup
    bar: tqdm

    def shared(self) -> Learnt:
        guesses = self._guesses(self.size, self.size)
        return self._learnt(guesses, self._minimise(guesses, self.y, profiled=False))

    def outputs_differ(self, learnt: Learnt) -> bool:
        """Return whether a unit for each output is worth its parameters, by Schwarz's criterion."""
        if self.y.shape[1] == 1 or len(self.y) < _FEWEST_FOR_UNITS:
            return False
        loss, noise = (
            self._loss(learnt.kernel, EXACT_UP_TO, _TERMS),
            self.y.new_tensor(learnt.noise_std),
        )
        units = self._best_units(loss, learnt.kernel, noise, self.y)
        misfits, count = units[self._varying()].square(), min(len(self.y), _TERMS)
        gain = count * float((misfits.mean() / misfits).log().sum())
        return len(misfits) > 1 and gain > (len(misfits) - 1) * math.log(count)

    def in_own_units(self) -> Learnt:
        """Fit y_c = unit_c (f_c + noise), in which the outputs still share one matrix."""
        amplitude, doubled = self._amplitude(self.size), self._amplitude(2 * self.size)
        guesses, varying = self._guesses(self.size, amplitude), self._varying()
        some = self.y[:, varying]
        result = self._minimise(guesses, some / some.std(0), profiled=True)
        learnt = self._learnt(guesses, result)
        units = self._predictive_units(learnt)
        units = units.clamp(min=units[varying].min())
        if math.isclose(doubled, 2 * amplitude):
            # Only the products are determined, so let the kernel be the outputs' average one.
            typical = float(units.square().mean().sqrt())
            guesses = self._guesses(typical * self.size, typical * amplitude)
            learnt, units = self._learnt(guesses, result), units / typical
        return replace(learnt, units=units, scales=None if doubled == amplitude else units.clone())

    def _varying(self) -> Tensor:
        """A constant output has no unit of its own, and would take every output's noise to zero."""
        return self.y.amax(0) > self.y.amin(0)

    def _amplitude(self, size: float) -> float:
        """Return the prior deviation at the first guess for targets of this size."""
        some = self.x[:_TERMS].double()
        guess = self.kernel.filled(iter(self.kernel.unknowns(some, size)))
        return float(guess.diagonal(some[:_TRIAL]).mean().sqrt())

    def _guesses(self, size: float, amplitude: float) -> list[Tensor]:
        noise = [self.y.new_tensor(_FIRST_NOISE * amplitude)] if self.noise_std is None else []
        return self.kernel.unknowns(self.x[:_TERMS].double(), size) + noise

    def _model(self, guesses: list[Tensor], logs: Tensor) -> tuple[Kernel, Tensor]:
        factors = logs.to(self.y).exp().split([guess.numel() for guess in guesses])
        values = iter(g * part.view_as(g) for part, g in zip(factors, guesses, strict=True))
        filled = self.kernel.filled(values)
        if self.noise_std is None:
            return filled, next(values)
        return filled, torch.as_tensor(self.noise_std, dtype=self.y.dtype, device=self.y.device)

    def _learnt(self, guesses: list[Tensor], result: OptimizeResult) -> Learnt:
        filled, std = self._model(guesses, torch.from_numpy(result.x))
        level = float(std) if self.noise_std is None else self.noise_std
        return Learnt(
            filled, level, result.nit < _MAX_STEPS, is_quietest=result.x[-1] < _AT_BOUND - _RANGE
        )

    def _loss(self, nearness: Kernel, exact_up_to: int, terms: int) -> Loss:
        if len(self.x) > exact_up_to:
            return _vecchia(nearness, self.x, terms, self.group)
        return partial(_exact, x=self.x, group=self.group)

    def _predictive_units(self, learnt: Learnt) -> Tensor:
        """Return the units in which the leave-one-out errors have the predicted variance.

        The most likely units are too small for an output that is noisier than the others: it has
        no misfit along the directions that their signal takes up. Among many points, the errors
        are those of the last ones given their neighbours.
        """
        noise = self.y.new_tensor(learnt.noise_std)
        if len(self.x) > EXACT_UP_TO:
            loss = _vecchia(
                learnt.kernel, self.x, min(_TERMS, len(self.x) // 2), self.group, last=True
            )
            return self._best_units(loss, learnt.kernel, noise, self.y)
        x = self.x.double()
        inverse = torch.cholesky_inverse(cholesky(_with_noise(learnt.kernel(x, x), noise)))
        errors = (inverse @ self.y).square() / inverse.diagonal()[:, None]
        return self.group.copy(errors.mean(0).sqrt())

    def _best_units(self, loss: Loss, kernel: Kernel, noise: Tensor, y: Tensor) -> Tensor:
        """Return each output's most likely unit, the root of y'(K + noise)^-1 y / n."""
        with torch.no_grad():
            misfits = sum((part for _, part in loss(kernel, noise, y)), torch.zeros_like(y[0]))
        return self.group.total(misfits).clamp(min=torch.finfo(y.dtype).tiny).sqrt()

    def _minimise(self, guesses: list[Tensor], y: Tensor, profiled: bool) -> OptimizeResult:
        """If `profiled`, the loss is taken with each output in its best unit."""
        count = len(y)

        def evaluate(point: np.ndarray, loss: Loss, free: bool) -> tuple[float, np.ndarray]:
            logs = torch.tensor(point, requires_grad=True, device="cpu")
            sums = logs.new_zeros(1 + len(logs))  # the loss, and its gradient
            targets, offset = y, -math.log(self.size)
            with torch.enable_grad():
                filled, std = self._model(guesses, logs)
                if profiled:
                    misfits = self._best_units(loss, filled, std, y).square()
                    misfits += _LEAST_MISFIT * misfits.mean()
                    # These weights give the loss the gradient of mean(log(misfits)) / 2.
                    targets = y * (1 / misfits + _LEAST_MISFIT * (1 / misfits).mean()).sqrt()
                    offset = float(misfits.log().mean()) / 2
                for part, _ in loss(filled, std, targets):
                    gradient = torch.autograd.grad(part, logs, retain_graph=True)[0]
                    sums += torch.cat([part.detach().cpu()[None], gradient])
                surprise = _surprise(guesses, logs, count) * (not free) / y.numel()
                (slope,) = torch.autograd.grad(surprise, logs)
            self.bar.update()
            value = float(self.group.total(sums)[0] + surprise.detach()) + offset
            return value, (sums[1:] + slope).numpy()

        def descend(
            point: np.ndarray, steps: int, exact_up_to: int, terms: int, free: bool = False
        ) -> OptimizeResult:
            loss = self._loss(self._model(guesses, torch.from_numpy(point))[0], exact_up_to, terms)
            options = {"maxiter": steps, "ftol": _SETTLED / min(count, terms), "maxcor": 30}
            bounds = [(-_RANGE, _RANGE)] * len(point)
            return minimize(
                evaluate, point, (loss, free), "L-BFGS-B", True, bounds=bounds, options=options
            )

        lengths = np.repeat([float(g.ndim) for g in guesses], [g.numel() for g in guesses])
        shrinkages = _SHRINKAGES if lengths.any() else (0,)

        def best(starts: list[np.ndarray], free: bool) -> OptimizeResult:
            trials = (descend(start, _TRIAL_STEPS, _TRIAL, _TRIAL, free) for start in starts)
            return min(trials, key=lambda trial: trial.fun)

        # Free of the prior at first, which would keep a few columns from standing out.
        result = best([-shrink * lengths for shrink in shrinkages], free=True)
        if lengths.sum() > 1 and count <= EXACT_UP_TO:
            result = best([result.x, 0 * lengths], free=False)
        # Which neighbours are nearest depends on the length-scales, so choose them twice more.
        for steps in (_ROUGH_STEPS, _MAX_STEPS)[count <= EXACT_UP_TO :]:
            result = descend(result.x, steps, EXACT_UP_TO, _TERMS)
        return result


def _surprise(guesses: list[Tensor], logs: Tensor, count: int) -> Tensor:
    """Return minus the log prior: a Student's t that ties each kernel's length-scales together."""
    parts = logs.split([guess.numel() for guess in guesses])
    offsets = torch.cat([part - part.mean() for part in parts]) / _LENGTH_SPREAD
    say = 1 / (1 + (count / (_TALL * max(map(len, parts)))) ** 2)
    return say * (_LENGTH_DOF + 1) / 2 * (offsets.square() / _LENGTH_DOF).log1p().sum()


def _with_noise(covariances: Tensor, noise_std: Tensor) -> Tensor:
    jitter = _JITTER * covariances.diagonal(dim1=-2, dim2=-1)
    return covariances + torch.diag_embed(noise_std.square() + jitter)


def _exact(
    kernel: Kernel, noise: Tensor, y: Tensor, x: Tensor, group: ProcessGroup = ALONE
) -> Parts:
    if not group.leads:
        return
    covariance = _with_noise(kernel(x.double(), x.double()), noise)
    with torch.no_grad():
        factor = cholesky(covariance.detach())
        weights = torch.cholesky_solve(y, factor)
        misfits = (y * weights).mean(0)
        value = misfits.mean() / 2 + factor.diagonal().log().mean()
    if covariance.requires_grad:
        # The gradient in closed form, which costs a third of what autograd's does.
        slope = (torch.cholesky_inverse(factor) - weights @ weights.T / y.shape[1]) / (2 * len(y))
        value = value + (slope * (covariance - covariance.detach())).sum()
    yield value, misfits


def _vecchia(
    nearness: Kernel, x: Tensor, terms: int, group: ProcessGroup = ALONE, last: bool = False
) -> Loss:
    """Write p(y) as a product of conditionals, each on a few neighbours, and sample its terms.

    The cost then hardly depends on n. The early terms, which alone see long distances, are drawn
    more often and weighted down. With `last`, only the last terms are taken.
    """
    own = torch.arange(len(x), device=x.device)
    weights = x.new_full((len(x),), 1 / len(x), dtype=torch.float64)
    if last:
        own, weights = own[-terms:], weights[-terms:] * len(x) / terms
    elif len(x) > terms:
        count = torch.arange(terms + 1, device=x.device)
        edges = count + (len(x) - terms) * count**2 // terms**2
        own, weights = edges[:-1], edges.diff().double() / len(x)
    turns = slice(group.rank, None, group.size)
    own, weights = own[turns], weights[turns]
    sets = conditioning_sets(nearness, x, own, _NEIGHBOURS)

    def loss(kernel: Kernel, noise: Tensor, y: Tensor) -> Parts:
        count = groups_at_once(x, _NEIGHBOURS)
        for ids, shares in zip(sets.split(count), weights.split(count), strict=True):
            covariances = _with_noise(
                kernel.grams(x[ids].double()), noise[ids] if noise.ndim else noise
            )
            rows = last_conditionals(covariances, ids >= 0)
            misfits = shares @ (rows[:, None] @ y[ids])[:, 0].square()
            yield misfits.mean() / 2 - shares @ rows[:, -1].log(), misfits.detach()

    return loss
