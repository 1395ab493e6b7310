"""Gaussian process regression at any size, with samples that are functions."""

from typing import TYPE_CHECKING, Any

from linlap.gp.fitting import fit
from linlap.gp.inputs import class_targets
from linlap.gp.posterior import Posterior, load
from linlap.gp.thompson import Thompson

if TYPE_CHECKING:
    from linlap.gp.estimator import GPRegressor

__all__ = ["GPRegressor", "Posterior", "Thompson", "class_targets", "fit", "load"]


def __getattr__(name: str) -> Any:
    if name != "GPRegressor":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from linlap.gp.estimator import GPRegressor  # scikit-learn is slow to import

    return GPRegressor
