"""The whole job on an embedded network and scikit-learn's digits."""

import textwrap
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from sklearn.datasets import load_sample_images
from torch import Tensor
from torch.nn import functional as F

import linlap
from linlap import Prediction, models, shifts
from linlap.calibration import tuning
from linlap.files import storage
from linlap.likelihoods.decisions import ERROR, FALSE_ALARMS
from linlap.metrics import Evaluation
from linlap.metrics.evaluation import WIDTH, format_table

CLEAN, SHIFTED = "Clean images", "Shifted images (one pixel down)"
PHOTOGRAPHS, AGAIN = "Patches of photographs", "Shifted images, calibrated on shifted ones"
_ROWS = {
    "nll": "NLL",
    "wrong": "wrong, if all are answered",
    "accepted": "answered",
    "accepted_error": "wrong among the answered",
    "unfamiliar": "flagged as unfamiliar",
}
_PROTOCOL = (
    f"After calibrating on {{held}} other images. The thresholds aim at {ERROR:.0%} wrong answers "
    f"at most, and {FALSE_ALARMS:.0%} false alarms on average, for inputs like those images. The "
    "plain network gets a tuned temperature and the same tests, on its top probability and entropy."
    " With so few images, tuning changes little and the rates stray by a few points."
)
_SUMMARY = (
    "linlap flags {photographs[linlap]:.0%} of the photographs and {alarms[linlap]:.0%} of the "
    "clean digits; the plain network flags {photographs[plain]:.0%} and {alarms[plain]:.0%}. A "
    "shift voids the guarantee: {void[linlap]:.0%} of linlap's answers are then wrong. Calibrated "
    "again, it answers {share[linlap]:.0%} of the shifted digits with {error[linlap]:.1%} wrong, "
    "and the plain network {share[plain]:.0%} with {error[plain]:.1%} wrong."
)
_GREY, _BLUE, _PALE = "#777777", "#0072b2", "#c8c8c8"
Decisions = dict[str, dict[str, float]]  # by the row's name, and then "plain" or "linlap"


@dataclass(frozen=True)
class Demo:
    """The scores before calibration and the decisions after it, each by the inputs' title."""

    posterior: linlap.Posterior
    scores: dict[str, Evaluation]
    decisions: dict[str, Decisions]
    n_held_out: int

    def to_dict(self) -> dict[str, Any]:
        found = {
            title: scores.to_dict() | {"calibrated": self.decisions[title]}
            for title, scores in self.scores.items()
        }
        found[CLEAN]["photographs"] = self.decisions[PHOTOGRAPHS]
        found[SHIFTED]["calibrated_again"] = self.decisions[AGAIN]
        return found

    def __str__(self) -> str:
        rows = [["", "plain network", "linlap"]]
        for title, decisions in self.decisions.items():
            rows.append([title, "", ""])
            for name, pair in decisions.items():
                cells = (format(x, ".3f" if name == "nll" else ".1%") for x in pair.values())
                rows.append([f"  {_ROWS[name]}", *cells])
        summary = _SUMMARY.format(
            photographs=self.decisions[PHOTOGRAPHS]["unfamiliar"],
            alarms=self.decisions[CLEAN]["unfamiliar"],
            void=self.decisions[SHIFTED]["accepted_error"],
            share=self.decisions[AGAIN]["accepted"],
            error=self.decisions[AGAIN]["accepted_error"],
        )
        parts = [
            f"{self.posterior}\nLower NLL, Brier and ECE are better.",
            *(f"{title}, before calibrating\n{scores}" for title, scores in self.scores.items()),
            textwrap.fill(_PROTOCOL.format(held=self.n_held_out), WIDTH),
            format_table(rows),
            textwrap.fill(summary, WIDTH),
        ]
        return "\n\n".join(parts)


def run_demo(figure_path: Path, progress: bool) -> Demo:
    train, (x, y) = models.digits_data()
    # The guarantees need two halves that are alike, and the digits do not come shuffled.
    held, new = torch.randperm(len(y), generator=torch.Generator().manual_seed(0)).chunk(2)
    moved = shifts.translate(x, 1, 0)
    inputs = {CLEAN: x[new], PHOTOGRAPHS: _photographs(), SHIFTED: moved[new]}

    model = models.digits_resnet(trained=True)
    posterior = linlap.fit(model, train, "classification", progress=progress)
    scores = {
        title: linlap.evaluate(posterior, (inputs[title], y[new]), views=_views, progress=progress)
        for title in (CLEAN, SHIFTED)
    }

    decide = _calibrated(posterior, x[held], y[held], progress)
    decisions = {
        title: decide(images, y[new] if title in scores else None)
        for title, images in inputs.items()
    }
    decisions[AGAIN] = _calibrated(posterior, moved[held], y[held], progress)(moved[new], y[new])

    with storage.replacing(figure_path) as scratch:
        _figure(inputs, decisions).savefig(scratch, dpi=100, format=figure_path.suffix[1:] or "png")
    return Demo(posterior, scores, decisions, len(held))


def _views(batch: Tensor) -> list[Tensor]:
    # Moving by a pixel, the usual view, is more than an 8 x 8 digit and this network can bear.
    return [shifts.blur(batch, sigma) * gain for sigma in (0, 0.35, 0.45) for gain in (0.9, 1, 1.1)]


def _photographs() -> Tensor:
    """Cut scikit-learn's two photographs into grey patches of a digit's size and range."""
    grey = torch.stack([torch.tensor(photo) / 255 for photo in load_sample_images().images]).mean(3)
    return F.unfold(F.avg_pool2d(grey[:, None], 4), 8, stride=8).mT.reshape(-1, 1, 8, 8)


def _calibrated(
    posterior: linlap.Posterior, x: Tensor, y: Tensor, progress: bool
) -> Callable[[Tensor, Tensor | None], Decisions]:
    """Calibrate the posterior and the plain network alike, and return what scores them both."""
    with warnings.catch_warnings():
        # Its remedy is more data, which the demo lacks. `_PROTOCOL` tells the reader instead.
        warnings.filterwarnings("ignore", "The held-out labels tell too little")
        posterior.calibrate((x, y), progress=progress)
        plain = tuning.calibrate([(posterior.predict(x).plain(), y)])

    def decide(images: Tensor, labels: Tensor | None) -> Decisions:
        prediction = posterior.predict(images)
        theirs, ours = (_rates(p, labels) for p in (plain.of(prediction.plain()), prediction))
        return {name: {"plain": theirs[name], "linlap": ours[name]} for name in ours}

    return decide


def _rates(prediction: Prediction, labels: Tensor | None) -> dict[str, float]:
    values = {}
    if labels is not None:
        wrong, accepted = prediction.probs.argmax(1) != labels, prediction.accepted()
        values = {
            "nll": -prediction.log_prob(labels),
            "wrong": wrong,
            "accepted": accepted,
            "accepted_error": wrong[accepted],
        }
    values["unfamiliar"] = prediction.unfamiliar()
    return {name: float(x.sum()) / max(len(x), 1) for name, x in values.items()}


def _figure(inputs: dict[str, Tensor], decisions: dict[str, Decisions]) -> Figure:
    figure = Figure(figsize=(12, 4.4))
    figure.set_layout_engine("constrained", w_pad=0.06, h_pad=0.06)
    titles = "Ordinary digits", "Patches of photographs", "Digits moved down a pixel"
    charts = []
    columns = figure.add_gridspec(1, len(titles), wspace=0.08)
    for number, (title, images) in enumerate(zip(titles, inputs.values(), strict=True)):
        column = figure.add_subfigure(columns[number])
        column.suptitle(title, fontweight="bold", fontsize=15)
        grid = column.add_gridspec(3, 5, height_ratios=[1, 1, 2.1])
        for place, image in enumerate(images[:: len(images) // 10][:10]):
            axes = column.add_subplot(grid[divmod(place, 5)], xticks=[], yticks=[])
            axes.imshow(image[0].numpy(), cmap="gray_r", vmin=0, vmax=1)
        charts.append(column.add_subplot(grid[2, :]))

    names = {"plain": "plain network", "linlap": "linlap"}
    alarms, found = (
        {names[side]: share for side, share in decisions[title]["unfamiliar"].items()}
        for title in (CLEAN, PHOTOGRAPHS)
    )
    _bars(charts[0], "Flagged as unfamiliar (lower is better)", alarms)
    _bars(charts[1], "Flagged as unfamiliar (higher is better)", found)
    again = decisions[AGAIN]
    errors = {"plain network, answering all": again["wrong"]["plain"]} | {
        f"{names[side]}, answering {again['accepted'][side]:.0%}": share
        for side, share in again["accepted_error"].items()
    }
    _bars(charts[2], "Wrong answers, after calibrating again", errors)
    return figure


def _bars(axes: Axes, title: str, shares: dict[str, float]) -> None:
    colours = [_PALE, _GREY, _BLUE][-len(shares) :]
    bars = axes.barh(range(len(shares)), list(shares.values()), 0.42, color=colours)
    axes.bar_label(bars, fmt="{:.1%}", padding=4, fontsize=13, fontweight="bold")
    for place, name in enumerate(shares):
        axes.text(0, place - 0.32, name, fontsize=12)
    axes.set(xlim=(0, 1.2), ylim=(2.3, -0.7))
    axes.set_title(title, loc="left", fontsize=12, fontstyle="italic", pad=8)
    axes.set_axis_off()
