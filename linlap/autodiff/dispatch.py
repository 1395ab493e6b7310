"""For each derivative of a model, the fastest way that agrees with autograd on an example."""

import copy
import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property, partial

import torch
from torch import Tensor

from linlap.autodiff import products
from linlap.autodiff.dispatch_log import JVP, ROWS, VJP
from linlap.autodiff.forward import Forward
from linlap.autodiff.layers import Layers
from linlap.autodiff.layerwise import Layerwise
from linlap.autodiff.products import Linearisation
from linlap.network import torch_private
from linlap.network.autograd import close, custom_functions, leaves, operations
from linlap.network.pytree import Inputs, count, take
from linlap.runtime import seeding

# Loose, because a different batch size can round a ReLU's input across zero. bfloat16's own error
# is about a third of this.
_AGREEMENT = 0.03
_KINDS = {
    "double backward": Linearisation,
    "forward mode": products.ForwardMode,
    "a backward pass for each output": products.ByOutputs,
}


class Dispatch:
    def __init__(self, forward: Forward) -> None:
        self._forward, self._network, self._example = forward, forward.network, forward.example
        weights, self._log = self._network.weights, forward.log
        shape = (count(self._example), *forward.output_shape)
        self._cotangent = seeding.normal(shape, next(iter(weights.values())), "check")
        try:
            linearised = Linearisation(forward, self._example)
            self.gradient = linearised.vjp(self._cotangent)
        except RuntimeError as error:
            custom = custom_functions(forward(self._example, leaves(weights)))
            raise RuntimeError(
                f"Autograd cannot differentiate this model{custom}: {error} Replace that "
                "operation, or select only weights after it, such as weights='last_layer'."
            ) from error
        self._known = {"_LayerBackward", *operations(linearised.outputs)}
        if not self.gradient.isfinite().all():
            raise ValueError(
                "The gradient of the model's outputs contains NaN or infinity. Look for a square "
                "root, a norm or a logarithm taken at zero."
            )
        if not self.gradient.any():
            raise ValueError(
                f"The outputs do not depend on the selected weights, {list(weights)[:4]}: "
                "their Jacobian is zero. Select weights that are used, outside no_grad and detach."
            )

    @cached_property
    def kind(self) -> type[Linearisation]:
        """How to compute J v."""
        if self.own_layers:
            return Linearisation
        return self._log.first(JVP, _KINDS, self._checks_jvp)

    def fallbacks(self) -> Iterator["Dispatch"]:
        """Yield the choices to fall back on for a batch, which have no shortcuts."""
        kinds = list(_KINDS.values())
        for kind in kinds[kinds.index(self.kind) :]:
            other = copy.copy(self)
            vars(other).update(kind=kind, rows=products.rows_by_loop, layerwise=None, _known=set())
            other.own_layers = other.vectorises_jvp = other.vectorises_vjp = False
            yield other

    def confirm(self, linearised: Linearisation, vector: Tensor, product: Tensor) -> None:
        """Check J v against J'u, if this batch ran operations that no batch ran before."""
        found = set(operations(linearised.outputs))
        if found <= self._known or isinstance(linearised, products.ByOutputs):
            return
        cotangent = seeding.normal(product.shape, product, "check")
        terms = linearised.vjp(cotangent) * vector
        gap = (terms.sum() - (cotangent * product).sum()).abs()
        if gap > 3 * _AGREEMENT * product.norm() + _AGREEMENT**2 * terms.norm():
            raise RuntimeError("J v is not the transpose of autograd's gradient on this batch.")
        self._known |= found

    @cached_property
    def own_layers(self) -> bool:
        """Whether `Layers` may compute the derivatives of the affine layers."""
        layers = Layers(self._network.dtype)
        return self._log.tries(
            JVP,
            "layer by layer",
            lambda: self._checks_jvp(Linearisation, layers) and self._checks_vjp(layers),
        )

    @cached_property
    def vectorises_jvp(self) -> bool:
        layers = Layers(self._network.dtype) if self.own_layers else None
        return self._log.tries(
            JVP, "vmap over vectors", lambda: self._checks_jvp(self.kind, layers, width=2)
        )

    @cached_property
    def vectorises_vjp(self) -> bool:
        return self._log.tries(VJP, "vmap over vectors", lambda: self._checks_vjp(None, width=2))

    def _checks_jvp(
        self, kind: type[Linearisation], layers: Layers | None = None, width: int = 1
    ) -> bool:
        product = partial(kind(self._forward, self._example, layers).jvp, width=width)
        return self.is_adjoint(lambda vector: product(vector.expand(width, -1))[-1])

    def is_adjoint(self, product: Callable[[Tensor], Tensor]) -> bool:
        """Return whether <u, J v> = <J'u, v>, for a function from v to J v on the example."""
        # Scaled so that each tensor adds one to <J'u, v>, and no wrong one hides behind the rest.
        # Weights without a gradient get a random direction, in which they must add nothing.
        vector = seeding.normal(self.gradient.shape, self.gradient, "check")
        gradients, whole = self._network.unflatten(self.gradient), self.gradient.norm()
        for name, part in self._network.unflatten(vector).items():
            gradient, norm = gradients[name], gradients[name].norm()
            if norm > 1e-4 * whole:
                part.copy_(torch.where(gradient == 0, part / norm, gradient / norm**2))
            else:
                part /= whole
        # Not a dot product, which in float32 is 0.3% off at 25 million weights.
        expected = float((self.gradient * vector).sum())
        found = float((product(vector) * self._cotangent).sum())
        return abs(found - expected) <= 0.01 * math.sqrt(abs(expected))

    def _checks_vjp(self, layers: Layers | None, width: int = 1) -> bool:
        vjp = Linearisation(self._forward, self._example, layers).vjp
        found = products.in_groups(vjp, torch.stack([self._cotangent] * width), width)
        return close(found[-1], self.gradient, _AGREEMENT)

    @cached_property
    def rows(self) -> Callable[[Forward, Inputs, Tensor], dict[str, Tensor]]:
        def agrees(way: Callable[..., dict[str, Tensor]]) -> bool:
            self._demand_examples(way is products.rows_by_vmap)
            rows = way(self._forward, self._example, self._cotangent)
            return close(self._network.flatten(rows).sum(0), self.gradient, _AGREEMENT)

        ways = {"vmap over examples": products.rows_by_vmap, "a loop": products.rows_by_loop}
        return self._log.first(ROWS, ways, agrees)

    @cached_property
    def layerwise(self) -> Layerwise | None:
        found = Layerwise(self._forward)
        writes = partial(self._writes, found, self._network.dtype)
        found.is_settled = self._log.tries(ROWS, "layer by layer", writes)
        return found if found.is_settled else None

    @cached_property
    def positions(self) -> dict[str, tuple[int, bool]]:
        """See `Layerwise.positions`. It is empty if the rows do not come layer by layer."""
        with suppress(NotImplementedError):
            return self.layerwise.positions() if self.layerwise else {}
        return {}

    def _demand_examples(self, is_needed: bool = True) -> None:
        if is_needed and self._forward.is_joined:
            raise NotImplementedError("the batch cannot be cut into examples")

    def _writes(self, layerwise: Layerwise, dtype: torch.dtype) -> bool:
        self._demand_examples()
        examples = torch.tensor([0, 0, count(self._example) - 1], device=self.gradient.device)
        cotangents = seeding.normal((3, *self._forward.output_shape), self.gradient, "check")
        found = self.gradient.new_empty(3, self._network.size, dtype=dtype)
        slots, ones = self._network.unflatten(found), torch.ones_like(self.gradient)
        layerwise.write(self._example, examples, cotangents, ones, slots, dtype)
        expected = products.rows_by_loop(self._forward, take(self._example, examples), cotangents)
        slack = 10 * torch.finfo(torch.float32).eps * found.norm()
        return all(
            (rows - expected[name]).norm() <= _AGREEMENT * expected[name].norm() + slack
            for name, rows in slots.items()
        )

    @cached_property
    def fast_dtype(self) -> torch.dtype:
        """bfloat16 if the device has it, the model is large enough to gain, and it is accurate."""
        low, network = torch.bfloat16, self._network

        def is_accurate() -> bool:
            vector = seeding.normal((1, network.size), self.gradient, "check")
            found, expected = (
                Linearisation(self._forward, self._example, Layers(dtype)).jvp(vector, 1)
                for dtype in (low, network.dtype)
            )
            rows_agree = self.layerwise is None or self._writes(self.layerwise, low)
            return (
                rows_agree and close(found, expected, _AGREEMENT) and self._checks_vjp(Layers(low))
            )

        pays = self._forward.is_heavy and has_bfloat16(network.device)
        may = pays and network.dtype == torch.float32 and self.own_layers
        is_taken = may and self._log.tries(JVP, "bfloat16 if allowed", is_accurate)
        return low if is_taken else network.dtype


def has_bfloat16(device: torch.device) -> bool:
    """Return whether the device has instructions for it. Emulated, it is far slower."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    found = getattr(torch.cpu, "get_capabilities", torch_private.cpu_capabilities)()
    usable = torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
    return bool(
        device.type == "cpu" and usable and (found.get("avx512_bf16") or found.get("amx_tile"))
    )
