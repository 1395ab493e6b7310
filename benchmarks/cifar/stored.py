"""Predictions that are kept on disk in pieces, so that a run can be resumed or scored again."""

import json
import sys
import time
from collections.abc import Callable
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import NoReturn

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from linlap import Prediction
from linlap.files import storage
from linlap.likelihoods import Categorical
from linlap.rule import Rule

Predictor = Callable[[Tensor], Prediction]
PIECE = 250  # images


def incomplete() -> NoReturn:
    """What prepares predictions for a script that can only read them."""
    sys.exit("Some predictions are missing. Run comparison.py to its end, with this --scored.")


class Stored:
    """One method's predictions. `prepare` is called only if a piece is missing."""

    def __init__(self, folder: Path, prepare: Callable[[], Predictor]) -> None:
        self._folder, self._prepare = folder, cache(prepare)
        self.seconds_per_image: list[float] = []
        folder.mkdir(parents=True, exist_ok=True)

    def __call__(self, name: str, images: Tensor) -> Prediction:
        """`name` stands for these images, of which an earlier call may have had more or fewer."""
        pieces = [
            self._piece(self._folder / f"{name}-{number}-{len(part)}.safetensors", part)
            for number, part in enumerate(images.split(PIECE))
        ]
        found = {key: torch.cat([piece[key] for piece in pieces], dim=1) for key in pieces[0]}
        rule = json.loads((self._folder / "rule.json").read_text())
        temperature, deviations = rule.pop("temperature"), found.pop("deviations")
        fields = {key: value[0] for key, value in found.items()} | {"rule": Rule(**rule)}
        return Prediction(fields.pop("mean"), deviations, Categorical(-1), temperature, **fields)

    def _piece(self, path: Path, images: Tensor) -> dict[str, Tensor]:
        if not path.exists():
            predict, start = self._prepare(), time.perf_counter()
            found = predict(images)
            fields = {key: getattr(found, key) for key in ("mean", "gap", "features")}
            arrays = {key: value[None] for key, value in fields.items() if value is not None}
            arrays["deviations"] = found.deviations
            rule = asdict(found.rule) | {"temperature": found.temperature}
            (self._folder / "rule.json").write_text(json.dumps(rule))
            arrays = {key: value.cpu().contiguous().clone() for key, value in arrays.items()}
            self.seconds_per_image.append((time.perf_counter() - start) / len(images))
            with storage.replacing(path) as scratch:
                save_file(arrays, scratch)
        return load_file(path)
