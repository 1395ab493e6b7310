"""Image files, and folders of them with a folder for each class."""

import unicodedata
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch
from PIL import Image, ImageOps
from torch import Tensor

from linlap.cli.preprocessing import Preparation
from linlap.data.sources import SIZE_SAMPLE

_HELD_OUT = ("val", "valid", "validation")
# The names that each split may have, best first.
SPLITS = {"train": ("train",), "val": (*_HELD_OUT, "test"), "test": ("test", *_HELD_OUT)}
_LITTER = ("thumbs.db", "desktop.ini", "__macosx", "__pycache__")  # that systems leave in folders
_NO_PIXELS = {"BUFR", "GRIB", "HDF5", "MPEG"}  # formats that Pillow recognises but cannot decode
_UNREADABLE = (OSError, ValueError, SyntaxError, Image.DecompressionBombError)


def split_folder(folder: Path, split: str) -> Path:
    """Step into train/ or test/ where the folder holds splits rather than classes."""
    children = {
        child.name.lower(): child
        for child in folder.iterdir()
        if child.is_dir() and _visible(child)
    }
    if children.keys() <= {*SPLITS["train"], *SPLITS["test"]}:
        return next((children[name] for name in SPLITS[split] if name in children), folder)
    return folder


def has_class_folders(folder: Path) -> bool:
    return any(file.parent != folder and is_image(file) for file in _walk(folder))


def is_image(file: Path) -> bool:
    """Return whether the file's name, or else its content, is that of a format Pillow reads."""
    if file.suffix.lower() in _suffixes():
        return True
    try:
        with Image.open(file) as image:
            return image.format not in _NO_PIXELS
    except _UNREADABLE:
        return False


@cache
def _suffixes() -> set[str]:
    formats = Image.registered_extensions()
    return {suffix for suffix, name in formats.items() if name in Image.OPEN.keys() - _NO_PIXELS}


def find(folder: Path, in_classes: bool) -> list[Path]:
    """Return the images under a folder, and warn of the files that are left out."""
    files: list[Path] = []
    others: list[Path] = []
    for file in _walk(folder):
        taken = not (in_classes and file.parent == folder) and is_image(file)
        (files if taken else others).append(file)
    names = ", ".join(str(file.relative_to(folder)) for file in others[:3])
    left_out = (
        f"Left out {len(others):,} file(s) in {folder}, such as {names}: they are not images that "
        f"Pillow reads{', or are in no class folder' * in_classes}."
    )
    if not files:
        raise ValueError(
            f"Found no images {'in class folders under' if in_classes else 'in'} {folder}. The "
            f"layout is FOLDER/CLASS/IMAGE.png. {left_out if others else ''}"
        )
    if others:
        warnings.warn(left_out, stacklevel=2)
    return files


def _visible(path: Path) -> bool:
    return not path.name.startswith(".") and path.name.lower() not in _LITTER


def _walk(folder: Path) -> Iterator[Path]:
    for child in filter(_visible, sorted(folder.iterdir())):
        yield from _walk(child) if child.is_dir() else [child]


def _composed(name: str) -> str:
    """macOS stores é as e and an accent, where other systems have one character."""
    return unicodedata.normalize("NFC", name)


def class_key(name: str) -> str:
    return _composed(name).casefold()


def label(
    folder: Path, files: list[Path], classes: Sequence[str] | None
) -> tuple[Sequence[str], Tensor]:
    """Return the classes, which by default are the sorted folders, and each file's number."""
    owners = [file.relative_to(folder).parts[0] for file in files]
    if not classes:
        # Sorted as they are stored, as torchvision does. Of two spellings the composed one counts.
        stored = {_composed(name): name for name in sorted(set(owners))}
        classes = sorted(stored, key=stored.__getitem__)
        if classes != sorted(classes):
            warnings.warn(
                f"The accents in the folders' names in {folder} are stored as on macOS, which "
                f"sorts them as {classes[:10]}. If the model has another order, give --classes.",
                stacklevel=2,
            )
    numbers = {class_key(name): number for number, name in enumerate(classes)}
    numbers |= {_composed(name): number for number, name in enumerate(classes)}
    labels = [numbers.get(_composed(owner), numbers.get(class_key(owner))) for owner in owners]
    if None in labels:
        raise ValueError(
            f"The folder {owners[labels.index(None)]!r} in {folder} is not one of the "
            f"{len(classes)} classes, which begin {list(classes[:3])}. Rename or remove it; a "
            "--classes file has one name to a line."
        )
    return classes, torch.tensor(labels)


def sized(preparation: Preparation, files: list[Path]) -> Preparation:
    """Settle the preparation's size from the images' own."""
    sample = files[:: max(1, len(files) // SIZE_SAMPLE)]
    sizes = Counter(read(file, ImageOps.exif_transpose).size[::-1] for file in sample)
    size, count = sizes.most_common(1)[0]
    return preparation.for_images_of(size if 2 * count >= len(sample) else None)


def read(file: Path, use: Callable[[Image.Image], Any]) -> Any:
    try:
        # Not by name: Pillow would map an uncompressed TIFF into memory, and scramble a turned one.
        with file.open("rb") as stream, Image.open(stream) as image:
            return use(image)
    except _UNREADABLE as error:
        raise ValueError(f"Cannot use the image {file}: {error}") from error
