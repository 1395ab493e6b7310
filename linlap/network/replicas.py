"""Copies of a module that share its tensors, so that each call has one to itself.

torch.func.functional_call swaps weights in the module itself, which threads would fight over.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from linlap.network.copying import COMPRESSED, copy_module

# By layer name, what to call in place of `forward`. Its first argument is that `forward`.
Wrappers = Mapping[str, Callable[..., Any]]


def nested(inner: Wrappers, outer: Wrappers) -> Wrappers:
    """Return both. Where they share a layer, `outer` sees the call first."""

    def both(name: str, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return outer[name](partial(inner[name], forward), *args, **kwargs)

    return {**inner, **outer} | {name: partial(both, name) for name in outer if name in inner}


@contextmanager
def wrapped(layers: Mapping[str, nn.Module], wrappers: Wrappers) -> Iterator[None]:
    """Wrap these layers of a module that no one else is using."""
    with ExitStack() as undo:
        for name, wrapper in wrappers.items():
            undo.callback(vars(layers[name]).update, forward=layers[name].forward)
            vars(layers[name])["forward"] = partial(wrapper, layers[name].forward)
        yield


class Replicas:
    """Lends out replicas of a module that is itself never run or changed."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._idle: list[_Replica] = []
        self._names: dict[Tensor, str] = {value: name for name, value in module.named_parameters()}

    def name(self, parameter: Tensor) -> str:
        """Return the name of one of the module's parameters, and "" for any other."""
        return self._names.get(parameter, "")

    @contextmanager
    def borrow(
        self, tensors: Mapping[str, Tensor], wrappers: Wrappers
    ) -> Iterator[Callable[..., Any]]:
        """Lend a replica with these tensors as its parameters, and these layers wrapped."""
        try:
            replica = self._idle.pop()  # atomic, so no lock is needed
        except IndexError:
            replica = _Replica(self._module)
        placed = {
            place: like(parameter, value)
            for name, value in tensors.items()
            for place, parameter in replica.places.get(name, [(name, None)])  # or an absent bias
        }

        def call(*args: Any, **kwargs: Any) -> Any:
            return functional_call(replica.layers[""], placed, args, kwargs, tie_weights=False)

        with wrapped(replica.layers, wrappers):
            yield call if placed else replica.layers[""]
        # Not after an error, which may have left the model's own state half changed.
        self._idle.append(replica)


class _Replica:
    def __init__(self, module: nn.Module) -> None:
        shared = {id(value): value for value in (*module.parameters(), *module.buffers())}
        for layer in module.modules():
            tensors = (x for x in vars(layer).values() if isinstance(x, Tensor))
            shared |= {id(value): value for value in tensors if value.layout in COMPRESSED}
        self.layers = dict(copy_module(module, shared).named_modules())
        names = {id(value): name for name, value in module.named_parameters()}
        # A tied parameter has several. A layer with two names has one, since functional_call would
        # otherwise leave its tensors behind there.
        self.places: dict[str, list[tuple[str, Tensor | None]]] = {}
        for path, layer in self.layers.items():
            for place, value in layer.named_parameters(path, False, remove_duplicate=False):
                self.places.setdefault(names.get(id(value), place), []).append((place, value))
            if isinstance(layer, nn.RNNBase):
                # For cuDNN it would move the shared weights into a buffer of its own.
                vars(layer)["flatten_parameters"] = _stay


def like(parameter: Tensor | None, value: Tensor) -> Tensor:
    """A complex parameter is given as pairs of real numbers."""
    if parameter is None or not parameter.is_complex() or value.is_complex():
        return value
    return torch.complex(*value.unbind(-1)).to(parameter.dtype)


def _stay() -> None:
    pass
