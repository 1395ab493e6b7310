"""How a classifier's uncertainty behaves away from its training data."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from sklearn.metrics import roc_curve
from torch import Tensor

from linlap import shifts
from linlap.arrays import as_tensor
from linlap.likelihoods import ood
from linlap.likelihoods.decisions import FALSE_ALARMS
from linlap.metrics import Evaluation, Score
from linlap.metrics.scoring import Scorer
from linlap.prediction import Prediction
from linlap.runtime.precision import full_precision

__all__ = ["Detection", "out_of_distribution", "risk_coverage", "under_shift"]

_AT_ONCE = 1024  # inputs whose distances to all the familiar ones exist at one time


@dataclass(frozen=True)
class Detection:
    """How well one signal tells unfamiliar inputs from familiar ones: its ROC curve and area.

    Attributes:
        auroc: The chance that an unfamiliar input ranks above a familiar one.
        false_positive_rate: The share of familiar inputs that is flagged, at each threshold.
        true_positive_rate: The share of unfamiliar inputs that is flagged, at the same thresholds.
    """

    auroc: Score
    false_positive_rate: np.ndarray
    true_positive_rate: np.ndarray
    # For each familiar and each unfamiliar input: the share of the other set in order with it.
    placements: tuple[np.ndarray, ...] = field(default=(), repr=False)

    def flagged(self, false_alarms: float = FALSE_ALARMS) -> float:
        """Return the share of unfamiliar inputs found, with at most this share of familiar ones."""
        return float(self.true_positive_rate[self.false_positive_rate <= false_alarms].max())

    def lead(self, other: "Detection") -> Score:
        """Return this AUROC less another signal's on the same inputs, with the paired error."""
        return _auroc([a - b for a, b in zip(self.placements, other.placements, strict=True)])


@torch.no_grad()
def out_of_distribution(familiar: Prediction, unfamiliar: Prediction) -> dict[str, Detection]:
    """Rank inputs by linlap's signals, and by those that cost nothing.

    Returns:
        By key: "plain" and "linlap" for the two entropies, and "mutual information". A classifier
        with one class to a target adds the plain network's "energy". After `calibrate` there are
        also the score behind "unfamiliar", and the distance to the nearest familiar "neighbour" in
        the network's features.

    >>> logits, y = torch.tensor([[3.0, 0.0], [1.0, 0.0]]), torch.tensor([0, 1])
    >>> p = linlap.Prediction(logits, torch.randn(8, 2, 2) / 9, linlap.likelihoods.Categorical())
    >>> float(out_of_distribution(p, p.adjusted(spread=30))["mutual information"].auroc)
    1.0
    """
    likelihood, held = familiar.likelihood, familiar.held_out.scores
    signals: dict[str, Callable[[Prediction], Tensor]] = {
        "plain": lambda prediction: prediction.plain().entropy,
        "linlap": lambda prediction: prediction.entropy,
        "mutual information": lambda prediction: prediction.mutual_information,
    }
    if "novelty" in held:
        signals["unfamiliar"] = lambda prediction: ood.score(prediction.distribution, held)
    if likelihood.exclusive:
        signals["energy"] = lambda prediction: -likelihood.to_classes(prediction.mean).logsumexp(-1)
    values = {
        name: [signal(p).reshape(len(p), -1).mean(1) for p in (familiar, unfamiliar)]
        for name, signal in signals.items()
    }
    if familiar.features is not None and unfamiliar.features is not None and len(familiar) > 1:
        known, new = (
            ood.unit_features(likelihood, p) for p in (familiar.features, unfamiliar.features)
        )
        # A familiar input's first neighbour is itself.
        values["neighbour"] = [_distances(known, known, 2), _distances(new, known, 1)]
    return {name: _detection(*(x.cpu().numpy() for x in pair)) for name, pair in values.items()}


@full_precision()
def _distances(points: Tensor, known: Tensor, rank: int) -> Tensor:
    return torch.cat([torch.cdist(x, known).kthvalue(rank).values for x in points.split(_AT_ONCE)])


def _detection(inside: np.ndarray, outside: np.ndarray) -> Detection:
    def below(values: np.ndarray, others: np.ndarray) -> np.ndarray:
        ranked = np.sort(others)
        places = ranked.searchsorted(values, "left") + ranked.searchsorted(values, "right")
        return places / (2 * len(others))

    placements = 1 - below(inside, outside), below(outside, inside)
    labels = [0] * len(inside) + [1] * len(outside)
    curve = roc_curve(labels, np.concatenate([inside, outside]), drop_intermediate=False)
    return Detection(_auroc(placements), curve[0], curve[1], placements)


def _auroc(placements: Sequence[np.ndarray]) -> Score:
    """The standard error is that of DeLong et al. (1988)."""
    return Score(placements[0].mean(), math.sqrt(sum(x.var() / len(x) for x in placements)))


def risk_coverage(evaluation: Evaluation) -> dict[str, tuple[Tensor, Tensor]]:
    """Return (coverage, error rate) when only the most confident examples are answered.

    >>> logits, y = torch.tensor([[3.0, 0.0], [1.0, 0.0]]), torch.tensor([0, 1])
    >>> p = linlap.Prediction(logits, torch.randn(8, 2, 2) / 9, linlap.likelihoods.Categorical())
    >>> [values.tolist() for values in risk_coverage(linlap.metrics.score(p, y))["linlap"]]
    [[0.5, 1.0], [0.0, 0.5]]
    """
    if "accuracy" not in evaluation.linlap:
        raise ValueError("Risk against coverage needs a classifier's evaluation.")
    curves = {}
    for column, sums in evaluation.by_example.items():
        order = (sums["confidence"] / sums["count"].clamp(min=1)).argsort(
            descending=True, stable=True
        )
        answered = sums["count"][order].cumsum(0)
        curves[column] = answered / answered[-1], 1 - sums["accuracy"][order].cumsum(0) / answered
    return curves


def under_shift(
    predict: Callable[[Tensor], Prediction],
    images: Tensor,
    targets: Tensor,
    *,
    plain_temperature: float | None = None,
) -> dict[str, dict[float, Evaluation]]:
    """Score `posterior.predict` under growing "noise" and "blur", by level.

    With a `plain_temperature`, each evaluation's `scaled` is the plain network at that temperature.

    >>> model, x = nn.Sequential(nn.Flatten(), nn.Linear(16, 2)), torch.rand(9, 1, 4, 4)
    >>> y = model(x).argmax(1)
    >>> posterior = linlap.fit(model, (x, y), "classification", prior_precision=1.0, progress=False)
    >>> list(under_shift(posterior.predict, x, y)["noise"])
    [0.0, 0.05, 0.1, 0.2]
    """
    if not (isinstance(images, Tensor) and images.ndim == 4 and images.is_floating_point()):
        raise ValueError("Noise and blur need floating-point images, (N, channels, height, width).")

    def scored(inputs: Tensor) -> Evaluation:
        scorer = Scorer(plain_temperature)
        scorer.add(predict(inputs), as_tensor(targets))
        return scorer.result()

    clean = scored(images)
    pixel = max(1, min(images.shape[-2:]) / 32)
    kinds = {
        "noise": (shifts.add_noise, (0.05, 0.1, 0.2)),
        "blur": (shifts.blur, (0.5 * pixel, 0.75 * pixel, pixel)),
    }
    return {
        kind: {0.0: clean} | {x: scored(change(images, x)) for x in levels}
        for kind, (change, levels) in kinds.items()
    }
