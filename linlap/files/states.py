"""The state of a running fit, on disk."""

import time
import warnings
from collections.abc import Callable
from pathlib import Path

import torch

from linlap.files import migrations, storage
from linlap.files.identity import differences
from linlap.files.state_migrations import Record
from linlap.runtime.processes import ProcessGroup

# The wait between saves, in multiples of what a save takes, so that saving costs a fortieth.
_WAIT_PER_SAVE = 40
# Seconds. A kill loses no more, unless saving would then take more than a fifth of the time.
_LONGEST_WAIT, _LEAST_WAIT_PER_SAVE = 240.0, 5


class StateFile:
    """`job` describes the fit that the file holds, and `saved` is its state.

    With no path, or no file there yet, both are empty.
    """

    def __init__(
        self, path: str | Path | None, kind: str, device: torch.device, group: ProcessGroup
    ) -> None:
        self.path = None if path is None else storage.check_writable(path)
        self._kind, self._leads = kind, group.leads
        self._next_save = 0.0
        self._failed = False
        self.job: Record = {}
        self.saved: Record = {}
        if self.path is None:
            return
        if len(set(group.poll(self.path.exists()))) > 1:
            raise ValueError(f"Only some of the processes can see {path}. Put it on a shared disk.")
        if self.path.exists():
            record = migrations.read(self.path, kind, device)
            self.job, self.saved = record["job"], record["state"]

    def check(self, describe: Callable[[], Record]) -> None:
        """Refuse the state of any other fit than the one that `describe` describes.

        An entry that is a function is compared only with a file that has it, and is not kept.
        """
        job = {} if self.path is None else describe()
        if changed := differences(self.job, job):
            raise ValueError(
                f"{self.path} holds the state of another fit, which differs in: {changed}. Repeat "
                "that fit's arguments, with the model built as it was, or give another path."
            )
        self.job = {key: value for key, value in job.items() if not callable(value)}

    def save(self, describe: Callable[[], Record], last: bool = False) -> None:
        """Save, if it is time to. A full disk does not end the fit."""
        start = time.monotonic()
        if self.path is None or not self._leads or not (last or start >= self._next_save):
            return
        try:
            migrations.write(self.path, self._kind, {"job": self.job, "state": describe()})
        except OSError as error:
            if not self._failed:
                warnings.warn(f"The fit goes on without saving its state. {error}", stacklevel=1)
            self._failed = True
        took = time.monotonic() - start
        wait = min(_WAIT_PER_SAVE * took, max(_LONGEST_WAIT, _LEAST_WAIT_PER_SAVE * took))
        self._next_save = start + wait
