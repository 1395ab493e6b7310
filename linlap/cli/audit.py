"""`linlap audit`: the training examples as CSV, with the most suspect label first."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

from linlap import Prediction
from linlap.cli.csv_writer import write_rows
from linlap.cli.datasets import NamedData
from linlap.cli.networks import load_posterior
from linlap.cli.options import (
    Checkpoint,
    Device,
    Model,
    Quiet,
    Saved,
    Sheet,
    check_output,
    leads,
    option,
    writing,
)


def audit(
    posterior: Saved,
    model: Model,
    data: Annotated[str, option("The training data that `linlap fit` was given.")],
    checkpoint: Checkpoint = None,
    out: Sheet = None,
    device: Device = "cpu",
    quiet: Quiet = False,
) -> None:
    """Write the training examples as CSV, with the likeliest wrong label first."""
    if not leads():
        return
    if out:
        check_output(out, posterior, checkpoint, Path(data))
    loaded, open_data = load_posterior(posterior, model, checkpoint, device)
    # A fit with --limit took the same examples as this does.
    fitted = loaded.notes.get("part", {}).get("fitted")
    examples = open_data(data, split="train").limited(fitted)
    prediction = loaded.leave_one_out(examples, progress=not quiet)
    log_probs = prediction.log_prob(examples.targets).reshape(len(examples), -1).sum(1).tolist()
    columns = {"input": examples.names, **dict(_targets(prediction, examples))}
    columns["log_prob"] = log_probs
    with writing(out) as file:
        write_rows(file, [columns])
        for row in sorted(range(len(examples)), key=log_probs.__getitem__):
            values = (column[row] for column in columns.values())
            write_rows(file, [(float(f"{x:.7g}") if isinstance(x, float) else x for x in values)])


def _targets(prediction: Prediction, examples: NamedData) -> Iterator[tuple[str, Any]]:
    """Yield what was given and what is predicted, if an example has a single target."""
    likelihood, given = prediction.likelihood, examples.targets
    assert given is not None
    if likelihood.exclusive and prediction.mean.ndim == 2:
        names = examples.classes or range(prediction.mean.shape[1])
        aligned = likelihood.align(prediction.mean, given)
        labels, counted = likelihood.labels(aligned).tolist(), likelihood.observed(aligned).tolist()
        yield "label", [names[label] if counted[row] else "" for row, label in enumerate(labels)]
        probability, guess = prediction.probs.max(1)
        yield "predicted", [names[label] for label in guess.tolist()]
        yield "probability", probability.tolist()
    elif given[0].numel() == 1:
        expected = prediction.probs if likelihood.classifies else prediction.distribution.location
        yield "label", given.flatten().tolist()
        yield "predicted", expected.flatten().tolist()
