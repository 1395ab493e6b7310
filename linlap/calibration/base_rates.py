"""Offsets of a classifier's logits, for base rates that weights or undersampling have moved."""

from collections.abc import Sequence

import numpy as np
import torch
from scipy.optimize import minimize
from torch import Tensor

from linlap.likelihoods.targets import along
from linlap.prediction import Prediction

_DEVIATIONS = (0.3, 1.0, 3.0)  # of the offsets' prior, among which the evidence chooses
# Offsets must gain this many nats of evidence over a temperature alone, and this share of the loss.
_LEAST_GAIN, _LEAST_SHARE = 3.0, 0.01
_NUMBERS = 2**22  # logits, past which more tell nothing new


def offsets(batches: Sequence[tuple[Prediction, Tensor]]) -> tuple[float, ...] | None:
    """Return one for each class or label, or None unless these targets clearly call for them."""
    likelihood, like = batches[0][0].likelihood, batches[0][0].mean
    if not likelihood.classifies or likelihood.is_large:
        return None
    by_label = not likelihood.exclusive and like.ndim == 2
    size = like.shape[likelihood.channels or -1] if likelihood.exclusive or by_label else 1
    step = -(-sum(p.mean.numel() for p, _ in batches) // _NUMBERS)
    pairs = [
        (p.mean.detach().cpu().double(), likelihood.align(p.mean, y).cpu())
        for p, y in batches[::step]
    ]

    def loss(point: Tensor) -> Tensor:
        """The first entry is the logarithm of a temperature, which has a standard normal prior."""
        moves, temperature = along(point[1:], likelihood.channels), point[0].exp()
        terms = (likelihood.log_prob((f + moves) / temperature, y).sum() for f, y in pairs)
        return point[0] ** 2 / 2 - torch.stack(list(terms)).sum()

    def information(point: Tensor) -> Tensor:
        """Return the loss's curvature in each offset."""
        total, temperature = point.new_zeros(size), point[0].exp()
        for f, y in pairs:
            logits = likelihood.to_classes(f + along(point[1:], likelihood.channels)) / temperature
            probs = logits.softmax(-1) * likelihood.observed(y)[..., None]
            terms = probs * (1 - probs)
            total += (terms if likelihood.exclusive else terms[..., 1]).reshape(-1, size).sum(0)
        return total / temperature**2

    @torch.inference_mode(False)
    @torch.enable_grad()
    def fitted(deviation: float) -> tuple[float, tuple[float, ...]]:
        """Return minus the log evidence, by Laplace's approximation, and the offsets."""
        units = torch.tensor([1] + [deviation] * size, dtype=torch.float64, device="cpu")

        def objective(x: np.ndarray) -> tuple[float, np.ndarray]:
            standard = torch.tensor(x, requires_grad=True, device="cpu")
            value = loss(units * standard) + standard[1:].square().sum() / 2
            return float(value.detach()), torch.autograd.grad(value, standard)[0].numpy()

        best = minimize(objective, np.zeros(1 + size), method="L-BFGS-B", jac=True, tol=1e-6)
        point = units * torch.from_numpy(best.x)
        occam = float((deviation**2 * information(point)).log1p().sum()) / 2
        return best.fun + occam, tuple(point[1:].tolist())

    (without, _), (cost, found) = fitted(0.0), min(map(fitted, _DEVIATIONS))
    return found if without - cost > max(_LEAST_GAIN, _LEAST_SHARE * without) else None
