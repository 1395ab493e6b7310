"""Rows of the Jacobian from one backward pass, where all the weights are in affine layers.

A row's part for a layer is the product of that layer's input and gradient for its example.
"""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from linlap.autodiff.dispatch_log import ROWS
from linlap.autodiff.forward import Forward
from linlap.autodiff.layers import Layers, Repeats, pick
from linlap.network.affine import Call, Linear
from linlap.network.autograd import ROUNDING, describe, leaves, operations
from linlap.network.pytree import Inputs, take

# Numbers in the rows of one layer that are formed at a time. On a CPU they are to stay in the
# cache until they are used.
_PIECE = {"cpu": 2**21, "cuda": 2**28}
# Neighbouring tags differ by more than bfloat16's rounding, and this many fit in its range.
_TAG_RATIO, _TAGS = 1.1, 257
# Operations that cannot move a row by its values. A graph of these alone is checked only on a
# batch with more rows than it has passed with.
_KEEPS_ROWS = re.compile(
    r"AccumulateGrad|(_Layer|Add|Addcmul|Sub|Mul|Div|Neg|Exp|Mean|Clone|ToCopy|Alias|ConstantPadNd"
    r"|(Unsafe)?View|ReshapeAlias|AsStrided|Squeeze|Unsqueeze|Permute|Transpose|\w*Pool\w*|\w*Norm"
    r"|(Leaky)?Relu|[GS]?[Ee]lu|Silu|Mish|Tanh|Sigmoid|Hard\w+|Softplus|LogSoftmax)Backward\d?"
)

Use = Callable[[str, slice, Tensor], None]  # takes a weight's name, some rows, and their values
# Takes a weight's name, its patches (examples, positions, inputs), its gradients (rows, positions,
# outputs) and each row's example.
Keep = Callable[[str, Tensor, Tensor, Tensor], None]


class Layerwise:
    """Row i is cotangents[i]' J(inputs[examples[i]]), for sorted `examples`.

    Raises NotImplementedError on a batch for which that does not hold: if a layer's rows are not
    the examples in order, or a weight is used otherwise than in the call that `Dispatch` checked.
    """

    def __init__(self, forward: Forward) -> None:
        self._forward, self._network = forward, forward.network
        folded = forward.folding(self._network.weights)
        self._leaves = leaves({name: folded[name] for name in self._network.weights})
        self._parameters = folded | self._leaves
        self.is_settled = False  # once it has passed on the example
        self._order: list[int] | None = None
        self._in_order: dict[tuple[str, ...], int] = {}  # by graph, the most rows that have passed

    def write(
        self,
        inputs: Inputs,
        examples: Tensor,
        cotangents: Tensor,
        scale: Tensor,
        slots: dict[str, Tensor],
        dtype: torch.dtype,
        keep: Keep | None = None,
    ) -> None:
        """Fill the slots with their weights' rows, and hand `keep` the factors of the others."""
        parts, gains = self._network.unflatten(scale), self._forward.folding.gains
        scales = {n: (parts[n] * gains[n] if n in gains else parts[n]).to(dtype) for n in slots}
        total = len(examples)
        filled, repeats = dict.fromkeys(slots, 0), keep and _repeats(examples)

        def write(name: str, part: slice, rows: Tensor) -> None:
            slot = slots[name][part]
            if filled[name] >= total:  # the weight is used more than once
                slot.addcmul_(rows, scales[name])
            elif rows.is_contiguous():
                torch.mul(rows, scales[name], out=slot)
            else:  # one pass over both layouts is several times slower
                slot.copy_(rows).mul_(scales[name])
            filled[name] += len(rows)

        def tap(names: list[str | None], call: Call, gradient: Tensor) -> None:
            operation, x, weight, _ = call
            if keep and repeats and (name := names[0]) and name not in slots:
                x, factor = pick(x, repeats.first, total), operation.by_position(gradient, total)
                # A copy, since autograd may reuse the gradient's memory.
                factor = (factor * gains[name].flatten()).to(dtype) if name in gains else 1 * factor
                patches = operation.patches(x, weight, len(repeats.first))
                keep(name, patches, factor, repeats.examples)
                names = [None, names[1]]
            _form_rows(names, call, gradient, total, write)

        self._backward(inputs, examples, cotangents, dtype, tap)
        for name, slot in slots.items():
            if not filled[name]:
                slot.zero_()

    def positions(self) -> dict[str, tuple[int, bool]]:
        """For weights with factors: an example's positions, and whether they are transposed."""
        uses: dict[str, list[tuple[int, bool] | None]] = {}

        def tap(names: list[str | None], call: Call, gradient: Tensor) -> None:
            operation = call[0]
            use = operation.by_position(gradient, 1).shape[1], operation.transposed
            uses.setdefault(names[0] or "", []).append(use if operation.has_patches else None)

        forward, first = self._forward, torch.zeros(1, device=self._network.device).long()
        cotangent = first.new_ones(1, *forward.output_shape, dtype=self._network.dtype)
        self._backward(forward.example, first, cotangent, cotangent.dtype, tap)
        found = {}
        for name, all_uses in uses.items():
            usual = [use for use in all_uses if use is not None]
            if name and len(usual) == len(all_uses) and len({use[1] for use in usual}) == 1:
                found[name] = sum(use[0] for use in usual), usual[0][1]
        return found

    def jvp(
        self,
        inputs: Inputs,
        examples: Tensor,
        cotangents: Tensor,
        vectors: Tensor,
        dtype: torch.dtype,
    ) -> Tensor:
        """Return the products of the rows with the vectors, (k, rows), a layer at a time."""
        parts, gains = self._network.unflatten(vectors), self._forward.folding.gains
        total, count = len(cotangents), len(vectors)
        products = vectors.new_zeros(count, total)

        def multiply(name: str, part: slice, rows: Tensor) -> None:
            rows = rows * gains[name] if name in gains else rows.to(vectors.dtype)
            products[:, part].addmm_(parts[name].flatten(1), rows.flatten(1).T)

        def tap(names: list[str | None], call: Call, gradient: Tensor) -> None:
            operation, x, *_ = call
            # A row as large as the weight does not pay for a linear layer that sees one position.
            if names[0] and isinstance(operation, Linear) and x.numel() == total * x.shape[-1]:
                repeats, change = _repeats(examples), parts[names[0]]
                x = pick(x, repeats.first, total).reshape(-1, x.shape[-1]).to(vectors.dtype)
                moves = x.expand(count, -1, -1) @ (change if operation.transposed else change.mT)
                moves = moves.view(count, len(repeats.first), -1)
                products.add_(_inner_products(moves, gradient.reshape(total, -1), repeats))
                names = [None, names[1]]
            _form_rows(names, call, gradient, total, multiply)

        self._backward(inputs, examples, cotangents, dtype, tap)
        return products

    def _backward(self, *args: Any) -> None:
        try:
            self._tapped(*args)
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, ValueError, IndexError) as error:
            is_ours = isinstance(error, NotImplementedError)
            reason = describe(error) if is_ours else "A layer does not have a row for each example."
            if self.is_settled:
                self._forward.log.give_up(ROWS, "layer by layer", reason)
            raise NotImplementedError(reason) from error

    def _tapped(
        self,
        inputs: Inputs,
        examples: Tensor,
        cotangents: Tensor,
        dtype: torch.dtype,
        tap: Callable[[list[str | None], Call, Tensor], None],
    ) -> None:
        names = {id(value): name for name, value in self._leaves.items()}
        places = {id(value): place for place, value in enumerate(self._leaves.values())}
        order, total = [], len(examples)
        sizes: list[Tensor] = []  # of each layer's gradient, by row
        checks = again = False

        def note(call: Call, gradient: Tensor) -> None:
            if checks:
                rows = gradient.unflatten(0, (total, -1))
                sizes.append(rows.abs().sum(tuple(range(1, rows.ndim)), dtype=cotangents.dtype))
            if again:
                return
            for parameter in call[2:]:
                if id(parameter) in places:
                    order.append(places[id(parameter)])
                elif parameter is not None and parameter.requires_grad:
                    raise NotImplementedError("A layer's weight is computed from uncertain ones.")
            tap([names.get(id(parameter)) for parameter in call[2:]], call, gradient)

        inputs, repeats = take(inputs, examples), None
        if self._forward.is_heavy:
            inputs = self._forward.laid_out(inputs)
            # Counting the examples would make the host wait for a GPU.
            repeats = _repeats(examples) if cotangents.is_cpu else None
            repeats = repeats if repeats and len(repeats.first) < len(examples) else None
        layers, wrappers = Layers(dtype, note, repeats), self._forward.folding.wrappers
        outputs = self._forward.run(inputs, self._parameters, wrappers, layers)
        graph, weights = operations(outputs), list(self._leaves.values())
        checks = self._in_order.get(graph, 1) < total
        cotangents = cotangents.view_as(outputs)
        missed = torch.autograd.grad(outputs, weights, cotangents, checks, allow_unused=True)
        self._order = self._order or order
        if any(gradient is not None for gradient in missed) or order != self._order:
            raise NotImplementedError("Some weights are used outside affine layers, or anew.")
        if checks:
            again, tags = True, _tags(cotangents)
            torch.autograd.grad(outputs, weights, cotangents * tags, allow_unused=True)
            plain, tagged = torch.stack(sizes).chunk(2)
            slack = (_TAG_RATIO - 1) / 2 * plain + ROUNDING * plain.amax(0)
            if not ((tagged / tags.flatten() - plain).abs() <= slack).all():
                raise NotImplementedError("A layer's rows are not the examples in order.")
            if all(map(_KEEPS_ROWS.fullmatch, graph)):
                self._in_order[graph] = total


def _tags(cotangents: Tensor) -> Tensor:
    """Return a factor for each row's cotangent, which must turn up in that row of every layer."""
    places = torch.arange(len(cotangents), device=cotangents.device) % _TAGS
    powers = (places - min(len(cotangents), _TAGS) / 2).to(cotangents)
    return torch.pow(_TAG_RATIO, powers).view(-1, *[1] * (cotangents.ndim - 1))


def _repeats(examples: Tensor) -> Repeats:
    _, inverse, counts = examples.unique_consecutive(return_inverse=True, return_counts=True)
    return Repeats(counts.cumsum(0) - counts, inverse)


def _inner_products(moves: Tensor, gradients: Tensor, repeats: Repeats) -> Tensor:
    """Return each row's gradient times its example's moves: (k, examples, width) -> (k, rows).

    One matrix product for each example spares a copy of the moves for each row.
    """
    places = torch.arange(len(gradients), device=moves.device) - repeats.first[repeats.examples]
    by_example = moves.new_zeros(moves.shape[1], int(places.max()) + 1, moves.shape[2])
    by_example[repeats.examples, places] = gradients.to(moves.dtype)
    return (by_example @ moves.permute(1, 2, 0))[repeats.examples, places].T


def _form_rows(names: list[str | None], call: Call, gradient: Tensor, total: int, use: Use) -> None:
    operation, x, weight, _ = call
    if names[0]:
        numbers = weight.numel() + 4 * x.numel() // total  # a row, and the copies of its patches
        step = max(1, _PIECE.get(x.device.type, _PIECE["cpu"]) // numbers)
        each = len(x) // total
        for start in range(0, total, step):
            own, size = slice(start * each, (start + step) * each), min(step, total - start)
            rows = operation.weight_rows(gradient[own], x[own], weight, size)
            use(names[0], slice(start, start + step), rows)
    if names[1]:
        use(names[1], slice(None), operation.bias_rows(gradient, total))
