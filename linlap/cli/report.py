"""An evaluation as one HTML page that needs no other file."""

import base64
import io
from pathlib import Path
from typing import Any

import jinja2
import torch
from matplotlib.axes import Axes
from torch import Tensor

from linlap import Posterior, plots, robustness
from linlap.cli import novelty
from linlap.files import storage
from linlap.laplace.posterior import predictive_of
from linlap.metrics import Evaluation
from linlap.metrics.evaluation import legend

_PAGE = jinja2.Environment(autoescape=True).from_string("""<!doctype html>
<html lang="en"><head><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>linlap: {{ title }}</title>
<style>
body { font: 16px/1.5 system-ui, sans-serif; max-width: 64rem; margin: 2rem auto; padding: 0 1rem }
h1, p { overflow-wrap: anywhere }
.table { overflow-x: auto; margin-bottom: 1rem }
table { border-spacing: 0; font-variant-numeric: tabular-nums }
td, th { padding: .15rem .6rem; text-align: right; border-bottom: 1px solid #ddd }
td { white-space: nowrap }
tr > :first-child { position: sticky; left: 0; background: white; padding-left: 0; min-width: 7rem;
  text-align: left; white-space: normal }
img { width: 29rem; max-width: 100% }
small { color: #555 }
@media (max-width: 40rem) {
  h1 { font-size: 1.5rem } table { font-size: .875rem } small { display: block } }
</style></head><body><h1>{{ title }}</h1>
{% for section in sections %}<h2>{{ section.heading }}</h2>
{% for text in section.texts %}<p>{{ text | replace("+-", "±") }}</p>{% endfor %}
{% if section.rows %}
<div class="table" tabindex="0" role="region" aria-label="{{ section.heading }}">
<table>{% for row in section.rows %}{% set tag = "th" if loop.first else "td" %}
<tr>{% for cell in row %}{% set value, _, error = cell.partition(" +- ") %}
<{{ tag }}>{{ value }}{% if error %} <small>± {{ error }}</small>{% endif %}</{{ tag }}>
{% endfor %}</tr>
{% endfor %}</table></div>{% endif %}
{% for name, picture in section.pictures %}
<img alt="{{ name }}" src="data:image/png;base64,{{ picture }}">
{% endfor %}{% endfor %}</body></html>
""")
Section = dict[str, Any]


def write_report(
    path: Path,
    title: str,
    posterior: Posterior,
    evaluation: Evaluation,
    sample: tuple[Tensor, Tensor | None],
    unfamiliar: Tensor | None,
) -> None:
    """Write the page. The sections that need more predictions are computed on `sample`."""
    (inputs, targets), verdicts, sections = sample, [evaluation.verdict], [_scores(evaluation)]
    if unfamiliar is not None:
        # The nearest neighbours need features, which only a calibrated posterior keeps by itself.
        predict = torch.no_grad()(predictive_of(posterior).with_features(inputs).predict)
        found = robustness.out_of_distribution(predict(inputs), predict(unfamiliar))
        verdicts.append(novelty.verdict(found))
        text = (
            f"{len(inputs):,} familiar and {len(unfamiliar):,} unfamiliar inputs. The AUROC is the "
            "chance that an unfamiliar input ranks above a familiar one."
        )
        sections.append(
            _section("Unfamiliar inputs", [text], novelty.rows(found), [plots.roc(found)])
        )
    if "accuracy" in evaluation.linlap and inputs.ndim == 4 and targets is not None:
        sections.append(_shifts(posterior, inputs, targets))
    sections = [
        _section("Verdict", verdicts, [], []),
        *sections,
        _section("The fit", [repr(posterior)], [], [plots.tuning(posterior.history)]),
    ]
    with storage.replacing(path) as scratch:
        scratch.write_text(_PAGE.render(title=title, sections=sections), encoding="utf-8")


def _scores(evaluation: Evaluation) -> Section:
    figures = []
    if "accuracy" in evaluation.linlap:
        figures += [plots.reliability(evaluation), plots.risk_coverage(evaluation)]
    if "coverage" in evaluation.linlap:
        figures += [plots.coverage(evaluation), plots.error_against_deviation(evaluation)]
    figures.append(plots.joint_scores(evaluation))
    if "views_ll_2" in evaluation.linlap:
        figures.append(plots.joint_scores(evaluation, views=True))
    text = "A ± is one standard error. Lower is better for NLL, Brier score, ECE and RMSE."
    return _section("Scores", [f"{text} {legend(evaluation)}"], evaluation.rows(), figures)


def _shifts(posterior: Posterior, images: Tensor, targets: Tensor) -> Section:
    calibration = predictive_of(posterior).calibration
    temperature = calibration.plain_temperature if calibration else None
    shifted = robustness.under_shift(
        posterior.predict, images, targets, plain_temperature=temperature
    )
    rows = [["NLL", "plain network", "linlap", *["temperature scaling"] * bool(temperature)]]
    for kind, levels in shifted.items():
        for level, result in levels.items():
            columns = filter(None, (result.plain, result.linlap, result.scaled))
            rows.append([f"{kind} {level:g}", *(str(scores["nll"]) for scores in columns)])
    figures = [plots.nll_under_shift(shifted, kind) for kind in shifted]
    return _section("Noise and blur", [f"On {len(images):,} images."], rows, figures)


def _section(heading: str, texts: list[str], rows: list[list[str]], figures: list[Axes]) -> Section:
    pictures = []
    for axes in figures:
        buffer = io.BytesIO()
        axes.figure.figure.savefig(buffer, format="png", dpi=130, metadata={"Software": None})
        pictures.append((axes.get_title(), base64.b64encode(buffer.getvalue()).decode()))
    return {"heading": heading, "texts": texts, "rows": rows, "pictures": pictures}
