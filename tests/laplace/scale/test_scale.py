"""What large jobs rely on: a memory budget, a host that never waits, small state, an estimate."""

import warnings
from dataclasses import replace
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.data import DataLoader, TensorDataset

import linlap
from linlap.autodiff.jacobian import Jacobian
from linlap.data.sources import DatasetSource
from linlap.laplace.ggn import dense_rows
from linlap.laplace.inference.dual_mode import DualMode
from linlap.laplace.inference.logits import Logits
from linlap.laplace.model import training_set
from linlap.network.network import Network
from linlap.solvers.budget import finish
from linlap.solvers.methods.dual import DualSolver

import dense
import trained


class Waits(TorchFunctionMode):
    """Notes the calls at which the host would wait for a GPU."""

    NAMES = ("__bool__", "__float__", "__int__", "__index__", "item", "tolist", "cpu", "numpy")
    NAMES += ("nonzero", "unique", "linalg_cholesky", "new_tensor")

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        masked = (
            func.__name__ in ("__getitem__", "__setitem__")
            and getattr(args[1], "dtype", None) is torch.bool
        )
        if masked or func.__name__ in self.NAMES:
            self.seen.append(func.__name__)
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("part", ["samples", "mode"])
def test_the_host_waits_only_at_the_ends_of_a_pass(part):
    operator = trained.dual_operator(*trained.digits()[:2], "g")
    mode = DualMode(operator, None)
    steps = (mode if part == "mode" else DualSolver(operator, 0.2)).advance(0.2)
    next(steps)
    with Waits() as during:
        for _ in range(10):
            next(steps)
    with Waits() as at_the_end:
        list(steps)
    assert not during.seen
    assert at_the_end.seen


@pytest.mark.parametrize("misled", [False, True])
def test_the_mode_is_right_although_sure_examples_are_skipped(misled, monkeypatch):
    y = torch.arange(800) % 4
    x = (2 + 6 * torch.rand(800, 1)) * torch.eye(4, 20)[y] + 0.7 * torch.randn(len(y), 20)
    model = trained.train(nn.Linear(20, 4), x, y, nn.functional.cross_entropy, 100)
    operator = trained.dual_operator(model, (x, y), "isotropic")
    operator = replace(operator, scale=torch.full_like(operator.scale, 0.5))
    mode, visits, update = DualMode(operator, None), [], DualMode._update
    monkeypatch.setattr(DualMode, "_update", lambda *a: visits.append(len(a[2])) or update(*a))
    finish(mode.advance(0.1))
    for examples in operator.data.read(range(operator.n_batches)) if misled else []:
        batch = Logits(operator, examples, operator.data.jacobian, {})
        if examples.index % 2:  # these now look sure, whatever they are
            mode.total -= batch.vjp(mode.duals[examples.index])
            mode.duals[examples.index] = 0 * mode.duals[examples.index]
    counts, error = [], 1.0
    while error > 0.1 and len(counts) < 60:
        visits.clear()
        error = finish(mode.advance(0.1)).error
        counts.append(sum(visits))
    assert error <= 0.1
    assert min(counts) < 0.7 * len(x) and (max(counts) == len(x)) == misled

    matrix = dense.batched_jacobian(model, ["weight", "bias"], x)[1]
    expected = dense.softmax_mode(matrix, model.bias.detach(), y, torch.full([84], 4.0).double())
    assert dense.relative_error(0.5 * mode.solution()[0], expected) < 0.05


def mode_after_some_passes(model, train, slack):
    operator = trained.dual_operator(model, train, "isotropic")
    operator = operator if slack is None else replace(operator, tolerance=slack)
    mode = DualMode(operator, None)
    for _ in range(3):
        list(mode.advance(0.2))
    return mode.solution()


def test_finite_differences_find_the_mode_that_exact_products_find():
    model, train, _ = trained.digits()
    exact = mode_after_some_passes(model, train, slack=0.0)
    assert 0 < dense.relative_error(mode_after_some_passes(model, train, None), exact) < 0.02
    assert torch.equal(mode_after_some_passes(model, train, slack=1e-6), exact)


def test_a_model_that_rounds_too_much_for_finite_differences_gets_exact_products():
    class Rounding(nn.Module):
        def forward(self, x):
            return (x + 1e4) - 1e4

    model, train, _ = trained.blobs()
    model = nn.Sequential(model, Rounding())
    exact = mode_after_some_passes(model, train, slack=0.0)
    assert torch.equal(mode_after_some_passes(model, train, None), exact)
    assert dense.relative_error(mode_after_some_passes(model, train, slack=1e9), exact) > 0.1


def test_a_budget_shrinks_the_blocks_and_keeps_the_answer():
    model, train, (x, _) = trained.digits()
    options = {"solver": "dual", "prior": "isotropic", "prior_precision": 5.0, "n_samples": 256}
    roomy = linlap.estimate(model, train, "classification", **options)
    limit = roomy.memory_gib - 0.6 * 8 * roomy.block_rows * roomy.n_weights / 2**30
    tight = linlap.estimate(model, train, "classification", max_memory_gib=limit, **options)
    assert tight.block_rows < roomy.block_rows
    assert tight.memory_gib <= limit

    posterior = trained.fit(model, train, max_memory_gib=limit, **options)
    names = list(posterior.weight_samples)
    covariance = dense.covariance(
        dense.softmax_curvature(*dense.batched_jacobian(model, names, train[0])), 5.0
    )
    expected = dense.variance(dense.batched_jacobian(model, names, x[:50])[1], covariance)
    assert dense.median_error(posterior.predict(x[:50]).variance, expected) < 0.1
    with pytest.raises(MemoryError, match="n_samples"):
        trained.fit(model, train, max_memory_gib=1e-4, **options)


def test_state_does_not_grow_as_examples_times_classes_times_samples(tmp_path):
    examples, classes, samples = 400, 1000, 32
    model, x = nn.Sequential(nn.Linear(3, 2), nn.Linear(2, classes)), torch.randn(examples, 3)
    with warnings.catch_warnings(action="ignore"):
        data = x, model(x).argmax(1)
        trained.fit(
            model,
            data,
            weights=["0"],
            solver="dual",
            n_samples=samples,
            tolerance=0.2,  # as a large job has
            max_passes=2,
            state=tmp_path / "state",
        )
    numbers = sum(value.numel() for value in load_file(tmp_path / "state").values())
    assert examples * samples < numbers < examples * (classes + 20 * samples)


@pytest.mark.parametrize("solver", ["auto", "dual", "sgd", "cg"])
def test_an_estimate_describes_the_fit(solver):
    model, train, _ = trained.blobs()
    found = linlap.estimate(model, train, "classification", solver=solver, n_samples=4)
    assert (found.n_examples, found.n_weights) == (96, 51)
    assert found.solver == ("exact" if solver == "auto" else solver)
    assert 0 < found.setup_seconds < found.total_seconds[0] < found.total_seconds[1]
    fixed = linlap.estimate(model, train, "classification", solver=solver, prior_precision=1)
    assert fixed.mode_pass_seconds == 0 < found.mode_pass_seconds
    assert "mode" in str(found) and "mode" not in str(fixed)


def test_an_estimate_reads_few_examples_and_scales_them_up(tmp_path):
    model, (x, y), _ = trained.digits()
    x, y, read = x.repeat(12, 1, 1, 1), y.repeat(12), set()

    class Watched(torch.utils.data.TensorDataset):
        def __getitem__(self, index):
            read.add(index)
            return super().__getitem__(index)

    options = {"solver": "dual", "n_samples": 2}
    with mock.patch.object(
        Jacobian, "write_rows", side_effect=Jacobian.write_rows, autospec=True
    ) as spy:
        found = linlap.estimate(model, Watched(x, y), "classification", **options)
    assert len(read) < len(x) / 5
    # The prior's diagonal takes 3,072 rows in a fit, and about 128 here.
    assert sum(len(call.args[2]) for call in spy.call_args_list if len(call.args) == 5) in range(
        100, 160
    )
    with pytest.warns(linlap.ConvergenceWarning) as caught:
        trained.fit(model, (x, y), max_passes=1, state=tmp_path / "state", **options)
    assert caught[0].filename == trained.__file__
    ids = [v for v in load_file(tmp_path / "state").values() if v.dtype == torch.int64]
    assert found.rows == pytest.approx(len(ids[0]), rel=0.15)


def test_rounding_in_a_long_sum_does_not_turn_a_large_model_off_the_fast_path():
    model = nn.Sequential(*(nn.Linear(400, 400, bias=False) for _ in range(160)))
    for layer in model:
        layer.weight.data *= 3**0.5
    network = Network(model)
    network.select(None)
    jacobian = Jacobian(network, torch.randn(4, 400))
    x = jacobian.forward.example
    assert jacobian.dispatch.is_adjoint(lambda v: jacobian.jvp(x, v[None])[0])
    assert not jacobian.dispatch.is_adjoint(lambda v: 1.01 * jacobian.jvp(x, v[None])[0])


@pytest.mark.parametrize(("room", "saving"), [(2**31, 0.5), (24_000, 0.5), (12_000, 0.7)])
def test_kept_rows_save_gradients_and_keep_the_answer(room, saving, monkeypatch):
    rows, write = [], Jacobian.write_rows
    monkeypatch.setattr(Jacobian, "write_rows", lambda *a: rows.append(len(a[2])) or write(*a))
    model, train, (x, _) = trained.blobs()
    options = {"solver": "dual", "n_samples": 8}
    expected, computed = trained.fit(model, train, **options).predict(x), sum(rows)
    rows.clear()
    monkeypatch.setattr(dense_rows, "_LEAST_FLOPS", 0)
    monkeypatch.setattr(dense_rows, "_MOST_BYTES", room)
    found = trained.fit(model, train, **options).predict(x)
    assert sum(rows) < saving * computed
    assert dense.relative_error(found.deviations, expected.deviations) < 0.01


class Counted(TensorDataset):
    reads = 0

    def __getitem__(self, index):
        self.reads += 1
        return super().__getitem__(index)


def test_the_reading_of_the_set_up_serves_the_sweeps_if_there_is_room(monkeypatch):
    model, train, _ = trained.digits()
    found, readings = [], []
    for room in (2**30, 2**16):
        monkeypatch.setattr(training_set, "_KEPT_ON_HOST", room)
        data = Counted(*train)
        found.append(trained.fit(model, data, solver="dual", n_samples=4, predictive="laplace"))
        readings.append(data.reads / len(data))
    assert torch.equal(*(dense.flat(posterior.weight_samples) for posterior in found))
    assert readings[0] < 1.5
    # Beside the sweeps: the survey, the prior's scale and the watched inputs, but no lottery.
    assert 0 < readings[1] - found[1].history[-1].passes < 5


def test_a_loaders_pinned_memory_is_used(monkeypatch):
    pinned = []
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(DataLoader, "__iter__", lambda x: pinned.append(x.pin_memory) or iter(()))
    data = TensorDataset(*trained.blobs()[1])
    for wanted in (False, True):
        source = DatasetSource(DataLoader(data, 8, pin_memory=wanted), trained.blobs()[0])
        source.arrange(8)
        assert not list(source.read([0, 1]))
    assert pinned == [False, True]
