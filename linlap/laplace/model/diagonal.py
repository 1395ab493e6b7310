"""Estimates of diag(M), the curvature in each weight alone, which shapes the g-prior."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from linlap.laplace.model.examples import Examples
from linlap.laplace.model.training_set import TrainingSet
from linlap.runtime import seeding

_PROBES = 256  # over all batches, which leaves about 9% of error in each entry
ROUGH_BATCHES = 16  # one probe of each is enough for sums over layers
_ROWS = 3072  # at most; they leave about the same error in a convolutional network
_ROWS_PER_EXAMPLE = 4  # in a small set; the first few directions hold nearly all the curvature
_POOL = 5 * _ROWS  # examples to choose among, so that a large set is not read again
_EVEN_SHARE = 0.2  # of the rows go to all examples alike: small curvature can hide large gradients
_HELD = 2**24  # numbers in the rows or probes that exist at one time
_LEAST_HELD = 16  # rows, since each call reads all the weights. The solve will hold more than this
# An entry that rests on fewer rows than this is a matter of luck. Where more than this share of
# a tensor's entries do, as in an embedding, others have been missed altogether.
_FEW_ROWS, _THIN_SHARE = 2.0, 0.05


def estimate(data: TrainingSet, noise: Tensor, seed: int, rough: bool, part: float = 1) -> Tensor:
    """`rough` is good only for sums over layers, which is all that the isotropic prior needs."""
    return by_probes(data, noise, seed, rough) if rough else by_rows(data, noise, seed, part)


def by_probes(data: TrainingSet, noise: Tensor, seed: int, rough: bool) -> Tensor:
    """Return the mean of (J'L e)^2 over random signs e for whole batches."""
    order = seeding.permutation(data.n_batches, "diagonal")[: ROUGH_BATCHES if rough else None]
    batches = round(data.n_batches / data.share)
    probes = 1 if rough else math.ceil(_PROBES / batches)
    at_once = max(1, min(32, 2 * _HELD // data.jacobian.network.size))
    total = noise.new_zeros(data.jacobian.network.size)
    for batch in data.read_with_bar(order, "scaling the prior"):
        shape = batch.curvature.weights.shape
        for start in range(0, probes, at_once):
            count = min(at_once, probes - start)
            draws = seeding.normal(
                (count, *shape), batch.outputs, seed, "probe", batch.index, start
            )
            cotangents = batch.curvature.apply(draws.sign() / batch.by_direction(noise).sqrt())
            total += data.own_jacobian.vjp(batch.inputs, cotangents).square_().sum(0)
    return data.group.total(total) * (batches / len(order) / probes)


def row_count(data: TrainingSet) -> int:
    return min(_ROWS, max(_PROBES, _ROWS_PER_EXAMPLE * data.n_examples))


def by_rows(data: TrainingSet, noise: Tensor, seed: int, part: float = 1) -> Tensor:
    """Return the sum of squares of some examples' own rows, chosen by their curvature.

    A small set has a row or more for every example. If a choice from a large one proves too thin
    for some weights, all of it is probed after all. A dry run takes only a `part` of the rows.
    """
    network = data.jacobian.network
    order = seeding.permutation(data.n_batches, "diagonal")
    order = order[: math.ceil(_POOL * data.n_batches / (data.share * data.n_examples))]
    pooled = data.share * len(order) / data.n_batches
    budget = row_count(data) * part / pooled
    complete = data.n_examples <= _ROWS and part == 1
    may_be_thin = not complete and part == 1  # a dry run's always is
    curvature = float((data.totals.curvature / noise).sum())

    squares, fourths = noise.new_zeros(2, network.size)
    ones = torch.ones_like(squares)
    at_once = max(1, min(data.jacobian.capacity // 2, max(_LEAST_HELD, _HELD // network.size)))
    buffer = noise.new_empty(min(at_once, _ROWS), network.size)
    for batch in data.read_with_bar(order, "scaling the prior"):
        levels = batch.by_direction(noise)
        shares = (batch.curvature.weights / levels).sum(1) / curvature
        wanted = budget * ((1 - _EVEN_SHARE) * shares + _EVEN_SHARE / data.n_examples)
        wanted = wanted.clamp(min=float(complete)) * (shares > 0)
        examples, coefficients = _choose(batch, wanted, seed)
        for start in range(0, len(examples), len(buffer)):
            own = slice(start, start + len(buffer))
            some = batch.take(examples[own])
            cotangents = some.curvature.apply(coefficients[None, own] / levels.sqrt())[0]
            rows = buffer[: len(cotangents)]
            data.own_jacobian.write_rows(some.inputs, cotangents, ones, rows)
            squares += rows.square_().sum(0)
            if may_be_thin:
                fourths += rows.square_().sum(0)
    squares, fourths = data.group.total(squares), data.group.total(fourths)
    if may_be_thin and any(
        thin.float().mean() > _THIN_SHARE
        for thin in network.unflatten(squares.square() < _FEW_ROWS * fourths).values()
    ):
        return by_probes(data, noise, seed, rough=False)
    return squares / pooled


def _choose(batch: Examples, wanted: Tensor, seed: int) -> tuple[Tensor, Tensor]:
    """Give each example `wanted` rows on average. Return each row's example and coefficients.

    An example's directions are dealt out among its rows with random signs, so that it is exact if
    it has a row for each.
    """
    directions = batch.curvature.weights.shape[1]
    draws = seeding.normal((len(wanted), directions + 1), wanted, seed, "rows", batch.index)
    ends = (wanted.double().cumsum(0) + torch.special.ndtr(draws[0, -1])).floor().long()
    counts = ends.diff(prepend=ends.new_zeros(1)).clamp(max=directions)
    examples = torch.repeat_interleave(counts)
    turns = (
        torch.arange(len(examples), device=counts.device)
        - F.pad(counts.cumsum(0), (1, 0))[examples]
    )
    dealt = (
        torch.arange(directions, device=counts.device) % counts[examples, None] == turns[:, None]
    )
    signs = draws[examples, :-1].sign()
    return examples, dealt * signs * wanted[examples, None].clamp(max=1).rsqrt()
