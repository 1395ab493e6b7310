"""A model from its name on the command line, its checkpoint, and its posterior."""

import hashlib
import importlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import Tensor, nn

import linlap
from linlap import models
from linlap.cli import datasets
from linlap.cli.datasets import NamedData
from linlap.cli.options import check_output, own_device
from linlap.cli.preprocessing import Preparation
from linlap.files import checkpoints, migrations
from linlap.models import cifar

_CIFAR = Preparation(cifar.MEAN, cifar.STD, (32, 32))
_OURS: dict[str, tuple[Callable[..., nn.Module], Preparation]] = {
    "resnet32": (models.resnet32, _CIFAR),
    "resnet8": (models.resnet8, _CIFAR),
    "resnet20": (models.resnet20, _CIFAR),
    "cifar_resnet18": (models.cifar_resnet18, _CIFAR),
    "digits_resnet": (models.digits_resnet, Preparation(size=(8, 8))),
}


def load_network(
    name: str,
    checkpoint: Path | None,
    device: str,
    averaged: bool = True,
    transform_input: bool = True,
) -> tuple[nn.Module, Preparation]:
    """Return the trained model, and how that kind of model usually has its images prepared.

    `averaged` is as for `load_checkpoint`, and `transform_input` as for torchvision's Inception.
    """
    weights = None if checkpoint is None else checkpoints.read_checkpoint(checkpoint, averaged)
    if ":" in name:
        model, preparation = _call(name), Preparation()
    elif checkpoint is None or weights is None:
        raise ValueError(f"{name} has no trained weights of its own. Give --checkpoint.")
    elif name.lower() in _OURS:
        build, preparation = _OURS[name.lower()]
        model = _with_head(build, weights)[0]
    else:
        model, preparation = _from_torchvision(name.lower(), checkpoint, weights, transform_input)
    if weights is not None:
        checkpoints.load_weights(model, weights)
    device = own_device(device)
    first = next((layer for layer in model.modules() if isinstance(layer, nn.Conv2d)), None)
    grey = first is not None and first.in_channels == 1
    return model.to(device), preparation.updated(grey=grey)


def load_posterior(
    path: Path, model: str, checkpoint: Path | None, device: str, out: Path | None, data: str | None
) -> tuple[linlap.Posterior, Any]:
    """Return the posterior, and a function that opens data prepared as it was for the fit.

    `out` is the file that the command will write, which must be none of the others.
    """
    check_output(out, path, checkpoint, data)
    build = migrations.read(path, "posterior")["build"]
    network, preparation = load_network(model, checkpoint, device, **build)
    posterior = linlap.load(path, network)
    saved = posterior.notes.get("preparation")
    preparation = Preparation(**saved) if saved else preparation

    def open_data(source: str, labelled: bool | None = True, split: str = "test") -> NamedData:
        return datasets.open_data(
            source, split, preparation, posterior.notes.get("classes"), labelled
        )

    return posterior, open_data


def _with_head(
    build: Callable[..., nn.Module], weights: dict[str, Tensor], **options: Any
) -> tuple[nn.Module, bool]:
    """Return the model with the checkpoint's number of classes, and whether that is its usual."""
    model = build(**options)
    # The number of classes is the length of the last parameter, the head's bias.
    head, default = list(model.named_parameters())[-1]
    classes = len(checkpoints.match_names(weights, model).get(head, default))
    usual = classes == len(default)
    return model if usual else build(num_classes=classes, **options), usual


def _from_torchvision(
    name: str, checkpoint: Path, weights: dict[str, Tensor], transform_input: bool
) -> tuple[nn.Module, Preparation]:
    from torchvision import models as zoo  # slow to import

    if name not in zoo.list_models(zoo):
        raise ValueError(
            f"Unknown model {name!r}. Use one of {list(_OURS)}, a torchvision classifier such as "
            "resnet18, or module:callable."
        )
    # torchvision's files are named by their hash. Other files most likely began as the default.
    with checkpoint.expanduser().open("rb") as file:
        ending = f"-{hashlib.file_digest(file, 'sha256').hexdigest()[:8]}"
    known = zoo.get_model_weights(name)
    same = [w for w in known if ending in w.url or w.url.endswith(f"/{checkpoint.name}")]
    stated = (same or [known.DEFAULT])[0].transforms()
    crop = stated.crop_size[0]
    options: dict[str, Any] = {"image_size": crop} if name.startswith("vit_") else {}
    if name in ("googlenet", "inception_v3"):
        auxiliary = any("aux" in key.lower() for key in weights)
        options = {
            "aux_logits": auxiliary,
            "transform_input": transform_input,
            "init_weights": False,
        }
    model, imagenet = _with_head(zoo.get_model_builder(name), weights, **options)
    preparation = Preparation(
        stated.mean,
        stated.std,
        size=(crop, crop) if imagenet or "image_size" in options else None,
        resize=stated.resize_size[0],
        interpolation=stated.interpolation.value,
        crop=crop,
    )
    return model, preparation


def _call(name: str) -> nn.Module:
    """Import module:callable, looking in the current folder first, or path/to/file.py:callable."""
    module, _, attribute = name.rpartition(":")
    folder = Path.cwd()
    if module.endswith(".py"):
        folder, module = Path(module).resolve().parent, Path(module).stem
    sys.path.insert(0, str(folder))
    try:
        model = getattr(importlib.import_module(module), attribute)()
    except (ImportError, AttributeError, TypeError) as error:
        raise ValueError(
            f"Cannot build {name}: {error}. Name a function or class that takes no arguments and "
            "returns the model."
        ) from error
    if not isinstance(model, nn.Module):
        raise ValueError(f"{name} returned a {type(model).__name__}. It must return the model.")
    return model
