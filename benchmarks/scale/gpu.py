"""Run the device tests and the benchmarks that need a GPU, and print their table for the docs.

    python -m benchmarks.scale.gpu
    python -m benchmarks.scale.gpu --device cpu --tiny --no-tests

It needs the checkout and linlap's dependencies, and downloads nothing. ResNet-20 is timed on
synthetic images, which are not scored. With --data it is timed and scored on CIFAR-100.
Each fit has a time limit, which together come to six and a half minutes.
"""

import argparse
import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import linlap
from linlap import models

ROOT = Path(__file__).resolve().parents[2]

parser = argparse.ArgumentParser(
    description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
)
parser.add_argument("--data", type=Path, help="CIFAR-100's folder; torchvision fills an empty one")
parser.add_argument("--checkpoint", default=ROOT / "checkpoints/resnet20-cifar100.safetensors")
parser.add_argument("--device", default="cuda")
parser.add_argument("--tiny", action="store_true", help="a few examples, to try the script")
parser.add_argument("--no-tests", action="store_true", help="run only the benchmarks")
args = parser.parse_args()
device = torch.device(args.device)
cuda = device.type == "cuda"
if cuda and not torch.cuda.is_available():
    parser.error("torch finds no CUDA device. To try the script, give --device cpu --tiny.")
if args.data and not args.data.is_dir():
    parser.error(f"There is no folder {args.data}. Leave --data out to time synthetic images.")

# CIFAR-100's splits, and a Gaussian process whose matrix no GPU holds.
N_TRAIN, N_TEST, N_POINTS, N_SAMPLES = (
    (12, 12, 200, 2) if args.tiny else (50_000, 10_000, 200_000, 32)
)


def row(
    title: str, describe: Callable[[Any], str], job: Callable, *given: Any, **options: Any
) -> Any:
    if cuda:
        torch.cuda.reset_peak_memory_stats(device)
    start = time.perf_counter()
    result = job(*given, **options)
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    seconds = time.perf_counter() - start
    peak = f"{torch.cuda.max_memory_allocated(device) / 2**30:.1f}" if cuda else ""
    print(f"| {title} | {seconds:.1f} | {peak} | {describe(result)} |", flush=True)
    return result


def scores(result: linlap.metrics.Evaluation) -> str:
    names = ("nll", "ece", "joint_ll_5", "views_ll_5")
    shown = [key for key in names if key in result.plain]
    return ", ".join(f"{key} {result.plain[key]:.3f} to {result.linlap[key]:.3f}" for key in shown)


def fit_and_evaluate(
    title: str,
    model: torch.nn.Module,
    train: tuple[Tensor, Tensor],
    test: tuple[Tensor, Tensor],
    minutes: float,
    views: Any,
    describe: Callable[[Any], str] = scores,
) -> None:
    options = {"n_samples": N_SAMPLES, "max_minutes": minutes, "progress": False}
    if args.tiny:
        options["weights"] = "last_layer"
    posterior = row(f"{title}, `fit`", repr, linlap.fit, model, train, "classification", **options)
    job = linlap.evaluate
    row(f"{title}, `evaluate`", describe, job, posterior, test, views=views, progress=False)


@torch.no_grad()
def synthetic(model: torch.nn.Module, count: int) -> tuple[Tensor, Tensor]:
    """Return noise in CIFAR's shape, with the model's own labels, as if it were trained on them."""
    x = torch.randn(count, 3, 32, 32)
    return x, torch.cat([model(batch.to(device)).argmax(1).cpu() for batch in x.split(500)])


name = torch.cuda.get_device_name(device) if cuda else device
print(f"| {name}, torch {torch.__version__}{', tiny' * args.tiny} | Seconds | Peak GiB | Result |")
print("|---|---|---|---|")
status = 0
if not args.no_tests:
    plain = ["-q", "-o", "addopts=", "--import-mode=importlib", "tests/devices/test_calls.py"]
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    tests = row(
        "The device tests",
        lambda done: done.stdout.strip().rpartition("\n")[2],
        subprocess.run,
        [sys.executable, "-m", "pytest", *plain],
        cwd=ROOT,
        env=os.environ | {"PYTHONPATH": paths},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    if status := tests.returncode:
        print(tests.stdout, file=sys.stderr)

torch.manual_seed(0)
train, test = ((x[:N_TRAIN], y[:N_TRAIN]) for x, y in models.digits_data())
model = models.digits_resnet(trained=True).to(device)
fit_and_evaluate("Digits ResNet", model, train, test, minutes=0.5, views=None)

model = linlap.load_checkpoint(models.resnet20(), args.checkpoint).to(device).eval()
if args.data:
    train = models.cifar_data(args.data, "train", N_TRAIN)
    test = models.cifar_data(args.data, "test", N_TEST)
    title, describe = "ResNet-20, CIFAR-100", scores
else:
    train, test = synthetic(model, N_TRAIN), synthetic(model, N_TEST)
    title, describe = "ResNet-20, synthetic images", lambda _: "timed only"
views = linlap.shifts.mirrored_views
fit_and_evaluate(title, model, train, test, minutes=4, views=views, describe=describe)

x = torch.randn(N_POINTS, 8, device=device)
y = x[:, 0].sin() + x[:, 1] * x[:, 2].tanh() + 0.1 * torch.randn_like(x[:, 0])
kernel = linlap.kernels.Matern32()
row("`gp.fit`, synthetic", repr, linlap.gp.fit, kernel, x, y, max_minutes=2, progress=False)
sys.exit(status)
