"""One pass that checks every training example, and adds up what a fit must know at its start."""

from collections import Counter
from dataclasses import replace
from functools import reduce

import torch
from torch import Tensor

from linlap.calibration import softening
from linlap.laplace.model import checks
from linlap.laplace.model.training_set import DataStatistics, Examples, TrainingSet
from linlap.likelihoods.targets import along
from linlap.runtime import seeding

_LIGHT = 0.1  # a row of this curvature is about the lightest that thinning always keeps
# A class with less probability than this, over all the data, is masked or is padding.
_IMPOSSIBLE = 1e-18


def collect(data: TrainingSet) -> DataStatistics:
    likelihood, group = data.likelihood, data.group
    accuracy, gains = checks.AccuracyCheck(likelihood), Counter[str]()
    totals = data.totals.curvature.new_zeros(5, groups := len(data.totals.curvature))
    labels, answers, typical_rows, observed = totals.new_zeros(3, 1), totals.new_zeros(3), 0.0, True
    for batch in data.read_with_bar(seeding.permutation(data.n_batches, "survey"), "checking"):
        observed &= bool(likelihood.observed(batch.targets).all())
        weights = batch.curvature.weights
        totals[0] += weights.reshape(-1, groups).sum(0)
        if likelihood.classifies:
            counted = batch.take(weights.any(1))
            accuracy.add(counted.outputs, counted.targets)
            labels, answers = map(torch.add, (labels, answers), _label_counts(batch))
            typical_rows += float((weights / _LIGHT).clamp(max=1).sum())
        else:
            gains.update(checks.other_meanings(batch))
            squared = (batch.residual(), batch.response(), batch.targets_by_direction())
            for total, values in zip(totals[1:], (*squared, weights > 0), strict=True):
                total += values.double().square().reshape(-1, groups).sum(0)
            typical_rows += float((weights > 0).sum())
    accuracy.finish()
    checks.warn_of_another_meaning(gains)
    found = replace(
        DataStatistics(*group.total(totals) / data.share),
        typical_rows=sum(group.poll(typical_rows)) / data.share,
        all_observed=all(group.poll(observed)),
    )
    if not found.curvature.sum() > 0:
        raise ValueError(
            "The data says nothing about the weights: every label is ignored, or the outputs "
            "are saturated. Check ignore_index and the scale of the inputs."
        )
    if likelihood.tunes_noise and not found.curvature.all():
        raise ValueError(
            f"Output {int(found.curvature.argmin())} is never observed, so its noise cannot be "
            "tuned. Give noise_std, or use Gaussian(shared_noise=True)."
        )
    if not likelihood.classifies:
        return found
    shares = [torch.tensor(own, device="cpu") for own in group.poll(labels.tolist())]
    counts, weighted, expected = reduce(torch.add, shares)  # a process with no batch has one column
    positions, wrong, doubt = group.total(answers).tolist()
    return replace(
        found,
        error=wrong / positions,
        doubt=doubt / positions,
        rarest_class=float(counts[expected > _IMPOSSIBLE].min()) / data.share,
        mean_class_weight=float(weighted.sum() / counts.sum()),
    )


def _label_counts(batch: Examples) -> tuple[Tensor, Tensor]:
    """Return, for each class, its labels, the same with class weights, and its probability.

    Each label of a multi-label vector has two classes of its own. Also return the number of
    positions that count, the wrong answers among them, and the doubt in them.
    """
    likelihood = batch.likelihood
    probs = likelihood.to_classes(batch.outputs).softmax(-1)
    weight = likelihood.observed(batch.targets).to(probs)[..., None]
    if batch.weight is not None:
        weight = weight * along(batch.weight.view(-1), -weight.ndim)
    hard = torch.zeros_like(probs).scatter_(-1, likelihood.labels(batch.targets)[..., None], 1)
    by_label = batch.outputs.ndim == 2 and not likelihood.exclusive
    width = probs[0].numel() if by_label else probs.shape[-1]
    parts = hard.mul_(weight), batch.counts(), probs.mul_(weight)
    by_class = torch.stack([part.reshape(-1, width).sum(0) for part in parts]).double()
    counted = parts[1].any(1).to(probs)
    wrong = softening.answers(likelihood, batch.outputs) != likelihood.labels(batch.targets)
    terms = counted, wrong.to(probs), softening.doubts(likelihood, batch.outputs)
    return by_class, torch.stack([term.flatten() @ counted for term in terms]).double()
