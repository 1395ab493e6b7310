"""Gaussian process regression at any size, with samples that are functions."""

from linlap.gp.classification import class_targets
from linlap.gp.estimator import GPRegressor
from linlap.gp.fitting import fit
from linlap.gp.posterior import Posterior, load
from linlap.gp.thompson import Thompson

__all__ = ["GPRegressor", "Posterior", "Thompson", "class_targets", "fit", "load"]
