"""log det(I + G'G / noise), from the dense factor or by block Lanczos quadrature.

It is the integral of gamma over the logarithm of the prior's precision, and one run of the
operator's products gives gamma at every precision. Gauss's and Gauss-Radau's rules bracket what the
iteration has left. The same products give v'H^-1 v, which is what an inexact mode has left of the
evidence.
"""

import math
import warnings
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, replace
from typing import TypeVar

import torch
from torch import Tensor

from linlap.solvers.budget import Budget, ConvergenceWarning, finish
from linlap.solvers.operator import Operator
from linlap.solvers.preconditioning import noisy_factor
from linlap.solvers.registry import Method
from linlap.solvers.rows import Rows

Product = Callable[[Tensor], Generator[float, None, Tensor]]
T = TypeVar("T")

# Fewer probes show their own spread too poorly, and more cost as much as the rows do.
_PROBES = (8, 64)
_NUMBERS = 2**23  # in the probes. The iteration holds about seven copies in float64: half a GB
_TOLERANCE = 0.01  # of the estimated part: the bracket need be no narrower
_MOST_PASSES = 300  # unless the user sets a limit
_THINNING = 0.3  # the |g|^2 / noise below which rows are subsampled
# A logarithm is an integral of 1 / (a + s) over s. The trapezoid rule at these powers of e is good
# to eight digits, for eigenvalues from 1e-2 to 1e10.
_LOG_SHIFTS = range(-23, 42)
_FLOOR = 0.99  # what no eigenvalue of I + G'G / noise is expected to be below
_EXHAUSTED = 1e-10  # of the products' size: a new direction that is shorter is only rounding
_SPARE_FLOORS = (1.0, 1e-1, 1e-2, 1e-4)  # of the expected floor, for an H that proves to be lower


@dataclass(frozen=True)
class Determinant:
    value: float  # log det(I + G'G / noise)
    error: float  # its standard error, with the bounds on its biases
    form: float = 0.0  # the sum of v'H^-1 v, where H is K + noise for a kernel
    form_error: float = 0.0
    converged: bool = True

    def warn(self) -> None:
        """Warn if it stopped early, at the line that called the caller."""
        if not self.converged:
            warnings.warn(
                f"The evidence did not converge: its log-determinant is {self.value:.4g} +- "
                f"{self.error:.2g}. The standard error includes what is left. Raise max_passes or "
                "max_minutes, or fit with solver='exact'.",
                ConvergenceWarning,
                stacklevel=3,
            )


def probe_count(n_samples: int, length: int) -> int:
    """Return how many probes of this length to use. Long ones average over more directions."""
    return max(_PROBES[0], min(n_samples, _PROBES[1], _NUMBERS // length))


def by_cholesky(operator: Operator, image: Callable[[Rows], Tensor]) -> Determinant:
    """Return it with the quadratic form of (G G' + noise)^-1 in the rows' `image`."""
    rows = finish(operator.all_rows())
    factor = noisy_factor(rows.gram(), rows.noise)
    value = float(2 * factor.diagonal().log().sum() - rows.noise.log().sum())
    form = torch.linalg.solve_triangular(factor, image(rows).T, upper=False).square().sum()
    return Determinant(value, 0.0, float(form))


def of_weights(
    operator: Operator, method: Method, budget: Budget, vectors: Tensor, samples: Tensor | None
) -> Determinant:
    """Return the log-determinant, and the quadratic form of `vectors`, (k, weights) in float64.

    For signs e on the rows, e' log(I + G G') e is v' (log(H) / (H - I)) v with v = G'e. So nothing
    is kept for each row, and directions that the data never sees take no part. With `samples` of
    the posterior, which show what it does to the result, light rows are thinned.
    """
    if method.kind.FACTORISES:
        found = by_cholesky(operator, lambda rows: rows.matvec(vectors))
        return replace(found, form=float(vectors.square().sum()) - found.form)
    thinning, like, size = _THINNING if samples is not None else 0.0, operator.centres, method.size
    by_rows = size.kept_rows * size.row_flops < size.product_flops
    ids = operator.row_ids(thinning) if by_rows else None
    count = operator.n_samples

    def sweep() -> Iterator[tuple[Rows, float]]:
        if ids is None:
            return ((rows, 1 / operator.n_batches) for rows in operator.batches(None))
        return ((rows, len(rows.ids) / len(ids)) for rows in operator.blocks(ids, thinning, 0))

    def product(directions: Tensor) -> Generator[float, None, Tensor]:
        rounded = directions.to(like)
        images = torch.zeros_like(rounded)
        for rows, share in sweep():
            rows.add_rmatvec(images, rows.matvec(rounded) / rows.noise)
            yield share
        return directions + images

    def start() -> Generator[float, None, tuple[Tensor, Tensor]]:
        probes, effects = torch.zeros_like(like[:count]), vectors.new_zeros(2)
        for rows, share in sweep():
            rows.add_rmatvec(probes, rows.targets[:count].sign() * rows.noise.rsqrt())
            if samples is not None and ids is not None:
                effects += _thinning_effects(operator, rows, samples.to(like))
            yield share
        return probes.double(), effects

    def logarithm(shifts: Tensor, resolvents: Tensor) -> Tensor:
        return resolvents / (1 + shifts)

    probes, effects = _run(start(), budget)
    found = by_quadrature(product, probes, vectors, logarithm, _FLOOR, budget)
    bias, variance = effects.tolist()
    # The bias is known only to the second order, so half of it counts as error too.
    error = math.hypot(found.error, math.sqrt(variance), bias / 2)
    return replace(found, value=found.value + bias, error=error)


def _thinning_effects(operator: Operator, rows: Rows, samples: Tensor) -> Tensor:
    """Return by how much these rows' thinning lowers the log-determinant, and the variance it adds.

    A kept row with leverage l stands for light rows that add l together, and adds log(1 + l).
    """
    dropped = (1 - rows.noise / operator.noise[rows.groups]).double()
    leverage = (rows.matvec(samples).square().mean(0) / rows.noise).double()
    return torch.stack([leverage - leverage.log1p(), leverage.log1p().square()]) @ dropped


def by_quadrature(
    product: Product,
    probes: Tensor,
    vectors: Tensor,
    integrand: Callable[[Tensor, Tensor], Tensor],
    floor: float,
    budget: Budget,
) -> Determinant:
    """Iterate until the bracket is narrow. `integrand` takes s and each probe's v'(H + s)^-1 v."""
    count, shifts = len(probes), probes.new_tensor([0.0, *map(math.exp, _LOG_SHIFTS)])
    lanczos = Lanczos(torch.cat([probes, vectors]), shifts, floor)
    budget.unless_limited(budget.passes + _MOST_PASSES)
    while True:
        bounds = lanczos.advance(_run(product(lanczos.basis), budget))
        ends = shifts @ integrand(shifts[:, None], bounds[..., :count])
        forms = bounds[:, 0, count:].sum(1)
        value, spread = float(ends.mean()), float(ends.mean(0).std()) / math.sqrt(count)
        left, form_left = (float((x[1] - x[0]).mean().abs()) / 2 for x in (ends, forms))
        converged = left + form_left <= max(spread, _TOLERANCE * abs(value))
        if converged or budget.spent or not len(lanczos.basis):
            break
    budget.close()
    converged = converged or not len(lanczos.basis)
    return Determinant(value, math.hypot(spread, left), float(forms.mean()), form_left, converged)


def _run(work: Generator[float, None, T], budget: Budget) -> T:
    """Count a whole pass, since a part of one gives nothing."""
    budget.forecast(1.0, "evidence")
    found = budget.run(work)
    assert found is not None
    return found


class Lanczos:
    """Bounds on v'(H + s)^-1 v for many shifts s at once.

    It keeps two blocks of vectors, and the last pivot of the tridiagonal matrix at each shift.
    The vectors are float64, (k, size). No eigenvalue of H is expected to be below `floor`.
    """

    def __init__(self, vectors: Tensor, shifts: Tensor, floor: float) -> None:
        lengths = vectors.norm(dim=1).clamp(min=torch.finfo(vectors.dtype).tiny)
        self.basis, loads = _orthonormal(vectors / lengths[:, None], _EXHAUSTED)
        self._floors = floor * shifts.new_tensor(_SPARE_FLOORS)
        self._shifts, self._count = torch.cat([shifts, -self._floors]), len(shifts)
        self._definite = torch.ones_like(self._floors, dtype=torch.bool)
        self._before = self.basis[:0]
        self._loads = (loads * lengths).expand(len(shifts), -1, -1)
        self._carried = shifts.new_zeros(())  # what the earlier blocks take from the next pivot
        self._gauss = shifts.new_zeros(len(shifts), len(vectors))

    def advance(self, images: Tensor) -> Tensor:
        """Take H `basis`. Return the lower and the upper bounds, (2, shifts, vectors)."""
        basis, count = self.basis, self._count
        block, size = images @ basis.T, float(images.norm())
        for known in (basis, self._before) * 2:  # once leaves too much of a long vector's rounding
            images.addmm_(images @ known.T, known, alpha=-1)
        self._before = basis
        self.basis, coupling = _orthonormal(images, _EXHAUSTED * size)

        pivots = (block + block.T) / 2 - self._carried + _scaled_identity(self._shifts, len(block))
        self._definite &= torch.linalg.cholesky_ex(pivots[count:]).info == 0
        inverses = torch.linalg.inv_ex(pivots).inverse
        solved = inverses[:count] @ self._loads
        self._gauss = self._gauss + (self._loads * solved).sum(1)
        self._loads, self._carried = coupling @ solved, coupling @ inverses @ coupling.T

        # Radau's rule adds the block that would give the matrix an eigenvalue at the floor.
        chosen = min(int((~self._definite).sum()), len(self._floors) - 1)
        last = _scaled_identity(self._shifts[:count] + self._floors[chosen], len(coupling))
        last = last + self._carried[count + chosen] - self._carried[:count]
        extra = (self._loads * torch.linalg.solve_ex(last, self._loads).result).sum(1)
        return torch.stack([self._gauss, self._gauss + extra])


def _scaled_identity(values: Tensor, size: int) -> Tensor:
    return torch.diag_embed(values[:, None].expand(-1, size))


def _orthonormal(vectors: Tensor, least: float) -> tuple[Tensor, Tensor]:
    """Return orthonormal rows Q and B with vectors = B'Q, but for directions below `least`."""
    tall, triangle = torch.linalg.qr(vectors.T)
    left, values, right = torch.linalg.svd(triangle, full_matrices=False)
    kept = int((values > least).sum())
    return left[:, :kept].T @ tall.T, values[:kept, None] * right[:kept]
