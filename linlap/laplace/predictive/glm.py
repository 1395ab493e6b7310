"""All that a posterior predicts with, as one value that never changes."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm

from linlap.arrays import Layout
from linlap.calibration.tuning import Calibration
from linlap.data.batches import Pair
from linlap.laplace.model import checks
from linlap.laplace.model.distributed import SharedJacobian, open_shared
from linlap.laplace.predictive.fitted_rule import FittedRule
from linlap.laplace.predictive.lazy import LazyPrediction
from linlap.laplace.predictive.surrogate import Compression
from linlap.likelihoods import Likelihood
from linlap.likelihoods.decisions import HeldOut
from linlap.network import pytree
from linlap.network.features import FeatureLayer, Recorder, find_layer
from linlap.network.network import Network
from linlap.network.pytree import Inputs
from linlap.network.replicas import Wrappers
from linlap.prediction import Prediction
from linlap.rule import Rule
from linlap.runtime import transforms
from linlap.runtime.precision import isolated
from linlap.runtime.processes import ALONE, ProcessGroup, joining

_SLOW_FLOPS = 5e8  # in a forward pass, below which exact products take only milliseconds


@dataclass(frozen=True, eq=False)
class GLMPredictive:
    """A network, samples of its weights, and how their outputs become a prediction."""

    network: Network
    likelihood: Likelihood
    vectors: Tensor  # `fitted.vectors(samples)`, kept whole so that no prediction has to copy them
    fitted: FittedRule
    columns: Layout
    calibration: Calibration | None = None
    temperature: float = 1.0
    spread: float = 1.0
    compression: Compression | None = None  # with which `samples` are only the kept directions
    feature_layer: FeatureLayer | None = None  # whose input the predictions keep, for `unfamiliar`
    _jacobians: dict[tuple[Any, ...], SharedJacobian] = field(default_factory=dict)

    @property
    def samples(self) -> Tensor:
        return self.vectors[: len(self.vectors) - self.fitted.extra_vectors]

    @property
    def n_samples(self) -> int:
        return len(self.samples if self.compression is None else self.compression.basis)

    @property
    def rule(self) -> Rule:
        return self.calibration.rule if self.calibration else self.fitted.rule

    @property
    def kept_scores(self) -> HeldOut:
        """What `calibrate` kept for decisions, unless the user has moved the posterior since."""
        tuned = self.calibration
        if tuned and (tuned.temperature, tuned.spread) == (self.temperature, self.spread):
            return HeldOut(tuned.scores or {})
        return HeldOut()

    def with_features(self, inputs: Inputs) -> "GLMPredictive":
        """Return this with a `feature_layer`, if the network has one for inputs like these."""
        with isolated(self.network.device):
            inputs = self.network.prepare(inputs, detach=True)
            by_position = self.likelihood.exclusive and len(self.jacobian(inputs).output_shape) > 1
            layer = None if by_position else find_layer(self.network, pytree.example_of(inputs, 3))
        layer = layer and replace(layer, adds_size=not self.likelihood.classifies)
        return replace(self, feature_layer=layer)

    def predict(self, inputs: Inputs, approximate: bool | None = None) -> Prediction:
        """Return the calibrated prediction for one batch, on the device of the user's model."""
        device = self.network.model_device
        if not self.likelihood.is_large or pytree.count(inputs := self.network.prepare(inputs)) < 2:
            return self.calibrated(self.linearise(inputs, approximate)).to(device)
        with torch.no_grad():
            jacobian = self.jacobian(inputs)
            means = [
                jacobian.outputs(pytree.take(inputs, [row])) for row in range(pytree.count(inputs))
            ]

        def some(rows: list[int]) -> Prediction:
            return self.calibrated(self.linearise(pytree.take(inputs, rows), approximate)).to(
                device
            )

        return LazyPrediction(torch.cat(means).to(device), self.likelihood, some, self.kept_scores)

    def linearise(
        self, inputs: Inputs, approximate: bool | None = None, group: ProcessGroup = ALONE
    ) -> Prediction:
        """Return the prediction before any calibration."""
        if any(map(transforms.is_transformed, leaves := pytree.tensors(inputs))):
            if self.network.takes_joined:
                raise ValueError("torch.func cannot batch a graph. Use torch.autograd.grad.")
            return Prediction.transformed(
                lambda *plain: self.linearise(pytree.with_tensors(inputs, plain), approximate),
                *leaves,
            )
        detach = not torch.is_grad_enabled()
        with isolated(self.network.device):
            inputs = self.network.prepare(inputs, detach)
            with checks.naming_a_lone_example(self.network, inputs):
                total = pytree.count(inputs)
            if not total:
                raise ValueError("There are no inputs to predict at: the batch is empty.")
            jacobian = self.jacobian(inputs).among(group)
            found, layer = [], self.feature_layer
            for start in range(0, total, jacobian.capacity):
                part = pytree.take(inputs, slice(start, start + jacobian.capacity))
                recorder = Recorder([layer.name] if layer else [])
                products = self._products(jacobian, part, approximate, recorder.wrappers)
                checks.check_outputs(products[0])
                features = layer.features(recorder, part, pytree.count(part)) if layer else None
                found.append(self.from_products(*products, features))
            return Prediction.joined(found)

    def _products(
        self, jacobian: SharedJacobian, inputs: Inputs, approximate: bool | None, wrappers: Wrappers
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Return the first arguments of `from_products`."""
        if self.compression is None:
            return *jacobian.predict(inputs, self.vectors, approximate, wrappers), None
        outputs, stand_ins = self.compression.run(self.network, inputs, wrappers)
        shape = (pytree.count(inputs), *jacobian.output_shape)
        outputs, stand_ins = outputs.reshape(shape), stand_ins.reshape(-1, *shape)
        if not len(self.vectors):
            return outputs, stand_ins[:0], stand_ins
        # A GPU may round the two passes to TF32, which leaves nothing of their difference.
        may_differ = (
            self.compression.smooth and outputs.is_cpu and not pytree.needs_gradient(inputs)
        )
        is_slow = pytree.count(inputs) * jacobian.example_flops > _SLOW_FLOPS
        if may_differ and (is_slow if approximate is None else approximate):
            return outputs, jacobian.differences(inputs, self.vectors, outputs), stand_ins
        product = jacobian.approximate_jvp if approximate else jacobian.jvp
        return outputs, product(inputs, self.vectors), stand_ins

    def from_products(
        self, outputs: Tensor, products: Tensor, stand_ins: Tensor | None, features: Tensor | None
    ) -> Prediction:
        """Return the prediction before any calibration, from f, J `vectors` and any stand-ins."""
        found = self.fitted.prediction(outputs, products, self.likelihood)
        if self.compression is not None and stand_ins is not None:
            found = replace(
                found, deviations=self.compression.deviations(found.deviations, stand_ins)
            )
        return replace(found, features=features, columns=self.columns.targets)

    def calibrated(self, found: Prediction) -> Prediction:
        """Apply what `calibrate` found, and the user's own temperature and spread."""
        tuned = Calibration(self.temperature, self.spread, self.rule)
        return tuned.of(found).with_held_out(self.kept_scores)

    def jacobian(self, inputs: Inputs) -> SharedJacobian:
        """Return the Jacobian for inputs of about this size, which sets how many fit in a call."""
        key = tuple((x.ndim, x[0].numel().bit_length()) for x in pytree.tensors(inputs))
        if key not in self._jacobians:
            example = pytree.example_of(inputs, 4)
            with checks.naming_a_lone_example(self.network, inputs):
                checks.checked_outputs(self.network, example)
            self._jacobians[key] = SharedJacobian(self.network, example)
        return self._jacobians[key]

    def identity(self) -> tuple[Any, ...]:
        """Return what processes that share work must agree on."""
        held = self.samples if self.compression is None else self.compression.weight.flatten(1)
        ends = held[[0, -1], :8].tolist()
        return self.network.fingerprint, ends, self.temperature, self.spread, self.rule

    @contextmanager
    def held_out(
        self, data: Any, mask: str, progress: bool, distributed: bool | None, *call: Any
    ) -> Iterator[tuple[Iterable[Pair], int, ProcessGroup]]:
        """Yield the batches of any data that `fit` takes, in its own order, and its size.

        `mask` names that of a graph's nodes. The group is the processes that make the same `call`.
        """
        device = self.network.device
        with (
            joining(lambda: (self.identity(), call), device, distributed) as group,
            isolated(device),
        ):
            source = open_shared(data, self.network.module, group, self.columns, mask)
            jacobian = self.jacobian(self.network.prepare(source.peek()[0], detach=True))
            fitting = 2**23 // (self.n_samples * jacobian.output_shape.numel())
            source.arrange(max(1, min(jacobian.capacity, fitting, 256)), shuffle=False)
            batches, quiet = source.read(range(len(source))), not (progress and group.leads)
            bar = tqdm(batches, "predicting", len(source), disable=quiet, delay=1)
            with torch.no_grad():
                yield bar, source.n_examples, group
