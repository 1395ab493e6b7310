"""Tuning a prediction on held-out data, with labels or without."""

from linlap.calibration.tuning import tune

__all__ = ["tune"]
