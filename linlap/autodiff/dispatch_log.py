"""The record of which way each product is taken, and of why faster ways are not."""

from collections.abc import Callable, Mapping
from typing import TypeVar

from linlap.network.autograd import describe, failure_reason

Way = TypeVar("Way")
FORWARD, JVP, VJP, ROWS = "forward pass", "J v", "J'u", "rows"


class DispatchLog:
    def __init__(self) -> None:
        # By product and way: why it was refused, or "" if it is taken.
        self._verdicts: dict[tuple[str, str], str] = {}
        self._given_up: dict[tuple[str, str], str] = {}

    def note(self, product: str, way: str, reason: str = "") -> bool:
        """Record a way as taken or, given a reason, as refused. Return whether it is taken."""
        self._verdicts[product, way] = reason
        return not reason

    def tries(self, product: str, way: str, check: Callable[[], bool]) -> bool:
        return self.note(product, way, failure_reason(check))

    def first(self, product: str, ways: Mapping[str, Way], is_right: Callable[[Way], bool]) -> Way:
        """Return the first of some named ways that passes, since the product needs one of them."""
        for name, way in ways.items():
            if self.tries(product, name, lambda: is_right(way)):  # noqa: B023
                return way
        reasons = dict.fromkeys(self._verdicts[product, name] for name in ways)
        raise RuntimeError(
            f"Found no right way to compute {product} for this model: {'; '.join(reasons)}. "
            "Replace the operation named there, or select only weights after it, such as "
            "weights='last_layer'."
        )

    def give_up(self, product: str, way: str, reason: str | Exception) -> None:
        """Record the first batch that a way did not suit."""
        reason = reason if isinstance(reason, str) else describe(reason)
        self._given_up.setdefault((product, way), reason)

    def lines(self) -> dict[str, str]:
        taken: dict[str, list[str]] = {}
        others: dict[str, list[str]] = {}
        for (product, way), reason in list(self._verdicts.items()):  # other threads may add to it
            if reason:
                others.setdefault(product, []).append(f"refused {way} ({reason})")
            else:
                taken.setdefault(product, []).append(way)
        for (product, way), reason in list(self._given_up.items()):
            others.setdefault(product, []).append(f"gave up {way} on a later batch ({reason})")
        return {
            product: "; ".join([", ".join(ways), *others.get(product, ())])
            for product, ways in taken.items()
        }
