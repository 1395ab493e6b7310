"""A linearised U-Net against MC dropout, and against assembling the measurements' covariance.

    python -m benchmarks.ct.dropout --folder ct-run

A 128 x 128 phantom, 60 angles x 128 detectors and 5% noise. `--folder` keeps the trained networks.
Times are the process's CPU time.
"""

import argparse
import time
from dataclasses import replace
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import nn

import linlap
from linlap import imaging, tomography
from linlap.autodiff.jacobian import Jacobian
from linlap.network.network import Network

from benchmarks.timing import peak_gib

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--folder", type=Path, default=Path("ct-run"))
parser.add_argument("--size", type=int, default=128, help="the phantom's side, in pixels")
parser.add_argument("--steps", type=int, default=2000)
parser.add_argument("--samples", type=int, nargs="*", default=[16, 64])
parser.add_argument("--rates", type=float, nargs="*", default=[0.05, 0.2], help="of dropout")
args = parser.parse_args()
args.folder.mkdir(exist_ok=True)

torch.manual_seed(0)
truth, project = (
    tomography.phantom(args.size, seed=1),
    tomography.Projector(args.size, torch.arange(60) * 3, args.size),
)
sinogram = project(truth)
noise_std = 0.05 * float(sinogram.mean())
sinogram += noise_std * torch.randn_like(sinogram)
rough, likelihood = project.rough_image(sinogram), linlap.likelihoods.Gaussian(operator=project)
seed_image = torch.rand_like(rough)
print(f"noise {noise_std:.3f}; least squares: PSNR {imaging.psnr(rough, truth):.1f} dB")


def trained(rate: float) -> nn.Module:
    torch.manual_seed(0)
    model = linlap.models.UNet(scale=float(rough.max()), dropout=rate)
    if not (path := args.folder / f"unet-{rate}.safetensors").exists():
        start = time.process_time()
        tomography.fit_image_prior(model, seed_image, project, sinogram, steps=args.steps)
        print(f"training with dropout {rate}: {time.process_time() - start:.0f} s", flush=True)
        save_file(model.state_dict(), path)
    return linlap.load_checkpoint(model, path).requires_grad_(False)


def report(title: str, prediction: linlap.Prediction, seconds: float) -> None:
    alone, patches = (imaging.log_likelihood(prediction, truth, side) for side in (1, 10))
    print(
        f"{title}: {seconds:.0f} s; PSNR {imaging.psnr(prediction.mean, truth):.1f} dB; "
        f"LL {alone:.3f}, in patches {patches:.3f}; "
        f"90% coverage {imaging.coverage(prediction, truth):.3f}",
        flush=True,
    )


def seconds_per_column(model: nn.Module, count: int = 48) -> float:
    """Time columns of A J J'A' with linlap's own batched products, the fastest at hand."""
    network = Network(model)
    network.select(None, seed_image)
    jacobian = Jacobian(network, seed_image)
    units = torch.eye(count, sinogram.numel()).view(count, 1, 1, *sinogram.shape)
    for some in (units[:2], units):  # the first call also checks the products
        start = time.process_time()
        project(jacobian.jvp(seed_image, jacobian.vjp(seed_image, project.adjoint(some))))
    return (time.process_time() - start) / count


for count in args.samples:
    model, start = trained(0.0), time.process_time()
    posterior = linlap.fit(model, (seed_image, sinogram[None]), likelihood, n_samples=count)
    seconds = time.process_time() - start
    print(posterior, *posterior.history, sep="\n")
    report(f"linlap, {count} samples", posterior.predict(seed_image), seconds)
    assembly = seconds_per_column(model) * sinogram.numel()
    print(f"assembling alone would take {assembly:.0f} s: {assembly / seconds:.1f} times as long")
    del posterior

for rate in args.rates:
    model, start = trained(rate).train(), time.process_time()
    draws = torch.stack([model(seed_image) for _ in range(1024)])
    prediction = linlap.Prediction(draws.mean(0), draws - draws.mean(0), likelihood)
    report(f"MC dropout {rate}, 1,024 samples", prediction, time.process_time() - start)
    # Dropout at its most generous: with the constant variance added that suits the truth best.
    floors = torch.logspace(-6, -1, 21)
    widened = [replace(prediction, known_variance=prediction.variance + floor) for floor in floors]
    report("  with the best floor", max(widened, key=lambda p: imaging.log_likelihood(p, truth)), 0)
print(f"peak memory: {peak_gib():.2f} GiB")
