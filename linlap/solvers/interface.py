"""The problem that the solvers take, and what they give back.

The model is y = G z + noise, in coordinates where the prior on z is standard normal. Each of k
columns has a centre t and targets y, and its answer minimises |y - G z|^2 / noise + |z - t|^2.
If t and y are draws of the prior and of the noise, the answer is a posterior sample. If t is zero
and y is the data, it is the mode.

A kernel's G cannot be written out, so its z is held as the coefficients of G's rows.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor


class Rows(Protocol):
    """Some rows of G, with their Gram matrix."""

    ids: Tensor  # (rows,)
    targets: Tensor  # (k, rows)
    noise: Tensor  # (rows,), variances
    groups: Tensor  # (rows,), the noise level that each row has

    def gram(self) -> Tensor:
        """Return G G'."""

    def apply(self, weights: Tensor) -> Tensor:
        """Return G z: (k, weights) -> (k, rows)."""

    def add(self, weights: Tensor, values: Tensor) -> None:
        """Add G'a to `weights`."""


@dataclass
class Block:
    """`Rows` that are written out. `matrix` may be overwritten by the next block."""

    ids: Tensor
    matrix: Tensor  # (rows, weights)
    targets: Tensor
    noise: Tensor
    groups: Tensor

    def gram(self) -> Tensor:
        return self.matrix @ self.matrix.T

    def apply(self, weights: Tensor) -> Tensor:
        return weights @ self.matrix.T

    def add(self, weights: Tensor, values: Tensor) -> None:
        weights.addmm_(values, self.matrix)


class Batch(Protocol):
    """Some rows of G as products, divided by their noise's standard deviation."""

    def targets(self) -> Tensor:
        """(k, examples, directions); direction d is in group d % groups."""

    def apply(self, weights: Tensor) -> Tensor:
        """(k, weights) -> (k, examples, directions)."""

    def transpose(self, values: Tensor) -> Tensor:
        """(k, examples, directions) -> (k, weights)."""


class Problem(Protocol):
    """The columns are `n_samples` samples and then any modes."""

    centres: Tensor  # (k, weights)
    noise: Tensor  # (groups,), variances
    n_samples: int
    n_batches: int

    def row_ids(self, thinning: float) -> Tensor:
        """Return the sorted ids of the rows to use, where light rows may be subsampled."""

    def blocks(self, ids: Tensor, thinning: float, order: int) -> Iterator[Rows]:
        """Yield these rows once, in the random order with this number."""

    def batches(self, order: int) -> Iterator[Batch]:
        """Yield all the data once, in the random order with this number."""


class Iteration(ABC):
    """Something that approaches an answer in steps, and can be saved between them."""

    # The attributes that make up the state: tensors, numbers and lists of tensors.
    STATE: ClassVar[tuple[str, ...]]
    # The estimated distance to the answer in the posterior's norm, relative to the answer's size.
    error: float = math.inf
    # How many times smaller than that the error of its statistics for the evidence tends to be.
    LENIENCY: ClassVar[float] = 1.0
    # Whether a step that is cut short gives nothing, so that the first must outlast any budget.
    ATOMIC: ClassVar[bool] = False

    @abstractmethod
    def advance(self) -> Iterator[float]:
        """Take one step, yielding the passes over the data as they are spent.

        The caller may stop at any yield and still ask for the solution.
        """

    @abstractmethod
    def solution(self) -> Tensor:
        """Return the current answers, (k, weights)."""

    @abstractmethod
    def retune(self, ratio: Tensor) -> None:
        """Go on from here with G's columns multiplied by `ratio`, and perhaps other noise."""

    def state(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("error", *self.STATE)}

    def restore(self, state: dict[str, Any]) -> None:
        for name in ("error", *self.STATE):
            setattr(self, name, state[name])


class Solver(Iteration):
    """A solver of a `Problem`, with the statistics that the evidence needs."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        # |y - G z|^2 / noise by column and group. For a sample its mean is rows - gamma.
        self.misfit = problem.centres.new_zeros(len(problem.centres), len(problem.noise))

    def latest(self) -> Tensor:
        """Return the answers with no averaging, which would shrink an early estimate of gamma."""
        return self.solution()

    def determined(self) -> tuple[Tensor, float]:
        """Return each weight's share of gamma = tr(H^-1 G'G), and gamma's standard error.

        This is Hutchinson's estimate: z - t has covariance I - H^-1, whose trace is gamma.
        """
        count = self.problem.n_samples
        squares = (self.latest()[:count] - self.problem.centres[:count]).square_()
        return squares.mean(0), float(squares.sum(1).std()) / math.sqrt(count)

    def freedom(self) -> Tensor:
        """Return, for each noise group, its number of rows less its share of gamma."""
        return self.misfit[: self.problem.n_samples].mean(0)

    def _sizes(self) -> Tensor:
        """Return |z - t|^2 by column."""
        return (self.solution() - self.problem.centres).square_().sum(1)

    def _relative(self, squared_error: Tensor, sizes: Tensor) -> float:
        """Turn squared errors by column into the worst of the samples' and the modes' errors."""
        count, tiny = self.problem.n_samples, torch.finfo(sizes.dtype).tiny
        pooled = squared_error[:count].sum() / (sizes[:count].sum() + tiny)
        worst = torch.cat([pooled[None], squared_error[count:] / (sizes[count:] + tiny)]).max()
        return math.sqrt(float(worst))


def shrinkage(gap: float, last_gap: float) -> float:
    """Return the share of the duality gap met during a sweep that is left after it.

    A sweep meets the gap before removing it, so this extrapolates by one, wary of early gains.
    """
    return min(max(gap / last_gap, 0.1), 1.0) if last_gap > 0 else 1.0


class TailAverage:
    """The mean of a sweep's late iterates, which cancels the jitter that each step leaves."""

    def __init__(self, iterate: Tensor, start: float) -> None:
        self.value = iterate
        self._start = start
        self._count = 0

    def add(self, iterate: Tensor, progress: float) -> None:
        if progress <= self._start:
            self.value = iterate
            return
        self._count += 1
        self.value = (
            iterate.clone() if self._count == 1 else self.value.lerp_(iterate, 1 / self._count)
        )
