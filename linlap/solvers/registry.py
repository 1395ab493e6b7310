"""The solvers by name, and the choice that "auto" makes among them.

Costs are counted and never timed, so that the choice does not depend on how busy the machine is.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from linlap.solvers.cost import Cost, Size
from linlap.solvers.interface import Solver
from linlap.solvers.methods import primal_cg
from linlap.solvers.methods.cg import CGSolver
from linlap.solvers.methods.conjugate_mode import ConjugateMode
from linlap.solvers.methods.dual import DualSolver
from linlap.solvers.methods.dual_descent import DualDescent
from linlap.solvers.methods.dual_mode import DualMode
from linlap.solvers.methods.exact import ExactSolver
from linlap.solvers.methods.sgd import SGDSolver
from linlap.solvers.operator import Operator

SOLVERS: dict[str, type[Solver]] = {
    "dual": DualSolver,
    "sgd": SGDSolver,
    "cg": CGSolver,
    "exact": ExactSolver,
}
_FOR_KERNELS: dict[str, type[Solver]] = {"sgd": DualDescent}

# Arithmetic that takes a few seconds. Among solvers this cheap, the most accurate is taken. A
# problem that has one can afford the finer tolerance, with any solver.
_NEGLIGIBLE_FLOPS, _FINE = 2e11, 0.1
_NOISELESS_PASSES = 20  # times the usual number, for an iterative solver on such a problem


@dataclass(frozen=True)
class Method:
    """A solver at a size of its blocks, with what a model must know to build its operator."""

    name: str
    size: Size
    given_tolerance: float | None = None

    @property
    def _kind(self) -> type[Solver]:
        if self.name == "cg" and primal_cg.suits(self.size):
            return primal_cg.PrimalCG
        return (SOLVERS if self.size.explicit else SOLVERS | _FOR_KERNELS)[self.name]

    @property
    def tolerance(self) -> float:
        if self.given_tolerance or not self.size.explicit:
            return self.given_tolerance or self._kind.MEAN_TOLERANCE
        is_small = min(kind.cost(self.size).flops for kind in SOLVERS.values()) < _NEGLIGIBLE_FLOPS
        return min(self._kind.TOLERANCE, _FINE if is_small else math.inf)

    @property
    def bearable_rounding(self) -> float:
        """In G G', as a multiple of tolerance times noise."""
        return self._kind.BEARABLE_ROUNDING

    @property
    def dense(self) -> bool:
        return is_dense(self.name)

    @property
    def cost(self) -> Cost:
        cost = self._kind.cost(self.size)
        if self.dense or not self.size.noiseless:
            return cost
        passes = cost.passes[0], _NOISELESS_PASSES * cost.passes[1]
        return replace(cost, flops=_NOISELESS_PASSES * cost.flops, passes=passes)

    @property
    def mode_passes(self) -> tuple[int, int]:
        return ConjugateMode.PASSES if self.dense else DualMode.PASSES

    @property
    def memory(self) -> float:
        """The bytes that a fit adds to the process."""
        return self.size.base_bytes + self.cost.bytes

    def make(self, operator: Operator) -> Solver:
        return self._kind(operator, self.tolerance)


def is_dense(name: str) -> bool:
    """Return whether the solver factorises the whole matrix, in float64."""
    return not SOLVERS.get(name, Solver).BEARABLE_ROUNDING


def choose(
    name: str,
    tolerance: float | None,
    sizes: Sequence[Size],
    allowed: float,
    affords: Callable[[float, float], bool],
    remedy: str,
) -> Method:
    """Return the solver at the first of `sizes` that fits in `allowed` bytes, or refuse the job.

    `sizes` differ in their blocks, from the fastest to the smallest. "auto" takes the cheapest
    solver for whose least passes and seconds there is a budget.
    """
    leanest = {other: Method(other, sizes[-1]) for other in SOLVERS}
    priced = {other: x for other, x in leanest.items() if x.cost.flops < math.inf}

    def fitted(other: str) -> Method:
        methods = [Method(other, size, tolerance) for size in sizes]
        return next((x for x in methods if x.memory <= allowed), methods[-1])

    def is_negligible(method: Method) -> bool:
        return method.cost.flops < _NEGLIGIBLE_FLOPS

    if name == "auto":
        timely = [
            x
            for x in priced.values()
            if affords(x.cost.least_passes, x.cost.least_passes * x.size.product_seconds)
            or (x.size.explicit and is_negligible(x))
        ]
        least = min(x.memory for x in timely)
        room = max(least, min(least + sizes[-1].spare_bytes, allowed))
        fitting = [fitted(x.name) for x in timely if x.memory <= room]
        dense = [x for x in fitting if x.dense and is_negligible(x)]
        name = min(dense or fitting, key=lambda x: x.cost.flops).name
    if (method := fitted(name)).memory > allowed:
        another = any(x.memory <= allowed for x in priced.values())
        raise MemoryError(
            f"This fit needs about {method.memory / 2**30:,.2f} GiB with solver {name!r}, and "
            f"{allowed / 2**30:.2f} GiB is free for it. "
            + ("Use solver='auto'." if another else remedy)
        )
    return method
