"""Every benchmark runs to its end at a tiny size, as the docs start it."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.torch import save_file

from linlap import models

ROOT = Path(__file__).parents[2]
TINY = "--classes 10 --model resnet8 --checkpoint resnet8.safetensors"
STORED = f"{TINY} --scored 800"
# Commands, each with something that it must print. Those of one dict read each other's files.
RUNS = [
    {
        f"cifar.fit_cost {TINY} --limit 8 --max-passes 2 --out p --peer": "laplace-torch's",
        f"cifar.comparison {STORED} --posterior p --train-limit 24 --objectives nll "
        "--methods linlap last-layer kfac ella --members resnet8.safetensors": "ensemble, nll",
        f"cifar.compression {STORED} --posterior p --train-limit 32 --batch 2": "directions=4",
        "cifar.decisions --classes 10 --scored 800 --splits 1": "Worst class",
        f"cifar.unfamiliar {STORED}": "| MNIST |",
    },
    {"cifar.unfamiliar --zoo data": "| Mean |"},
    {f"cifar.costs {TINY} --images 20": "of a new fit"},
    {"cifar.fast_path --limit 4": "times faster"},
    {f"cifar.last_layer {TINY} --limit 40": "plain network"},
    {"ct.dense --size 8 --steps 20": "median error"},
    {"ct.dropout --size 16 --steps 5 --samples 2 --rates 0.1": "best floor"},
    {"gp.infinite_width --sizes 100": "GiB"},
    {"gp.large --size 1200 --samples 2 --minutes 0.02": "SVGP"},
    {"gp.thompson --start 600 --batch 2 --rounds 1 --seeds 2 --seconds 0.2": "random"},
    {"gp.uci --rows 1100 --samples 2 --seconds 1": "svgp"},
    {"predictions.conformal --splits 1": "keggdirected | MAPIE"},
    {"predictions.evidence accuracy --share 0.1": "Gaussian process, elevators, cg"},
    {"predictions.evidence ranking --share 0.1 --sets protein": "digits: rank correlation"},
    {"predictions.extrapolation --sets protein --seeds 1": "Flagged beyond"},
    {"predictions.heads --train 16 --inputs 24 --scored 8": "MLP, 60 epochs"},
    {"predictions.wrong_labels --images 50": "cnn: training loss"},
    {"predictions.zoo --share 0.2": "| pol |"},
    {
        "scale.fine_tuned --epochs 1 --images 200 --deep-images 2 --deep-samples 2 "
        "--test-images 8": "all weights"
    },
    {"scale.gpu --device cpu --tiny --no-tests": "`gp.fit`"},
    {"scale.imagenet_cost --samples 2 --images 2": "projected for 8 GPU"},
    {"scale.many_processes --size 100": "the variances differ"},
    {"scale.scaling --size 50": "time x"},
    {"scale.serving --images 20 --anchors 10 --directions 1 --batch 2": "posterior.predict"},
    {f"solvers.ablations {TINY} --points 100 --images 4 --width 8": "| Factored rows |"},
    {"solvers.accuracy": "exact, g"},
    {"solvers.autoencoder --images 20": "variance over the dense one"},
    {"solvers.shortcuts --models MLP": "| The order checked once |"},
]
PEERS = "curvlinops", "gpytorch", "laplace", "mapie"
TORCHRUN = "-m torch.distributed.run --nproc-per-node=2 --local-addr=127.0.0.1 --rdzv-backend=c10d"
TORCHRUN += " --rdzv-endpoint=127.0.0.1:0"


def test_every_benchmark_has_a_run():
    folder = ROOT / "benchmarks"
    programs = (
        path for path in folder.rglob("*.py") if "-m benchmarks." in path.read_text("utf-8")
    )
    names = {".".join(path.relative_to(folder).with_suffix("").parts) for path in programs}
    assert names == {command.split()[0] for commands in RUNS for command in commands}


@pytest.mark.slow
@pytest.mark.parametrize("commands", RUNS, ids=lambda commands: next(iter(commands)).split()[0])
def test_a_benchmark_runs(commands, benchmark_data, tmp_path):
    (tmp_path / "data").symlink_to(benchmark_data)
    (tmp_path / "checkpoints").symlink_to(ROOT / "checkpoints")
    save_file(models.resnet8(10).state_dict(), tmp_path / "resnet8.safetensors")
    for command, expected in commands.items():
        launcher = TORCHRUN if "many_processes" in command else ""
        done = subprocess.run(
            [sys.executable, *f"{launcher} -m benchmarks.{command}".split()],
            cwd=tmp_path,
            env=os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"},
            capture_output=True,
            text=True,
        )
        if any(f"No module named '{name}'" in done.stderr for name in PEERS):
            pytest.skip("needs the `bench` extra")
        assert done.returncode == 0, done.stderr[-3000:]
        assert expected in done.stdout, done.stdout
