"""Heads on a frozen DINOv2-small that make few errors, where there is little to gain.

    python -m benchmarks.predictions.heads --data data/cifar10

Each head learns four classes from 600 CIFAR-10 images. linlap gets the backbone and the head as one
model of images. The cells are NLLs on test images, divided by the plain network's.
"""

import argparse
from pathlib import Path
from typing import ClassVar

import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional as F

import linlap
from linlap.models import cifar

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", type=Path, default=Path("data/cifar10"))
parser.add_argument("--train", type=int, default=600)
parser.add_argument("--inputs", type=int, default=400, help="that calibrate gets, without labels")
parser.add_argument("--scored", type=int, default=1500)
args = parser.parse_args()

CLASSES = torch.tensor([1, 6, 7, 8])  # automobiles, frogs, horses and ships
# name: hidden width, epochs, learning rate
HEADS = {
    "Linear, 10 epochs": (0, 10, 2e-3),
    "Linear, 30 epochs": (0, 30, 2e-3),
    "Linear, 100 epochs": (0, 100, 3e-3),
    "MLP, 6 epochs": (64, 6, 2e-3),
    "MLP, 60 epochs": (64, 60, 3e-3),
}
DINO = transformers.AutoModel.from_pretrained("facebook/dinov2-small").eval()
SCALING = torch.tensor([cifar.MEAN, cifar.STD, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)])


class Backbone(nn.Module):
    """It remembers each image's embedding, so that all the heads together cost one pass."""

    known: ClassVar[dict[bytes, Tensor]] = {}

    @torch.no_grad()
    def forward(self, images: Tensor) -> Tensor:
        keys = [image.detach().numpy().tobytes() for image in images]
        mean, std, own_mean, own_std = SCALING.view(4, 3, 1, 1)
        new = [row for row, key in enumerate(keys) if key not in self.known]
        for rows in (new[start : start + 16] for start in range(0, len(new), 16)):
            pixels = F.interpolate(images[rows] * std + mean, 154, mode="bilinear")
            found = DINO((pixels - own_mean) / own_std).pooler_output
            self.known.update(zip((keys[row] for row in rows), found, strict=True))
        return torch.stack([self.known[key] for key in keys])


def examples(split: str, count: int) -> tuple[Tensor, Tensor]:
    x, y = cifar.cifar_data(args.data, split, 5 * count, classes=10)
    rows = torch.isin(y, CLASSES).nonzero()[:count, 0]
    return x[rows], torch.searchsorted(CLASSES, y[rows])


def trained(x: Tensor, y: Tensor, width: int, epochs: int, rate: float) -> nn.Module:
    torch.manual_seed(0)
    hidden = [nn.Linear(x.shape[1], width), nn.ReLU()] if width else []
    head = nn.Sequential(*hidden, nn.Linear(width or x.shape[1], len(CLASSES)))
    optimiser = torch.optim.AdamW(head.parameters(), rate)
    for _ in range(epochs):
        for batch in torch.randperm(len(x)).split(100):
            optimiser.zero_grad()
            F.cross_entropy(head(x[batch]), y[batch]).backward()
            optimiser.step()
    return head.eval()


train, (x, y) = examples("train", args.train), examples("test", args.inputs + args.scored)
inputs, x, y = x[: args.inputs], x[args.inputs :], y[args.inputs :]
Backbone()(torch.cat([train[0], inputs, x]))
print("| | Error | Plain NLL | Default | After calibrate(inputs) | Best temperature |")
for name, training in HEADS.items():
    model = nn.Sequential(Backbone(), trained(Backbone()(train[0]), train[1], *training))
    posterior = linlap.fit(model, train, "classification", n_samples=32, progress=False)
    logits, losses = model(x).detach(), [-posterior.predict(x).log_prob(y).mean()]
    losses.append(-posterior.calibrate(inputs, progress=False).predict(x).log_prob(y).mean())
    losses.append(min(F.cross_entropy(logits / t, y) for t in torch.logspace(-0.7, 1, 80)))
    plain, error = F.cross_entropy(logits, y), (logits.argmax(1) != y).float().mean()
    cells = error, plain, *(loss / plain for loss in losses)
    print(f"| {name} | " + " | ".join(f"{cell:.3f}" for cell in cells) + " |", flush=True)
