"""The kernels of infinitely wide, fully connected networks."""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import ClassVar

import torch
from scipy.interpolate import CubicSpline
from torch import Tensor

from linlap.kernels.activations import Activation, moments
from linlap.kernels.base import Broadcasting, OutOfRange
from linlap.kernels.signal_propagation import check_variances, critical_weight_variance
from linlap.runtime.arguments import check_whole
from linlap.runtime.devices import on_working_device

_INTERVALS = 4096  # of a table, at which a cubic spline is exact to about float64's rounding
_TINY = 1e-200  # the variance of a zero input without biases
_LEAST_CONTRAST = 30  # roundings; with less between unlike inputs, no digit tells them apart


@dataclass(frozen=True)
class _Infinite(Broadcasting):
    depth: int = 3  # hidden layers
    activation: Activation = "relu"
    weight_variance: float | None = None  # None: the critical one
    bias_variance: float = 0.05
    _TANGENT: ClassVar[bool]

    def __post_init__(self) -> None:
        check_whole("depth", self.depth, 0)
        moments(self.activation)
        weight = self.weight_variance
        if weight is None:
            weight = critical_weight_variance(self.activation, self.bias_variance)
        check_variances(weight, self.bias_variance)
        object.__setattr__(self, "depth", int(self.depth))
        object.__setattr__(self, "weight_variance", float(weight))
        object.__setattr__(self, "bias_variance", float(self.bias_variance))

    def _affine(self, products: Tensor) -> Tensor:
        return products * self.weight_variance + self.bias_variance  # type: ignore[operator]

    def matrix(self, x1: Tensor, x2: Tensor) -> Tensor:
        if _contrast(self) < _LEAST_CONTRAST * torch.finfo(x1.dtype).eps:
            raise self._refusal("has lost its inputs to rounding: all pairs look alike", x1)
        size, device = x1.shape[-1], x1.device
        x1, x2 = on_working_device(x1), on_working_device(x2)
        q1, q2 = (self._affine(x.double().square().mean(-1, keepdim=True)) for x in (x1, x2))
        first = self._affine((x1 @ x2.mT).double() / size)
        values = self._layers(self.depth, q1, q2.mT, first, first, tables=True).to(x1.dtype)
        if not values.sum(dtype=torch.float64).isfinite():
            raise self._refusal("overflows", x1)
        return values.to(device)

    def _layers(
        self, depth: int, q1: Tensor, q2: Tensor, covariance: Tensor, tangent: Tensor, tables: bool
    ) -> Tensor:
        """Return the kernel after `depth` more layers, from the present layer's moments."""
        phi = moments(self.activation)
        for left in range(depth, 0, -1):
            q1, q2 = q1.clamp(min=_TINY), q2.clamp(min=_TINY)
            correlation = (covariance * q1.rsqrt()).mul(q2.rsqrt()).clamp(-1, 1)
            common = _common_value(q1, q2) if tables and not correlation.requires_grad else None
            if common is not None:
                values = _look_up(_table(self, left, common), correlation)
                return values[0] + values[1] * tangent if self._TANGENT else values[0]
            covariance = self._affine(phi.product(q1, q2, correlation))
            if self._TANGENT:
                slopes = phi.product(q1, q2, correlation, slopes=True)
                tangent = covariance + slopes * tangent * self.weight_variance  # type: ignore[operator]
            q1, q2 = self._affine(phi.square(q1)), self._affine(phi.square(q2))
        return tangent if self._TANGENT else covariance

    def _refusal(self, what: str, x: Tensor) -> OutOfRange:
        critical = critical_weight_variance(self.activation, self.bias_variance)
        precision = "" if x.dtype == torch.float64 else ", or give the inputs in float64"
        return OutOfRange(
            f"At depth {self.depth}, weight_variance {self.weight_variance:g} and bias_variance "
            f"{self.bias_variance:g} the kernel {what}. Signals travel furthest on the critical "
            f"line, which at this bias is at weight_variance {critical:.4g} (see "
            f"kernels.critical_weight_variance). Move towards it, or lower the depth{precision}."
        )


class NNGP(_Infinite):
    """The covariance of a wide random network's outputs (Lee et al., 2018).

    `K = sb2 + sw2 x.x' / d`, and then `K <- sb2 + sw2 E[phi(u) phi(u')]` for each hidden layer.
    Inputs are flattened. No argument is ever learnt, but `Constant() * NNGP()` learns an amplitude.

    Args:
        depth: The number of hidden layers.
        activation: `"relu"`, `"erf"`, `"tanh"`, `"gelu"`, or any function that acts on each entry
            of a float64 tensor.
        weight_variance: sw2 above. None takes `critical_weight_variance`.
        bias_variance: sb2 above.

    >>> linlap.kernels.NNGP(1, "relu", weight_variance=2.0, bias_variance=0.0)([1.0], [1.0, 2.0])
    tensor([[2., 4.]])
    """

    _TANGENT = False


class NTK(_Infinite):
    """The neural tangent kernel (Jacot et al., 2018), with weights and biases of unit variance.

    `T = K` at first, and then `T <- K + sw2 E[phi'(u) phi'(u')] T` beside the recursion of `NNGP`.
    The arguments are those of `NNGP`. The variances multiply the weights and the biases.

    >>> linlap.kernels.NTK(1, "relu", weight_variance=2.0, bias_variance=0.0)([1.0], [1.0])
    tensor([[4.]])
    """

    _TANGENT = True


def _common_value(q1: Tensor, q2: Tensor) -> float | None:
    """Return the variance if every point has the same, as after equal norms or many layers."""
    low, high = (float(end) for end in torch.cat([q1.flatten(), q2.flatten()]).aminmax())
    return float(f"{high:.12e}") if high - low <= 1e-12 * high else None


@lru_cache(maxsize=64)
def _table(kernel: _Infinite, depth: int, variance: float) -> Tensor:
    """Return cubic splines of the remaining layers, as functions of sqrt(angle / pi) alone.

    The root crowds the knots at small angles, which chaotic layers pull apart. The tangent kernel
    is linear in its present value, so it gets an intercept and a slope.
    """
    with torch.inference_mode(False), torch.no_grad():
        knots = torch.arange(_INTERVALS + 1, dtype=torch.float64, device="cpu")
        covariance = variance * (math.pi * (knots[None] / _INTERVALS).square()).cos()
        q = knots.new_full((1, 1), variance)
        tangent = knots.new_tensor([[0.0], [variance]])
        values = kernel._layers(depth, q, q, covariance, tangent, tables=False)
        if kernel._TANGENT:
            values[1] = (values[1] - values[0]) / variance
        if not (values.abs() < 1e300).all():
            raise kernel._refusal("overflows", values)
        return (
            torch.from_numpy(CubicSpline(knots.numpy(), values.T.numpy()).c)
            .permute(2, 0, 1)
            .contiguous()
        )


def _look_up(splines: Tensor, correlation: Tensor) -> list[Tensor]:
    place = correlation.acos().mul_(_INTERVALS**2 / math.pi).sqrt_().nan_to_num_()
    index = place.long().clamp_(max=_INTERVALS - 1)
    offset, found = place.sub_(index), []
    for spline in splines.to(correlation.device):
        value = spline[0].take(index)
        for coefficients in spline[1:]:
            value = coefficients.take(index).addcmul_(value, offset)
        found.append(value)
    return found


@lru_cache(maxsize=64)
def _contrast(kernel: _Infinite) -> float:
    """Return how much the kernel tells inputs of correlation 0 and 0.9 apart, beside its size."""
    with torch.no_grad():
        first = kernel._affine(torch.tensor([[0.0, 0.9, 1.0]], dtype=torch.float64, device="cpu"))
        q = first[:, 2:]
        unrelated, close, same = kernel._layers(kernel.depth, q, q, first, first, False)[0].tolist()
    return 0.0 if same < 1e-30 else abs(close - unrelated) / same
