"""`linlap predict` and `linlap audit`, which write a row of CSV for each example."""

from collections.abc import Iterator
from typing import Annotated, Any

from torch import Tensor

from linlap import Prediction
from linlap.cli import options
from linlap.cli.csv_writer import prediction_tables, rounded, write_csv
from linlap.cli.datasets import NamedData
from linlap.cli.networks import load_posterior
from linlap.cli.options import leads, option
from linlap.likelihoods.decisions import Guarantees


def predict(
    posterior: options.Saved,
    model: options.Model,
    data: Annotated[str, option("cifar100, an image, a folder of images, or a .npz file with x.")],
    checkpoint: options.Checkpoint = None,
    out: options.Sheet = None,
    all_classes: Annotated[bool, option("Add every class's probability.", "--all-classes")] = False,
    level: Annotated[float, option("Of the intervals and conformal sets.")] = 0.9,
    by_class: options.ByClass = False,
    error: options.Error = None,
    false_alarms: options.FalseAlarms = None,
    approximate: Annotated[bool, option("Faster, by differences.", "--approximate")] = False,
    limit: options.Limit = None,
    device: options.Device = "cpu",
    quiet: options.Quiet = False,
) -> None:
    """Write predictions and their uncertainty as CSV."""
    if not leads():
        return
    loaded, open_data = load_posterior(posterior, model, checkpoint, device, out, data)
    examples = open_data(data, labelled=False).limited(limit)

    def some(rows: slice) -> Prediction:
        return loaded.predict(examples.inputs(rows.start, rows.stop), approximate=approximate)

    guarantees = Guarantees(level if by_class else None, by_class, error, false_alarms)
    shown = level, examples.classes, all_classes, guarantees
    write_csv(out, prediction_tables(some, examples.names, not quiet, *shown))


def audit(
    posterior: options.Saved,
    model: options.Model,
    data: Annotated[str, option("The training data that `linlap fit` was given.")],
    checkpoint: options.Checkpoint = None,
    out: options.Sheet = None,
    device: options.Device = "cpu",
    quiet: options.Quiet = False,
) -> None:
    """Write the training examples as CSV, with the likeliest wrong label first."""
    if not leads():
        return
    loaded, open_data = load_posterior(posterior, model, checkpoint, device, out, data)
    # A fit with --limit took the same examples as this does.
    fitted = loaded.notes.get("part", {}).get("fitted")
    examples = open_data(data, split="train").limited(fitted)
    prediction = loaded.leave_one_out(examples, progress=not quiet)
    log_probs = prediction.log_prob(examples.targets).reshape(len(examples), -1).sum(1)
    columns = {
        "input": examples.names,
        **dict(_targets(prediction, examples)),
        "log_prob": log_probs,
    }
    order = log_probs.argsort(stable=True).tolist()
    lists = {k: rounded(x, 7)[0] if isinstance(x, Tensor) else x for k, x in columns.items()}
    write_csv(out, [{name: [column[row] for row in order] for name, column in lists.items()}])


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
        yield "probability", probability
    elif given[0].numel() == 1:
        expected = prediction.probs if likelihood.classifies else prediction.distribution.location
        yield "label", given
        yield "predicted", expected
