"""The CIFAR networks that the benchmarks score, and their images."""

import argparse
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

import linlap
from linlap import models
from linlap.models import cifar

# What the CIFAR-10 checkpoints of chenyaofo/pytorch-cifar-models expect: the mean and the std.
CIFAR10_SCALING = (0.4914, 0.4822, 0.4465), (0.2023, 0.1994, 0.2010)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--classes", type=int, choices=[10, 100], default=100)
    parser.add_argument("--data", type=Path, help="by default data/cifar100 or data/cifar10")
    parser.add_argument("--model", choices=["resnet8", "resnet20", "resnet32"], default="resnet20")
    parser.add_argument("--checkpoint", default="checkpoints/resnet20-cifar100.safetensors")


def network(args: argparse.Namespace, checkpoint: str | None = None) -> nn.Module:
    model = getattr(models, args.model)(args.classes)
    return linlap.load_checkpoint(model, checkpoint or args.checkpoint).eval()


def images(args: argparse.Namespace, split: str, limit: int | None = None) -> tuple[Tensor, Tensor]:
    x, y = models.cifar_data(args.data or f"data/cifar{args.classes}", split, limit, args.classes)
    return _scaled(x, args.classes), y


def unfamiliar(args: argparse.Namespace, limit: int) -> Tensor:
    """Return test images of the other CIFAR set, prepared for this one's network."""
    other = 10 if args.classes == 100 else 100
    x, _ = models.cifar_data(args.ood or f"data/cifar{other}", "test", limit, other)
    return _scaled(x, args.classes)


def digits(args: argparse.Namespace, limit: int) -> Tensor:
    """Return MNIST's test images, enlarged to CIFAR's size and prepared for the network."""
    with np.load(args.mnist / "test.npz") as arrays:
        x = torch.tensor(arrays["x"][:limit]).reshape(-1, 1, 28, 28) / 255
    mean, std = torch.tensor([cifar.MEAN, cifar.STD]).view(2, 3, 1, 1)
    return _scaled((F.interpolate(x, 32, mode="bilinear") - mean) / std, args.classes)


def _scaled(x: Tensor, classes: int) -> Tensor:
    if classes == 100:
        return x
    values = cifar.MEAN, cifar.STD, *CIFAR10_SCALING
    mean, std, own_mean, own_std = torch.tensor(values).view(4, 3, 1, 1)
    return x.mul_(std).add_(mean - own_mean).div_(own_std)
