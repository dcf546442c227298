"""Opening a run folder for training: its lock, its checks, its budget, and the loaded model."""

import contextlib
import dataclasses
import itertools
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from gzero_jax.config import Config
from gzero_jax.errors import Stopped
from gzero_jax.hardware.prices import hourly_price
from gzero_jax.io.progress import Progress
from gzero_jax.plugin import Plugin
from gzero_jax.policy import Role
from gzero_jax.runs.accounting.budget import Budget
from gzero_jax.runs.accounting.ledger import LedgerEntry
from gzero_jax.runs.folder import RunFolder
from gzero_jax.runs.interleaver import Interleaver
from gzero_jax.runs.lock import lock_folder
from gzero_jax.runs.opening import begin_run, folder_at
from gzero_jax.runs.resume.changes import StaleStages
from gzero_jax.runs.resume.policy import ResumablePolicy
from gzero_jax.runs.runner import StageRunner
from gzero_jax.runs.stages import DPO, EVAL, VALIDATION
from gzero_jax.runs.summary import summarise_rounds
from gzero_jax.runs.tracking.status import StatusFile
from gzero_jax.session.callbacks import CallbacksOf, tracking
from gzero_jax.session.exports import AS_TRAINED
from gzero_jax.session.model import ModelSource

if TYPE_CHECKING:
    from gzero_jax.engine.mesh.plan import ExecutionPlan
    from gzero_jax.engine.policy import JaxPolicy


@dataclass(frozen=True)
class TrainingSession:
    """A run folder that this command holds, with the policy that trains in it."""

    model: ModelSource
    folder: RunFolder
    runner: StageRunner
    backend: "JaxPolicy"
    plugin: Plugin

    def fork(self, config: Config, inputs: Mapping[str, str]) -> "TrainingSession":
        """Begins or resumes another run on the weights that are loaded, from fresh adapters."""
        from gzero_jax.engine.start import set_adapters, starting_adapters

        folder = dataclasses.replace(self.folder, path=folder_at(config, self.folder.path.hosts).path, config=config)
        inputs = {**inputs, **self.model.identity}
        stale = _check_resumable(folder, inputs, self.plugin)
        _begin(folder, self.model, inputs, stale, self.backend.plan, self.plugin)
        adapters = starting_adapters(config.lora, config.model.seed, self.backend.architecture, self.model.adapter)
        set_adapters(self.backend, adapters)
        return dataclasses.replace(self, folder=folder, runner=self.runner.for_folder(folder))


@contextlib.contextmanager
def open_training(
    model: ModelSource, folder: RunFolder, plan: "ExecutionPlan", inputs: Mapping[str, str], rounds: int
) -> Iterator[TrainingSession]:
    """One run. `inputs` identify what it is made from, besides the flags, the model and the adapter."""
    no_plugin = Plugin(folder.path.hosts)
    with open_job(model, folder, [folder], plan, inputs, rounds, no_plugin, tracking) as ((session,), _):
        yield session


@contextlib.contextmanager
def open_job(
    model: ModelSource,
    job: RunFolder,
    folders: Sequence[RunFolder],
    plan: "ExecutionPlan",
    inputs: Mapping[str, str],
    rounds: int,
    plugin: Plugin,
    callbacks_of: CallbacksOf,
) -> Iterator[tuple[list[TrainingSession], Interleaver]]:
    """Locks the runs' folders, checks that all can go on, and only then loads the weights.

    `job` keeps their budget and their status.
    """
    from gzero_jax.engine.checkpoints import Checkpoints
    from gzero_jax.engine.start import set_adapters, start_policy, starting_adapters

    as_trained = model.config.flags(*AS_TRAINED)  # An export in --adapter may have brought these.
    folders = [dataclasses.replace(folder, config=folder.config.with_flags(**as_trained)) for folder in folders]
    config = job.config
    hosts = job.path.hosts
    dollars_per_hour = hourly_price(config.cost, config.run, plan.machine)
    inputs = {**inputs, **model.identity}
    hosts.check_same(inputs)
    with contextlib.ExitStack() as stack:
        for path in dict.fromkeys(folder.path for folder in (job, *folders)):
            stack.enter_context(lock_folder(path))
        stale = [_check_resumable(folder, inputs, plugin) for folder in folders]
        budget = Budget(job, dollars_per_hour, model.opened_at)
        if any(each.stages for each in stale) or not all(folder.stage(rounds, DPO).record() for folder in folders):
            budget.refuse_if_used_up()

        progress, stop_rule, roles = Progress(), model.chat.stop_rule, list(Role)
        status = StatusFile(job, progress)
        stack.enter_context(status.kept())
        callbacks = [
            [*stack.enter_context(callbacks_of(folder, progress, bool(its_stale.stages))), status]
            for folder, its_stale in zip(folders, stale, strict=True)
        ]
        architecture, profile_folder = model.pretrained.architecture, folders[0].config.profile_folder
        adapters = (
            starting_adapters(each.config.lora, each.config.model.seed, architecture, model.adapter) for each in folders
        )
        first = start_policy(model.pretrained, plan, stop_rule, progress, next(adapters), roles, hosts, profile_folder)
        backends = [first, *(first.fork() for _ in folders[1:])]
        for backend, its_adapters in zip(backends[1:], adapters, strict=True):
            set_adapters(backend, its_adapters)
        # Which runs share a batch would vary from try to try, and so would its rounding.
        interleaver = Interleaver(backends, progress, hosts, apart=config.run.deterministic or len(folders) == 1)
        start_entry = LedgerEntry.start(plan.machine, (time.monotonic() - model.opened_at) / len(folders))
        sessions = []
        for index, (folder, backend) in enumerate(zip(folders, backends, strict=True)):
            _begin(folder, model, inputs, stale[index], plan, plugin)
            policy = ResumablePolicy(interleaver.backends[index], progress, config.run)
            runner = StageRunner(folder, policy, Checkpoints(backend), progress, budget, start_entry, callbacks[index])
            its_model = dataclasses.replace(model, config=folder.config)
            sessions.append(TrainingSession(its_model, folder, runner, backend, plugin))
        try:
            yield sessions, interleaver
        except Stopped:
            raise Stopped(budget.reached()) from None


def _check_resumable(folder: RunFolder, inputs: Mapping[str, str], plugin: Plugin) -> StaleStages:
    """Refuses a run that cannot go on. It changes nothing."""
    folder.check_inputs(inputs)
    folder.ledger.entries()  # Damage there must not show only when a stage has done its work.
    return StaleStages.find(folder, plugin)


def _begin(
    folder: RunFolder,
    model: ModelSource,
    inputs: Mapping[str, str],
    stale: StaleStages,
    plan: "ExecutionPlan",
    plugin: Plugin,
) -> None:
    stale.discard()
    how_it_answers = ("renderer_name", "system_prompt", "seed", "eval_seed")
    has_flags = (folder.path / "config.flags").exists()  # A full disk can fall between `run.json` and this file.
    if has_flags and folder.recorded_config().flags(*how_it_answers) != folder.config.flags(*how_it_answers):
        (folder.evaluation(0) / "summary.json").remove()  # Evaluations add to it, and it belongs to no stage.
    engine = plan.as_json()
    if folder.manifest().get("engine", engine)["dtype"] != engine["dtype"]:
        for number, stage in itertools.product((0, *folder.rounds()), (EVAL, VALIDATION)):
            folder.stage(number, stage).unfinished.remove()  # Its samples would be filed under the new precision.
    begin_run(folder, model.as_json(), inputs, engine, plugin.file_digest)
    summarise_rounds(folder)
