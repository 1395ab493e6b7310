"""How far an input lies from familiar ones, in the network's outputs and in its features.

Of the familiar inputs' features it keeps a mean for each class that the network gives them, and the
covariance within those classes. It holds no single input.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from linlap.likelihoods.base import Likelihood, TargetDistribution
from linlap.likelihoods.discrete import ClassDistribution
from linlap.runtime.precision import full_precision

_PREFIX = "familiar_"  # of the statistics' names, among the held-out scores and the thresholds
_FEWEST_INPUTS = 16  # that can describe the familiar ones
_MOST_INPUTS = 4096  # that are used, which is several for each feature of most networks
_LEAST_MEMBERS = 3  # of a class with its own mean, which would otherwise give an input away
_NUMBERS = 2**20  # in the covariance's leading directions
_SHRINKAGE = 1e-3  # of the mean variance, added to each, since a feature may be constant
_LEAST_DEVIATION = 0.05  # of a distance or a length, relative to its mean
# Where all the inputs are alike, rounding must not become the unit of a score. The least deviation
# is the first share of the score's mean, or of the second number if that is more.
_RESOLUTION, _SMALL_SCORE = 1e-2, 1e-2
_CLASS_WEIGHTS = (2 / 3, 1.0)  # of the information and the energy, where the distance has one
_LOWEST = -1.0  # in deviations, so that no score can hide what another has found
_USUAL_LENGTHS = 3.0  # in deviations: only a length beyond that counts, as from another scale
_USUAL_DISTANCE = 2.0  # the same for the distance, in a regression
_OFFSET = 0.1  # of the mean length, added before its logarithm, since all units may be off
_LEAST_LOG_PROB = -50.0  # below which a class is masked, and says nothing of the input
_TINY = 1e-12
Statistics = dict[str, Tensor]


def describe(familiar: Sequence[TargetDistribution]) -> Statistics:
    """Return what `score` needs. It is empty if the predictions are few, or have no features."""
    batches = [each.belief.features for each in familiar if each.belief.features is not None]
    if len(batches) < len(familiar) or sum(map(len, batches)) < _FEWEST_INPUTS:
        return {}
    features, sizes = _apart(familiar[0].likelihood, torch.cat(batches).cpu().double())
    classes = torch.cat([_classes(each) for each in familiar]).cpu()
    step = -(-len(features) // _MOST_INPUTS)
    units, classes, lengths = F.normalize(features[::step]), classes[::step], features.norm(dim=1)
    # The inputs that shape the classes are closer to them than new ones will be.
    apart = torch.arange(len(units), device="cpu") % 4 == 0
    distances = _distance(units[apart], _gaussians(units[~apart], classes[~apart]))
    offset = _OFFSET * lengths.mean() + _TINY

    by_outputs = (torch.cat(x).cpu().double() for x in zip(*map(_terms, familiar), strict=True))
    scores = [(lengths + offset).log(), distances, *by_outputs]
    centre, deviation = (torch.stack([f(x) for x in scores]) for f in (torch.mean, torch.std))
    deviation[0].clamp_(min=_LEAST_DEVIATION)
    deviation[1].clamp_(min=_LEAST_DEVIATION * centre[1])
    deviation = deviation.maximum(_RESOLUTION * centre.abs().clamp(min=_SMALL_SCORE))
    found = {"centre": centre, "deviation": deviation, "offset": offset[None]}
    weights = _CLASS_WEIGHTS if familiar[0].likelihood.exclusive else (1.0,)
    if sizes is not None:
        usual = sizes.mean(), sizes.std().clamp(min=_LEAST_DEVIATION * sizes.mean()) + _TINY
        found["sizes"] = torch.stack(usual)
    found |= {"weights": centre.new_tensor(weights), **_gaussians(units, classes)}
    return {_PREFIX + name: x.float().contiguous() for name, x in found.items()}


def statistics(held: Mapping[str, Tensor]) -> Statistics:
    return {name: x for name, x in held.items() if name.startswith(_PREFIX)}


def score(targets: TargetDistribution, held: Mapping[str, Tensor]) -> Tensor:
    """Return what `unfamiliar` puts a threshold on. It can be traced.

    It sums standardised scores: those of the outputs, the Mahalanobis distance of the features'
    direction from the nearest class, and how far their length is out of the usual range. Without
    the statistics of `describe`, it is the outputs' novelty alone.
    """
    if not (known := statistics(held)):
        return targets.novelty
    terms, features = _terms(targets), targets.belief.features
    own = {name.removeprefix(_PREFIX): x.to(terms[0]) for name, x in known.items()}

    def standard(values: Tensor, place: int) -> Tensor:
        return (values - own["centre"][place]) / own["deviation"][place]

    by_outputs = torch.stack([standard(values, place) for place, values in enumerate(terms, 2)], 1)
    found = (by_outputs.clamp(min=_LOWEST) * own["weights"]).sum(1)
    if features is None:
        return found
    features, sizes = _apart(targets.likelihood, features)
    length = features.square().sum(1).sqrt()
    distance = standard(_distance(features / length.clamp(min=_TINY)[:, None], own), 1)
    stray = standard((length + own["offset"]).log(), 0).abs() - _USUAL_LENGTHS
    if sizes is None:
        return found + distance.clamp(min=_LOWEST) + stray.clamp(min=0)
    # Near the data a regression's variance is the better score, so the others count only beyond.
    large = (sizes - own["sizes"][0]) / own["sizes"][1] - _USUAL_LENGTHS
    return found + torch.stack([distance - _USUAL_DISTANCE, stray, large]).clamp(min=0).sum(0)


def unit_features(likelihood: Likelihood, features: Tensor) -> Tensor:
    """Return the features at unit length, between which distances are taken."""
    return F.normalize(_apart(likelihood, features)[0])


def _apart(likelihood: Likelihood, features: Tensor) -> tuple[Tensor, Tensor | None]:
    """Unless the targets are classes, the last feature is the size of the inputs."""
    return (features, None) if likelihood.classifies else (features[:, :-1], features[:, -1])


def _terms(targets: TargetDistribution) -> list[Tensor]:
    """Return the outputs' novelty or, with one class to an example, their information and energy.

    The energy is minus the logsumexp of the logits, once their mean has been taken off. It finds
    what the entropy does, and more images of another kind.
    """
    if not (targets.likelihood.exclusive and isinstance(targets, ClassDistribution)):
        return [targets.novelty]
    log_probs = targets.belief.mean.log_softmax(-1).clamp(min=_LEAST_LOG_PROB)
    return [targets.full_information, log_probs.mean(-1)]


def _classes(targets: TargetDistribution) -> Tensor:
    """Return the network's answers, or one class for all if an example has no single one."""
    likelihood, outputs = targets.likelihood, targets.belief.mean
    if likelihood.exclusive or (likelihood.classifies and outputs[0].numel() == 1):
        return likelihood.to_classes(outputs).argmax(-1).flatten()
    return torch.zeros(len(outputs), dtype=torch.long, device=outputs.device)


def _gaussians(units: Tensor, classes: Tensor) -> Statistics:
    """Return the classes' means, and how to whiten the differences from them.

    The classes that have too few members count as one, or join the largest if they still do.
    """
    for other in (-1, int(classes.mode().values)):
        _, places, counts = classes.unique(return_inverse=True, return_counts=True)
        classes = classes.where(counts[places] >= _LEAST_MEMBERS, other)
    members = F.one_hot(classes.unique(return_inverse=True)[1]).to(units)
    means = members.T @ units / members.sum(0)[:, None]
    _, singular, directions = torch.linalg.svd(units - members @ means, full_matrices=False)
    # At most half as many as there are inputs, so that they do not span those.
    size = units.shape[1]
    rank = max(1, min(len(units) // 2, _NUMBERS // size))
    variances = singular.square() / len(units)
    floor = _SHRINKAGE * variances.sum() / size + _TINY
    rest = variances[rank:].sum() / max(1, size - rank) + floor
    scales = ((variances[:rank] + floor) / rest).rsqrt()
    return {"means": means, "directions": directions[:rank], "scales": scales}


@full_precision()
def _distance(units: Tensor, gaussians: Mapping[str, Tensor]) -> Tensor:
    """Return the least Mahalanobis distance, times the deviation outside the leading directions."""
    directions, means = gaussians["directions"], gaussians["means"]
    origin = means.mean(0)  # so that the squares below do not cancel

    def whitened(x: Tensor) -> Tensor:
        x = x - origin
        return x + (x @ directions.T * (gaussians["scales"] - 1)) @ directions

    points, centres = whitened(units), whitened(means)
    squares = -2 * points @ centres.T
    nearest = centres.index_select(0, (squares + centres.square().sum(1)).argmin(1))
    return (points - nearest).square().sum(1).sqrt()  # which does not cancel at a class's mean
