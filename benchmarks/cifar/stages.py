"""What a CIFAR fit is worth if it is stopped early: its scores against its cost, on one thread.

    python -m benchmarks.cifar.stages --out out/stages

One fit is stopped and resumed. Each stage is compressed, saved in --out, and scored on the first
four fifths of the test images, before and after `calibrate` on the last fifth. A stage's cost
includes the stages before it, each of which read the data anew. Run it again to go on.
"""

import argparse
import warnings
from pathlib import Path

import torch

import linlap
from linlap import metrics
from linlap.metrics.evaluation import format_table

from benchmarks.cifar import resnets
from benchmarks.timing import forward_passes

parser = argparse.ArgumentParser(description=__doc__)
resnets.add_arguments(parser)
parser.add_argument("--out", type=Path, default=Path("out/stages"))
parser.add_argument("--limit", type=int, help="use only this many images")
parser.add_argument("--passes", type=float, default=2, help="the solvers' passes in a stage")
parser.add_argument("--stages", type=int, default=100, help="stop after this many")
args = parser.parse_args()
args.out.mkdir(parents=True, exist_ok=True)

torch.set_num_threads(1)
warnings.simplefilter("ignore", linlap.ConvergenceWarning)  # stopping early is the point
model, train = resnets.network(args), resnets.images(args, "train", args.limit)
x, y = resnets.images(args, "test", args.limit)
unseen = len(x) * 4 // 5
options = {"n_samples": 32, "mixed_precision": False, "max_passes": args.passes}

rows = [["forward passes", "precision", "converged", "NLL", "ECE", "joint 5", "calibrated NLL"]]
spent = 0.0
for stage in range(1, args.stages + 1):
    path = args.out / f"stage-{stage}.safetensors"
    if not path.exists():
        with forward_passes(model, train[0]) as cost:
            full = linlap.fit(model, train, "classification", state=args.out / "state", **options)
        light = full.compressed(train)
        light.notes["forward passes"] = round(cost.passes, 1)
        light.save(path)
    posterior = linlap.load(path, model)
    spent += posterior.notes["forward passes"]
    before = metrics.score(posterior.predict(x[:unseen]), y[:unseen])
    posterior.calibrate((x[unseen:], y[unseen:]))
    after = metrics.score(posterior.predict(x[:unseen]), y[:unseen])
    scores = [*(before.linlap[name] for name in ("nll", "ece", "joint_ll_5")), after.linlap["nll"]]
    state = f"{spent:.1f}", f"{posterior.prior_precision:.3g}", str(posterior.converged)
    rows.append([*state, *map(str, scores)])
    if posterior.converged:
        break
plain = (str(before.plain[name]) for name in ("nll", "ece", "joint_ll_5"))
print(format_table([*rows, ["plain network", "", "", *plain, ""]]))
