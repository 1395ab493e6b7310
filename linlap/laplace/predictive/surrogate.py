"""Samples of the last layer that stand in for samples of all the weights.

They cost next to nothing to predict with, but cannot tell that an input is unfamiliar to the layers
before. So a few combinations of the true samples may be kept, with stand-ins only for the rest.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from linlap.likelihoods.discrete import ClassDistribution
from linlap.network.features import Recorder
from linlap.network.network import Network
from linlap.network.pytree import Inputs
from linlap.network.replicas import Wrappers, nested
from linlap.prediction import Prediction
from linlap.runtime import seeding
from linlap.runtime.precision import TINY

_RIDGES = [10.0**power for power in range(-6, 1)]  # relative to the features' mean eigenvalue
_UNSUITED = (
    "Compression needs a network that returns the outputs of an nn.Linear as they are, and uses "
    "that layer's weights nowhere else. Fit with fewer samples instead."
)


@dataclass(frozen=True, eq=False)
class Compression:
    """Sample k's deviation is `basis[k]` times the kept directions', plus its own stand-in's."""

    layer: str  # the last one's name
    weight: Tensor  # the stand-ins, (K, outputs, features)
    bias: Tensor | None  # (K, outputs)
    basis: Tensor  # (K, directions), with orthonormal columns
    centred: bool  # whether a shift of all the outputs changes nothing
    # The stand-ins' variance is scaled by 1 + trust (ratio / usual - 1), where `ratio` is the size
    # of the kept directions at that input over the size of the stand-ins.
    trust: float = 0.0
    usual: float = 1.0
    smooth: bool = False  # whether finite differences were seen to give the exact products

    @property
    def parameters(self) -> dict[str, Tensor]:
        """The stand-ins, by the names of the last layer's parameters."""
        parts = {"weight": self.weight, "bias": self.bias}
        return {f"{self.layer}.{name}".lstrip("."): x for name, x in parts.items() if x is not None}

    def run(self, network: Network, inputs: Inputs, wrappers: Wrappers) -> tuple[Tensor, Tensor]:
        """Return the outputs and the stand-ins' deviations, from one forward pass."""
        outputs, features = with_features(network, self.layer, inputs, wrappers)
        bias = None if self.bias is None else self.bias.flatten()
        found = F.linear(features, self.weight.flatten(0, 1), bias)
        return outputs, found.unflatten(-1, self.weight.shape[:2]).movedim(-2, 0)

    def deviations(self, kept: Tensor, stand_ins: Tensor) -> Tensor:
        """Return all K deviations, from those of the kept directions and of the stand-ins."""
        if not self.basis.shape[1]:
            return stand_ins
        if self.trust:
            ratio = self.size(kept) / self.size(stand_ins) / self.usual
            stand_ins = (1 + self.trust * (ratio - 1)).sqrt().unsqueeze(-1) * stand_ins
        return torch.tensordot(self.basis.to(kept), kept, dims=1) + stand_ins

    def size(self, deviations: Tensor) -> Tensor:
        """Return the mean square at each position."""
        if self.centred:
            deviations = deviations - deviations.mean(-1, keepdim=True)
        return deviations.square().mean((0, -1)).clamp(min=TINY)


def compress(
    layer: str, features: Tensor, has_bias: bool, full: Prediction, directions: int
) -> Compression:
    """Fit stand-ins to a prediction. `features` has a row for each of its positions."""
    features = F.pad(features, (0, int(has_bias)), value=1.0)
    n_samples, like = len(full.deviations), full.deviations
    true, centre = like.reshape(n_samples, len(features), -1).double(), _softened(full)

    def whitened(deviations: Tensor) -> Tensor:
        """What the likelihood sees of them, which is what moves the probabilities."""
        shaped = deviations.to(like).reshape(-1, *full.mean.shape)
        return full.likelihood.whiten(centre, shaped).flatten(1).double()

    weights, unseen = _stand_ins(features.double(), true, whitened)
    # The combinations of the samples in which the stand-ins are furthest off are kept.
    missed = whitened(true - unseen)
    basis = torch.linalg.eigh(missed @ missed.T).eigenvectors.flip(1)[:, :directions]
    others = torch.eye(n_samples, dtype=true.dtype, device=true.device) - basis @ basis.T
    kept = torch.tensordot(basis.T, true, dims=1)
    true, unseen, weights = (torch.tensordot(others, x, dims=1) for x in (true, unseen, weights))
    found = Compression(layer, weights.mT, None, basis, full.likelihood.exclusive)
    if directions < n_samples:
        if directions:
            found = _gauged(found, kept, unseen, true)
        made = found.deviations(kept, unseen) - torch.tensordot(basis, kept, dims=1)
        weights = weights * whitened(true).norm() / whitened(made).norm().clamp(min=TINY)
    weights = weights.mT.to(like)
    weight, bias = (weights[..., :-1], weights[..., -1].clone()) if has_bias else (weights, None)
    return replace(found, weight=weight.contiguous(), bias=bias, basis=basis.to(like).contiguous())


def _softened(full: Prediction) -> Tensor:
    """Return the outputs at which to weigh the deviations by the likelihood's curvature.

    A network is sure of nearly all its training inputs. The curvature at its own logits would count
    only the other few, which are the very ones whose labels have pinned the samples down. The
    samples' mean probabilities leave room for doubt wherever the variance is large.
    """
    if not full.likelihood.classifies:
        return full.mean
    likelihood = full.likelihood
    without_rule = Prediction(full.mean, full.deviations, likelihood)
    logits = ClassDistribution(likelihood, without_rule).class_probs.clamp(min=TINY).log()
    return likelihood.from_classes(logits - logits[..., :1])


def _gauged(found: Compression, kept: Tensor, stand_ins: Tensor, true: Tensor) -> Compression:
    """Trust the kept directions' size as far as it foretells the others', by least squares.

    The slope is the gauge's signal over its signal and noise. One sample of one output is nearly
    all noise, and gets next to no trust.
    """
    size = found.size(stand_ins)
    gauge, wanted = found.size(kept), found.size(true)
    usual = gauge.sum() / size.sum()
    x, y = gauge / usual - size, wanted * size.sum() / wanted.sum() - size
    # The errors are relative, but where the stand-ins are too small to matter.
    weight = (size + size.mean()) ** -2
    slope = (weight * x * y).sum() / (weight * x * x).sum().clamp(min=TINY)
    return replace(found, trust=float(slope.clamp(0, 1)), usual=float(usual))


def _stand_ins(
    features: Tensor, deviations: Tensor, whitened: Callable[[Tensor], Tensor]
) -> tuple[Tensor, Tensor]:
    """Return weights (k, features, outputs), and their deviations at inputs left out of the fit.

    Ridge regression takes the part of each sample that is linear in the features. The same
    regression of its residuals, with random signs, has their covariance near each input and none
    of their pattern: it is scaled up to the variance that is missing.
    """
    left, singular, right = torch.linalg.svd(features, full_matrices=False)
    power = singular.square()

    def size(values: Tensor) -> float:
        return float(whitened(values).square().sum())

    def regress(targets: Tensor, ridge: float) -> tuple[Tensor, Tensor]:
        kept = power / (power + ridge * power.mean())
        leverage, scores = (left.square() @ kept)[:, None], left.T @ targets
        weights = right.T @ ((singular / (power + ridge * power.mean()))[:, None] * scores)
        return weights, (left @ (kept[:, None] * scores) - leverage * targets) / (1 - leverage)

    ridge = min(_RIDGES, key=lambda r: (deviations - regress(deviations, r)[1]).norm())
    linear, explained = regress(deviations, ridge)
    signs = seeding.normal((*deviations.shape[:2], 1), deviations, "compression").sign()
    noise, added = regress(signs * (deviations - explained), ridge)
    scale = math.sqrt(max(0.0, size(deviations) - size(explained)) / max(size(added), TINY))
    return linear + scale * noise, explained + scale * added


def with_features(
    network: Network, layer: str, inputs: Inputs, wrappers: Wrappers | None = None
) -> tuple[Tensor, Tensor]:
    """Return the network's outputs, and the inputs of its last layer."""
    recorder = Recorder([layer])
    outputs = network(inputs, wrappers=nested(recorder.wrappers, wrappers or {}))
    if len(recorder.calls) != 1:
        raise ValueError(_UNSUITED)
    return outputs, recorder.calls[0][1]


def last_layer(network: Network, example: Inputs) -> str:
    """Return the name of the nn.Linear that gives the outputs, or refuse the network."""
    model = network.module
    linear = [name for name, layer in model.named_modules() if isinstance(layer, nn.Linear)]
    recorder = Recorder(linear)
    outputs, calls = network(example, wrappers=recorder.wrappers), recorder.calls
    holders = [x for _, x in model.named_parameters(remove_duplicate=False)]
    for name, features in reversed(calls):  # another head may come after it
        own = dict(model.get_submodule(name).named_parameters())
        if (
            list(own) in (["weight"], ["weight", "bias"])
            and torch.equal(F.linear(features, *own.values()).flatten(), outputs.flatten())
            and sum(x is own["weight"] for x in holders) == 1
            and sum(call[0] == name for call in calls) == 1
        ):
            return name
    raise ValueError(_UNSUITED)
