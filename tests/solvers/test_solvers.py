import copy

import pytest
import torch

from linlap.solvers.budget import finish
from linlap.solvers.methods.dual import DualSolver
from linlap.solvers.operator import Operator
from linlap.solvers.registry import SOLVERS
from linlap.solvers.rows import RowMatrix

import dense


class Matrix(Operator):
    """Five samples and a mode, with two noise groups that alternate by row."""

    n_samples, n_batches = 5, 6

    def __init__(self, rows, weights, dtype):
        self.matrix = (torch.randn(rows, weights) * torch.logspace(0, -1.5, weights)).to(dtype)
        self.noise = torch.tensor([0.5, 2.0], dtype=dtype)
        self.centres = torch.randn(6, weights, dtype=dtype)
        self.centres[-1] = 0
        self.draws = torch.randn(6, rows, dtype=dtype)

    def targets(self):
        return torch.cat(
            [self.draws[:5] * self.noise.sqrt().repeat(len(self.matrix) // 2), self.draws[5:]]
        )

    def _parts(self, order):
        parts = torch.arange(len(self.matrix)).chunk(self.n_batches)
        if order is None:
            return parts
        return [parts[i] for i in torch.randperm(6, generator=torch.Generator().manual_seed(order))]

    def row_ids(self, thinning):
        return torch.arange(len(self.matrix))

    def blocks(self, ids, thinning, order):
        for rows in self._parts(order):
            if not len(rows := rows[torch.isin(rows, ids)]):
                continue
            yield RowMatrix(
                rows, self.matrix[rows], self.targets()[:, rows], self.noise[rows % 2], rows % 2
            )

    def batches(self, order):
        return self.blocks(self.row_ids(0), 0, order)

    def answer(self):
        matrix = self.matrix.double()
        weighted = matrix / self.noise.repeat(len(matrix) // 2)[:, None]
        right = self.centres + self.targets().double() @ weighted
        return right @ dense.covariance(matrix.T @ weighted, 1.0)


def step(solver, tolerance=1e-3):
    return finish(solver.advance(tolerance))


def solve(solver, tolerance=1e-3):
    """Return the answers, and the error that the solver reports."""
    for _ in range(400):
        if (error := step(solver, tolerance).error) <= tolerance:
            return solver.solution(), error
    raise AssertionError(f"stuck at {error}")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("shape", [(240, 12), (24, 60)], ids=["tall", "wide"])
@pytest.mark.parametrize("name", ["dual", "sgd", "cg", "exact"])
def test_solves_the_dense_system_before_and_after_retuning(name, shape, dtype):
    problem = Matrix(*shape, dtype)
    solver = SOLVERS[name](problem, 1e-3)
    assert dense.relative_error(solve(solver)[0], problem.answer()) < 2e-3

    ratio = torch.rand(shape[1], dtype=dtype) + 0.5
    problem = copy.copy(problem)
    problem.matrix, problem.noise = problem.matrix * ratio, problem.noise.flip(0)
    solver.retune(problem, ratio)
    found = solve(solver)[0]
    assert found.dtype == dtype
    assert dense.relative_error(found, problem.answer()) < 2e-3
    gaps = problem.targets() - problem.answer() @ problem.matrix.double().T
    misfit = gaps.square().view(6, -1, 2).sum(1) / problem.noise
    assert dense.relative_error(solver.misfit, misfit) < 1e-2


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("name", ["dual", "sgd"])
def test_reported_error_is_not_far_below_the_true_one(name, seed):
    torch.manual_seed(seed)
    problem = Matrix(120, 40, torch.float64)
    solver = SOLVERS[name](problem, 1e-3)
    (found, error), expected = solve(solver, 0.1), problem.answer()
    assert (found - expected).norm() / (expected - problem.centres).norm() < 1.5 * error


def test_dual_solver_survives_a_block_that_is_singular_in_float32():
    problem = Matrix(120, 3, torch.float32)
    problem.matrix *= 3e3
    problem.draws[-1] = problem.matrix @ torch.ones(3)
    solver = DualSolver(problem, 1e-3)
    for _ in range(4):
        step(solver)
    torch.testing.assert_close(solver.solution()[-1], torch.ones(3), atol=1e-2, rtol=0)


def test_a_block_that_cannot_be_factorised_is_damped_until_it_can():
    class Rounded(RowMatrix):
        def gram(self):
            return super().gram() + 1e-4 * (1 - torch.eye(len(self.ids)))

    class EqualRows(Matrix):
        def blocks(self, ids, thinning, order):
            yield Rounded(ids, self.matrix, self.targets(), self.noise, ids)

    problem = EqualRows(2, 2, torch.float32)
    problem.matrix, problem.noise = torch.eye(2)[[0, 0]], torch.full((2,), 1e-6)
    problem.draws[-1] = 1
    solver, answers = DualSolver(problem, 1e-3), []
    for _ in range(6):
        step(solver)
        answers.append(float(solver.solution()[-1, 0]))
    assert answers[0] == 0
    assert answers[-1] == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize("shape", [(240, 12), (240, 600)], ids=["tall", "wide"])
def test_the_dual_solver_goes_on_from_a_record_made_within_a_sweep(shape):
    problem = Matrix(*shape, torch.float64)
    whole, cut, resumed = (DualSolver(problem, 1e-3) for _ in range(3))
    for solver in (whole, whole, cut):
        step(solver)
    steps = cut.advance(0)
    spent = sum(next(steps) for _ in range(5))
    resumed.restore(copy.deepcopy(cut.record()))
    assert spent + sum(resumed.advance(0)) == pytest.approx(1)
    assert dense.relative_error(resumed.solution(), whole.solution()) < 1e-9
