"""What a served posterior of the digits ResNet costs, and what compressing it loses.

    python -m benchmarks.scale.serving

It has 32 samples, and compression sees training images only. Costs are in forward passes of the
plain network at the same batch size: CPU time on a CPU, and wall time on a GPU. compression.py
measures the CIFAR networks.
"""

import argparse
import time
from collections.abc import Callable

import torch
from sklearn.metrics import roc_auc_score
from torch import Tensor

import linlap
from linlap import metrics, models, shifts
from linlap.metrics.evaluation import format_table

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--device", default="cpu")
parser.add_argument("--images", type=int, default=10_000, help="test images to score")
parser.add_argument("--anchors", type=int, default=500, help="of those, for the score over views")
parser.add_argument("--directions", type=int, nargs="*", default=[0, 1, 4])
parser.add_argument("--batch", type=int, default=64, help="for the second cost")
args = parser.parse_args()

model = models.digits_resnet(trained=True).to(args.device).eval()
train, test = models.digits_data()
x, y = (part[: args.images] for part in test)
views = [shifts.blur(x[: args.anchors], s) * g for s in (0, 0.35, 0.45) for g in (0.9, 1, 1.1)]
strange = shifts.add_noise(x, 0.5)
posterior = linlap.fit(model, train, "classification", n_samples=32)
on_gpu = args.device != "cpu"


@torch.no_grad()
def costs(function: Callable[[Tensor], object]) -> list[str]:
    """Return the median ratio to the network's time, for one image and for a batch."""

    def seconds(run: Callable[[Tensor], object], batch: Tensor, repeats: int) -> float:
        clock = time.perf_counter if on_gpu else time.process_time
        start = clock()
        for _ in range(repeats):
            run(batch)
        if on_gpu:
            torch.accelerator.synchronize()
        return clock() - start

    found = []
    for size, repeats in ((1, 10), (args.batch, 1)):
        batch = x[:size].to(args.device)
        ratios = [
            seconds(function, batch, repeats) / seconds(model, batch, repeats) for _ in range(6)
        ]
        found.append(f"{torch.tensor(ratios[1:]).median():.1f}")
    return found


@torch.no_grad()
def scores(predict: Callable[[Tensor], linlap.Prediction]) -> list[str]:
    prediction = predict(x)
    result = metrics.score(prediction, y, [predict(view) for view in views]).linlap
    doubts = torch.cat([prediction.mutual_information, predict(strange).mutual_information]).cpu()
    auroc = roc_auc_score([0] * len(x) + [1] * len(strange), doubts)
    return [*(str(result[name]) for name in ("nll", "joint_ll_5", "views_ll_5")), f"{auroc:.3f}"]


rows = [["", "cost, 1", f"cost, {args.batch}", "NLL", "joint LL", "over views", "AUROC"]]
full = posterior.module(x[:3])
light = [posterior.compressed(train, n).module() for n in args.directions]
if light:
    rows.append(["plain network", "1", "1", *scores(lambda x: light[0].predict(x).plain())[:3], ""])
for number, module in zip(args.directions, light, strict=True):
    rows.append([f"{number} directions", *costs(module), *scores(module.predict)])
rows.append([f"all {posterior.n_samples} samples", *costs(full), *scores(full.predict)])
rows.append(["posterior.predict", *costs(lambda x: posterior.predict(x).probs), "", "", "", ""])
print(posterior, f"{len(x):,} images on {args.device}", format_table(rows), sep="\n")
