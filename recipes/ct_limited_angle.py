"""A measured scan over 60 degrees: does the uncertainty lie where the reconstruction is wrong?

    python recipes/ct_limited_angle.py --scan htc2022_ta_sparse_example.mat \
        --segmentation htc2022_ta_full_recon_fbp_seg.png

The data is from the Helsinki Tomography Challenge 2022 (Meaney, Silva de Moura and Siltanen,
CC BY 4.0). The segmentation, of a scan over all angles, is used only for scoring.
"""

import argparse

import numpy as np
import torch
from matplotlib.figure import Figure
from PIL import Image
from scipy.io import loadmat
from scipy.stats import spearmanr
from torch.nn import functional as F

import linlap
from linlap import imaging, tomography

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--scan", required=True)
parser.add_argument("--segmentation", required=True)
parser.add_argument("--binning", type=int, default=8, choices=[2, 4, 8, 16], help="of the pixels")
parser.add_argument("--steps", type=int, default=3000)
parser.add_argument("--samples", type=int, default=64)
parser.add_argument("--out", default="ct_limited_angle.png")
args = parser.parse_args()

scan = loadmat(args.scan, simplify_cells=True)["CtDataLimited"]
every = max(1, args.binning // 2)  # of the angles, which are half a degree apart
sinogram = F.avg_pool1d(torch.from_numpy(scan["sinogram"][::every]).float(), args.binning)
project = tomography.Projector(
    512 // args.binning,
    scan["parameters"]["angles"][::every],
    sinogram.shape[1],
    pixel_size=0.1483 * args.binning,
    detector_spacing=0.2 * args.binning,
    source_to_centre=410.66,
    source_to_detector=553.74,
)

torch.manual_seed(0)
rough = project.rough_image(sinogram)
model = linlap.models.UNet((8, 16, 32, 64), scale=float(rough.max()))
seed_image = torch.rand_like(rough)
tomography.fit_image_prior(model, seed_image, project, sinogram, steps=args.steps)
likelihood = linlap.likelihoods.Gaussian(operator=project)
posterior = linlap.fit(model, (seed_image, sinogram[None]), likelihood, n_samples=args.samples)
prediction = posterior.predict(seed_image)
image, std = prediction.mean[0, 0], prediction.variance[0, 0].sqrt()

# The segmentation says where there is plastic. Its attenuation is the one that best fits the scan.
mask = torch.from_numpy(np.array(Image.open(args.segmentation).convert("L")) > 127).float()
mask = F.adaptive_avg_pool2d(mask[None], image.shape)[0]
truth = mask * (project(mask) * sinogram).sum() / project(mask).square().sum()
error = (image - truth).abs()
inside = (mask.cummax(0).values * mask.flip(0).cummax(0).values.flip(0)) > 0  # holes included
print(posterior, f"{sinogram.numel():,} measurements; noise {posterior.noise_std:.2g}", sep="\n")
print(f"the truth explains the scan to {(project(truth) - sinogram).norm() / sinogram.norm():.1%}")
print(f"PSNR {imaging.psnr(image, truth):.1f} dB (least squares {imaging.psnr(rough, truth):.1f})")
print(f"90% intervals cover {imaging.coverage(prediction, truth):.1%}")
# The image's own edges are the obvious rival: they too are where errors tend to be.
edges = torch.stack(torch.gradient(image)).norm(dim=0)
for title, where in (("all pixels", torch.ones_like(inside)), ("inside the disc", inside)):
    ranks = [spearmanr(guess[where], error[where]).statistic for guess in (std, edges)]
    print(f"rank correlation with the error, {title}: std {ranks[0]:.2f}, edges {ranks[1]:.2f}")

panels = {"truth": truth, "reconstruction": image, "absolute error": error, "predicted std": std}
figure = Figure(figsize=(11, 2.6), layout="constrained")
for number, (title, values) in enumerate(panels.items(), start=1):
    axes = figure.add_subplot(1, 4, number, title=title, xticks=[], yticks=[])
    figure.colorbar(axes.imshow(values, "gray" if number < 3 else "magma"))
figure.savefig(args.out, dpi=90)
