"""The steps of one training stage: checkpoints between them, and the way back to the newest sound one."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

from gzero_jax.errors import DamagedCheckpoint
from gzero_jax.io.progress import say
from gzero_jax.io.shared_path import SharedPath
from gzero_jax.method.trainer import Metrics
from gzero_jax.policy import Role
from gzero_jax.runs.accounting.usage import TokenUsage
from gzero_jax.runs.events import update_events
from gzero_jax.runs.folder import StageFolder
from gzero_jax.runs.resume.cache import ResultCache
from gzero_jax.runs.resume.policy import ResumablePolicy
from gzero_jax.runs.stages import Record

_CHECKPOINTS_KEPT = 2


class Checkpoints(Protocol):
    def save(self, folder: Path, position: Mapping[str, Any]) -> None: ...

    def damage(self, folder: Path) -> str: ...

    def restore(self, folder: Path, training: Role | None = None) -> dict[str, Any]: ...


class TrainingSteps:
    """The metrics and checkpoints of a training stage.

    A step's metrics reach `metrics.jsonl` only after its checkpoint, so no line is ever taken back.
    """

    def __init__(
        self, folder: StageFolder, checkpoints: Checkpoints, policy: ResumablePolicy, cache: ResultCache
    ) -> None:
        self._folder = folder
        self._checkpoints = checkpoints
        self._policy = policy
        self._cache = cache
        self._history: list[Metrics] = []
        self._ended_at: dict[int, float] = {}
        self._usage = policy.usage.as_json()
        """The tokens used up to the end of the last whole step."""
        self._saved: SharedPath | None = None
        """The checkpoint that holds all of the history, if one does."""
        self._saved_at = time.monotonic()
        if not cache.resumed:
            folder.checkpoint.remove()
            folder.logs.remove()

    def resume(self) -> int:
        """Restores the newest sound checkpoint, and returns how many steps it holds."""
        final = [self._folder.checkpoint] if self._folder.checkpoint.exists() else []
        for checkpoint in [*final, *reversed(self._step_checkpoints())]:
            try:
                position = self._checkpoints.restore(checkpoint.path, training=self._folder.stage.role)
            except DamagedCheckpoint as error:
                say(f"{error} Falling back to the one before.")
                continue
            self._history = position["history"]
            self._saved = checkpoint
            self._policy.usage = TokenUsage.from_json(position)
            self._usage = self._policy.usage.as_json()
            say(f"{self._folder}: going on after step {len(self._history)}")
            break
        self._write_metrics()
        return len(self._history)

    def add(self, metrics: Metrics, num_steps: int) -> None:
        """Records a step, and saves a checkpoint if one is due."""
        self._ended_at[len(self._history)] = time.time()
        self._history.append(metrics)
        self._usage = self._policy.usage.as_json()
        self._saved = None
        run = self._folder.run
        is_due = time.monotonic() - self._saved_at >= run.config.run.save_seconds
        is_due = run.path.hosts.all_gather(is_due)[0]  # All hosts save together, so the main host's clock decides.
        if is_due and len(self._history) < num_steps:
            self.save()

    def save(self) -> None:
        """Saves the steps so far, and removes older checkpoints."""
        if not self._history or self._saved:
            return
        newest = self._folder.unfinished / f"step_{len(self._history):06}"
        self._save(newest)
        # One with a higher number is a damaged one that was passed over.
        sound = [checkpoint for checkpoint in self._step_checkpoints() if checkpoint.name <= newest.name]
        for checkpoint in sound[:-_CHECKPOINTS_KEPT]:
            checkpoint.remove()

    def finish(self) -> Record:
        """Saves the stage's final checkpoint, and returns its record."""
        if self._saved != self._folder.checkpoint:
            self._save(self._folder.checkpoint)
        ends = {"first": self._history[0], "last": self._history[-1]} if self._history else {}
        return {"steps": len(self._history), **ends}

    def _save(self, checkpoint: SharedPath) -> None:
        self._cache.save(even_if_empty=True)
        position = {"round": self._folder.round, "stage": self._folder.stage.name, "step": len(self._history)}
        self._checkpoints.save(checkpoint.path, position | {"history": self._history} | self._usage)
        self._saved = checkpoint
        self._saved_at = time.monotonic()
        self._write_metrics()

    def _write_metrics(self) -> None:
        self._folder.metrics.write_rows(self._history)
        if self._history:
            update_events(self._folder.logs, self._history, self._ended_at)

    def _step_checkpoints(self) -> list[SharedPath]:
        return [child for child in self._folder.unfinished.children() if child.path.match("step_??????")]
