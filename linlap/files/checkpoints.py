"""Trained weights, as people save them."""

import copy
import json
import pickle
import re
import zipfile
from collections import OrderedDict, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from linlap.files import storage

_USUAL_FILES = ("*.index.json", "*.safetensors", "*.bin", "*.ckpt", "*.pt", "*.pth")
_AVERAGED = ("state_dict_ema", "model_ema")  # which timm prefers, in this order
_CONTAINERS = ("state_dict", "model_state_dict", "model_state", "model", "net", "module")
_WRAPPERS = re.compile(r"(?:^|(?<=\.))(?:module|_orig_mod)\.")
# torchvision's own DenseNet files have "norm.1" for "norm1".
_OLD_DENSENET = re.compile(r"(denselayer\d+\.(?:norm|conv))\.(?=[12]\.)")
# What training scripts save beside the weights. None of it is imported, built or called.
_SETTINGS = re.compile(
    r"(argparse|datetime|decimal|fractions|uuid|pathlib|typing|numpy|omegaconf|easydict|torchvision"
    r"|torchmetrics|torch\.nn|torch\.optim|lightning|lightning_fabric|pytorch_lightning)\..*"
    r"|builtins\.(dict|list|tuple|int|float|bool|str|range|slice|frozenset)"
    r"|collections\.defaultdict|types\.SimpleNamespace|functools\.partial|re\._compile"
    r"|torch\.torch_version\.TorchVersion|torch\._C\._nn\.\w+"
)
# torch cannot list what a file in its format from before 1.6 holds.
_USUAL_SETTINGS = [
    "argparse.Namespace",
    "pathlib.PosixPath",
    "pathlib.WindowsPath",
    "numpy.dtype",
    "numpy.core.multiarray.scalar",
    "numpy._core.multiarray.scalar",
]
_UNREADABLE = (
    pickle.UnpicklingError,
    SafetensorError,
    RuntimeError,
    EOFError,
    OSError,
    LookupError,
)


class _Skipped:
    """Takes the place of a pickled object, and keeps nothing of it."""

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


class _AnyDict:
    """Takes the place of a subclass of dict, as torch fills only the plain kinds."""

    def __new__(cls, *arguments: Any) -> Any:
        return OrderedDict()


def read_checkpoint(path: str | Path, averaged: bool = True) -> dict[str, Tensor]:
    """Return the weights in a safetensors or torch.save file, on the CPU, without running code."""
    path = storage.check_readable(path, "checkpoint", "or of its shards' index", _USUAL_FILES)
    if path.name.endswith(".index.json"):  # Hugging Face's list of shards
        shards = set(json.loads(path.read_bytes())["weight_map"].values())
        return {k: v for name in shards for k, v in read_checkpoint(path.parent / name).items()}
    content, skipped = _read(path)
    places = (_AVERAGED if averaged else ()) + _CONTAINERS
    while isinstance(content, Mapping):
        inner = next(
            (k for k in places if isinstance(content.get(k), Mapping) and content[k]), None
        )
        if inner is None:
            break
        content = content[inner]
    items = content.items() if isinstance(content, Mapping) else []
    # n_averaged is the counter of torch's AveragedModel.
    weights = {k: v for k, v in items if isinstance(v, Tensor) and k != "n_averaged"}
    if not weights and (layers := [name for name in skipped if name.startswith("torch.nn")]):
        raise _refusal(path, layers[0])
    if not weights:
        held = list(content) if isinstance(content, Mapping) else type(content).__name__
        raise ValueError(
            f"Found no weights in {path}, which holds {held}. They must be at the top, or under "
            f"one of {places}."
        )
    return weights


def _read(path: Path) -> tuple[Any, list[str]]:
    """Return a file's content, and the names of the pickled classes that were left out of it."""
    try:
        if path.suffix.lower() == ".safetensors":
            return load_file(path), []
        with _without_real_defaultdict():
            names = _USUAL_SETTINGS
            if zipfile.is_zipfile(path):
                found = torch.serialization.get_unsafe_globals_in_checkpoint(path)
                names = sorted(filter(_SETTINGS.fullmatch, found))
            stand_ins: list[Any] = [
                (_AnyDict if name.lower().endswith("dict") else _Skipped, name) for name in names
            ]
            with torch.serialization.safe_globals(stand_ins):
                return torch.load(path, map_location="cpu", weights_only=True), names
    except (*_UNREADABLE, ValueError) as error:
        pickled = re.search(r"GLOBAL (\S+)|(?i:torchscript) \w+", str(error))
        raise _refusal(path, pickled and (pickled[1] or pickled[0])) from error


@contextmanager
def _without_real_defaultdict() -> Iterator[None]:
    """torch_geometric allows the class when it is imported, though torch cannot fill one."""
    with ExitStack() as stack:
        if defaultdict in torch.serialization.get_safe_globals():
            with torch.serialization.safe_globals([defaultdict]):  # which removes it as it ends
                stack.callback(torch.serialization.add_safe_globals, [defaultdict])
        yield


def _refusal(path: Path, pickled: str | None) -> ValueError:
    cause = "is damaged, is not a checkpoint, or was saved with a pickle_protocol above 3"
    if pickled:
        cause = f"holds a pickled {pickled}, which could run code"
    return ValueError(
        f"{path} {cause}. Save the weights alone, with torch.save(model.state_dict(), path) or as "
        "a .safetensors file."
    )


def _bare(key: str) -> str:
    return _OLD_DENSENET.sub(r"\1", _WRAPPERS.sub("", key))


def match_names(weights: Mapping[str, Tensor], model: nn.Module) -> dict[str, Tensor]:
    """Rename weights to the model's keys, past wrappers and a prefix such as Lightning's."""
    wanted = {_bare(key): key for key in model.state_dict()}
    bare = {_bare(key): value for key, value in weights.items()}
    prefixes = dict.fromkeys(
        ["", *(key[: dot.end()] for key in bare for dot in re.finditer(r"\.", key))]
    )
    matches = {prefix: sum(prefix + key in bare for key in wanted) for prefix in prefixes}
    tied = [prefix for prefix, count in matches.items() if count == max(matches.values())]
    prefix = "model." if "model." in tied and "" not in tied else tied[0]
    if prefix and prefix != "model." and len(tied) > 1:
        raise ValueError(
            f"The checkpoint holds this model more than once, under {tied}. Save the one you mean "
            "by itself."
        )
    inside = {
        key.removeprefix(prefix): value for key, value in bare.items() if key.startswith(prefix)
    }
    return {wanted.get(key, key): value for key, value in inside.items()}


def load_weights(model: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """Copy weights into the model, or list how they differ and leave it as it was."""
    weights, own = match_names(weights, model), model.state_dict(keep_vars=True)
    if weights.keys() - own.keys() and _reads_older_names(model, weights):
        model.load_state_dict(weights)
        return
    if weights.keys() - own.keys() and _is_of_transformers(model):
        weights = _as_transformers_reads(model, weights)
    # safetensors keeps one name for each set of tied weights.
    given = {id(own[key]) for key in weights if key in own}
    problems = {
        "missing from the checkpoint": [
            key
            for key in own
            if id(own[key]) not in given and not key.endswith("num_batches_tracked")
        ],
        "not in the model": [key for key in weights if key not in own],
        "of another shape": [
            f"{key} {tuple(value.shape)} where the model has {tuple(own[key].shape)}"
            for key, value in weights.items()
            if key in own and value.shape != own[key].shape
        ],
    }
    if any(problems.values()):
        lines = [
            f"{len(keys)} {what}: {', '.join(keys[:8])}{', ...' * (len(keys) > 8)}"
            for what, keys in problems.items()
            if keys
        ]
        raise ValueError(
            "The checkpoint does not fit the model. Check the architecture and the number of "
            "classes.\n  " + "\n  ".join(lines)
        )
    # `own` also carries the layers' version numbers, without which MNASNet refuses any weights.
    own.clear()
    own.update(weights)
    model.load_state_dict(own, strict=False)


def _reads_older_names(model: nn.Module, weights: Mapping[str, Tensor]) -> bool:
    """Return whether the model's layers rename these weights themselves, as a ViT's do."""
    try:
        copy.deepcopy(model).load_state_dict(weights)
    except (RuntimeError, TypeError, ValueError):
        return False
    return True


def _is_of_transformers(model: nn.Module) -> bool:
    return any(kind.__name__ == "PreTrainedModel" for kind in type(model).__mro__)


def _as_transformers_reads(model: Any, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """From version 5, transformers renames, splits and joins weights on their way from a file."""
    with torch.random.fork_rng([]):  # it draws the weights that are missing
        twin, report = type(model).from_pretrained(
            None,
            config=copy.deepcopy(model.config),
            state_dict=dict(weights),
            dtype=model.dtype,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    found = {key: x for key, x in twin.state_dict().items() if key not in report["missing_keys"]}
    # What does not fit stays in sight, for the caller to list.
    misfits = {key: shape for key, shape, _ in report["mismatched_keys"]}
    misfits |= dict.fromkeys(report["unexpected_keys"], ())
    return found | {key: torch.empty(shape, device="meta") for key, shape in misfits.items()}


def load_checkpoint(model: nn.Module, path: str | Path, *, averaged: bool = True) -> nn.Module:
    """Load a safetensors, .pt or Lightning .ckpt file into the model, and return the model.

    Where a file also holds an average of the weights, as timm's do, that is taken unless
    `averaged` is False.

    >>> torch.save({"epoch": 3, "state_dict": nn.Linear(4, 2).state_dict()}, "last.ckpt")
    >>> linlap.load_checkpoint(nn.Linear(4, 2), "last.ckpt")
    Linear(in_features=4, out_features=2, bias=True)
    """
    load_weights(model, read_checkpoint(path, averaged))
    return model
