"""Covariance functions. `kernel(x1, x2)` is the matrix, and kernels add and multiply."""

from linlap.kernels.base import Constant, Kernel, Linear
from linlap.kernels.empirical import EmpiricalNTK
from linlap.kernels.infinite import NNGP, NTK
from linlap.kernels.signal_propagation import critical_weight_variance, propagation
from linlap.kernels.stationary import RBF, Matern12, Matern32, Matern52

__all__ = [
    "NNGP",
    "NTK",
    "RBF",
    "Constant",
    "EmpiricalNTK",
    "Kernel",
    "Linear",
    "Matern12",
    "Matern32",
    "Matern52",
    "critical_weight_variance",
    "propagation",
]
