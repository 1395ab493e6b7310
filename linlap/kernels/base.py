"""What a kernel is, its matrix in tiles, and sums and products of kernels."""

import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from linlap.arrays import as_tensor
from linlap.likelihoods.targets import as_numbers
from linlap.runtime.devices import working_device

Draws = Any  # nested lists of tensors
_SQUARE = 64  # points whose matrix is built for its diagonal: few calls, and little waste


class OutOfRange(ValueError):
    """The kernel's values cannot be held in the precision of its inputs."""


class Kernel(ABC):
    """A covariance function. A subclass needs only `__call__`; the rest has defaults.

    `kernel(x1, x2)` is the matrix. Kernels add and multiply, with each other and with positive
    numbers. A hyper-parameter left as None is learnt by `gp.fit`, and is 1 in a direct call.

    >>> class Brownian(linlap.kernels.Kernel):
    ...     def __call__(self, x1, x2):
    ...         return torch.minimum(x1, x2.T)
    >>> (4 * Brownian() + 1).diagonal(torch.tensor([[1.0], [3.0]]))
    tensor([ 5., 13.])
    """

    @abstractmethod
    def __call__(self, x1: Tensor, x2: Tensor) -> Tensor:
        """Return the matrix: (n, d) and (m, d) -> (n, m)."""

    def diagonal(self, x: Tensor) -> Tensor:
        """Return k(x, x) for each row, (n,)."""
        return torch.cat([self(part, part).diagonal().clone() for part in x.split(_SQUARE)])

    def grams(self, groups: Tensor) -> Tensor:
        """Return the matrix of each group of points: (groups, m, d) -> (groups, m, m)."""
        return torch.stack([self(group, group) for group in groups])

    def draw(self, count: int, dimension: int, generator: torch.Generator) -> Draws | None:
        """Return the random numbers of `count` features, or None if the kernel has no features."""
        return None

    def features(self, x: Tensor, draws: Draws) -> Tensor:
        """Return (n, count). Each column is a zero-mean random function with this covariance."""
        raise NotImplementedError

    def unknowns(self, x: Tensor, size: float) -> list[Tensor]:
        """Return a first guess of each hyper-parameter left as None, for targets of this size."""
        return []

    def filled(self, values: Iterator[Tensor]) -> Self:
        """Return this kernel with values for its `unknowns`, taken in the same order."""
        return self

    def __add__(self, other: Any) -> "Kernel":
        return Sum(self, _operand(other))

    def __radd__(self, other: Any) -> "Kernel":
        return self if other == 0 else Sum(_operand(other), self)  # `sum` starts from zero

    def __mul__(self, other: Any) -> "Kernel":
        return Product(self, _operand(other))

    def __rmul__(self, other: Any) -> "Kernel":
        return Product(_operand(other), self)


class Broadcasting(Kernel):
    """A kernel whose formula also takes leading axes: (..., n, d), (..., m, d) -> (..., n, m)."""

    @abstractmethod
    def matrix(self, x1: Tensor, x2: Tensor) -> Tensor: ...

    def __call__(self, x1: Tensor, x2: Tensor) -> Tensor:
        same, x1, x2 = x1 is x2, as_rows(x1), as_rows(x2)
        if x1.shape[1] != x2.shape[1]:
            raise ValueError(
                f"A kernel compares points of one size, but these have {x1.shape[1]} and "
                f"{x2.shape[1]} columns. Give each point a row."
            )
        dtype = torch.promote_types(x1.dtype, x2.dtype)
        if len(x1) * len(x2) <= 2 * tile_side(x1) ** 2:
            return self.matrix(x1.to(dtype), x2.to(dtype))
        return tiled(self.matrix, x1.to(dtype), x1 if same else x2.to(dtype))

    def diagonal(self, x: Tensor) -> Tensor:
        return self.grams(as_rows(x)[:, None])[:, 0, 0]

    def grams(self, groups: Tensor) -> Tensor:
        groups = groups.flatten(2)
        return self.matrix(groups, groups)


class Parametric(Broadcasting):
    """A dataclass of positive hyper-parameters. Those left as None are learnt, or else are one."""

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is None or (isinstance(value, Tensor) and value.requires_grad):
                continue
            levels = as_numbers(value).squeeze()
            most = 1 if name == "lengthscale" else 0
            if levels.ndim > most or not (levels.isfinite() & (levels > 0)).all():
                raise ValueError(
                    f"{name} must be a positive number{', or one for each input' * most}; got "
                    f"{value}. Leave it out to have it learnt."
                )
            object.__setattr__(self, name, tuple(levels.tolist()) if levels.ndim else float(levels))

    def parameter(self, name: str, like: Tensor) -> Tensor:
        value = getattr(self, name)
        if not isinstance(value, Tensor):
            value = torch.tensor(1.0 if value is None else value, dtype=like.dtype, device="cpu")
        # A blocking copy would make a GPU finish all its earlier work, at every tile.
        value = value.to(like, non_blocking=like.is_cuda)
        if value.numel() not in (1, like.shape[-1]):
            raise ValueError(
                f"{name} has {value.numel()} entries, but the inputs have {like.shape[-1]} "
                "columns. Give one number, or one for each column."
            )
        return value

    def guess(self, name: str, x: Tensor, size: float) -> Tensor:
        return x.new_tensor(size)

    def _missing(self) -> list[str]:
        return [name for name, value in vars(self).items() if value is None]

    def unknowns(self, x: Tensor, size: float) -> list[Tensor]:
        return [self.guess(name, x.flatten(1), size) for name in self._missing()]

    def filled(self, values: Iterator[Tensor]) -> Self:
        return type(self)(**vars(self) | {name: next(values) for name in self._missing()})


@dataclass(frozen=True)
class Constant(Parametric):
    """k = signal_std^2: an offset in a sum, and an amplitude in a product.

    >>> linlap.kernels.Constant(3.0)([0.0], [1.0, 2.0])
    tensor([[9., 9.]])
    """

    signal_std: float | Tensor | None = None

    def matrix(self, x1: Tensor, x2: Tensor) -> Tensor:
        return self.parameter("signal_std", x1).square() * x1.new_ones(*x1.shape[:-1], x2.shape[-2])

    def draw(self, count: int, dimension: int, generator: torch.Generator) -> Draws:
        return [standard_normal(1, count, generator).sign()]

    def features(self, x: Tensor, draws: Draws) -> Tensor:
        return self.parameter("signal_std", x) * draws[0].to(x).expand(len(x), -1)


@dataclass(frozen=True)
class Linear(Parametric):
    """k = signal_std^2 x.x'. Add a `Constant` for an intercept.

    >>> linlap.kernels.Linear(1.0)([2.0], [1.0, 3.0])
    tensor([[2., 6.]])
    """

    signal_std: float | Tensor | None = None

    def matrix(self, x1: Tensor, x2: Tensor) -> Tensor:
        return self.parameter("signal_std", x1).square() * x1 @ x2.mT

    def draw(self, count: int, dimension: int, generator: torch.Generator) -> Draws:
        return [standard_normal(dimension, count, generator)]

    def features(self, x: Tensor, draws: Draws) -> Tensor:
        return self.parameter("signal_std", x) * x.flatten(1) @ draws[0].to(x)

    def guess(self, name: str, x: Tensor, size: float) -> Tensor:
        return x.new_tensor(size / (float(x.square().sum(1).mean().sqrt()) or 1))


@dataclass(frozen=True)
class _Pair(Kernel):
    """Sums and products of independent zero-mean features have the sum and product kernels."""

    left: Kernel
    right: Kernel
    _join: ClassVar[Callable[[Tensor, Tensor], Tensor]]

    def __call__(self, x1: Tensor, x2: Tensor) -> Tensor:
        return type(self)._join(self.left(x1, x2), self.right(x1, x2))

    def diagonal(self, x: Tensor) -> Tensor:
        return type(self)._join(self.left.diagonal(x), self.right.diagonal(x))

    def grams(self, groups: Tensor) -> Tensor:
        return type(self)._join(self.left.grams(groups), self.right.grams(groups))

    def draw(self, count: int, dimension: int, generator: torch.Generator) -> Draws | None:
        draws = [part.draw(count, dimension, generator) for part in (self.left, self.right)]
        return None if any(part is None for part in draws) else draws

    def features(self, x: Tensor, draws: Draws) -> Tensor:
        return type(self)._join(self.left.features(x, draws[0]), self.right.features(x, draws[1]))

    def unknowns(self, x: Tensor, size: float) -> list[Tensor]:
        return self.left.unknowns(x, size) + self.right.unknowns(x, size)

    def filled(self, values: Iterator[Tensor]) -> Self:
        return replace(self, left=self.left.filled(values), right=self.right.filled(values))


class Sum(_Pair):
    _join = operator.add


class Product(_Pair):
    _join = operator.mul

    def unknowns(self, x: Tensor, size: float) -> list[Tensor]:
        left = self.left.unknowns(x, size)
        so_far = float(self.left.filled(iter(left)).diagonal(x).mean().sqrt())
        return left + self.right.unknowns(x, size / (so_far or 1))


@dataclass(frozen=True)
class Function(Kernel):
    """A function of two sets of points, as a kernel that follows the precision of its inputs."""

    function: Callable[[Tensor, Tensor], Tensor]
    dtype: torch.dtype | None = None  # if it holds tensors of one dtype, and takes only that

    def __call__(self, x1: Tensor, x2: Tensor) -> Tensor:
        if self.dtype is None:
            return self.function(x1, x2)
        return self.function(x1.to(self.dtype), x2.to(self.dtype)).to(x1.dtype)


def in_any_precision(kernel: Kernel, x: Tensor) -> Kernel:
    """Return the kernel, wrapped if it fails on `x` in one precision or answers in the other."""
    if isinstance(kernel, Broadcasting):
        return kernel
    if isinstance(kernel, _Pair):
        left, right = (in_any_precision(part, x) for part in (kernel.left, kernel.right))
        return replace(kernel, left=left, right=right)
    answers, failures = {}, []
    for dtype in (torch.float32, torch.float64):
        try:
            answers[dtype] = kernel(x.to(dtype), torch.cat([x, x[:1]]).to(dtype))
        except RuntimeError as error:
            failures.append(error)
    if not answers:
        raise ValueError(
            f"The kernel failed on inputs of shape {tuple(x.shape)}: {failures[0]}"
        ) from failures[0]
    dtype, matrix = list(answers.items())[-1]
    if not isinstance(matrix, Tensor) or matrix.shape != (len(x), len(x) + 1):
        raise ValueError(
            f"For {len(x)} and {len(x) + 1} points a kernel must return a tensor of that shape, "
            f"but it returned {type(matrix).__name__} {tuple(getattr(matrix, 'shape', ()))}."
        )
    follows = not failures and all(answer.dtype == key for key, answer in answers.items())
    return kernel if follows else Function(kernel, dtype)


def as_kernel(kernel: Any) -> Kernel:
    if isinstance(kernel, type) or not callable(kernel):
        raise TypeError(
            f"Expected a kernel, such as linlap.kernels.Matern32(), but got {kernel!r}. A function "
            "that maps (x1, x2) to their matrix serves too."
        )
    return kernel if isinstance(kernel, Kernel) else Function(kernel)


def _operand(other: Any) -> Kernel:
    if not isinstance(other, int | float):
        return as_kernel(other)
    if not other > 0:
        raise ValueError(f"A kernel's factor or offset must be positive; got {other}.")
    return Constant(math.sqrt(other))


def as_rows(x: Any) -> Tensor:
    """Return floating-point points, one to a row. A vector is that many points on a line."""
    is_list, x = isinstance(x, list | tuple | float), as_tensor(x)
    if is_list and x.is_floating_point():
        x = x.to(torch.get_default_dtype())
    if not x.is_floating_point():
        x = x.double() if working_device(x.device) == x.device else x.float()
    return x.reshape(-1, 1) if x.ndim < 2 else x.flatten(1)


def standard_normal(rows: int, columns: int, generator: torch.Generator) -> Tensor:
    return torch.randn(rows, columns, generator=generator, dtype=torch.float64, device="cpu")


def tile_side(x: Tensor) -> int:
    """A CPU's tile should stay in the cache, and a GPU's outweigh the cost of launching it."""
    return 4096 if x.is_cuda else 768


def rows_in_tile(x: Tensor, width: int) -> int:
    """Return how many rows of this many numbers make up one tile."""
    return max(1, tile_side(x) ** 2 // width)


def tiled(kernel: Callable[[Tensor, Tensor], Tensor], x1: Tensor, x2: Tensor) -> Tensor:
    """Return the whole matrix, with small temporary copies. Symmetry spares half of it."""
    side = tile_side(x1)
    width, matrix = max(side, side**2 // len(x1)), x1.new_empty(len(x1), len(x2))
    for i in range(0, len(x1), side):
        for j in range(0, len(x2), width):
            if x1 is x2 and width == side and j < i:
                matrix[i : i + side, j : j + side] = matrix[j : j + side, i : i + side].T
            else:
                matrix[i : i + side, j : j + width] = kernel(x1[i : i + side], x2[j : j + width])
    return matrix
