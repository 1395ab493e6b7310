"""A network's forward pass with the shortcuts that leave its outputs as they are."""

import math
from collections.abc import Mapping
from functools import cached_property, partial

import torch
from torch import Tensor

from linlap.autodiff.dispatch_log import FORWARD, DispatchLog
from linlap.autodiff.folding import Folding, find_pairs
from linlap.autodiff.trunk import Features, Trunk
from linlap.network.autograd import close, leaves
from linlap.network.modes import Counting, Layers
from linlap.network.network import Network
from linlap.network.pytree import Inputs, Joined, count, map_tensors, needs_gradient, take, tensors
from linlap.network.replicas import Wrappers

# A trunk is kept if it has this share of the arithmetic, and this much for each example. Less
# would not repay the memory and the bookkeeping.
_TRUNK_SHARE, _TRUNK_FLOPS = 0.2, 1e5
# The arithmetic for an example above which copying or converting activations costs little beside.
_HEAVY_FLOPS = 4e6


class Forward:
    """Skips a frozen trunk, and folds BatchNorm away. It takes features in place of inputs."""

    def __init__(self, network: Network, example: Inputs) -> None:
        self.network, self.example, self.log = network, example, DispatchLog()
        self.folding = Folding(network)
        self._trunk: Trunk | None = None
        self._may_branch = False
        expected = network(example)
        self.output_shape, self.is_joined = expected.shape[1:], isinstance(example, Joined)
        self.flops = whole = self._count_flops()
        self.log.note(FORWARD, "the model's own code")
        matrices = (name for name, x in network.module.named_parameters() if x.ndim > 1)
        may_gain = set(matrices) - set(network.weights) and whole >= _TRUNK_FLOPS
        if may_gain and not self.log.tries(FORWARD, "frozen layers run once", self._skip_trunk):
            self._trunk, self.example, self.flops = None, example, whole
        self.is_heavy = self.flops >= _HEAVY_FLOPS
        pairs = find_pairs(network, partial(self.run, self.example))
        folds = partial(self._fold, pairs, expected)
        if pairs and not self.log.tries(FORWARD, "folded BatchNorm", folds):
            self.folding = Folding(network)

    def _skip_trunk(self) -> bool:
        if self.is_joined:
            raise NotImplementedError("the batch cannot be cut into examples")
        self._trunk, whole = Trunk(self.network, self.example), self.flops
        self.example = self._trunk.features(self.example)[0]
        self.flops = self._count_flops()
        if whole - self.flops < _TRUNK_SHARE * whole:
            raise NotImplementedError("they are too small a part of the model")
        return True

    def _fold(self, pairs: list[tuple[str, str]], expected: Tensor) -> bool:
        if self._may_branch:  # a pair on this example need not be one on the next
            raise NotImplementedError("the data can choose the model's path")
        self.folding = Folding(self.network, pairs)
        # They differ if, say, a convolution's weight is also used elsewhere.
        return close(self(self.example, self.network.weights), expected, 1e-4)

    def _count_flops(self) -> float:
        with Counting() as counter:
            self(self.example, self.network.weights)
        self._may_branch = counter.may_branch
        return counter.flops / (self.example.size if self.is_joined else count(self.example))

    def __call__(
        self,
        inputs: Inputs,
        weights: Mapping[str, Tensor] | None = None,
        layers: Layers | None = None,
    ) -> Tensor:
        """Return the outputs at the trained weights, or with these in their place."""
        if weights is None:
            return self.run(inputs, None, {})
        return self.run(inputs, self.folding(weights), self.folding.wrappers, layers)

    def run(
        self,
        inputs: Inputs,
        parameters: Mapping[str, Tensor] | None,
        wrappers: Wrappers,
        layers: Layers | None = None,
    ) -> Tensor:
        if isinstance(inputs, Features):
            assert self._trunk is not None
            inputs, skipping = self._trunk.replay(inputs)
            wrappers = {**wrappers, **skipping}
        outputs = self.network(inputs, parameters, wrappers, layers)
        # A bare .squeeze() in the model drops the batch axis of a lone example.
        return outputs[None] if outputs.ndim == len(self.output_shape) else outputs

    def features(self, inputs: Inputs, wrappers: Wrappers) -> tuple[Inputs, Tensor]:
        """Return the inputs after any frozen trunk, and the outputs from a pass with `wrappers`."""
        if self._trunk is None or isinstance(inputs, Features) or needs_gradient(inputs):
            return inputs, self.run(inputs, None, wrappers)
        features, outputs, reason = self._trunk.features(inputs, wrappers)
        if reason:
            self.log.give_up(FORWARD, "frozen layers run once", reason)
        return features, outputs.view(-1, *self.output_shape)

    def laid_out(self, inputs: Inputs) -> Inputs:
        """Put images' channels last in memory, where convolutions are fastest, if the model can."""
        return map_tensors(_channels_last, inputs) if self._takes_channels_last else inputs

    @cached_property
    def _takes_channels_last(self) -> bool:
        images = map_tensors(_channels_last, self.example)
        return any(x.ndim == 4 for x in tensors(images)) and self.log.tries(
            FORWARD, "channels last", lambda: close(self(images), self(self.example), 1e-4)
        )

    def saved_bytes(self, example: Inputs) -> int:
        """Return what autograd keeps for an example. Frozen layers count: they take memory too."""

        def measure(copies: int) -> int:
            saved: dict[int, int] = {}

            def record(tensor: Tensor) -> Tensor:
                if tensor.layout is torch.strided:
                    saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
                return tensor.detach()

            parameters = leaves(dict(self.network.module.named_parameters()))
            inputs = take(example, [0] * copies)
            try:
                with torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor):
                    outputs = self(inputs, parameters)
            except RuntimeError:  # torch.func, inside the model, refuses such hooks
                with Counting() as counter:
                    self(inputs, parameters)
                return counter.bytes
            return sum(saved.values()) + 4 * outputs.nbytes

        if self.is_joined:
            return math.ceil(measure(example.size) / example.size)
        # The difference leaves out what does not grow with the batch, such as the weights.
        return max(measure(3) - measure(2), 1)


def _channels_last(tensor: Tensor) -> Tensor:
    is_image = tensor.ndim == 4 and tensor.is_floating_point() and tensor.layout is torch.strided
    return tensor.contiguous(memory_format=torch.channels_last) if is_image else tensor
