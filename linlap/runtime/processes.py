"""The processes that share one job through torch.distributed.

Every process holds the same answers and takes the same decisions, so a fit's state belongs to no
particular number of processes.
"""

import hashlib
import json
import os
import re
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch import distributed as dist

_PATIENCE = 60.0  # seconds to wait for the others, in case they are not going to make this call


@dataclass(frozen=True)
class ProcessGroup:
    """Every process must call the same methods in the same order. A group of one does nothing."""

    rank: int = 0
    size: int = 1
    wire: torch.device | None = None  # where the backend needs its tensors, if it matters

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def share(self, count: int) -> slice:
        return slice(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def _collect(self, tensor: Tensor, operation: Callable[[Tensor], Any]) -> Tensor:
        if self.size > 1 and tensor.numel():
            sent = tensor.detach().to(self.wire or tensor.device).contiguous()
            operation(sent)
            if sent.data_ptr() != tensor.data_ptr():
                tensor.copy_(sent)
        return tensor

    def total(self, tensor: Tensor) -> Tensor:
        """Add up the processes' tensors, in place."""
        return self._collect(tensor, dist.all_reduce)

    def copy(self, tensor: Tensor, source: int = 0) -> Tensor:
        """Overwrite every process's tensor with one's."""
        return self._collect(tensor, lambda sent: dist.broadcast(sent, source))

    def split(self, count: int, compute: Callable[[slice], Tensor]) -> Tensor:
        """Return compute(slice(count)), where each process computes a part of axis 0."""
        if count < self.size or self.size == 1:
            return compute(slice(0, count))
        return torch.cat(self.gather(compute(self.share(count))))

    def count(self, own: int) -> int:
        """Add up the processes' numbers."""
        return own if self.size == 1 else int(self.total(torch.tensor([own], device="cpu")))

    def gather(self, own: Tensor) -> list[Tensor]:
        """Return each process's tensor. They may differ in the length of axis 0."""
        if self.size == 1:
            return [own]
        lengths = torch.zeros(self.size, dtype=torch.int64, device="cpu")
        lengths[self.rank] = len(own)
        sizes = self.total(lengths).tolist()
        padded = own.new_zeros(max(sizes), *own.shape[1:], device=self.wire or own.device)
        padded[: len(own)] = own
        parts = [torch.empty_like(padded) for _ in sizes]
        if padded.numel():
            dist.all_gather(parts, padded)
        return [part[:size].to(own.device) for part, size in zip(parts, sizes, strict=True)]

    def agreed(self, value: float) -> float:
        """Return the first process's value, for a decision that all must take alike."""
        if self.size == 1:
            return value
        return float(self.copy(torch.tensor([value], dtype=torch.float64, device="cpu")))

    def receive(self, data: bytes, source: int) -> bytes:
        """Return the `data` of one process."""
        length = int(self.copy(torch.tensor([len(data)], device="cpu"), source))
        buffer = bytearray(data if self.rank == source else length)
        self.copy(torch.frombuffer(buffer, dtype=torch.uint8), source)
        return bytes(buffer)

    def poll(self, value: Any) -> list[Any]:
        """Return each process's value, through JSON."""
        if self.size == 1:
            return [value]
        own = json.dumps(value).encode()
        return [json.loads(self.receive(own, rank)) for rank in range(self.size)]


ALONE = ProcessGroup()
# How often this process has made each call, which tells one meeting from the next.
_meetings: Counter[str] = Counter()


def is_launched() -> bool:
    """Return whether torchrun started this process."""
    return dist.is_available() and dist.is_torchelastic_launched()


@contextmanager
def joining(
    job: Callable[[], Any], device: torch.device, wanted: bool | None
) -> Iterator[ProcessGroup]:
    """Work with the other processes, if there are any and they all come with the same `job`.

    With `wanted` None, a process that the others do not join in time works alone. Programs that
    fit on one rank only, or another model on each, would otherwise hang.
    """
    with ExitStack() as stack:
        yield ALONE if wanted is False else _assemble(job, device, bool(wanted), stack)


def _assemble(
    job: Callable[[], Any], device: torch.device, insist: bool, stack: ExitStack
) -> ProcessGroup:
    if is_initialised := dist.is_available() and dist.is_initialized():
        store = dist.group.WORLD.get_group_store()  # type: ignore[union-attr]
        rank, size = dist.get_rank(), dist.get_world_size()
    elif is_launched():
        store, rank, size = _launchers_store()
    else:
        return ALONE
    if size == 1:
        return ALONE
    name = hashlib.sha256(re.sub(" at 0x[0-9a-fA-F]+", "", repr(job())).encode()).hexdigest()
    _meetings[name] += 1
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)
    store = dist.PrefixStore(f"linlap/{attempt}/{name}/{_meetings[name]}", store)
    if not _meet(store, size, insist):
        warnings.warn(
            f"Process {rank} works alone, on its own data: the others did not make the same call, "
            f"with the same model and options, within {_PATIENCE:.0f} s. Pass distributed=False if "
            "that is meant, or distributed=True to wait for them.",
            stacklevel=7,
        )
        return ALONE
    if not is_initialised:
        # Processes that were all given one GPU, as "cuda" alone gives them, cannot use NCCL.
        backend = "nccl" if _own_gpus(store, rank, size, device) else "gloo"
        dist.init_process_group(backend, store=store, rank=rank, world_size=size)
        stack.callback(dist.destroy_process_group)
    return ProcessGroup(rank, size, wire_for(dist.get_backend_config(), device))


def wire_for(backends: str, device: torch.device) -> torch.device | None:
    """Return where to send tensors from, given a group's backends, such as "cpu:gloo,cuda:nccl".

    A group that was started with no backend named may serve either kind of device, or both.
    """
    served = [pair.partition(":")[0] for pair in backends.split(",")]
    if "cpu" in served:
        return None if device.type in served else torch.device("cpu")
    return device if device.type in served else torch.device(served[0])


@cache
def _launchers_store() -> tuple[Any, int, int]:
    return next(dist.rendezvous("env://"))


def _meet(store: Any, size: int, insist: bool) -> bool:
    """Return whether all have come. The first to know decides, so that they cannot disagree."""
    store.add("present", 1)
    deadline = time.monotonic() + _PATIENCE
    while not store.check(["decision"]):
        if store.add("present", 0) == size:
            store.compare_set("decision", "", "together")
        elif not insist and time.monotonic() > deadline:
            store.compare_set("decision", "", "alone")
        else:
            time.sleep(0.01)
    return store.get("decision") == b"together"


def _own_gpus(store: Any, rank: int, size: int, device: torch.device) -> bool:
    own = str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else "none"
    store.set(f"gpu/{rank}", own)
    gpus = {store.get(f"gpu/{other}") for other in range(size)}
    return len(gpus - {b"none"}) == size
