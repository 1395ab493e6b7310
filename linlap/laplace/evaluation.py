"""`linlap.evaluate`."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Literal

from torch import Tensor

from linlap import shifts
from linlap.data import graphs
from linlap.data.sources import Pair
from linlap.laplace.posterior import Posterior, predictive_of
from linlap.metrics import Evaluation
from linlap.metrics.scoring import Scorer
from linlap.metrics.verdict import with_no_estimate
from linlap.network.pytree import Inputs, rebatched, take
from linlap.rule import Rule
from linlap.runtime import seeding

Views = Callable[[Inputs], Sequence[Inputs]]
_ANCHORS = 200  # for the score over views, as each costs about ten predictions


def evaluate(
    posterior: Posterior,
    data: Any,
    *,
    views: Views | Literal["auto"] | None = "auto",
    distributed: bool | None = None,
    progress: bool = True,
) -> Evaluation:
    """Score the posterior and the plain network on held-out data, in any form that `fit` takes.

    Print the result for a table that ends with a verdict in words.

    Args:
        posterior: A network's posterior. Score a Gaussian process with `linlap.metrics.score`.
        data: Labelled examples that training, the fit and `calibrate` have not seen.
        views: A function from a batch of inputs to a list of versions of it that have the same
            targets. They give a second joint score, on at most 200 examples. `"auto"` gives an
            image classifier small shifts, and any other model no views. None skips that score.
        distributed: As for `fit`.
        progress: Whether to show progress bars.

    >>> x, model = torch.randn(60, 1), nn.Linear(1, 1)
    >>> y = model(x).detach() + 0.1 * torch.randn(60, 1)
    >>> posterior = linlap.fit(model, (x[:40], y[:40]), "regression", progress=False)
    >>> list(linlap.evaluate(posterior, (x[40:], y[40:])).linlap)[:3]
    ['rmse', 'nll', 'coverage']
    """
    if not isinstance(posterior, Posterior):
        raise TypeError(
            "evaluate takes a network's posterior. For a Gaussian process, use "
            "linlap.metrics.score(posterior.predict(x), y)."
        )
    if not (callable(views) or views in ("auto", None)):
        raise ValueError(f"views must be a function, 'auto' or None, not {views!r}.")
    glm = predictive_of(posterior)
    scorer = Scorer(glm.calibration.plain_temperature if glm.calibration else None)
    call = "evaluate", views is None, callable(views)
    reading = glm.held_out(data, graphs.TEST, progress, distributed, call)
    with reading as (batches, n_examples, group):
        # Spread over the whole set, which may be sorted by class.
        wanted = min(_ANCHORS, max(20, n_examples // 5))
        anchors, seen, largest = set(seeding.permutation(n_examples, "anchors")[:wanted]), 0, 0
        waiting: list[Pair] = []
        for inputs, targets in batches:
            prediction = glm.calibrated(glm.linearise(inputs, group=group))
            scorer.add(prediction, targets)
            if views == "auto":
                classifier = posterior.likelihood.classifies and prediction.mean.ndim <= 2
                images = isinstance(inputs, Tensor) and inputs.ndim == 4
                views = shifts.shifted_views if classifier and images else None
            chosen = [index for index in range(len(targets)) if seen + index in anchors]
            seen, largest = seen + len(targets), max(largest, len(targets))
            if callable(views) and chosen:
                waiting.append((take(inputs, chosen), targets[chosen]))
        # Joined, since a call reads all the samples however small it is.
        for inputs, targets in rebatched(waiting, largest):
            assert callable(views)
            found = (glm.linearise(x, group=group) for x in views(inputs))
            scorer.add_views(list(map(glm.calibrated, found)), targets)
    result, fitted = scorer.result(), glm.fitted
    is_default = glm.calibration is None and fitted.rule != Rule()
    if is_default and posterior.likelihood.classifies and not fitted.estimated:
        return replace(
            result, verdict=with_no_estimate(result.verdict, fitted.baseline is not None)
        )
    return result
