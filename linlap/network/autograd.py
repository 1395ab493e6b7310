"""Plain autograd as the judge of the faster ways for a derivative."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import compress
from typing import Any

import torch
from torch import Tensor

ROUNDING = 1e-5  # of a whole gradient: a part that is smaller holds only rounding errors


def leaves(weights: Mapping[str, Any]) -> dict[str, Tensor]:
    return {
        name: value.detach().requires_grad_(value.is_floating_point() or value.is_complex())
        for name, value in weights.items()
    }


def gradients(
    outputs: Tensor, weights: dict[str, Tensor], cotangent: Tensor | None, keep: bool = False
) -> Sequence[Tensor | None]:
    """Return each weight's gradient, or None if it has none. `keep` makes them differentiable."""
    if not outputs.requires_grad:
        return [None] * len(weights)
    # Not materialize_grads: in torch 2.9 its zeros require gradients themselves.
    return torch.autograd.grad(
        outputs, list(weights.values()), cotangent, True, create_graph=keep, allow_unused=True
    )


def flat_gradient(outputs: Tensor, weights: dict[str, Tensor], cotangent: Tensor | None) -> Tensor:
    parts = zip(weights.values(), gradients(outputs, weights, cotangent), strict=True)
    return torch.cat([x.new_zeros(x.numel()) if g is None else g.flatten() for x, g in parts])


def _history(results: Sequence[Tensor]) -> Iterator[Any]:
    seen, waiting = set(), [result.grad_fn for result in results]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [parent for parent, _ in node.next_functions]
            yield node


def reached(results: Sequence[Tensor], weights: dict[str, Tensor]) -> list[str]:
    """Name the weights from which the results were computed."""
    found = {id(node.variable) for node in _history(results) if hasattr(node, "variable")}
    return [name for name, value in weights.items() if id(value) in found]


def readers(outputs: Tensor) -> Counter[Any]:
    """Count, for each node of the graph behind `outputs`, the operations that read its result."""
    return Counter(parent for node in _history([outputs]) for parent, _ in node.next_functions)


def operations(outputs: Tensor) -> tuple[str, ...]:
    """Name the operations behind `outputs`."""
    return tuple(type(node).__name__ for node in _history([outputs]))


def _custom(outputs: Tensor) -> list[Any]:
    kind = torch.autograd.function.BackwardCFunction
    return [node for node in _history([outputs]) if isinstance(node, kind)]


def demand_differentiable_backward(outputs: Tensor) -> None:
    """Have a custom backward that loses its own history raise, where autograd would say zero."""

    def check(needed: list[bool], results: Any, given: Any) -> None:
        kept = (x is None or x.requires_grad for x in compress(results, needed))
        if any(x is not None and x.requires_grad for x in given) and not all(kept):
            raise NotImplementedError("A custom backward has no derivative of its own.")

    for node in _custom(outputs):
        node.register_hook(partial(check, [x is not None for x, _ in node.next_functions]))


def custom_functions(outputs: Tensor) -> str:
    """Name the custom autograd functions behind `outputs`, as torch's own errors do not."""
    names = sorted({type(node).__name__.removesuffix("Backward") for node in _custom(outputs)})
    return f", which calls {', '.join(names)}" if names else ""


def close(found: Tensor, expected: Tensor, tolerance: float) -> bool:
    if found.numel() != expected.numel():
        return False
    return bool((found.flatten() - expected.flatten()).norm() <= tolerance * expected.norm())


def describe(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def failure_reason(check: Callable[[], bool]) -> str:
    """Return why a check fails, or "" if it passes."""
    try:
        return "" if check() else "its result disagreed with the plain one"
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Models raise what they like when a transform surprises them.
        return describe(error)
