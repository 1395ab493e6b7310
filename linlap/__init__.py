"""Honest uncertainty for a trained PyTorch network, without retraining it."""

from linlap import calibration, gp, imaging, joint, kernels, likelihoods, metrics, models, shifts
from linlap.files.checkpoints import load_checkpoint
from linlap.laplace.evaluation import evaluate
from linlap.laplace.fitting import fit
from linlap.laplace.inference.record import Round
from linlap.laplace.planning.estimation import Estimate, estimate
from linlap.laplace.posterior import Posterior, load
from linlap.laplace.predictive.module import PosteriorModule
from linlap.prediction import Prediction
from linlap.solvers.budget import ConvergenceWarning

__all__ = [
    "ConvergenceWarning",
    "Estimate",
    "Posterior",
    "PosteriorModule",
    "Prediction",
    "Round",
    "calibration",
    "estimate",
    "evaluate",
    "fit",
    "gp",
    "imaging",
    "joint",
    "kernels",
    "likelihoods",
    "load",
    "load_checkpoint",
    "metrics",
    "models",
    "shifts",
]
