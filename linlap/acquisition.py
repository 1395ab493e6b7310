"""Choosing the inputs whose labels are worth most together, from a posterior's samples.

Write a posterior draw as a combination u of the K samples, with u standard normal. An input's
label then observes A u plus unit noise, where A holds its samples whitened by the likelihood.
It tells log det(I + A A') / 2 nats, and conditioning on it changes only the K x K covariance
of u, whatever the label turns out to be.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from tqdm.auto import tqdm

from linlap.network.pytree import Inputs, take
from linlap.prediction import CHUNK, Prediction
from linlap.runtime import seeding
from linlap.runtime.arguments import check_whole
from linlap.runtime.precision import full_precision

_HELD = 2**24  # numbers kept of the pool, 64 MiB, before it is cut to its best inputs
_DIRECTIONS = 16  # of one label; a softmax over more classes has little weight in the rest
_COPY = 0.05  # inputs whose samples are this close, beside their spread, count as one input
# The share of the K dimensions after which chance correlations outweigh the true ones.
_EXHAUSTED = 0.5
_FIRST_LOOK = 64  # candidates whose gain is brought up to date at once


@dataclass(frozen=True)
class _Candidates:
    ids: Tensor  # places in the pool
    factors: Tensor  # A, (inputs, directions, K)
    sketches: Tensor  # the mean and the samples of one mixture of the outputs, (inputs, 1 + K)

    def __getitem__(self, index: Tensor) -> "_Candidates":
        return _Candidates(self.ids[index], self.factors[index], self.sketches[index])


@full_precision()
def acquire(
    predict: Callable[[Inputs], Prediction],
    batches: Iterable[tuple[Any, Inputs]],
    n: int,
    progress: bool,
) -> Tensor:
    """Return the places of `n` inputs, best first. `batches` yields (places, inputs)."""
    check_whole("n", n, 1)
    held: list[_Candidates] = []
    rows, numbers, step = 0, 0, 4
    with torch.no_grad(), tqdm(desc="reading the pool", disable=not progress, delay=1) as bar:
        for ids, inputs in batches:
            start = 0
            while start < len(ids):
                part = slice(start, start + step)
                prediction = predict(take(inputs, part))
                held.append(_describe(torch.as_tensor(ids[part], device="cpu"), prediction))
                start, rows = part.stop, rows + len(prediction)
                numbers += held[-1].factors.numel() + held[-1].sketches.numel()
                step = max(1, CHUNK // prediction.deviations[:, 0].numel())
                bar.update(len(prediction))
                if numbers > _HELD and rows > 4 * n:
                    # Twice as many as are wanted, since later inputs will displace some.
                    pool = _joined(held)
                    held, rows, numbers = [pool[_greedy(pool, 2 * n)]], 2 * n, 0
        if rows < n:
            raise ValueError(f"The pool has {rows:,} inputs, so {n:,} cannot be picked. Lower n.")
        pool = _joined(held)
        return pool.ids[_greedy(pool, n)]


def _describe(ids: Tensor, prediction: Prediction) -> _Candidates:
    mean, deviations = prediction.mean, prediction.deviations
    if prediction.known_variance is not None:
        sampled = deviations.square().mean(0).clamp(min=torch.finfo(mean.dtype).tiny)
        deviations = deviations * (prediction.known_variance / sampled).sqrt()
    whitened = prediction.likelihood.whiten(mean, deviations)
    factors = whitened.permute(1, 2, 0).cpu().float() / math.sqrt(len(deviations))
    if not factors.isfinite().all():
        place = int(ids[~factors.isfinite().flatten(1).all(1)][0])
        raise ValueError(f"The prediction for input {place} of the pool is not finite. Remove it.")
    if factors.shape[1] > _DIRECTIONS:
        values, vectors = torch.linalg.eigh(factors.mT @ factors)
        factors = (vectors * values.clamp(min=0).sqrt()[:, None]).mT[:, -_DIRECTIONS:].clone()
    outputs = torch.cat([mean[None], deviations]).reshape(1 + len(deviations), len(mean), -1)
    mixture = seeding.normal_by_point(1, outputs.shape[2], outputs, "acquisition")[0]
    return _Candidates(ids, factors, (outputs * mixture).sum(2).T.cpu().double())


def _joined(parts: list[_Candidates]) -> _Candidates:
    """Join batches, whose sequences may differ in length."""
    most = max(part.factors.shape[1] for part in parts)
    return _Candidates(
        torch.cat([part.ids for part in parts]),
        torch.cat([F.pad(part.factors, (0, 0, 0, most - part.factors.shape[1])) for part in parts]),
        torch.cat([part.sketches for part in parts]),
    )


def _greedy(pool: _Candidates, n: int) -> Tensor:
    """Pick the most informative input, condition on it, and repeat.

    K samples cannot tell many more than K picks apart. So when they are exhausted the covariance
    starts afresh, and each input keeps only what the one closest earlier pick explains of it.
    """
    samples = pool.sketches[:, 1:]
    spreads = samples.norm(dim=1).clamp(min=torch.finfo(torch.float32).tiny)
    identity = torch.eye(samples.shape[1], dtype=samples.dtype, device=samples.device)
    root, picks = identity, []
    gains, distances = torch.full_like(spreads, math.inf), torch.full_like(spreads, math.inf)
    left, scales = torch.ones_like(spreads), torch.ones_like(spreads)

    def gain(ids: Tensor) -> Tensor:
        return _information(pool.factors[ids].double() @ root * scales[ids, None, None])

    for _ in range(n):
        fresh = distances > _COPY
        pick = _best(gains, fresh, gain) if fresh.any() else int(distances.argmax())
        picks.append(pick)
        factor = pool.factors[pick].double()
        gaps = torch.cdist(
            pool.sketches, pool.sketches[[pick]], compute_mode="donot_use_mm_for_euclid_dist"
        )
        distances = distances.minimum(gaps[:, 0] / spreads)
        distances[pick] = -1
        correlations = (samples @ samples[pick] / spreads / spreads[pick]).clamp(-1, 1)
        learnt = -torch.expm1(-2 * _information(factor[None]))
        left = left.minimum(1 - learnt * correlations.square())

        _, values, axes = torch.linalg.svd(factor @ root, full_matrices=False)
        root = root - (root @ axes.T * (1 - (1 + values.square()).rsqrt())) @ axes
        if root.square().sum() < (1 - _EXHAUSTED) * len(root):
            root, scales = identity, left.sqrt()
            gains.fill_(math.inf)
    return pool.ids.new_tensor(picks)


def _best(gains: Tensor, allowed: Tensor, gain: Callable[[Tensor], Tensor]) -> int:
    """Return the highest gain's place. Gains only fall, so the old ones are upper bounds."""
    gains.masked_fill_(~allowed, -math.inf)
    stale, best, size = gains.clone(), -math.inf, _FIRST_LOOK
    while stale.max() > best:
        bounds, ids = stale.topk(min(size, len(stale)))
        ids = ids[bounds > best].sort().values  # so that the first of equals wins
        gains[ids] = torch.cat([gain(part) for part in ids.split(16 * _FIRST_LOOK)])
        stale[ids] = -math.inf
        if gains[ids].max() > best:
            best, pick = float(gains[ids].max()), int(ids[gains[ids].argmax()])
        size *= 4
    return pick


def _information(factors: Tensor) -> Tensor:
    """Return log det(I + A A') / 2 for each A."""
    gram = factors @ factors.mT
    gram.diagonal(dim1=1, dim2=2).add_(1)
    return torch.linalg.slogdet(gram).logabsdet / 2
