"""A ResNet-20 posterior's scores and plots, from one prediction of the whole test set.

    python recipes/benchmarks/cifar100_scores.py --posterior out/cifar100/posterior.safetensors

--calibrate tunes on the first half of the test set and scores on the second. --ood adds
detection of CIFAR-10 and the NLL under noise and blur.
"""

import argparse
from pathlib import Path

import torch
from matplotlib.figure import Figure
from scipy.optimize import minimize_scalar
from torch.nn import functional as F

import linlap
from linlap import calibration, metrics, models, plots, robustness, shifts

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--posterior", type=Path, required=True)
parser.add_argument("--data", type=Path, default=Path("data/cifar100"))
parser.add_argument("--checkpoint", default="checkpoints/resnet20-cifar100.safetensors")
parser.add_argument("--limit", type=int, help="use only this many test images")
parser.add_argument("--anchors", type=int, default=100, help="images for the score over views")
parser.add_argument("--calibrate", action="store_true")
parser.add_argument("--ood", type=Path, help="the folder of CIFAR-10")
parser.add_argument("--ood-limit", type=int, default=600)
parser.add_argument("--shift-limit", type=int, default=150)
args = parser.parse_args()

posterior = linlap.load(args.posterior, linlap.load_checkpoint(models.resnet20(), args.checkpoint))
x, y = models.cifar_data(args.data, "test", args.limit)
prediction = posterior.predict(x)
views = [posterior.predict(view) for view in shifts.mirrored_views(x[: args.anchors])]


def show(title: str, result: metrics.Evaluation) -> None:
    ratios = (f"{name} {value / result.plain[name]:.3f}" for name, value in result.linlap.items())
    print(f"\n{title}\n{result}\nlinlap / plain: {', '.join(ratios)}", flush=True)


def save(figure: Figure, name: str) -> None:
    figure.savefig(args.posterior.with_name(f"{args.posterior.stem}-{name}.png"), dpi=100)


result = metrics.score(prediction, y, views)
show("Tuned by the evidence alone", result)
gain = prediction.log_prob(y) - prediction.plain().log_prob(y)
print(f"paired gain in NLL: {gain.mean():.4f} +- {gain.std() / len(y) ** 0.5:.4f}")
figure = Figure(figsize=(13, 3.8), layout="constrained")
left, middle, right = figure.subplots(1, 3)
plots.reliability(result, left)
plots.joint_scores(result, middle, views=True)
plots.tuning(posterior.history, right)
save(figure, "scores")

if args.calibrate:
    first, second = torch.arange(len(y)).chunk(2)

    def scaled_nll(temperature: float, half: torch.Tensor) -> float:
        return F.cross_entropy(prediction.mean[half] / temperature, y[half]).item()

    best = minimize_scalar(scaled_nll, bounds=(0.2, 5), args=(first,)).x
    print(f"\nTemperature scaling, {best:.3f}: NLL {scaled_nll(best, second):.4f}")
    for objective in ("nll", "joint"):
        # What posterior.calibrate does, on predictions that are already made.
        temperature, spread = calibration.tune([(prediction[first], y[first])], objective)
        result_after = metrics.score(prediction[second].adjusted(temperature, spread), y[second])
        show(
            f"calibrate({objective!r}): temperature {temperature:.3f}, spread {spread:.3f}",
            result_after,
        )

if args.ood:
    unfamiliar = models.cifar_data(args.ood, "test", args.ood_limit, classes=10)[0]
    detections = robustness.out_of_distribution(prediction, posterior.predict(unfamiliar))
    print(*(f"AUROC, {name}: {found.auroc}" for name, found in detections.items()), sep="\n")
    for column, (_, risk) in robustness.risk_coverage(result).items():
        print(f"area under risk against coverage, {column}: {risk.mean():.4f}", flush=True)
    shifted = robustness.under_shift(
        posterior.predict, x[: args.shift_limit], y[: args.shift_limit]
    )
    for kind, levels in shifted.items():
        for level, scores in levels.items():
            print(
                f"NLL, {kind} {level}: plain {scores.plain['nll']}, linlap {scores.linlap['nll']}"
            )
    figure = Figure(figsize=(9.5, 7), layout="constrained")
    panels = figure.subplots(2, 2)
    plots.roc(detections, panels[0, 0])
    plots.risk_coverage(result, panels[0, 1])
    for kind, axes in zip(shifted, panels[1], strict=True):
        plots.nll_under_shift(shifted, kind, axes)
    save(figure, "robustness")
