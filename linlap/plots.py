"""Plots. Each draws on the axes given, or on a new figure, and returns the axes.

>>> model, x = nn.Sequential(nn.Flatten(), nn.Linear(16, 2)), torch.rand(20, 1, 4, 4)
>>> y = model(x).argmax(1)
>>> posterior = linlap.fit(model, (x, y), "classification", prior_precision=1.0, progress=False)
>>> scores = linlap.evaluate(posterior, (x, y), views=None, progress=False)
>>> reliability(scores).figure.savefig("reliability.png")
>>> joint_scores(scores).get_xlabel(), risk_coverage(scores).get_ylabel()
('kappa', 'error rate')
>>> tuning(posterior.history).get_title()
'Tuning by the evidence'
>>> roc(robustness.out_of_distribution(posterior.predict(x), posterior.predict(9 * x))).get_title()
'Out-of-distribution detection'
>>> nll_under_shift(robustness.under_shift(posterior.predict, x, y), "blur").get_xlabel()
'blur, pixels'
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from scipy.stats import beta
from torch import Tensor

from linlap import robustness
from linlap.metrics import Evaluation
from linlap.metrics.scoring import BINS, LEVELS

__all__ = [
    "coverage",
    "error_against_deviation",
    "joint_scores",
    "nll_under_shift",
    "reliability",
    "risk_coverage",
    "roc",
    "tuning",
]

_STYLES: dict[str, dict[str, Any]] = {
    "plain": {"label": "plain network", "color": "#777777"},
    "linlap": {"label": "linlap", "color": "#0072b2"},
    "control": {"label": "noise control", "color": "#e69f00", "linestyle": "--"},
    "mutual information": {"label": "linlap, mutual information", "color": "#009e73"},
    "unfamiliar": {"label": "linlap, unfamiliar", "color": "#000000"},
    "scaled": {"label": "temperature scaling", "color": "#cc79a7", "linestyle": "--"},
    "energy": {"label": "plain network, energy", "color": "#d55e00", "linestyle": "--"},
    "neighbour": {"label": "nearest neighbour", "color": "#e69f00", "linestyle": "--"},
}
_GROUPS = 10  # of examples with about the same predicted deviation
_BIN_TARGETS = 20  # the fewest in a bin of the reliability diagram, on average
_INTERVAL = 0.95  # the level of its bars
_SHIFT_UNITS = {"noise": "noise / the images' standard deviation", "blur": "blur, pixels"}


def _style(column: str, detail: str) -> dict[str, Any]:
    return _STYLES[column] | {"label": f"{_STYLES[column]['label']}, {detail}"}


def _axes(axes: Axes | None, title: str, x: str, y: str) -> Axes:
    axes = axes or Figure(figsize=(4.6, 3.6), layout="constrained").add_subplot()
    axes.set(title=title, xlabel=x, ylabel=y)
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def _with_legend(axes: Axes) -> Axes:
    axes.legend(frameon=False)
    return axes


def reliability(evaluation: Evaluation, axes: Axes | None = None) -> Axes:
    """Draw accuracy against confidence. A calibrated classifier follows the diagonal.

    Each point stands for about the same number of targets, and its bar is a 95% interval.
    """
    if "ece" not in evaluation.linlap:
        raise ValueError("A reliability diagram needs a classifier's evaluation.")
    axes = _axes(axes, "Reliability", "confidence", "accuracy")
    axes.axline((1, 1), slope=1, linestyle=":", color="black", linewidth=1)
    for column, histogram in evaluation.histograms.items():
        count, confidence, right = _equal_masses(histogram).T.numpy()
        accuracy, tail = right / count, (1 - _INTERVAL) / 2
        low, high = beta.ppf([[tail], [1 - tail]], right + 0.5, count - right + 0.5)  # Jeffreys'
        bars = (accuracy - low).clip(min=0), (high - accuracy).clip(min=0)
        style = _style(column, f"ECE {getattr(evaluation, column)['ece']:.3f}")
        axes.errorbar(confidence / count, accuracy, bars, marker=".", elinewidth=0.8, **style)
    return _with_legend(axes)


def _equal_masses(histogram: Tensor) -> Tensor:
    """Merge neighbouring bins by their first column. Equal confidences stay together."""
    mass = histogram[:, 0]
    wanted = int((mass.sum() // _BIN_TARGETS).clamp(1, BINS))
    middles = (mass.cumsum(0) - mass / 2) / mass.sum()
    merged = histogram.new_zeros(wanted + 1, 3).index_add_(0, (wanted * middles).long(), histogram)
    return merged[merged[:, 0] > 0]


def coverage(evaluation: Evaluation, axes: Axes | None = None) -> Axes:
    """Draw the share of real targets in the central interval, against its level.

    Calibrated intervals follow the diagonal, and narrow ones fall below it.

    >>> p = linlap.Prediction(torch.zeros(99), torch.randn(8, 99), linlap.likelihoods.Gaussian(1.0))
    >>> coverage(linlap.metrics.score(p, torch.randn(99))).get_xlabel()
    'level'
    """
    if "coverage" not in evaluation.linlap:
        raise ValueError("Coverage against level needs an evaluation of real targets or counts.")
    axes = _axes(axes, "Coverage of intervals", "level", "share of targets covered")
    axes.plot([0, 1], [0, 1], ":", color="black", linewidth=1)
    levels = [step / LEVELS for step in range(1, LEVELS)]
    for column, sums in evaluation.by_example.items():
        shares = sums["binned level"].sum(0).cumsum(0)[:-1] / sums["count"].sum()
        detail = f"{getattr(evaluation, column)['coverage']:.3f} at 0.9"
        axes.plot(levels, shares, marker=".", **_style(column, detail))
    return _with_legend(axes)


def error_against_deviation(evaluation: Evaluation, axes: Axes | None = None) -> Axes:
    """Draw the RMSE of each tenth of the examples, ranked by their predicted deviation.

    A model that knows where it errs follows the diagonal. The deviation includes the noise.

    >>> p = linlap.Prediction(torch.zeros(99), torch.randn(8, 99), linlap.likelihoods.Gaussian(1.0))
    >>> error_against_deviation(linlap.metrics.score(p, torch.randn(99))).get_ylabel()
    'RMSE'
    """
    if "rmse" not in evaluation.linlap:
        raise ValueError("Error against deviation needs an evaluation of real targets or counts.")
    axes = _axes(axes, "Error against predicted deviation", "predicted deviation", "RMSE")
    for column, sums in evaluation.by_example.items():
        table = torch.stack([sums[name] for name in ("variance", "rmse", "count")], 1)
        table = table[table[:, 2] > 0]
        ranked = table[(table[:, 0] / table[:, 2]).argsort(stable=True)]
        totals = torch.stack([part.sum(0) for part in ranked.tensor_split(_GROUPS) if len(part)])
        deviation, error = (totals[:, :2] / totals[:, 2:]).sqrt().T
        axes.plot(deviation, error, marker=".", **_STYLES[column])
    axes.axline((0, 0), slope=1, linestyle=":", color="black", linewidth=1)
    return _with_legend(axes)


def joint_scores(evaluation: Evaluation, axes: Axes | None = None, views: bool = False) -> Axes:
    """Draw the joint log-likelihood against kappa, over exact repeats or over views."""
    prefix, title = ("views_ll_", "different views") if views else ("joint_ll_", "exact repeats")
    axes = _axes(axes, f"Joint score, {title}", "kappa", "joint log-likelihood")
    for column in ("plain", *["scaled"] * bool(evaluation.scaled), "linlap", "control"):
        scores = {
            int(k.removeprefix(prefix)): v
            for k, v in getattr(evaluation, column).items()
            if k.startswith(prefix)
        }
        errors = [score.error for score in scores.values()]
        axes.errorbar(list(scores), list(scores.values()), errors, marker=".", **_STYLES[column])
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    return _with_legend(axes)


def tuning(history: Sequence[Any], axes: Axes | None = None) -> Axes:
    """Draw `posterior.history`. The evidence is at its peak where the two curves meet."""
    axes = _axes(axes, "Tuning by the evidence", "round", "")
    rounds = range(1, len(history) + 1)
    gammas, errors = zip(
        *((r.effective_dimension, r.effective_dimension_error) for r in history), strict=True
    )
    axes.errorbar(rounds, gammas, errors, marker=".", color="#0072b2", label="effective dimension")
    if history[-1].mode_norm is not None:
        norms = [entry.mode_norm for entry in history]
        axes.plot(
            rounds, norms, marker=".", color="#d55e00", label="precision x squared norm of the mode"
        )
    axes.set_xticks(rounds)
    if not isinstance(history[-1].prior_precision, dict):
        labels = [
            f"{number}\n{entry.prior_precision:.3g}" for number, entry in enumerate(history, 1)
        ]
        axes.set(xticklabels=labels, xlabel="round, and its prior precision")
    axes.set_ylim(bottom=0)
    return _with_legend(axes)


def risk_coverage(evaluation: Evaluation, axes: Axes | None = None) -> Axes:
    """Draw the error rate among the most confident examples."""
    axes = _axes(axes, "Risk against coverage", "share of examples answered", "error rate")
    for column, (coverage, risk) in robustness.risk_coverage(evaluation).items():
        detail = f"area {risk.nanmean():.4f}"
        axes.plot(coverage, risk, **_style(column, detail))
    return _with_legend(axes)


def roc(detections: Mapping[str, robustness.Detection], axes: Axes | None = None) -> Axes:
    """Draw the result of `robustness.out_of_distribution`."""
    axes = _axes(axes, "Out-of-distribution detection", "familiar flagged", "unfamiliar flagged")
    for name, found in detections.items():
        detail = f"{found.auroc:.3f}"
        axes.plot(found.false_positive_rate, found.true_positive_rate, **_style(name, detail))
    axes.legend(frameon=False, title="AUROC", fontsize="small", loc="lower right")
    return axes


def nll_under_shift(
    shifted: Mapping[str, Mapping[float, Evaluation]], kind: str, axes: Axes | None = None
) -> Axes:
    """Draw the "noise" or the "blur" part of the result of `robustness.under_shift`."""
    axes = _axes(axes, f"NLL under {kind}", _SHIFT_UNITS[kind], "NLL")
    for column in ("plain", *["scaled"] * bool(shifted[kind][0].scaled), "linlap"):
        scores = [getattr(evaluation, column)["nll"] for evaluation in shifted[kind].values()]
        axes.errorbar(
            list(shifted[kind]), scores, [s.error for s in scores], marker=".", **_STYLES[column]
        )
    return _with_legend(axes)
