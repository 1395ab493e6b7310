"""A network's outputs at made-up inputs, by which a file knows the function it was fitted to.

Equal weights do not make an equal function: a stride or an activation may differ. Of the user's
data the signature keeps only the inputs' shapes and types.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from linlap.files.identity import differences, rounded
from linlap.network.network import Network
from linlap.network.pytree import Inputs
from linlap.runtime.precision import isolated

_KEPT = 256  # outputs, evenly spaced
# The relative difference that rounding may explain. A GPU may multiply in TF32, with 10 bits.
_ON_CPUS, ON_ANY_DEVICE = 1e-3, 2e-2
_PRIME = 65521  # of the sequence that fills the inputs, which no release of torch can change


def record(network: Network) -> dict[str, Any] | None:
    """Return the signature as JSON, or None if no made-up input suits the model."""
    # Negative inputs show more of an activation, but some models take a root or a logarithm.
    for low in (-2, 0) if network.example is not None else ():
        try:
            inputs = layout(network.example)
            outputs = _outputs(network, made_up(inputs, low))
        except Exception:  # Models raise what they like at inputs that they were not made for.
            continue
        if outputs.isfinite().all():
            on_cpu = network.device.type == "cpu"
            return {"inputs": inputs, "low": low, "outputs": outputs.tolist(), "cpu": on_cpu}
    return None


def check(network: Network, signature: dict[str, Any] | None, path: str | Path) -> Inputs:
    """Refuse a network that is another function. Return the signature's inputs, if any."""
    if signature is None:
        return None
    inputs = made_up(signature["inputs"], signature["low"])
    refusal = (
        f"{path} was fitted to these weights, but this model is another function of them: {{}}. "
        "Build the model as it was for the fit, with the same strides, activations and scaling."
    )
    try:
        found = entry(_outputs(network, inputs), network.device.type == "cpu")
    except (RuntimeError, TypeError, ValueError, LookupError) as error:
        raise ValueError(refusal.replace("{}", f"it fails on such inputs ({error})")) from error
    if differences({"outputs": entry(signature["outputs"], signature["cpu"])}, {"outputs": found}):
        raise ValueError(refusal.replace("{}", "its outputs differ"))
    return network.prepare(inputs)


def entry(outputs: Tensor | list[float], on_cpu: bool) -> dict[str, Any]:
    """Return some outputs as `differences` compares them. `on_cpu` is where they came from."""
    return rounded(outputs, _ON_CPUS if on_cpu else ON_ANY_DEVICE)


def sample(outputs: Tensor) -> Tensor:
    """Return some evenly spaced outputs."""
    outputs = outputs.detach().flatten()
    return outputs[:: -(-len(outputs) // _KEPT)].cpu().double()


def layout(inputs: Inputs) -> Any:
    """Return the structure, shapes and types of a batch as JSON."""
    if isinstance(inputs, Tensor) and inputs.layout == torch.strided:
        return {"shape": list(inputs.shape), "dtype": str(inputs.dtype).removeprefix("torch.")}
    if isinstance(inputs, Mapping) and all(isinstance(key, str) for key in inputs):
        return {"dict": {key: layout(value) for key, value in inputs.items()}}
    if type(inputs) in (tuple, list):
        return {type(inputs).__name__: [layout(item) for item in inputs]}
    if inputs is None or isinstance(inputs, bool):
        return {"value": inputs}
    raise TypeError(f"Cannot make up a {type(inputs).__name__}.")


def made_up(layout: Any, low: float) -> Inputs:
    """Return inputs with floats from `low` to 2, and integers 0 or 1, which suit ids and masks."""
    match layout:
        case {"shape": shape, "dtype": name}:
            dtype = getattr(torch, name)
            places = torch.arange(torch.Size(shape).numel(), device="cpu") % _PRIME
            shares = ((places + 1000) ** 3 % _PRIME).double().view(shape) / _PRIME
            if dtype.is_floating_point or dtype.is_complex:
                return (low + (2 - low) * shares).to(dtype)
            return (shares < 0.7).to(dtype)
        case {"dict": items}:
            return {key: made_up(item, low) for key, item in items.items()}
        case {"tuple": items} | {"list": items}:
            return (tuple if "tuple" in layout else list)(made_up(item, low) for item in items)
    return layout["value"]


def _outputs(network: Network, inputs: Inputs) -> Tensor:
    with isolated(network.device):
        return sample(network(network.prepare(inputs)))
