"""What `linlap fit` checks before it starts, and what it says of its result."""

from dataclasses import asdict, replace
from typing import Any

from torch import nn

from linlap import Posterior
from linlap.cli.datasets import NamedData
from linlap.cli.preprocessing import parse_numbers
from linlap.laplace.model.checks import checked_outputs
from linlap.laplace.predictive.compression import check_sizes
from linlap.laplace.predictive.surrogate import last_layer
from linlap.likelihoods import Likelihood, names
from linlap.metrics.evaluation import format_table
from linlap.network.network import Network


def read_likelihood(name: str, class_weight: str | None, missing: str) -> Likelihood:
    likelihood: Any = names.resolve(name)
    options: dict[str, Any] = {"missing": missing}
    if class_weight is not None:
        if not likelihood.classifies:
            raise ValueError("--class-weight is for classification and binary. Leave it out.")
        key = "class_weight" if likelihood.exclusive else "pos_weight"
        options[key] = parse_numbers(class_weight, "--class-weight")
    return replace(likelihood, **options)


def check_classes(model: nn.Module, examples: NamedData, likelihood: str) -> None:
    """Refuse class names that cannot be the model's: one too few would shift every later label."""
    if examples.classes is None or likelihood != "classification":
        return
    network = Network(model)
    outputs = checked_outputs(network, network.prepare(examples.inputs(0, 2)))
    if outputs.shape[-1] != len(examples.classes):
        raise ValueError(
            f"The model has {outputs.shape[-1]} outputs, but there are {len(examples.classes)} "
            f"classes, which begin {list(examples.classes[:3])}. Give --classes a file with the "
            "model's classes in order, one to a line and with no heading."
        )


def check_compression(
    model: nn.Module, examples: NamedData, likelihood: str, directions: int, samples: int
) -> None:
    """Refuse before the fit what compression would refuse after it."""
    check_sizes(directions, samples, len(examples))
    network = Network(model, paired=likelihood == "heteroscedastic")
    last_layer(network, network.prepare(examples.inputs(0, 2)))


def describe(posterior: Posterior) -> dict[str, Any]:
    last = posterior.history[-1]
    return {
        "solver": posterior.solver,
        "n_samples": posterior.n_samples,
        "converged": posterior.converged,
        "prior_precision": last.prior_precision,
        "noise_std": last.noise_std,
        "effective_dimension": last.effective_dimension,
        # JSON has no infinity, which is the error of a solve that was cut off in its first pass.
        "history": [
            asdict(r) | {"error": r.error if r.error < 1e300 else None} for r in posterior.history
        ],
    }


def tuning_table(posterior: Posterior) -> str:
    rows = [["round", "prior precision", "effective dimension", "error", "passes", "seconds"]]
    for number, entry in enumerate(posterior.history, start=1):
        precision = entry.prior_precision
        rows.append(
            [
                str(number),
                "by layer" if isinstance(precision, dict) else f"{precision:.4g}",
                f"{entry.effective_dimension:,.1f} +- {entry.effective_dimension_error:.1f}",
                f"{entry.error:.2g}",
                f"{entry.passes:.1f}",
                f"{entry.seconds:.0f}",
            ]
        )
    return f"{format_table(rows)}\n{posterior}"


def with_caveat(text: str, posterior: Posterior) -> str:
    """Add that the posterior was fitted with --limit, if it was."""
    match posterior.notes.get("part"):
        case {"fitted": int(fitted), "of": int(whole)}:
            return (
                f"{text}\nThis posterior was fitted on a part of the training data, {fitted:,} of "
                f"{whole:,} examples.\nIt gains less than one from all of it: fit without --limit."
            )
    return text
