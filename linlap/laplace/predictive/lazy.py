"""Predictions of a language model, whose samples for a whole batch would not fit in memory."""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from linlap.likelihoods import Likelihood, Tokens
from linlap.likelihoods.decisions import HeldOut
from linlap.likelihoods.discrete import ClassDistribution
from linlap.prediction import Prediction
from linlap.runtime import seeding

Predict = Callable[[list[int]], Prediction]  # for these examples of the batch


class LazyPrediction(Prediction):
    """Computes its samples one sequence at a time, and keeps only what they add up to.

    Indexing it gives an ordinary prediction. `deviations` and `samples` are the whole batch's.
    """

    _predict: Predict
    _held_out: HeldOut

    def __init__(
        self, mean: Tensor, likelihood: Likelihood, predict: Predict, held_out: HeldOut
    ) -> None:
        vars(self).update(mean=mean, likelihood=likelihood, _predict=predict, _held_out=held_out)

    def __repr__(self) -> str:
        return f"Prediction(of shape {tuple(self.mean.shape)}, one sequence at a time)"

    def __getitem__(self, index: Any) -> Prediction:
        index = index.cpu() if isinstance(index, Tensor) else index
        return self._predict(torch.arange(len(self), device="cpu")[index].reshape(-1).tolist())

    def parts(self) -> Iterator[tuple[slice, Prediction]]:
        return ((slice(row, row + 1), self[row]) for row in range(len(self)))

    @cached_property
    def _kept(self) -> list[Tensor]:
        """The variance and the class summary, from one product with each sequence's Jacobian."""
        rows = []
        for _, one in self.parts():
            rows.append([one.variance, *ClassDistribution(self.likelihood, one).summary])
        return [torch.cat(column) for column in zip(*rows, strict=True)]

    @property
    def held_out(self) -> HeldOut:
        return self._held_out

    @property
    def variance(self) -> Tensor:
        return self._kept[0]

    @property
    def deviations(self) -> Tensor:
        return self[:].deviations

    @property
    def distribution(self) -> ClassDistribution:
        return _Summarised(self.likelihood, self)

    def adjusted(self, temperature: float = 1.0, spread: float = 1.0) -> Prediction:
        held_out = self.held_out if temperature == spread == 1 else HeldOut()

        def some(rows: list[int]) -> Prediction:
            return self[rows].adjusted(temperature, spread)

        return LazyPrediction(self.mean, self.likelihood, some, held_out)


class _Summarised(ClassDistribution):
    belief: LazyPrediction

    @cached_property
    def summary(self) -> list[Tensor]:
        return self.belief._kept[1:]


def one_token_each(prediction: Prediction, targets: Tensor, key: int) -> tuple[Prediction, Tensor]:
    """Return the prediction and the label at a random scored position of each sequence."""
    likelihood = prediction.likelihood
    targets = likelihood.align(prediction.mean, targets)
    observed = likelihood.observed(targets)
    lottery = seeding.normal(observed.shape, prediction.mean, "token", key)
    rows = torch.arange(len(targets), device="cpu")
    places = rows, lottery.where(observed, -torch.inf).argmax(1).cpu()
    labels = likelihood.labels(targets).where(observed, Tokens.ignore_index)
    mean, deviations = prediction.mean[places], prediction.deviations[(slice(None), *places)]
    large = Tokens(shift=False, probes=1)  # which takes few draws
    return Prediction(mean, deviations, large, rule=prediction.rule), labels[places]
