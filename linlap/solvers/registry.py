"""The solvers by name, and the choice that "auto" makes among them.

Costs are counted and never timed, so that the choice does not depend on how busy the machine is.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from linlap.runtime.arguments import check_choice, check_positive, check_whole
from linlap.solvers.budget import Budget
from linlap.solvers.interface import Cost, Size, Solver
from linlap.solvers.methods import primal_cg
from linlap.solvers.methods.cg import CGSolver
from linlap.solvers.methods.dual import DualSolver
from linlap.solvers.methods.exact import ExactSolver
from linlap.solvers.methods.sgd import SGDSolver
from linlap.solvers.operator import Operator

SOLVERS: dict[str, type[Solver]] = {
    "dual": DualSolver,
    "sgd": SGDSolver,
    "cg": CGSolver,
    "exact": ExactSolver,
}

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
    def kind(self) -> type[Solver]:
        if self.name == "cg" and primal_cg.suits(self.size):
            return primal_cg.PrimalCG
        return (SOLVERS | self.size.own_solvers)[self.name]

    @property
    def tolerance(self) -> float:
        if self.given_tolerance or not self.size.explicit:
            return self.given_tolerance or self.kind.MEAN_TOLERANCE
        is_small = min(kind.cost(self.size).flops for kind in SOLVERS.values()) < _NEGLIGIBLE_FLOPS
        return min(self.kind.TOLERANCE, _FINE if is_small else math.inf)

    @property
    def cost(self) -> Cost:
        cost = self.kind.cost(self.size)
        if self.kind.FACTORISES or not self.size.noiseless:
            return cost
        passes = cost.passes[0], _NOISELESS_PASSES * cost.passes[1]
        return replace(cost, flops=_NOISELESS_PASSES * cost.flops, passes=passes)

    @property
    def memory(self) -> float:
        """The bytes that a fit adds to the process."""
        return self.size.base_bytes + self.cost.bytes

    def make(self, operator: Operator) -> Solver:
        return self.kind(operator, self.tolerance)


def choose(
    name: str, tolerance: float | None, sizes: Sequence[Size], budget: Budget, remedy: str
) -> Method:
    """Return the solver at the first of `sizes` that fits in memory, or refuse the job.

    `sizes` differ in their blocks, from the fastest to the smallest. "auto" takes the cheapest
    solver for whose least passes and seconds there is a budget.
    """
    allowed, leanest = budget.allowed_bytes(), (Method(other, sizes[-1]) for other in SOLVERS)
    priced = [x for x in leanest if x.cost.flops < math.inf]

    def fitted(other: str) -> Method:
        methods = [Method(other, size, tolerance) for size in sizes]
        return next((x for x in methods if x.memory <= allowed), methods[-1])

    def is_negligible(method: Method) -> bool:
        return method.cost.flops < _NEGLIGIBLE_FLOPS

    if name == "auto":
        timely = [
            x
            for x in priced
            if budget.allows(x.cost.least_passes, x.cost.least_passes * x.size.product_seconds)
            or (x.size.explicit and is_negligible(x))
        ]
        least = min(x.memory for x in timely)
        room = max(least, min(least + sizes[-1].spare_bytes, allowed))
        fitting = [fitted(x.name) for x in timely if x.memory <= room]
        exact = [x for x in fitting if x.kind.FACTORISES and is_negligible(x)]
        name = min(exact or fitting, key=lambda x: x.cost.flops).name
    if (method := fitted(name)).memory > allowed:
        another = any(x.memory <= allowed for x in priced)
        raise MemoryError(
            f"This fit needs about {method.memory / 2**30:,.2f} GiB with solver {name!r}, and "
            f"{allowed / 2**30:.2f} GiB is free for it. "
            + ("Use solver='auto'." if another else remedy)
        )
    return method


def check_solve(solver: str, n_samples: int, tolerance: float | None = None) -> None:
    check_choice("solver", solver, ("auto", *SOLVERS))
    check_positive(tolerance=tolerance)
    check_whole("n_samples", n_samples, 2)
