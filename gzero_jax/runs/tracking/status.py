"""`status.json`: what a running command is doing, for `gzero status` in another terminal."""

import contextlib
import os
import socket
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import psutil

from gzero_jax.errors import UserError
from gzero_jax.io.progress import Progress
from gzero_jax.runs.folder import RunFolder, StageFolder
from gzero_jax.runs.tracking.callback import Callback

_SECONDS_BETWEEN_WRITES = 5.0
# Nothing is written while weights load or a program compiles.
_LONGEST_SILENCE = 1800


class StatusFile(Callback):
    def __init__(self, folder: RunFolder, progress: Progress) -> None:
        self._file = folder.path / "status.json"
        self._progress = progress
        self._written_at = -_SECONDS_BETWEEN_WRITES

    @contextlib.contextmanager
    def kept(self) -> Iterator[None]:
        """Keeps the file for as long as the block runs. Only a kill leaves it behind."""
        self.on_work()
        try:
            yield
        finally:
            with contextlib.suppress(UserError):
                self._file.remove()

    def on_stage_begin(self, stage: StageFolder, seconds_spent: Callable[[], float]) -> None:
        self.on_work()

    def on_work(self) -> None:
        if time.monotonic() - self._written_at < _SECONDS_BETWEEN_WRITES:
            return
        self._written_at = time.monotonic()
        task = self._progress.outermost
        doing = f"{task.label} {task.done}/{task.total}" if task else self._progress.stage or "starting"
        writer = {"host": socket.gethostname(), "pid": os.getpid(), "time": time.time()}
        with contextlib.suppress(UserError):  # No run should end for the sake of this file.
            self._file.write_json({"doing": doing, "seconds_left": self._progress.seconds_left(), **writer})


def running_status(folder: RunFolder) -> Mapping[str, Any] | None:
    """The contents of the file, if the command that wrote it is still running."""
    try:
        status = (folder.path / "status.json").read_object()
    except UserError:  # The command has just ended, and removed it.
        return None
    if not status:
        return None
    is_here = status["host"] == socket.gethostname()
    is_running = psutil.pid_exists(status["pid"]) if is_here else time.time() - status["time"] < _LONGEST_SILENCE
    return status if is_running else None
