"""The training data as the linearised network sees it."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache as memoised
from functools import cached_property, partial

import torch
from torch import Tensor
from tqdm.auto import tqdm

from linlap.data.fingerprints import Seen, hash_examples, hash_zeros
from linlap.data.sources import Pair, Source
from linlap.files import storage
from linlap.laplace.model import checks
from linlap.laplace.model.distributed import SharedJacobian
from linlap.laplace.model.examples import Examples
from linlap.likelihoods import Likelihood
from linlap.likelihoods.targets import numbered
from linlap.network.pytree import Inputs, map_tensors, tensors
from linlap.runtime.devices import available_memory
from linlap.runtime.processes import ALONE, ProcessGroup

_CACHED_OUTPUTS = 2**26  # numbers; past this, outputs are computed again when they are needed
_KEPT_SHARE = 0.25  # of the memory, for the examples or what a frozen trunk makes of them
_KEPT_ON_HOST = 2**30  # bytes of examples, past which a user would rather have them read again
# Examples in a batch. A GPU starts as many kernels for a large one as for a small one.
_LARGEST_BATCH = {"cpu": 128, "cuda": 512}


@dataclass(frozen=True, eq=False)
class DataStatistics:
    """What a pass over the data adds up. The tensors are by noise group, at unit noise."""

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


@dataclass
class _Cache:
    """What has been computed of each batch, by its index. It changes no result."""

    room: float  # bytes, for `pairs`
    pairs: dict[int, Pair] = field(default_factory=dict)
    checked: set[int] = field(default_factory=set)
    hashes: dict[int, dict[str, Tensor]] = field(default_factory=dict)
    targets: dict[int, Tensor] = field(default_factory=dict)
    # These two are by the index and the number of processes that computed them together.
    outputs: dict[tuple[int, int], Tensor] = field(default_factory=dict)
    produced: dict[tuple[int, int], Tensor] = field(default_factory=dict)  # J u


@dataclass(frozen=True, eq=False)
class TrainingSet:
    """Batches of `Examples`. `prepare` makes the one that has the linear model and the totals."""

    source: Source
    jacobian: SharedJacobian
    likelihood: Likelihood
    batch_size: int
    n_batches: int  # that are read. If the source has more, the totals are scaled up
    progress: bool
    totals: DataStatistics
    _cache: _Cache
    noise_by_example: bool = False  # whether the weights hold known levels of noise
    solves_mode: bool = True  # or else the trained weights stand in for it
    learnt: Tensor | None = None  # u of the linear model f + J (m - u); without it, J m
    last: Sequence[str] = ()  # the matrices in u

    @classmethod
    def of(
        cls,
        source: Source,
        jacobian: SharedJacobian,
        likelihood: Likelihood,
        batch_size: int | None,
        progress: bool,
    ) -> "TrainingSet":
        device, groups = jacobian.network.device, likelihood.noise_groups(jacobian.output_shape)
        # The stochastic solvers need several batches, and small ones waste time on overhead.
        largest = min(jacobian.capacity, _LARGEST_BATCH.get(device.type, _LARGEST_BATCH["cpu"]))
        batch_size = batch_size or min(largest, max(32, math.ceil(source.n_examples / 16)))
        source.arrange(batch_size)
        totals = DataStatistics(*torch.zeros(5, groups, dtype=torch.float64, device=device))
        cache = _Cache(_KEPT_SHARE * min(jacobian.memory, available_memory(device, jacobian.group)))
        return cls(source, jacobian, likelihood, batch_size, len(source), progress, totals, cache)

    @cached_property
    def own_jacobian(self) -> SharedJacobian:
        return self.jacobian.among(ALONE)

    @property
    def group(self) -> ProcessGroup:
        return self.jacobian.group

    @property
    def n_examples(self) -> int:
        return self.source.n_examples

    @property
    def n_outputs(self) -> int:
        return self.n_examples * self.jacobian.output_shape.numel()

    @cached_property
    def n_rows(self) -> int:
        """The most that G can have."""
        if self.likelihood.has_operator:
            return self.n_examples * next(self.read([0])).targets[0].numel()
        return self.n_outputs

    @property
    def share(self) -> float:
        return self.n_batches / len(self.source)

    def read(self, order: Iterable[int]) -> Iterator[Examples]:
        """Yield these batches in every process."""
        if self.group.size == 1:
            return self.read_own(order)
        order = list(order)
        return self._read(order, self.source.read(order), set(), self.jacobian)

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
        own, known = self.shares(order)[self.group.rank], set(self._cache.pairs)
        fresh = self.source.read_own([index for index in own if index not in known])
        return self._read(own, fresh, known, self.own_jacobian)

    def own_outputs(self) -> Iterator[Examples]:
        """Yield this process's batches, without their inputs if that spares reading them."""
        own, cache = self.shares(range(self.n_batches))[self.group.rank], self._cache
        if not all((index, 1) in cache.outputs and index in cache.targets for index in own):
            return self.read_own(own)
        return (self._examples(i, None, cache.targets[i], cache.outputs[i, 1]) for i in own)

    def _read(
        self, order: list[int], fresh: Iterator[Pair], known: set[int], jacobian: SharedJacobian
    ) -> Iterator[Examples]:
        network, cache = jacobian.network, self._cache
        for index in order:
            inputs, targets = cache.pairs[index] if index in known else next(fresh)
            is_dear = self.source.decodes or any(
                x.device != network.device for x in tensors(inputs)
            )
            # A check makes the host wait for the device, so each batch is checked only once.
            first, key = index not in cache.checked, (index, jacobian.group.size)
            cache.checked.add(index)
            if index not in cache.hashes:
                self._hash(index, inputs, targets)
            if index not in known:
                inputs = network.prepare(inputs, detach=True, check=first)
            outputs = cache.outputs.get(key)
            if outputs is None or (jacobian.has_trunk and index not in known):
                inputs, outputs = jacobian.features(inputs)
                self._keep(index, (inputs, targets), is_dear)
                if first:
                    checks.check_outputs(outputs)
                if self.n_outputs <= _CACHED_OUTPUTS:
                    cache.outputs[key] = outputs
            if (aligned := cache.targets.get(index)) is None:
                with numbered(self.source.rows(index)):
                    aligned = self.likelihood.align(outputs, targets.detach().clone())
                if self.n_examples * aligned[0].numel() <= _CACHED_OUTPUTS:
                    cache.targets[index] = aligned
            batch = self._examples(index, inputs, aligned, outputs)
            if self.learnt is not None:
                produce = partial(
                    self._produce, key, partial(jacobian.jvp, inputs, self.learnt[None])
                )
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

    def _produce(self, key: tuple[int, int], jvp: Callable[[], Tensor]) -> Tensor:
        if (found := self._cache.produced.get(key)) is None:
            found = jvp()[0]
            if self.n_outputs <= _CACHED_OUTPUTS:
                self._cache.produced[key] = found
        return found

    def _keep(self, index: int, pair: Pair, is_dear: bool) -> None:
        """Keep a batch after any frozen trunk, so that the set-up's reading serves the sweeps.

        Without a trunk that is done only if it is dear to read, and all the batches have room.
        """
        if index in self._cache.pairs:
            return
        size = sum(tensor.numel() * tensor.element_size() for tensor in tensors(pair))
        room, left = self._cache.room, 1
        if not self.jacobian.has_trunk:
            on_host = self.jacobian.network.device.type == "cpu"
            room = min(room, _KEPT_ON_HOST if on_host else room) * is_dear
            left = math.ceil(len(self.source) / self.group.size) - len(self._cache.pairs)
        if size * max(left, 1) <= room:
            # Copies, since each tensor from a loader's worker holds a file open.
            self._cache.pairs[index] = map_tensors(torch.clone, pair)
            self._cache.room -= size

    def read_with_bar(self, order: list[int], description: str) -> Iterable[Examples]:
        """Yield this process's share of these batches."""
        hidden, count = not self.progress, len(self.shares(order)[0])
        return tqdm(self.read_own(order), description, count, leave=False, disable=hidden, delay=1)

    def _hash(self, index: int, inputs: Inputs, targets: Tensor) -> None:
        found = hash_examples(inputs, targets, self.source.weight(index))
        zeros = hash_zeros(found["data"], targets) if self.likelihood.classifies else found["data"]
        self._cache.hashes[index] = found | {"zeros": zeros}

    def _own_hashes(self, batches: int) -> dict[int, dict[str, Tensor]]:
        own = self.shares(range(batches))[self.group.rank]
        unread = [index for index in own if index not in self._cache.hashes]
        for index, pair in zip(unread, self.source.read_own(unread), strict=True):
            self._hash(index, *pair)
        return {index: self._cache.hashes[index] for index in own}

    def seen(self) -> Seen:
        """Return what recognises the examples later, which is free once all are read."""
        none = torch.zeros(0, 2, dtype=torch.int32, device="cpu")
        own = torch.cat([none, *(x["seen"] for x in self._own_hashes(self.n_batches).values())])
        hashes = torch.cat(self.group.gather(own))
        return Seen(hashes, float(self.totals.rows.sum()))

    def fingerprint(
        self, of: str = "data", ordered: bool = False, batches: int | None = None
    ) -> str:
        """Return a hash of the examples and their weights, which is free once all are read.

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
