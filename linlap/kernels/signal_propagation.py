"""Signals in a wide random network (Poole et al., 2016; Schoenholz et al., 2017)."""

import math
from dataclasses import dataclass

import torch
from scipy.optimize import brentq
from torch import Tensor

from linlap.kernels.activations import Activation, Moments, moments

_LIMIT = 30.0  # a log-variance past this counts as zero or infinite


@dataclass(frozen=True)
class Propagation:
    fixed_point: float  # q*, the variance that the layers approach from 1; may be 0 or infinite
    correlation: float  # c*, that of two different inputs: 1 in the ordered phase
    chi: float  # the growth of a small perturbation in one layer: below 1 ordered, above 1 chaotic
    depth_scale: float  # the layers over which the distance to c* falls by a factor of e


def propagation(
    activation: Activation, weight_variance: float, bias_variance: float
) -> Propagation:
    """Return where the variance and the correlation of the layers settle, and how fast.

    The result has `fixed_point`, the variance, which may be zero or infinite; `correlation`; `chi`,
    the factor by which a layer stretches small squared distances; and `depth_scale`, in layers.

    >>> signals = linlap.kernels.propagation("relu", weight_variance=1.0, bias_variance=0.1)
    >>> round(signals.fixed_point, 3), round(signals.chi, 3)
    (0.2, 0.5)
    """
    check_variances(weight_variance, bias_variance)
    phi = moments(activation)
    log_q = _log_fixed_point(phi, weight_variance, bias_variance)
    q = _number(math.exp(log_q))
    following = bias_variance + weight_variance * float(phi.square(q))
    chi = weight_variance * float(phi.square(q, slopes=True))

    def drift(c: float) -> float:
        covariance = bias_variance + weight_variance * float(phi.product(q, q, _number(c)))
        return covariance / following - c

    # The map of correlations is convex on [0, 1] and ends at 1, so it has at most one other root.
    high = next((c for c in (1 - 0.5**k for k in range(1, 30)) if drift(c) < -1e-13), None)
    settled = 1.0 if high is None else 0.0 if drift(0) <= 0 else brentq(drift, 0, high)
    slope = (
        weight_variance * float(phi.product(q, q, _number(settled), slopes=True) * q) / following
    )
    depth_scale = math.inf if slope > 1 - 1e-7 else -1 / math.log(max(slope, 1e-300))
    fixed_point = {-_LIMIT: 0.0, _LIMIT: math.inf}.get(log_q, float(q))
    return Propagation(fixed_point, settled, chi, depth_scale)


def critical_weight_variance(activation: Activation, bias_variance: float) -> float:
    """Return the weight variance at which chi is 1: the line between order and chaos.

    >>> round(linlap.kernels.critical_weight_variance("tanh", bias_variance=0.05), 2)
    1.76
    """
    check_variances(1.0, bias_variance)
    phi = moments(activation)

    def excess(log_variance: float) -> float:
        variance = math.exp(log_variance)
        q = _number(math.exp(_log_fixed_point(phi, variance, bias_variance)))
        return variance * float(phi.square(q, slopes=True)) - 1

    if not excess(-10) < 0 < excess(10):
        raise ValueError(
            "This activation has no critical line: chi does not cross 1 at any weight variance "
            "from 0.00005 to 20,000. Check that its derivative is finite and not zero."
        )
    return math.exp(brentq(excess, -10, 10, xtol=1e-10))


def check_variances(weight_variance: float, bias_variance: float) -> None:
    if not (0 < weight_variance < math.inf and 0 <= bias_variance < math.inf):
        raise ValueError(
            "weight_variance must be positive and bias_variance at least zero; got "
            f"{weight_variance} and {bias_variance}."
        )


def _number(value: float) -> Tensor:
    return torch.tensor([[value]], dtype=torch.float64, device="cpu")


def _log_fixed_point(phi: Moments, weight_variance: float, bias_variance: float) -> float:
    """Return the first fixed point that the variance meets on its way from 1."""

    def growth(log_q: float) -> float:
        q = math.exp(log_q)
        return (bias_variance + weight_variance * float(phi.square(_number(q)))) / q - 1

    start = growth(0.0)
    if abs(start) < 1e-12:
        return 0.0
    step = math.copysign(1.0, start)
    for count in range(int(_LIMIT)):
        if growth((count + 1) * step) * step < -1e-14:
            return brentq(growth, count * step, (count + 1) * step, xtol=1e-13)
    return _LIMIT * step
