"""Sample-then-optimise SGD (Antoran, Padhy et al., 2023), from matrix-free products alone."""

import math
from collections.abc import Generator, Iterator
from itertools import islice

import torch
from torch import Tensor

from linlap.runtime import seeding
from linlap.solvers.interface import Cost, Record, Solver, TailAverage
from linlap.solvers.problem import Batch, Problem, Size

MOMENTUM = 0.9  # the paper's
# Steps. The momentum needs about the first to build up; the second bounds what a bad run wastes.
SHORTEST_RUN, LONGEST_RUN = 48, 2048
# The best multiple of a run's correction is below one only if its steps were too noisy. Below the
# first of these they are shortened, and below the second the correction would do harm.
_NOISY, _HARMFUL = 0.8, 0.5
_SLOW = 0.4  # a run that leaves more of the gradient than this is too short for its exact pass
_POWER_BATCHES, _POWER_STEPS = 4, 8  # enough to find the top eigenvalue within a factor of two
_USUAL_PASSES = 400  # tuned fits of small networks take from 44 to over 480


class SGDSolver(Solver):
    """Nesterov's method with iterate averaging, in runs that each correct the last one's answer.

    A run minimises |G d|^2 + |d - r|^2, where r is the exact negative gradient at the answer so
    far. All the noise thus sits in the regulariser, as in the paper, and the variance of the
    minibatch gradients shrinks from run to run. As H >= I, |r| bounds the error.
    """

    MEAN_TOLERANCE = 0.1
    # It never reaches the directions that rounding hides.
    BEARABLE_ROUNDING = math.inf

    def __init__(self, problem: Problem, tolerance: float) -> None:
        super().__init__(problem, tolerance)
        self.answer = problem.centres.clone()
        self.residual = torch.zeros_like(self.answer)
        self.step_size = 0.0
        self.step_divisor = 2.0
        self.run_length = SHORTEST_RUN
        self.sweeps = 0
        self._correction: Tensor | None = None

    @classmethod
    def cost(cls, size: Size) -> Cost:
        passes = (_USUAL_PASSES, 1600) if size.stiff else (100, 1000)
        numbers = size.columns * (3 * size.weights + 4 * size.batch_outputs)
        return Cost(2 * _USUAL_PASSES * size.product_flops, size.itemsize * numbers, passes)

    def advance(self) -> Iterator[float]:
        if not self.step_size:
            yield from self._begin()
            return
        correction = yield from self._run()
        self._correction = correction if correction.isfinite().all() else None
        residual, misfit = yield from self._measure(self.answer + correction)
        self._correction = None

        slope = float((correction * self.residual).sum())
        curvature = float((correction * (self.residual - residual)).sum())
        if not _NOISY * curvature <= slope < math.inf:
            self.step_divisor *= 2
        elif residual.norm() > _SLOW * self.residual.norm():
            self.run_length = max(self.run_length, min(2 * self.run_length, LONGEST_RUN))
        if _HARMFUL * curvature <= slope < math.inf:
            self.answer += correction
            self.residual, self.misfit = residual, misfit
            self.error = self._estimate_error()

    def _begin(self) -> Iterator[float]:
        self.residual, self.misfit = yield from self._measure(self.answer)
        self.step_size = 1 / self._largest_curvature()
        self.error = self._estimate_error()

    def _estimate_error(self) -> float:
        """Return the error of the answer that was measured last."""
        return self.relative(self.residual.square().sum(1))

    def _curve(self, batch: Batch, directions: Tensor) -> Tensor:
        """Return this batch's estimate of the Hessian times each direction."""
        data_term = batch.transpose(batch.apply(directions))
        return data_term.mul_(self.problem.n_batches).add_(directions)

    def _precondition(self, gradients: Tensor) -> Tensor:
        return gradients

    def _gradient(self, batch: Batch, correction: Tensor) -> Tensor:
        """Return this batch's estimate of the gradient, at the answer plus this correction."""
        return self._curve(batch, correction).sub_(self.residual)

    def _run(self) -> Generator[float, None, Tensor]:
        """Return a correction to the answer."""
        count, step_size = self.problem.n_batches, self.step_size / self.step_divisor
        sweeps = math.ceil(self.run_length / count)
        correction, velocity = torch.zeros_like(self.answer), torch.zeros_like(self.answer)
        tail = TailAverage(correction, start=0.5)
        for sweep in range(sweeps):
            for index, batch in enumerate(self.problem.batches(self.sweeps + sweep + 1), start=1):
                gradient = self._precondition(self._gradient(batch, correction))
                velocity.mul_(MOMENTUM).add_(gradient)
                correction.sub_(gradient.add_(velocity, alpha=MOMENTUM), alpha=step_size)
                tail.add(correction, (sweep + index / count) / sweeps)
                self._correction = tail.value
                yield 1 / count
        self.sweeps += sweeps
        return tail.value

    def _measure(self, weights: Tensor) -> Generator[float, None, tuple[Tensor, Tensor]]:
        """Return the exact negative gradient and the misfit at these weights."""
        residual, misfit = self.problem.centres - weights, torch.zeros_like(self.misfit)
        for batch in self.problem.batches(0):
            gap = batch.targets() - batch.apply(weights)
            residual += batch.transpose(gap)
            misfit += gap.square().reshape(len(gap), -1, misfit.shape[1]).sum(1)
            yield 1 / self.problem.n_batches
        return residual, misfit

    def _largest_curvature(self) -> float:
        """Return the top eigenvalue of a minibatch's Hessian, by power iteration on a few."""
        largest = 0.0
        for batch in islice(self.problem.batches(0), _POWER_BATCHES):
            vector = seeding.normal((1, self.answer.shape[1]), self.answer, "power iteration")
            for _ in range(_POWER_STEPS):
                vector = torch.nn.functional.normalize(vector, eps=1e-30)
                vector = self._precondition(self._curve(batch, vector))
            largest = max(largest, float(vector.norm()))
        return largest

    def solution(self) -> Tensor:
        if self._correction is None or not self._correction.isfinite().all():
            return self.answer
        return self.answer + self._correction

    def retune(self, problem: Problem, ratio: Tensor) -> None:
        self.answer[problem.n_samples :] /= ratio
        self.problem, self.step_size, self.error = problem, 0.0, math.inf

    def record(self) -> Record:
        return {
            "answer": self.answer,
            "residual": self.residual,
            "misfit": self.misfit,
            "step_size": self.step_size,
            "caution": self.step_divisor,
            "run_length": self.run_length,
            "sweeps": self.sweeps,
        }

    def restore(self, record: Record, version: int) -> None:
        self.answer, self.residual, self.misfit = (
            record[key].to(self.answer) for key in ("answer", "residual", "misfit")
        )
        self.step_size, self.step_divisor = record["step_size"], record["caution"]
        self.run_length, self.sweeps = record["run_length"], record["sweeps"]
