"""A private copy of the user's model, as a function of the weights that are uncertain."""

import copy
import hashlib
import inspect
import weakref
import zlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from linlap.network import pytree, selection
from linlap.network.copying import copy_unwrapped
from linlap.network.modes import Layers, Rewriting
from linlap.network.pytree import Inputs, Joined
from linlap.network.replicas import Replicas, Wrappers, like
from linlap.runtime.devices import working_device
from linlap.runtime.precision import isolated

Output = str | int | Callable[[Any], Any] | None  # picks the outputs from what a model returns


class Network:
    """The model in evaluation mode and in at least float32, safe from the user's later changes.

    Any number of threads may call it at once.
    """

    @torch.inference_mode(False)
    def __init__(self, model: nn.Module, paired: bool = False, output: Output = None) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(
                f"Expected a torch.nn.Module but got a {type(model).__name__}. Build the model "
                "and load the checkpoint into it first."
            )
        if not (callable(output) or isinstance(output, str | int | None)):
            raise TypeError(f"output is a key, an index or a function, and not {output!r}.")
        module = copy_unwrapped(model).eval()
        floats = [x for x in module.parameters() if x.is_floating_point() or x.is_complex()]
        if not floats:
            raise ValueError("The model has no floating-point parameters to be uncertain about.")
        if len({value.device for value in floats}) > 1:
            raise ValueError("The model is spread over several devices. Move it to one.")
        double = any(value.dtype in (torch.float64, torch.complex128) for value in floats)
        self.dtype = torch.float64 if double else torch.float32
        self.model_device = floats[0].device  # where to answer
        self.device = working_device(self.model_device)
        if self.device != self.model_device:
            module.cpu()
        # Not .to(dtype), which drops the imaginary parts.
        self.module = module.double() if double else module.float()
        self._trainable = {name for name, value in module.named_parameters() if value.requires_grad}
        self.module.requires_grad_(False)
        self._paired, self.output = paired, output
        self._originals = {id(x): (name, weakref.ref(x)) for name, x in model.named_parameters()}
        self._replicas = Replicas(self.module)
        self._signature = inspect.signature(module.forward)
        self.weights: dict[str, Tensor] = {}  # complex ones with a last axis of two real parts
        self.example: Inputs = None  # a batch that shows what the model takes
        self.takes_joined = False  # batches that cannot be cut along axis 0, such as graphs
        for name, tensor in [*module.named_parameters(), *module.named_buffers()]:
            value = numbers(tensor)
            # Buffers may hold -inf, as attention masks do.
            if value.isnan().any() or (isinstance(tensor, nn.Parameter) and value.isinf().any()):
                raise ValueError(
                    f"The model's {name} contains NaN or infinity. Its training probably "
                    "diverged: load an earlier checkpoint."
                )
        # Now, since a forward pass may change weights, as an embedding with max_norm does.
        self.fingerprint, self._checksums = _hashes(self.module)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_originals": {}}

    @property
    def size(self) -> int:
        return sum(value.numel() for value in self.weights.values())

    @property
    def is_adapter(self) -> bool:
        """Whether all the uncertain weights are those of peft's adapters."""
        return set(self.weights) <= set(selection.adapters(self.module))

    @cached_property
    def unused(self) -> list[str]:
        """The fixed parameters that have no effect, such as the head that peft has replaced."""
        if self.example is None:
            return []
        with isolated(self.device):
            return selection.unused(self.module, self.weights, partial(self, self.example))

    def identity(self) -> str:
        """Return the fingerprint without the `unused` weights, which each loading may draw anew."""
        if not (unused := set(self.unused)):
            return self.fingerprint
        kept = [item for item in self._checksums.items() if item[0] not in unused]
        return hashlib.sha256(repr(kept).encode()).hexdigest()

    def select(self, weights: str | Sequence[str] | None, example: Inputs = None) -> None:
        """Choose the uncertain weights. Unless they are named, that needs an example to run."""
        run = partial(self, example)
        if weights is None:
            names = selection.default(self.module, self._trainable, run)
        elif weights == "last_layer":
            names = selection.last_layers(self.module, run)
        else:
            names = selection.matching(
                self.module, [weights] if isinstance(weights, str) else weights
            )
        if not names:
            raise ValueError("No weights are selected. Pass weights=[...] with names or globs.")
        parameters = dict(self.module.named_parameters())
        self.weights = {name: numbers(parameters[name]).to(self.dtype) for name in names}
        self.example = example
        self.takes_joined |= isinstance(example, Joined)

    def prepare(self, inputs: Inputs, detach: bool = False, check: bool = True) -> Inputs:
        """Return the inputs on the model's device and in its dtype, having checked them."""

        def convert(tensor: Tensor) -> Tensor:
            tensor = tensor.detach() if detach else tensor
            tensor = tensor.clone() if tensor.is_inference() else tensor
            floating = tensor.is_floating_point()
            if check and (floating or tensor.is_complex()):
                check_finite(tensor)
            dtype = self.dtype if floating else tensor.dtype
            dtype = self.dtype.to_complex() if tensor.is_complex() else dtype
            return tensor.to(self.device, dtype, non_blocking=self.device.type == "cuda")

        if isinstance(inputs, Joined):
            return replace(inputs, whole=pytree.map_tensors(convert, _unlabelled(inputs.whole)))
        inputs = pytree.floating_like(
            pytree.map_tensors(convert, _unlabelled(inputs)), self.example
        )
        return (
            Joined.of(inputs, len(torch.atleast_1d(self(inputs)))) if self.takes_joined else inputs
        )

    def __call__(
        self,
        inputs: Inputs,
        weights: Mapping[str, Tensor] | None = None,
        wrappers: Wrappers | None = None,
        layers: Layers | None = None,
        order: int | None = None,
    ) -> Tensor:
        """Return the outputs at the trained weights, or with these in their place.

        `order` is the highest derivative that will be taken.
        """
        if isinstance(inputs, Joined):
            return inputs.choose(self(inputs.whole, weights, wrappers, layers, order))
        if order is None:  # J v takes two derivatives, and its gradient in the inputs a third
            order = 2 * (weights is not None) + pytree.needs_gradient(inputs)
        with self._replicas.borrow(weights or {}, wrappers or {}) as module:
            mode = Rewriting(order, layers, partial(self._resolve, weights or {}))
            outputs = self.run(module, inputs, mode)
        return outputs if order else outputs.detach()

    def run(self, module: Callable[..., Any], inputs: Inputs, mode: Rewriting) -> Tensor:
        """Call a module as this network is called, and return its outputs."""
        placed = nullcontext() if self.device == self.model_device else self.device
        with torch.enable_grad(), placed:  # the first for a model that differentiates
            # Copies, because a model may change its inputs in place.
            args, kwargs = self.arguments(pytree.map_tensors(torch.clone, inputs))
            with mode:
                outputs = self.pick_outputs(module(*args, **kwargs))
            return mode.result(outputs)

    def _resolve(self, weights: Mapping[str, Tensor], parameter: Tensor, computes: bool) -> Tensor:
        """Put `weights` in place also where a list or a closure holds a parameter."""
        if (name := self._replicas.name(parameter)) in weights:
            return like(parameter, weights[name])
        known = self._originals.get(id(parameter))
        if computes and known and known[1]() is parameter:
            raise ValueError(
                f"A copy of the model still computes with the original's {known[0]}, which would "
                "get no uncertainty. Reach that layer through the model's own attributes, and not "
                "through a global variable or another object."
            )
        return parameter

    def arguments(self, inputs: Inputs) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Spread a dict or a tuple over the arguments of `forward`, if it takes them that way."""
        accepted = self._signature.parameters
        args: tuple[Any, ...] = ()
        kwargs: dict[str, Any] = {}
        if pytree.is_graph(inputs) and len(accepted) > 1 and next(iter(accepted)) in inputs.keys():  # noqa: SIM118
            kwargs = {name: getattr(inputs, name) for name in accepted if hasattr(inputs, name)}
        elif isinstance(inputs, Mapping):
            anything = any(item.kind is item.VAR_KEYWORD for item in accepted.values())
            kwargs = {key: value for key, value in inputs.items() if anything or key in accepted}
        elif isinstance(inputs, tuple | list):
            args = tuple(inputs)
        try:
            self._signature.bind(*args, **kwargs)
        except TypeError:
            return (inputs,), {}
        return (args, kwargs) if args or kwargs else ((inputs,), {})

    def pick_outputs(self, result: Any) -> Tensor:
        """Return the raw outputs among what the model returns."""
        result = result if self.output is None else _picked(result, self.output)
        if self._paired and isinstance(result, tuple | list) and len(result) == 2:
            return torch.cat([part if part.ndim > 1 else part[:, None] for part in result], dim=-1)
        result = getattr(result, "logits", result)
        if isinstance(result, Mapping):
            keys = [key for key in ("logits", "out") if key in result] or list(result)
            result = result[keys[0]] if len(keys) == 1 or "logits" in keys else result
        if isinstance(result, tuple | list):
            result = result[0]
        if not isinstance(result, Tensor) or not result.is_floating_point():
            raise TypeError(
                f"The model returned {getattr(result, 'dtype', type(result).__name__)}, not a "
                "floating-point tensor or an object with `logits`. Say which part holds its raw "
                "outputs, with output=: a key, an index or a function."
            )
        return result

    def flatten(self, parts: Mapping[str, Tensor]) -> Tensor:
        """Return (k, size) from tensors shaped (k, *weight.shape)."""
        return torch.cat(
            [parts[name].reshape(len(parts[name]), -1) for name in self.weights], dim=1
        )

    def unflatten(self, vectors: Tensor) -> dict[str, Tensor]:
        """Return views (..., *weight.shape) of (..., size)."""
        parts = vectors.split([value.numel() for value in self.weights.values()], dim=-1)
        return {
            name: part.view((*vectors.shape[:-1], *value.shape))
            for (name, value), part in zip(self.weights.items(), parts, strict=True)
        }


def _picked(result: Any, output: Any) -> Any:
    if callable(output):
        return output(result)
    parts = result if isinstance(result, Mapping) else getattr(result, "__dict__", {})
    parts = getattr(result, "_asdict", lambda: parts)()
    if isinstance(result, Tensor):
        found = "is one tensor"
    elif output in parts:
        return parts[output]
    elif isinstance(output, str):
        found = f"has the keys {list(parts)}"
    else:
        items = result if isinstance(result, Sequence) else list(parts.values())
        if -len(items) <= output < len(items):
            return items[output]
        found = f"has {len(items)} items"
    raise ValueError(
        f"output={output!r} picks nothing: what the model returns {found}. Give another key or "
        "index, or a function."
    )


def _hashes(module: nn.Module) -> tuple[str, dict[str, int]]:
    """Return a hash of all the tensors that a checkpoint would hold, and a checksum of each."""
    digest, checksums = hashlib.sha256(), dict[str, int]()
    for name, value in sorted(module.state_dict().items()):
        if isinstance(value, Tensor) and not name.endswith("num_batches_tracked"):
            digest.update(f"{name}{tuple(value.shape)}".encode())
            sparse = value.layout is not torch.strided
            places = [value.to_sparse_coo().coalesce().indices()] if sparse else []
            for part in (*places, numbers(value)):
                digest.update(data := part.cpu().contiguous().numpy().tobytes())
                checksums[name] = zlib.crc32(data, checksums.get(name, 0))
    return digest.hexdigest(), checksums


def numbers(tensor: Tensor) -> Tensor:
    """Return the real numbers that a tensor holds, which may be sparse or complex."""
    tensor = tensor.detach()
    if tensor.layout is not torch.strided:
        tensor = tensor.to_sparse_coo().coalesce().values()
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def check_finite(tensor: Tensor) -> None:
    values = numbers(tensor)
    if values.numel() and not torch.stack(torch.aminmax(values)).isfinite().all():
        raise ValueError(
            "The inputs contain NaN or infinity, or masked entries. Remove them or fill them in."
        )


def _unlabelled(inputs: Inputs) -> Inputs:
    """A graph carries its targets, which may be NaN."""
    if pytree.is_graph(inputs) and "y" in inputs:
        inputs = copy.copy(inputs)
        del inputs.y
    return inputs
