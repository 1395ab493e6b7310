"""Products with, and rows of, the Jacobian of a network's outputs in its weights."""

import copy
import math
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, wraps
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.nn import functional as F

from linlap.autodiff.dispatch import Dispatch
from linlap.autodiff.dispatch_log import JVP, ROWS, VJP
from linlap.autodiff.forward import Forward
from linlap.autodiff.layers import DIFFERENCE_STEP, Layers
from linlap.autodiff.products import Linearisation, in_groups
from linlap.autodiff.trunk import Features
from linlap.network.affine import WIDE_WEIGHT
from linlap.network.network import Network
from linlap.network.pytree import Inputs, Joined, count, map_tensors, needs_gradient, take
from linlap.network.replicas import Wrappers
from linlap.runtime.precision import TINY

# Activations that one call may hold. On a CPU, larger calls fall out of the cache and slow down.
_WORKING_BYTES = {"cpu": 2**26, "cuda": 2**31}
_REUSED_BYTES = 2**25 - 2**16  # just under the largest block from which glibc learns
# The arithmetic in a forward pass above which a loop over vectors costs next to nothing.
_LOOP_FLOPS = {"cpu": 5e8, "cuda": 1e11}
# A prediction with less arithmetic than this is too quick to be worth rounding.
_ROUNDING_FLOPS = 5e10
_DIFFERENCE_ERROR = 0.1  # past which finite differences are refused
Method = TypeVar("Method", bound=Callable[..., Any])


def _with_fallbacks(product: str) -> Callable[[Method], Method]:
    """Repeat a product in plainer ways on a batch where the chosen way fails."""

    def decorate(method: Method) -> Method:
        @wraps(method)
        def attempt(self: "Jacobian", *args: Any, **kwargs: Any) -> Any:
            jacobian, others, errors = self, self.dispatch.fallbacks(), []
            while True:
                try:
                    found = method(jacobian, *args, **kwargs)
                    break
                except torch.OutOfMemoryError:
                    raise
                except Exception as error:  # Models raise what they like when surprised.
                    errors.append(error)
                    jacobian = copy.copy(self)
                    if (choices := next(others, None)) is None:
                        raise errors[0] from None
                    jacobian.dispatch = choices
            if errors:
                self.forward.log.give_up(product, "the chosen way", errors[0])
            return found

        return cast(Method, attempt)

    return decorate


class Jacobian:
    """J at the trained weights. Weight vectors are flat, and k of them are stacked on axis 0.

    Methods take `features` in place of inputs. A `dtype` lowers the precision of the arithmetic
    inside affine layers, and not that of the arguments or the result.
    """

    def __init__(self, network: Network, example: Inputs, memory: float = math.inf) -> None:
        self.network, self.memory = network, memory
        # Once glibc has freed a block this large, it reuses the memory of smaller ones. Until then
        # it maps each activation anew, and the page faults take a quarter of the time.
        torch.empty(_REUSED_BYTES, dtype=torch.uint8, device="cpu")
        example = map_tensors(Tensor.detach, take(example, slice(4)))
        self.forward = Forward(network, example)
        self.dispatch = Dispatch(self.forward)
        self.output_shape = self.forward.output_shape
        # The arithmetic in a forward pass of one example, after any frozen trunk.
        self.example_flops = max(self.forward.flops, 2 * network.size)
        self.example_bytes = self.forward.saved_bytes(example)
        self._head_bytes = self.example_bytes
        if self.has_trunk:
            self._head_bytes = self.forward.saved_bytes(self.forward.example)
        working = _WORKING_BYTES.get(network.device.type, _WORKING_BYTES["cpu"])
        # The number of (example, weight vector) pairs in one call.
        self.capacity = max(1, int(min(working, memory / 16)) // self.example_bytes)
        # Each call reads all the parameters, so a large model needs more pairs to make up for it.
        parameters = sum(value.nbytes for value in network.module.parameters())
        self._working = int(min(max(working, 4 * parameters), memory / 16))
        self._differences_checked = False

    @property
    def has_trunk(self) -> bool:
        return isinstance(self.forward.example, Features)

    def outputs(self, inputs: Inputs) -> Tensor:
        return self.forward(inputs)

    def features(self, inputs: Inputs, wrappers: Wrappers | None = None) -> tuple[Inputs, Tensor]:
        """Return the inputs after any frozen trunk, and the outputs."""
        if self.has_trunk or wrappers:
            return self.forward.features(inputs, wrappers or {})
        return inputs, self.outputs(inputs)

    def predict(
        self,
        inputs: Inputs,
        vectors: Tensor,
        approximate: bool | None = None,
        wrappers: Wrappers | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Return the outputs and J v, as `Posterior.predict` describes.

        `wrappers` see the one forward pass that gives the outputs.
        """
        inputs, outputs = self.features(inputs, wrappers)
        if approximate:
            return outputs, self.approximate_jvp(inputs, vectors)
        # A large model is given few examples at a time, however many there are in all.
        total = (
            max(count(inputs), len(vectors)) if count(inputs) >= self.capacity else count(inputs)
        )
        is_slow = total * len(vectors) * self.example_flops > _ROUNDING_FLOPS
        if approximate is False or not is_slow:
            return outputs, self.jvp(inputs, vectors)
        dtype = self.dispatch.fast_dtype
        # A GPU would wait for the step's length, and may round products to TF32.
        layers = Layers(dtype, merges=dtype == torch.float32 and outputs.is_cpu)
        return outputs, self._jvp(inputs, vectors, layers)

    def _pairs(self, inputs: Inputs) -> int:
        each = self._head_bytes if isinstance(inputs, Features) else self.example_bytes
        return max(1, self._working // each)

    def rows_per_call(self, inputs: Inputs) -> int:
        """Return how many rows one backward pass has room for."""
        return self._pairs(inputs) // 2

    def _loops(self, examples: int) -> bool:
        limit = _LOOP_FLOPS.get(self.network.device.type, _LOOP_FLOPS["cpu"])
        return examples * self.example_flops > limit

    def _linearised(
        self, inputs: Inputs, layers: Layers | None, weights: dict[str, Tensor] | None = None
    ) -> Linearisation:
        if needs_gradient(inputs) or not self.dispatch.own_layers:
            return self.dispatch.kind(self.forward, inputs, None, weights)
        if self._loops(count(inputs)):
            inputs = self.forward.laid_out(inputs)
        return Linearisation(self.forward, inputs, layers, weights)

    def jvp(self, inputs: Inputs, vectors: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """Return J v: (k, weights) -> (k, *outputs.shape)."""
        return self._jvp(inputs, vectors, Layers(dtype or self.network.dtype))

    @_with_fallbacks(JVP)
    def _jvp(self, inputs: Inputs, vectors: Tensor, layers: Layers) -> Tensor:
        total, pairs, is_joined = count(inputs), self._pairs(inputs), isinstance(inputs, Joined)
        # An output costs about twice as much in reverse mode as a vector does in forward mode.
        few = 2 * self.output_shape.numel() <= len(vectors)
        if few and not is_joined and not needs_gradient(inputs):
            with suppress(NotImplementedError):
                return self._jvp_in_reverse(inputs, vectors, layers.dtype)
        width, parts = 1, equal_parts(total, pairs // 2)
        if len(vectors) > 1 and not self._loops(parts[0].stop) and self.dispatch.vectorises_jvp:
            width = min(len(vectors), max(math.isqrt(pairs), pairs // total))
            parts, layers = equal_parts(total, pairs // width), Layers(layers.dtype)
        if is_joined:  # every part would run the whole
            width, parts = min(width, max(1, pairs // inputs.size)), [slice(None)]
        found = [self._product(take(inputs, part), layers, vectors, width)[0] for part in parts]
        return torch.cat(found, dim=1)

    def _product(
        self, inputs: Inputs, layers: Layers, vectors: Tensor, width: int
    ) -> tuple[Tensor, Linearisation]:
        linearised = self._linearised(inputs, layers)
        found = linearised.jvp(vectors, width)
        if len(vectors) and not needs_gradient(inputs):
            self.dispatch.confirm(linearised, vectors[0], found[0])
        return found, linearised

    def _jvp_in_reverse(self, inputs: Inputs, vectors: Tensor, dtype: torch.dtype) -> Tensor:
        layerwise, size = self.dispatch.layerwise, self.network.size
        outputs, pairs = self.output_shape.numel(), self.rows_per_call(inputs)
        is_dear = layerwise is None and outputs * size > self.example_flops
        reason = "whole rows would cost more" if is_dear else ""
        if not self.forward.log.note(JVP, "reverse mode for few outputs", reason):
            raise NotImplementedError
        if layerwise is None:
            pairs = min(pairs, self._working // vectors[0].nbytes)
        places, found = torch.arange(count(inputs) * outputs, device=vectors.device), []
        for part in equal_parts(len(places), pairs - pairs % outputs or pairs):
            examples, picks = places[part] // outputs, F.one_hot(places[part] % outputs, outputs)
            cotangents = picks.to(vectors).view(-1, *self.output_shape)
            if layerwise is None:
                rows = self.rows(take(inputs, examples), cotangents)
                found.append(vectors @ self.network.flatten(rows).T)
            else:
                found.append(layerwise.jvp(inputs, examples, cotangents, vectors, dtype))
        return torch.cat(found, dim=1).view(len(vectors), -1, *self.output_shape)

    def differences(self, inputs: Inputs, vectors: Tensor, centre: Tensor | None = None) -> Tensor:
        """Approximate J v by a forward pass for each vector, and one for `centre` unless given."""
        if centre is None:
            inputs = self.forward.laid_out(inputs)
            centre = self.forward(inputs, self.network.weights)
        moves = (self._moved(vector, DIFFERENCE_STEP) for vector in vectors)
        return torch.stack([(self.forward(inputs, w) - centre) / step for w, step in moves])

    def difference_errors(self, inputs: Inputs, vectors: Tensor) -> Tensor:
        """Return the relative error of `differences` for each vector."""
        exact = self.jvp(inputs, vectors).flatten(1)
        gaps = self.differences(inputs, vectors).flatten(1) - exact
        return gaps.norm(dim=1) / (exact.norm(dim=1) + TINY)

    def approximate_jvp(self, inputs: Inputs, vectors: Tensor) -> Tensor:
        """Return `differences`, which the first call checks."""
        if not self._differences_checked:
            error = float(self.difference_errors(self.forward.example, vectors[:4]).mean())
            if not error <= _DIFFERENCE_ERROR:
                raise ValueError(
                    f"Finite differences are {error:.0%} off for this model. Predict without "
                    "approximate=True."
                )
            self._differences_checked = True
        return self.differences(inputs, vectors)

    def _moved(self, vector: Tensor, share: float) -> tuple[dict[str, Tensor], Tensor]:
        """Return the weights moved along `vector` by this share of their norm, and the step."""
        step = share * self._norm / (vector @ vector).sqrt().clamp(min=TINY)
        moves = self.network.unflatten(vector)
        return {n: x.addcmul(moves[n], step) for n, x in self.network.weights.items()}, step

    @cached_property
    def _norm(self) -> Tensor:
        return torch.stack([x.norm() for x in self.network.weights.values()]).norm()

    @_with_fallbacks(JVP)
    def jvp_and_vjp(
        self,
        inputs: Inputs,
        vector: Tensor,
        centre: Tensor | None = None,
        dtype: torch.dtype | None = None,
    ) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        """Return J v and the function u -> J'u, which share a forward pass.

        Given `centre`, the outputs at the trained weights, both are approximated at half the cost
        by one ordinary forward pass, a very short way along v.
        """
        if centre is None:
            layers = Layers(dtype or self.network.dtype)
            product, linearised = self._product(inputs, layers, vector[None], 1)
            return product[0], linearised.vjp
        # Short, since a ReLU that changes sides spoils the gradient. Rounding spoils a shorter
        # one's J v. This leaves about 1% in both.
        moved, step = self._moved(vector, torch.finfo(vector.dtype).eps ** 0.55)
        linearised = self._linearised(inputs, self._lower(dtype), moved)
        return (linearised.outputs.detach() - centre) / step, linearised.vjp

    def _lower(self, dtype: torch.dtype | None) -> Layers | None:
        """Autograd's own backward pass is fastest, but for wide kernels. cuDNN's uses TF32."""
        dtype, weights = dtype or self.network.dtype, self.network.weights.values()
        own = any(x.ndim > 2 and (x.is_cuda or x.numel() >= WIDE_WEIGHT) for x in weights)
        return Layers(dtype) if own or dtype != self.network.dtype else None

    @_with_fallbacks(VJP)
    def vjp(self, inputs: Inputs, cotangents: Tensor) -> Tensor:
        """Return J'u: (k, *outputs.shape) -> (k, weights)."""
        total = count(inputs)
        self.forward.log.note(VJP, "a backward pass")
        if len(cotangents) == 1 or self._loops(total) or not self.dispatch.vectorises_vjp:
            return in_groups(self._linearised(inputs, self._lower(None)).vjp, cotangents, 1)
        width = max(1, 2 * self._pairs(inputs) // total)
        return in_groups(Linearisation(self.forward, inputs).vjp, cotangents, width)

    @_with_fallbacks(ROWS)
    def rows(self, inputs: Inputs, cotangents: Tensor) -> dict[str, Tensor]:
        """Return u_n' J(x_n) for each example n, as tensors shaped (n, *weight.shape)."""
        return self.dispatch.rows(self.forward, inputs, cotangents)

    def write_rows(
        self,
        inputs: Inputs,
        cotangents: Tensor,
        scale: Tensor,
        out: Tensor,
        examples: Tensor | None = None,
    ) -> None:
        """Fill `out`, (rows, weights), with the rows times `scale`, computed in its dtype.

        `examples` are the sorted indices of the rows' inputs, if they are not one for each row.
        """
        if examples is None:
            examples = torch.arange(len(out), device=out.device)
        for part in equal_parts(len(out), self.rows_per_call(inputs)):
            scales, slots = self.network.unflatten(scale), self.network.unflatten(out[part])
            if (layerwise := self.dispatch.layerwise) is not None:
                with suppress(NotImplementedError):
                    layerwise.write(
                        inputs, examples[part], cotangents[part], scale, slots, out.dtype
                    )
                    continue
            for name, rows in self.rows(take(inputs, examples[part]), cotangents[part]).items():
                torch.mul(rows, scales[name], out=slots[name])


def equal_parts(total: int, most: int) -> list[slice]:
    """Split `total` items into equal parts of at most this many."""
    size = math.ceil(total / math.ceil(total / max(1, most)))
    return [slice(start, start + size) for start in range(0, total, size)]
