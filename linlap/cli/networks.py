"""A model from its name on the command line, and its checkpoint."""

import importlib
import sys
from collections.abc import Callable
from pathlib import Path

import torch
import torchvision
from torch import nn

from linlap import checkpoints, models
from linlap.cli.options import own_device
from linlap.cli.preparation import Preparation
from linlap.models import cifar

_CIFAR = Preparation(cifar.MEAN, cifar.STD, (32, 32))
_IMAGENET = Preparation((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
_OURS: dict[str, tuple[Callable[..., nn.Module], Preparation]] = {
    "resnet8": (models.resnet8, _CIFAR),
    "resnet20": (models.resnet20, _CIFAR),
    "cifar_resnet18": (models.cifar_resnet18, _CIFAR),
    "digits_resnet": (models.digits_resnet, Preparation(size=(8, 8))),
}


def load_network(name: str, checkpoint: Path | None, device: str) -> tuple[nn.Module, Preparation]:
    """Return the trained model, and how that kind of model usually has its images prepared."""
    weights = None if checkpoint is None else checkpoints.read_checkpoint(checkpoint)
    if ":" in name:
        model, preparation = _call(name), Preparation()
    elif weights is None:
        raise ValueError(f"{name} has no trained weights of its own. Give --checkpoint.")
    else:
        build, preparation = _by_name(name.lower())
        model = build()
        # The number of classes is the length of the last parameter, the head's bias.
        head, default = list(model.named_parameters())[-1]
        classes = len(checkpoints.match_names(weights, model).get(head, default))
        model = model if classes == len(default) else build(num_classes=classes)
    if weights is not None:
        checkpoints.load_weights(model, weights)
    device = own_device(device)
    first = next((layer for layer in model.modules() if isinstance(layer, nn.Conv2d)), None)
    grey = first is not None and first.in_channels == 1
    try:
        torch.zeros(1, device=device)
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"Cannot use the device {device!r}: {error}. Try --device cpu.") from error
    return model.to(device), preparation.updated(grey=grey)


def _by_name(name: str) -> tuple[Callable[..., nn.Module], Preparation]:
    if name in _OURS:
        return _OURS[name]
    if name in torchvision.models.list_models(torchvision.models):
        return torchvision.models.get_model_builder(name), _IMAGENET
    raise ValueError(
        f"Unknown model {name!r}. Use one of {list(_OURS)}, a torchvision classifier such as "
        "resnet18, or module:callable."
    )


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
