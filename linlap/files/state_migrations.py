"""Brings the state file of an earlier release's fit up to the present format."""

import math
import re
from typing import Any

import torch

from linlap.files.identity import rounded

Record = dict[str, Any]


def _fit_from_1(record: Record) -> None:
    """Version 1 was saved between passes only, and kept nothing of the set-up."""
    job, state = record["job"], record["state"]
    job["data's bytes"] = job.pop("data")
    if "operator" in job:
        job["operator's residual"] = job.pop("operator")
    # With no diagonal, the fit finds the one that it began with: by probes of every batch.
    state |= {"diagonal": None, "block rows": math.inf}
    tuning = state["tuning"]
    tuning["progress"] = [*tuning["progress"], 0.0][:3]
    for part in tuning["parts"]:
        if "ids" in part:  # the dual solver
            misfit, one = part["misfit"], part["misfit"].new_ones(())
            sums = misfit.new_zeros(len(misfit), 1 + misfit.shape[1])
            part["sweep"] = [torch.ones_like(part["ids"], dtype=torch.bool), sums, 0]
            part |= {"scales": [one, one], "slow": [0.0, part["error"] == math.inf, False]}
            part["deflation"] = None
        elif "duals" in part:  # its mode
            part["sweep"] = [[], part["total"].new_zeros(3), part["average"], 0]
        elif "fitted" in part:  # conjugate gradients
            part |= {"confirmed": [], "error": math.inf}
        elif "rows" in part:  # the exact solver, which held the samples' targets at unit noise
            weights = part["answer"].shape[1]
            for rows, noise in zip(part["rows"], tuning["hyper"][1], strict=False):
                rows[:, weights : weights + job["n_samples"]] *= noise.sqrt()


def _fit_from_2(record: Record) -> None:
    """Version 2 had a linear model with no origin, and a stopping rule inside each solver."""
    state = record["state"]
    state |= {"origin": [None, []], "solves mode": False, "class weight divisor": 1.0}
    state["outputs"] = None
    tuning, judged = state.pop("tuning"), []
    target, distance, error = tuning["progress"]
    for part in tuning["parts"]:
        part.pop("version", None)
        judged.append([part.pop("error"), math.inf, part.pop("seen", None)])
        if "duals" in part:
            part |= {"gap": 0.0, "notes": {}, "threshold": 0.0} | part
            # A batch's duals were in pieces, and no example was skipped.
            none = next((own[0][:0] for own in part["duals"] if own), part["total"][:0])
            part["duals"] = [torch.cat([none, *own]) for own in part["duals"]]
            part["sweep"][1] = torch.cat([part["sweep"][1], part["total"].new_zeros(1)])
        elif part.get("rows") == []:
            part.clear()
        elif "fitted" in part:
            confirmed = part["confirmed"] and torch.equal(part["confirmed"][1], part["dual"])
            judged[-1][0] = judged[-1][0] if confirmed else math.inf
    for secant in tuning["secants"]:
        secant["last"] = secant["last"] and [*secant["last"], error]
    judge = {"parts": judged, "progress": [target, distance, len(tuning["history"])]}
    state |= {"solve": {"parts": tuning["parts"], "judge": judge}, "hyper": tuning["hyper"]}
    state["tuner"] = {key: tuning[key] for key in ("secants", "history")}


def _fit_from_3(record: Record) -> None:
    """Version 3's survey did not count a classifier's errors, so the fit takes it again."""
    record["state"]["survey"] = None


def _fit_from_4(record: Record) -> None:
    """Version 4 did not keep the rate of each part's last sweep, nor tell new rows from old."""
    for part in record["state"]["solve"]["parts"]:
        if "ids" in part:
            part["new residual"] = part["residual"].new_zeros(())
    for part in record["state"]["solve"]["judge"]["parts"]:
        part.append(1.0)


def _fit_from_5(record: Record) -> None:
    """Up to version 5, only the likelihood's text showed how its noise was laid out."""
    job, state = record["job"], record["state"]
    likelihood = job["likelihood"]
    axis = re.search(r"channel_axis=(-\d+)", likelihood)
    layout = {
        "shared_noise": "shared_noise=True" in likelihood,
        "channel_axis": axis and int(axis[1]),
    }
    state["noise layout"] = layout
    # Only a language model ever did without its mode.
    state["solves mode"] |= not re.search("probes=[1-9]", likelihood)
    if outputs := state.pop("outputs"):
        name = "operator's outputs" if "operator" in job else "outputs"
        job[name] = rounded(outputs["values"], 1e-3 if outputs["cpu"] else 2e-2)
    for part in state["solve"]["parts"]:
        if "duals" in part:  # a threshold of 0 meant every example, and None one yet to be set
            part |= {"subsamples": part["threshold"] != 0, "threshold": part["threshold"] or 0.0}


STEPS: list[Any] = [_fit_from_1, _fit_from_2, _fit_from_3, _fit_from_4, _fit_from_5]
