"""Time and memory, as the recipes and benchmarks measure them."""

import copy
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import psutil
import torch
from torch import Tensor, nn


@dataclass
class Cost:
    seconds: float = 0.0
    passes: float = 0.0  # of the plain network over all the images


@contextmanager
def forward_passes(model: nn.Module, images: Tensor) -> Iterator[Cost]:
    """Count the CPU time of a long job, which is known once the block ends.

    A machine's speed drifts over an hour, so a second thread times the plain network throughout,
    and each stretch of the job is divided by its own timing.
    """
    cost, finished, network = Cost(), threading.Event(), copy.deepcopy(model)

    @torch.no_grad()
    def keep_timing() -> None:
        before, is_last = time.process_time() - time.thread_time(), False
        while not is_last:
            is_last = finished.wait(30)
            start = time.thread_time()
            seen = sum(len(network(batch)) for batch in images[:256].split(64))
            forward = (time.thread_time() - start) * len(images) / seen
            now = time.process_time() - time.thread_time()
            cost.seconds += now - before
            cost.passes += (now - before) / forward
            before = now

    timer = threading.Thread(target=keep_timing, daemon=True)
    timer.start()
    try:
        yield cost
    finally:
        finished.set()
        timer.join()


def peak_gib() -> float:
    """Return the most memory that this process has held. psutil knows that on Windows only."""
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset / 2**30
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 2**30


def timed(function: Callable[..., Any], *given: Any, **options: Any) -> tuple[Any, float]:
    """Return the call's result and the process's CPU time for it."""
    start = time.process_time()
    return function(*given, **options), time.process_time() - start


def seconds_per_image(
    function: Callable[[Tensor], object], images: Tensor, batch_sizes: Sequence[int]
) -> float:
    """Return the process's CPU time for each image, at the best of these batch sizes."""
    times = []
    for size in batch_sizes:
        function(images[:size])
        start = time.process_time()
        for batch in images.split(size):
            function(batch)
        times.append((time.process_time() - start) / len(images))
    return min(times)
