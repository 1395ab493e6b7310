"""Rows of G that are written out: the requests for them, and their cache between sweeps."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from linlap.autodiff.jacobian import Jacobian
from linlap.network.pytree import Inputs, form_of, is_separable, joined, take
from linlap.solvers.rows import RowMatrix

_MOST_BYTES = 2**31  # enough for a first try on a few hundred images of a small ResNet
_LEAST_FLOPS = 1e6  # in a forward pass. Below this a row costs about what its copy does
_LEAST_SHARE = 0.5  # of the rows must fit, or the memory buys too little


@dataclass(frozen=True)
class RowRequest:
    """Row i is cotangents[i]' J(inputs[examples[i]]), for sorted `examples`."""

    ids: Tensor
    inputs: Inputs
    cotangents: Tensor
    examples: Tensor

    def __len__(self) -> int:
        return len(self.ids)


def merged(requests: Iterable[RowRequest], most: Callable[[Inputs], int]) -> Iterator[RowRequest]:
    """Yield the same rows in the same order, with neighbours joined up to `most` rows.

    Thinning leaves a few rows of each batch, and a call for them costs a GPU as much as a full one.
    """
    waiting: list[RowRequest] = []
    form = None
    for request in requests:
        limit, last, form = most(request.inputs), form, form_of(request.inputs)
        if waiting and (form != last or sum(map(len, waiting)) + len(request) > limit):
            yield _joined(waiting)
            waiting = []
        if not is_separable(request.inputs) or len(request) >= limit:
            yield request
        else:
            waiting.append(_without_its_batch(request))
    if waiting:
        yield _joined(waiting)


def _without_its_batch(request: RowRequest) -> RowRequest:
    """Keep an input for each row. Counting the distinct ones would make a GPU's host wait."""
    firsts = torch.searchsorted(request.examples, request.examples)
    inputs = take(request.inputs, request.examples)
    return RowRequest(request.ids, inputs, request.cotangents, firsts)


def _joined(parts: list[RowRequest]) -> RowRequest:
    examples, start = [], 0
    for part in parts:
        examples.append(part.examples + start)
        start += len(part)
    ids, inputs, cotangents = joined([(x.ids, x.inputs, x.cotangents) for x in parts])
    return RowRequest(ids, inputs, cotangents, torch.cat(examples))


class RowCache:
    """A small job's rows by id, at the first prior's scale. A copy is cheaper than a gradient."""

    def __init__(self, spare_bytes: float = 0.0, flops: float = 0.0, rounds: bool = False) -> None:
        """With `rounds`, rows may be kept in bfloat16, which moves each by about 0.2%."""
        self._room = min(spare_bytes, _MOST_BYTES) if flops >= _LEAST_FLOPS else 0.0
        self._rounds = rounds
        self._slots: dict[int, int] = {}
        self._rows = self._scale = torch.empty(0, device="cpu")

    def expect(self, count: int, scale: Tensor, dtype: torch.dtype) -> None:
        """Make room, if enough of so many rows fit. On a GPU, looking up ids would stall it."""
        if len(self._rows) or not scale.is_cpu:
            return
        if self._rounds and count * len(scale) * dtype.itemsize > self._room:
            dtype = torch.bfloat16
        capacity = int(self._room // (len(scale) * dtype.itemsize))
        if capacity >= max(1, _LEAST_SHARE * count):
            # A weaker prior brings in more rows. Pages take no memory until they are written.
            shape = min(capacity, 4 * count), len(scale)
            self._rows, self._scale = scale.new_empty(shape, dtype=dtype), scale

    def fill(
        self,
        ids: Tensor,
        scale: Tensor,
        out: Tensor,
        write: Callable[[Tensor | slice, Tensor], None],
    ) -> None:
        """Put these rows in `out`. `write` computes those at some of the places."""
        if not len(self._rows):
            return write(slice(None), out)
        names = ids.tolist()
        missing = [place for place, name in enumerate(names) if name not in self._slots]
        if len(missing) == len(names):
            write(slice(None), out)
        elif missing:
            fresh = torch.empty_like(out[: len(missing)])
            write(ids.new_tensor(missing), fresh)
            out[missing] = fresh
        ratio = None if scale is self._scale else scale / self._scale
        for place, name in enumerate(names):
            if name not in self._slots and len(self._slots) < len(self._rows):
                self._slots[name] = len(self._slots)
                self._rows[self._slots[name]] = out[place] if ratio is None else out[place] / ratio
            if name in self._slots:  # also a fresh one, so that every sweep has the same rounding
                out[place] = self._rows[self._slots[name]]
                if ratio is not None:
                    out[place] *= ratio


class RowWriter:
    """Fills one block of whole rows after another, in the same memory."""

    def __init__(
        self, jacobian: Jacobian, kept: RowCache, scale: Tensor, size: int, dtype: torch.dtype
    ) -> None:
        self._jacobian, self._kept, self._scale = jacobian, kept, scale
        self._matrix = scale.new_empty(size, len(scale), dtype=dtype)

    def write(self, rows: RowRequest, start: int) -> None:
        """Take the block's rows from number `start` on."""

        def compute(some: Tensor | slice, out: Tensor) -> None:
            cotangents, examples = rows.cotangents[some], rows.examples[some]
            self._jacobian.write_rows(rows.inputs, cotangents, self._scale, out, examples)

        self._kept.fill(rows.ids, self._scale, self._matrix[start : start + len(rows)], compute)

    def block(self, ids: Tensor, targets: Tensor, noise: Tensor, groups: Tensor) -> RowMatrix:
        """Return the rows written since the last block, in float64 if `targets` is."""
        matrix = self._matrix[: len(ids)]
        matrix = matrix.double() if targets.dtype == torch.float64 else matrix
        return RowMatrix(ids, matrix, targets, noise, groups)
