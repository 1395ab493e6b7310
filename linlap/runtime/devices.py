"""What a device offers: its memory, float64 and a clock."""

import math
import os
import time
from pathlib import Path

import psutil
import torch
from torch import Tensor

from linlap.runtime.processes import ALONE, ProcessGroup

# For each version of cgroups: its folder, the files of the limit and the usage, and the prefix of
# the counters that include the groups below.
_CGROUP_V1 = ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_")
_CGROUP_V2 = ("", "memory.max", "memory.current", "")
_SMALL_BYTES = 2**26  # less is not worth the time that asking for the free memory takes
_WITHOUT_FLOAT64 = ("mps",)  # which the solvers need


def available_memory(device: torch.device, group: ProcessGroup = ALONE) -> float:
    """Return the bytes that each process of the group can count on."""
    if device.type == "cuda":
        idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return min(group.poll(torch.cuda.mem_get_info(device)[0] + idle))
    free = min(psutil.virtual_memory().available, container_memory())
    neighbours = min(group.size, int(os.environ.get("LOCAL_WORLD_SIZE", group.size)))
    return min(group.poll(free / neighbours))


def check_room(
    count: int,
    each: float,
    device: torch.device,
    what: str,
    remedy: str,
    group: ProcessGroup = ALONE,
) -> None:
    """Refuse `count` things of `each` bytes if they cannot fit. `remedy` may ask how many do."""
    if (needed := count * each) > _SMALL_BYTES and needed > (
        free := available_memory(device, group)
    ):
        raise MemoryError(
            f"{count:,} {what} would take about {needed / 2**30:,.2f} GiB, and {free / 2**30:.2f} "
            f"GiB is free. {remedy.format(f'{int(free // each):,}')}"
        )


def container_memory(root: Path = Path("/")) -> float:
    """Return the bytes left under the tightest limit of this process's cgroup and its parents."""
    listing, left = root / "proc/self/cgroup", math.inf
    for line in listing.read_text().splitlines() if listing.is_file() else []:
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, *files = _CGROUP_V1 if controllers else _CGROUP_V2
        # A container may be told the host's path, and yet have its own group mounted at the top.
        own = Path(group.lstrip("/"))
        for folder in (own, *own.parents):
            left = min(left, _left_in(root / "sys/fs/cgroup" / mount / folder, *files))
    return left


def _left_in(folder: Path, limit_file: str, usage_file: str, prefix: str) -> float:
    try:
        limit, usage = (int((folder / name).read_text()) for name in (limit_file, usage_file))
    except (OSError, ValueError):  # no such group, or a limit of "max"
        return math.inf
    # The usage counts cached files, which the kernel drops before it kills anything.
    counters = folder / "memory.stat"
    rows = map(str.split, counters.read_text().splitlines() if counters.is_file() else [])
    cached = sum(
        int(n) for name, n in rows if name in (f"{prefix}active_file", f"{prefix}inactive_file")
    )
    return max(0, limit - usage + cached)


def working_device(device: torch.device | str) -> torch.device:
    """Return this device, or the CPU if it has no float64, as Apple's MPS has not."""
    device = torch.device(device)
    return torch.device("cpu") if device.type in _WITHOUT_FLOAT64 else device


def on_working_device(values: Tensor) -> Tensor:
    return values.to(working_device(values.device))


def clock(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()
