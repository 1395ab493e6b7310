"""The linearised network as the solvers' operator: G = L'J times the prior's deviations."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional as F

from linlap.autodiff.jacobian import Jacobian
from linlap.laplace.ggn.dense_rows import RowCache, RowRequest, RowWriter, merged
from linlap.laplace.ggn.factored_rows import FactoredWriter, Factoring
from linlap.laplace.model.examples import Examples
from linlap.laplace.model.training_set import TrainingSet
from linlap.runtime import seeding
from linlap.solvers.operator import Operator
from linlap.solvers.rows import HeldRows

_BATCH_STRIDE = 2**40  # a row's id is its batch's index times this, plus its place in the batch
# Thinning to fewer rows than this saves little, and leaves too few for its errors to average out.
# The same goes for fewer than this share of the examples, which cost half a forward pass.
_CHEAP_ROWS, _CHEAP_SHARE = 2000, 1 / 8
# With far more rows than weights, a weak prior overstates what a row matters. Thinning then leaves
# about 10 rows a weight, and still every row with a curvature of a fifth, for the rare classes.
_TALL_MARGIN, _TALL_VARIANCE = 8, 4.0
_OUTPUTS_AT_ONCE = 2**24  # numbers in the outputs for which rows are written, or that are monitored
# The inputs at which predictions are monitored: enough for this many outputs, within these bounds.
_MONITORED_OUTPUTS, _MONITORED_INPUTS = 256, (16, 64)


@dataclass(frozen=True, eq=False)
class GGNOperator(Operator):
    """`centres` has the prior's draws, an update's shift, and the mode if it is solved for here."""

    data: TrainingSet
    centres: Tensor
    n_samples: int
    scale: Tensor  # (weights,), the prior's standard deviations
    noise: Tensor
    logit_variance: float  # under the prior
    key: tuple[int | str, ...]  # fixes the draws of the noise; it begins with the seed
    block_rows: int
    row_dtype: torch.dtype
    tolerance: float  # of the solve
    mode_start: Tensor | None = None  # if a softmax's mode is wanted
    # In an update, `centres` are samples given the batches before this one, and this their gamma.
    first_new: int = 0
    known_dimension: float = 0.0
    shifts: bool = False  # whether a column is fitted to the network's errors on the new batches
    kept: RowCache = field(default_factory=RowCache)
    factoring: Factoring | None = None  # without one, the rows are written out
    _ids: dict[float, Tensor] = field(default_factory=dict)  # by threshold

    def __post_init__(self) -> None:
        data, exact_grams = self.data, self.factoring is None
        vars(self).update(n_batches=data.n_batches, peers=data.group, exact_grams=exact_grams)

    def retuned(self, fresh: "GGNOperator") -> "GGNOperator":
        """Return this one, with its precisions and its kept rows, at another's prior and noise."""
        noise = fresh.noise.to(self.centres)
        return replace(self, scale=fresh.scale, noise=noise, logit_variance=fresh.logit_variance)

    def sizes(self, answers: Tensor) -> Tensor:
        sizes = super().sizes(answers)
        # A sample's is gamma on average. Far more than that can be is error, and no yardstick.
        sizes[: self.n_samples].clamp_(max=2 * self.data.jacobian.network.size)
        return sizes

    def _unit_targets(self, batch: Examples) -> Tensor:
        """Return the columns' targets, (k, examples, directions), over their noise's deviation."""
        weights = batch.curvature.weights
        shape = (self.n_samples, *weights.shape)
        draws = seeding.normal(shape, self.centres, *self.key, "noise", batch.index) * (weights > 0)
        columns = []
        if self.shifts:
            columns.append(batch.likelihood.shift_targets(batch.outputs, batch.residual()))
        if len(self.centres) > self.n_samples + self.shifts:
            columns.append(batch.response())
        return torch.cat([draws, *(x / batch.by_direction(self.noise).sqrt() for x in columns)])

    def _threshold(self, thinning: float) -> float:
        """Return the curvature below which a row is thinned: there |g|^2 is about `thinning`.

        Where the mode is a column, each row holds a target for it, and none is thinned.
        """
        if not self.data.likelihood.classifies:
            return 0.0
        cheap = max(_CHEAP_ROWS, _CHEAP_SHARE * self.data.n_examples)
        curvature = float(self.data.totals.curvature.sum())
        # Whatever the prior, a logit's mean posterior variance is at most weights / curvature.
        bounded = max(_TALL_MARGIN * len(self.scale) / curvature, _TALL_VARIANCE)
        return min(thinning / min(self.logit_variance, bounded), curvature / cheap)

    def row_ids(self, thinning: float) -> Tensor:
        """Keep a row of curvature c with probability min(1, c / threshold)."""
        threshold = self._threshold(thinning)
        if threshold not in self._ids:
            found = [self.centres.new_zeros(0).long()]
            for batch in self.data.own_outputs():
                weights = batch.curvature.weights.flatten()
                lottery = seeding.uniform(weights.shape, self.key[0], "thinning", batch.index)
                kept = (weights > lottery.to(weights) * threshold).nonzero()[:, 0]
                found.append(batch.index * _BATCH_STRIDE + kept)
            self._ids.clear()
            self._ids[threshold] = torch.cat(self.peers.gather(torch.cat(found))).sort().values
        return self._ids[threshold]

    def blocks(self, ids: Tensor, thinning: float, order: int) -> Iterator[HeldRows]:
        edges = torch.arange(self.n_batches + 1, device=ids.device) * _BATCH_STRIDE
        starts = torch.searchsorted(ids, edges).tolist()
        batches = {i: ids[starts[i] : starts[i + 1]] for i in self.order_of(order)}
        batches = {index: own for index, own in batches.items() if len(own)}
        shares = [sum(len(batches[i]) for i in share) for share in self.data.shares(batches)]
        # Blocks of one size, which matrix products are fast at, and as many in each process.
        size = max(1, min(max(shares), self.block_rows))
        writer = self._writer(size, max(shares) if thinning else 0)
        none = (ids[:0], self.centres[:, :0], self.noise[:0], ids[:0])
        pieces = self._pieces(batches, self._threshold(thinning), size)

        def of_one_block(parts: list[tuple[Tensor, ...]]) -> Iterator[RowRequest]:
            room = size
            for request, fields in pieces:
                parts.append((request.ids, *fields))
                yield request
                if not (room := room - len(request)):
                    return

        for _ in range(-(-max(shares) // size)):
            parts: list[tuple[Tensor, ...]] = [none]
            filled = 0
            for request in merged(of_one_block(parts), self.data.own_jacobian.rows_per_call):
                writer.write(request, filled)
                filled += len(request)
            row_ids, targets, noise, groups = (torch.cat(x, -1) for x in zip(*parts, strict=True))
            block = writer.block(row_ids, targets, noise, groups)
            if self.first_new:
                is_new = row_ids >= self.first_new * _BATCH_STRIDE
                block.targets = targets.where(is_new, block.matvec(self.centres))
            yield block

    def _writer(self, size: int, reread: int) -> FactoredWriter | RowWriter:
        """A solver that takes every row reads it only once, so that none is `reread`."""
        jacobian = self.data.own_jacobian
        if self.factoring is not None:
            return FactoredWriter(jacobian, self.factoring, self.scale, size, self.row_dtype)
        if reread:
            self.kept.expect(reread, self.scale, self.row_dtype)
        return RowWriter(jacobian, self.kept, self.scale, size, self.row_dtype)

    def _pieces(
        self, batches: dict[int, Tensor], threshold: float, size: int
    ) -> Iterator[tuple[RowRequest, tuple[Tensor, ...]]]:
        """Yield rows of one batch and one block, with their targets, noise and groups."""
        limit, room = max(1, _OUTPUTS_AT_ONCE // self.data.jacobian.output_shape.numel()), size
        for batch in self.data.read_own(batches):
            ids = batches[batch.index]
            targets = self._unit_targets(batch).flatten(1)
            weights = batch.curvature.weights.flatten()
            while count := min(len(ids), room, limit):
                piece, ids, room = ids[:count], ids[count:], room - count or size
                places = piece % _BATCH_STRIDE
                groups = places % len(self.noise)
                # A row kept with probability p counts 1 / p times, as if it had less noise.
                chance = (weights[places] / threshold).clamp(max=1) if threshold else 1
                noise = self.noise[groups] * chance
                yield _request(batch, piece), (targets[:, places] * noise.sqrt(), noise, groups)

    def order_of(self, order: int) -> list[int]:
        shuffled = seeding.permutation(self.n_batches, *self.key, "order", order)
        # In an update only the new batches have anything to say at first.
        return shuffled if order else sorted(shuffled, key=lambda index: index < self.first_new)

    def batches(self, order: int | None) -> Iterator["Products"]:
        batches = self.data.read(range(self.n_batches) if order is None else self.order_of(order))
        jacobian = self.data.jacobian
        return (Products(x, jacobian, self.scale, self.noise, self._targets) for x in batches)

    def _targets(self, rows: "Products") -> Tensor:
        if rows.batch.index < self.first_new:
            return rows.matvec(self.centres)
        return self._unit_targets(rows.batch).flatten(1) * rows.noise.sqrt()

    def monitor(self, answers: Tensor) -> Tensor:
        """Return J z at some fixed training inputs, (k, inputs, outputs)."""
        outputs, (fewest, most) = self.data.jacobian.output_shape.numel(), _MONITORED_INPUTS
        count = min(max(_MONITORED_OUTPUTS // outputs, fewest), most)
        count = max(1, min(count, _OUTPUTS_AT_ONCE // (len(answers) * outputs)))
        batch = next(self.data.read([self.n_batches - 1])).take(slice(count))
        values = self.data.jacobian.jvp(batch.inputs, answers.to(self.scale) * self.scale)
        if (likelihood := self.data.likelihood).classifies:
            # The data says nothing of a shift of all the logits, which would hide all the rest.
            probs, logits = (likelihood.to_classes(x) for x in (batch.outputs, values))
            shares = probs.softmax(-1).flatten(0, -2).mean(0)
            values = likelihood.from_classes(logits - (logits @ shares)[..., None])
        values = values.reshape(*values.shape[:2], -1)
        return values[..., :: -(-outputs // _MONITORED_OUTPUTS)].clone()


@dataclass(eq=False)
class Products:
    """One batch's `Rows` through products with the Jacobian, whose precision may be the lower."""

    batch: Examples
    jacobian: Jacobian
    scale: Tensor
    levels: Tensor  # the noise, by group
    find_targets: Callable[["Products"], Tensor]

    @cached_property
    def targets(self) -> Tensor:
        return self.find_targets(self)

    def __post_init__(self) -> None:
        rows = self.batch.curvature.weights.numel()
        self.groups = torch.arange(rows, device=self.levels.device) % len(self.levels)
        self.noise = self.levels[self.groups]

    def matvec(self, weights: Tensor) -> Tensor:
        tangents = self.jacobian.jvp(self.batch.inputs, weights.to(self.scale) * self.scale)
        return self.batch.curvature.transpose(tangents).flatten(1).to(self.levels)

    def add_rmatvec(self, weights: Tensor, values: Tensor) -> None:
        curvature = self.batch.curvature
        cotangents = curvature.apply(values.to(self.scale).unflatten(1, curvature.weights.shape))
        weights.addcmul_(self.jacobian.vjp(self.batch.inputs, cotangents), self.scale)


def _request(batch: Examples, ids: Tensor) -> RowRequest:
    directions, places = batch.curvature.weights.shape[1], ids % _BATCH_STRIDE
    examples = places // directions
    selector = F.one_hot(places % directions, directions).to(batch.outputs)
    cotangents = batch.take(examples).curvature.apply(selector[None])[0]
    return RowRequest(ids, batch.inputs, cotangents, examples)
