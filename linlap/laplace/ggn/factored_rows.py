"""Blocks of rows for a large network, in which the layers with few positions stay as factors.

Written out, such rows are bound by memory traffic, and only a few fit in a block.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from linlap.autodiff import factors
from linlap.autodiff.factors import Factors
from linlap.autodiff.jacobian import Jacobian, equal_parts
from linlap.laplace.ggn.dense_rows import RowRequest
from linlap.network.inputs import Inputs
from linlap.solvers.rows import RowMatrix

_LEAST_WEIGHTS = 2_000_000  # in the network; below this, whole rows are about as fast
_LEAST_LAYER = 2**16  # weights; a smaller layer's rows cost less than the operations on factors
# Factors cost a product for each position and column. Past either of these, rows are cheaper.
_MOST_POSITIONS, _MOST_PRODUCTS = 16, 330
_LEAST_SHARE = 0.5  # of the weights must be in such layers
_WHOLE_ROWS = 8  # written at a time, for inputs on which the layers are used in another way


@dataclass(frozen=True)
class Factoring:
    """The weights whose rows stay as factors."""

    transposed: dict[str, bool]  # by name: whether it is stored as (inputs, outputs)
    row_numbers: int  # that a block holds for each row


def choose(jacobian: Jacobian, columns: int) -> Factoring | None:
    """Return None if whole rows are as good, as on a GPU, whose blocks are large anyway."""
    network = jacobian.network
    if network.size < _LEAST_WEIGHTS or network.device.type != "cpu":
        return None
    transposed, factored, numbers = {}, 0, 0
    for name, (positions, is_transposed) in jacobian.dispatch.positions.items():
        weight = network.weights[name]
        is_cheap = positions <= min(_MOST_POSITIONS, _MOST_PRODUCTS / columns)
        if is_cheap and weight.numel() >= _LEAST_LAYER:
            transposed[name] = is_transposed
            factored += weight.numel()
            numbers += positions * (len(weight) + weight[0].numel())
            numbers += weight.numel() // min(factors.SKETCH_GROUPS, *weight.flatten(1).shape)
    if factored < _LEAST_SHARE * network.size:
        return None
    return Factoring(transposed, network.size - factored + numbers)


class FactoredWriter:
    """Fills one block after another, in the same memory."""

    def __init__(
        self, jacobian: Jacobian, factoring: Factoring, scale: Tensor, size: int, dtype: torch.dtype
    ) -> None:
        self._jacobian, self._factoring, self._scale = jacobian, factoring, scale
        places = jacobian.network.unflatten(torch.arange(len(scale), device=scale.device))
        others = {name: x for name, x in places.items() if name not in factoring.transposed}
        none = scale.new_zeros(0).long()
        self.columns = torch.cat([none, *(x.flatten() for x in others.values())])
        self._written = scale.new_empty(size, len(self.columns), dtype=dtype)
        slots = self._written.split([x.numel() for x in others.values()], 1) if others else ()
        self._slots = {
            name: slot.view(size, *x.shape)
            for (name, x), slot in zip(others.items(), slots, strict=True)
        }
        self.scales = self.matrices(scale)
        self._sketch_scales = {
            name: factors.sketched(x).to(dtype) for name, x in self.scales.items()
        }
        widths = [len(x) for x in self._sketch_scales.values()]
        self._sketch = self._written.new_empty(size, sum(widths))
        self._sketch_slots = dict(zip(self.scales, self._sketch.split(widths, 1), strict=True))
        self._factors: dict[str, list[Factors]] = defaultdict(list)
        self._whole: list[Callable[[], Iterator[tuple[slice, Tensor]]]] = []

    def matrices(self, vectors: Tensor) -> dict[str, Tensor]:
        """Return views of the factored weights, each (..., outputs, inputs)."""
        parts, lead = self._jacobian.network.unflatten(vectors), vectors.ndim
        return {
            name: parts[name].mT if transposed else parts[name].flatten(lead)
            for name, transposed in self._factoring.transposed.items()
        }

    def write(self, rows: RowRequest, start: int) -> None:
        """Take the block's rows from number `start` on."""
        inputs, cotangents, examples = rows.inputs, rows.cotangents, rows.examples
        own = slice(start, start + len(examples))
        self._sketch[own] = 0
        found: list[tuple[str, Factors]] = []

        def keep(first: int, name: str, patches: Tensor, gradients: Tensor, index: Tensor) -> None:
            found.append((name, Factors.of(patches, gradients, index, start + first)))
            slot = self._sketch_slots[name][start + first :][: len(index)]
            slot.addcmul_(factors.sketch(patches[index], gradients), self._sketch_scales[name])

        layerwise, dtype = self._jacobian.dispatch.layerwise, self._written.dtype
        assert layerwise is not None
        try:
            for part in equal_parts(len(examples), self._jacobian.rows_per_call(inputs)):
                slots = {name: slot[own][part] for name, slot in self._slots.items()}
                some = inputs, examples[part], cotangents[part]
                layerwise.write(*some, self._scale, slots, dtype, partial(keep, part.start))
        except NotImplementedError:
            return self._write_whole(partial(self._whole_rows, inputs, cotangents, examples, start))
        for name, factor in found:
            self._factors[name].append(factor)

    def _whole_rows(
        self, inputs: Inputs, cotangents: Tensor, examples: Tensor, start: int
    ) -> Iterator[tuple[slice, Tensor]]:
        for some, ids in zip(*(x.split(_WHOLE_ROWS) for x in (cotangents, examples)), strict=True):
            rows = self._scale.new_empty(len(ids), len(self._scale))
            self._jacobian.write_rows(inputs, some, self._scale, rows, ids)
            yield slice(start, start := start + len(ids)), rows

    def _write_whole(self, compute: Callable[[], Iterator[tuple[slice, Tensor]]]) -> None:
        """Rows that have no factors are computed again for each product."""
        self._whole.append(compute)
        for own, rows in compute():
            self._written[own] = rows[:, self.columns]
            for name, matrices in self.matrices(rows).items():
                self._sketch_slots[name][own] = factors.sketched(matrices)

    def block(self, ids: Tensor, targets: Tensor, noise: Tensor, groups: Tensor) -> "FactoredRows":
        """Return the rows written since the last block, in float64 if `targets` is."""
        dtype = torch.float64 if targets.dtype == torch.float64 else self._written.dtype
        written = RowMatrix(ids, self._written[: len(ids)].to(dtype), targets, noise, groups)
        joined = {name: Factors.join(parts, dtype) for name, parts in self._factors.items()}
        whole, self._whole, self._factors = self._whole, [], defaultdict(list)
        return FactoredRows(self, written, self._sketch[: len(ids)].to(dtype), joined, whole)


class FactoredRows:
    """`HeldRows` whose products are exact, and whose Gram matrix is estimated from a sketch."""

    def __init__(
        self,
        writer: FactoredWriter,
        written: RowMatrix,
        sketch: Tensor,
        factored: dict[str, Factors],
        whole: list[Callable[[], Iterator[tuple[slice, Tensor]]]],
    ) -> None:
        self.ids, self.targets = written.ids, written.targets
        self.noise, self.groups = written.noise, written.groups
        self._writer, self._written, self._sketch = writer, written, sketch
        self._factored, self._whole = factored, whole

    def _whole_rows(self, like: Tensor) -> Iterator[tuple[slice, Tensor]]:
        for compute in self._whole:
            for own, rows in compute():
                yield own, rows.index_fill_(1, self._writer.columns, 0).to(like)

    def gram(self) -> Tensor:
        return self._written.gram().addmm_(self._sketch, self._sketch.T)

    def matvec(self, weights: Tensor) -> Tensor:
        writer = self._writer
        products = self._written.matvec(weights.index_select(1, writer.columns))
        matrices = writer.matrices(weights)
        for name, part in self._factored.items():
            part.matvec(matrices[name], writer.scales[name], products)
        for own, rows in self._whole_rows(weights):
            products[:, own] += weights @ rows.T
        return products

    def add_rmatvec(self, weights: Tensor, values: Tensor) -> None:
        writer = self._writer
        moves = weights.new_zeros(len(weights), len(writer.columns))
        self._written.add_rmatvec(moves, values)
        weights.index_add_(1, writer.columns, moves)
        matrices = writer.matrices(weights)
        for name, part in self._factored.items():
            part.add_rmatvec(matrices[name], writer.scales[name], values)
        for own, rows in self._whole_rows(weights):
            weights.addmm_(values[:, own], rows)
