"""Scores of a predicted image, and of its error bars, against the true image."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from linlap.arrays import as_tensor
from linlap.likelihoods import student
from linlap.likelihoods.targets import match_shape
from linlap.prediction import Prediction
from linlap.runtime.arguments import check_rate, check_whole

__all__ = ["coverage", "log_likelihood", "psnr"]


def log_likelihood(prediction: Prediction, truth: Any, patch: int = 1) -> float:
    """Return the log-density of the true images, divided by their number of pixels.

    Disjoint squares of side `patch`, smaller at the edges, are taken as independent. Within each,
    the pixels are taken as normal, and the
    samples' covariance is averaged with its diagonal, which makes it invertible. No
    measurement noise is added.

    >>> image, signs = torch.zeros(1, 1, 4, 4), torch.randn(8, 1, 1, 4, 4).sign()
    >>> prediction = linlap.Prediction(image, signs, linlap.likelihoods.Gaussian(1.0))
    >>> round(log_likelihood(prediction, image), 3)  # a standard normal's, at its mean
    -0.919
    """
    errors = _errors(prediction.centre, truth)
    check_whole("patch", patch, 1)
    spreads = prediction.predictive_variance.detach().cpu().double().sqrt()
    if not spreads.all():
        raise ValueError(
            f"{int((spreads == 0).sum())} pixels are the same in every sample, so they have no "
            "density. Leave them out, or look for an output that is clamped."
        )
    marginal = float(student.log_density(errors, spreads.square(), None).sum())
    if patch == 1:
        return marginal / errors.numel()

    # In units of each pixel's spread, a padded pixel is an independent one that adds nothing.
    scores = _patches(errors / spreads, patch)
    deviations = prediction.predictive_deviations.detach().cpu().double() / spreads
    draws = _patches(deviations, patch).unflatten(0, (len(deviations), -1)).permute(1, 2, 0)
    gain = 0.0
    for some, own in zip(draws.split(256), scores.split(256), strict=True):
        correlations = some @ some.mT / (2 * len(deviations))
        correlations.diagonal(dim1=1, dim2=2).fill_(1)
        factors = torch.linalg.cholesky(correlations)
        white = torch.linalg.solve_triangular(factors, own[..., None], upper=False)
        gain += float(own.square().sum() - white.square().sum()) / 2
        gain -= float(factors.diagonal(dim1=1, dim2=2).log().sum())
    return (marginal + gain) / errors.numel()


def coverage(prediction: Prediction, truth: Any, level: float = 0.9) -> float:
    """Return the share of true pixels inside their central intervals.

    >>> image, signs = torch.zeros(1, 1, 4, 4), torch.randn(8, 1, 1, 4, 4).sign()
    >>> prediction = linlap.Prediction(image, signs, linlap.likelihoods.Gaussian(1.0))
    >>> coverage(prediction, image + torch.arange(4))
    0.5
    """
    check_rate("level", level, 0.9)
    half_widths = (
        student.quantile((1 + level) / 2, prediction.dof)
        * prediction.predictive_variance.cpu().sqrt()
    )
    return float((_errors(prediction.centre, truth).abs() <= half_widths).double().mean())


def psnr(image: Tensor, truth: Any, peak: float | None = None) -> float:
    """Return the peak signal-to-noise ratio in dB. The peak is by default the truth's range.

    >>> round(psnr(torch.full((4, 4), 0.1), torch.zeros(4, 4), peak=1.0))
    20
    """
    truth = as_tensor(truth)
    peak = float(truth.max() - truth.min()) if peak is None else peak
    if not peak > 0:
        raise ValueError("The true image is constant, or the peak is not positive. Give a peak.")
    return 20 * math.log10(peak) - 10 * float(_errors(image, truth).square().mean().log10())


def _errors(image: Tensor, truth: Any) -> Tensor:
    image = image.detach().cpu()
    return match_shape(as_tensor(truth), image.shape, image).double() - image


def _patches(images: Tensor, side: int) -> Tensor:
    """(..., height, width) -> (patches, side^2), padded with zeros."""
    height, width = images.shape[-2:]
    padded = F.pad(images.reshape(-1, 1, height, width), (0, -width % side, 0, -height % side))
    return F.unfold(padded, side, stride=side).mT.flatten(0, 1)
