"""Every Python example in the docs runs as written."""

import re
import runpy
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

ROOT = Path(__file__).parents[2]


def blocks(page):
    return re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.S)


# A page's examples each stand alone.
EXAMPLES = {
    f"{page.name} {number}": code
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    for number, code in enumerate(blocks(page))
}
TUTORIALS = ROOT / "docs/tutorials"


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_prints_finite_results(name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec(compile(EXAMPLES[name], name, "exec"), {})
    printed = capsys.readouterr().out
    assert re.search(r"\d", printed)
    assert not re.search(r"\b(nan|inf)\b", printed)


def share(flags):
    return float(flags.float().mean())


def classifier_claims(run):
    assert run.posterior.converged
    assert share(run.wrong[run.prediction.accepted(error=0.05)]) < min(0.05, share(run.wrong))
    assert share(run.prediction.unfamiliar()) < 0.1
    assert share(run.strange.unfamiliar()) > 0.2 + share(run.strange.plain().entropy > run.limit)
    assert share(run.strange.accepted()) > 0.2
    areas = {name: found.auroc for name, found in run.detections.items()}
    assert areas["plain"] < areas["unfamiliar"] == pytest.approx(areas["neighbour"], abs=0.02)
    assert run.result.linlap["nll"] == pytest.approx(run.result.scaled["nll"], rel=0.1)
    assert run.answered["digits"] > 0.85 and run.answered["photographs"] < 0.4


def fine_tuned_claims(run):
    plain, last, block, whole = run.scores.values()
    assert all(abs(row["nll"] - plain["nll"]) < plain["nll"].error for row in (last, block, whole))
    assert plain["auroc"] + 0.05 < last["auroc"] < min(block["auroc"], whole["auroc"])
    assert run.found["mutual information"].auroc < whole["auroc"]
    assert run.costs["file, kB"].is_monotonic_increasing


def regression_claims(run):
    ours, plain = run.result.linlap["coverage"], run.result.plain["coverage"]
    assert plain < ours and abs(ours - 0.9) < 2 * ours.error
    assert run.covered.mean() > 0.85
    usual, unit, mixed = run.flagged["unfamiliar"]
    assert usual < mixed < 0.5 and unit > 0.95


def gaussian_process_claims(run):
    assert run.posterior.noise_std == pytest.approx(0.15, rel=0.25)
    among, gap, beyond = run.before.variance[[40, 110, 240]].sqrt()
    assert 5 * among < min(gap, beyond)
    assert all(4 < x < 7 or x > 10 for x in run.x_new)
    assert run.errors[1] < run.errors[0] / 2
    assert (
        abs(run.scores["coverage"] - 0.9) < 0.05
        and abs(run.line_rmse - run.scores["rmse"]) < run.scores["rmse"].error
    )


CLAIMS = {
    "classifier.md": classifier_claims,
    "fine-tuned.md": fine_tuned_claims,
    "regression.md": regression_claims,
    "gaussian-process.md": gaussian_process_claims,
}


@pytest.mark.parametrize("name", sorted(page.name for page in TUTORIALS.glob("*.md")))
def test_a_tutorial_makes_its_pictures_and_bears_out_its_words(name, tmp_path):
    page = Path(shutil.copy(TUTORIALS / name, tmp_path))
    run = runpy.run_path(str(TUTORIALS / "refresh.py"))["refresh"](page)
    text = page.read_text("utf-8")
    shown = set(re.findall(r"!\[.*?\]\((.*?)\)", text))
    assert shown and shown == {picture.name for picture in tmp_path.glob("*.png")}
    assert all((TUTORIALS / picture).is_file() for picture in shown)
    outputs, quoted = (
        re.findall(r"```text\n(.*?)```", version, re.S)
        for version in (text, (TUTORIALS / name).read_text("utf-8"))
    )
    assert len(outputs) == len(quoted)
    assert not re.search(r"\b(nan|inf)\b", "".join(outputs))
    CLAIMS[name](SimpleNamespace(**run))
