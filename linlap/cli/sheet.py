"""Predictions as CSV."""

import csv
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TextIO

import torch
from tqdm.auto import tqdm

from linlap import Prediction
from linlap.likelihoods import Categorical
from linlap.likelihoods.continuous import Continuous

_BATCH = 64


def write_predictions(
    predict: Callable[[slice], Prediction],
    names: Sequence[Any],
    file: TextIO,
    progress: bool,
    *,
    classes: Sequence[str] | None = None,
    all_classes: bool = False,
    level: float = 0.9,
) -> None:
    """Write a row for each name. `predict` gives the prediction for some of the rows."""
    writer = csv.writer(file, lineterminator="\n")
    for start in tqdm(range(0, len(names), _BATCH), "predicting", disable=not progress, delay=1):
        rows = slice(start, start + _BATCH)
        columns = {"input": names[rows]}
        columns.update(_columns(predict(rows), classes, all_classes, level))
        if start == 0:
            writer.writerow(map(_cell, columns))
        writer.writerows(map(_cell, row) for row in zip(*columns.values(), strict=True))


def _columns(
    prediction: Prediction, classes: Sequence[str] | None, all_classes: bool, level: float
) -> Iterator[tuple[str, Any]]:
    if prediction.mean.ndim > 2:
        raise ValueError(
            f"Outputs of shape {tuple(prediction.mean.shape[1:])} do not fit in a row. Call "
            "posterior.predict from Python."
        )
    likelihood = prediction.likelihood
    if isinstance(likelihood, Continuous):
        lower, upper = prediction.interval(level)
        tables = {
            "mean": likelihood.location(prediction.mean),
            "model_std": likelihood.location_variance(
                prediction.deviations, prediction.variance
            ).sqrt(),
            "total_std": prediction.total_variance.sqrt(),
            f"lower_{100 * level:g}": lower,
            f"upper_{100 * level:g}": upper,
        }
    else:
        probs = prediction.probs
        tables = {
            "probability": probs,
            "entropy": prediction.entropy,
            "mutual_information": prediction.mutual_information,
        }
        if isinstance(likelihood, Categorical):
            tables["probability"], guesses = probs.max(1)
            yield "class", [classes[guess] if classes else guess for guess in guesses.tolist()]
    for name, table in tables.items():
        columns = _rounded(table)
        for number, column in enumerate(columns):
            yield (name if len(columns) == 1 else f"{name}_{number}"), column
    if all_classes and isinstance(likelihood, Categorical):
        for number, column in enumerate(_rounded(probs)):
            yield f"p_{classes[number] if classes else number}", column


def _rounded(table: torch.Tensor) -> list[list[float]]:
    """Return the columns, without the digits that their precision does not hold."""
    digits = 12 if table.dtype == torch.float64 else 7
    columns = table.reshape(len(table), -1).T.tolist()
    return [[float(f"{value:.{digits}g}") for value in column] for column in columns]


def _cell(value: Any) -> Any:
    """Keep a spreadsheet from running text as a formula."""
    return f"'{value}" if isinstance(value, str) and value.lstrip()[:1] in tuple("=+-@") else value
