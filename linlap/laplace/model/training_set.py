"""The training data as the linearised network sees it."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache as memoised
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from linlap.data.fingerprints import Seen, hash_examples, hash_zeros
from linlap.data.sources import Pair, Source
from linlap.files import storage
from linlap.laplace.model import checks
from linlap.laplace.model.distributed import SharedJacobian
from linlap.likelihoods import Likelihood
from linlap.likelihoods.curvature import Curvature, WeightedCurvature
from linlap.likelihoods.targets import numbered
from linlap.network.inputs import Inputs, map_tensors, take, tensors
from linlap.runtime.memory import available_memory
from linlap.runtime.processes import ALONE

_CACHED_OUTPUTS = 2**26  # numbers; past this, outputs are computed again when they are needed
_MODE_OUTPUTS = 2**27  # of a language model; the mode's solvers keep several numbers for each
_KEPT_SHARE = 0.25  # of the memory, for the examples or what a frozen trunk makes of them
_KEPT_ON_HOST = 2**30  # bytes of examples, past which a user would rather have them read again
# Examples in a batch. A GPU starts as many kernels for a large one as for a small one.
_LARGEST_BATCH = {"cpu": 128, "cuda": 512}


@dataclass(frozen=True, eq=False)
class Examples:
    """One batch, with the network's outputs and the likelihood's curvature at them."""

    index: int
    inputs: Inputs
    targets: Tensor
    outputs: Tensor
    likelihood: Likelihood
    rows: Tensor  # their places in the user's data
    weight: Tensor | None = None  # (examples, 1), or (examples, directions) for known noise
    produced: Callable[[], Tensor] | None = None  # gives J u; without it, that is all of f

    @cached_property
    def curvature(self) -> Curvature:
        with numbered(self.rows):
            factor = self.likelihood.training_curvature(self.outputs, self.targets, self.rows)
        return factor if self.weight is None else WeightedCurvature(factor, self.weight)

    def take(self, chosen: slice | Tensor | list[int]) -> "Examples":
        produced = self.produced
        return replace(
            self,
            inputs=take(self.inputs, chosen),
            targets=self.targets[chosen],
            outputs=self.outputs[chosen],
            rows=self.rows[chosen],
            weight=None if self.weight is None else self.weight[chosen],
            produced=produced and (lambda: produced()[chosen]),
        )

    def split(self, size: float) -> list["Examples"]:
        pieces = np.array_split(range(len(self.outputs)), max(1, round(len(self.outputs) / size)))
        return [self.take(slice(piece[0], piece[-1] + 1)) for piece in pieces]

    def by_direction(self, levels: Tensor) -> Tensor:
        """Return each direction's entry of values by noise group."""
        if len(levels) == 1:  # which spares a classifier its curvature
            return levels
        return levels.repeat(self.curvature.weights.shape[1] // len(levels))

    def response(self) -> Tensor:
        """Return what J m is fitted to unless it is `counts`, (1, examples, directions)."""
        if self.produced is None:
            return self.targets_by_direction()
        return self.residual() + self.curvature.transpose(self.produced()[None])

    def residual(self) -> Tensor:
        return self.targets_by_direction() - self.curvature.transpose(self.outputs[None])

    def targets_by_direction(self) -> Tensor:
        response = self.likelihood.directed_response(self.outputs, self.targets)
        return response if self.weight is None else response * self.weight.sqrt()

    def counts(self) -> Tensor:
        """Return what a classifier's mode is fitted to, (positions, classes).

        Each row is a weight times a label, and is zero at a position that does not count.
        """
        counts = self.likelihood.counts(self.outputs, self.targets)
        if self.weight is not None:
            counts = counts * self.weight.view(-1, *[1] * (counts.ndim - 1))
        return counts.flatten(0, -2)


@dataclass(frozen=True, eq=False)
class DataStatistics:
    """What a survey of the training set adds up. The tensors are by noise group, at unit noise."""

    curvature: Tensor
    squared_residual: Tensor
    squared_response: Tensor  # of what the uncertain weights have to produce
    squared_targets: Tensor
    rows: Tensor  # those whose curvature is not zero
    typical_rows: float = 0.0
    all_observed: bool = False
    rarest_class: float = 0.0  # its number of labels
    mean_class_weight: float = 1.0  # over the labels
    error: float = 0.0  # the share of the labels that the network gets wrong
    doubt: float = 0.0  # the mean of one minus its top probability there


class TrainingSet:
    """Batches of `Examples`, and the totals of a survey of them."""

    def __init__(
        self,
        source: Source,
        jacobian: SharedJacobian,
        likelihood: Likelihood,
        progress: bool,
        batch_size: int | None = None,
    ) -> None:
        self.jacobian, self.own_jacobian = jacobian, jacobian.among(ALONE)
        self.group = jacobian.group
        self.likelihood = likelihood
        self.n_examples = source.n_examples
        # The stochastic solvers need several batches, and small ones waste time on overhead.
        largest = _LARGEST_BATCH.get(jacobian.network.device.type, _LARGEST_BATCH["cpu"])
        usual = min(jacobian.capacity, largest, max(32, math.ceil(source.n_examples / 16)))
        self.batch_size = batch_size or usual
        source.arrange(self.batch_size)
        self.n_batches = len(source)
        self.noise_by_example = False  # whether the weights hold known levels of noise
        self.share = 1.0  # of the batches that are read
        self.source = source
        self._progress = progress
        self._outputs: dict[int, Tensor] = {}
        self._shared: dict[int, Tensor] = {}  # the outputs that all the processes computed together
        self._targets: dict[int, Tensor] = {}
        self.learnt: Tensor | None = None  # u of the linear model f + J (m - u); without it, J m
        self.last: Sequence[str] = ()  # the matrices in u
        self._produced: dict[tuple[int, int], Tensor] = {}  # J u, by batch and number of processes
        self._kept: dict[int, Pair] = {}
        self._room = _KEPT_SHARE * min(
            jacobian.memory, available_memory(jacobian.network.device, self.group)
        )
        self._checked: set[int] = set()
        self._hashes: dict[int, dict[str, Tensor]] = {}

        shape, device = jacobian.output_shape, jacobian.network.device
        self.n_groups = likelihood.noise_groups(shape)
        self.n_outputs = self.n_examples * math.prod(shape)
        # With a large vocabulary the trained weights can stand in, as they should for an adapter.
        self.solves_mode = not likelihood.is_large or (
            self.n_outputs <= _MODE_OUTPUTS and not jacobian.network.is_adapter
        )
        self.has_operator = likelihood.has_operator
        self.n_rows = self.n_outputs  # at most
        if self.has_operator:
            self.n_rows = self.n_examples * next(self.read([0])).targets[0].numel()
        self.totals = DataStatistics(
            *torch.zeros(5, self.n_groups, dtype=torch.float64, device=device)
        )

    def read(self, order: Iterable[int]) -> Iterator[Examples]:
        """Yield these batches in every process."""
        if self.group.size == 1:
            return self.read_own(order)
        order = list(order)
        return self._read(order, self.source.read(order), set(), self.jacobian, self._shared)

    def shares(self, order: Iterable[int]) -> list[list[int]]:
        """Return, for each process, those of these batches that it works on."""
        order = list(order)
        owners = list(map(self.source.owner, order))
        return [
            [index for index, owner in zip(order, owners, strict=True) if owner == rank]
            for rank in range(self.group.size)
        ]

    def read_own(self, order: Iterable[int]) -> Iterator[Examples]:
        """Yield this process's share of these batches."""
        own, known = self.shares(order)[self.group.rank], set(self._kept)
        fresh = self.source.read_own([index for index in own if index not in known])
        return self._read(own, fresh, known, self.own_jacobian, self._outputs)

    def own_outputs(self) -> Iterator[Examples]:
        """Yield this process's batches, without their inputs if that spares reading them."""
        own = self.shares(range(self.n_batches))[self.group.rank]
        if not all(index in self._outputs and index in self._targets for index in own):
            return self.read_own(own)
        return (self._examples(i, None, self._targets[i], self._outputs[i]) for i in own)

    def _read(
        self,
        order: list[int],
        fresh: Iterator[Pair],
        known: set[int],
        jacobian: SharedJacobian,
        cache: dict[int, Tensor],
    ) -> Iterator[Examples]:
        device = jacobian.network.device
        for index in order:
            inputs, targets = self._kept[index] if index in known else next(fresh)
            is_dear = self.source.decodes or any(x.device != device for x in tensors(inputs))
            # A check makes the host wait for the device, so each batch is checked only once.
            first = index not in self._checked
            self._checked.add(index)
            if index not in self._hashes:
                self._hash(index, inputs, targets)
            if index not in known:
                inputs = self.jacobian.network.prepare(inputs, detach=True, check=first)
            outputs = cache.get(index)
            if outputs is None or (self.jacobian.has_trunk and index not in known):
                inputs, outputs = jacobian.features(inputs)
                self._keep(index, (inputs, targets), is_dear)
                if first:
                    checks.check_outputs(outputs)
                if self.n_outputs <= _CACHED_OUTPUTS:
                    cache[index] = outputs
            aligned = self._targets.get(index)
            if aligned is None:
                with numbered(self.source.rows(index)):
                    aligned = self.likelihood.align(outputs, targets.detach().clone())
                if self.n_examples * aligned[0].numel() <= _CACHED_OUTPUTS:
                    self._targets[index] = aligned
            batch = self._examples(index, inputs, aligned, outputs)
            if self.learnt is not None:
                produce = partial(self._produce, index, inputs, jacobian, self.learnt)
                batch = replace(batch, produced=memoised(produce))
            yield batch

    def _examples(self, index: int, inputs: Inputs, targets: Tensor, outputs: Tensor) -> Examples:
        rows, weight = self.source.rows(index), self.source.weight(index)
        if weight is not None and len(weight) != len(outputs):
            raise ValueError(
                f"The loader made {len(outputs)} examples out of {len(weight)} rows, so values "
                "for each row cannot be matched to them. Use a data set of the examples."
            )
        weight = None if weight is None else weight.to(outputs, non_blocking=outputs.is_cuda)
        rows = rows.to(outputs.device, non_blocking=True)
        return Examples(index, inputs, targets, outputs, self.likelihood, rows, weight)

    def _produce(
        self, index: int, inputs: Inputs, jacobian: SharedJacobian, learnt: Tensor
    ) -> Tensor:
        key = index, jacobian.group.size
        if (found := self._produced.get(key)) is None:
            found = jacobian.jvp(inputs, learnt[None])[0]
            if self.n_outputs <= _CACHED_OUTPUTS:
                self._produced[key] = found
        return found

    def _keep(self, index: int, pair: Pair, is_dear: bool) -> None:
        """Keep a batch after any frozen trunk, so that the set-up's reading serves the sweeps.

        Without a trunk that is done only if it is dear to read, and all the batches have room.
        """
        if index in self._kept:
            return
        size = sum(tensor.numel() * tensor.element_size() for tensor in tensors(pair))
        room, left = self._room, 1
        if not self.jacobian.has_trunk:
            on_host = self.jacobian.network.device.type == "cpu"
            room = min(room, _KEPT_ON_HOST if on_host else room) * is_dear
            left = math.ceil(len(self.source) / self.group.size) - len(self._kept)
        if size * max(left, 1) <= room:
            # Copies, since each tensor from a loader's worker holds a file open.
            self._kept[index], self._room = map_tensors(torch.clone, pair), self._room - size

    def read_with_bar(self, order: list[int], description: str) -> Iterable[Examples]:
        """Yield this process's share of these batches."""
        hidden, count = not (self._progress and self.group.leads), len(self.shares(order)[0])
        return tqdm(self.read_own(order), description, count, leave=False, disable=hidden, delay=1)

    def by_group(self, values: Tensor) -> Tensor:
        return values.reshape(-1, self.n_groups).sum(0)

    @property
    def extra_observations(self) -> Tensor:
        """What the weights add to the number of rows, by noise group, for tuning the noise."""
        return self.totals.curvature - self.totals.rows

    def restrict(self, batches: int) -> None:
        """From now on read only this many batches, and scale totals up to the whole set."""
        self.n_batches = batches
        self.share = self.n_batches / len(self.source)

    def _hash(self, index: int, inputs: Inputs, targets: Tensor) -> None:
        found = hash_examples(inputs, targets, self.source.weight(index))
        zeros = hash_zeros(found["data"], targets) if self.likelihood.classifies else found["data"]
        self._hashes[index] = found | {"zeros": zeros}

    def _own_hashes(self, batches: int) -> dict[int, dict[str, Tensor]]:
        own = self.shares(range(batches))[self.group.rank]
        unread = [index for index in own if index not in self._hashes]
        for index, pair in zip(unread, self.source.read_own(unread), strict=True):
            self._hash(index, *pair)
        return {index: self._hashes[index] for index in own}

    def seen(self) -> Seen:
        """Return what recognises the examples later, which is free after a survey."""
        none = torch.zeros(0, 2, dtype=torch.int32, device="cpu")
        own = torch.cat([none, *(x["seen"] for x in self._own_hashes(self.n_batches).values())])
        hashes = torch.cat(self.group.gather(own))
        return Seen(hashes, float(self.totals.rows.sum()))

    def fingerprint(
        self, of: str = "data", ordered: bool = False, batches: int | None = None
    ) -> str:
        """Return a hash of the examples and their weights, which is free after a survey.

        It depends on their order and batches only if `ordered`, as a solver's state does.
        `batches` limits it to the first ones. That of "zeros" also tells class 0 from no label.
        """
        sums = torch.zeros(self.n_batches, dtype=torch.int64, device="cpu")
        for index, own in self._own_hashes(batches or self.n_batches).items():
            hashes = own[of]
            places = torch.arange(len(hashes), device="cpu") if ordered else 0
            sums[index] = (hashes * (2 * places + 1)).sum()
        self.group.total(sums)
        return storage.digest([sums if ordered else sums.sum()])

    def digest(self) -> str:
        """Return a hash of all the examples' bytes."""
        pairs = self.source.read(range(self.n_batches))
        return storage.digest(tensor for pair in pairs for tensor in tensors(pair))
