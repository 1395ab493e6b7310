"""A compressed posterior, from the full one's predictions at some of the user's inputs."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from numbers import Integral
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset
from tqdm.auto import tqdm

from linlap.data.batches import split_batch
from linlap.data.pools import has_targets, read_pool
from linlap.data.samplers import chosen_indices
from linlap.data.sources import reads_by_index
from linlap.laplace.inference.record import FitRecord
from linlap.laplace.predictive import surrogate
from linlap.laplace.predictive.glm import GLMPredictive
from linlap.likelihoods.targets import along
from linlap.network.pytree import Inputs, count, rebatched, take
from linlap.prediction import Prediction
from linlap.runtime import seeding
from linlap.runtime.precision import full_precision, isolated

INPUTS = 1024  # that are used: many times the features of a small network's last layer
_FEWEST_INPUTS = 32  # below which no variance can be matched to better than a quarter
_NUMBERS = 2**24  # in their deviations, of which a few copies are held in float64
_BATCH = 64
_LEAST_FREEDOM = 1e-8  # one less the leverage. Below this the samples hold only float32's rounding.
# A ResNet's ReLUs leave 1 to 2% in a finite difference, and 64 samples leave 9% in a deviation.
_DIFFERENCE_ERROR = 0.03


def check_sizes(directions: int, n_samples: int, n_inputs: int) -> None:
    if not isinstance(directions, Integral) or not 0 <= directions <= n_samples:
        raise ValueError(f"directions is from 0 to the {n_samples} samples; got {directions!r}.")
    if n_inputs < _FEWEST_INPUTS:
        raise ValueError(
            f"Compression needs at least {_FEWEST_INPUTS} inputs, and does best with {INPUTS:,}; "
            f"got {n_inputs}."
        )


@torch.inference_mode(False)
@torch.no_grad()
@full_precision()
def compress(
    full: GLMPredictive, fit: FitRecord, data: Any, directions: int, progress: bool
) -> GLMPredictive:
    network, n_samples = full.network, full.n_samples
    check_sizes(directions, n_samples, INPUTS)
    if full.likelihood.is_large or network.takes_joined:
        raise ValueError(
            "Compression does not serve graphs, nor a language model, whose last layer is too "
            "large to keep samples of. Fit with fewer samples instead."
        )
    with isolated(network.device):
        batches = _batches(full, data)
        if (first := next(batches, None)) is None:
            raise ValueError("There are no inputs to compress on: the data is empty.")
        example = network.prepare(take(first, slice(4)), detach=True)
        layer = surrogate.last_layer(network, example)
        each = n_samples * full.jacobian(example).output_shape.numel()
        wanted = min(INPUTS, max(_FEWEST_INPUTS, _NUMBERS // each))
        chosen = _drawn(chain([first], batches), wanted)
        check_sizes(directions, n_samples, sum(map(count, chosen)))
        features, found = [], []
        for batch in tqdm(chosen, "compressing", disable=not progress, delay=1):
            inputs = network.prepare(batch, detach=True)
            features.append(surrogate.with_features(network, layer, inputs)[1].flatten(0, -2))
            found.append(full.linearise(inputs))
        imitated = Prediction.joined(found)
        # Samples of that layer alone are their own stand-ins, at any input.
        if any(name.rpartition(".")[0] != layer for name in network.weights):
            imitated = _as_if_new(imitated, chosen, fit)
        has_bias = network.module.get_submodule(layer).bias is not None
        stand_ins = surrogate.compress(
            layer, torch.cat(features), has_bias, imitated, int(directions)
        )
    # The linear model needs only the difference of its mode and its origin.
    old = full.fitted
    origin = None if old.learnt is None else old.learnt.new_zeros(())
    mode = full.vectors[-1].clone() if old.consults else None
    fitted = replace(old, mode=mode, learnt=origin)
    light = replace(
        full,
        vectors=fitted.vectors(stand_ins.basis.T @ full.samples),
        fitted=fitted,
        compression=stand_ins,
        # The held-out scores were those of other predictions.
        calibration=full.calibration and replace(full.calibration, scores=None),
    )
    with isolated(network.device):
        inputs, vectors = network.prepare(chosen[0], detach=True), light.vectors
        errors = len(vectors) and light.jacobian(inputs).difference_errors(inputs, vectors).max()
    smooth = bool(len(vectors) and errors <= _DIFFERENCE_ERROR)
    return replace(light, compression=replace(stand_ins, smooth=smooth))


def _as_if_new(found: Prediction, chosen: list[Inputs], fit: FitRecord) -> Prediction:
    """Widen the samples at training inputs, where their own targets have pinned them down.

    Leaving an example out divides its variance by one less its leverage, and the mean leverage is
    gamma over the number of targets. An input that repeats in training will occur again.
    """
    if fit.seen is None or found.likelihood.classifies:
        return found
    pinned = (fit.seen.occurrences(chosen) == 1).to(found.mean.device)
    last, targets, deviations = fit.history[-1], fit.seen.n_targets, found.deviations
    freedom = max((targets - last.effective_dimension) / targets, _LEAST_FREEDOM)
    freedom = max(freedom, last.effective_dimension_error / targets)
    widened = deviations / math.sqrt(freedom)
    is_vector = found.mean.ndim == 2 and not found.likelihood.has_operator
    if is_vector and 1 < found.mean.shape[1] <= int(pinned.sum()):
        # Outputs move together, so some directions among them have far more than the mean leverage.
        roots = found.likelihood.whiten(found.mean, torch.ones_like(deviations[:1]))
        draws = (deviations * roots)[:, pinned].flatten(0, 1).double()
        values, axes = torch.linalg.eigh(draws.T @ draws)
        least = min(freedom, math.sqrt(2 / len(draws)))
        own = (1 - (1 - freedom) * values / values.mean()).clamp(least, len(values) * freedom)
        widened = (deviations * roots) @ (axes / own.sqrt() @ axes.T).to(roots) / roots
    is_pinned = along(pinned, -found.mean.ndim) & widened.isfinite()
    return replace(found, deviations=widened.where(is_pinned, deviations))


def _batches(full: GLMPredictive, data: Any) -> Iterator[Inputs]:
    """Yield batches without their labels. Of data that has an index, only a few are read."""
    model, example = full.network.module, full.network.example
    if isinstance(data, list) and data and all(hasattr(part, "__array__") for part in data):
        data = tuple(data)
    if isinstance(data, tuple) and has_targets(data, example)[0]:
        data = split_batch(data, model, full.columns)[0]
    elif isinstance(data, Mapping):
        data = iter([data])
    elif isinstance(data, Dataset) and not isinstance(data, IterableDataset):
        data = Subset(data, _some(range(len(data))))  # type: ignore[arg-type]
    elif reads_by_index(data):
        some = Subset(data.dataset, _some(chosen_indices(data)))
        data = DataLoader(some, data.batch_size or _BATCH, collate_fn=data.collate_fn)
    for _, inputs in read_pool(data, model, full.columns.inputs):
        if count(inputs):
            yield inputs


def _some(indices: Sequence[int]) -> list[int]:
    places = sorted(seeding.permutation(len(indices), "compression")[:INPUTS])
    return [indices[place] for place in places]


def _drawn(batches: Iterator[Inputs], wanted: int) -> list[Inputs]:
    """Return a uniform draw of the examples, in batches: those with a lottery's lowest numbers."""
    lottery = seeding.generator("compression", "lottery")
    held: list[tuple[Tensor, Inputs]] = []
    for batch in batches:
        numbers = torch.rand(count(batch), generator=lottery, dtype=torch.float64, device="cpu")
        held.append((numbers, batch))
        bar = torch.cat([own for own, _ in held]).sort().values[:wanted][-1]
        winners = (((own <= bar).nonzero()[:, 0], own, x) for own, x in held)
        held = [
            (own[rows], x if len(rows) == len(own) else take(x, rows))
            for rows, own, x in winners
            if len(rows)
        ]
    return list(rebatched((x for _, x in held), _BATCH))
