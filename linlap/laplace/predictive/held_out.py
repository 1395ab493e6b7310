"""A posterior's predictions on held-out data, with labels or without, and what they tune."""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from linlap.calibration import tuning
from linlap.data import graphs
from linlap.data.fingerprints import Seen, hash_examples
from linlap.data.pools import has_targets, is_batched, read_pool
from linlap.laplace.predictive.glm import GLMPredictive
from linlap.laplace.predictive.lazy import one_token_each
from linlap.network.pytree import Inputs, count, is_graph
from linlap.prediction import Prediction
from linlap.runtime.arguments import check_choice
from linlap.runtime.devices import check_room

_DOUBT = 1e-4  # the chance that held-out data with natural duplicates is refused, at most
# Shares of the held-out examples that may be training examples. Public data sets have up to the
# first, a guarantee can be off by no more than the second, and the third is too much to be a sample
# of a set that has less.
_UNSEEN_SHARE, _BEARABLE_SHARE, _PLAIN_SHARE = 0.01, 0.05, 0.5
_COPIES = 4  # of the held-out samples: as predicted, in halves, and under a rule that is tried


def calibrate(
    glm: GLMPredictive,
    seen: Seen | None,
    data: Any,
    objective: str,
    progress: bool,
    distributed: bool | None,
) -> GLMPredictive:
    check_choice("objective", objective, tuning.OBJECTIVES)
    labelled, data = has_targets(data, glm.network.example)
    if not labelled:
        _check_without_labels(glm, objective)
        data = _with_placeholders(glm, data)
    pairs: list[tuple[Prediction, Tensor]] = []
    hashes: list[Tensor] = []
    if not labelled and glm.network.takes_joined:  # from which no node can be taken out
        seen = None
    reading = glm.held_out(data, graphs.VALIDATION, progress, distributed, "calibrate", labelled)
    with reading as (batches, n_examples, group):
        for key, (x, y) in enumerate(batches):
            hashes.append(hash_examples(x, y, None)["seen"])
            if key.bit_count() == 1:  # which spares the predictions of a plain mistake
                _check_overlap(seen, hashes, labelled, is_early=True)
            glm = glm if pairs else glm.with_features(x)
            prediction = glm.linearise(x, group=group)
            pair = prediction, y if labelled else _guesses(prediction, x)
            pairs.append(one_token_each(*pair, key) if glm.likelihood.is_large else pair)
            if not key:
                samples = pairs[0][0].deviations[:, 0]
                each = _COPIES * samples.nbytes
                remedy = "Pass at most {} of them, or fit with fewer samples."
                check_room(n_examples, each, samples.device, "examples' samples", remedy, group)
    _check_overlap(seen, hashes, labelled, is_early=False)
    if labelled:
        tuned = tuning.calibrate(pairs, objective)
    else:
        tuned = tuning.calibrate_unlabelled(pairs, glm.fitted.baseline)
    return replace(glm, calibration=tuned, temperature=tuned.temperature, spread=tuned.spread)


def _check_overlap(seen: Seen | None, hashes: list[Tensor], labelled: bool, is_early: bool) -> None:
    read = torch.cat(hashes)
    shared = seen.overlap(read, labelled, _DOUBT**2 if is_early else _DOUBT) if seen else 0
    found = (
        f"About {shared:,} of the {len(read):,} examples read are in the data that the posterior "
        "was fitted on, which is far more than chance would give. The network does better on its "
        "training data than on new inputs, so {}. Calibrate on examples that training has not seen."
    )
    if shared > (_PLAIN_SHARE if is_early else _BEARABLE_SHARE) * len(read):
        raise ValueError(found.format("no guarantee would hold"))
    if shared > _UNSEEN_SHARE * len(read) and not is_early:
        warnings.warn(found.format("each guarantee may be off by that share"), stacklevel=4)


def _check_without_labels(glm: GLMPredictive, objective: str) -> None:
    if objective != "nll":
        raise ValueError(f"The objective {objective!r} needs labels. Pass (inputs, targets).")
    if glm.likelihood.classifies and glm.fitted.baseline is None:
        warnings.warn(
            "These inputs prepare `unfamiliar`, but leave the probabilities at their default: the "
            "outputs have a class for each token or pixel, or an earlier linlap made the fit. "
            "Give labels too, or in the second case fit again.",
            stacklevel=4,
        )


def _with_placeholders(glm: GLMPredictive, data: Any) -> Any:
    """Give the inputs targets, so that they are read and shared out as examples are."""
    network = glm.network

    def pair(inputs: Inputs) -> tuple[Inputs, Tensor]:
        size = count(network.prepare(inputs) if network.takes_joined else inputs)
        return inputs, torch.zeros(size, device="cpu")

    if network.takes_joined:  # whose batches cannot be cut, and come whole or one at a time
        is_one = is_graph(data) or isinstance(data, tuple | Mapping)
        return map(pair, [data] if is_one else data)
    pairs = (pair(x) for _, x in read_pool(data, network.module, glm.columns.inputs))
    if is_batched(data) or isinstance(data, list):
        return pairs
    held = list(pairs)  # One batch in memory need not be copied to disk, as a stream is.
    return held[0] if len(held) == 1 else iter(held)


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
