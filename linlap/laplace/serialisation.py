"""A posterior's file: its sampled network, the record of its fit, and the user's notes."""

from pathlib import Path
from typing import Any

import torch
from torch import nn

from linlap.arrays import Layout
from linlap.calibration.softening import Baseline
from linlap.calibration.tuning import Calibration
from linlap.data.fingerprints import Seen
from linlap.files import migrations
from linlap.laplace.inference.record import FitRecord, Provenance, Round
from linlap.laplace.predictive.fitted_rule import FittedRule
from linlap.laplace.predictive.glm import GLMPredictive
from linlap.laplace.predictive.surrogate import Compression
from linlap.likelihoods import names
from linlap.likelihoods.operators import Operator
from linlap.network import signature
from linlap.network.features import FeatureLayer
from linlap.network.network import Network, Output
from linlap.network.pytree import map_tensors
from linlap.rule import Rule


def write(path: str | Path, glm: GLMPredictive, fit: FitRecord, notes: dict[str, Any]) -> None:
    network = glm.network
    record = {
        "fingerprint": network.identity(),
        "unused": network.unused,
        "weights": list(network.weights),
        "signature": signature.record(network),
        "joined": network.takes_joined,
        "output": None if callable(network.output) else network.output,
        "output is a function": callable(network.output),
        "likelihood": names.describe(glm.likelihood),
        "fitted rule": glm.fitted,
        "feature layer": glm.feature_layer,
        "columns": glm.columns,
        "calibration": glm.calibration,
        "compression": glm.compression,
        "temperature": glm.temperature,
        "spread": glm.spread,
        "history": fit.history,
        "converged": fit.converged,
        "provenance": fit.provenance,
        "row weights": fit.row_weights,
        "build": fit.build,
        "seen": fit.seen,
        "notes": notes,
    }
    named = {"samples": glm.samples}
    if fit.prior_std is not None:
        named["prior_std"] = fit.prior_std
    migrations.write(path, "posterior", record, named)


@torch.inference_mode(False)
def read(
    path: str | Path, model: nn.Module, operator: Operator | None, output: Output
) -> tuple[GLMPredictive, FitRecord, dict[str, Any]]:
    record = migrations.read(path, "posterior")
    likelihood = names.rebuild(record["likelihood"], operator)
    if record["output is a function"] and output is None:
        raise ValueError(
            f"{path} was fitted with a function as `output`, which a file cannot keep. Give it "
            "again: linlap.load(path, model, output=...)."
        )
    network = Network(model, likelihood.paired, record["output"] if output is None else output)
    network.unused = record["unused"]
    if network.identity() != record["fingerprint"]:
        raise ValueError(
            f"{path} was fitted to other weights than this model's. Load the same checkpoint "
            "into the model, in the same precision, or fit again."
        )
    network.takes_joined = record["joined"]
    network.select(record["weights"], signature.check(network, record["signature"], path))
    state, tuned = record["fitted rule"], record["calibration"]
    samples = record["samples"].to(network.device, network.dtype)
    held = record.get("prior_std"), state, record.get("compression")
    prior_std, state, compression = map_tensors(lambda x: x.to(samples), held)
    rule, baseline, layer = Rule(**state["rule"]), state["baseline"], record["feature layer"]
    baseline = baseline and Baseline(**baseline | {"rule": Rule(**baseline["rule"])})
    fitted = FittedRule(**state | {"rule": rule, "baseline": baseline})
    glm = GLMPredictive(
        network,
        likelihood,
        fitted.vectors(samples),
        fitted,
        Layout(**record["columns"]),
        tuned and Calibration(**tuned | {"rule": Rule(**tuned["rule"])}),
        record["temperature"],
        record["spread"],
        compression and Compression(**compression),
        layer and FeatureLayer(**layer),
    )
    history, how = [Round(**x) for x in record["history"]], Provenance(**record["provenance"])
    seen = record["seen"] and Seen(**record["seen"])
    fit = FitRecord(
        prior_std, history, record["converged"], how, record["row weights"], record["build"], seen
    )
    return glm, fit, record["notes"]
