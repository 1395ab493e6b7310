"""The data of the recipes beside this file: MNIST (LeCun, Cortes and Burges) and CIFAR-10."""

import argparse
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torchvision import datasets


def parser(description: str | None, out: str) -> argparse.ArgumentParser:
    options = argparse.ArgumentParser(description=description)
    options.add_argument(
        "--data",
        type=Path,
        default=Path("data"),
        help="holds NAME/train.npz and test.npz (x, y), or else gets torchvision's downloads",
    )
    options.add_argument("--out", default=out)
    return options


def load(folder: Path, name: str, split: str, part: slice = slice(None)) -> tuple[Tensor, Tensor]:
    """Return flat float64 images, each standardised over its own pixels, and their labels."""
    if (archive := folder / name / f"{split}.npz").exists():
        with np.load(archive) as arrays:
            pixels, labels = arrays["x"], arrays["y"]
    else:
        source = datasets.MNIST if name == "mnist" else datasets.CIFAR10
        dataset = source(folder, train=split == "train", download=True)
        pixels, labels = np.asarray(dataset.data), np.asarray(dataset.targets)
    x = torch.from_numpy(pixels[part]).flatten(1).double()
    x -= x.mean(1, keepdim=True)
    return x.div_(x.std(1, correction=0, keepdim=True)), torch.from_numpy(labels[part]).long()


def accuracy(outputs: Tensor, labels: Tensor) -> float:
    return float((outputs.argmax(1) == labels).double().mean())
