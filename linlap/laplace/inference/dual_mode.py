"""A softmax's mode, by stochastic dual ascent."""

import math
from itertools import chain, islice, repeat
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from linlap.laplace.ggn.operator import GGNOperator
from linlap.laplace.inference.logits import LEAST_NORM, Logits, residuals
from linlap.runtime import seeding
from linlap.runtime.precision import TINY
from linlap.solvers.interface import Iteration, Record, Solver, Step, Steps
from linlap.solvers.methods.averaging import TailAverage, contraction

# Examples of one class move each other's logits, which shortens a step that they share. Those that
# the network is sure of hardly move. So a step's curvature adds up to this much for each class.
_STEP_CURVATURE = 4.0
_FEWEST_EXAMPLES = 16  # in a step, below which overhead rules
_STIFFNESS_RATE = 0.1  # of its running mean, which thus follows some ten steps
# Catalyst's pull aims at a condition number of 1 / this, at which a sweep gains most.
_PULL = 0.7
_LEAST_DAMPING = 2.0  # by a pull. Less speeds nothing up, and only makes the error harder to judge.
# In a sweep it falls by at most this factor, since a fall multiplies the duals' error by as much.
_PULL_DECAY = 1.5
_NEWTON_STEPS = 3  # enough for any stiffness, from a good guess and before a line search
# The search is in the log-odds of the length, which it finds to 0.1 within this far of zero.
_BISECTIONS, _LONGEST_LOG_ODDS = 6, 8.0
_LONGEST_NEWTON_STEP = 4.0  # in logits; the softmax's curvature changes too much over more
# A sweep may skip examples whose dual is below this share of the mean, or the target if that is
# less. Together they hold at most a quarter of that share of the duals, and usually far less.
_THINNING = 0.25
_LEAST_CHANCE = 0.05  # of a visit, so that a sweep measures what the skipped examples leave

Lottery = list[tuple[Tensor, Tensor]]


class DualMode(Iteration):
    """Stochastic ascent on the dual, with exact line searches in place of a step size.

    The dual variable of a position is a distribution q over the classes. At the mode, q is the
    softmax of the logits, and m = J'(counts - weight q). Where the prior is weak, each sweep
    also pulls m towards an extrapolation of the last two (Catalyst; Lin, Mairal and Harchaoui,
    2015), which takes the square root of the number of sweeps.

    Most training examples are classified so surely that their duals hardly matter. Sweeps after
    the first visit those by lottery, and count the gap of the skipped ones in their error.
    """

    PASSES = (2, 6)  # of a tuned fit: few and many
    SAVED = (
        *("duals", "total", "anchor", "pull", "average", "stiffness"),
        *("sweeps", "gap", "notes", "subsamples", "threshold"),
    )
    resumable = True

    def __init__(self, operator: GGNOperator, solver: Solver) -> None:
        assert operator.mode_start is not None
        self._operator, self._start = operator, operator.mode_start.to(operator.centres)
        shape, likelihood = operator.data.jacobian.output_shape, operator.data.likelihood
        logits = likelihood.to_classes(torch.empty(1, *shape, device="meta")).shape
        self._one_position_each = operator.data.totals.all_observed and logits.numel() == logits[-1]
        self.total = self._start.clone()  # J' times the duals
        self._pulled = torch.empty_like(self.total)
        self.anchor = self.average = self._start
        self._tail = TailAverage(self.average)
        self.pull = 0.0
        self._none = self.total.new_zeros(0, logits[-1])
        self.duals = [self._none] * operator.n_batches
        self.subsamples = False  # whether this sweep draws a lottery
        self.threshold = 0.0  # the size of a dual from which its example is sure to win it
        # How far a change in the duals moves their own logits: a running mean of |J'd|^2 / |d|^2.
        self.stiffness = self.total.new_ones(())
        self.sweeps = 0
        self.gap = 0.0  # the duality gap met in the last sweep
        self._visited: list[int] = []
        self.notes: Record = {}
        # This sweep's gap, curvature and positions, and the part of the gap that it skips.
        self._sums = self.total.new_zeros(4)

    @property
    def has_swept_once(self) -> bool:  # type: ignore[override]
        return self.sweeps == 1

    def _weights(self) -> Tensor:
        """Return the iterate, in memory that the next step overwrites."""
        if not self.pull:
            return self.total
        share = self.pull / (1 + self.pull)
        return torch.lerp(self.total, self.anchor, share, out=self._pulled)

    def advance(self, target: float) -> Steps:
        operator, data, peers = self._operator, self._operator.data, self._operator.peers
        mean_curvature = float(data.totals.curvature.sum()) / data.n_examples
        size = max(_FEWEST_EXAMPLES, _STEP_CURVATURE * self._none.shape[1] / mean_curvature)
        count, lottery, done = len(self.duals), self._lottery(target), set(self._visited)
        pending = [index for index in operator.order_of(self.sweeps) if index not in done]
        own = (Logits(operator, x, data.own_jacobian, self.notes) for x in data.read_own(pending))
        # A process that has run out of batches still takes part in the others' steps.
        for batch in islice(chain(own, repeat(None)), max(map(len, data.shares(pending)))):
            duals, parts = self._parts(batch, size, lottery) if batch else (self._none, [])
            turns = peers.poll([batch.examples.index, len(parts)] if batch else None)
            visited = self._visited + [turn[0] for turn in turns if turn]
            if not self.sweeps and not operator.first_new:
                # The first examples would keep huge duals, and make |m| too large. If they stood
                # for all the data, they would keep tiny ones, and make it too small. So the prior
                # grows as the root of the data seen, as in dual averaging (Xiao, 2010). That is a
                # pull towards zero of less than none.
                self.pull = math.sqrt(len(visited) / count) - 1
            for number in range(max(turn[1] for turn in turns if turn)):
                if number < len(parts):
                    part, places, stands_for = parts[number]
                    duals[places] = self._update(part, duals[places], stands_for)
                else:
                    self._update(None, self._none, self._none[:, :1])
                self._tail.add(self._weights(), len(visited) / count)
            for turn, theirs in zip(turns, peers.gather(duals), strict=True):
                if turn:
                    self.duals[turn[0]] = theirs
            spent, self._visited = len(visited) - len(self._visited), visited
            yield spent / count
        return self._end_sweep(target)

    def _lottery(self, target: float) -> Lottery:
        """Return, by batch, the examples to visit and how many each stands for. Empty means all."""
        if not (self.subsamples and self._one_position_each):
            return []
        sizes = torch.cat([dual.abs().sum(-1) for dual in self.duals]).cpu()
        if not self._visited:
            self.threshold = max(min(target, _THINNING) * float(sizes.mean()), TINY)
        chances = (sizes / self.threshold).clamp(_LEAST_CHANCE, 1)
        won = seeding.uniform(sizes.shape, "mode's lottery", self.sweeps) < chances
        places = [own.nonzero()[:, 0] for own in won.split([len(dual) for dual in self.duals])]
        # One copy to the device for the whole sweep, since each makes the host wait.
        joined = torch.cat(places).to(self.total.device), (1 / chances[won]).to(self.total)
        return list(zip(*(x.split(list(map(len, places))) for x in joined), strict=True))

    def _parts(
        self, batch: Logits, size: float, lottery: Lottery
    ) -> tuple[Tensor, list[tuple[Logits, Tensor, Tensor]]]:
        """Return a batch's duals, and each step's examples, positions and weights in the sums."""
        duals = self.duals[batch.examples.index].clone()
        if lottery:
            places, weights = lottery[batch.examples.index]
            parts = list(batch.take(places).split(size)) if len(places) else []
        else:
            parts = [part for part in batch.split(size) if len(part.counts)]
            duals = duals if len(duals) else torch.cat([duals, *map(self._first_dual, parts)])
            places = torch.arange(len(duals), device=duals.device)
            weights = duals.new_ones(len(duals))
        if not parts:
            return duals, []
        sizes = [len(part.counts) for part in parts]
        steps = zip(parts, places.split(sizes), weights[:, None].split(sizes), strict=True)
        return duals, list(steps)

    def _first_dual(self, batch: Logits) -> Tensor:
        if batch.examples.index >= self._operator.first_new:
            return torch.zeros_like(batch.counts)
        return residuals(batch.at(self._start), batch.counts)

    def _update(self, batch: Logits | None, dual: Tensor, stands_for: Tensor) -> Tensor:
        """Take one step, with the other processes, and return the batch's new duals."""
        peers, damping = self._operator.peers, 1 + self.pull
        counts = batch.counts if batch else dual
        logits = batch.at(self._weights()) if batch else dual
        log_probs = logits.log_softmax(-1)
        weight = counts.sum(-1, keepdim=True)
        beliefs = (counts - dual) / weight.clamp(min=TINY)
        change = _proximal(beliefs, log_probs, weight * self.stiffness / damping) - beliefs
        push = weight * change
        move = peers.total(batch.vjp(push) if batch else torch.zeros_like(self.total))
        squared_move = move @ move

        odds, width = move.new_zeros(()), _LONGEST_LOG_ODDS
        for _ in range(_BISECTIONS):
            length, width = odds.sigmoid(), width / 2
            excess = beliefs.addcmul(length, change).clamp_(min=TINY).log_().sub_(log_probs)
            slope = peers.total(push.flatten() @ excess.flatten())
            odds.sub_(slope.addcmul_(length, squared_move, value=1 / damping).sign_(), alpha=width)
        length = odds.sigmoid()
        self.total.addcmul_(move, length, value=-1)

        beliefs = F.normalize(beliefs.clamp(min=0), p=1, dim=-1)
        gap = weight * (torch.xlogy(beliefs, beliefs) - beliefs * log_probs).sum(-1, keepdim=True)
        curvature = weight * (1 - (2 * log_probs).exp().sum(-1, keepdim=True))
        terms = torch.cat([gap, curvature, weight.sign(), gap * (1 - 1 / stands_for)], 1)
        sums = peers.total(torch.cat([(terms * stands_for).sum(0), push.square().sum()[None]]))
        self._sums += sums[:4]
        stiffness = (squared_move / sums[4]).where(sums[4] > TINY, self.stiffness)
        self.stiffness = self.stiffness.lerp(stiffness, _STIFFNESS_RATE)
        return dual - length * push

    def _end_sweep(self, target: float) -> Step:
        gap, curvature, positions, skipped = self._sums.tolist()
        average = self._tail.value.clone()
        rate, self.gap = contraction(gap, self.gap), gap
        # The duality gap, and the pull's own gradient, bound the error in the Hessian's norm.
        bound = math.sqrt(2 * rate * max(gap - skipped, 0) + 2 * max(skipped, 0))
        # What the pull holds back is no random error, and enters |m|^2 twice over.
        bound += 2 * self.pull * float((average - self.anchor).norm())
        norm = max(float(average.norm()), LEAST_NORM)
        error, untouched = bound / norm, math.sqrt(2 * max(skipped, 0)) / norm
        # If the skipped examples matter after all, the next sweep visits every one.
        self.subsamples = untouched < target / 2
        wanted = _PULL * float(self.stiffness) * curvature / positions
        wanted = wanted if wanted >= _LEAST_DAMPING else 1.0
        self.pull = max(wanted, (1 + self.pull) / _PULL_DECAY) - 1
        # Under a pull the answer creeps and swings, so that a short move shows no small error.
        lag = max(error * self.pull / (1 + self.pull), untouched)
        root, moved = math.sqrt(1 + self.pull), average - self.average
        # Restart when the extrapolation led uphill (O'Donoghue and Candes, 2015).
        uphill = float((self.anchor - average) @ moved) > 0
        self.anchor = average + (0.0 if uphill else (root - 1) / (root + 1)) * moved
        self.average, self._visited, self._sums = average, [], torch.zeros_like(self._sums)
        self._tail, self.sweeps = TailAverage(average), self.sweeps + 1
        self.notes = {}
        return Step(error, rate, lag)

    def solution(self) -> Tensor:
        return self._tail.value[None]

    def retune(self, operator: Any, ratio: Tensor) -> bool:
        # |m|^2 follows about the root of the precision, so rescale the duals to give that.
        # A belief that this makes negative comes back at its next line search.
        growth = ((self.total * ratio).norm() / self.total.norm()).nan_to_num(1.0)
        self.stiffness, shrink = self.stiffness * growth**2, growth**1.5
        self.total, self.anchor, self.average = (
            weights * ratio / shrink for weights in (self.total, self.anchor, self.average)
        )
        self.duals = [dual / shrink for dual in self.duals]
        self._operator, self._tail = operator, TailAverage(self.average)
        return True

    def record(self) -> Record:
        sweep = [self._visited, self._sums, self._tail.value, self._tail.count]
        return super().record() | {"sweep": sweep}

    def restore(self, record: Record) -> None:
        super().restore(record)
        self._visited, self._sums, tail, count = record["sweep"]
        self._tail = TailAverage(tail, count)


def _proximal(beliefs: Tensor, log_probs: Tensor, stiffness: Tensor) -> Tensor:
    """Solve q' = softmax(logits - stiffness (q' - q)), the best update of a lone position."""
    target, probs = log_probs.addcmul(stiffness, beliefs), log_probs.exp()
    # Each class alone would go about this share of the way.
    one = stiffness.new_ones(())
    share = one.addcmul(stiffness, probs.maximum(beliefs)).reciprocal_()
    logits = beliefs.lerp(probs, share).clamp_(min=TINY).log_()
    for _ in range(_NEWTON_STEPS):
        probs = logits.softmax(-1)
        damping = one.addcmul(stiffness, probs)
        excess, shares = logits.addcmul(stiffness, probs).sub_(target), probs.div_(damping)
        # Newton's step; the softmax's Hessian is a diagonal less a rank one (Sherman-Morrison).
        shared = (shares * excess).sum(-1, keepdim=True) / shares.sum(-1, keepdim=True)
        step = excess.sub_(shared).div_(damping)
        least, most = step.aminmax(dim=-1, keepdim=True)
        logits = logits.addcdiv(
            step, one.add(most - least, alpha=1 / _LONGEST_NEWTON_STEP), value=-1
        )
    return logits.softmax(-1)
