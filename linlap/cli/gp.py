"""`linlap gp`: Gaussian process regression on a CSV table."""

import json
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from linlap import gp, kernels
from linlap.cli import options
from linlap.cli.csv_reader import read_table
from linlap.cli.csv_writer import prediction_tables, write_csv
from linlap.cli.options import check_output, leads, option, own_device, save_fit
from linlap.metrics.evaluation import format_table
from linlap.runtime.arguments import check_choice
from linlap.runtime.devices import working_device

app = typer.Typer(help="Gaussian process regression on a CSV table.", no_args_is_help=True)

_KERNELS = {
    kind.__name__.lower(): kind
    for kind in (kernels.Matern52, kernels.Matern32, kernels.Matern12, kernels.RBF)
}
Csv = Annotated[Path, typer.Argument(help="A CSV file with a row for each point.")]
NoHeader = Annotated[bool, option("The columns have no names: call them 1, 2, ...", "--no-header")]
DecimalComma = Annotated[bool, option("Numbers are written as 1,5.", "--decimal-comma")]


@app.command()
def fit(
    table: Csv,
    target: Annotated[str | None, option("The column to predict; by default, the last.")] = None,
    ignore: Annotated[list[str] | None, option("A column that is no input; repeatable.")] = None,
    out: Annotated[Path, option("Where to save the posterior.")] = Path("gp.safetensors"),
    kernel: Annotated[str, option(f"One of {', '.join(_KERNELS)}.")] = "matern52",
    noise_std: Annotated[float | None, option("In the target's units; learnt if left out.")] = None,
    noise_column: Annotated[str | None, option("The column with each row's noise_std.")] = None,
    samples: options.Samples = 64,
    solver: Annotated[str, option("auto, exact, cg, dual or sgd.")] = "auto",
    tolerance: options.Tolerance = None,
    max_passes: options.MaxPasses = None,
    max_minutes: options.MaxMinutes = None,
    state: options.State = None,
    seed: int = 0,
    no_header: NoHeader = False,
    decimal_comma: DecimalComma = False,
    device: options.Device = "cpu",
    as_json: options.Json = False,
    quiet: options.Quiet = False,
) -> None:
    """Learn the kernel and the noise from a table, and save the posterior."""
    check_output(out, table, state)
    check_choice("--kernel", kernel.lower(), tuple(_KERNELS))
    if noise_column and noise_std is not None:
        raise ValueError("Give --noise-std or --noise-column, not both.")
    noise = [noise_column] if noise_column else []
    data = read_table(table, [target, *noise] if target else noise, not no_header, decimal_comma)
    data = data.without_totals()
    others = [name for name in data.names if all(data.find(name) != data.find(n) for n in noise)]
    target = data.names[data.find(target)] if target else others[-1]
    left_out = {data.find(name) for name in [target, *noise, *(ignore or [])]}
    inputs = [name for place, name in enumerate(data.names) if place not in left_out]
    empty = [name for name in inputs if data.is_empty(name)]
    inputs = [name for name in inputs if name not in empty]
    if not inputs:
        raise ValueError(
            f"{table} has no input columns beside {target!r}. Separate its columns with commas, "
            "semicolons or tabs." + " If commas do, leave out --decimal-comma." * decimal_comma
        )
    values = data.numbers([*inputs, target]).to(_with_float64(device))
    # A constant column says nothing of how the target changes with it.
    varying = (values.amax(0) > values.amin(0))[:-1].tolist()
    if not any(varying):
        raise ValueError(f"Every row of {table} has the same inputs, so there is nothing to fit.")
    used = [name for name, varies in zip(inputs, varying, strict=True) if varies]
    posterior = gp.fit(
        _KERNELS[kernel.lower()](),
        values[:, :-1][:, varying],
        values[:, -1],
        noise_std=data.numbers(noise)[:, 0] if noise else noise_std,
        prior_mean="average",
        n_samples=samples,
        solver=solver,
        tolerance=tolerance,
        max_passes=max_passes,
        max_minutes=max_minutes,
        state=state,
        seed=seed,
        distributed=True,
        progress=not quiet,
    )
    if not leads():
        return
    posterior.notes = {"inputs": used, "target": target}
    save_fit(posterior.save, out)
    constant = [name for name in inputs if name not in used]
    summary = _describe(posterior) | {"rows": len(values), "constant_columns": constant}
    summary["empty_columns"] = empty
    print(
        json.dumps(summary, indent=2) if as_json else f"{_text(summary)}\n{posterior}\nSaved {out}."
    )


def _with_float64(device: str) -> torch.device:
    if (working := working_device(device := own_device(device))) != torch.device(device):
        warnings.warn(f"{device} has no float64, so this runs on the CPU.", stacklevel=2)
    return working


def _describe(posterior: gp.Posterior) -> dict[str, Any]:
    learnt = vars(posterior.kernel)
    lengths = torch.tensor(learnt["lengthscale"], dtype=torch.float64).flatten().tolist()
    return {
        "target": posterior.notes["target"],
        "solver": posterior.solver,
        "converged": posterior.converged,
        "noise_std": posterior.noise_std,
        "signal_std": learnt["signal_std"],
        "lengthscales": dict(zip(posterior.notes["inputs"], lengths, strict=True)),
    }


def _text(summary: dict[str, Any]) -> str:
    rows = [["target", summary["target"]]]
    rows += [
        [name.replace("_", " "), f"{summary[name]:.4g}"] for name in ("noise_std", "signal_std")
    ]
    rows += [[f"length-scale of {name}", f"{v:.4g}"] for name, v in summary["lengthscales"].items()]
    for kind in ("constant", "empty"):
        rows += [[name, f"{kind}: left out"] for name in summary[f"{kind}_columns"]]
    return format_table(rows)


@app.command()
def predict(
    posterior: Annotated[Path, typer.Argument(help="The file that `linlap gp fit` wrote.")],
    table: Csv,
    out: options.Sheet = None,
    level: Annotated[float, option("The probability that the interval holds.")] = 0.9,
    no_header: NoHeader = False,
    decimal_comma: DecimalComma = False,
    device: options.Device = "cpu",
    quiet: options.Quiet = False,
) -> None:
    """Write each row's prediction and interval, in the target's units, as CSV."""
    if not leads():
        return
    check_output(out, posterior, table)
    loaded = gp.load(posterior, device=_with_float64(device))
    if "inputs" not in loaded.notes:
        raise ValueError(
            f"{posterior} does not name its input columns, as `linlap gp fit` did not write it. "
            "Load it with linlap.gp.load, and set notes['inputs'] or predict from Python."
        )
    inputs = loaded.notes["inputs"]
    data = read_table(table, inputs, not no_header, decimal_comma)
    if no_header and loaded.notes.get("skips_empty_columns"):
        data = replace(data, names=[str(place + 1) for place in range(len(data.names))])
    x = data.numbers(inputs)
    names = range(1, len(x) + 1)
    write_csv(out, prediction_tables(lambda rows: loaded.predict(x[rows]), names, not quiet, level))
