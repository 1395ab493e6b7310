"""The part of a network that does not depend on the uncertain weights, computed once.

The model's own code still runs. Frozen layers return what they returned before or, where nothing
reads that any more, NaN of the same shape.
"""

import math
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from linlap.network.autograd import close, failure_reason, leaves, reached
from linlap.network.network import Network
from linlap.network.pytree import Inputs, count, map_tensors, take, tensors
from linlap.network.replicas import Wrappers, nested


class Features(NamedTuple):
    """A batch after the trunk. A tensor of which only the shape matters has an empty last axis."""

    inputs: Inputs
    results: dict[str, Any]  # of frozen layers
    entries: dict[str, Tensor]  # the inputs of uncertain layers


class Trunk:
    """Finds the frozen layers, and the least that must be kept to do without them."""

    def __init__(self, network: Network, example: Inputs) -> None:
        self._network = network
        self._frozen, self._entries = _survey(network, example)
        self._unread: set[str] = set()  # of `frozen`, and "" for the inputs
        self._overwritten: set[str] = set()  # those of `_unread` that the model changes in place
        self._shapeless: set[str] = set()  # those of `_unread` that one number can stand for
        if not self._frozen:
            raise NotImplementedError("no layer's output is frozen")
        whole, expected, _ = self._record(example)
        some = list(range(count(example)))[:0:-1] or [0]

        def is_enough() -> bool:
            found = self._outputs(take(self._reduced(whole), some))
            return close(found, take(expected, some), 1e-4)

        if reason := failure_reason(is_enough):
            raise NotImplementedError(reason)
        # Do without each thing in turn, the largest first.
        held = [(x, path, True) for path, x in whole.entries.items()]
        held += [(x, path, False) for path, x in {"": example, **whole.results}.items()]
        held.sort(key=lambda item: -sum(x.numel() for x in tensors(item[0])))
        for _, path, is_entry in held:
            if is_entry:
                self._entries.remove(path)
                if failure_reason(is_enough):
                    self._entries.append(path)
                continue
            self._unread.add(path)
            if failure_reason(is_enough):
                self._overwritten.add(path)
                if failure_reason(is_enough):
                    self._unread.remove(path)
        # Filling and copying large blanks can cost more than all the uncertain layers do.
        for path in sorted(self._unread & (self._overwritten | {""})):
            self._shapeless.add(path)
            if failure_reason(is_enough):
                self._shapeless.remove(path)

    def features(
        self, inputs: Inputs, wrappers: Wrappers | None = None
    ) -> tuple[Inputs, Tensor, str]:
        """Return the features and the outputs, or else the inputs, the outputs and the reason."""
        whole, outputs, is_frozen = self._record(inputs, wrappers)
        # The model may take another path for these examples, or put them in an order of its own.
        turned = [*range(1, count(inputs)), 0]

        def replays() -> bool:
            expected = outputs.reshape(len(turned), -1)[turned]
            return close(self._outputs(take(self._reduced(whole), turned)), expected, 1e-4)

        reason = failure_reason(replays) if is_frozen else "its results depend on uncertain weights"
        return inputs if reason else self._reduced(whole), outputs, reason

    def replay(self, features: Features) -> tuple[Inputs, Wrappers]:
        """Return the arguments with which the network skips its trunk."""

        def restored(path: str, values: Any) -> Any:
            if path in self._unread:
                return map_tensors(partial(_blank, path in self._overwritten), values)
            return map_tensors(torch.clone, values) if path else values

        def result(path: str, forward: Any, *args: Any, **kwargs: Any) -> Any:
            return restored(path, features.results[path])

        def entry(path: str, forward: Any, _: Tensor, *args: Any, **kwargs: Any) -> Any:
            return forward(features.entries[path].clone(), *args, **kwargs)

        wrappers = {path: partial(result, path) for path in features.results}
        wrappers |= {path: partial(entry, path) for path in features.entries}
        return restored("", features.inputs), wrappers

    def _outputs(self, features: Features) -> Tensor:
        inputs, wrappers = self.replay(features)
        return self._network(inputs, wrappers=wrappers)

    def _record(
        self, inputs: Inputs, outer: Wrappers | None = None
    ) -> tuple[Features, Tensor, bool]:
        """Also return whether no uncertain weight has had a part in what is recorded."""
        whole, weights = Features(inputs, {}, {}), leaves(self._network.weights)
        live: list[str] = []

        def result(path: str, forward: Any, *args: Any, **kwargs: Any) -> Any:
            output = forward(*args, **kwargs)
            live.extend(reached(tensors(output), weights))
            keep = Tensor.detach if path in self._unread else _snapshot
            whole.results[path] = map_tensors(keep, output)
            return output

        def entry(path: str, forward: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
            live.extend(reached([x], weights))
            whole.entries[path] = _snapshot(x)
            return forward(x, *args, **kwargs)

        wrappers = {path: partial(result, path) for path in self._frozen}
        wrappers |= {path: partial(entry, path) for path in self._entries}
        outputs = self._network(inputs, weights, nested(wrappers, outer or {}), order=0)
        return whole, outputs, not live

    def _reduced(self, whole: Features) -> Features:
        def kept(path: str, values: Any) -> Any:
            emptied = partial(_shape_only, path in self._shapeless)
            return map_tensors(emptied, values) if path in self._unread else values

        results = {path: kept(path, values) for path, values in whole.results.items()}
        entries = {path: whole.entries[path] for path in self._entries}
        return Features(kept("", whole.inputs), results, entries)


def _snapshot(tensor: Tensor) -> Tensor:
    return tensor.detach().clone()


def _shape_only(is_shapeless: bool, tensor: Tensor) -> Tensor:
    shape = [*tensor.shape[:1], *(1 if is_shapeless else size for size in tensor.shape[1:])]
    return tensor.new_empty(*shape, 0) if tensor.is_floating_point() else tensor


def _blank(writable: bool, tensor: Tensor) -> Tensor:
    if not tensor.is_floating_point():
        return tensor
    blank = tensor.new_full((), math.nan).expand(tensor.shape[:-1])
    return blank.contiguous() if writable else blank


def _survey(network: Network, example: Inputs) -> tuple[list[str], list[str]]:
    """Return the outermost frozen layers, and the uncertain layers whose input is frozen."""
    layers = dict(network.module.named_modules())
    uncertain = {id(network.module.get_parameter(name)) for name in network.weights}
    calls: Counter[str] = Counter()
    frozen: list[str] = []
    entries: list[str] = []

    def is_fixed(values: Any) -> bool:
        parts = values if type(values) in (tuple, list) else [values]
        found = [part for part in parts if part is not None]
        return bool(found) and all(
            isinstance(x, Tensor) and x.shape[:1] == (count(example),) and not is_live(x)
            for x in found
        )

    def is_live(tensor: Tensor) -> bool:
        # Not just requires_grad, which models set up for checkpointing turn on for themselves.
        return tensor.requires_grad and bool(reached([tensor], weights))

    def note(path: str, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        layer, before = layers[path], len(frozen)
        calls[path] += 1
        is_leaf, varies = not list(layer.children()), uncertain & set(map(id, layer.parameters()))
        if varies and is_leaf and args and isinstance(args[0], Tensor) and is_fixed(args[0]):
            entries.append(path)
        output = forward(*args, **kwargs)
        # Single layers among the uncertain ones would take more memory than they save time.
        if not varies and not (is_leaf and entries) and is_fixed(output):
            frozen[before:] = [path]
        return output

    weights = leaves(network.weights)
    network(example, weights, {path: partial(note, path) for path in layers if path})
    return [p for p in frozen if calls[p] == 1], [p for p in entries if calls[p] == 1]
