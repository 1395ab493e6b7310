"""What a compressed CIFAR posterior costs, and what it loses beside the full one.

    python -m benchmarks.cifar.compression --posterior FILE    # from fit_cost.py --out FILE

Compression sees training images only. Costs are CPU time, in forward passes of the plain network
at the same batch size. The images are comparison.py's, and so are the full posterior's predictions
where --out has them already: give it the folder of the run with this same posterior.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

import torch
from sklearn.metrics import roc_auc_score
from torch import Tensor

import linlap
from linlap import Prediction, metrics, shifts
from linlap.metrics.evaluation import format_table

from benchmarks.cifar import resnets
from benchmarks.cifar.stored import PIECE, Predictor, Stored

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--posterior", type=Path, required=True)
resnets.add_arguments(parser)
parser.add_argument("--directions", type=int, nargs="+", default=[0, 4])
parser.add_argument("--ood", type=Path, help="by default the other of the two in data/")
parser.add_argument("--out", type=Path, default=Path("out/comparison"))
parser.add_argument("--train-limit", type=int, help="use only this many training images")
parser.add_argument("--scored", type=int, default=10_000, help="the other sets are in proportion")
parser.add_argument("--batch", type=int, default=64, help="for the costs")
args = parser.parse_args()

x, y = resnets.images(args, "test", args.scored)
anchors, few = max(len(x) // 50, 20), max(len(x) // 20, 20)
SETS = {
    "scored": x,
    "views": torch.stack(shifts.mirrored_views(x[:anchors]), dim=1).flatten(0, 1),
    "unfamiliar": resnets.unfamiliar(args, few),
}
Found = dict[str, Prediction]
model = resnets.network(args)
posterior = linlap.load(args.posterior, model)


@torch.no_grad()
def cost(function: Callable[[Tensor], object], repeats: int = 7) -> str:
    """Return the median ratio to the network's time, after a first call that is not counted."""

    def seconds(run: Callable[[Tensor], object]) -> float:
        start = time.process_time()
        run(x[: args.batch])
        return time.process_time() - start

    ratios = [seconds(function) / seconds(model) for _ in range(1 + repeats)]
    return f"{median(ratios[1:]):.1f}"


def probs(predict: Predictor, images: Tensor) -> Tensor:
    return predict(images).probs


def exported(light: linlap.Posterior) -> Callable[[Tensor], object]:
    batch = ({0: torch.export.Dim("batch")},)
    return torch.export.export(light.module(), (x[:4].clone(),), dynamic_shapes=batch).module()


def scores(found: Found, full: Found) -> list[str]:
    scored, views = found["scored"], [found["views"][number::10] for number in range(10)]
    result = metrics.score(scored, y, views).linlap
    row = [str(result[name]) for name in ("nll", "ece", "joint_ll_5", "views_ll_5")]
    for name in ("entropy", "mutual_information"):
        doubts = [getattr(found[key], name) for key in ("scored", "unfamiliar")]
        auroc = roc_auc_score([0] * len(doubts[0]) + [1] * len(doubts[1]), torch.cat(doubts))
        is_plain = name == "mutual_information" and len(scored.deviations) == 1
        row.append("" if is_plain else f"{auroc:.3f}")
    true, own = (p["scored"].probs.clamp(min=1e-30) for p in (full, found))
    return [*row, f"{(true * (true / own).log()).sum(1).mean():.4f}"]


stored = Stored(args.out / "linlap", lambda: posterior.predict)
full = {name: stored(name, images) for name, images in SETS.items()}
again, kept = posterior.predict(x[:4]).deviations, full["scored"].deviations[:, :4]
if again.shape != kept.shape or (again - kept).norm() > 0.05 * kept.norm():
    raise SystemExit(f"{args.out} holds another posterior's predictions. Give another --out.")

rows = [
    ["", "predict", "export", "NLL", "ECE", "joint 5", "views 5", "AUROC, entropy", "by MI", "KL"],
    ["plain network", "1", "1", *scores({name: p.plain() for name, p in full.items()}, full)],
    ["full", cost(partial(probs, posterior.predict), 1), "", *scores(full, full)],
]
train = resnets.images(args, "train", args.train_limit)
for directions in args.directions:
    light = posterior.compressed(train, directions)
    found = {
        name: Prediction.joined([light.predict(part) for part in images.split(PIECE)])
        for name, images in SETS.items()
    }
    costs = cost(partial(probs, light.predict)), cost(exported(light))
    rows.append([f"directions={directions}", *costs, *scores(found, full)])
print(posterior, f"{len(x):,} test images", format_table(rows), sep="\n")
