"""Linear layers and convolutions, which hold nearly all of a network's weights and arithmetic."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from linlap.network import torch_private
from linlap.runtime import transforms

# A CPU's convolutions reorder the weight at every call. From this size on, that costs more than
# copying out the patches for a plain matrix product, as long as those are the smaller.
WIDE_WEIGHT = 2**20


@dataclass(frozen=True)
class Linear:
    """x W' + b, or x W + b if `transposed`, as GPT-2 has it."""

    transposed: bool = False
    has_patches = True

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return F.linear(x, weight.T if self.transposed else weight, bias)

    def backward(
        self, gradient: Tensor, x: Tensor, weight: Tensor, wanted: Sequence[bool]
    ) -> Sequence[Tensor | None]:
        """Return the gradients of the input, the weight and the bias that are `wanted`."""
        return (
            gradient @ (weight.T if self.transposed else weight) if wanted[0] else None,
            self.weight_rows(gradient, x, weight, 1)[0] if wanted[1] else None,
            self.bias_rows(gradient, 1)[0] if wanted[2] else None,
        )

    def weight_rows(self, gradient: Tensor, x: Tensor, weight: Tensor, total: int) -> Tensor:
        """Return the weight's gradient for each of `total` examples."""
        left, right = (self.by_position(values, total) for values in (gradient, x))
        if self.transposed:
            left, right = right, left
        return left.mT * right if left.shape[1] == 1 else left.mT @ right

    def bias_rows(self, gradient: Tensor, total: int) -> Tensor:
        return self.by_position(gradient, total).sum(1)

    def patches(self, x: Tensor, weight: Tensor, total: int) -> Tensor:
        """Return what the weight multiplies, (examples, positions, inputs)."""
        return self.by_position(x, total)

    def by_position(self, values: Tensor, total: int) -> Tensor:
        return values.reshape(total, -1, values.shape[-1])


@dataclass(frozen=True)
class Convolution:
    stride: list[int]
    padding: list[int]
    dilation: list[int]
    transposed: bool
    output_padding: list[int]
    groups: int

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if self._is_wide(x, weight):
            return self._from_patches(x, weight, bias)
        if not (x.is_cuda and x.dtype == torch.float32):
            return torch.convolution(x, weight, bias, *vars(self).values())
        return self.without_tf32(x, weight, bias)

    def _is_wide(self, x: Tensor, weight: Tensor) -> bool:
        is_large = x.is_cpu and weight.numel() >= WIDE_WEIGHT and self.has_patches
        return is_large and 0 < x.numel() <= math.prod([*self.stride, *weight.shape[:2]])

    def _from_patches(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        shape = self._places(x, weight).shape[:-1]
        output = F.linear(self.patches(x, weight, len(x)), weight.flatten(1), bias)
        output = output.unflatten(1, shape).movedim(-1, 1)
        # The layout that torch would give, since the model may take a view of it.
        has_channels_last = x.ndim > 3 and x.stride(1) == 1 and not x.is_contiguous()
        return output if has_channels_last else output.contiguous()

    def _backward_by_patches(
        self, gradient: Tensor, x: Tensor, weight: Tensor, wanted: Sequence[bool]
    ) -> Sequence[Tensor | None]:
        by_position = self.by_position(gradient, 1)[0]
        found: list[Tensor | None] = [None, None, None]
        if wanted[0]:
            spread = (by_position @ weight.flatten(1)).view(len(x), -1)
            places = self._places(x, weight).flatten().expand_as(spread)
            sums = spread.new_zeros(len(x), 1 + x[0].numel()).scatter_add_(1, places, spread)
            found[0] = sums[:, 1:].reshape(x.movedim(1, -1).shape).contiguous().movedim(-1, 1)
        if wanted[1]:
            found[1] = (by_position.T @ self.patches(x, weight, 1)[0]).view(weight.shape)
        if wanted[2]:
            found[2] = by_position.sum(0)
        return found

    def without_tf32(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """cuDNN's default keeps 10 bits, which finite differences cannot do with."""
        if any(transforms.is_transformed(part) for part in (x, weight, bias) if part is not None):
            # vmap would turn the call below into one that reads the process's setting.
            if self.has_patches:
                return self._from_patches(x, weight, bias)
            wide = x.double(), weight.double(), None if bias is None else bias.double()
            return torch.convolution(*wide, *vars(self).values()).float()
        return torch_private.convolution_without_tf32(x, weight, bias, *vars(self).values())

    def backward(
        self, gradient: Tensor, x: Tensor, weight: Tensor, wanted: Sequence[bool]
    ) -> Sequence[Tensor | None]:
        if self._is_wide(x, weight):
            return self._backward_by_patches(gradient, x, weight, wanted)
        if x.is_cuda and x.dtype == torch.float32:
            return self._backward_without_tf32(gradient, x, weight, wanted)
        found = torch.ops.aten.convolution_backward(
            gradient, x, weight, gradient.shape[1:2], *vars(self).values(), wanted
        )
        return [part if is_wanted else None for part, is_wanted in zip(found, wanted, strict=True)]

    def _backward_without_tf32(
        self, gradient: Tensor, x: Tensor, weight: Tensor, wanted: Sequence[bool]
    ) -> Sequence[Tensor | None]:
        """torch's own takes TF32 from the process's setting, and has no argument for it."""
        found: list[Tensor | None] = [None, None, None]
        if wanted[0]:
            # The last entries of the input that a stride steps over.
            axes = zip(x.shape[2:], weight.shape[2:], self.padding, self.dilation, strict=True)
            spans = (size + 2 * pad - gap * (kernel - 1) - 1 for size, kernel, pad, gap in axes)
            extra = [
                s % step * (not self.transposed) for s, step in zip(spans, self.stride, strict=True)
            ]
            adjoint = replace(self, transposed=not self.transposed, output_padding=extra)
            corner: Any = (..., *map(slice, x.shape[2:]))
            found[0] = adjoint.without_tf32(gradient, weight, None)[corner]
        if wanted[1] and self.has_patches:
            found[1] = self.weight_rows(gradient, x, weight, 1)[0]
        elif wanted[1]:
            wide = self.backward(
                gradient.double(), x.double(), weight.double(), (False, True, False)
            )
            found[1] = wide[1] if wide[1] is None else wide[1].float()
        if wanted[2]:
            found[2] = self.bias_rows(gradient, 1)[0]
        return found

    def weight_rows(self, gradient: Tensor, x: Tensor, weight: Tensor, total: int) -> Tensor:
        if self.has_patches:
            return self._rows_from_patches(gradient, x, weight, total)
        # The examples become groups of one image's channels.
        grouped = replace(self, groups=total * self.groups)
        shape = (total * len(weight), *weight.shape[1:])
        gradient, x = _stacked(gradient, total), _stacked(x, total)
        rows = grouped.backward(gradient, x, x.new_empty(shape), (False, True, False))[1]
        assert rows is not None
        return rows.unflatten(0, (total, -1))

    @property
    def has_patches(self) -> bool:
        return self.groups == 1 and not self.transposed

    def patches(self, x: Tensor, weight: Tensor, total: int) -> Tensor:
        values = F.pad(x.movedim(1, -1).flatten(1), (1, 0))
        places = self._places(x, weight).flatten().expand(len(x), -1)
        return values.gather(1, places).view(total, -1, weight[0].numel())

    def _places(self, x: Tensor, weight: Tensor) -> Tensor:
        """Number an image's entries from one, channels last, and return those in each patch."""
        image = x[:1].movedim(1, -1)
        numbers = torch.arange(1, 1 + image.numel(), device=x.device).view(image.shape)
        places = self._padded(numbers.movedim(-1, 1))
        for axis, size in enumerate(weight.shape[2:]):
            places = self._windows(places, axis, size)
        return places[0].flatten(x.ndim - 2)

    def by_position(self, values: Tensor, total: int) -> Tensor:
        return values.movedim(1, -1).reshape(total, -1, values.shape[1])

    def _padded(self, x: Tensor) -> Tensor:
        """With the channels last, patches are copied in long runs."""
        sides = [side for padding in reversed(self.padding) for side in (padding, padding)]
        return F.pad(x.movedim(1, -1), (0, 0, *sides))

    def _rows_from_patches(self, gradient: Tensor, x: Tensor, weight: Tensor, total: int) -> Tensor:
        outputs, inputs, *kernel = weight.shape
        left, patches = self.by_position(gradient, total).mT, self._padded(x)
        positions = left.shape[2]
        for axis in range(1, len(kernel)):
            patches = self._windows(patches, axis, kernel[axis])
        patches = patches.movedim(len(kernel) + 1, -1)
        if positions > 2 * outputs:
            # Along the first axis, a patch is a slice of the same copy. That spares more copying
            # than it takes to stack the rows.
            windows = self._windows(patches.contiguous(), 0, kernel[0]).unbind(-1)
            rows = torch.stack([left @ part.reshape(total, positions, -1) for part in windows], 2)
        else:
            patches = self._windows(patches, 0, kernel[0]).movedim(-1, len(kernel) + 1)
            patches = patches.reshape(total, positions, math.prod(kernel), inputs)
            # The weight has its channels first: reorder the patches if they are fewer than rows.
            if positions < outputs:
                return (left.contiguous() @ patches.mT.flatten(2)).view(total, *weight.shape)
            rows = left @ patches.flatten(2)
        return rows.view(total, outputs, *kernel, inputs).movedim(-1, 2)

    def _windows(self, images: Tensor, axis: int, size: int) -> Tensor:
        """Return a view with a last axis for the kernel's entries along this spatial axis."""
        gap = self.dilation[axis]
        return images.unfold(axis + 1, gap * (size - 1) + 1, self.stride[axis])[..., ::gap]

    def bias_rows(self, gradient: Tensor, total: int) -> Tensor:
        return gradient.unflatten(0, (total, -1)).sum((1, *range(3, gradient.ndim + 1)))


def _stacked(images: Tensor, total: int) -> Tensor:
    """Return (images of an example, examples * channels, *size), channels last in memory."""
    return images.unflatten(0, (total, -1)).movedim((0, 2), (-2, -1)).flatten(-2).movedim(-1, 1)


Affine = Linear | Convolution
Call = tuple[Affine, Tensor, Tensor, Tensor | None]  # the operation, its input, weight and bias


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Call | None:
    usual = weight.ndim == 2 and (bias is None or bias.shape == weight.shape[:1])
    return (Linear(), input, weight, bias) if usual else None


def _addmm(input: Tensor, mat1: Tensor, mat2: Tensor, **options: Any) -> Call | None:
    usual = not options and input.shape == mat2.shape[1:]
    return (Linear(transposed=True), mat1, mat2, input) if usual else None


def _convolution(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    output_padding: Any = None,
) -> Call | None:
    if input.ndim != weight.ndim:
        return None

    def by_axis(value: Any) -> list[int]:
        values = list(value) if isinstance(value, Sequence) else [value]
        return values * ((weight.ndim - 2) // len(values))

    dilation = by_axis(dilation)
    if padding == "same":
        reach = [gap * (size - 1) for gap, size in zip(dilation, weight.shape[2:], strict=True)]
        padding = [length // 2 for length in reach]
        if any(length % 2 for length in reach):
            input = F.pad(input, [side for length in reach[::-1] for side in (0, length % 2)])
    padding = by_axis(0 if padding == "valid" else padding)
    transposed, extra = output_padding is not None, by_axis(output_padding or 0)
    operation = Convolution(by_axis(stride), padding, dilation, transposed, extra, groups)
    return operation, input, weight, bias


def _transposed_convolution(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Call | None:
    return _convolution(input, weight, bias, stride, padding, dilation, groups, output_padding)


_READERS: dict[Any, Any] = {
    F.linear: _linear,
    torch.addmm: _addmm,
    **dict.fromkeys((F.conv1d, F.conv2d, F.conv3d), _convolution),
    **dict.fromkeys(
        (F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d), _transposed_convolution
    ),
}


def recognise(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Call | None:
    """Return a call of a torch function as an affine one on dense, real tensors, if it is one."""
    call = _READERS[func](*args, **kwargs) if func in _READERS else None
    if call and all(x.is_floating_point() and x.layout is torch.strided for x in call[1:3]):
        return call
    return None
