"""Blocks of rows for a large network, in which the layers with few positions stay as factors.

Written out, such rows are bound by memory traffic, and only a few fit in a block.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from linlap.autodiff.jacobian import Jacobian, equal_parts
from linlap.laplace.ggn.dense_rows import RowRequest
from linlap.solvers.rows import RowMatrix

_LEAST_WEIGHTS = 2_000_000  # in the network; below this, whole rows are about as fast
_LEAST_LAYER = 2**16  # weights; a smaller layer's rows cost less than the operations on factors
# Factors cost a product for each position and column. Past either of these, rows are cheaper.
_MOST_POSITIONS, _MOST_PRODUCTS = 16, 330
_LEAST_SHARE = 0.5  # of the weights must be in such layers
_WHOLE_ROWS = 8  # written at a time, for inputs on which the layers are used in another way
# The share of the weights in a `_sketch` is one over this. On ResNet-18 that is half as many as
# are written out anyway, and a sweep gains as much as with small blocks that are exact.
_SKETCH_GROUPS = 32


@dataclass(frozen=True)
class Factors:
    """A layer's part of some rows, held as its inputs and its gradients.

    Row r is the sum of gradients[m] patches[sources[m]]' over the terms m with rows[m] = r.
    The methods take the weight's scales, and vectors, shaped (outputs, inputs).
    """

    patches: Tensor  # (the examples' positions, inputs)
    gradients: Tensor  # (terms, outputs)
    sources: Tensor
    rows: Tensor

    @staticmethod
    def of(patches: Tensor, gradients: Tensor, examples: Tensor, first_row: int) -> "Factors":
        """Take (examples, positions, inputs), (rows, positions, outputs) and each row's example."""
        positions = patches.shape[1]
        terms = torch.arange(len(examples) * positions, device=examples.device)
        rows = terms // positions
        sources = examples[rows] * positions + terms % positions
        return Factors(patches.flatten(0, 1), gradients.flatten(0, 1), sources, first_row + rows)

    @staticmethod
    def join(parts: Sequence["Factors"], dtype: torch.dtype) -> "Factors":
        sources, start = [], 0
        for part in parts:
            sources.append(start + part.sources)
            start += len(part.patches)
        return Factors(
            torch.cat([part.patches for part in parts]).to(dtype),
            torch.cat([part.gradients for part in parts]).to(dtype),
            torch.cat(sources),
            torch.cat([part.rows for part in parts]),
        )

    def matvec(self, vectors: Tensor, scale: Tensor, out: Tensor) -> None:
        """Add the rows' products with these vectors to `out`, (k, rows)."""
        for vector, products in zip(vectors, out, strict=True):
            moves = self.patches @ (vector * scale).to(self.patches).T
            terms = moves.index_select(0, self.sources).mul_(self.gradients)
            products.index_add_(0, self.rows, terms.sum(1, dtype=out.dtype))

    def add_rmatvec(self, vectors: Tensor, scale: Tensor, values: Tensor) -> None:
        """Add to each vector the rows times its `values`, (k, rows)."""
        gradients = self.gradients.to(values)
        for vector, coefficients in zip(vectors, values, strict=True):
            pushed = gradients.new_zeros(len(self.patches), gradients.shape[1])
            pushed.index_add_(0, self.sources, gradients * coefficients[self.rows, None])
            vector.addcmul_((pushed.to(self.patches).T @ self.patches).to(vector), scale)


def _groups(outputs: int, inputs: int) -> tuple[int, int, int]:
    count = min(_SKETCH_GROUPS, outputs, inputs)
    return count, outputs // count, inputs // count


def _sketched(matrices: Tensor) -> Tensor:
    """Return the diagonal blocks of (..., outputs, inputs), enlarged to stand for all of it.

    Unlike a choice of channels, they miss no channel that is rare and so has a large scale.
    """
    count, height, width = _groups(*matrices.shape[-2:])
    blocks = matrices[..., : count * height, : count * width].unflatten(-1, (count, width))
    blocks = blocks.unflatten(-3, (count, height)).diagonal(dim1=-4, dim2=-2).movedim(-1, -3)
    return blocks.flatten(-3) * (matrices.shape[-2:].numel() / (count * height * width)) ** 0.5


def _sketch(patches: Tensor, gradients: Tensor) -> Tensor:
    """Return the entries that `_sketched` takes, for rows given as (rows, positions, ...)."""
    count, height, width = _groups(gradients.shape[-1], patches.shape[-1])
    left = gradients[..., : count * height].unflatten(-1, (count, height))
    right = patches[..., : count * width].unflatten(-1, (count, width))
    return (left.permute(0, 2, 3, 1) @ right.transpose(1, 2)).flatten(1)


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
            numbers += weight.numel() // min(_SKETCH_GROUPS, *weight.flatten(1).shape)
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
        self._sketch_scales = {name: _sketched(x).to(dtype) for name, x in self.scales.items()}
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
            slot.addcmul_(_sketch(patches[index], gradients), self._sketch_scales[name])

        layerwise, dtype = self._jacobian.dispatch.layerwise, self._written.dtype
        assert layerwise is not None
        try:
            for part in equal_parts(len(examples), self._jacobian.rows_per_call(inputs)):
                slots = {name: slot[own][part] for name, slot in self._slots.items()}
                some = inputs, examples[part], cotangents[part]
                layerwise.write(*some, self._scale, slots, dtype, partial(keep, part.start))
        except NotImplementedError:
            return self._write_whole(partial(self._whole_rows, rows, start))
        for name, factor in found:
            self._factors[name].append(factor)

    def _whole_rows(self, request: RowRequest, start: int) -> Iterator[tuple[slice, Tensor]]:
        inputs, cotangents, examples = request.inputs, request.cotangents, request.examples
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
                self._sketch_slots[name][own] = _sketched(matrices)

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
