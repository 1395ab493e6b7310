"""Dense float64 Gaussian processes, written from the textbook and sharing no code with linlap."""

import math

import torch

PROFILES = {
    "RBF": lambda r: torch.exp(-(r**2) / 2),
    "Matern12": lambda r: torch.exp(-r),
    "Matern32": lambda r: (1 + 3**0.5 * r) * torch.exp(-(3**0.5) * r),
    "Matern52": lambda r: (1 + 5**0.5 * r + 5 * r**2 / 3) * torch.exp(-(5**0.5) * r),
}


def stationary(name, lengthscale, signal_std=1.0):
    def matrix(x1, x2):
        scale = torch.as_tensor(lengthscale, dtype=torch.float64)
        distances = ((x1.double()[:, None] - x2.double()) / scale).norm(dim=-1)
        return signal_std**2 * PROFILES[name](distances)

    return matrix


def posterior(kernel, x, y, noise_std, points):
    """Return the mean and the covariance at `points`."""
    x, y, points = x.double(), y.double(), points.double()
    system = kernel(x, x) + noise_std**2 * torch.eye(len(x), dtype=torch.float64)
    gain = torch.linalg.solve(system, kernel(x, points)).T
    return gain @ y, kernel(points, points) - gain @ kernel(x, points)


def log_marginal(kernel, x, y, noise_std):
    system = kernel(x, x) + noise_std**2 * torch.eye(len(x), dtype=torch.float64)
    fit = y.double() @ torch.linalg.solve(system, y.double())
    return float(-(fit + torch.logdet(system) + len(x) * math.log(2 * math.pi)) / 2)


def draw(kernel, x, noise_std):
    """Return targets that come from the model."""
    system = kernel(x, x) + noise_std**2 * torch.eye(len(x), dtype=torch.float64)
    return torch.linalg.cholesky(system) @ torch.randn(len(x), dtype=torch.float64)


def errors(prediction, mean, covariance):
    """Return the mean's RMS error in posterior deviations, and the variances' median error."""
    variance = covariance.diagonal()
    in_mean = ((prediction.mean - mean).square() / variance).mean().sqrt()
    return float(in_mean), float((prediction.variance / variance - 1).abs().median())
