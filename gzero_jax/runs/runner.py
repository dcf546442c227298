"""Runs stages in a run folder, and saves their work. A stage that is finished is loaded instead of run."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from gzero_jax.errors import PluginError, Stopped, UserError
from gzero_jax.io.progress import STEP, Progress, as_duration, say
from gzero_jax.method.trainer import Trainer
from gzero_jax.policy import Policy, Request, Sample, sample_all
from gzero_jax.runs.accounting.budget import Budget
from gzero_jax.runs.accounting.ledger import LedgerEntry
from gzero_jax.runs.describe import describe_metrics
from gzero_jax.runs.folder import RunFolder, StageFolder
from gzero_jax.runs.resume.cache import ResultCache
from gzero_jax.runs.resume.policy import ResumablePolicy
from gzero_jax.runs.resume.steps import Checkpoints, TrainingSteps
from gzero_jax.runs.stages import SOLVER, STAGES, Record, Stage
from gzero_jax.runs.tracking.callback import Callback

_T = TypeVar("_T")


@dataclass
class StageRunner:
    folder: RunFolder
    policy: ResumablePolicy
    checkpoints: Checkpoints
    progress: Progress
    budget: Budget
    callbacks: Sequence[Callback]
    start_entry: LedgerEntry | None
    """The command's start-up, which enters the ledger once there is work to do."""
    _rounds: int = field(default=0, init=False)
    _unrestored: StageFolder | None = field(default=None, init=False)
    """The newest training stage that was skipped. Its checkpoint is restored once there is work to do."""

    def resume(self, stages: Sequence[StageFolder], unmeasured: Collection[int] = ()) -> None:
        """Comes before these stages are played. One whose checkpoint is needed, and damaged, will be trained again.

        A checkpoint is needed if it is the result, if unfinished work follows it, or if its round is `unmeasured`.
        """
        self._rounds = stages[-1].round
        is_needed = True
        for stage in reversed(stages):
            is_needed |= stage.stage is SOLVER and stage.round in unmeasured
            if not stage.record():
                is_needed = True
            elif is_needed and stage.stage.role:
                if damage := self.checkpoints.damage(stage.checkpoint.path):
                    say(f"{damage} Falling back to the one before, and training {stage} again.")
                    stage.discard()
                is_needed = bool(damage)

    def restore(self) -> None:
        """Brings the policy up to the stages that were skipped."""
        if self._unrestored:
            self.checkpoints.restore(self._unrestored.checkpoint.path)
        self._unrestored = None

    def end_round(self, number: int) -> None:
        """Says that a round has been measured too."""
        for callback in self.callbacks:
            callback.on_round_end(number)

    def train(self, number: int, stage: Stage, trainer: Trainer, validate: Callable[[], Record] | None = None) -> None:
        """Takes the trainer's steps. They are undone if `validate` then says that they are not `kept`."""
        assert stage.role
        folder = self.folder.stage(number, stage)
        if self._skip_if_finished(folder):
            self._unrestored = folder
            return
        flags = folder.flag_values()
        with self._saving(folder, flags) as cache:
            steps = TrainingSteps(folder, self.checkpoints, self.policy, cache)
            try:
                trainer.prepare()
                undo = self.policy.snapshot(stage.role) if validate else None
                self._take_steps(folder, trainer, steps)
                validation = validate() if validate and trainer.num_steps else None
            except (Stopped, PluginError):
                steps.save()
                raise
            if undo and validation and not validation["kept"]:
                undo()
            self._finish(folder, steps.finish() | ({"validation": validation} if validation else {}))

    def compute(
        self,
        number: int,
        stage: Stage,
        function: Callable[[], _T],
        save: Callable[[RunFolder, int, _T], Record],
        load: Callable[[RunFolder, int], _T],
    ) -> _T:
        """The result of a stage that trains nothing."""
        folder = self.folder.stage(number, stage)
        if self._skip_if_finished(folder):
            return load(self.folder, number)
        with self._saving(folder, stage.sample_flag_values(self.folder.config)):
            result = function()
            self._record_usage(folder)
            self._finish(folder, save(self.folder, number, result))
        return result

    @contextlib.contextmanager
    def measuring(self, number: int, stage: Stage, measure: Callable[[Policy], _T]) -> Iterator[_T]:
        """Measures the Solver as round `number` left it. The block has to store the result.

        By then its tokens are in the ledger, and its samples are still saved, so a kill loses neither.
        """
        with self._saving(self.folder.stage(number, stage), {}):
            result = measure(self.policy)
            entry = self.policy.ledger_entry(number, stage.name)
            self.folder.ledger.record(entry)
            self._say_done(entry)
            yield result

    def sampling(
        self, number: int, stage: Stage, requests: Sequence[Request]
    ) -> contextlib.AbstractContextManager[list[Sample]]:
        """`measuring`, for a result that is only samples."""
        return self.measuring(number, stage, lambda policy: sample_all(policy, requests))

    def _take_steps(self, folder: StageFolder, trainer: Trainer, steps: TrainingSteps) -> None:
        with self.progress.task(STEP, trainer.num_steps) as task:
            task.resume_from(steps.resume())
            for index in range(task.done, trainer.num_steps):
                metrics = trainer.step(index)
                steps.add(metrics, trainer.num_steps)
                task.figures = describe_metrics(metrics)
                task.advance()
                self.progress.refresh()
                for callback in self.callbacks:
                    callback.on_step(folder, metrics)

    def _skip_if_finished(self, folder: StageFolder) -> bool:
        if folder.record() is None:
            folder.discard_followers()  # Any that are there measured an earlier result, whose marker was deleted.
            return False
        say(f"{folder}: already finished")
        folder.unfinished.remove(and_empty_parent=True)  # A kill can fall between the marker and the clean-up.
        return True

    @contextlib.contextmanager
    def _saving(self, folder: StageFolder, flags: dict[str, str]) -> Iterator[ResultCache]:
        self.restore()
        self.progress.stage = folder.heading(max(self._rounds, folder.round))
        if self.start_entry:
            self.folder.ledger.record(self.start_entry)
            self.start_entry = None
        try:
            with self.policy.saving_to(folder.unfinished, flags, self._on_work, str(folder)) as cache:
                for callback in self.callbacks:
                    callback.on_stage_begin(folder, cache.stopwatch.working_seconds)
                yield cache
        finally:
            with contextlib.suppress(UserError):  # It would hide why the stage ended.
                self.budget.save()

    def _on_work(self) -> None:
        self.budget.check()
        for callback in self.callbacks:
            callback.on_work()

    def _record_usage(self, folder: StageFolder) -> None:
        """Enters a stage's tokens before its files are written: after that, a new try finds some of its work done."""
        ledger = self.folder.ledger
        earlier = ledger.entry(folder.round, folder.stage.name)
        if earlier and earlier.usage.tokens.total() > self.policy.usage.tokens.total():
            self.policy.usage = earlier.usage
        ledger.record(self.policy.ledger_entry(folder.round, folder.stage.name))

    def _finish(self, folder: StageFolder, record: Record) -> None:
        entry = self.policy.ledger_entry(folder.round, folder.stage.name)
        self.folder.ledger.record(entry)
        folder.finish(record | {"seconds": round(sum(entry.seconds.values()), 2), "tokens": entry.usage.tokens})
        self._say_done(entry)

    def _say_done(self, entry: LedgerEntry) -> None:
        """The line that takes the place of a stage's bar."""
        seconds, tokens = sum(entry.seconds.values()), entry.usage.tokens.total()
        working = seconds - entry.seconds["compiling"]
        # Probes and evaluations are partly sampled in the time of other stages, so they would seem too quick.
        has_pace = tokens and working > 0 and entry.stage in STAGES
        pace = f", {tokens / working:,.0f} tokens/s" if has_pace else ""
        say(f"{self.progress.stage}: done in {as_duration(seconds)}{pace}")
