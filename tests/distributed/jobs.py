"""What the processes of test_processes.py run: `torchrun jobs.py JOB FOLDER`."""

import os
import sys
import warnings
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import save_file
from torch import distributed as dist
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import linlap
from linlap.files.states import StateFile
from linlap.gp import matrix
from linlap.laplace.ggn import factored_rows
from linlap.runtime import processes

import dense
import trained

FIXED = {"prior": "isotropic", "prior_precision": 2.0, "n_samples": 512}
TUNED = {"solver": "dual", "n_samples": 8}
KERNEL = linlap.kernels.Matern32(0.7, 1.0)


def process_data():
    torch.manual_seed(0)
    x = torch.randn(1100, 2).double()
    return x, x[:, 0].sin() + 0.5 * torch.randn(1100), torch.randn(20, 2).double()


def summary(name, posterior):
    precision = torch.tensor(posterior.prior_precision)
    return {name: dense.flat(posterior.weight_samples), f"{name} precision": precision}


def softened(shard):
    """Return a memoriser's mean doubt by default, and its answers after unlabelled inputs."""
    model, (x, y), (new, _) = trained.memoriser()
    posterior = trained.fit(model, (x[shard], y[shard]), n_samples=16)
    default = 1 - posterior.predict(new[:300]).probs.amax(1).mean()
    found = posterior.calibrate(new[:600][shard], progress=False).predict(new[600:900])
    doubts = torch.stack([default, 1 - found.probs.amax(1).mean()])
    return {"doubts": doubts, "unfamiliar": found.unfamiliar(0.2)}


def everything(rank, size, folder):
    """Without a process group at first, and then in the user's own."""
    model, (x, y), test = trained.blobs()
    seen, found = [], {}
    model.register_forward_hook(lambda _, inputs, output: seen.append(len(output)))
    for solver in ("dual", "sgd", "cg", "exact"):
        found |= summary(solver, trained.fit(model, (x, y), solver=solver, n_samples=8))
    assert not dist.is_initialized()

    dist.init_process_group("gloo")
    shard = slice(0, 7) if rank == 0 else slice(7 + rank - 1, None, size - 1)
    dataset, order = TensorDataset(x[:95], y[:95]), torch.randperm(96).roll(rank)
    forms = {
        "shards": (x[shard], y[shard]),
        "sampler": DataLoader(dataset, 10, sampler=DistributedSampler(dataset)),
        "streams": ((x[part], y[part]) for part in order.split(20)),
    }
    for name, data in forms.items():
        found[name] = trained.fit_fixed(model, data, **FIXED).predict(test[0]).variance
    posterior = trained.fit(model, (x, y), **TUNED)
    for name, distributed in (("together", None), ("alone", False)):
        seen.clear()
        scores = linlap.evaluate(posterior, test, distributed=distributed, progress=False)
        found[name] = torch.tensor([*scores.linlap.values(), scores.n_examples])
        found[f"work {name}"] = torch.tensor(sum(seen))

    found |= softened(slice(rank, None, size))  # each holds one class

    with mock.patch.multiple(factored_rows, **trained.ALWAYS_FACTORED):
        found |= summary("factored", trained.fit(model, (x, y), **TUNED))

    matrix._KEPT = 0
    x, y, points = process_data()
    for solver in ("cg", "dual", "sgd"):
        options = {"noise_std": 0.5, "n_samples": 2, "solver": solver, "tolerance": 0.2}
        process = linlap.gp.fit(KERNEL, x[shard], y[shard], progress=False, **options)
        found[f"gp {solver}"] = process.mean(points)
    learnt = linlap.gp.fit(linlap.kernels.Matern32(0.7), x, y, n_samples=2, progress=False)
    found["gp noise"] = torch.tensor(learnt.noise_std)

    if rank == 0:  # as a program does that was written for a linlap without torch.distributed
        processes._PATIENCE = 0.1
        with warnings.catch_warnings(record=True) as caught:
            trained.fit_fixed(model, test)
        assert "works alone" in str(caught[0].message)
    dist.barrier()
    return found


def crash(rank, size, folder):
    """The last process dies after the second save, unless a state file is there already."""
    save, calls = StateFile.save, []

    def fatal(self, *args):
        self._next_save = 0
        save(self, *args)
        calls.append(1)
        if len(calls) == 3 and rank == size - 1:
            os._exit(9)

    if not (folder / "state").exists():
        StateFile.save = fatal
    posterior = trained.fit(*trained.blobs()[:2], state=folder / "state", **TUNED)
    return summary("dual", posterior)


if __name__ == "__main__":
    rank, size, folder = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), Path(sys.argv[2])
    results = globals()[sys.argv[1]](rank, size, folder)
    save_file({name: value.contiguous() for name, value in results.items()}, folder / f"{rank}")
