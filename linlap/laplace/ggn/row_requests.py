"""What the Jacobian needs to compute some rows, joined across batches where they are few.

Thinning leaves a few rows of each batch, and a call for them starts as many kernels as a full one.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from linlap.network.inputs import (
    Inputs,
    form_of,
    is_separable,
    joined,
    take,
)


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
    """Yield the same rows in the same order, with neighbours joined up to `most` rows."""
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
