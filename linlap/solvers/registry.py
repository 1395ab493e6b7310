"""The solvers by name, and the choice that "auto" makes among them.

Costs are counted and never timed, so that the choice does not depend on how busy the machine is.
"""

from collections.abc import Callable

from linlap.solvers.cg import CGSolver
from linlap.solvers.dual import DualSolver
from linlap.solvers.exact import ExactSolver
from linlap.solvers.interface import Solver
from linlap.solvers.problem import Problem, Size
from linlap.solvers.sgd import SGDSolver

SOLVERS: dict[str, type[Solver]] = {
    "dual": DualSolver,
    "sgd": SGDSolver,
    "cg": CGSolver,
    "exact": ExactSolver,
}

# Arithmetic that takes a few seconds. Among solvers this cheap, the most accurate is taken.
_NEGLIGIBLE_FLOPS = 2e11


def make(name: str, problem: Problem, tolerance: float) -> Solver:
    return problem.adapted(SOLVERS[name])(problem, tolerance)


def memory(name: str, size: Size) -> float:
    """Estimate the bytes that a fit adds to the process. For "auto" it is the least of any."""
    if name == "auto":
        return min(memory(other, size) for other in _priced(size))
    return size.base_bytes + SOLVERS[name].cost(size).bytes


def _priced(size: Size) -> list[str]:
    return [name for name, solver in SOLVERS.items() if solver.cost(size).flops < float("inf")]


def choose(size: Size, allowed: float, affords: Callable[[float], bool]) -> str:
    """Return the cheapest solver that fits in `allowed` bytes and for which there are passes."""
    costs = {name: SOLVERS[name].cost(size) for name in _priced(size)}
    costs = {
        name: cost
        for name, cost in costs.items()
        if affords(cost.least_passes) or (size.explicit and cost.flops < _NEGLIGIBLE_FLOPS)
    }
    leanest = min(memory(name, size) for name in costs)
    room = max(leanest, min(leanest + size.spare_bytes, allowed))
    fitting = [name for name in costs if memory(name, size) <= room]
    best = min(fitting, key=lambda name: SOLVERS[name].TOLERANCE)
    if costs[best].flops < _NEGLIGIBLE_FLOPS and SOLVERS[best].TOLERANCE < Solver.TOLERANCE:
        return best
    return min(fitting, key=lambda name: costs[name].flops)
