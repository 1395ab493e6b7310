"""Regression intervals beyond the training data, beside laplace-torch's and a dense answer.

    python -m benchmarks.predictions.extrapolation --data data

The rows with the top fifth of one feature are held out. Each cell of the first two tables has the
coverage of the 90% interval and the NLL, as means over the seeds. laplace-torch has all the
weights, the full Hessian, and the precision and noise that maximise its marginal likelihood.
`--data` is as for gp/uci.py. It needs the `bench` extra.
"""

import argparse
import math
from pathlib import Path

import numpy as np
import torch
from laplace import Laplace
from scipy import stats
from torch import Tensor, nn
from torch.func import functional_call, grad, vmap
from torch.utils.data import DataLoader, TensorDataset

import linlap

from benchmarks.predictions.zoo_networks import Entry, Pair, mlp

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", type=Path, default=Path("data"))
parser.add_argument("--sets", nargs="+", default=["elevators", "bike", "protein"])
parser.add_argument("--feature", type=int, help="by default the most correlated with the target")
parser.add_argument("--seeds", type=int, default=2)
args = parser.parse_args()
TRAIN, HELD, ROUNDS = 800, 400, 100
NETWORKS = {"small": (20, 30), "overfitted": (40, 120)}  # the two layers' width, and the epochs


def split(rows: np.ndarray, feature: int, seed: int) -> list[Pair]:
    """Return rows to train, to calibrate and to test on, and those with the top values."""
    generator, std = np.random.default_rng(seed), rows.std(0)
    rows = generator.permutation(rows)[: TRAIN + 3 * HELD]
    rows = rows[rows[:, feature].argsort(kind="stable")]
    parts = *np.split(generator.permutation(rows[:-HELD]), [TRAIN, TRAIN + HELD]), rows[-HELD:]
    # The scale is the whole table's, since some of its columns are constant but for a few rows.
    scaled = (torch.tensor((part - parts[0].mean(0)) / std).float() for part in parts)
    return [(part[:, :-1], part[:, -1:]) for part in scaled]


def peer(model: nn.Module, train: Pair) -> Laplace:
    """Tune by MacKay's updates, whose fixed point is the maximum of its marginal likelihood."""
    found = Laplace(model, "regression", "all", "full")
    found.fit(DataLoader(TensorDataset(*train), 200))
    curvatures = torch.linalg.eigvalsh(found.H.double()).clamp(min=0)
    precision, noise = 1.0, 1.0
    for _ in range(ROUNDS):
        gamma = float((curvatures / (curvatures + precision * noise)).sum())
        precision = gamma / float(found.mean.detach().square().sum())
        noise = 2 * float(found.loss) / (TRAIN - gamma)
    found.prior_precision, found.sigma_noise = precision, math.sqrt(noise)
    return found


@torch.no_grad()
def dense(model: nn.Module, train: Pair, x: Tensor) -> tuple[Tensor, float]:
    """Return linlap's total variance at x and its degrees of freedom, with none of its code."""
    weights, inputs = dict(model.named_parameters()), torch.cat([train[0], x])
    slope = grad(lambda own, row: functional_call(model, own, row[None])[0, 0])
    parts = [part.flatten(1).double() for part in vmap(slope, (None, 0))(weights, inputs).values()]
    learnt = parts[-2] @ model[-1].weight[0].double()  # the outputs less the last bias
    squares = [part[:TRAIN].square().sum(0) for part in parts]
    features = (
        torch.cat(parts, 1) / torch.cat([s.clamp(min=s.mean() / 100) for s in squares]).sqrt()
    )
    kernel = features @ features[:TRAIN].T
    values, vectors = torch.linalg.eigh(kernel[:TRAIN])
    targets = vectors.T @ (train[1][:, 0] - model[-1].bias).double()
    precision, noise = 1.0, 0.1
    for _ in range(ROUNDS):
        totals = values + precision * noise
        gamma, dual = (values / totals).sum(), targets / totals
        misfit = (precision * noise * dual).square().sum()
        precision, noise = gamma / (values @ dual.square()), misfit / (TRAIN - gamma)
    cross, totals = kernel[TRAIN:] @ vectors, values + precision * noise
    variance = (features[TRAIN:].square().sum(1) - (cross.square() / totals).sum(1)) / precision
    gap = cross @ (targets / totals) - learnt[TRAIN:]
    squares, leverage = (train[1] - model(train[0])).square(), float(gamma) / TRAIN
    excess = max(0.0, float(squares.square().mean() / squares.mean() ** 2) - 3)
    dof = max(4.0, 1 / (excess / (4 * excess + 6) + leverage / 2))
    return ((1 + 4 / dof * leverage**0.5) * (noise + variance + gap.square()))[:, None], dof


def scores(prediction: linlap.Prediction, y: Tensor) -> Tensor:
    """Return whether the 90% interval covers each row, and the row's NLL."""
    lower, upper = prediction.interval(0.9)
    return torch.cat([(lower <= y) & (y <= upper), -prediction.log_prob(y)], dim=1)


def scores_of(errors: Tensor, variance: Tensor, dof: float = math.inf) -> Tensor:
    """Do the same for a Student's t of this variance."""
    law = stats.t(dof, scale=(variance.detach() * (1 - 2 / dof)).sqrt())
    return torch.tensor(np.hstack([abs(law.cdf(errors) - 0.5) <= 0.45, -law.logpdf(errors)]))


def run(rows: np.ndarray, feature: int, width: int, epochs: int, seed: int) -> list[list]:
    """Return each method's scores inside the data and beyond it, and what explains them."""
    train, held_out, *tests = split(rows, feature, seed)
    x, y = map(torch.cat, zip(*tests, strict=True))
    model = Entry(None, lambda: mlp(x.shape[1], width, width, 1), epochs).train(*train)
    ours, theirs = linlap.fit(model, train, "regression", progress=False), peer(model, train)
    found, noise, their_noise = ours.predict(x), ours.noise_std, float(theirs.sigma_noise)
    their_variance = theirs(x)[1][:, 0]
    tuned = ours.calibrate(held_out, progress=False).predict(x)
    rivals = [
        scores(found, y),
        scores_of(y - found.mean, *dense(model, train, x)),
        scores(tuned, y),
        scores_of(y - found.mean, their_variance + their_noise**2),
    ]
    places = slice(HELD), slice(HELD, None)
    tables = [[rows[at].mean(0).tolist() for rows in rivals] for at in places]
    errors = [float((model(a) - b).detach().square().mean().sqrt()) for a, b in (train, *tests)]
    widths = [float(v[:HELD].median().sqrt()) for v in (found.predictive_variance, their_variance)]
    flagged = [float(tuned.unfamiliar()[at].float().mean()) for at in places]
    return [*tables, [[value] for value in (*errors, noise, their_noise, *widths, *flagged)]]


results = {}
for name in args.sets:
    rows = np.loadtxt(args.data / "uci" / name / "data.csv.gz", delimiter=",")
    correlations = np.nan_to_num(np.abs(np.corrcoef(rows.T)[-1, :-1]))
    feature = int(correlations.argmax()) if args.feature is None else args.feature
    for kind, size in NETWORKS.items():
        runs = [run(rows, feature, *size, seed) for seed in range(args.seeds)]
        results[f"{name}, {kind}"] = [np.mean(part, axis=0) for part in zip(*runs, strict=True)]

methods = "linlap | Dense | linlap, calibrated | laplace-torch"
causes = "Training RMSE | RMSE inside | RMSE beyond | Noise | Their noise | Model's deviation"
causes += " | Theirs | Flagged inside | Flagged beyond"
for number, heading in enumerate([f"Inside | {methods}", f"Beyond | {methods}", f" | {causes}"]):
    print(f"\n| {heading} |")
    table = {name: tables[number] for name, tables in results.items()}
    for name, cells in (table | {"Mean": np.mean(list(table.values()), axis=0)}).items():
        texts = (", ".join(f"{value:.2f}" for value in cell) for cell in cells)
        print(f"| {name} | {' | '.join(texts)} |")
