"""The mode of a linear softmax classifier with a standard normal prior."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import torch
from scipy.optimize import brentq
from torch import Tensor
from torch.nn import functional as F

from linlap.solvers.interface import Iteration, TailAverage, shrinkage


class LabelledBatch(Protocol):
    """Some examples' logits as a linear function of the weights, for the labelled positions."""

    index: int

    def split(self, size: int) -> Sequence["LabelledBatch"]:
        """Return these examples in parts of about this size."""

    def labels(self) -> Tensor:
        """(positions,)"""

    def logits(self, weights: Tensor) -> Tensor:
        """(weights,) -> (positions, classes)"""

    def pull_back(self, values: Tensor) -> Tensor:
        """(positions, classes) -> (weights,), the transpose of `logits`."""


class Classifier(Protocol):
    centres: Tensor
    n_batches: int

    @property
    def n_classes(self) -> int: ...

    def batches(self, order: int) -> Iterator[LabelledBatch]: ...


class DualMode(Iteration):
    """Stochastic ascent on the dual, with exact line searches in place of a step size.

    The dual variable of a position is a distribution q over the classes. At the mode, q is the
    softmax of the logits J m, and m = J'(onehot - q). Where the prior is weak, each sweep also
    pulls m towards an extrapolation of the last two (Catalyst; Lin, Mairal and Harchaoui, 2015),
    which takes the square root of the number of sweeps.
    """

    STATE = ("duals", "total", "anchor", "pull", "average", "stiffness", "sweeps", "gap")
    LENIENCY = 2.0

    def __init__(self, problem: Classifier) -> None:
        self.problem = problem
        self.total = torch.zeros_like(problem.centres[0])  # J'(onehot - q)
        self.anchor = self.average = torch.zeros_like(self.total)
        self.pull = 0.0
        self.duals: list[list[Tensor]] = [[] for _ in range(problem.n_batches)]  # onehot - q
        # How far a change in q moves its own logits: a running mean of |J'd|^2 / |d|^2.
        self.stiffness = self.total.new_ones(())
        self.sweeps = 0
        self.gap = 0.0  # the duality gap met in the last sweep

    def restore(self, state: dict[str, Any]) -> None:
        super().restore({"gap": 0.0} | state)  # not every state file has it

    def _weights(self) -> Tensor:
        return self.total.lerp(self.anchor, self.pull / (1 + self.pull))

    def advance(self) -> Iterator[float]:
        count, before = self.problem.n_batches, self.average
        # Examples of one class move each other's logits, which shortens a step that they share.
        # Steps of very few examples waste time on overhead.
        size = max(16, self.problem.n_classes // 3)
        sums = self.total.new_zeros(3)
        tail = TailAverage(before, start=0.7)
        for done, batch in enumerate(self.problem.batches(self.sweeps), start=1):
            parts = [part for part in batch.split(size) if len(part.labels())]
            duals = self.duals[batch.index] or [self.total.new_zeros(()) for _ in parts]
            for number, part in enumerate(parts):
                duals[number], statistics = self._update(part, duals[number])
                sums += statistics
                tail.add(self._weights(), done / count)
            self.duals[batch.index], self.average = duals, tail.value
            yield 1 / count
        gap, curvature, positions = sums.tolist()
        # The duality gap, and the pull's own gradient, bound the error in the Hessian's norm.
        left, self.gap = shrinkage(gap, self.gap) * max(gap, 0), gap
        bound = math.sqrt(2 * left) + self.pull * float((self.average - self.anchor).norm())
        self.error = bound / max(float(self.average.norm()), 1e-30)
        self.pull = max(0.0, 0.7 * float(self.stiffness) * curvature / positions - 1)
        root = math.sqrt(1 + self.pull)
        self.anchor = self.average + (root - 1) / (root + 1) * (self.average - before)
        self.sweeps += 1

    def _update(self, batch: LabelledBatch, dual: Tensor) -> tuple[Tensor, Tensor]:
        """Return the batch's new duals, and its duality gap, curvature and size before the step."""
        log_probs = batch.logits(self._weights()).log_softmax(-1)
        beliefs = F.one_hot(batch.labels(), log_probs.shape[1]) - dual
        change = _proximal(beliefs, log_probs, self.stiffness / (1 + self.pull)) - beliefs
        move = batch.pull_back(change)
        squared_move = move @ move
        length = _line_search(beliefs, change, log_probs, squared_move / (1 + self.pull))
        self.total.addcmul_(move, length, value=-1)
        self.stiffness = self.stiffness.lerp(
            squared_move / change.square().sum().clamp(min=1e-30), 0.1
        )

        beliefs = F.normalize(beliefs.clamp(min=0), p=1, dim=-1)
        gap = (torch.xlogy(beliefs, beliefs) - beliefs * log_probs).sum()
        curvature = len(beliefs) - (2 * log_probs).exp().sum()
        return dual - length * change, torch.stack([gap, curvature, gap.new_full((), len(beliefs))])

    def solution(self) -> Tensor:
        return self.average[None]

    def retune(self, ratio: Tensor) -> None:
        # Near the fixed point |m| hardly depends on the prior, so keep it and rescale the duals.
        # A belief that this makes negative comes back at its next line search.
        growth = ((self.total * ratio).norm() / self.total.norm()).nan_to_num(1.0)
        self.total, self.anchor, self.average = (
            weights * ratio / growth for weights in (self.total, self.anchor, self.average)
        )
        self.duals = [[dual / growth for dual in duals] for duals in self.duals]
        self.stiffness = self.stiffness * growth**2
        self.error = math.inf


def _proximal(beliefs: Tensor, log_probs: Tensor, stiffness: Tensor) -> Tensor:
    """Solve q' = softmax(logits - stiffness (q' - q)), the best update of a lone position."""
    target = log_probs + stiffness * beliefs
    logits = log_probs
    for _ in range(12):
        probs = logits.softmax(-1)
        damping = 1 / (1 + stiffness * probs)
        excess = (logits + stiffness * probs - target) * damping
        # Newton's step; the softmax's Hessian is a diagonal less a rank one (Sherman-Morrison).
        shared = (probs * excess).sum(-1, keepdim=True) / (probs * damping).sum(-1, keepdim=True)
        step = excess + stiffness * probs * damping * shared
        logits = logits - step / (
            1 + 0.25 * (step.amax(-1, keepdim=True) - step.amin(-1, keepdim=True))
        )
    return logits.softmax(-1)


def _line_search(beliefs: Tensor, change: Tensor, log_probs: Tensor, curvature: Tensor) -> Tensor:
    """Return the length in [0, 1] at which the dual stops rising, by bisection."""
    length, width = curvature.new_full((), 0.5), 0.25
    for _ in range(10):
        moved = (beliefs + length * change).clamp_(min=1e-30)
        slope = (change * (log_probs - moved.log())).sum() - length * curvature
        length = length + width * slope.sign()
        width /= 2
    return length


class ConjugateMode(Iteration):
    """Preconditioned nonlinear conjugate gradients on all the data, to go with the dense solver.

    Small problems are often conditioned too badly for a stochastic method to be exact.
    """

    STATE = ("answer", "logits", "descent", "direction", "decrement")

    def __init__(self, problem: Classifier, precondition: Callable[[Tensor], Tensor]) -> None:
        self.problem = problem
        self._precondition = precondition
        self.answer = torch.zeros_like(problem.centres[0])
        self.logits = self.answer.new_zeros(0)
        self.descent = self.direction = torch.zeros_like(self.answer)
        self.decrement = math.inf

    def advance(self) -> Iterator[float]:
        count = self.problem.n_batches
        parts, labels = [], []
        for batch in self.problem.batches(0):
            parts.append(batch.logits(self.direction))
            labels.append(batch.labels())
            yield 0.5 / count
        slopes = torch.cat(parts)
        onehot = F.one_hot(torch.cat(labels), slopes.shape[1])
        if not len(self.logits):
            self.logits = torch.zeros_like(slopes)
        length = self._line_search(slopes, onehot)
        self.answer = self.answer + length * self.direction
        self.logits = self.logits + length * slopes

        descent = -self.answer
        residuals = (onehot - self.logits.softmax(-1)).split([len(part) for part in parts])
        for batch, residual in zip(self.problem.batches(0), residuals, strict=True):
            descent += batch.pull_back(residual)
            yield 0.5 / count
        newton = self._precondition(descent)
        # Polak and Ribiere's coefficient; an infinite decrement restarts the directions.
        keep = max(0.0, float(newton @ (descent - self.descent)) / self.decrement)
        self.direction = newton + keep * self.direction
        self.descent, self.decrement = descent, max(float(newton @ descent), 1e-30)
        self.error = math.sqrt(self.decrement / max(float(self.answer.square().sum()), 1e-30))

    def _line_search(self, slopes: Tensor, onehot: Tensor) -> float:
        along, norm = self.answer @ self.direction, self.direction.square().sum()

        def derivative(length: float) -> float:
            excess = (self.logits + length * slopes).softmax(-1) - onehot
            return float((excess * slopes).sum() + along + length * norm)

        start = derivative(0.0)
        if start >= 0 or norm == 0:
            return 0.0
        # The prior alone would bring the derivative to zero in half this distance.
        end = -2 * start / float(norm)
        return brentq(derivative, 0, end, rtol=1e-3, disp=False) if derivative(end) > 0 else 0.0

    def solution(self) -> Tensor:
        return self.answer[None]

    def retune(self, ratio: Tensor) -> None:
        self.answer = self.answer / ratio
        self.direction = torch.zeros_like(self.answer)
        self.decrement = self.error = math.inf
