"""What each shortcut for the Jacobian's products gains, as the table in docs/contributing.md.

    python -m benchmarks.solvers.shortcuts

A figure is the CPU time without the shortcut over the time with it, each the best of several runs.
linlap has no switches for its shortcuts, so this program replaces parts of it.
"""

import argparse
import math
import re
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass
from functools import cache, partial
from unittest.mock import patch

import torch
import torchvision
from torch import Tensor, nn
from torch.nn import functional as F

from linlap import models
from linlap.autodiff import forward, jacobian, layerwise, products
from linlap.autodiff.dispatch import Dispatch
from linlap.autodiff.jacobian import Jacobian
from linlap.network import affine
from linlap.network.network import Network


class Attention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.mix = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.out = nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.LayerNorm(width), *mlp(width, 4 * width, width))

    def forward(self, x: Tensor) -> Tensor:
        heads = self.mix(x).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


def mlp(inputs: int, *widths: int) -> nn.Sequential:
    pairs = zip((inputs, *widths), widths, strict=False)
    return nn.Sequential(*[x for pair in pairs for x in (nn.Linear(*pair), nn.GELU())][:-1])


def transformer(outputs: int) -> nn.Module:
    blocks = Attention(128), Attention(128)
    return nn.Sequential(nn.Linear(16, 128), *blocks, nn.Flatten(), nn.Linear(32 * 128, outputs))


# How to build each with some number of outputs, and the shape of a batch.
MODELS = {
    "ResNet-20": (models.resnet20, (32, 3, 32, 32)),
    "ResNet-18": (lambda n: torchvision.models.resnet18(num_classes=n), (8, 3, 64, 64)),
    "MLP": (partial(mlp, 64, 200, 200), (128, 64)),
    "Transformer": (transformer, (32, 32, 16)),
}
RESNETS, SMALL = ("ResNet-20", "ResNet-18"), ("ResNet-20", "MLP", "Transformer")


def job(name: str, product: str) -> Callable[[], object]:
    """Set up a model, and return a function that takes one product."""
    build, shape = MODELS[name]
    torch.manual_seed(0)
    model, x = build(1 if "1 output" in product else 100).eval(), torch.randn(shape)
    network = Network(model)
    network.select("last_layer" if "last layer" in product else None, x[:4])
    own = Jacobian(network, x)
    x = x[:1] if "1 input" in product else x
    features, outputs = own.features(x)
    vectors = torch.randn(32 if "1 output" in product else 4, network.size) / 100
    cotangents = torch.randn(4, *outputs.shape)
    if product.startswith("rows"):
        rows, examples = torch.empty(len(x), network.size), torch.arange(len(x)) // 4
        return partial(own.write_rows, features, cotangents[0], vectors[0], rows, examples)
    if product.startswith("J'u"):
        return partial(own.vjp, features, cotangents)
    if product.startswith("step"):
        return lambda: own.jvp_and_vjp(x, vectors[0], outputs)[1](cotangents[0])
    if product.startswith("predict"):
        return partial(own.predict, x, vectors)
    return partial(own.jvp, features, vectors)


def refuse(*args: object) -> None:
    raise NotImplementedError


def exact_step(self: Jacobian, inputs: Tensor, vector: Tensor, centre: Tensor) -> object:
    return STEP(self, inputs, vector)


def by_groups(self: affine.Convolution, *args: object) -> Tensor:
    with patch.object(affine.Convolution, "has_patches", False):
        return self.weight_rows(*args)


def narrow() -> ExitStack:
    stack = ExitStack()
    for module in (affine, jacobian):
        stack.enter_context(patch.object(module, "WIDE_WEIGHT", math.inf))
    return stack


STEP = Jacobian.jvp_and_vjp
Change = Callable[[], AbstractContextManager]


@dataclass(frozen=True)
class Shortcut:
    name: str
    product: str
    models: tuple[str, ...]
    without: Change
    throughout: Change = nullcontext


def put(owner: object, name: str, value: object) -> Change:
    return partial(patch.object, owner, name, value)


no_layerwise, no_reverse = (
    put(Dispatch, "layerwise", None),
    put(Jacobian, "_jvp_in_reverse", refuse),
)
no_folding = put(forward, "find_pairs", lambda *args: [])
no_layout = put(forward.Forward, "_takes_channels_last", False)
SHORTCUTS = [
    Shortcut("Layer by layer", "J v", SMALL, put(Dispatch, "own_layers", False)),
    Shortcut("Reverse mode", "J v, 1 output", SMALL, no_reverse),
    Shortcut("Reverse mode by whole rows", "J v, 1 output", SMALL, no_reverse, no_layerwise),
    Shortcut("Reverse mode without whole rows", "J v, 1 output", SMALL, no_layerwise),
    Shortcut("`vmap` over vectors", "J v, 1 input", SMALL, put(Dispatch, "vectorises_jvp", False)),
    Shortcut(
        "A loop for large batches", "J v", SMALL, put(jacobian, "_LOOP_FLOPS", {"cpu": math.inf})
    ),
    Shortcut(
        "Merged products",
        "predict",
        (*SMALL, "ResNet-18"),
        put(Jacobian, "predict", lambda self, x, v: (self.outputs(x), self.jvp(x, v))),
        put(jacobian, "_ROUNDING_FLOPS", 0),
    ),
    Shortcut(
        "Frozen layers run once", "J v, last layer", SMALL, put(forward, "_TRUNK_FLOPS", math.inf)
    ),
    Shortcut("Folded BatchNorm", "J v", RESNETS, no_folding),
    Shortcut("Folded BatchNorm", "rows", RESNETS, no_folding),
    Shortcut("Channels last", "J v", RESNETS, no_layout),
    Shortcut("Channels last", "rows", RESNETS, no_layout),
    Shortcut("A wide kernel as a matrix", "J v", RESNETS[1:], narrow),
    Shortcut("A wide kernel as a matrix", "step", RESNETS[1:], narrow),
    Shortcut("A finite difference", "step", SMALL, put(Jacobian, "jvp_and_vjp", exact_step)),
    Shortcut("`vmap` over vectors", "J'u, 1 input", SMALL, put(Dispatch, "vectorises_vjp", False)),
    Shortcut("Layer by layer", "rows", (*SMALL, "ResNet-18"), no_layerwise),
    Shortcut(
        "`vmap` over examples",
        "rows",
        SMALL,
        put(Dispatch, "rows", staticmethod(products.rows_by_loop)),
        no_layerwise,
    ),
    Shortcut(
        "One forward pass for an example",
        "rows",
        SMALL,
        put(layerwise, "_repeats", lambda examples: None),
    ),
    Shortcut(
        "Patches for a convolution",
        "rows",
        RESNETS,
        put(affine.Convolution, "_rows_from_patches", by_groups),
    ),
    Shortcut(
        "Pieces that fit the cache",
        "rows",
        (*SMALL, "ResNet-18"),
        put(layerwise, "_PIECE", {"cpu": 2**40}),
    ),
    Shortcut(
        "The order checked once", "rows", SMALL, put(layerwise, "_KEEPS_ROWS", re.compile(""))
    ),
]


def seconds(function: Callable[[], object]) -> float:
    start = time.process_time()
    function()
    return time.process_time() - start


@cache
def usual_job(name: str, product: str, throughout: Change) -> Callable[[], object]:
    return job(name, product)


def gain(shortcut: Shortcut, name: str) -> float:
    with shortcut.throughout():
        fast, times = usual_job(name, shortcut.product, shortcut.throughout), []
        with shortcut.without():
            slow = job(name, shortcut.product)
        while len(times) < 4 or sum(map(sum, times)) < 1:
            with shortcut.without():
                without = seconds(slow)
            times.append((without, seconds(fast)))
    return min(pair[0] for pair in times) / min(pair[1] for pair in times)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--models", nargs="+", default=list(MODELS), choices=MODELS)
names = parser.parse_args().models
print("| Shortcut | Product |", " | ".join(names), "|")
print("|---" * (2 + len(names)) + "|")
for shortcut in SHORTCUTS:
    gains = [f"{gain(shortcut, name):.2f}" if name in shortcut.models else "" for name in names]
    print(f"| {shortcut.name} | {shortcut.product} |", " | ".join(gains), "|", flush=True)
