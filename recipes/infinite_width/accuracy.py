"""The NNGP accuracies of Lee et al. (2018), at their hyper-parameters.

python recipes/infinite_width/accuracy.py --data data --largest 50000
"""

import time

from matplotlib.figure import Figure

from linlap import gp
from linlap.kernels import NNGP

import images

CASES = [  # data, training images, kernel, published accuracy
    ("mnist", 1000, NNGP(20, "relu", 1.45, 0.28), 0.9279),
    ("mnist", 1000, NNGP(20, "tanh", 1.96, 0.62), 0.9266),
    ("cifar10", 1000, NNGP(7, "relu", 1.28, 0.0), 0.3608),
    ("cifar10", 1000, NNGP(50, "tanh", 2.97, 0.97), 0.3702),
    ("mnist", 10_000, NNGP(7, "relu", 0.61, 0.07), 0.9765),
    ("mnist", 50_000, NNGP(1, "relu", 0.10, 0.48), 0.9875),
]
parser = images.parser(__doc__, "nngp_accuracy.png")
parser.add_argument("--largest", type=int, default=1000, help="leave out larger training sets")
parser.add_argument("--passes", type=float, default=3, help="of the dual solver, at 50,000")
args = parser.parse_args()

figure = Figure(figsize=(5.5, 2.8), layout="constrained")
axes = figure.add_subplot(xlabel="our accuracy less the published, points")
axes.axvline(0, color="black", linewidth=1)
for name, size, kernel, published in (case for case in CASES if case[1] <= args.largest):
    x, labels = images.load(args.data, name, "train", slice(size))
    x_test, labels_test = images.load(args.data, name, "test")
    options = {"solver": "dual", "max_passes": args.passes} if size > 10_000 else {}
    start = time.process_time()
    # The paper's noise variance is 1e-10. Only the mean is wanted, so draw the fewest samples.
    posterior = gp.fit(kernel, x, gp.class_targets(labels), noise_std=1e-5, n_samples=2, **options)
    seconds = time.process_time() - start
    found = images.accuracy(posterior.mean(x_test), labels_test)
    title = f"{name} {size:,}, {kernel.activation}"
    print(f"{title}: {found:.4f} (published {published}); {posterior.solver}, {seconds:.0f} s")
    error = (found * (1 - found) / len(x_test)) ** 0.5
    axes.errorbar(100 * (found - published), title, xerr=100 * error, fmt="o", color="C0")
    del posterior
figure.savefig(args.out, dpi=80)
