"""What a call may use, and the bar that shows how long its solve will run."""

import math
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from tqdm.auto import tqdm

from linlap.runtime.arguments import check_positive
from linlap.runtime.devices import available_memory
from linlap.runtime.processes import ALONE, ProcessGroup, joining

_BAR = "{l_bar}{bar}| {n:.1f}/{total:.0f} passes [{elapsed}<{remaining}{postfix}]"
_ROUNDING = 1e-6  # of a sum of fractions of a pass
T = TypeVar("T")


class ConvergenceWarning(UserWarning):
    """A solve stopped before it met its criterion. Its result is usable but less accurate."""


class Budget:
    """What one call may use on a device: passes over the data, time and memory."""

    def __init__(
        self,
        device: torch.device,
        max_passes: float | None = None,
        max_minutes: float | None = None,
        max_memory_gib: float | None = None,
        progress: bool = False,
    ) -> None:
        check_positive(
            max_passes=max_passes, max_minutes=max_minutes, max_memory_gib=max_memory_gib
        )
        self.device, self.group, self._progress = device, ALONE, progress
        self.passes = 0.0
        self._max_passes = max_passes or math.inf
        self._max_seconds = 60 * (max_minutes or math.inf)
        self.max_bytes = 2**30 * (max_memory_gib or math.inf)
        self._start = time.monotonic()
        self._bar: tqdm | None = None
        self._earlier = (0.0, 0.0)

    @contextmanager
    def shared(self, job: Callable[[], Any], distributed: bool | None) -> Iterator[ProcessGroup]:
        """Join the processes that come with the same job and limits, and start the clock anew."""
        limits = self._max_passes, self._max_seconds, self.max_bytes
        with joining(lambda: (job(), limits), self.device, distributed) as group:
            self.group, self._start = group, time.monotonic()
            yield group

    @property
    def shows_progress(self) -> bool:
        return self._progress and self.group.leads

    @property
    def is_limited(self) -> bool:
        return min(self._max_passes, self._max_seconds) < math.inf

    def allowed_bytes(self) -> float:
        return min(self.max_bytes, available_memory(self.device, self.group))

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._start

    @property
    def spent(self) -> bool:
        late = self._max_seconds < math.inf and self.group.agreed(self.seconds) >= self._max_seconds
        return late or self.passes >= self._max_passes - _ROUNDING

    def allows(self, passes: float, seconds: float) -> bool:
        return passes <= self._max_passes and seconds <= self._max_seconds

    def unless_limited(self, max_passes: float) -> None:
        """Set this limit if the user set none."""
        if not self.is_limited:
            self._max_passes = max_passes

    def carry_over(self, passes: float, seconds: float) -> None:
        """Note what an interrupted run spent. It shows in the totals, and not in the limits."""
        self._earlier = (passes, seconds)

    @property
    def resumed(self) -> bool:
        return any(self._earlier)

    def totals(self) -> tuple[float, float]:
        return self._earlier[0] + self.passes, self._earlier[1] + self.seconds

    def run(
        self,
        work: Generator[float, None, T],
        may_stop: Callable[[], bool] = lambda: False,
        pause: Callable[[], None] = lambda: None,
    ) -> T | None:
        """Return the result of `work`, which yields its passes, or None if it is cut short.

        Past the limits it goes on until it `may_stop`. `pause` is called at each yield.
        """
        while True:
            try:
                passes = next(work)
            except StopIteration as end:
                return end.value
            # Looked at one step late, so that a sweep that ends on the limit is completed.
            over = self.spent
            self.passes += passes
            if self._bar is not None:
                self._bar.total = max(self._bar.total or 0, self._bar.n + passes)
                self._bar.update(passes)
            if over and may_stop():
                return None
            pause()

    def forecast(self, passes_left: float, note: str) -> None:
        """Show how many more passes are expected."""
        total = min(self.passes + passes_left, self._max_passes)
        if self.passes and self._max_seconds < math.inf:
            total = min(total, self.passes * self._max_seconds / self.seconds)
        if self._bar is None:
            self._bar = tqdm(
                desc="solving",
                total=total,
                initial=self.passes,
                disable=not self.shows_progress,
                smoothing=0,
                bar_format=_BAR,
            )
        self._bar.total = max(total, self.passes)
        self._bar.set_postfix_str(note, refresh=False)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.total = self._bar.n
            self._bar.close()


def finish(steps: Generator[float, None, T]) -> T:
    """Run work that yields its passes to the end, outside any budget, and return its result."""
    while True:
        try:
            next(steps)
        except StopIteration as end:
            return end.value
