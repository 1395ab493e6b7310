"""Inputs that a classifier has not seen: midpoints of training examples and their neighbours."""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from linlap.data.fingerprints import hash_examples
from linlap.laplace.model.training_set import TrainingSet
from linlap.network import pytree
from linlap.network.pytree import Inputs
from linlap.runtime import seeding

WANTED = 768  # midpoints, which give a classifier's doubt to about a point
_FEWEST = 32  # below which the estimate is mostly noise
_POOL = 4096  # examples among which a neighbour is sought, unless too few of them share a class
_BYTES = 2**29  # for the pairs of inputs
_ONE_WAY = 2 / 3  # of the errors. The blur of photographs' midpoints sends up to half of them so.
_SAME = 1e-5  # a squared distance, relative to the squared length, that only rounding gives


@dataclass(frozen=True, eq=False)
class _Batch:
    """Examples that count. Two may be averaged if they have the same key."""

    inputs: Inputs
    targets: Tensor
    keys: list[Hashable]
    points: Tensor  # (examples, numbers): the parts of the inputs that can be averaged


def midpoints(data: TrainingSet, most: int, seed: int) -> list[tuple[Inputs, Tensor]]:
    """Return batches of midpoints with their targets, or none where a midpoint makes no sense.

    Each of some training examples is averaged with its nearest neighbour of the same class. `most`
    is how many the caller has room for.
    """
    has_one_label = data.likelihood.to_classes(_no_outputs(data, 1)).shape[:-1].numel() == 1
    if not has_one_label or not pytree.is_separable(data.jacobian.network.example):
        return []
    order = seeding.permutation(data.n_batches, seed, "midpoints")
    parts = pytree.tensors(next(data.source.read(order[:1]))[0])
    continuous = [_is_continuous(x) for x in parts]
    if not any(continuous):
        return []
    room = min(_BYTES, data.jacobian.memory / 8) / (12 * sum(x[0].numel() for x in parts))
    wanted = int(max(min(WANTED, most, room), 2 * _FEWEST))

    # From all of the pool, since a stream's batch may hold a single class.
    anchors, read, stride = [], 0, max(1, min(_POOL, data.n_examples) // wanted)
    for batch in _read(data, order, continuous):
        for row in range(-read % stride, len(batch.keys), stride):
            anchors.append(_Anchor(batch, row))
        read += len(batch.keys)
        if len(anchors) >= wanted:
            break
    del anchors[wanted:]
    _find_neighbours(anchors, _read(data, order, continuous))

    paired = sorted((a for a in anchors if a.neighbour is not None), key=lambda a: a.shapes)
    pairs = ((anchor.midpoint(continuous), anchor.target) for anchor in paired)
    return list(pytree.rebatched(pairs, data.batch_size)) if len(paired) >= _FEWEST else []


def change_class(answers: Tensor, labels: Tensor) -> bool:
    """Return whether averaging has itself moved inputs to other classes, as it makes noise quieter.

    The errors between two classes then go one way, where a network's own go both ways. Bowker's
    statistic, less its value by chance, counts those that go one way.
    """
    pairs = zip(labels.flatten().tolist(), answers.flatten().tolist(), strict=True)
    errors = Counter(pair for pair in pairs if pair[0] != pair[1])
    both_ways = [(errors[a, b], errors[b, a]) for a, b in {tuple(sorted(pair)) for pair in errors}]
    one_way = sum((there - back) ** 2 / (there + back) - 1 for there, back in both_ways)
    return one_way > _ONE_WAY * errors.total()


class _Anchor:
    """An example, and the nearest of those that it has been shown."""

    def __init__(self, batch: _Batch, row: int) -> None:
        self.inputs, self.target = pytree.take(batch.inputs, [row]), batch.targets[[row]]
        self.key, self.point = batch.keys[row], batch.points[row].clone()
        self.shapes = [x.shape for x in pytree.tensors(self.inputs)]
        self.neighbour: Inputs = None
        self.distance = math.inf

    def midpoint(self, continuous: Sequence[bool]) -> Inputs:
        pairs = zip(
            pytree.tensors(self.inputs), pytree.tensors(self.neighbour), continuous, strict=True
        )
        parts = (((a.double() + b) / 2).to(a.dtype) if averages else a for a, b, averages in pairs)
        return pytree.with_tensors(self.inputs, parts)


def _find_neighbours(anchors: list[_Anchor], batches: Iterator[_Batch]) -> None:
    """Read the pool, and more for as long as half of the anchors have no neighbour."""
    by_key, read = defaultdict(list), 0
    for anchor in anchors:
        by_key[anchor.key].append(anchor)
    for batch in batches:
        rows_by_key = defaultdict(list)
        for row, key in enumerate(batch.keys):
            rows_by_key[key].append(row)
        for key, rows in rows_by_key.items():
            if own := by_key.get(key):
                distances = _distances(torch.stack([a.point for a in own]), batch.points[rows])
                least, places = distances.min(1)
                for anchor, distance, place in zip(own, least.tolist(), places, strict=True):
                    if distance < anchor.distance:
                        anchor.distance = distance
                        anchor.neighbour = pytree.take(batch.inputs, [rows[place]])
        read += len(batch.keys)
        if read >= _POOL and 2 * sum(a.neighbour is None for a in anchors) <= len(anchors):
            return


def _distances(anchors: Tensor, others: Tensor) -> Tensor:
    """Return the squares, and infinity for a copy, whose midpoint the network has seen."""
    anchors, others = anchors - others[0], others - others[0]  # so that no large mean cancels
    squares = anchors.square().sum(1, keepdim=True) + others.square().sum(1)
    distances = squares - 2 * anchors @ others.T
    return distances.where(distances > _SAME * squares, math.inf)


def _is_continuous(x: Tensor) -> bool:
    """Tell measurements from ids, codes and masks, whichever type they are kept in."""
    if not (x.is_floating_point() or x.dtype == torch.uint8):
        return False
    are_pixels = x.ndim > 2 and x.numel() > 0 and bool(x.max() > 1)
    return are_pixels or (x.is_floating_point() and bool(x.frac().any()))


def _no_outputs(data: TrainingSet, size: int) -> Tensor:
    """Return a stand-in for outputs of which only the shape matters."""
    return torch.zeros((), device="cpu").expand(size, *data.jacobian.output_shape)


def _read(data: TrainingSet, order: list[int], continuous: Sequence[bool]) -> Iterator[_Batch]:
    """Yield the user's own inputs, on the CPU. The network does not run."""
    for index, pair in zip(order, data.source.read(order), strict=True):
        inputs, targets = pytree.with_tensors(
            pair, (x.detach().cpu() for x in pytree.tensors(pair))
        )
        outputs, weight = _no_outputs(data, pytree.count(inputs)), data.source.weight(index)
        aligned = data.likelihood.align(outputs, targets)
        counts = data.likelihood.counts(outputs, aligned).flatten(1)
        counts = counts if weight is None else counts * weight.cpu()
        if not len(rows := counts.any(1).nonzero()[:, 0]):
            continue
        inputs = pytree.take(inputs, rows)
        parts = list(zip(pytree.tensors(inputs), continuous, strict=True))
        shapes = tuple(x.shape[1:] for x, _ in parts)
        labels = data.likelihood.labels(aligned)[rows]
        hashes = hash_examples([x for x, averages in parts if not averages], labels, None)["data"]
        points = [x.reshape(len(x), -1).float() for x, averages in parts if averages]
        keys: list[Hashable] = [(own, shapes) for own in hashes.tolist()]
        yield _Batch(inputs, targets[rows], keys, torch.cat(points, 1))
