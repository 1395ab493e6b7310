"""The NNGP's predicted variance against its actual squared error, in bins of 100 test images.

python recipes/infinite_width/variance.py --data data --check 6000
"""

import torch
from matplotlib.figure import Figure

from linlap import gp
from linlap.kernels import NNGP, Constant

import images

parser = images.parser(__doc__, "nngp_variance.png")
parser.add_argument("--check", type=int, help="compare CG's variances with Cholesky's at this size")
args = parser.parse_args()

figure = Figure(figsize=(7, 3), layout="constrained")
for name, axes in zip(("mnist", "cifar10"), figure.subplots(1, 2), strict=True):
    x, labels = images.load(args.data, name, "train", slice(1000))
    x_test, labels_test = images.load(args.data, name, "test")
    # The amplitude and the noise come from the marginal likelihood of the training images.
    posterior = gp.fit(Constant() * NNGP(depth=3), x, gp.class_targets(labels), progress=False)
    prediction = posterior.predict(x_test)
    variances, order = prediction.total_variance[:, 0].sort()
    errors = (prediction.mean - gp.class_targets(labels_test)).square().mean(1)[order]
    bins = torch.stack([variances, errors]).view(2, -1, 100).mean(2)
    print(
        f"{name}: correlation over bins {bins.corrcoef()[0, 1]:.3f}; mean variance "
        f"{variances.mean():.4f}, mean squared error {errors.mean():.4f}"
    )
    axes.plot(*bins, ".")
    axes.plot(bins[0], bins[0], "k:")
    axes.set(title=name, xlabel="predicted variance", ylabel="squared error")
figure.savefig(args.out, dpi=80)

if args.check:
    x, labels = images.load(args.data, "mnist", "train", slice(args.check))
    points = images.load(args.data, "mnist", "test", slice(500))[0]
    exact, bound = (
        gp.fit(
            NNGP(depth=3), x, gp.class_targets(labels), noise_std=0.03, n_samples=2, solver=solver
        )
        for solver in ("exact", "cg")
    )
    ratio = bound.predict(points).variance / exact.predict(points).variance
    print(
        f"CG ({bound.passes:.0f} passes) / Cholesky at {args.check:,} images: variance ratio "
        f"{ratio.min():.3f} to {ratio.max():.3f}, median {ratio.median():.3f}"
    )
