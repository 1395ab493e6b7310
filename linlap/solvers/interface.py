"""What a solver is. A new one is a subclass of `Solver` and a line in `registry.SOLVERS`."""

import math
from abc import ABC, abstractmethod
from collections.abc import Generator
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import Tensor

from linlap.solvers.operator import Operator

Record = dict[str, Any]  # tensors and JSON


@dataclass(frozen=True)
class Size:
    """What a solver needs to know of a problem to state its cost, before the operator is built."""

    rows: int
    kept_rows: float  # after thinning
    weights: int  # the numbers in one answer
    columns: int
    groups: int  # noise levels
    itemsize: int
    explicit: bool  # whether z is held as weights, and not as the coefficients of G's rows
    block_rows: int
    batch_outputs: float  # the numbers in one column's product with a batch
    base_bytes: float  # what any solver needs
    spare_bytes: float  # how much more than the leanest solver's memory a faster one may take
    row_flops: float  # to produce one row
    product_flops: float  # of G G' with all the columns
    product_seconds: float  # the same on a typical machine
    mode_flops: float = 0.0  # of a softmax's mode, solved for as accurately as by a factorisation
    rounds: int = 1  # of tuning, at a guess
    stiff: bool = False  # whether the spectrum is too wide for stochastic steps
    noiseless: bool = False  # nearly, so that an iterative solver needs many more passes
    preconditioner_bytes: float = 0.0  # if the operator has its own
    row_numbers: int | None = None  # that a block holds for each row, if it does not write them out
    own_solvers: dict[str, Any] = field(default_factory=dict)  # the model's forms of some, by name


@dataclass(frozen=True)
class Cost:
    flops: float  # of a whole fit, at a guess
    bytes: float  # beyond `Size.base_bytes`
    passes: tuple[float, float] = (10, 100)  # of a tuned fit: few and many
    least_passes: float = 0.0  # of products, before which the answers are of no use


@dataclass(frozen=True)
class Step:
    """What an iteration reports at the end of a step."""

    # The distance to the answer in the posterior's norm, relative to the answer's size.
    error: float
    # For a stochastic sweep, which draws what is left of the error afresh: the share of the squared
    # error that it left. A small move of such a sweep shows a small error.
    contraction: float | None = None
    lag: float = 0.0  # the part of `error` that stands, however little the sweep moved


Steps = Generator[float, None, Step]


@dataclass(frozen=True)
class Statistics:
    """What the evidence needs of a solve."""

    shares: Tensor  # (weights,), of gamma = tr(H^-1 G'G)
    error: float  # gamma's standard error
    misfit: Tensor  # (groups,), |y - G z|^2 / noise for the last column
    freedom: Tensor  # (groups,), the number of rows less their share of gamma


class Iteration(ABC):
    """Something that approaches an answer in steps, and can be saved wherever it yields."""

    # Whether a step that is cut short gives nothing, so that the first must outlast any budget.
    ATOMIC: ClassVar[bool] = False
    SAVED: ClassVar[tuple[str, ...]] = ()  # the attributes that a state file keeps, by these names
    resumable: bool = False  # whether its record would keep what the present step has done so far
    has_swept_once: bool = False  # and no more, so that its answer is likely to be too small

    @abstractmethod
    def advance(self, target: float) -> Steps:
        """Take one step, yielding the passes over the data as they are spent.

        An error of at most `target` will be believed. The caller may stop at any yield and still
        ask for the solution.
        """

    @abstractmethod
    def solution(self) -> Tensor:
        """Return the current answers, (k, weights)."""

    def retune(self, operator: Operator, ratio: Tensor) -> bool:
        """Go on with an operator that has G's columns multiplied by `ratio`, and its own noise.

        One that returns False cannot, and is replaced by a new one.
        """
        return False

    def record(self) -> Record:
        """Return what `restore` needs. With nothing in it, a resumed fit repeats the solve."""
        return {name: getattr(self, name) for name in self.SAVED}

    def restore(self, record: Record) -> None:
        """Go on from a `record`, in a new object on the same operator, perhaps more precise."""
        for name in self.SAVED:
            own, saved = getattr(self, name), record[name]
            is_tensor = isinstance(own, Tensor) and isinstance(saved, Tensor)
            setattr(self, name, saved.to(own) if is_tensor else saved)


class Solver(Iteration):
    """Finds the answers of all an operator's columns."""

    # The default for samples. An error that is unrelated to a sample enters a variance squared.
    TOLERANCE: ClassVar[float] = 0.2
    # The default where a mode is itself the prediction, as a Gaussian process's is.
    MEAN_TOLERANCE: ClassVar[float] = 0.05
    # The rounding error in G G' that it can bear, as a multiple of tolerance times noise.
    BEARABLE_ROUNDING: ClassVar[float] = 1.0
    FACTORISES: ClassVar[bool] = False  # the whole matrix, in float64
    rows_in_use: int | None = None  # if it thins them
    factor: Tensor | None = None  # Cholesky's, of G G' + noise, if it holds that

    def __init__(self, operator: Operator, tolerance: float) -> None:
        self.operator, self.tolerance, self.most_passes = operator, tolerance, operator.most_passes
        # |y - G z|^2 / noise by column and group. For a sample its mean is rows - gamma.
        self.misfit = operator.centres.new_zeros(len(operator.centres), len(operator.noise))

    @classmethod
    def cost(cls, size: Size) -> Cost:
        """Return what a fit would take. `auto` never picks a solver that does not say."""
        return Cost(math.inf, math.inf if size.row_numbers else 0.0)

    def statistics(self, answers: Tensor | None = None) -> Statistics:
        """Hutchinson's estimate: z - t has covariance I - H^-1, whose trace is gamma."""
        count, answers = self.operator.n_samples, self.solution() if answers is None else answers
        squares = (answers[:count] - self.operator.centres[:count]).square_()
        shares = squares.mean(0) + self.operator.known_dimension / squares.shape[1]
        error = float(squares.sum(1).std()) / math.sqrt(count)
        return Statistics(shares, error, self.misfit[-1], self.misfit[:count].mean(0))

    def covariance(self, vectors: Tensor) -> Tensor:
        """Multiply by H^-1, as far as the solver knows it."""
        return vectors

    def relative(self, squared_error: Tensor, sizes: Tensor | None = None) -> float:
        """Turn squared errors by column into the worst of the samples' and the modes' errors."""
        sizes = self.operator.sizes(self.solution()) if sizes is None else sizes
        count, tiny = self.operator.n_samples, torch.finfo(sizes.dtype).tiny
        pooled = squared_error[:count].sum() / (sizes[:count].sum() + tiny)
        worst = torch.cat([pooled[None], squared_error[count:] / (sizes[count:] + tiny)]).max()
        return math.sqrt(float(worst))
