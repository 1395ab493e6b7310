"""Train a ResNet-18 on CIFAR-100, then fit and score a posterior over its 11 million weights.

    python recipes/resnet18_cifar100.py --bfloat16    # fine-tune timm's, on a CPU
    python recipes/resnet18_cifar100.py --paper --epochs 90 --samples 32 --device cuda

Run the same command again to resume after an interruption, or to add --passes more to a fit
that has not converged. --paper needs a GPU.
"""

import argparse
import time
from pathlib import Path

import timm
import torch
from torch import nn

import linlap
from linlap import models

from train_cifar import add_training_options, train

parser = argparse.ArgumentParser(description=__doc__)
add_training_options(parser, epochs=3)
parser.add_argument("--out", type=Path, default=Path("out/resnet18"))
parser.add_argument("--paper", action="store_true", help="train the 3x3-stem network from scratch")
parser.add_argument("--pixels", type=int, default=48, help="what timm's network sees")
parser.add_argument("--samples", type=int, default=8)
parser.add_argument("--passes", type=float, help="stop the fit after this many")
parser.add_argument("--dry-run", action="store_true", help="only estimate what the fit will cost")
parser.add_argument("--device", default="cpu")
args = parser.parse_args()
checkpoint = args.out / "resnet18.safetensors"

torch.manual_seed(args.seed)
if args.paper:
    model = models.cifar_resnet18()
else:
    # At 32 pixels the last stage would be 1 x 1, and eight in nine of its weights would be unused.
    timms = timm.create_model("resnet18.a1_in1k", not checkpoint.exists(), num_classes=100)
    model = nn.Sequential(nn.Upsample(args.pixels, mode="bilinear"), timms)
if not checkpoint.exists():
    train(model.to(args.device), checkpoint, args, pretrained=not args.paper)
model = linlap.load_checkpoint(model, checkpoint).to(args.device)

job = model, models.cifar_data(args.data, "train", args.limit), "classification"
memory = 10 if args.device == "cpu" else None
# This tolerance keeps half as many rows as the default. Its error is far below that of 8 samples.
options = {"n_samples": args.samples, "tolerance": 0.25, "max_memory_gib": memory}
if args.dry_run:
    print(linlap.estimate(*job, **options))
    raise SystemExit
posterior = linlap.fit(*job, **options, max_passes=args.passes, state=args.out / "state")
posterior.save(args.out / "posterior.safetensors")
print(posterior, *posterior.history, sep="\n")
print(f"so far: {time.process_time() / 60:.0f} minutes of CPU time", flush=True)

test = models.cifar_data(args.data, "test", args.limit)
print(linlap.evaluate(posterior, test, views=linlap.shifts.mirrored_views))
