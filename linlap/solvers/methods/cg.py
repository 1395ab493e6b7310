"""Preconditioned conjugate gradients on the dual: (G G' + noise) a = y - G t."""

from collections.abc import Generator

import torch
from torch import Tensor

from linlap.runtime import seeding
from linlap.solvers.interface import Cost, Size, Solver, Step, Steps
from linlap.solvers.operator import Operator
from linlap.solvers.preconditioning import Diagonal, LowRank, Preconditioner, inverse_root, spectrum

_VECTORS = 10  # in row space, that a step holds for each column
_RANDOM_VECTORS = 64  # that start the sketch: about one step's products
# The core's eigenvalues are kept above this many times their estimated error, and float64's own.
_MARGIN, _ROUNDING = 3, 1e-12
_GROWTH = 1.1  # of the sketch, at which a better preconditioner repays restarting the recurrence


class CGSolver(Solver):
    """One recurrence for each column, all served by one product with G G' a step.

    At low noise a network's rounding lets the recurrence drift from the truth, and G'a cancels
    badly. So convergence is confirmed by the residual of z itself, and further steps correct that
    z, as in iterative refinement. A kernel's precision is chosen so that it needs none of that.
    """

    ATOMIC = True
    SAVED = ("dual", "fitted", "misfit", "confirmed")

    def __init__(self, operator: Operator, tolerance: float) -> None:
        super().__init__(operator, tolerance)
        self._pose()
        # Without a preconditioner from the model, a sketch of the products gives one.
        self._given, self._sketch = operator.preconditioner(), Sketch(len(self._noise))
        self.dual = self._noise.new_zeros(len(operator.centres), len(self._noise))
        self.fitted: Tensor | None = torch.zeros_like(self.dual)  # G G'a, where it is known
        self._prior: Tensor | None = None  # G t

    def _pose(self) -> None:
        self._targets, noise, self._groups = self.operator.observations()
        self._noise = noise.double()
        self._answer: Tensor | None = None
        self.confirmed: list[Tensor] = []  # the last z whose residual was measured, and its a
        self._last: tuple[Preconditioner, Tensor, Tensor] | None = None

    @classmethod
    def cost(cls, size: Size) -> Cost:
        passes = (15, 60) if size.stiff else (150, 600)
        memory: float = 8 * _VECTORS * size.rows * size.columns
        memory += size.preconditioner_bytes or 48 * size.rows * capacity(size.rows)
        # A kernel's preconditioner and first steps give little, where the dual solver's give much.
        least = 0 if size.explicit else 20
        usual = passes[0] if size.stiff else passes[1]
        return Cost(2 * usual * size.product_flops, memory, passes, least)

    def advance(self, target: float) -> Steps:
        operator, noise = self.operator, self._noise
        precondition = yield from self._preconditioner()
        if self._prior is None:
            self._prior = noise.new_zeros(())
            if operator.centres.any():
                self._prior = (yield from operator.matvec(operator.centres)).double()
        if self.fitted is None:
            self.fitted = yield from self._product(self.dual)
        residual = self._misses(self.fitted).addcmul_(noise, self.dual, value=-1)
        direction = precondition(residual)
        decrement = dot(direction, residual)
        # A new preconditioner starts the recurrence again.
        if self._last is not None and self._last[0] is precondition:
            direction.addcmul_(self._last[1], quotient(decrement, self._last[2]))
        image = yield from self._product(direction)
        self._last, self._answer = (precondition, direction, decrement), None

        curvature = dot(direction, image) + direction.square() @ noise[:, None]
        length = quotient(dot(direction, residual), curvature)
        self.dual.addcmul_(length, direction)
        self.fitted.addcmul_(length, image)
        del residual, image
        step = self._measure(self.fitted)
        if step.error > target or not operator.explicit:
            return step
        answer = self.solution()
        self.fitted = (yield from operator.matvec(answer)) - self._prior
        self.confirmed, self._last = [answer, self.dual.clone()], None
        return self._measure(self.fitted)

    def _product(self, duals: Tensor) -> Generator[float, None, Tensor]:
        images = (yield from self.operator.gram_matvec(duals)).double()
        if self._given is None:
            self._sketch.add(duals, images)
        return images

    def _preconditioner(self) -> Generator[float, None, Preconditioner]:
        if self._given is not None:
            return self._given
        if not len(self._sketch):
            shape = (min(_RANDOM_VECTORS, self._sketch.capacity), len(self._noise))
            yield from self._product(seeding.normal(shape, self._noise, "sketch"))
        return self._sketch.preconditioner(self._noise)

    def _misses(self, fitted: Tensor) -> Tensor:
        """Return y - G z, given G G'a."""
        assert self._prior is not None
        return (self._targets - fitted).sub_(self._prior)

    def _measure(self, fitted: Tensor) -> Step:
        assert self._prior is not None
        operator, noise, misses = self.operator, self._noise, self._misses(fitted)
        self.misfit.zero_().index_add_(1, self._groups, (misses.square() / noise).to(self.misfit))
        # The squared residual is twice the duality gap, which bounds the squared error.
        squared_error = misses.addcmul_(noise, self.dual, value=-1).square_() @ noise.reciprocal()
        return Step(
            self.relative(squared_error, operator.dual_sizes(self.dual, fitted, self._prior))
        )

    def solution(self) -> Tensor:
        if self._answer is None:
            start, dual = self.confirmed or (self.operator.centres, 0)
            self._answer = start.clone()
            sum(self.operator.add_rmatvec(self._answer, self.dual - dual))
        return self._answer

    def retune(self, operator: Operator, ratio: Tensor) -> bool:
        self.operator = operator
        self._pose()
        low, high = (float(end) for end in ratio.aminmax())
        if high - low > 8 * torch.finfo(torch.float32).eps * high:
            self._sketch, self.fitted, self._prior = Sketch(len(self._noise)), None, None
            return True
        # The well-determined directions go on fitting the same targets, so G G'a stays as it is.
        factor = (low + high) / 2
        self._sketch.rescale(factor)
        self.dual /= factor**2
        self._prior = None if self._prior is None else self._prior * factor
        return True


def capacity(rows: int) -> int:
    """Past 2,048 vectors the sketch's own factorisations cost more than products do."""
    return min(2048, rows, max(16, 2**24 // rows))


class Sketch:
    """Nystrom's approximation of K from every product K v that has been made, up to `capacity`.

    It starts from random vectors (Frangella, Tropp and Udell, 2021). CG's directions then point to
    what it still lacks, so keeping their products improves it at no cost in products.
    """

    def __init__(self, rows: int) -> None:
        self.capacity = capacity(rows)
        self._built: tuple[int, Preconditioner] | None = None
        self._vectors: list[Tensor] = []
        self._images: list[Tensor] = []

    def __len__(self) -> int:
        return sum(map(len, self._vectors))

    def add(self, vectors: Tensor, images: Tensor) -> None:
        # At K's unit length, each pair's rounding error is about as large as any other's.
        lengths = (vectors * images).sum(1, keepdim=True).sqrt()
        kept = (lengths[:, 0] > 0).nonzero()[: max(0, self.capacity - len(self)), 0]
        self._vectors.append(vectors[kept] / lengths[kept])
        self._images.append(images[kept] / lengths[kept])

    def rescale(self, ratio: float) -> None:
        """Follow K as it is multiplied by the square of `ratio`."""
        self._vectors = [vectors / ratio for vectors in self._vectors]
        self._images = [images * ratio for images in self._images]
        self._built = None

    def preconditioner(self, noise: Tensor) -> Preconditioner:
        """Return an approximate inverse of K + diag(noise): the same one, until it can improve."""
        last = self._built[0] if self._built else 0
        if self._built is None or last < len(self) >= min(_GROWTH * last, self.capacity):
            self._built = len(self), self._inverse(noise)
        return self._built[1]

    def _inverse(self, noise: Tensor) -> Preconditioner:
        vectors, images = torch.cat(self._vectors), torch.cat(self._images)
        core = vectors @ images.T
        # The products' errors show as asymmetry, and what is no larger than those is not kept.
        errors = float((core - core.T).square().mean().sqrt()) * len(core) ** 0.5
        factor = inverse_root(core, max(_ROUNDING, _MARGIN * errors / float(core.norm()))) @ images
        # What the sketch lacks is about as large as the least that it holds.
        rest = spectrum(factor)[0][0] if len(factor) == len(core) else 0
        return LowRank(factor, Diagonal(noise + rest))


def dot(one: Tensor, other: Tensor) -> Tensor:
    return (one * other).sum(1, keepdim=True)


def quotient(top: Tensor, bottom: Tensor) -> Tensor:
    """A column that is solved exactly, as all-zero targets are, takes no more steps."""
    return torch.where(bottom > 0, top / bottom, 0.0)
