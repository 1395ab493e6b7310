"""The data that the commands read: CIFAR through torchvision, class folders, or .npz files."""

import zipfile
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset

from linlap.cli import images
from linlap.cli.preprocessing import Preparation
from linlap.models import cifar
from linlap.runtime import seeding

CIFAR_FOLDER = Path("data")
_INPUT_KEYS = ("x", "images", "inputs", "data", "features", "arr_0")
_TARGET_KEYS = ("y", "labels", "targets", "target", "label", "arr_1")
_ROW_KEYS = ("sample_weight", "noise_std")


@dataclass(frozen=True)
class NamedData(Dataset):
    """Inputs by position, with a name for each and, if they are known, targets."""

    load: Callable[[int], Tensor]
    names: Sequence[str]
    targets: Tensor | None
    classes: Sequence[str] | None = None
    preparation: Preparation | None = None  # None for arrays that the model takes as they are
    by_row: dict[str, Tensor] = field(default_factory=dict)  # arguments of `fit`, by name

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, index: int) -> Tensor | tuple[Tensor, Tensor]:
        return self.load(index) if self.targets is None else (self.load(index), self.targets[index])

    def inputs(self, start: int = 0, stop: int | None = None) -> Tensor:
        return torch.stack([self.load(index) for index in range(len(self))[start:stop]])

    def limited(self, limit: int | None) -> "NamedData":
        """Return a fixed random subset, since the first examples may all be of one class."""
        if limit is None or limit >= len(self):
            return self
        kept = sorted(seeding.permutation(len(self), "limit")[:limit])
        return replace(
            self,
            load=lambda index: self.load(kept[index]),
            names=[self.names[index] for index in kept],
            targets=None if self.targets is None else self.targets[kept],
            by_row={name: values[kept] for name, values in self.by_row.items()},
        )


def open_data(
    source: str,
    split: str,
    preparation: Preparation,
    classes: Sequence[str] | None,
    labelled: bool | None = True,
) -> NamedData:
    """Open `source`. Where it holds several splits, `split` says which to take.

    With `labelled` None it has labels if the source does.
    """
    path = Path(source).expanduser()
    if source.lower() in ("cifar10", "cifar100") and not path.exists():
        pixels, labels, names = cifar.download(
            CIFAR_FOLDER / source.lower(), split, int(source[5:])
        )
        found = _from_arrays(pixels, None if labelled is False else labels, preparation)
        return replace(found, classes=names)
    archives = (path / f"{name}.npz" for name in images.SPLITS[split])
    path = next(filter(Path.is_file, archives), path)
    if path.is_dir():
        folder = images.split_folder(path, split)
        labelled = images.has_class_folders(folder) if labelled is None else labelled
        files = images.find(folder, in_classes=labelled)
        classes, numbers = images.label(folder, files, classes) if labelled else (classes, None)
        return _from_files(folder, files, numbers, classes, preparation)
    if not path.exists():
        raise FileNotFoundError(
            f"There is no data at {path}. Give cifar100, a folder or a .npz file."
        )
    if not labelled and images.is_image(path):
        return _from_files(path.parent, [path], None, classes, preparation)
    inputs, targets, by_row = _read_npz(path, split, labelled)
    return replace(_from_arrays(inputs, targets, preparation), classes=classes, by_row=by_row)


def read_class_names(path: Path) -> list[str]:
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    names = [line.strip() for line in lines if line.strip()]
    if not names:
        raise ValueError(f"{path} is empty. List the classes in the model's order, one to a line.")
    repeated = [name for name, count in Counter(map(images.class_key, names)).items() if count > 1]
    if repeated:
        raise ValueError(
            f"{path} names {repeated[0]!r} twice. List each class once, one to a line."
        )
    return names


def _read_npz(
    path: Path, split: str, labelled: bool | None
) -> tuple[np.ndarray, np.ndarray | None, dict[str, Tensor]]:
    try:
        with np.lib.npyio.NpzFile(path.open("rb"), own_fid=True) as archive:
            keys = {key.lower(): key for key in archive.files}
            words = {word for key in keys for word in key.split("_")}
            part = next((name for name in images.SPLITS[split] if name in words), split)

            def find(names: Sequence[str]) -> Any:
                forms = [f for n in names for f in (f"{n}_{part}", f"{part}_{n}", n)]
                return next((archive[keys[form]] for form in forms if form in keys), None)

            inputs, targets = find(_INPUT_KEYS), None if labelled is False else find(_TARGET_KEYS)
            found = {name: find([name]) for name in _ROW_KEYS if labelled}
            by_row = {k: torch.tensor(v.astype(float)) for k, v in found.items() if v is not None}
    except (zipfile.BadZipFile, ValueError) as error:
        raise ValueError(
            f"Cannot read {path} as a .npz file of numbers ({error}). Write it with "
            "numpy.savez(path, x=inputs, y=targets)."
        ) from error
    if inputs is None or (labelled and targets is None):
        raise ValueError(
            f"{path} holds {list(keys.values())}. Name the inputs x and the targets y."
        )
    if any(
        array is not None and (array.dtype.kind not in "biuf" or not array.ndim)
        for array in (inputs, targets)
    ):
        raise ValueError(f"The inputs and targets in {path} must be arrays of numbers, not text.")
    if not len(inputs) or (targets is not None and len(targets) != len(inputs)):
        counted = "" if targets is None else f" and {len(targets)} targets"
        raise ValueError(
            f"{path} has {len(inputs)} inputs{counted}. It needs at least one example, and one "
            "target for each input."
        )
    for name, values in by_row.items():
        if values.shape[:1] != (len(inputs),):
            raise ValueError(
                f"{name} in {path} has shape {tuple(values.shape)}. Give it a row for each of the "
                f"{len(inputs)} inputs."
            )
    return inputs, targets, by_row


def _from_arrays(
    inputs: np.ndarray, labels: np.ndarray | None, preparation: Preparation
) -> NamedData:
    names = [str(index) for index in range(len(inputs))]
    targets = None
    if labels is not None:
        targets = torch.from_numpy(
            labels.astype(np.float64 if labels.dtype.kind == "f" else np.int64)
        )
    if inputs.dtype != np.uint8 or inputs.ndim not in (3, 4):
        return NamedData(lambda index: torch.from_numpy(np.array(inputs[index])), names, targets)
    if inputs.ndim == 4 and inputs.shape[-1] > 4:
        inputs = inputs.transpose(0, 2, 3, 1)
    if inputs.ndim == 4 and inputs.shape[-1] == 1:
        inputs = inputs[..., 0]
    if preparation.size is None:
        preparation = preparation.for_images_of(inputs.shape[1:3])
    return NamedData(
        lambda index: preparation(Image.fromarray(inputs[index])), names, targets, None, preparation
    )


def _from_files(
    folder: Path,
    files: list[Path],
    labels: Tensor | None,
    classes: Sequence[str] | None,
    preparation: Preparation,
) -> NamedData:
    if preparation.size is None:
        preparation = images.sized(preparation, files)
    names = [file.relative_to(folder).as_posix() for file in files]
    return NamedData(
        lambda index: images.read(files[index], preparation), names, labels, classes, preparation
    )
