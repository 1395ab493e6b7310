"""The dyadic joint log-likelihood (Osband et al., 2022).

Pick kappa anchors, draw tau = 10 (kappa - 1) test points from them with replacement, and score
the log-probability of all tau labels at once. Only a model that knows which of its errors go
together scores better than tau times its marginal log-likelihood.
"""

import math

import torch
from torch import Tensor

from linlap.runtime import seeding
from linlap.runtime.precision import full_precision

KAPPAS = (2, 3, 4, 5)
_GROUPS = 4000  # wanted for each kappa; the anchors are regrouped up to 20 times to reach it


def dyadic(table: Tensor, kappa: int, baseline: Tensor | None = None) -> tuple[float, float]:
    """Return the score and its standard error, from log-likelihoods (anchors, views, draws).

    With another method's table as `baseline`, return the lead over it on the same groups.
    """
    scores = _by_group(table, kappa) - (0 if baseline is None else _by_group(baseline, kappa))
    # Regrouping reuses the anchors, so only the disjoint groups count towards the error.
    spread = float(scores.std(correction=0))
    return float(scores.mean()), spread / math.sqrt(max(1, len(table) // kappa - 1))


@full_precision()
def _by_group(table: Tensor, kappa: int) -> Tensor:
    """The repeats of an anchor take different views of it until those run out."""
    anchors, views, draws = table.shape
    generator = seeding.generator("dyadic", kappa)
    disjoint = anchors // kappa
    scores = []
    for _ in range(min(20, math.ceil(_GROUPS / disjoint))):
        order = torch.randperm(anchors, generator=generator, device="cpu")
        groups = order[: disjoint * kappa].view(-1, kappa)
        picks = torch.randint(
            kappa, (disjoint, 10 * (kappa - 1)), generator=generator, device="cpu"
        )
        repeats = torch.nn.functional.one_hot(picks, kappa).sum(1)[..., None]
        rank = torch.rand(disjoint, kappa, views, generator=generator, device="cpu").argsort(-1)
        counts = repeats // views + (rank < repeats % views)
        # Clamped, since an unpicked anchor's -inf times zero would be NaN.
        totals = torch.einsum("gav,gavd->gd", counts.to(table), table[groups].clamp_(min=-1e30))
        scores.append(totals.logsumexp(1) - math.log(draws))
    return torch.cat(scores).double()


def unshared(table: Tensor) -> Tensor:
    """Return the control: the same marginals, with the draws of each input shuffled separately.

    It is noise tied to the input that knows nothing of which inputs are alike. Exact repeats
    reward it all the same, and different views do not.
    """
    lottery = torch.rand(table.shape, generator=seeding.generator("control"), device="cpu")
    return table.gather(-1, lottery.argsort(-1))
