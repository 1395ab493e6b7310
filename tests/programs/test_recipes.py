"""Every recipe runs as written, at a small size, and on public calls alone."""

import ast
import re
import runpy
import shlex
import sys
import warnings
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
# A command, and something that it must print or a file that it must write.
QUICK = {
    "cifar100.py --data cifar --train-limit 2 --test-limit 6 --samples 2": "joint LL",
    "cifar100.py --data cifar --test-limit 6": "compressed",
    "regression_1d.py": "regression.png",
    "train_cifar.py --data cifar --model resnet8 --epochs 1 --out w.safetensors": "w.safetensors",
    "train_digits.py --epochs 1 --out w.safetensors": "w.safetensors",
    "suspect_images.py --size 200": "suspects.png",
    "gp_large.py --size 200 --samples 4": "rmse",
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
}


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


@pytest.mark.parametrize("path", sorted(ROOT.glob("recipes/**/*.py")), ids=lambda path: path.name)
def test_a_recipe_imports_no_benchmark_and_nothing_private(path):
    listed = re.findall(r"^::: (linlap[\w.]*)", (ROOT / "docs/reference.md").read_text(), re.M)
    public = {".".join(name.split(".")[:n]) for name in listed for n in (1, 2)}
    modules = set()
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            modules |= {getattr(node, "module", alias.name) for alias in node.names}
    assert {name for name in modules if name.startswith(("linlap", "benchmarks"))} <= public
