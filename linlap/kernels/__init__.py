"""Covariance functions. `kernel(x1, x2)` is the matrix, and kernels add and multiply."""

from linlap.kernels.base import Constant, Kernel, Linear
from linlap.kernels.stationary import RBF, Matern12, Matern32, Matern52

__all__ = ["RBF", "Constant", "Kernel", "Linear", "Matern12", "Matern32", "Matern52"]
