"""Which weights of a fine-tuned ResNet-18 to make uncertain: the cost and scores of each choice.

    python -m benchmarks.scale.fine_tuned

The fine-tuned weights and each finished row are kept under --out. Run it again to go on, and give
another --out for other options. The choices grow in size, so each one sets the peak memory anew.
"""

import argparse
import json
import time
from pathlib import Path

import timm
import torch
from safetensors.torch import save_file
from torch import nn
from torch.nn import functional as F

import linlap
from linlap import metrics, models, robustness
from linlap.files import storage
from linlap.metrics.evaluation import format_table

from benchmarks.timing import peak_gib, seconds_per_image

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", type=Path, default=Path("data/cifar10"))
parser.add_argument("--ood", type=Path, default=Path("data/cifar100"))
parser.add_argument("--out", type=Path, default=Path("out/fine_tuned"))
parser.add_argument("--pixels", type=int, default=32)
parser.add_argument("--epochs", type=int, default=3)
parser.add_argument("--images", type=int, default=2000, help="to fine-tune on, and to fit to")
parser.add_argument("--deep-images", type=int, default=500, help="of those, for the deeper fits")
parser.add_argument("--deep-samples", type=int, default=8, help="for the deeper fits")
parser.add_argument("--test-images", type=int, default=1000)
args = parser.parse_args()

x, y = models.cifar_data(args.data, "train", args.images, classes=10)
x_test, y_test = models.cifar_data(args.data, "test", args.test_images, classes=10)
unfamiliar = models.cifar_data(args.ood, "test", args.test_images // 2)[0]
x, x_test, unfamiliar = (
    F.interpolate(images, args.pixels, mode="bilinear") for images in (x, x_test, unfamiliar)
)


def fine_tune(model: nn.Module) -> None:
    optimiser = torch.optim.AdamW(model.parameters(), weight_decay=0.05, fused=True)
    batches = [part for _ in range(args.epochs) for part in torch.randperm(len(x)).split(50)]
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 3e-3, len(batches))
    for batch in batches:
        optimiser.zero_grad()
        F.cross_entropy(model(x[batch]), y[batch]).backward()
        optimiser.step()
        schedule.step()


def scores(found: linlap.Prediction, strange: linlap.Prediction, column: str) -> dict[str, str]:
    result = getattr(metrics.score(found, y_test), column)
    row = {name: str(result[name]) for name in ("accuracy", "nll", "ece", "joint_ll_5")}
    return row | {"AUROC": str(robustness.out_of_distribution(found, strange)[column].auroc)}


def measure(weights: str | list[str] | None, images: int, samples: int) -> dict[str, dict]:
    """Return this choice's row of the table, and the plain network's."""
    with torch.no_grad():
        forward = seconds_per_image(model, x_test[:256], [64])
    start = time.process_time()
    data = x[:images], y[:images]
    posterior = linlap.fit(model, data, "classification", weights=weights, n_samples=samples)
    fitted, peak = time.process_time(), peak_gib()
    found, strange = posterior.predict(x_test), posterior.predict(unfamiliar)
    each = (time.process_time() - fitted) / (len(x_test) + len(unfamiliar))
    print(posterior)
    costs = {
        "images": str(images),
        "samples": str(samples),
        "fit, s": f"{fitted - start:.0f}",
        "fit, passes": f"{(fitted - start) / images / forward:.1f}",
        "GiB": f"{peak:.1f}",
        "predict, passes": f"{each / forward:.1f}",
    }
    return {
        "own": costs | scores(found, strange, "linlap"),
        "plain": dict.fromkeys(costs, "") | scores(found, strange, "plain"),
    }


torch.manual_seed(0)
args.out.mkdir(parents=True, exist_ok=True)
checkpoint = args.out / "resnet18.safetensors"
model = timm.create_model("resnet18.a1_in1k", not checkpoint.exists(), num_classes=10)
if not checkpoint.exists():
    fine_tune(model)
    with storage.replacing(checkpoint) as scratch:
        save_file(model.state_dict(), scratch)
model = linlap.load_checkpoint(model, checkpoint).eval()

deep = args.deep_images, args.deep_samples
choices = {
    "last layer": ("last_layer", args.images, 32),
    "last layer, as few": ("last_layer", *deep),
    "last block": (["layer4.1.conv*", "fc"], *deep),
    "all weights": (None, *deep),
}
table = {}
for name, choice in choices.items():
    path = args.out / f"{name}.json"
    if not path.exists():
        text = json.dumps(measure(*choice))
        with storage.replacing(path) as scratch:
            Path(scratch).write_text(text)
    rows = json.loads(path.read_text())
    table = {"plain network": rows["plain"]} | table | {name: rows["own"]}
lines = [[name, *row.values()] for name, row in table.items()]
print(format_table([["", *table["plain network"]], *lines]))
