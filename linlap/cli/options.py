"""Options and checks that several commands share."""

import os
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from linlap.files import storage
from linlap.runtime import processes


def option(text: str, *names: str, **settings: Any) -> Any:
    return typer.Option(*names, help=text, **settings)


Model = Annotated[str, option("resnet20, resnet32, a torchvision name, or module:callable.")]
Checkpoint = Annotated[Path | None, option("The trained weights: .safetensors, .pt or .ckpt.")]
Data = Annotated[str, option("cifar100, a folder of class folders, or a .npz file with x and y.")]
Limit = Annotated[int | None, option("Use only this many examples, chosen at random.", min=1)]
Saved = Annotated[Path, typer.Argument(help="The file that `linlap fit` wrote.")]
Device = Annotated[str, option("Where the model runs.")]
Json = Annotated[bool, option("Print JSON instead of a table.", "--json")]
Quiet = Annotated[bool, option("Show no progress.", "--quiet")]
Samples = Annotated[int, option("How many posterior samples to draw.")]
Tolerance = Annotated[float | None, option("The relative error at which the solves stop.")]
MaxPasses = Annotated[float | None, option("Stop after this many passes.")]
MaxMinutes = Annotated[float | None, option("Stop after this long.")]
State = Annotated[Path | None, option("Keep progress here; run again to resume.")]
Sheet = Annotated[Path | None, option("The CSV file; by default, standard output.")]
Error = Annotated[float | None, option("Of the accepted answers; 0.05 if left out.")]
FalseAlarms = Annotated[float | None, option("Of the unfamiliar flag; 0.05 if left out.")]
ByClass = Annotated[bool, option("Have the conformal sets cover each class.", "--by-class")]


def leads() -> bool:
    """Under torchrun, whether this is the one process that prints and saves."""
    return not processes.is_launched() or os.environ["RANK"] == "0"


def own_device(device: str) -> str:
    """Return the device, if it works. Under torchrun, "cuda" means this process's own GPU."""
    if device == "cuda" and "LOCAL_RANK" in os.environ:
        device = f"cuda:{os.environ['LOCAL_RANK']}"
    try:
        torch.zeros(1, device=device).cpu()
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).partition("\n")[0].partition(". ")[0]  # torch may list every backend
        raise ValueError(f"Cannot use the device {device!r}: {cause}. Try --device cpu.") from error
    return device


def check_output(path: Path | None, *others: Path | str | None) -> None:
    target = path and storage.check_writable(path).resolve()
    if any(other and Path(other).expanduser().resolve() == target for other in others):
        raise ValueError(f"{path} is also one of this command's other files. Write somewhere else.")


def save_fit(save: Callable[[Path], None], path: Path) -> None:
    """Save a finished fit. If that fails, as on a full disk, keep it elsewhere and say where."""
    try:
        return save(path)
    except OSError as error:
        failure = error
    for folder in (tempfile.gettempdir, Path.home):
        with suppress(OSError):
            spare = Path(folder()) / f"linlap-{os.getpid()}-{path.name}"
            save(spare)
            break
    else:
        while sys.stdin.isatty():
            print(failure, file=sys.stderr)
            with suppress(OSError):
                spare = Path(typer.prompt("The fit is still in memory. Save it as", path, err=True))
                save(spare)
                break
        else:
            raise failure
    if spare != path:
        raise OSError(f"{failure} The fit is not lost: it is saved as {spare}.")
