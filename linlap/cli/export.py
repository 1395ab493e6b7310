"""`linlap export`: a posterior as a program that runs without linlap."""

import io
import json
import os
import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import torch
from torch import Tensor

from linlap.cli import options
from linlap.cli.networks import load_posterior
from linlap.cli.options import check_output, leads, option
from linlap.export.tracing import free_axes
from linlap.files import storage
from linlap.laplace.posterior import predictive_of
from linlap.laplace.predictive.compression import INPUTS
from linlap.likelihoods.decisions import Guarantees
from linlap.network.pytree import count, map_tensors, take, tensors

_AGREEMENT = 0.01  # relative, between the written program and the module
# Protobuf ends at 2 GiB. This leaves room for the graph, and is where torch's own writer splits.
_ONE_FILE_BYTES = 1536 * 2**20


def export(
    posterior: options.Saved,
    model: options.Model,
    checkpoint: options.Checkpoint = None,
    out: Annotated[Path, option("A .pt2 file for torch.export, or .onnx.")] = Path("posterior.pt2"),
    data: Annotated[
        str | None, option("Inputs like those it will serve; no labels needed.")
    ] = None,
    directions: Annotated[
        int | None, option("Compress it, on --data, to this many.", min=0)
    ] = None,
    limit: Annotated[int, option("Compress on no more of them than this.", min=1)] = INPUTS,
    level: Annotated[float | None, option("Of the conformal outputs; 0.9 if left out.")] = None,
    by_class: options.ByClass = False,
    simultaneous: Annotated[
        bool, option("Have the conformal intervals hold all outputs at once.", "--simultaneous")
    ] = False,
    error: options.Error = None,
    false_alarms: options.FalseAlarms = None,
    device: options.Device = "cpu",
    quiet: options.Quiet = False,
) -> None:
    """Write the network and its posterior as one program, for torch alone or for ONNX."""
    if not leads():
        return
    onnx = out.suffix.lower() == ".onnx"
    if not onnx and out.suffix != ".pt2":
        raise ValueError(f"--out must end in .pt2 or .onnx, which says its format; got {out}.")
    if onnx and not all(map(find_spec, ("onnxscript", "onnxruntime"))):
        raise ValueError('ONNX needs linlap\'s extra of that name: pip install ".[onnx]".')
    check_output(_data_file(out) if onnx else None, posterior, checkpoint, data)
    if directions is not None and data is None:
        raise ValueError("--directions compresses the posterior on some inputs. Give --data too.")
    loaded, open_data = load_posterior(posterior, model, checkpoint, device, out, data)
    glm = predictive_of(loaded)
    network, calibrated = glm.network, glm.calibration and glm.calibration.scores
    if data is None and network.example is None:
        raise ValueError(f"{posterior} does not say what inputs it takes. Give --data.")
    inputs = network.example
    if data is not None:
        examples = open_data(data, labelled=False, split="val")
        inputs = network.prepare(examples.limited(3).inputs())
        if directions is not None:
            some = examples.limited(min(limit, INPUTS)).inputs()
            loaded = loaded.compressed(some, directions, progress=not quiet)
            if calibrated:
                warnings.warn(
                    "Compression drops the decisions of a calibrated posterior. To export them, "
                    "fit with --directions, calibrate that file, and export it as it is.",
                    stacklevel=1,
                )
    module = loaded.module(inputs)
    module.decide_with(Guarantees(level, by_class, error, false_alarms, simultaneous), warn=True)
    if module.obstacle:
        raise ValueError(f"{posterior} cannot be exported. {module.obstacle}")

    # The program keeps its example, which therefore is not to be the user's data.
    example = map_tensors(torch.ones_like, take(inputs, [0, 0, 0]))
    args, kwargs = network.arguments(example)
    shapes = torch.export.ShapesCollection()
    for x, axes in zip(tensors(example), free_axes(tensors(example)), strict=True):
        shapes[x] = axes
    program = torch.export.export(module, args, kwargs, dynamic_shapes=shapes)
    trial = network.arguments(take(inputs, [0, count(inputs) - 1]))
    expected = module(*trial[0], **trial[1])
    with _replacing_with_data(out) as scratch:
        write = _write_onnx if onnx else _write_program
        found = write(program, scratch, json.dumps(loaded.notes), list(expected), *trial)
        for (name, value), other in zip(expected.items(), found, strict=True):
            # A decision at its threshold may flip by rounding; what it follows from is checked.
            if value.dtype == torch.bool:
                continue
            if not (other.to(value) - value).norm() <= _AGREEMENT * (value.norm() + _AGREEMENT):
                raise RuntimeError(f"The exported program gives another {name}, and is not kept.")
        split = _data_file(scratch).exists()
    taken = ", ".join(f"({', '.join(['N', *map(str, x.shape[1:])])})" for x in tensors(example))
    print(
        f"Saved {out}. It takes {taken}, prepared as for the fit, and gives {', '.join(expected)}."
    )
    if split:
        print(f"Its weights are in {_data_file(out)}. Keep that file beside it, under that name.")


def _data_file(path: Path) -> Path:
    """Return where ONNX keeps the weights that this file cannot hold."""
    return Path(f"{path.expanduser().resolve()}.data")


@contextmanager
def _replacing_with_data(path: Path) -> Iterator[Path]:
    """Yield a scratch path. It and its data file, if any, replace `path`'s together, or neither."""
    data = _data_file(path)
    # In a folder, since an ONNX file holds its data file's final name.
    with storage.scratch_folder(data.parent) as folder:
        written, earlier = Path(folder, data.stem), Path(folder, f"{data.name}.earlier")
        moved = False
        try:
            with storage.replacing(path) as scratch:
                yield written
                if _data_file(written).exists():
                    with _data_file(written).open("rb+") as file:
                        os.fsync(file.fileno())
                    if data.exists():
                        shutil.copymode(data, _data_file(written))
                        data.replace(earlier)
                    moved = True
                    _data_file(written).replace(data)
                written.replace(scratch)
        except BaseException:
            if earlier.exists():
                earlier.replace(data)
            elif moved:
                data.unlink(missing_ok=True)
            raise


def _write_program(
    program: Any, path: Path, notes: str, names: list[str], args: Any, kwargs: Any
) -> list[Tensor]:
    """Write the file, and return its outputs for these arguments."""
    # In memory first: torch's own writer hides the cause when a disk is full.
    content = io.BytesIO()
    torch.export.save(program, content, extra_files={"notes.json": notes})
    path.write_bytes(content.getbuffer())
    return list(program.module()(*args, **kwargs).values())


def _write_onnx(
    program: Any, path: Path, notes: str, names: list[str], args: Any, kwargs: Any
) -> list[Tensor]:
    import onnxruntime

    converted: Any = torch.onnx.export(program, output_names=names, verbose=False)
    converted.model.metadata_props["notes"] = notes
    size = sum(value.const_value.nbytes for value in converted.model.graph.initializers.values())
    converted.save(path, external_data=size > _ONE_FILE_BYTES)
    try:
        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    except Exception as error:  # onnxruntime's errors have no common base class
        raise RuntimeError(f"onnxruntime cannot run this network: {error}") from error
    arrays = (x.cpu().numpy() for x in tensors((args, kwargs)))
    feed = {slot.name: x for slot, x in zip(session.get_inputs(), arrays, strict=True)}
    return [torch.from_numpy(output) for output in session.run(names, feed)]
