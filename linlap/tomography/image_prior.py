"""The deep image prior (Ulyanov, Vedaldi and Lempitsky, 2018), with total variation."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from tqdm.auto import trange

from linlap.likelihoods.targets import match_shape
from linlap.network.randomness import PrivateRandomness
from linlap.runtime import seeding
from linlap.runtime.precision import isolated

_PEAK_RATE = 1e-2  # Adam's; high, as a fit has only some hundreds of steps to reach the noise
_WARM_UP = 0.1  # share of the steps
_SPARE_STEPS = 20  # of the schedule, whose warm-up would have no length in a very short run


def fit_image_prior(
    model: nn.Module,
    inputs: Tensor,
    operator: Callable[[Tensor], Tensor],
    measurements: Tensor,
    *,
    steps: int = 1500,
    smoothing: float = 0.5,
    progress: bool = True,
) -> nn.Module:
    """Train `model`, in place, until `operator(model(inputs))` explains the measurements.

    The loss is the residual's norm plus `smoothing` times the image's total variation. As in the
    square-root lasso, the penalty then follows the noise level without its being known, and
    `smoothing` has no units. The model is returned in evaluation mode.

    Give random `inputs`. A first reconstruction would hand the network the measurements' noise,
    which the evidence then takes for signal.

    >>> from linlap import tomography
    >>> model, inputs = nn.Conv2d(1, 1, 1), torch.rand(1, 1, 4, 4)
    >>> sums = lambda images: images.sum(-1)
    >>> tomography.fit_image_prior(model, inputs, sums, torch.ones(4), steps=20).training
    False
    """
    if steps < 1 or not smoothing >= 0:
        raise ValueError(
            f"steps must be positive and smoothing not negative; got {steps}, {smoothing}."
        )
    with isolated(inputs.device), PrivateRandomness(seed=0):
        with torch.no_grad():
            image = model(inputs)
            measurements = match_shape(measurements, operator(image).shape, image).to(image)
        if not (measurements.isfinite().all() and inputs.isfinite().all()):
            raise ValueError("The measurements or the inputs contain NaN or infinity.")
        # Noise of unit norm pulls this hard on a typical pixel.
        noise = F.normalize(seeding.normal(measurements.shape, image, "pull").flatten(), dim=0)
        pulls = torch.autograd.grad(operator(image.requires_grad_()).flatten() @ noise, image)[0]
        weight = smoothing * float(pulls.square().mean().sqrt())
        # Adam's epsilon would otherwise make the units matter.
        size = float(measurements.norm()) or 1.0
        optimiser = torch.optim.Adam(model.train().parameters(), fused=True)
        schedule = torch.optim.lr_scheduler.OneCycleLR(
            optimiser, _PEAK_RATE, total_steps=steps + _SPARE_STEPS, pct_start=_WARM_UP
        )
        for _ in trange(steps, desc="reconstructing", disable=not progress, delay=1):
            image = model(inputs)
            misfit = (operator(image) - measurements).norm()
            variation = image.diff(dim=-1).abs().sum() + image.diff(dim=-2).abs().sum()
            ((misfit + weight * variation) / size).backward()
            optimiser.step()
            optimiser.zero_grad()
            schedule.step()
    return model.eval()
