"""A round's stages on disk. A stage that is finished is recalled instead of run."""

import contextlib
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Protocol

from gzero_jax.files import read_rows, write_rows
from gzero_jax.method.filter import Selection
from gzero_jax.method.grpo import Metrics
from gzero_jax.method.records import Pair, PoolRow, as_json
from gzero_jax.policy import Role
from gzero_jax.progress import Progress, say
from gzero_jax.runs.folder import RunFolder
from gzero_jax.runs.summary import describe_step


class Checkpoints(Protocol):
    def save(self, folder: Path, position: dict[str, Any]) -> None: ...

    def restore(self, folder: Path) -> None: ...


class RunJournal:
    """`method.round.Journal` in a run folder."""

    def __init__(self, folder: RunFolder, checkpoints: Checkpoints, progress: Progress) -> None:
        self.round = 1
        self._folder = folder
        self._checkpoints = checkpoints
        self._progress = progress
        self._unrestored: Path | None = None
        """The newest checkpoint that was passed over. It is restored when there is work to do."""

    def train(self, role: Role, steps: Iterator[Metrics], count: int) -> None:
        checkpoint = self._path("checkpoints", role)
        if self._recall(role):
            self._unrestored = checkpoint
            return
        with self._stage(role) as record:
            history: list[Metrics] = []
            write_rows(self._path(role, "metrics.jsonl"), history)
            with self._progress.task("step", count) as task:
                for metrics in steps:
                    history.append(metrics)
                    write_rows(self._path(role, "metrics.jsonl"), history)
                    task.advance()
                    say(f"{task.line()}: {describe_step(metrics)}")
            self._checkpoints.save(checkpoint, {"round": self.round, "stage": role.value, "step": len(history)})
            record["steps"] = len(history)
            if history:
                record |= {"first": history[0], "last": history[-1]}

    def pool(self, build: Callable[[], list[PoolRow]]) -> list[PoolRow]:
        if self._recall("pool"):
            return self._read_pool()
        with self._stage("pool") as record:
            pool = build()
            write_rows(self._path("raw_pool.jsonl"), map(as_json, pool))
            record |= {"proposals": self._folder.config.pool.num_questions, "valid": len(pool)}
            if deltas := [row.delta for row in pool]:
                record |= {"delta_mean": statistics.fmean(deltas), "delta_median": statistics.median(deltas)}
        return pool

    def pairs(self, answer: Callable[[], list[PoolRow]], select: Callable[[list[PoolRow]], Selection]) -> list[Pair]:
        if self._recall("pairs"):
            return select(self._read_pool()).pairs
        with self._stage("pairs") as record:
            pool = answer()
            selection = select(pool)
            write_rows(self._path("raw_pool.jsonl"), map(as_json, pool))
            write_rows(self._path("dpo_data.jsonl"), map(as_json, selection.pairs))
            record |= selection.counts()
        return selection.pairs

    def _path(self, *parts: str) -> Path:
        return self._folder.round(self.round).joinpath(*parts)

    def _read_pool(self) -> list[PoolRow]:
        return list(map(PoolRow.from_row, read_rows(self._path("raw_pool.jsonl"))))

    def _recall(self, stage: str) -> bool:
        if finished := self._folder.finished(self.round, stage) is not None:
            say(f"round {self.round} {stage}: already finished")
        return finished

    @contextlib.contextmanager
    def _stage(self, stage: str) -> Iterator[dict[str, Any]]:
        if self._unrestored:
            self._checkpoints.restore(self._unrestored)
            self._unrestored = None
        self._progress.stage = f"round {self.round} {stage}"
        started, tokens = time.monotonic(), self._progress.tokens.copy()
        record: dict[str, Any] = {}
        yield record
        record |= {"seconds": round(time.monotonic() - started, 2), "tokens": dict(self._progress.tokens - tokens)}
        self._folder.finish(self.round, stage, record)
