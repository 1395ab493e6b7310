"""The state of a running fit, on disk."""

import time
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from linlap import storage, team
from linlap.laplace.evidence import Tuning
from linlap.solvers.budget import Budget

_KIND, _VERSION = "fit state", 1


class StateFile:
    """Saves between the solvers' steps. `job` describes the fit, and only that fit may resume."""

    def __init__(self, path: Path, job: dict[str, Any], device: torch.device) -> None:
        self._path, self._job = path, job
        self._next_save = 0.0
        self._saved: dict[str, Any] | None = None
        if len(set(team.current().poll(path.exists()))) > 1:
            raise ValueError(f"Only some of the processes can see {path}. Put it on a shared disk.")
        if path.exists():
            tensors, record = storage.read(path, _KIND, _VERSION)
            changed = [key for key in job if record["job"].get(key) != job[key]]
            if changed:
                raise ValueError(
                    f"{path} holds the state of another fit, which differs in: "
                    f"{', '.join(changed)}. Repeat that fit's arguments, or give another path."
                )
            self._saved = storage.unpack(
                record["state"], {k: v.to(device) for k, v in tensors.items()}
            )

    def resume(self, tuning: Tuning, budget: Budget) -> None:
        if self._saved is not None:
            tuning.restore(self._saved["tuning"])
            budget.carry_over(*self._saved["spent"])
            self._saved = None

    def save(self, tuning: Tuning, budget: Budget) -> None:
        """Save, unless that would take more than a twentieth of the time."""
        start = time.monotonic()
        if start >= self._next_save and team.current().leads:
            tensors: dict[str, Tensor] = {}
            state = storage.pack({"tuning": tuning.state(), "spent": budget.totals()}, tensors)
            storage.write(self._path, _KIND, _VERSION, tensors, {"job": self._job, "state": state})
            self._next_save = start + 20 * (time.monotonic() - start)
