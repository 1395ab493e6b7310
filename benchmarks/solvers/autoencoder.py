"""The default fit of a 144-16-144 autoencoder, with a noise for each pixel, against a dense answer.

python -m benchmarks.solvers.autoencoder --data data/mnist
"""

import argparse
import time
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

import linlap

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", type=Path, default=Path("data/mnist"))
parser.add_argument("--images", type=int, default=1500)
args = parser.parse_args()

pixels = torch.from_numpy(np.load(args.data / "train.npz")["x"][: args.images + 100])
images = F.adaptive_avg_pool2d(pixels.view(-1, 1, 28, 28) / 255, 12).flatten(1)
x, x_test = images[: args.images], images[args.images :]
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(144, 16), nn.Tanh(), nn.Linear(16, 144))
optimiser = torch.optim.Adam(model.parameters(), 0.01)
for _ in range(600):
    optimiser.zero_grad()
    F.mse_loss(model(x), x).backward()
    optimiser.step()

start = time.process_time()
posterior = linlap.fit(model, (x, x), "regression")
print(f"{posterior}: {time.process_time() - start:.0f} s by {posterior.solver!r}")

# The dense posterior in float64, with each layer's weights and bias as one matrix.
model.double().requires_grad_(False)
decoder, precisions = model[2].weight, torch.as_tensor(posterior.noise_std).double() ** -2


def factors(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return the codes with a one, and each code's gradient in its own row of the encoder."""
    codes = model[:2](x.double())
    gradients = (1 - codes**2)[:, :, None] * F.pad(x.double(), (0, 1), value=1)[:, None]
    return F.pad(codes, (0, 1), value=1), gradients


codes, gradients = factors(x)
flat, weighted = gradients.flatten(1), precisions[:, None] * decoder
first = (flat.T @ flat).view(16, 145, 16, 145) * (decoder.T @ weighted)[:, None, :, None]
cross = torch.einsum("ok,nki,nj->ojki", weighted, gradients, codes).reshape(144 * 17, -1)
last = torch.kron(precisions.diag(), codes.T @ codes)
hessian = torch.cat([torch.cat([first.view(2320, -1), cross.T], 1), torch.cat([cross, last], 1)])
std = posterior.prior_std
scale = torch.cat(
    [torch.cat([std[f"{i}.weight"], std[f"{i}.bias"][:, None]], 1).flatten() for i in (0, 2)]
)
factor = torch.linalg.cholesky(hessian * scale * scale[:, None] + torch.eye(len(scale)))

codes, gradients = factors(x_test[:10])
encoder_rows = torch.einsum("ok,nki->noki", decoder, gradients).flatten(2)
decoder_rows = torch.einsum("op,nj->nopj", torch.eye(144).double(), codes).flatten(2)
rows = torch.cat([encoder_rows, decoder_rows], 2).flatten(0, 1) * scale
exact = torch.linalg.solve_triangular(factor, rows.T, upper=False).square().sum(0)
ratios = posterior.predict(x_test[:10]).deviations.square().mean(0).flatten() / exact
print(f"variance over the dense one: mean {ratios.mean():.3f}, deviation {ratios.std():.3f}")
print(f"64 exact samples would have a deviation of {(2 / 64) ** 0.5:.3f}")
