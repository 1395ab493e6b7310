"""Quick checks, on a few examples, that the model and the data are what the method assumes."""

import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial

import torch
from torch import Tensor

from linlap.data.sources import Source
from linlap.laplace.model.examples import Examples
from linlap.likelihoods import Likelihood
from linlap.likelihoods.targets import along
from linlap.network import selection
from linlap.network.autograd import close
from linlap.network.network import Network, numbers
from linlap.network.pytree import Inputs, count, floating_like, take, tensors, with_tensors
from linlap.runtime import seeding

_READINGS = 6  # a random flip leaves four images alone one time in sixteen
_REPEAT_ERROR, _BATCH_ERROR = 1e-5, 1e-2  # from rounding, in the same batch and in another
_FAR, _TRIALS = 10, 4  # moves of the weights, which would take logits out of [0, 1]
# Labels that are needed to judge the accuracy, and after which the warning need not wait.
_FEW_LABELS, _ENOUGH_LABELS = 50, 1000
_MIXED_BATCHES = 8  # a stream may be sorted by class
# Training has made the right meaning the most probable. Another must beat it by this many nats in
# all, and by this many for each target.
_CLEAR_GAIN, _GAIN_FOR_EACH = 10.0, 0.05
_NEAR_CHANCE = 0.1  # of the way from chance to no errors; also the least room for that


def check_no_augmentation(source: Source) -> None:
    random_state = torch.get_rng_state()
    first, *later = (tensors(source.peek()) for _ in range(_READINGS))
    for again in later:
        for one, other in zip(first, again, strict=True):
            if one.shape != other.shape or not numbers(one).allclose(numbers(other), 0, 0, True):
                torch.set_rng_state(random_state)
                raise ValueError(
                    "Reading the same training example twice gave two different results. The "
                    "dataset probably applies random augmentation: pass one with the evaluation "
                    "transform."
                )


def as_the_model_takes(network: Network, inputs: Inputs) -> Inputs:
    """Return the inputs, with whole numbers as floats if the model runs only on those."""
    leaves = tensors(inputs)
    whole = [i for i, x in enumerate(leaves) if not (x.is_floating_point() or x.is_complex())]
    for places in ([], whole, *([place] for place in whole)) if whole else ():
        floats = (x.to(network.dtype) if i in places else x for i, x in enumerate(leaves))
        trial = floating_like(inputs, with_tensors(inputs, floats))
        with suppress(RuntimeError, TypeError, IndexError, KeyError, AttributeError):
            network(trial)
            return trial
    return inputs


def checked_outputs(network: Network, inputs: Inputs) -> Tensor:
    """Return the outputs, having checked that each is a fixed function of its own example."""
    try:
        outputs = network(inputs)
    except (RuntimeError, TypeError, IndexError, KeyError, AttributeError) as error:
        shapes = [(tuple(tensor.shape), tensor.dtype) for tensor in tensors(inputs)]
        raise ValueError(
            f"The model failed on inputs with shapes {shapes}: {error}. Check that the data is "
            "prepared as it was for training."
        ) from error
    check_outputs(outputs)
    if outputs.shape[:1] != (count(inputs),) and count(inputs) > 1:
        raise ValueError(
            f"{count(inputs)} examples gave outputs of shape {tuple(outputs.shape)}. Examples must "
            "be on axis 0 of the inputs and the outputs: use batch_first=True."
        )
    if not close(network(inputs), outputs, _REPEAT_ERROR):
        raise ValueError(
            "The model gave two different outputs for the same example, in evaluation mode. Turn "
            "off its randomness, for example with F.dropout(..., training=self.training)."
        )
    half = max(1, count(inputs) // 2)
    if not close(network(take(inputs, slice(-half, None))), outputs[-half:], _BATCH_ERROR):
        raise ValueError(
            "An example's output depends on the others in its batch. Use BatchNorm with running "
            "statistics, and batch_first=True in recurrent and attention layers."
        )
    return outputs


@contextmanager
def naming_a_lone_example(network: Network, inputs: Inputs) -> Iterator[None]:
    """If the block fails on inputs that have an axis fewer than the fit's, say that instead."""
    try:
        yield
    except (ValueError, RuntimeError, IndexError) as error:
        pairs = list(zip(tensors(inputs), tensors(network.example), strict=False))
        if not pairs or any(given.ndim != usual.ndim - 1 for given, usual in pairs):
            raise
        given, usual = pairs[0]
        raise ValueError(
            f"An input of shape {tuple(given.shape)} looks like one example without a batch axis: "
            f"the fit's examples had shape {tuple(usual.shape[1:])}. Pass x[None], or a slice such "
            "as x[:1]."
        ) from error


def check_outputs(outputs: Tensor) -> None:
    if not outputs.isfinite().all():
        raise ValueError(
            "The model's outputs contain NaN or infinity. Check the scale of the inputs, and mask "
            "classes with a large finite number."
        )


def check_logits(network: Network, inputs: Inputs, outputs: Tensor, likelihood: Likelihood) -> None:
    """Refuse outputs that have been through a softmax or a sigmoid."""

    def moved(trial: int) -> Tensor:
        weights = {
            name: value + _FAR * seeding.normal(value.shape, value, "squash", trial, name)
            for name, value in network.weights.items()
        }
        return network(inputs, weights)

    if likelihood.squashed(outputs, map(moved, range(_TRIALS))):
        raise ValueError(
            "The model's outputs are already probabilities. linlap needs logits: remove the final "
            "softmax or sigmoid."
        )


def warn_of_merged_adapters(network: Network, by_default: bool) -> None:
    """Weights that the user has chosen count only if they lie in such an adapter's layer."""
    layers = selection.merged(network.module, network.weights, partial(network, network.example))
    for path in layers:
        own = (name for name in network.weights if name.startswith(f"{path}.".lstrip(".")))
        if by_default or any(network.weights[name].ndim > 1 for name in own):
            warnings.warn(
                f"The adapter in the layer {path!r} is merged into a fixed weight, so it gets no "
                "uncertainty and the variances are too small. Unmerge it: call peft's "
                "unmerge_adapter(), or build loralib's layers with merge_weights=False.",
                stacklevel=4,
            )
            return


def other_meanings(batch: Examples) -> dict[str, float]:
    """Return how much better the targets fit each other meaning of the outputs, by its remedy.

    Under "" is the number of targets.
    """
    likelihood, outputs, targets = batch.likelihood, batch.outputs, batch.targets
    if not (others := likelihood.other_parameterisations(outputs, targets)):
        return {}
    own, counted = likelihood.log_prob(outputs[None], targets), likelihood.observed(targets)
    if batch.weight is not None:
        counted = counted & along(batch.weight.any(1), -counted.ndim)
    terms = {remedy: (x - own)[0].where(counted, 0) for remedy, x in others.items()} | {"": counted}
    return {remedy: float(x.double().sum()) for remedy, x in terms.items()}


def warn_of_another_meaning(gains: Counter[str]) -> None:
    """`gains` is the sum of `other_meanings` over the data."""
    n_targets = gains.pop("", 0)
    for remedy, gain in (+gains).most_common(1):  # the plus leaves out NaN
        if gain > max(_CLEAR_GAIN, _GAIN_FOR_EACH * n_targets):
            warnings.warn(
                "The likelihood does not fit the outputs, so the intervals may be far off. The "
                f"training targets are {gain / n_targets:.2g} nats each more probable if the "
                f"outputs are read {remedy}.",
                stacklevel=2,
            )


class AccuracyCheck:
    """Collects the first thousand or so predictions, to warn early in a long pass."""

    def __init__(self, likelihood: Likelihood) -> None:
        self._likelihood = likelihood
        self._pairs: list[Tensor] = []
        self._done = False

    def add(self, outputs: Tensor, targets: Tensor) -> None:
        if not self._done:
            predicted = self._likelihood.to_classes(outputs).argmax(-1)
            pair = torch.stack([predicted, self._likelihood.labels(targets)])
            self._pairs.append(pair[:, self._likelihood.observed(targets)])
            labels = sum(pair.shape[1] for pair in self._pairs)
            if len(self._pairs) >= _MIXED_BATCHES and labels >= _ENOUGH_LABELS:
                self.finish()

    def finish(self) -> None:
        """Warn if the predictions match the labels little more often than shuffled ones would."""
        done, self._done = self._done, True
        if done or sum(pair.shape[1] for pair in self._pairs) < _FEW_LABELS:
            return
        predicted, labels = pairs = torch.cat(self._pairs, dim=1)
        shares = [row.bincount(minlength=int(pairs.max()) + 1) / len(row) for row in pairs]
        chance, accuracy = float(shares[0] @ shares[1]), float((predicted == labels).float().mean())
        if 1 - chance > _NEAR_CHANCE and accuracy - chance < _NEAR_CHANCE * (1 - chance):
            warnings.warn(
                f"The network is near chance on this data: {accuracy:.1%} correct, where guessing "
                f"gives {chance:.1%}. Check the normalisation of the inputs, the order of the "
                "classes and that the checkpoint was loaded.",
                stacklevel=2,
            )
