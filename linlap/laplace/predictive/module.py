"""A posterior as an ordinary module, which torch.export and ONNX can take out of linlap."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from linlap import arrays
from linlap.export.tracing import Traced, UntraceableError
from linlap.laplace.predictive.glm import GLMPredictive
from linlap.likelihoods.decisions import Guarantees, decide, warn_if_nothing_is_accepted
from linlap.network import pytree
from linlap.network.features import Recorder
from linlap.network.pytree import Inputs
from linlap.network.replicas import wrapped
from linlap.network.signature import ON_ANY_DEVICE
from linlap.prediction import Prediction
from linlap.runtime.precision import isolated, unrounded

# Numbers in the largest tangents of one run. On a CPU, more would fall out of the cache.
_WORKING = {"cpu": 2**20, "cuda": 2**27}


class PosteriorModule(nn.Module):
    """Called as the network is, it returns a dict of tensors. `Posterior.module` makes one."""

    like: Tensor  # holds the device and the dtype
    mixing: Tensor

    def __init__(self, glm: GLMPredictive, example: Inputs) -> None:
        super().__init__()
        self._glm, network = glm, glm.network
        self._signature = _all_optional(inspect.signature(network.module.forward))
        # torch.export matches dynamic_shapes to this signature, so it has to be the network's.
        self.forward = partial(self._forward)
        self.forward.__signature__ = self._signature  # type: ignore[attr-defined]
        self.traced: Traced | None = None
        self.register_buffer("like", glm.samples.new_zeros(()), persistent=False)
        draws = Prediction(self.like, self.like.expand(glm.n_samples), glm.likelihood)
        self.register_buffer("mixing", glm.calibrated(draws).table().clone())
        self.obstacle: str | None = "Its inputs are not known. Call posterior.module(example)."
        example = arrays.as_tensors(example, glm.columns.inputs)
        if (example := network.example if example is None else example) is not None:
            try:
                with isolated(network.device):
                    self._trace(network.prepare(example, detach=True))
                self.obstacle = None
            except UntraceableError as error:
                self.traced, self.obstacle = None, str(error)
        self.to(network.model_device).eval()
        self.deciding()

    def deciding(
        self,
        *,
        level: float | None = None,
        by_class: bool = False,
        error: float | None = None,
        false_alarms: float | None = None,
        simultaneous: bool = False,
    ) -> "PosteriorModule":
        """Set the guarantees of a calibrated posterior's decisions, and return self.

        The outputs gain "sets" and "accepted" for classes, "lower" and "upper" for real targets,
        and "unfamiliar" for both. A rate that is left out has its default, and its output is there
        only if the held-out examples were enough for it.

        Args:
            level: Of the conformal sets or intervals; 0.9 by default.
            by_class: As for `Prediction.sets`.
            error: As for `Prediction.accepted`; 0.05 by default.
            false_alarms: As for `Prediction.unfamiliar`; 0.05 by default.
            simultaneous: As for `Prediction.interval`.
        """
        self.decide_with(Guarantees(level, by_class, error, false_alarms, simultaneous))
        if error is not None:
            warn_if_nothing_is_accepted(self.thresholds.get_buffer("accepted"), error)
        return self

    def decide_with(self, guarantees: Guarantees, warn: bool = False) -> None:
        limits = self._glm.kept_scores.thresholds(self._glm.likelihood, guarantees, warn)
        self.thresholds = nn.Module()
        for name, limit in limits.items():
            self.thresholds.register_buffer(name, limit.to(self.like, copy=True))

    def _trace(self, inputs: Inputs) -> None:
        glm, network = self._glm, self._glm.network
        if not pytree.is_separable(inputs):
            raise UntraceableError(
                "Graphs, sparse inputs and examples of different sizes cannot be traced."
            )
        example = pytree.example_of(inputs, 3)
        named = self._by_name(example)
        self._template = pytree.map_tensors(lambda _: Tensor, named)
        folding = glm.jacobian(example).forward.folding

        def call(model: nn.Module, leaves: list[Tensor]) -> list[Tensor]:
            bound = inspect.BoundArguments(self._signature, pytree.with_tensors(named, leaves))
            layer = glm.feature_layer
            recorder = Recorder([layer.name] if layer else [])
            with wrapped(dict(model.named_modules()), folding.wrappers | recorder.wrappers):
                outputs = network.pick_outputs(model(*bound.args, **bound.kwargs))
            features = layer.features(recorder, leaves, leaves[0].shape[0]) if layer else None
            return [outputs] if features is None else [features, outputs]

        vectors = network.unflatten(glm.vectors)
        groups = [{name: x * folding.gains.get(name, 1) for name, x in vectors.items()}]
        if glm.compression is not None:
            groups.append(glm.compression.parameters)
        self.traced = Traced(folding.copy_of(network), call, pytree.tensors(named), groups)

        # A trace sees neither no_grad nor a custom backward, and may not hold for a lone example.
        expected = glm.linearise(pytree.take(example, [1]))
        try:
            found = self._linearise(pytree.tensors(pytree.take(named, [1])))
            pairs = [(found.mean, expected.mean), (found.deviations, expected.deviations)]
            if found.gap is not None and expected.gap is not None and glm.compression:
                pairs.append((found.mean + found.gap, expected.mean + expected.gap))
            if found.features is not None and expected.features is not None:
                pairs.append((found.features, expected.features))
            right = all((a.to(b) - b).norm() <= ON_ANY_DEVICE * b.norm() for a, b in pairs)
        except (RuntimeError, TypeError, AttributeError, ValueError, StopIteration) as error:
            raise UntraceableError(f"The network's trace fails: {error}") from error
        if not right:
            raise UntraceableError(
                "The network's trace has other derivatives than autograd gives it, as happens "
                "with no_grad or a custom autograd function. Select only weights after that."
            )

    def _by_name(self, inputs: Inputs) -> dict[str, Any]:
        args, kwargs = self._glm.network.arguments(inputs)
        bound = self._signature.bind(*args, **kwargs).arguments
        return {name: value for name, value in bound.items() if value is not None}

    def predict(self, inputs: Inputs) -> Prediction:
        """Return a whole `Prediction` for one batch, as `Posterior.predict` does."""
        inputs = self._prepared(inputs)
        leaves = self._leaves(inputs)
        if leaves is None:
            return self._untraced(inputs)
        with self._settings():
            parts = [self._linearise(part) for part in self._parts(leaves)]
        return self._glm.calibrated(Prediction.joined(parts))

    def _forward(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        if kwargs:
            inputs: Any = dict(zip(self._signature.parameters, args, strict=False)) | kwargs
        else:
            inputs = args[0] if len(args) == 1 else args
        inputs = self._prepared(inputs)
        leaves = self._leaves(inputs)
        if leaves is None:
            return pytree.map_tensors(self._placed, self._summary(self._untraced(inputs)))
        with self._settings():
            found = (self._glm.calibrated(self._linearise(part)) for part in self._parts(leaves))
            parts = [self._summary(_Whole(**vars(part), mixing=self.mixing)) for part in found]
        if len(parts) == 1:
            return parts[0]
        return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}

    def _summary(self, prediction: Prediction) -> dict[str, Tensor]:
        classifies, targets = prediction.likelihood.classifies, prediction.distribution
        names = ("probs", "entropy", "mutual_information") if classifies else ("total_variance",)
        # The last first, since its pass over the draws serves the others too.
        found = dict(reversed([(name, getattr(targets, name)) for name in reversed(names)]))
        found |= decide(targets, dict(self.thresholds.named_buffers()))
        if not classifies and (prediction.shift is not None or prediction.rule.blend):
            found["centre"] = prediction.centre
        return {"mean": prediction.mean, "variance": prediction.variance, **found}

    def _settings(self) -> AbstractContextManager[Any]:
        return _WithoutMeans() if torch.compiler.is_exporting() else unrounded(self.like.device)

    def _prepared(self, inputs: Inputs) -> Inputs:
        inputs = arrays.as_tensors(inputs, self._glm.columns.inputs)
        return pytree.map_tensors(
            self._placed, pytree.floating_like(inputs, self._glm.network.example)
        )

    def _placed(self, x: Tensor) -> Tensor:
        device, dtype = self.like.device, self.like.dtype if x.is_floating_point() else x.dtype
        return x if (x.device, x.dtype) == (device, dtype) else x.to(device, dtype)

    def _leaves(self, inputs: Inputs) -> list[Tensor] | None:
        """Return the inputs' tensors in the trace's order, or None if it does not hold for them."""
        if self.traced is None:
            return None
        named = self._by_name(inputs)
        if pytree.map_tensors(lambda _: Tensor, named) != self._template:
            return None
        leaves = _in_order(named, self._template)
        return leaves if self.traced.accepts(leaves) else None

    def _parts(self, leaves: list[Tensor]) -> list[list[Tensor]]:
        assert self.traced is not None
        working = _WORKING.get(self.like.device.type, _WORKING["cpu"])
        step = max(1, working // (max(1, len(self._glm.samples)) * self.traced.width))
        if torch.compiler.is_compiling() or leaves[0].shape[0] <= step:
            return [leaves]
        return [
            pytree.take(leaves, slice(start, start + step))
            for start in range(0, len(leaves[0]), step)
        ]

    def _linearise(self, leaves: list[Tensor]) -> Prediction:
        assert self.traced is not None
        mean, (products, *others) = self.traced(leaves, self.like)
        stand_ins = others.pop(0) if self._glm.compression else None
        return self._glm.from_products(mean, products, stand_ins, others[0] if others else None)

    def _untraced(self, inputs: Inputs) -> Prediction:
        other = "These inputs differ in form or shape from those that the module was made for."
        if torch.compiler.is_exporting():
            reason = self.obstacle or f"{other} Call posterior.module(example) with one of them."
            raise RuntimeError(f"This posterior cannot be exported. {reason}")
        return self._glm.predict(inputs, approximate=False)


class _WithoutMeans(TorchFunctionMode):
    """Writes means as sums. ONNX would call the first "mean", which is the name of an output."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.__name__.partition(".")[0] != "mean":
            return func(*args, **kwargs or {})
        total = torch.sum(*args, **kwargs or {})
        return total / (args[0].numel() // total.numel())


@dataclass(frozen=True, eq=False)
class _Whole(Prediction):
    """Has all its draws in one tensor, since a trace cannot loop over a batch of any size."""

    mixing: Any = None

    def parts(self) -> Iterator[tuple[slice, Prediction]]:
        yield slice(None), self

    def tables(self) -> list[Tensor]:
        return [self.mixing]


def _all_optional(signature: inspect.Signature) -> inspect.Signature:
    """Let a call give fewer arguments, as it does with one dict or tuple for them all."""
    parameters = [
        item.replace(annotation=item.empty, default=item.empty if variadic else None)
        for item in signature.parameters.values()
        for variadic in [item.kind in (item.VAR_POSITIONAL, item.VAR_KEYWORD)]
    ]
    return inspect.Signature(parameters)


def _in_order(inputs: Inputs, template: Any) -> list[Tensor]:
    """Return the tensors, with each dict's in the order of the template's keys."""
    if isinstance(template, Mapping | tuple | list):
        keys = template if isinstance(template, Mapping) else range(len(template))
        return [leaf for key in keys for leaf in _in_order(inputs[key], template[key])]
    return [inputs] if template is Tensor else []
