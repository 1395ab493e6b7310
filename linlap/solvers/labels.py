"""The data of a linear softmax classifier with a standard normal prior, whose mode is wanted."""

from collections.abc import Iterator, Sequence
from typing import Any, Protocol

from torch import Tensor

# In prior standard deviations. A mode nearer zero than this is mostly rounding, as when the
# targets hold no signal, so its error is judged against this instead.
LEAST_NORM = 0.01
TINY = 1e-30  # a divisor's floor, which float32 can hold


class Logits(Protocol):
    """Some examples' logits as an affine function of the weights, for the labelled positions."""

    @property
    def index(self) -> int:
        """That of their batch."""

    @property
    def counts(self) -> Tensor:
        """(positions, classes): each position's weight times its label, which may be soft."""

    def split(self, size: float) -> Sequence["Logits"]:
        """Return these examples in parts of about this size."""

    def take(self, examples: Tensor) -> "Logits": ...

    def at(self, weights: Tensor) -> Tensor:
        """(weights,) -> (positions, classes), the logits."""

    def slopes(self, direction: Tensor) -> Tensor:
        """(weights,) -> (positions, classes), what a move of the weights adds to the logits."""

    def vjp(self, values: Tensor) -> Tensor:
        """(positions, classes) -> (weights,), the transpose of `slopes`."""


class Labels(Protocol):
    @property
    def n_classes(self) -> int: ...

    @property
    def mean_curvature(self) -> float:
        """The trace of the loss's curvature in an example's logits, on average."""

    @property
    def one_position_each(self) -> bool:
        """Whether every example has exactly one labelled position."""

    @property
    def first_new(self) -> int:
        """The first batch that `start` has not seen."""

    @property
    def start(self) -> Tensor:
        """The mode of the earlier batches, or zero."""

    def batches(self) -> Iterator[Logits]:
        """Yield all the batches, in every process."""

    def own_batches(
        self, order: int, skipped: Sequence[int], notes: dict[str, Any]
    ) -> Iterator[Logits | None]:
        """Yield this process's share of the other batches, and None while others still have one.

        `notes` is the model's own, for what it decides during a pass. It is saved with the pass.
        """


def residuals(logits: Tensor, counts: Tensor) -> Tensor:
    """Return the log-likelihood's gradient in the logits."""
    return counts - counts.sum(-1, keepdim=True) * logits.softmax(-1)
