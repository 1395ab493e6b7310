"""How an image becomes a network's input."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

_USUAL_SIDE = 224  # ImageNet's
_SIXTEEN_BITS = ("PNG", "PPM")  # formats that hold no more, though Pillow may open them as 32


@dataclass(frozen=True)
class Preparation:
    """Resize and crop to `size` (height, width), scale to [0, 1], then (x - mean) / std."""

    mean: Sequence[float] = (0.0,)
    std: Sequence[float] = (1.0,)
    size: Sequence[int] | None = None
    grey: bool = False
    resize: int | None = None  # the shorter side before the crop, if the crop does not fill it
    interpolation: str = "bilinear"
    crop: int | None = None  # what an open `size` becomes for images that are larger

    def updated(self, **changes: Any) -> "Preparation":
        changes = {name: value for name, value in changes.items() if value is not None}
        if "size" in changes:
            changes.setdefault("resize", None)
        return replace(self, **changes)

    def for_images_of(self, size: Sequence[int] | None) -> "Preparation":
        """Settle an open `size`, for images that mostly have this one, or None if they differ."""
        if self.crop is not None and (size is None or max(size) > self.crop):
            return replace(self, size=(self.crop, self.crop))
        return self.updated(size=size or (_USUAL_SIDE, _USUAL_SIDE))

    def __call__(self, image: Image.Image) -> Tensor:
        if image.mode == "I" and image.format not in _SIXTEEN_BITS:
            raise ValueError(
                "its pixels are 32-bit or signed integers, which do not say what value is white; "
                "save it with 8 or 16 bits unsigned, or give the model's inputs as a .npz file"
            )
        image = ImageOps.exif_transpose(image) or image
        if image.mode[0] in "IF":  # grey with more than 8 bits, which convert() would clip
            values = np.array(self._sized(_in_unit_range(image))).clip(0, 1)
            pixels = torch.from_numpy(values).expand(1 if self.grey else 3, -1, -1)
        else:
            values = np.array(self._sized(image.convert("L" if self.grey else "RGB")))
            pixels = torch.from_numpy(np.atleast_3d(values)).permute(2, 0, 1) / 255
        if not {len(self.mean), len(self.std)} <= {1, len(pixels)}:
            raise ValueError(
                f"The model takes {len(pixels)} channel(s). Give --mean and --std one number, or "
                "one for each channel."
            )
        mean, std = (torch.tensor(values).view(-1, 1, 1) for values in (self.mean, self.std))
        return (pixels - mean) / std

    def _sized(self, image: Image.Image) -> Image.Image:
        if self.size is None:
            return image
        method = Image.Resampling[self.interpolation.upper()]
        if self.resize is not None:
            from torchvision.transforms import functional  # slow to import

            return functional.center_crop(functional.resize(image, self.resize, method), self.size)
        wanted = (self.size[1], self.size[0])
        return image if image.size == wanted else ImageOps.fit(image, wanted, method)

    def __str__(self) -> str:
        size = "their own size" if self.size is None else f"{self.size[0]} x {self.size[1]}"
        if self.size is not None and self.resize is not None:
            size += f" (the centre, after a {self.interpolation} resize to {self.resize})"
        return f"images at {size}, scaled to [0, 1], mean {list(self.mean)}, std {list(self.std)}"


def _in_unit_range(image: Image.Image) -> Image.Image:
    values = np.asarray(image, np.float32)
    kind, white = ("floats", 1) if image.mode == "F" else ("integers", 2**16 - 1)
    # Half a step of an 8-bit image allows for rounding.
    if not (np.abs(values / white - 0.5) <= 0.5 + 0.5 / 255).all():
        raise ValueError(
            f"its pixels are {kind} from {values.min():g} to {values.max():g}, where 0 to {white} "
            "is expected; scale them, or give the model's inputs as a .npz file"
        )
    return Image.fromarray(values / np.float32(white))


def parse_numbers(text: str | None, option: str) -> tuple[float, ...] | None:
    if text is None:
        return None
    try:
        numbers = tuple(float(part) for part in text.strip("[]() ").replace(",", " ").split())
    except ValueError:
        numbers = ()
    if not numbers or (option == "--std" and min(numbers) <= 0):
        raise ValueError(f"{option} takes numbers such as 0.5 or 0.49,0.48,0.45; got {text!r}.")
    return numbers
