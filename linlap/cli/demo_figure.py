"""The demo's picture: some inputs of each kind, over bars for linlap and the free alternatives."""

from collections.abc import Mapping
from typing import NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from linlap.cli.novelty import FREE
from linlap.likelihoods.decisions import FALSE_ALARMS
from linlap.metrics import Evaluation
from linlap.robustness import Detection

_GREY, _BLUE = "#888888", "#0072b2"


class Panel(NamedTuple):
    title: str
    images: Tensor
    measure: str
    values: dict[str, float]
    form: str  # of the values


def losses(title: str, images: Tensor, before: Evaluation, after: Evaluation) -> Panel:
    columns = {
        "plain network": before.plain,
        "linlap, with no labels": before.linlap,
        "temperature scaling, with labels": after.scaled,
        "linlap, with labels": after.linlap,
    }
    values = {name: float(scores["nll"]) for name, scores in columns.items()}
    return Panel(title, images, "NLL (lower is better)", values, "{:.2f}")


def found(title: str, images: Tensor, detections: Mapping[str, Detection]) -> Panel:
    names = FREE | {"unfamiliar": "linlap"}
    values = {text.removeprefix("the "): detections[name].flagged() for name, text in names.items()}
    return Panel(title, images, f"Found, at {FALSE_ALARMS:.0%} false alarms", values, "{:.0%}")


def draw(*panels: Panel) -> Figure:
    figure = Figure(figsize=(12, 4.9))
    figure.set_layout_engine("constrained", w_pad=0.06, h_pad=0.06)
    columns = figure.add_gridspec(1, len(panels), wspace=0.08)
    for number, panel in enumerate(panels):
        column = figure.add_subfigure(columns[number])
        column.suptitle(panel.title, fontweight="bold", fontsize=15)
        grid = column.add_gridspec(3, 5, height_ratios=[1, 1, 3])
        for place, image in enumerate(panel.images[:: len(panel.images) // 10][:10]):
            axes = column.add_subplot(grid[divmod(place, 5)], xticks=[], yticks=[])
            axes.imshow(image[0].numpy(), cmap="gray_r", vmin=0, vmax=1)
        _bars(column.add_subplot(grid[2, :]), panel)
    return figure


def _bars(axes: Axes, panel: Panel) -> None:
    names, values = list(panel.values), list(panel.values.values())
    colours = [_BLUE if name.startswith("linlap") else _GREY for name in names]
    bars = axes.barh(range(len(names)), values, 0.42, color=colours)
    axes.bar_label(bars, fmt=panel.form, padding=4, fontsize=13, fontweight="bold")
    for place, name in enumerate(names):
        axes.text(0, place - 0.32, name, fontsize=12)
    axes.set(xlim=(0, 1.2 * max(values)), ylim=(len(names) - 0.7, -0.7))
    axes.set_title(panel.measure, loc="left", fontsize=12, fontstyle="italic", pad=8)
    axes.set_axis_off()
