"""linlap's files of any version, read as the current one. Each step takes a record up by one."""

from collections.abc import Callable
from pathlib import Path

import torch

from linlap.files import state_migrations, storage
from linlap.files.state_migrations import Record

# The first commands took no averaged weights, and left out Inception's scaling of its inputs.
_FIRST_BUILD = {"averaged": False, "transform_input": False}


def _posterior_2_to_3(record: Record) -> None:
    how = {"data": None, "automatic": False, "mixed_precision": True} | record["provenance"]
    added: Record = {"predictive": {}, "calibration": None, "probe": None, "joined": False}
    record |= added | record | {"provenance": how, "build": _FIRST_BUILD}


def _posterior_3_to_4(record: Record) -> None:
    """Version 3 had one fixed rule, which is a point of the family in rule.py."""
    old, tuned = record["predictive"], record["calibration"]
    consults = old.get("blends", False)
    rule = {"disagreement": 1 / 2} if consults else {}
    if record["likelihood"]["name"] in ("classification", "binary", "tokens"):
        rule = {"blend": 1 / 2, "disagreement": 1 / 8} if consults else {}
        if "shrinkage" in old:
            rule |= {"width": old["shrinkage"], "reach": old["reach"]}
    if tuned and tuned["scores"] is not None:  # the only ones that it kept
        tuned = tuned | {"scores": {"conformal": tuned["scores"]}}
    build = record.get("build", {})
    if isinstance(preparation := record["notes"].get("preparation"), dict):
        build = {} if "crop" in preparation else _FIRST_BUILD  # also if it was saved again since
    record |= {
        "signature": record["probe"],
        "output": None,
        "output is a function": False,
        "likelihood": {"operator": False} | record["likelihood"],
        "fitted rule": {
            "rule": rule,
            "mode": old.get("mode"),
            "learnt": None,
            "consults": consults,
        },
        "columns": {"inputs": None, "targets": None},
        "calibration": tuned and tuned | {"rule": rule},
        "provenance": record["provenance"] | {"zeros": None},
        "row weights": record.get("row_weights"),
        "build": build,
    }


def _posterior_4_to_5(record: Record) -> None:
    """Version 4 kept no baseline to soften from, no layer of features and no examples' hashes."""
    fitted = record["fitted rule"] | {"temperature": 1.0, "baseline": None, "estimated": False}
    record |= {"unused": [], "fitted rule": fitted, "feature layer": None, "seen": None}


def _process_2_to_3(record: Record) -> None:
    notes = record["notes"]
    if "inputs" in notes:  # `linlap gp fit` numbered only the columns that held anything
        notes = notes | {"skips_empty_columns": True}
    model = record["model"] | dict.fromkeys(("units", "scales", "x_columns", "y_columns"))
    record |= {"model": model, "notes": notes}


# By kind of file: the step from version 1, from version 2, and so on. Version 2 of a posterior only
# allowed an operator, and that of a Gaussian process a noise for each point, so nothing changes.
_STEPS: dict[str, list[Callable[[Record], object]]] = {
    "posterior": [dict, _posterior_2_to_3, _posterior_3_to_4, _posterior_4_to_5],
    "gaussian process": [dict, _process_2_to_3],
    "fit state": state_migrations.STEPS,
    "gaussian process state": [],
}


def write(path: str | Path, kind: str, record: Record, named: Record | None = None) -> None:
    """Write the current version. The record may hold tensors, and `named` ones keep their names."""
    tensors = dict(named or {})
    packed = {key: x if key == "notes" else storage.pack(x, tensors) for key, x in record.items()}
    storage.write(path, kind, len(_STEPS[kind]) + 1, tensors, packed)


def read(path: str | Path, kind: str, device: torch.device | str = "cpu") -> Record:
    """Return the record with its tensors in place, beside the named ones. "notes" is plain JSON."""
    tensors, packed, version = storage.read(path, kind, len(_STEPS[kind]) + 1)
    tensors = {name: x.to(device) for name, x in tensors.items()}
    record = {key: x if key == "notes" else storage.unpack(x, tensors) for key, x in packed.items()}
    record = tensors | record
    for step in _STEPS[kind][version - 1 :]:
        step(record)
    return record
