"""Every Python example in the docs, and every recipe at a small size, runs as written."""

import re
import runpy
import shlex
import shutil
import sys
import warnings
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image
from sklearn.datasets import load_digits, load_sample_images

ROOT = Path(__file__).parents[1]


def blocks(page):
    return re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.S)


# A page's examples each stand alone.
EXAMPLES = {
    f"{page.name} {number}": code
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    for number, code in enumerate(blocks(page))
}
TUTORIALS = ROOT / "docs/tutorials"
# A command, and something that it must print or a file that it must write.
QUICK = {
    "cifar100.py --data cifar --train-limit 4 --test-limit 6 --samples 2": "joint LL",
    "cifar100.py --data cifar --test-limit 6": "compressed",
    "regression_1d.py": "regression.png",
    "train_cifar.py --data cifar --model resnet8 --epochs 1 --out w.safetensors": "w.safetensors",
    "train_digits.py --epochs 1 --out w.safetensors": "w.safetensors",
    "suspect_images.py --size 200": "suspects.png",
    "gp_large.py --size 1000 --samples 4": "rmse",
    "gp_spectrum.py --size 200": "gp_spectrum.png",
    "ct.py --size 16 --widths 4 8 --steps 100 --samples 4": "ct.png",
    "infinite_width/phases.py --size 40 --grid 3 --depths 2 5 --out figure.png": "figure.png",
}
SLOW = {
    "resnet18_cifar100.py --data cifar --limit 128 --epochs 1 --samples 2 --passes 0.05": "NLL",
    "imagenet.py --data folders --samples 2 --workers 0 --dry-run": "the whole fit",
    "imagenet.py --data folders --samples 2 --workers 0 --passes 0.02": "joint LL",
    "timm_checkpoint.py --train folders/train --test folders/val --size 64 --samples 4": "NLL",
    "text_lora.py --epochs 1 --samples 4": "NLL",
    "language_model.py --sequences 4 --length 8 --held-out 2 --epochs 1 --samples 2": "AUROC",
    "text_topics.py --train 6 --test 4 --length 8 --epochs 1": "AUROC",
    "active_learning.py --seeds 2 --rounds 1": "active_learning.png",
    "infinite_width/accuracy.py": "mnist",
    "infinite_width/variance.py --out figure.png": "figure.png",
    "infinite_width/widths.py --widths 8 16 --steps 20 --out figure.png": "figure.png",
    "infinite_width/distance.py --size 200 --steps 20 --out figure.png": "figure.png",
    "infinite_width/comparison.py --sizes 100 --out figure.png": "figure.png",
}


@pytest.fixture
def clone(tmp_path, monkeypatch):
    """A scratch folder with the repository's weights, and stand-ins for the data sets."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "checkpoints").symlink_to(ROOT / "checkpoints")
    photos = load_sample_images().images
    crops = np.stack([photos[i % 2][2 * i : 2 * i + 32, 3 * i : 3 * i + 32] for i in range(128)])
    (tmp_path / "cifar").mkdir()
    digits = load_digits()
    for split, part in (("train", slice(1200)), ("test", slice(1200, 1700))):
        for name in ("mnist", "cifar10"):
            (tmp_path / "data" / name).mkdir(parents=True, exist_ok=True)
            np.savez(f"data/{name}/{split}.npz", x=digits.images[part], y=digits.target[part])
        np.savez(f"cifar/{split}.npz", x=crops, y=np.arange(128) % 2)
    for index, crop in enumerate(crops[:12]):
        folder = tmp_path / "folders" / ("train" if index < 6 else "val") / str(index % 2)
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(crop).save(folder / f"{index}.png")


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
    assert share(run.strange.unfamiliar()) > 2 * share(run.strange.plain().entropy > run.limit)
    assert share(run.strange.accepted()) > 0.5
    areas = [run.detections[name].auroc for name in ("plain", "linlap", "mutual information")]
    assert areas == sorted(areas)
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


@pytest.mark.parametrize(
    "command", [*QUICK, *(pytest.param(c, marks=pytest.mark.slow) for c in SLOW)]
)
def test_a_recipe_runs(command, clone, capsys, monkeypatch):
    script, *options = shlex.split(command)
    path = ROOT / "recipes" / script
    monkeypatch.setattr(sys, "argv", [str(path), *options])
    monkeypatch.syspath_prepend(path.parent)
    if command in SLOW:
        warnings.simplefilter("ignore")  # their fits are cut short
    runpy.run_path(str(path), run_name="__main__")
    expected = (QUICK | SLOW)[command]
    assert expected in capsys.readouterr().out or Path(expected).stat().st_size
