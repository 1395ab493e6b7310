"""The user's own module as the judge of the private copy, and finite differences of autograd."""

import copy
import re
import warnings
from collections import OrderedDict, defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import pairwise

import torch
from torch import Tensor, nn

from linlap.autodiff.jacobian import Jacobian
from linlap.network import copying, torch_private
from linlap.network.autograd import ROUNDING, close, gradients, leaves, reached
from linlap.network.modes import Rewriting
from linlap.network.network import Network, numbers
from linlap.network.pytree import Inputs, Joined, take
from linlap.runtime import seeding

_AGREEMENT = 1e-3  # the two do the same arithmetic, though a GPU may add in another order
# Central differences at these shares of each tensor's size. Kinks spoil the long steps and rounding
# the short ones, so a mismatch counts only where two steps agree far better with each other.
_STEPS = {torch.float32: (1e-2, 1e-3, 1e-4), torch.float64: (1e-4, 1e-6)}
_MISMATCH, _MARGIN = 0.01, 4
_GROUPS = 8  # of tensors that move together, which bounds the cost to 56 forward passes


def check_copy(model: nn.Module, network: Network, inputs: Inputs) -> None:
    """Refuse a copy whose outputs, or gradient in any selected weight, are not the model's own."""
    weights = leaves(network.weights)
    outputs = network(inputs, weights)
    cotangent = seeding.normal(outputs.shape, outputs, "original")
    found = _gradients(network, outputs, weights, cotangent)
    with _lent(model, network) as (module, own):
        expected, true = _own_derivatives(network, module, own, inputs, cotangent)
    remedy = (
        "linlap works on a copy. Reach each layer and parameter through the model's own "
        "attributes, and let copy.deepcopy keep all that `forward` needs."
    )
    if not close(outputs.detach(), expected.detach(), _AGREEMENT):
        raise ValueError(f"A copy of the model gives other outputs than the model. {remedy}")
    slack = ROUNDING * torch.stack([x.norm() for x in true.values()]).norm()
    for name, theirs in true.items():
        if (found[name] - theirs).norm() > _AGREEMENT * theirs.norm() + slack:
            raise ValueError(
                f"A copy of the model does not use {name} as the model does, so it would get the "
                f"wrong uncertainty. {remedy}"
            )


def _gradients(
    network: Network, outputs: Tensor, weights: dict[str, Tensor], cotangent: Tensor
) -> dict[str, Tensor]:
    found = zip(weights, gradients(outputs, weights, cotangent.view_as(outputs)), strict=True)
    return {
        name: torch.zeros_like(network.weights[name]) if x is None else numbers(x.to_dense())
        for name, x in found
    }


def _own_derivatives(
    network: Network, module: nn.Module, own: dict[str, Tensor], inputs: Inputs, cotangent: Tensor
) -> tuple[Tensor, dict[str, Tensor]]:
    """Return the outputs of the user's module, and its gradients without their hooks.

    A hook, such as a mask for pruning, belongs to training and not to the function. So operations
    get a bare alias of each parameter, and hooks are muted only where one gets past that.
    """
    bare, is_joined = leaves(own), isinstance(inputs, Joined)
    aliases = {id(x): bare[name] for name, x in own.items()}
    mode = Rewriting(order=2, resolve=lambda x, _: aliases.get(id(x), x))
    outputs = network.run(module, inputs.whole if is_joined else inputs, mode)
    outputs = inputs.choose(outputs) if is_joined else outputs
    found = _gradients(network, outputs, bare, cotangent)
    if others := {name: own[name] for name in reached([outputs], own)}:
        with ExitStack() as muted:
            for value in others.values():
                muted.enter_context(torch_private.without_gradient_hooks(value))
            for name, rest in _gradients(network, outputs, others, cotangent).items():
                found[name] = found[name] + rest
    return outputs, found


@contextmanager
def _lent(model: nn.Module, network: Network) -> Iterator[tuple[nn.Module, dict[str, Tensor]]]:
    """Yield the user's module, set up as the copy is, and its selected weights. Then undo all that.

    It computes with the copy's numbers, so that its own stay untouched.
    """
    with copying.LOCK, ExitStack() as undo:
        for module in list(model.modules()):
            _keep(undo, vars(module))
            for name, child in list(module.named_modules(remove_duplicate=False))[1:]:
                if "." not in name and copying.inner(child) is not child:
                    module.register_module(name, copying.inner(child))
            # What a copy would not have, such as the work of `module.compile()`.
            for name in vars(module).keys() - nn.Module.__getstate__(module).keys():
                del vars(module)[name]
            vars(module)["training"] = False
            copying.remove_autocast(module)
        bare = copying.inner(model)
        for name, value in network.module.named_buffers(remove_duplicate=False):
            path, _, key = name.rpartition(".")
            nn.Module.__setattr__(bare.get_submodule(path), key, value)
        selected: dict[str, Tensor] = {}
        fresh: dict[int, nn.Parameter] = {}
        for name, value in network.module.named_parameters(remove_duplicate=False):
            path, _, key = name.rpartition(".")
            layer = bare.get_submodule(path)
            if (own := dict(layer.named_parameters("", False, False)).get(key)) is None:
                continue
            # Data of another type would cut a parameter off from DistributedDataParallel's hooks.
            if own.is_inference() or (own.device, own.dtype) != (value.device, value.dtype):
                own = fresh.setdefault(id(own), nn.Parameter(value, False))
                layer.register_parameter(key, own)
            for field in ("requires_grad", "data"):
                undo.callback(setattr, own, field, getattr(own, field))
            own.data = value.detach()
            own.requires_grad = name in network.weights or id(own) in map(id, selected.values())
            selected |= {name: own} if name in network.weights else {}
        yield bare, {name: selected[name] for name in network.weights}


def _keep(undo: ExitStack, holder: dict | list, depth: int = 1) -> None:
    """Have a module's attributes, and the lists and dicts among them, put back as they are."""
    before = copy.copy(holder)

    def restore() -> None:
        if isinstance(holder, list):
            holder[:] = before
            return
        for key in holder.keys() - set(before):
            del holder[key]
        holder.update(before)

    undo.callback(restore)
    for value in holder.values() if depth and isinstance(holder, dict) else ():
        if type(value) in (dict, OrderedDict, defaultdict, list):
            _keep(undo, value, depth - 1)


def warn_of_false_derivatives(jacobian: Jacobian, inputs: Inputs) -> None:
    """Warn where the outputs move otherwise than autograd says that they do."""
    network, inputs = jacobian.network, take(inputs, slice(2))
    outputs = jacobian.outputs(inputs)
    cotangent = seeding.normal((1, *outputs.shape), outputs, "derivative")
    gradient = network.unflatten(jacobian.vjp(inputs, cotangent)[0])
    kinds = {name: re.sub(r"\d+", "", name) for name in network.weights}
    places = {kind: place % _GROUPS for place, kind in enumerate(dict.fromkeys(kinds.values()))}
    for group in sorted(set(places.values())):
        names = [name for name, kind in kinds.items() if places[kind] == group]
        moves = {name: _move(network.weights[name], gradient[name], name) for name in names}
        if error := _mismatch(jacobian, inputs, moves):
            listed = ", ".join(names[:3]) + (" and others" if names[3:] else "")
            warnings.warn(
                f"Autograd's derivative is {error:.0%} off from how the outputs move with "
                f"{listed}, and the uncertainty follows autograd. The cause is a detach, as in "
                "DoRA, no_grad, a clipped weight or a custom backward. Remove it, or select other "
                "weights.",
                stacklevel=4,
            )
            return


def _move(weight: Tensor, gradient: Tensor, name: str) -> Tensor:
    """Entries with no gradient, beside others that have one, stay: an embedding's padding does."""
    draws = seeding.normal(weight.shape, weight, "derivative", name)
    draws = draws * (gradient != 0) if gradient.any() else draws
    return draws * weight.square().mean().sqrt()


def _mismatch(jacobian: Jacobian, inputs: Inputs, moves: dict[str, Tensor]) -> float:
    """Return the relative error of J v, or zero if finite differences cannot show one."""
    network = jacobian.network
    vector = {name: moves.get(name, 0 * value)[None] for name, value in network.weights.items()}
    product = jacobian.jvp(inputs, network.flatten(vector))[0]

    def at(step: float) -> Tensor:
        moved = {name: network.weights[name] + step * move for name, move in moves.items()}
        return jacobian.forward(inputs, network.weights | moved).detach()

    sides, here = [], at(0.0)
    for step in _STEPS[network.dtype]:
        sides.append(torch.stack([at(step) - here, here - at(-step)]) / step)
        if not (sides[-1].mean(0) - product).norm() > _MISMATCH * sides[-1].mean(0).norm():
            return 0.0
    longer, shorter = min(pairwise(sides), key=lambda two: float((two[0] - two[1]).mean(0).norm()))
    one, other = longer.mean(0), shorter.mean(0)
    error = (other - product).norm()
    # On a kink, as a ReLU's over a blank background, the steps agree and the two sides do not.
    is_clear = other.any() and error > max(
        _MARGIN * (one - other).norm(), shorter.diff(dim=0).norm()
    )
    return float(error / other.norm()) if is_clear else 0.0
