"""linlap beside laplace-torch, temperature scaling and an ensemble, on one CIFAR checkpoint.

    python -m benchmarks.cifar.comparison --posterior FILE    # from fit_cost.py --out FILE

In the first table only temperature scaling has labels: those of a fifth of the test images, which
never holds the image that is scored. For the second, each method is calibrated on the last fifth,
and scored on the others. Predictions are kept in --out, so a second run goes on from there. It
needs the `bench` extra.
"""

import argparse
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

import linlap
from linlap import Prediction, calibration, joint, metrics, plots, robustness, shifts
from linlap.calibration import tuning
from linlap.laplace.posterior import predictive_of
from linlap.metrics import Score
from linlap.metrics.evaluation import format_table

from benchmarks.cifar import peers, resnets
from benchmarks.cifar.stored import Predictor, Stored

METHODS = ["linlap", "last-layer", "kfac", "ella"]
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--posterior", type=Path, required=True)
resnets.add_arguments(parser)
parser.add_argument("--members", nargs="*", default=[], help="the rest of an ensemble")
parser.add_argument("--methods", nargs="+", default=METHODS[:2], choices=METHODS)
parser.add_argument("--objectives", nargs="*", default=["nll", "joint"], help="of calibrate")
parser.add_argument("--ood", type=Path, help="by default the other of the two in data/")
parser.add_argument("--mnist", type=Path, default=Path("data/mnist"), help="holds test.npz")
parser.add_argument("--out", type=Path, default=Path("out/comparison"))
parser.add_argument("--train-limit", type=int, help="use only this many training images")
parser.add_argument("--scored", type=int, default=10_000, help="the other sets are in proportion")
parser.add_argument("--kfac-images", type=int, default=5000)
parser.add_argument("--ella-images", type=int, default=2000)
parser.add_argument("--device", default="cpu")
args = parser.parse_args()

x, y = resnets.images(args, "test", args.scored)
unseen, anchors, few = len(x) * 4 // 5, max(len(x) // 50, 20), max(len(x) // 20, 20)
SETS = {
    "scored": x,
    "views": torch.stack(shifts.mirrored_views(x[:anchors]), dim=1).flatten(0, 1),
    "unfamiliar": resnets.unfamiliar(args, few),
    "digits": resnets.digits(args, few),  # for unfamiliar.py
    "noise": torch.cat([shifts.add_noise(part, 0.1) for part in x[:few].split(250)]),
}
Found = dict[str, Prediction]


def network(checkpoint: str) -> nn.Module:
    return resnets.network(args, checkpoint).to(args.device)


def prepare(method: str) -> Predictor:
    torch.manual_seed(0)
    model = network(args.checkpoint)
    if method == "linlap":  # with the features that a calibrated posterior would keep
        return predictive_of(linlap.load(args.posterior, model)).with_features(x[:4]).predict
    if method == "ensemble":
        return peers.ensemble([model, *map(network, args.members)])
    train = tuple(p.to(args.device) for p in resnets.images(args, "train", args.train_limit))
    held_out, start = (x[unseen:].to(args.device), y[unseen:].to(args.device)), time.perf_counter()
    if method == "last-layer":
        predict = peers.last_layer(model, train)
    elif method == "kfac":
        predict = peers.kfac(model, train, args.kfac_images)
    else:
        predict = peers.ella(model, train, held_out, args.ella_images)
    print(f"{method}: fitted in {time.perf_counter() - start:.0f} s", flush=True)
    return predict


def predictions(method: str) -> Found:
    stored = Stored(args.out / method, partial(prepare, method))
    found = {name: stored(name, images.to(args.device)) for name, images in SETS.items()}
    if stored.seconds_per_image:
        print(f"{method}: {1e3 * median(stored.seconds_per_image):.1f} ms an image", flush=True)
    if method == "ensemble":
        return {
            name: peers.Members(p.mean, p.deviations, p.likelihood) for name, p in found.items()
        }
    return found


def scores(
    found: Found, count: int, control: bool = False
) -> tuple[dict[str, Score], list[Tensor]]:
    """Return the scores, and the tables of log-likelihoods that paired differences need."""
    scored = found["scored"][:count]
    result = metrics.score(scored, y[:count]).linlap
    row = {name: result[name] for name in ("accuracy", "nll", "ece")}
    views = found["views"].log_prob_by_draw(y[:anchors].repeat_interleave(10))
    tables = [scored.log_prob_by_draw(y[:count])[:, None], views.unflatten(0, (anchors, 10))]
    tables = [joint.unshared(table) if control else table for table in tables]
    for name, table in zip(("joint", "views"), tables, strict=True):
        row |= {f"{name} {kappa}": Score(*joint.dyadic(table, kappa)) for kappa in (2, 5)}
    row["AUROC"] = robustness.out_of_distribution(scored, found["unfamiliar"])["linlap"].auroc
    row["NLL, noise"] = metrics.score(found["noise"], y[:few]).linlap["nll"]
    return row, tables


def tempered(plain: Found) -> Found:
    """The last fifth gets its temperature from the first, and every other image from the last."""
    first, last = (
        calibration.tune([(plain["scored"][rows], y[rows])])[0]
        for rows in (slice(len(x) - unseen), slice(unseen, None))
    )
    print(f"temperatures: {first:.3f}, {last:.3f}")
    divisors = torch.full_like(plain["scored"].mean[:, :1], last)
    divisors[unseen:] = first
    return {
        name: replace(p, mean=p.mean / (divisors if name == "scored" else last))
        for name, p in plain.items()
    }


def lead(ours: list[Tensor], theirs: list[Tensor]) -> list[Score]:
    """Return paired differences in the marginal score, and in both joint scores at kappa = 5."""
    marginals = [table[:, 0].double().exp().mean(1).log() for table in (ours[0], theirs[0])]
    gain = marginals[0] - marginals[1]
    joints = (Score(*joint.dyadic(a, 5, baseline=b)) for a, b in zip(ours, theirs, strict=True))
    return [Score(gain.mean(), gain.std() / len(gain) ** 0.5), *joints]


def show(title: str, results: dict[str, tuple[dict[str, Score], list[Tensor]]]) -> None:
    plain = results["plain"][0]
    rows = [[name, *map(str, row.values())] for name, (row, _) in results.items()]
    print(format_table([[title, *plain], *rows]), end="\n\n")
    rows = [["", "NLL / plain", "joint 5", "views 5", "linlap's lead: LL", "joint 5", "views 5"]]
    for name, (row, tables) in results.items():
        ours = results.get("linlap" + "".join(name.partition(",")[1:])) or results["linlap, nll"]
        ratios = (f"{row[key] / plain[key]:.3f}" for key in ("nll", "joint 5", "views 5"))
        rows.append([name, *ratios, *map(str, lead(ours[1], tables))])
    print(format_table(rows), end="\n\n", flush=True)


others = [method for method in args.methods if method != "linlap"]
methods = [*others, *["ensemble"] * bool(args.members), "linlap"]
found = {method: predictions(method) for method in methods}
found = {"plain": {name: p.plain() for name, p in found["linlap"].items()}} | found
unaided = {method: scores(own, len(x)) for method, own in found.items()}
unaided["temperature scaling"] = scores(tempered(found["plain"]), len(x))
show("No labels", unaided | {"noise control": scores(found["linlap"], len(x), control=True)})

views = [found["linlap"]["views"][number::10] for number in range(10)]
result = metrics.score(found["linlap"]["scored"], y, views)
figure = Figure(figsize=(9.5, 3.8), layout="constrained")
left, right = figure.subplots(1, 2)
plots.reliability(result, left)
plots.joint_scores(result, right, views=True)
figure.savefig(args.out / f"cifar{args.classes}.png", dpi=100)

calibrated = {"plain": scores(found["plain"], unseen)}
for method, own in found.items():
    for objective in args.objectives if method in METHODS else ["nll"]:
        held_out = [(own["scored"][unseen:], y[unseen:])]
        if method in METHODS:  # what posterior.calibrate does, which tunes on half of these
            start = time.process_time()
            tuned = tuning.calibrate(held_out, objective)
            name, moved = (
                f"{method}, {objective}",
                {k: tuned.applied([(p, y)])[0][0] for k, p in own.items()},
            )
            print(f"{name}: {time.process_time() - start:.0f} s,", replace(tuned, scores=None))
        else:
            setting = calibration.tune(held_out, objective)
            name = "temperature scaling" if method == "plain" else f"{method}, {objective}"
            moved = {key: p.adjusted(*setting) for key, p in own.items()}
        calibrated[name] = scores(moved, unseen)
show("Calibrated", calibrated)
