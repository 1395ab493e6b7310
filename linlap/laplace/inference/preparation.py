"""From a model and its data to a training set that has been checked and surveyed."""

import math
from functools import partial
from typing import Any

from torch import Tensor, nn

from linlap.autodiff import gradcheck
from linlap.data.language import count_virtual_tokens, labels_need_shift
from linlap.data.sources import Source
from linlap.data.weights import weigh
from linlap.laplace.model import checks
from linlap.laplace.model.distributed import SharedJacobian
from linlap.laplace.model.offset import find_offset
from linlap.laplace.model.statistics import survey
from linlap.laplace.model.training_set import DataStatistics, TrainingSet
from linlap.likelihoods import Gaussian, Likelihood
from linlap.likelihoods.targets import numbered
from linlap.likelihoods.tokens import for_sequences
from linlap.network.channels import channel_axis
from linlap.network.network import Network
from linlap.runtime.processes import ALONE, ProcessGroup
from linlap.solvers.interface import Record


def open_training_set(
    network: Network,
    source: Source,
    likelihood: Likelihood,
    weights: Any,
    *,
    sample_weight: Any = None,
    row_weights: Tensor | None = None,
    group: ProcessGroup = ALONE,
    memory: float = math.inf,
    batch_size: int | None = None,
    progress: bool = False,
    model: nn.Module | None = None,
    finds_channels: bool = True,
) -> TrainingSet:
    """Select the weights, and run every check that needs only a few examples.

    `row_weights` are those of an earlier fit, in place of a user's `sample_weight`. `model` is
    the user's own, against which a first fit checks the network. A fit that began without an
    axis of channels goes on without `finds_channels`.
    """
    checks.check_no_augmentation(source)
    inputs, targets = source.peek()
    inputs = checks.as_the_model_takes(network, network.prepare(inputs, detach=True))
    outputs = checks.checked_outputs(network, inputs)
    network.select(weights, inputs)
    if (
        model is not None
        and finds_channels
        and isinstance(likelihood, Gaussian)
        and outputs.ndim > 2
    ):
        likelihood = likelihood.with_channels(outputs, channel_axis(network, inputs))
    shared, weight = weigh(likelihood, sample_weight, source.n_rows, outputs)
    likelihood, noise_by_example = shared, shared is not likelihood
    if (weight := weight if row_weights is None else row_weights) is not None:
        source.weigh(weight)
    if model is not None:  # a posterior's likelihood is settled already
        shifted = partial(labels_need_shift, network.module, inputs, targets, outputs)
        virtual = count_virtual_tokens(network.module, inputs, outputs)
        likelihood = for_sequences(
            likelihood, outputs, targets, source.n_examples, shifted, virtual
        )
    likelihood = likelihood.bind(outputs, targets)
    with numbered(source.rows(0)):
        likelihood.align(outputs, targets)
    checks.check_logits(network, inputs, outputs, likelihood)
    jacobian = SharedJacobian(network, inputs, memory)
    jacobian.verify()
    if model is not None:
        gradcheck.check_copy(model, network, inputs)
        checks.warn_of_merged_adapters(network, by_default=weights is None)
    data = TrainingSet(source, jacobian.among(group), likelihood, progress, batch_size)
    data.noise_by_example = noise_by_example
    return data


def check_derivatives(data: TrainingSet) -> None:
    """Run the dearest check, which takes dozens of forward passes and only ever warns."""
    gradcheck.warn_of_false_derivatives(data.own_jacobian, data.jacobian.network.example)


def set_up(data: TrainingSet, saved: Record | None = None) -> Record:
    """Settle the linear model and survey the data, or take both from a `saved` state of the fit.

    Return what a state must keep of them.
    """
    if saved:
        data.learnt, data.last = saved["origin"]
        data.solves_mode = saved["solves mode"] or not data.likelihood.is_large
        divisor = saved["class weight divisor"]
        data.likelihood = data.likelihood.with_class_weights_over(divisor)
        data.totals = DataStatistics(**saved["survey"]) if saved["survey"] else survey(data)
    else:
        data.learnt, data.last = find_offset(data)
        divisor = take_survey(data)
    return {
        "origin": [data.learnt, data.last],
        "solves mode": data.solves_mode,
        "class weight divisor": divisor,
        "survey": vars(data.totals),
    }


def take_survey(data: TrainingSet) -> float:
    """Give the training set its totals. Return what its class weights have been divided by."""
    data.totals = survey(data)
    # As in torch's mean loss, only the ratios of class weights count.
    divisor, given = data.totals.mean_class_weight, data.likelihood
    data.likelihood = given.with_class_weights_over(divisor)
    if data.likelihood is not given:
        data.totals = survey(data)
    return divisor
