"""What the stochastic iterations share: the average of their iterates, and their rate."""

from torch import Tensor

# The most that one sweep is credited with. The first sweeps gain more than the later ones will.
_BEST_CONTRACTION = 0.1


def contraction(gap: float, last_gap: float) -> float:
    """Return the share of the duality gap met during a sweep that is left after it.

    A sweep meets the gap before removing it, so this extrapolates from the sweep before.
    """
    return min(max(gap / last_gap, _BEST_CONTRACTION), 1.0) if last_gap > 0 else 1.0


class TailAverage:
    """The mean of a sweep's late iterates, which cancels the jitter that each step leaves."""

    # Earlier iterates have seen too little of the sweep's data.
    START = 0.5
    WINDOW = 0.2  # sweeps that `follow` remembers, which makes it lag about as the tail does

    def __init__(self, value: Tensor, count: int = 0) -> None:
        self.value, self.count = value, count

    def add(self, iterate: Tensor, progress: float) -> None:
        if progress <= self.START:
            self.value, self.count = iterate, 0
            return
        self.count += 1
        self.value = (
            iterate.clone() if self.count == 1 else self.value.lerp_(iterate, 1 / self.count)
        )

    def follow(self, iterate: Tensor, share: float, sweeps: float) -> None:
        """Keep a moving average instead, for a solve that may well be stopped within a sweep.

        The step took this `share` of a sweep, and brings the total to `sweeps`.
        """
        rate = min(1.0, share / min(sweeps / 2, self.WINDOW))
        self.value = iterate.clone() if self.value is iterate else self.value.lerp_(iterate, rate)
