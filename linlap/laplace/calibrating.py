"""A posterior's predictions on held-out data, with labels or without, and what they tune."""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from linlap import calibration
from linlap.data.pools import has_targets, is_batched, read_pool
from linlap.laplace.deferred import one_token_each
from linlap.laplace.sampled import SampledNetwork
from linlap.network.inputs import Inputs, count, is_graph
from linlap.prediction import Prediction


def calibrate(
    sampled: SampledNetwork, data: Any, objective: str, progress: bool, distributed: bool | None
) -> SampledNetwork:
    calibration.check_objective(objective)
    labelled, data = has_targets(data, sampled.network.example)
    if not labelled:
        _check_without_labels(sampled, objective)
        data = _with_placeholders(sampled, data)
    pairs: list[tuple[Prediction, Tensor]] = []
    with (
        sampled.joining(distributed, "calibrate", labelled) as group,
        sampled.held_out(data, group, progress) as (batches, _),
    ):
        for key, (x, y) in enumerate(batches):
            sampled = sampled if pairs else sampled.with_features(x)
            prediction = sampled.linearise(x, group=group)
            pair = prediction, y if labelled else _guesses(prediction, x)
            pairs.append(one_token_each(*pair, key) if sampled.likelihood.is_large else pair)
    if labelled:
        tuned = calibration.calibrate(pairs, objective)
    else:
        tuned = calibration.calibrate_unlabelled(pairs, sampled.fitted.baseline)
    return replace(sampled, calibration=tuned, temperature=tuned.temperature, spread=tuned.spread)


def _check_without_labels(sampled: SampledNetwork, objective: str) -> None:
    if objective != "nll":
        raise ValueError(f"The objective {objective!r} needs labels. Pass (inputs, targets).")
    if sampled.likelihood.classifies and sampled.fitted.baseline is None:
        warnings.warn(
            "These inputs prepare `unfamiliar`, but leave the probabilities at their default: the "
            "outputs have a class for each token or pixel, or an earlier linlap made the fit. "
            "Give labels too, or in the second case fit again.",
            stacklevel=4,
        )


def _with_placeholders(sampled: SampledNetwork, data: Any) -> Any:
    """Give the inputs targets, so that they are read and shared out as examples are."""
    network = sampled.network

    def pair(inputs: Inputs) -> tuple[Inputs, Tensor]:
        size = count(network.prepare(inputs) if network.takes_joined else inputs)
        return inputs, torch.zeros(size, device="cpu")

    if network.takes_joined:  # whose batches cannot be cut, and come whole or one at a time
        is_one = is_graph(data) or isinstance(data, tuple | Mapping)
        return map(pair, [data] if is_one else data)
    pairs = (pair(x) for _, x in read_pool(data, network.module, sampled.columns.inputs))
    return pairs if is_batched(data) or isinstance(data, list) else _one_or_all(list(pairs))


def _one_or_all(pairs: list[tuple[Inputs, Tensor]]) -> Any:
    """One batch in memory need not be copied to disk, as a stream is."""
    return pairs[0] if len(pairs) == 1 else iter(pairs)


def _guesses(prediction: Prediction, inputs: Inputs) -> Tensor:
    """Return targets that count at every position but padding."""
    likelihood = prediction.likelihood
    if not likelihood.exclusive:
        return prediction.mean
    guesses = likelihood.to_classes(prediction.mean).argmax(-1)
    mask = inputs.get("attention_mask") if isinstance(inputs, Mapping) else None
    if isinstance(mask, Tensor) and mask.shape == guesses.shape:
        return guesses.where(mask.to(guesses.device) != 0, likelihood.ignore_index)  # type: ignore[attr-defined]
    return guesses
