"""Pixel variances of a linearised U-Net against the dense float64 posterior, at a small size.

python -m benchmarks.ct.dense
"""

import argparse

import torch

import linlap
from linlap import tomography

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--size", type=int, default=32, help="the phantom's side, in pixels")
parser.add_argument("--steps", type=int, default=800, help="of training")
args = parser.parse_args()

torch.manual_seed(0)
size = args.size
project = tomography.Projector(size, torch.arange(20) * 9, size)
sinogram = project(tomography.phantom(size))
sinogram += 0.05 * sinogram.mean() * torch.randn_like(sinogram)
rough = project.rough_image(sinogram)
model = linlap.models.UNet((8, 16, 16), scale=float(rough.max()))
seed_image = torch.rand_like(rough)
tomography.fit_image_prior(model, seed_image, project, sinogram, steps=args.steps)
likelihood = linlap.likelihoods.Gaussian(operator=project)
posterior = linlap.fit(model, (seed_image, sinogram[None]), likelihood, n_samples=256, solver="cg")

# J by one backward pass a pixel, in coordinates where the fitted prior is standard normal.
weights = [model.double().get_parameter(name) for name in posterior.prior_std]
std = torch.cat([part.flatten() for part in posterior.prior_std.values()])
gradients = (
    torch.autograd.grad(p, weights, retain_graph=True) for p in model(seed_image.double()).flatten()
)
jacobian = torch.stack([torch.cat([part.flatten() for part in row]) for row in gradients]) * std
pixels = jacobian @ jacobian.T
crossed = project(pixels.view(-1, size, size)).flatten(1)
values, vectors = torch.linalg.eigh(project(crossed.T.reshape(-1, size, size)).flatten(1))

# The weights produce J u, where u is the last kernel. The last column is its bias's.
kernel, columns = model.last.weight.detach().flatten(), (jacobian / std).T
produced = project((kernel @ columns[-len(kernel) - 1 : -1]).view(1, size, size)).flatten()
residual = (sinogram - project(model(seed_image.double()).detach())).flatten()

# MacKay's updates for a multiple of that prior's variance, and for the noise.
targets, multiple, noise = (residual + produced) @ vectors, 1.0, posterior.noise_std**2
for _ in range(500):
    total = multiple * values + noise
    gamma = (multiple * values / total).sum()
    multiple = multiple**2 * (values * (targets / total) ** 2).sum() / gamma
    noise = (noise * targets / total).square().sum() / (len(values) - gamma)
explained = (multiple * crossed @ vectors).square() @ (multiple * values + noise).reciprocal()
errors = (
    posterior.predict(seed_image).variance.flatten() / (multiple * pixels.diagonal() - explained)
    - 1
)
print(posterior, f"{len(values)} measurements; dense effective dimension {gamma:.1f}", sep="\n")
print(
    f"prior variance {1 / multiple - 1:+.1%}, noise {posterior.noise_std / noise.sqrt() - 1:+.1%}"
)
print(f"median error of the pixel variances: {errors.abs().median():.1%}")
