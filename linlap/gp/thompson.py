"""Parallel Thompson sampling: each point to try is the maximum of one posterior sample."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from linlap.arrays import Columns
from linlap.gp import inputs
from linlap.gp.fitting import fit
from linlap.gp.posterior import Posterior, sample_values, with_columns
from linlap.kernels import Matern52
from linlap.kernels.base import as_kernel
from linlap.runtime import seeding
from linlap.runtime.arguments import check_whole
from linlap.runtime.devices import check_room
from linlap.runtime.precision import isolated

_CANDIDATES = 2048  # half anywhere in the box, and half near the best points so far
_PROMISING = 64  # best points, so that each has some candidates around it
_STARTS = 3  # climbs for each sample, since its best candidate may lie on a lesser peak
_STEPS = 40  # of a climb: enough to cross the box and then halve the step many times
_TOGETHER = 32  # samples that climb at once; each is evaluated at all the others' points too
# Of the box's width: about the candidates' spacing near a peak, and a step that stays inside.
_FIRST_STEP, _LONGEST_STEP = 0.02, 0.25
_SHRINK, _GROW = 0.5, 1.2  # Rprop's usual factors (Riedmiller and Braun, 1993)
_RANDOM_BYTES = 24  # for each random number: its float64 draw, its copy and its place in the box
_RELEARN = 1.2  # the growth in the data after which the hyper-parameters are learnt again


class Thompson:
    """Looks for the maximum of a noisy function on a box, in batches.

    Args:
        bounds: A (low, high) pair for each input.
        kernel: As for `gp.fit`. The default is a Matern 5/2 kernel that is learnt.
        seed: Fixes every random draw.
        **options: Those of `gp.fit`, such as `noise_std`, `solver` and `max_minutes`. The
            number of samples is not among them, since each `ask` gives it.

    Attributes:
        x: The points that have been told so far.
        y: Their values.
        posterior: The fit from which the last `ask` drew, or None.

    >>> search = linlap.gp.Thompson([(0.0, 1.0)], linlap.kernels.RBF(0.5, 1.0), noise_std=0.001)
    >>> x = torch.linspace(0, 1, 6)
    >>> search.tell(x, -((x - 0.3) ** 2))
    >>> round(float(search.ask()), 1)
    0.3
    """

    def __init__(self, bounds: Any, kernel: Any = None, *, seed: int = 0, **options: Any) -> None:
        box = torch.atleast_2d(inputs.as_floats(bounds, "bounds"))
        if box.ndim != 2 or box.shape[1] != 2 or (box[:, 0] > box[:, 1]).any():
            raise ValueError(
                f"bounds must have a (low, high) pair for each input; got {box.tolist()}."
            )
        if "n_samples" in options:
            raise ValueError("Thompson draws a sample for each proposal. Pass their number to ask.")
        self.posterior: Posterior | None = None  # the one that the last `ask` drew from
        self.x, self.y = box.new_empty(0, len(box)), box.new_empty(0)
        self._box, self._seed, self._asked = box, seed, 0
        self._kernel = Matern52() if kernel is None else as_kernel(kernel)
        self._options: dict[str, Any] = {"prior_mean": "average", "progress": False} | options
        self._learnt_from = 0
        self._columns: Columns = None  # of the first frame that was told
        # Wrong options should fail now, and not after the first costly evaluations.
        trial: dict[str, Any] = {"noise_std": 1.0, "solver": "exact"} | self._options
        trial["distributed"] = False
        fit(self._kernel, box.T, [0.0, 1.0], n_samples=2, **trial)

    def tell(self, x: Any, y: Any) -> None:
        """Record the values `y` that were observed at the points `x`.

        The first frame's columns are in the order of `bounds`, and later ones are matched by name.
        """
        columns = self._columns or inputs.names_of(x)
        x = inputs.as_floats(x, "inputs", columns)
        x, y = inputs.as_data(x[None] if x.shape == (len(self._box),) else x, y, self.x)
        if y[0].numel() != 1:
            raise ValueError(
                f"Give one value for each point, not targets of shape {tuple(y.shape)}."
            )
        self._columns = columns
        self.x = torch.cat([self.x, x.to(self.x)])
        self.y = torch.cat([self.y, y.flatten().to(self.y)])

    @property
    def best(self) -> tuple[Tensor, float]:
        """The point with the highest observed value, and that value."""
        if not len(self.y):
            raise ValueError("Nothing has been observed yet. Call tell first.")
        return self.x[self.y.argmax()].clone(), float(self.y.max())

    def ask(self, count: int = 1) -> Tensor:
        """Return `count` points to try, (count, inputs). The first few are drawn at random."""
        check_whole("count", count, 1)
        each = _RANDOM_BYTES * len(self._box)
        check_room(int(count), each, self._box.device, "points", "Ask for fewer.")
        self._asked += 1
        generator = seeding.generator(self._seed, "ask", self._asked)
        if len(self.y) < len(self._box) + 2 or self.y.min() == self.y.max():
            return uniform(self._box, count, generator)
        kernel, options = self._kernel, self._options
        if self.posterior is not None and len(self.y) < _RELEARN * self._learnt_from:
            kernel = self.posterior.kernel
            options = options | {"noise_std": self.posterior.noise_std}
        else:
            self._learnt_from = len(self.y)
        # Fresh samples each time: the old ones chose the new data, so are not independent of it.
        seed = generator.initial_seed()
        posterior = fit(kernel, self.x, self.y, n_samples=max(count, 2), seed=seed, **options)
        self.posterior = with_columns(posterior, self._columns)
        promising = self.x[self.y.topk(min(_PROMISING, len(self.y))).indices]
        return maximise(partial(sample_values, posterior), count, self._box, promising, generator)


def uniform(box: Tensor, count: int, generator: torch.Generator) -> Tensor:
    shares = torch.rand(count, len(box), generator=generator, dtype=torch.float64, device="cpu")
    return torch.lerp(box[:, 0], box[:, 1], shares.to(box))


def maximise(
    functions: Callable[[Tensor, slice], Tensor],
    count: int,
    box: Tensor,
    promising: Tensor,
    generator: torch.Generator,
) -> Tensor:
    """Return where each function is highest. `functions(x, which)` is (functions, points)."""
    low, high = box.T
    with isolated(box.device), torch.no_grad():
        near = promising.repeat(_CANDIDATES // 2 // len(promising), 1)
        pull = uniform(box.new_tensor([[0.0, 0.5]]), len(near), generator) ** 2
        near = near.lerp(uniform(box, len(near), generator), pull).clamp(low, high)
        candidates = torch.cat([uniform(box, _CANDIDATES // 2, generator), near])
        starts = candidates[functions(candidates, slice(count)).topk(_STARTS).indices]
        groups = [
            slice(first, min(first + _TOGETHER, count)) for first in range(0, count, _TOGETHER)
        ]
        return torch.cat([_climb(functions, which, starts[which], low, high) for which in groups])


def _climb(
    functions: Callable[[Tensor, slice], Tensor], which: slice, x: Tensor, low: Tensor, high: Tensor
) -> Tensor:
    """Climb from (functions, starts, inputs) by Rprop, whose steps need no scale of the values."""
    own = torch.arange(len(x), device=x.device)
    best, highest = x, x.new_full(x.shape[:2], -torch.inf)
    step, last = (_FIRST_STEP * (high - low)).expand_as(x), torch.zeros_like(x)
    for _ in range(_STEPS):
        with torch.enable_grad():
            point = x.clone().requires_grad_()
            values = functions(point.flatten(0, 1), which).view(len(x), len(x), -1)[own, own]
            signs = torch.autograd.grad(values.sum(), point)[0].sign()
        best = torch.where((values > highest)[..., None], x, best)
        highest = highest.maximum(values.to(highest))
        turned = signs * last < 0
        step = step * torch.where(turned, _SHRINK, _GROW ** last.abs())
        step = step.minimum(_LONGEST_STEP * (high - low))
        x, last = (x + step * signs).clamp(low, high), signs * ~turned
    return best[own, highest.argmax(1)]
