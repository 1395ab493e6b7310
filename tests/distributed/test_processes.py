"""Real processes under torchrun, on loopback."""

import json
import runpy
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import linlap

import dense
import fresh
import processes
import trained

HERE = Path(__file__).parent
JOBS = runpy.run_path(HERE / "jobs.py")


def torchrun(size, *command):
    launch = "-m", "torch.distributed.run", f"--nproc-per-node={size}", "--local-addr=127.0.0.1"
    meeting = "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"
    # A script's processes are forked. The command's start anew, as a user's do.
    forking = () if command[0] == "-m" else ("--start-method=fork", "--run-path")
    env = {"PYTHONPATH": str(HERE.parents[1]), "OMP_NUM_THREADS": "1"}
    return fresh.python(*launch, *meeting, *forking, *command, env=env)


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    done = torchrun(3, HERE / "jobs.py", "everything", folder)
    assert done.returncode == 0, done.stderr[-3000:]
    return [load_file(folder / str(rank)) for rank in range(3)]


def test_every_process_ends_with_the_same_results(ranks):
    for name in (name for name in ranks[0] if not name.startswith("work")):
        assert all(torch.equal(other[name], ranks[0][name]) for other in ranks[1:]), name


@cache
def precision_alone():
    return trained.fit(*trained.blobs()[:2], tolerance=0.02, **JOBS["TUNED"]).prior_precision


def check_stochastic(found, solver):
    """Processes step on their own examples at once, which is another path to the same answer.

    Eight draws estimate gamma roughly, so the precision is set beside one from the same draws.
    """
    model, data, _ = trained.blobs()
    precision = float(found[f"{solver} precision"])
    assert precision == pytest.approx(precision_alone(), rel=0.1)
    exact = trained.fit(model, data, solver="exact", n_samples=8, prior_precision=precision)
    assert dense.relative_error(found[solver], dense.flat(exact.weight_samples)) < 0.1


@pytest.mark.parametrize("solver", ["dual", "factored", "sgd", "cg", "exact"])
def test_a_shared_fit_gives_what_one_process_gives(ranks, solver):
    if solver in ("dual", "factored", "sgd"):
        check_stochastic(ranks[0], solver)
    else:
        options = {"solver": solver, "n_samples": 8}
        if solver == "cg":  # its mode's search is stochastic, so the precisions differ a little
            options["prior_precision"] = float(ranks[0]["cg precision"])
            assert options["prior_precision"] == pytest.approx(precision_alone(), rel=0.1)
        alone = trained.fit(*trained.blobs()[:2], **options)
        assert dense.relative_error(ranks[0][solver], dense.flat(alone.weight_samples)) < 0.01


def test_shards_give_the_estimate_of_the_error_that_one_process_gives(ranks):
    alone = JOBS["softened"](slice(None))["doubts"]
    torch.testing.assert_close(ranks[0]["doubts"], alone, atol=0.04, rtol=0)
    assert 0.1 < ranks[0]["unfamiliar"].float().mean() < 0.3


@pytest.mark.parametrize(("form", "count"), [("shards", 96), ("sampler", 95), ("streams", 96)])
def test_each_example_counts_once(ranks, form, count):
    model, (x, _), (points, _) = trained.blobs()
    names = [name for name, _ in model.named_parameters()]
    curvature = dense.softmax_curvature(*dense.batched_jacobian(model, names, x[:count]))
    at_points = dense.batched_jacobian(model, names, points)[1]
    errors = [
        dense.median_error(ranks[0][form], dense.variance(at_points, dense.covariance(m, 2.0)))
        for m in (curvature, 3 * curvature)
    ]
    assert errors[0] < 0.07 < errors[1]


def test_evaluation_is_split_and_unchanged(ranks):
    torch.testing.assert_close(ranks[0]["together"], ranks[0]["alone"])
    assert all(rank["work together"] < 0.5 * rank["work alone"] for rank in ranks)


def test_a_gaussian_process_on_uneven_shards_matches_the_dense_one(ranks):
    x, y, points = JOBS["process_data"]()
    mean, covariance = processes.posterior(processes.stationary("Matern32", 0.7), x, y, 0.5, points)
    for solver in ("cg", "dual", "sgd"):
        assert ((ranks[0][f"gp {solver}"] - mean) ** 2 / covariance.diag()).mean() < 0.25**2
    alone = linlap.gp.fit(linlap.kernels.Matern32(0.7), x, y, n_samples=2, progress=False)
    assert float(ranks[0]["gp noise"]) == pytest.approx(alone.noise_std, rel=1e-4)


def test_a_death_ends_the_job_and_it_resumes_with_any_number_of_processes(tmp_path):
    assert torchrun(2, HERE / "jobs.py", "crash", tmp_path).returncode != 0
    assert (tmp_path / "state").exists() and not (tmp_path / "0").exists()
    model, data, _ = trained.blobs()
    (tmp_path / "copy").write_bytes((tmp_path / "state").read_bytes())
    resumed = trained.fit(model, data, state=tmp_path / "copy", **JOBS["TUNED"])
    assert torchrun(2, HERE / "jobs.py", "crash", tmp_path).returncode == 0
    for found in (load_file(tmp_path / "1"), JOBS["summary"]("dual", resumed)):
        check_stochastic(found, "dual")


def test_one_process_of_a_command_prints_and_saves(tmp_path):
    x, y = (part[:60].numpy() for part in linlap.models.digits_data()[1])
    np.savez(tmp_path / "data.npz", x=x, y=y)
    checkpoint = Path(linlap.models.__file__).parent / "digits.safetensors"
    model = [
        "--model",
        "digits_resnet",
        "--checkpoint",
        checkpoint,
        "--data",
        tmp_path / "data.npz",
    ]
    quick = ["--weights", "last_layer", "--samples", 4, "--prior-precision", 1, "--json"]
    done = torchrun(2, "-m", "linlap", "fit", *model, *quick, "--out", tmp_path / "posterior")
    assert done.returncode == 0, done.stderr[-3000:]
    assert json.loads(done.stdout)["converged"] and done.stderr.count("60 examples") == 1
    assert sorted(path.name for path in tmp_path.iterdir()) == ["data.npz", "posterior"]
