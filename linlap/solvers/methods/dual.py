"""Stochastic block descent on the dual: the fast path."""

import math

import torch
from torch import Tensor

from linlap.solvers.interface import Cost, Record, Size, Solver, Statistics, Step, Steps
from linlap.solvers.methods import deflation
from linlap.solvers.methods.averaging import TailAverage, contraction
from linlap.solvers.methods.deflation import Deflation
from linlap.solvers.operator import Operator
from linlap.solvers.rows import HeldRows

# Rows whose |g|^2 / noise is below this are thinned, at the default tolerance. The error that
# this leaves falls more slowly than its square root, so it follows the tolerance's fourth power.
_THINNING = 0.8
_SLOW = 0.6  # the contraction past which a sweep is better spent on finding a `Deflation`
_STALLED = 6  # slow sweeps with one, after which a larger one costs less than going on would
_DAMPING_GROWTH = 8  # after a block that rounding left indefinite
_OVERLAP_MEMORY = 0.8  # of the running mean of how far the processes' steps overlap


class DualSolver(Solver):
    """Keep z = t + G'a, and solve exactly for one block of a at a time:

    step = (G G' + noise)^-1 (y - G z - noise a);  a += step;  z += G' step.

    A row is computed once for all the columns, and there is no step size. Processes solve blocks
    of their own, with G G' scaled by how far their steps have been overlapping (CoCoA+; Ma et al.,
    2015), and add up the steps with an exact line search.
    """

    SAVED = ("ids", "dual", "iterate", "misfit", "residual", "sweeps")

    def __init__(self, operator: Operator, tolerance: float) -> None:
        super().__init__(operator, tolerance)
        centres = operator.centres
        self._thinning = min(_THINNING * (tolerance / Solver.TOLERANCE) ** 4, 1.0)
        self.ids = centres.new_zeros(0).long()  # of the rows in use, known from the first step
        self.dual = centres.new_zeros(len(centres), len(self.ids))
        self.iterate = centres.clone()
        self._tail = TailAverage(self.iterate)
        self.residual = centres.new_zeros(len(centres))  # squared, as the last sweep met it
        self.sweeps = 0
        self._damping, self._overlap = centres.new_ones(()), centres.new_ones(())
        self._deflation: Deflation | None = None
        self._anchor: Tensor | None = None
        self._sketched = 0  # the directions that were last looked for
        # Slow sweeps since then, less the fast ones. The first after a retuning counts half.
        self._slow, self._retuned = 0.0, False
        self._begin_sweep()

    @classmethod
    def cost(cls, size: Size) -> Cost:
        passes = (30, 100) if size.stiff and not size.explicit else (2, 5)
        numbers = size.kept_rows * 2 * size.columns
        if size.explicit:
            numbers += 2 * min(size.block_rows, size.rows) * (size.row_numbers or size.weights)
        # With each row go its id, and the sorting of the ids.
        memory = size.itemsize * numbers + 24 * size.kept_rows
        row = (
            size.row_flops + (2 * size.block_rows * size.explicit + 4 * size.columns) * size.weights
        )
        return Cost(3 * passes[1] * size.kept_rows * row, memory, passes)

    @property
    def _searches(self) -> bool:
        """Whether a step can be too long, so that its best length must be found."""
        return self.operator.peers.size > 1 or not self.operator.exact_grams

    def _begin_sweep(self) -> None:
        self._pushes: Tensor | None = None  # reused: fresh pages would cost as much as the step
        self._pending = torch.ones_like(self.ids, dtype=torch.bool)
        # For each column, the squared residual and then each group's misfit.
        self._sums = self.misfit.new_zeros(len(self.misfit), 1 + self.misfit.shape[1])
        self._new_residual = self._sums.new_zeros(())  # of the rows that a retuning brought in

    def advance(self, target: float) -> Steps:
        operator, self.resumable = self.operator, False  # no record holds a part of a sketch
        if (self._retuned or not self.sweeps) and self._pending.all():
            self._include(operator.row_ids(self._thinning))
        count = self.rows_in_use = len(self.ids)
        if directions := self._wanted_directions(count):
            blocks = operator.blocks(self.ids, self._thinning, 0)
            factor = yield from deflation.sketch(operator, blocks, count, directions)
            self._sketched, self._slow = directions, 0.0
            if deflation.is_resolved(factor):
                self._deflate(factor, self.solution())
        pending, self.resumable = self.ids[self._pending], True
        done = count - len(pending)
        for block in operator.blocks(pending, self._thinning, self.sweeps):
            rows = self._update(block)
            done += rows
            if operator.explicit:
                self._tail.add(self.iterate, done / count)
            else:
                self._tail.follow(self.iterate, rows / count, self.sweeps + done / count)
            yield rows / count
        return self._end_sweep()

    def _wanted_directions(self, rows: int) -> int:
        """Return the rank of the `Deflation` to find now, or zero."""
        if not (self.operator.explicit and self.operator.exact_grams):
            return 0
        weights = self.iterate.shape[1]
        directions = deflation.rank(weights, is_first=not self._sketched)
        if self._sketched:
            return directions if directions > self._sketched and self._slow >= _STALLED else 0
        is_tall = directions == weights and rows > 2 * weights
        return directions if is_tall or self._slow >= 1 else 0

    def _include(self, ids: Tensor) -> None:
        """A weaker prior brings in more rows. They start at zero, which keeps z = t + G'a."""
        ids = torch.cat([self.ids, ids]).unique()
        dual = self.dual.new_zeros(len(self.dual), len(ids))
        dual[:, torch.searchsorted(ids, self.ids)] = self.dual
        self.ids, self.dual = ids, dual
        self._begin_sweep()

    def _update(self, block: HeldRows) -> int:
        """Solve one block in each process, and return the number of rows in all of them."""
        peers, slots = self.operator.peers, torch.searchsorted(self.ids, block.ids)
        gap = block.targets - block.matvec(self.iterate) - block.noise * self.dual[:, slots]
        gram, step = self._solve(block, gap)
        if self._deflation is None and not self._searches:
            block.add_rmatvec(self.iterate, step)
        else:
            if self._pushes is None:
                self._pushes = torch.empty_like(self.iterate)
            pushed = self._pushes.zero_()
            block.add_rmatvec(pushed, step)
            peers.total(pushed)
            move = pushed if self._deflation is None else self._deflation.solve(pushed)
            joint = torch.stack([a @ b for a, b in zip(pushed, move, strict=True)])  # with no copy
            length = self._length(block, gram, gap, step, joint)
            step *= length
            self.iterate.addcmul_(length, move)
        sums = torch.zeros_like(self._sums)
        squares = gap.square() / block.noise
        sums[:, 0] = squares.sum(1)
        if self._retuned:
            self._new_residual += peers.total((squares * (self.dual[0, slots] == 0)).sum())
        sums.index_add_(1, 1 + block.groups, (self.dual[:, slots] + step).square() * block.noise)
        self._sums += peers.total(sums)
        slots, step = torch.cat(peers.gather(slots)), torch.cat(peers.gather(step.T)).T
        self.dual.index_add_(1, slots, step)
        self._pending.index_fill_(0, slots, False)
        return len(slots)

    def _solve(self, block: HeldRows, gap: Tensor) -> tuple[Tensor, Tensor]:
        """Return the block's Gram matrix in float64, and the step."""
        gram = block.gram()
        # Damping by the product's rounding error keeps the step safe and moves no fixed point.
        # Sums are rounded in the answers' precision, and the result once in the rows'.
        error = 4 * math.sqrt(len(gram)) * torch.finfo(gap.dtype).eps + torch.finfo(gram.dtype).eps
        # float64: at low noise this block's condition number passes 1e7.
        gram = gram.double()
        rounding = self._damping * error * gram.diagonal()
        if self._deflation is not None:
            held = block.matvec(self._deflation.whitened).double()
            gram = gram - held.T @ held
        system = self._overlap * gram + torch.diag(block.noise + self._overlap * rounding)
        factor, failed = torch.linalg.cholesky_ex(system)
        # Asking whether it failed would stall a GPU. Such a block waits for the next sweep.
        self._damping = torch.where(failed > 0, _DAMPING_GROWTH * self._damping, self._damping)
        step = torch.cholesky_solve(gap.double().T, factor).T.to(gap.dtype)
        return gram, step.masked_fill(failed > 0, 0)

    def _length(
        self, block: HeldRows, gram: Tensor, gap: Tensor, step: Tensor, joint: Tensor
    ) -> Tensor:
        """Return the best multiple of all the processes' steps, whose |G's|^2 is `joint`."""
        if not self._searches:
            return step.new_ones(1, 1)
        terms = [gap * step, step.square() * block.noise, (step.double() @ gram).to(step) * step]
        slope, noise, apart = self.operator.peers.total(torch.stack(terms).sum(2))
        tiny = torch.finfo(step.dtype).tiny
        overlap = (joint.sum() / (apart.sum() + tiny)).clamp(1, self.operator.peers.size)
        self._overlap = overlap.lerp(self._overlap, _OVERLAP_MEMORY)
        return (slope / (joint.clamp(min=0) + noise + tiny))[:, None]

    def _end_sweep(self) -> Step:
        residual, self.misfit = self._sums[:, 0], self._sums[:, 1:]
        # New rows say nothing of how much the last sweep left.
        rate = contraction(float(residual.sum() - self._new_residual), float(self.residual.sum()))
        # The squared residual is twice the duality gap, which bounds the squared error.
        left = rate * residual
        if self._deflation is not None and self._anchor is not None:
            offsets = self.solution() - self._anchor
            left = (left.sqrt() + self._deflation.squared_error(offsets).sqrt()).square()
            self.iterate += offsets - self._deflation.solve(offsets)
            self._anchor += offsets
        step = Step(self.relative(left), rate)
        slow = self.sweeps and rate > _SLOW
        self._slow = self._slow + (0.5 if self._retuned else 1) if slow else max(self._slow - 1, 0)
        self.residual, self._retuned, self.sweeps = residual, False, self.sweeps + 1
        self._tail = TailAverage(self._tail.value)
        self._begin_sweep()
        return step

    def _pushed(self) -> Tensor:
        """Return G'a."""
        pushed = self.iterate - self.operator.centres
        if self._deflation is not None and self._anchor is not None:
            pushed += self._deflation.force(self.iterate - self._anchor)
        return pushed

    def _deflate(self, factor: Tensor, anchor: Tensor, pushed: Tensor | None = None) -> None:
        """Take this term, keeping the dual variables, whose G'a may be given."""
        free = self.operator.centres + (self._pushed() if pushed is None else pushed)
        self._deflation, self._anchor = Deflation(factor), anchor.clone()
        self.iterate = anchor + self._deflation.solve(free - anchor)
        self._tail = TailAverage(self.iterate)

    def solution(self) -> Tensor:
        return self._tail.value

    def statistics(self, answers: Tensor | None = None) -> Statistics:
        # Averaging would shrink an early estimate of gamma.
        return super().statistics(self.iterate if self._deflation is None else answers)

    def retune(self, operator: Operator, ratio: Tensor) -> bool:
        # z - t hardly depends on the prior's overall size, so a makes up for that.
        typical = ratio.log().mean().exp()
        pushed, answer = self._pushed().mul_(ratio / typical), self.solution()
        quieter = (self.operator.noise / operator.noise).log().mean().div(2).exp()
        self.operator = operator
        if self._deflation is None:
            self.iterate = pushed.add_(operator.centres)
            # The next sweep is judged by how far it moves the average, so that must go on too.
            self._tail = TailAverage(operator.centres.lerp(answer, ratio / typical))
        else:
            # The directions that the data fixes stay where they are in the network's own units.
            self._deflate(self._deflation.factor * ratio * quieter, answer / ratio, pushed)
        self.dual /= typical
        self._retuned = True
        return True

    def record(self) -> Record:
        return super().record() | {
            "average": None if self._tail.value is self.iterate else self._tail.value,
            "sweep": [self._pending, self._sums, self._tail.count],
            **({"new residual": self._new_residual} if self._retuned else {}),
            "scales": [self._damping, self._overlap],
            "slow": [self._slow, self._retuned, self._sketched],
            "deflation": self._deflation and [self._deflation.factor, self._anchor],
        }

    def restore(self, record: Record) -> None:
        super().restore(record)
        average = record["average"]
        self._tail = TailAverage(self.iterate if average is None else average.to(self.dual))
        self._pending, sums, self._tail.count = record["sweep"]
        self._sums = sums.to(self.dual)
        self._damping, overlap = record["scales"]
        self._overlap = overlap.clamp(max=self.operator.peers.size)
        self._slow, self._retuned, self._sketched = record["slow"]
        if self._retuned:
            self._new_residual = record["new residual"].to(self.dual)
        if record["deflation"]:
            factor, self._anchor = (part.to(self.dual) for part in record["deflation"])
            self._deflation = Deflation(factor)
