"""Predictions as CSV."""

import csv
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from tqdm.auto import tqdm

from linlap import Prediction
from linlap.files import storage
from linlap.likelihoods.decisions import Guarantees, decide

_BATCH = 64


def prediction_tables(
    predict: Callable[[slice], Prediction],
    names: Sequence[Any],
    progress: bool,
    level: float = 0.9,
    classes: Sequence[str] | None = None,
    all_classes: bool = False,
    guarantees: Guarantees | None = None,
) -> Iterator[dict[str, Sequence[Any]]]:
    """Yield the columns for a batch of the names at a time. `predict` is given their rows."""
    thresholds = None
    for start in tqdm(range(0, len(names), _BATCH), "predicting", disable=not progress, delay=1):
        rows = slice(start, start + _BATCH)
        columns = {"input": names[rows]}
        prediction = predict(rows)
        if thresholds is None:
            # The level also serves plain intervals, so held-out examples need not reach it.
            thresholds = prediction.held_out.thresholds(
                prediction.likelihood, guarantees or Guarantees(), warn=True, usual_level=level
            )
        columns.update(_columns(prediction, classes, all_classes, level, thresholds))
        yield columns


def _columns(
    prediction: Prediction,
    classes: Sequence[str] | None,
    all_classes: bool,
    level: float,
    thresholds: dict[str, torch.Tensor],
) -> Iterator[tuple[str, Any]]:
    if prediction.mean.ndim > 2:
        raise ValueError(
            f"Outputs of shape {tuple(prediction.mean.shape[1:])} do not fit in a row. Call "
            "posterior.predict from Python."
        )
    targets, exclusive = prediction.distribution, prediction.likelihood.exclusive
    tables, decided = targets.columns(level), decide(targets, thresholds)
    names = classes or range(prediction.mean.shape[-1])
    if exclusive:
        yield "class", [names[guess] for guess in prediction.probs.argmax(1).tolist()]
    for end in ("lower", "upper"):
        if end in decided:
            tables[f"conformal_{end}_{100 * level:g}"] = decided[end]
    for name, table in tables.items():
        columns = rounded(table)
        for number, column in enumerate(columns):
            yield (name if len(columns) == 1 else f"{name}_{number}"), column
    if "sets" in decided:
        sets = decided["sets"].reshape(len(prediction), -1)
        labels = names if exclusive else range(sets.shape[1])
        members = ([str(labels[i]) for i in row.nonzero()[:, 0].tolist()] for row in sets)
        yield f"set_{100 * level:g}", [" | ".join(row) for row in members]
    for name in ("accepted", "unfamiliar"):
        if name in decided:
            yield name, decided[name].int().tolist()
    if all_classes and exclusive:
        for label, column in zip(names, rounded(prediction.probs), strict=True):
            yield f"p_{label}", column


def rounded(table: torch.Tensor, digits: int = 0) -> list[list[Any]]:
    """Return the columns, by default without the digits that their precision does not hold."""
    digits = digits or (12 if table.dtype == torch.float64 else 7)
    columns = table.reshape(len(table), -1).T.tolist()
    return [
        [float(f"{x:.{digits}g}") if isinstance(x, float) else x for x in own] for own in columns
    ]


def write_csv(path: Path | None, tables: Iterable[dict[str, Sequence[Any]]]) -> None:
    """Write to standard output, or to a file that appears only when it is complete."""
    with ExitStack() as stack:
        file = sys.stdout
        if path is not None:
            scratch = stack.enter_context(storage.replacing(path))
            file = stack.enter_context(scratch.open("w", encoding="utf-8", newline=""))
        # Lines end in a line feed. csv quotes a carriage return only if it is to end lines too.
        lines = SimpleNamespace(write=lambda line: file.write(line.removesuffix("\r\n") + "\n"))
        for number, columns in enumerate(tables):
            rows = [columns] * (not number) + list(zip(*columns.values(), strict=True))
            csv.writer(lines).writerows(map(cell, row) for row in rows)


def cell(value: Any) -> Any:
    """Keep a spreadsheet from running text as a formula."""
    return f"'{value}" if isinstance(value, str) and value.lstrip()[:1] in tuple("=+-@") else value
