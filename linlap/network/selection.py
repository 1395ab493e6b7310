"""Which of a model's parameters are uncertain, by name and in the model's order."""

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import debug_unwrap
from torch.nn.utils import parametrize

from linlap.network.autograd import close, failure_reason, leaves, reached
from linlap.network.pytree import tensors
from linlap.runtime import seeding

_NORMS = (nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)
_TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_AFFINE = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, *_TRANSPOSED)
# Inputs of this size drown an epsilon, and do not yet saturate a sigmoid to the share below.
_LARGE, _UNMOVED = 10.0, 1e-3


def _names(module: nn.Module, chosen: Iterable[Tensor]) -> list[str]:
    ids = set(map(id, chosen))
    return [name for name, value in module.named_parameters() if id(value) in ids]


def default(module: nn.Module, trainable: set[str], run: Callable[..., Tensor]) -> list[str]:
    """Return those that were trained, outside normalisation layers. See `last_layers` for `run`."""
    configs = [x for layer in module.modules() for x in vars(layer).get("peft_config", {}).values()]
    if not trainable or any(config.inference_mode for config in configs):
        # peft freezes an adapter when it loads one.
        trainable = trainable | set(adapters(module))
    normalising = {id(x) for layer in _norms(module, run) for x in layer.parameters(recurse=False)}
    return [
        name
        for name, value in module.named_parameters()
        if (name in trainable or not trainable)
        and id(value) not in normalising
        and (value.is_floating_point() or value.is_complex())
    ]


def _norms(module: nn.Module, run: Callable[..., Tensor]) -> list[nn.Module]:
    """Return torch's normalisation layers, and those of any other class that acts as one.

    One has only gains and shifts, and keeps running statistics or ignores its input's size.
    """
    acts_so: dict[type, bool] = {}

    def note(kind: type, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if kind not in acts_so and args and isinstance(x := args[0], Tensor):
            ignores = partial(_ignores_size, forward, x, args[1:], kwargs)
            acts_so[kind] = x.is_floating_point() and not failure_reason(ignores)
        return forward(*args, **kwargs)

    def has_only_vectors(layer: nn.Module) -> bool:
        own = list(layer.parameters(recurse=False))
        return bool(own) and all(x.numel() == max(x.shape, default=1) for x in own)

    layers = {path: x for path, x in module.named_modules() if has_only_vectors(x)}
    layers = {path: x for path, x in layers.items() if not isinstance(x, _AFFINE)}
    known = {p for p, x in layers.items() if isinstance(x, _NORMS) or hasattr(x, "running_var")}
    if others := {p: partial(note, type(x)) for p, x in layers.items() if p not in known}:
        run(None, others)
    return [x for path, x in layers.items() if path in known or acts_so.get(type(x))]


def _ignores_size(forward: Callable[..., Any], x: Tensor, args: Any, kwargs: Any) -> bool:
    """Its output follows the input's direction, even where that is too large for any epsilon."""
    one, other = _LARGE * seeding.normal((2, *x.shape), x, "norm")
    found, larger, turned = (forward(value, *args, **kwargs) for value in (one, 4 * one, other))
    moves = (found - turned).norm()
    return found.shape == x.shape and bool((found - larger).norm() < _UNMOVED * moves)


def adapters(module: nn.Module) -> list[str]:
    """Return the parameters of peft's active adapters, and of the layers saved with them."""
    layer: Any
    chosen: list[Tensor] = []
    for layer in module.modules():
        holders = list(getattr(type(layer), "adapter_layer_names", ()))
        if "prompt_encoder" in dict(layer.named_children()):
            holders.append("prompt_encoder")
        if not holders or any(getattr(layer, off, False) for off in ("merged", "disable_adapters")):
            continue
        holders += vars(layer).get("adapter_layer_names", ())
        own = tuple(
            f"{holder}.{adapter}." for holder in holders for adapter in layer.active_adapters
        )
        chosen += [x for name, x in layer.named_parameters() if f"{name}.".startswith(own)]
    return _names(module, chosen)


def unused(module: nn.Module, uncertain: Collection[str], run: Callable[..., Tensor]) -> list[str]:
    """Return the fixed parameters that no output depends on. See `last_layers` for `run`."""
    fixed = {name: x for name, x in module.named_parameters() if name not in uncertain}
    idle: list[str] = []

    def do_without() -> bool:
        weights = leaves({name: x for name, x in fixed.items() if x.is_floating_point()})
        outputs = run(weights)
        idle.extend(sorted(weights.keys() - reached([outputs], weights)))
        # Autograd alone would miss what runs under no_grad.
        blanks = {name: torch.full_like(fixed[name], math.nan) for name in idle}
        return bool(idle) and close(run(blanks).detach(), outputs.detach(), _UNMOVED)

    return [] if not fixed or failure_reason(do_without) else idle


def merged(
    module: nn.Module, uncertain: dict[str, Tensor], run: Callable[..., Tensor]
) -> list[str]:
    """Return the layers whose adapter is added into a fixed weight, and so gets no uncertainty.

    peft, loralib and their like all mark such a layer as `merged`.
    """
    layers = {path: x for path, x in module.named_modules() if getattr(x, "merged", None) is True}
    if not layers:
        return []
    weights = leaves(uncertain)
    used = {name for name in reached([run(weights)], weights) if weights[name].ndim > 1}
    return [path for path, x in layers.items() if not used & set(_names(module, x.parameters()))]


def matching(module: nn.Module, patterns: Sequence[str]) -> list[str]:
    aliases = dict(module.named_parameters(remove_duplicate=False))
    chosen: list[Tensor] = []
    for pattern in patterns:
        bare = pattern.replace("_orig_mod.", "")
        forms = [pattern] if pattern in aliases else [bare, bare.removeprefix("module.")]
        forms += [f"{form}.*" for form in forms]
        found = [name for name in aliases if any(fnmatchcase(name, form) for form in forms)]
        if not found:
            raise ValueError(
                f"No parameter matches {pattern!r}. The model's parameters end with "
                f"{list(aliases)[-6:]}; give names, layer names, globs or 'last_layer'."
            )
        chosen += [aliases[name] for name in found]
    return _names(module, chosen)


def _own(layer: nn.Module) -> list[nn.Parameter]:
    return list(layer.parameters(recurse=parametrize.is_parametrized(layer)))


def with_matrices(module: nn.Module) -> dict[str, nn.Module]:
    """Return the layers that hold a matrix or a kernel of their own, by name."""
    return {path: x for path, x in module.named_modules() if any(w.ndim > 1 for w in _own(x))}


def last_layers(module: nn.Module, run: Callable[..., Tensor]) -> list[str]:
    """Return the layers with a matrix or kernel that reach the outputs and feed no other such.

    `run` takes weights and wrappers, and returns the outputs on an example.
    """

    def note(layer: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        inputs = tensors((args, kwargs))
        calls.append((layer, list(map(debug_unwrap, inputs))))  # the model may use torch.func
        return forward(*args, **kwargs)

    layers = with_matrices(module)
    weights = leaves(dict(module.named_parameters()))
    calls: list[tuple[nn.Module, list[Tensor]]] = []
    used = reached([run(weights, {path: partial(note, x) for path, x in layers.items()})], weights)
    names = {layer: _names(module, _own(layer)) for layer in layers.values()}
    calls = [(layer, inputs) for layer, inputs in calls if set(names[layer]) & set(used)]
    if not calls:
        return used
    earlier = set(reached([x for _, inputs in calls for x in inputs], weights))
    chosen = {name for layer, _ in calls for name in names[layer]} & set(used) - earlier
    # The one that runs last counts even if an earlier one shares its weight.
    chosen.update(names[calls[-1][0]] if not chosen or not list(calls[-1][0].children()) else ())
    return [name for name in weights if name in chosen]
