"""The commands: demo, fit, calibrate, evaluate, predict and export, and the group gp."""

import json
import sys
import warnings
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated, Any

import typer

import linlap
from linlap.cli import datasets, gp, options, summary
from linlap.cli.export import export
from linlap.cli.networks import load_network, load_posterior
from linlap.cli.options import check_output, leads, option, save_fit
from linlap.cli.preprocessing import parse_numbers
from linlap.cli.sheets import audit, predict
from linlap.files import storage
from linlap.runtime.arguments import check_choice

_VIEWS: dict[str, Any] = {"auto": "auto", "mirrored": linlap.shifts.mirrored_views, "none": None}
Report = Annotated[Path | None, option("Also write an HTML page with plots.")]

app = typer.Typer(
    help=linlap.__doc__, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False
)
app.add_typer(gp.app, name="gp")


@app.command()
def demo(
    figure: Annotated[Path, option("Where to save the figure.")] = Path("linlap-demo.png"),
    report: Report = None,
    as_json: options.Json = False,
    quiet: options.Quiet = False,
) -> None:
    """Run the whole job, offline, on a small ResNet and scikit-learn's digits."""
    from linlap.cli.demo import run_demo  # its plots are slow to import

    check_output(figure, report)
    found = run_demo(figure.expanduser(), report and storage.check_writable(report), not quiet)
    saved = " and ".join(str(path) for path in (figure, report) if path)
    print(json.dumps(found.to_dict(), indent=2) if as_json else f"{found}\n\nSaved {saved}.")


@app.command()
def fit(
    model: options.Model,
    data: options.Data,
    out: Annotated[Path, option("Where to save the posterior.")] = Path("posterior.safetensors"),
    checkpoint: options.Checkpoint = None,
    likelihood: Annotated[
        str, option("Or binary, regression, heteroscedastic, poisson.")
    ] = "classification",
    class_weight: Annotated[
        str | None, option("As in training: 1,5. For binary, of a yes.")
    ] = None,
    missing: Annotated[str, option("refuse or ignore targets that are NaN.")] = "refuse",
    noise_std: Annotated[float | None, option("For regression; tuned if left out.")] = None,
    limit: options.Limit = None,
    mean: Annotated[str | None, option("Of the images in training, as 0.49,0.48,0.45.")] = None,
    std: Annotated[str | None, option("Of the images in training.")] = None,
    size: Annotated[int | None, option("Resize and crop images to this side.", min=1)] = None,
    classes: Annotated[Path | None, option("Class names in the model's order, one a line.")] = None,
    weights: Annotated[list[str] | None, option("last_layer, or a glob; repeatable.")] = None,
    prior: Annotated[str, option("g or isotropic.")] = "g",
    prior_precision: Annotated[float | None, option("Fix it rather than tune it.")] = None,
    per_layer: Annotated[bool, option("Tune a precision for each layer.", "--per-layer")] = False,
    samples: options.Samples = 32,
    solver: Annotated[str, option("auto, dual, sgd, cg or exact.")] = "auto",
    tolerance: options.Tolerance = None,
    mixed_precision: Annotated[bool, option("Allow bfloat16 where it is faster.")] = True,
    max_passes: options.MaxPasses = None,
    max_minutes: options.MaxMinutes = None,
    max_memory_gib: Annotated[float | None, option("Use no more memory than this.")] = None,
    dry_run: Annotated[bool, option("Only estimate the time and memory.", "--dry-run")] = False,
    predictive: Annotated[str, option("auto, or laplace for the paper's rule.")] = "auto",
    directions: Annotated[
        int | None, option("Save it compressed to this many; 0 is the cheapest.", min=0)
    ] = None,
    state: options.State = None,
    seed: int = 0,
    device: options.Device = "cpu",
    as_json: options.Json = False,
    quiet: options.Quiet = False,
) -> None:
    """Fit a posterior to a trained network and its training data."""
    check_output(out, checkpoint, data, state, classes)
    if per_layer and prior_precision is not None:
        raise ValueError("--per-layer tunes the precision that --prior-precision fixes. Give one.")
    loss = summary.read_likelihood(likelihood, class_weight, missing)
    network, preparation = load_network(model, checkpoint, device)
    preparation = preparation.updated(
        mean=parse_numbers(mean, "--mean"),
        std=parse_numbers(std, "--std"),
        size=size and (size, size),
    )
    names = datasets.read_class_names(classes) if classes else None
    whole = datasets.open_data(data, "train", preparation, names)
    examples = whole.limited(limit)
    if examples.preparation is None and (mean or std or size):
        raise ValueError(
            f"--mean, --std and --size apply to uint8 images, and {data} holds other arrays, which "
            "go to the model as they are. Leave those options out."
        )
    summary.check_classes(network, examples, likelihood)
    if directions is not None:
        summary.check_compression(network, examples, likelihood, directions, samples)
    if leads() and not quiet:
        print(
            f"Inputs: {examples.preparation or 'arrays as they are'}",
            *(f"with the file's {name}" for name in examples.by_row),
            sep="; ",
            file=sys.stderr,
        )
    job: dict[str, Any] = {
        "weights": "last_layer" if weights == ["last_layer"] else weights or None,
        "prior": prior,
        "prior_precision": "per_layer" if per_layer else prior_precision,
        "n_samples": samples,
        "solver": solver,
        "tolerance": tolerance,
        "mixed_precision": mixed_precision,
        "max_memory_gib": max_memory_gib,
    }
    if dry_run:
        if leads():
            found = linlap.estimate(network, examples, loss, **job)
            print(json.dumps(asdict(found), indent=2) if as_json else found)
        return
    known: dict[str, Any] = examples.by_row | (
        {} if noise_std is None else {"noise_std": noise_std}
    )
    posterior = linlap.fit(
        network,
        examples,
        loss,
        **job,
        **known,
        predictive=predictive,
        max_passes=max_passes,
        max_minutes=max_minutes,
        state=state,
        seed=seed,
        distributed=True,
        progress=not quiet,
    )
    if not leads():
        return
    if directions is not None:
        posterior = posterior.compressed(examples, directions, progress=not quiet)
    posterior.notes = {
        "preparation": asdict(examples.preparation or preparation),
        "classes": examples.classes,
    }
    if len(examples) < len(whole):
        posterior.notes["part"] = {"fitted": len(examples), "of": len(whole)}
    save_fit(posterior.save, out)
    text = summary.with_caveat(f"{summary.tuning_table(posterior)}\nSaved {out}.", posterior)
    print(json.dumps(summary.describe(posterior), indent=2) if as_json else text)


@app.command()
def evaluate(
    posterior: options.Saved,
    model: options.Model,
    data: options.Data,
    checkpoint: options.Checkpoint = None,
    limit: options.Limit = None,
    views: Annotated[
        str, option("For the joint score: auto, mirrored, or none to skip it.")
    ] = "auto",
    report: Report = None,
    ood: Annotated[str | None, option("Unfamiliar inputs for the report, as cifar10.")] = None,
    report_limit: Annotated[int, option("Images for its shift and OOD parts.", min=2)] = 500,
    device: options.Device = "cpu",
    as_json: options.Json = False,
    quiet: options.Quiet = False,
) -> None:
    """Score a posterior, beside the plain network, on held-out data."""
    check_choice("--views", views, tuple(_VIEWS))
    if ood and not report:
        raise ValueError("--ood adds a section to the report. Give --report too.")
    loaded, open_data = load_posterior(posterior, model, checkpoint, device, report, data)
    examples = open_data(data).limited(limit)
    if views == "mirrored" and examples.load(0).ndim != 3:
        raise ValueError(f"--views mirrored is for images, and {data} holds none. Leave it out.")
    unfamiliar = open_data(ood, labelled=False).limited(report_limit) if ood else None
    result = linlap.evaluate(
        loaded, examples, views=_VIEWS[views], distributed=True, progress=not quiet
    )
    if not leads():
        return
    result = replace(result, verdict=summary.with_caveat(result.verdict, loaded))
    print(json.dumps(result.to_dict(), indent=2) if as_json else result)
    if report:
        from linlap.cli.report import write_report  # its plots are slow to import

        title = f"{posterior.name} on {Path(data).name}"
        sample, strange = (
            examples.limited(report_limit),
            unfamiliar.inputs() if unfamiliar else None,
        )
        write_report(report, title, loaded, result, (sample.inputs(), sample.targets), strange)


@app.command()
def calibrate(
    posterior: options.Saved,
    model: options.Model,
    data: Annotated[str, option("Examples that training has not seen, with labels or not.")],
    checkpoint: options.Checkpoint = None,
    out: Annotated[Path | None, option("Where to save it; by default, in its own file.")] = None,
    objective: Annotated[str, option("nll, or joint for the joint score.")] = "nll",
    no_labels: Annotated[bool, option("Ignore labels and subfolders.", "--no-labels")] = False,
    limit: options.Limit = None,
    device: options.Device = "cpu",
    as_json: options.Json = False,
    quiet: options.Quiet = False,
) -> None:
    """Tune a posterior on held-out data, which also gives it decisions with a guarantee."""
    out = out or posterior
    check_output(out, checkpoint, data)
    loaded, open_data = load_posterior(posterior, model, checkpoint, device, None, data)
    examples = open_data(data, False if no_labels else None, "val").limited(limit)
    loaded.calibrate(examples, objective, not quiet, distributed=True)
    if not leads():
        return
    save_fit(loaded.save, out)
    tuned = {"examples": len(examples), "temperature": loaded.temperature, "spread": loaded.spread}
    tuned["labelled"] = examples.targets is not None
    text = "Calibrated on {examples:,} examples, at a temperature of {temperature:.3g}."
    text += "" if tuned["labelled"] else " They had no labels, which sets and accepted need."
    print(json.dumps(tuned, indent=2) if as_json else f"{text.format(**tuned)} Saved {out}.")


for command in (predict, audit, export):
    app.command()(command)


def main() -> None:
    if not leads():
        warnings.simplefilter("ignore")
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    try:
        app()
    except (ValueError, TypeError, OSError, MemoryError, RuntimeError) as error:
        sys.exit(f"error: {error}")
