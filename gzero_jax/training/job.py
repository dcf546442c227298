"""Opening a command's runs for training: their locks, their checks, their budget, and the loaded model."""

import contextlib
import dataclasses
import itertools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar

from gzero_jax.config import Config
from gzero_jax.errors import Stopped
from gzero_jax.evals.evaluator import Evaluator
from gzero_jax.io.progress import Progress
from gzero_jax.method.context import RoundContext
from gzero_jax.method.objectives import Objective, objective_of
from gzero_jax.policy import Role
from gzero_jax.pretrained.peft import PeftAdapter
from gzero_jax.runs.accounting.budget import Budget, hourly_price
from gzero_jax.runs.accounting.ledger import LedgerEntry
from gzero_jax.runs.folder import RunFolder, StageFolder
from gzero_jax.runs.lock import lock_folder
from gzero_jax.runs.opening import begin_run, folder_at
from gzero_jax.runs.resume.changes import StaleStages
from gzero_jax.runs.resume.plugin import logging_rewards
from gzero_jax.runs.resume.policy import ResumablePolicy
from gzero_jax.runs.runner import StageRunner
from gzero_jax.runs.stages import EVAL, GRPO, HELD_OUT, SOLVER, STAGES, VALIDATION
from gzero_jax.runs.summary import summarise_rounds
from gzero_jax.runs.tracking.callback import Callback
from gzero_jax.runs.tracking.status import StatusFile
from gzero_jax.runs.tracking.time_left import TimeLeft, assumed_tokens
from gzero_jax.runs.tracking.weights_and_biases import WeightsAndBiases
from gzero_jax.session.exports import AS_TRAINED
from gzero_jax.training.interleaver import Interleaver
from gzero_jax.training.setup import Setup

if TYPE_CHECKING:
    from gzero_jax.engine.policy import JaxPolicy

_T = TypeVar("_T")


@dataclass(frozen=True)
class TrainingRun:
    """A run folder that this command holds, with the policy that trains in it."""

    setup: Setup
    folder: RunFolder
    runner: StageRunner
    backend: "JaxPolicy"
    evaluator: Evaluator | None

    @property
    def trains_proposer(self) -> bool:
        return self.folder.config.grpo.run_phase1 and self.setup.material.needs_proposer

    @property
    def objective(self) -> Objective:
        return objective_of(self.folder.config)

    def stages(self, rounds: int) -> list[StageFolder]:
        """The stages that it plays in so many rounds, in order."""
        played = [stage for stage in STAGES.values() if stage is not GRPO or self.trains_proposer]
        return [self.folder.stage(number, stage) for number in range(1, rounds + 1) for stage in played]

    def context(self, number: int) -> RoundContext:
        folder, setup, reward = self.folder, self.setup, self.setup.plugin.reward
        return RoundContext(
            policy=self.runner.policy,
            chat=setup.model.chat,
            rollouts=folder.config.rollouts,
            material=setup.material,
            seed=folder.config.model.seed,
            round=number,
            earlier_pool=folder.whole_pool,
            reward=logging_rewards(reward, folder.stage(number, GRPO)) if reward else None,
            keep=setup.plugin.keep,
            held_out=folder.held_out_questions() if number and setup.material.hints else (),
        )

    def fork(self, config: Config, inputs: Mapping[str, str]) -> "TrainingRun":
        """Begins or resumes another run on the weights that are loaded, from fresh adapters."""
        from gzero_jax.engine.start import set_adapters

        folder = dataclasses.replace(self.folder, path=folder_at(config, self.folder.path.hosts).path, config=config)
        setup = dataclasses.replace(self.setup, inputs=inputs)
        _begin(setup, folder, _check_resumable(setup, folder))
        set_adapters(self.backend, _starting_adapters(setup, folder))
        runner = dataclasses.replace(self.runner, folder=folder, start_entry=None)
        return dataclasses.replace(self, setup=setup, folder=folder, runner=runner)


@dataclass(frozen=True)
class Job:
    runs: Sequence[TrainingRun]
    interleaver: Interleaver | None

    def map(self, function: Callable[[TrainingRun], _T]) -> list[_T]:
        """Calls the function on each run: side by side where they can share a batch, or else in turn."""
        return self.interleaver.map(function, self.runs) if self.interleaver else list(map(function, self.runs))


@contextlib.contextmanager
def open_job(setup: Setup) -> Iterator[Job]:
    """Locks the runs' folders, checks that all can go on, and only then loads the weights."""
    from gzero_jax.engine.checkpoints import Checkpoints

    job, model, machine = setup.job, setup.model, setup.plan.machine
    config, hosts = job.config, job.path.hosts
    as_trained = model.config.flags(*AS_TRAINED)  # An export in --adapter may have brought these.
    folders = [dataclasses.replace(each, config=each.config.with_flags(**as_trained)) for each in setup.folders]
    rounds = config.rounds.num_rounds if setup.command == "run" else 1  # A sweep's later rounds are its arms'.
    dollars_per_hour = hourly_price(config.cost, config.run, machine)
    hosts.check_same(setup.identity)

    with contextlib.ExitStack() as stack:
        for path in dict.fromkeys(folder.path for folder in (job, *folders)):
            stack.enter_context(lock_folder(path))
        stale = [_check_resumable(setup, folder) for folder in folders]
        budget = Budget(job.path, config.run, dollars_per_hour, model.opened_at)
        if any(each.stages for each in stale) or not all(folder.stage(rounds, SOLVER).record() for folder in folders):
            budget.refuse_if_used_up()

        progress = Progress()
        status = StatusFile(job, progress)
        stack.enter_context(status.kept())
        callbacks = [_callbacks(setup, *each, progress, stack) for each in zip(folders, stale, strict=True)]
        backends = _load(setup, folders, progress)
        start_entry = LedgerEntry.start(machine, (time.monotonic() - model.opened_at) / len(folders))
        # Which runs share a batch would vary from try to try, and so would its rounding.
        share_batches = len(folders) > 1 and not config.run.deterministic
        interleaver = Interleaver(backends, progress, hosts) if share_batches else None

        runs = []
        for index, (folder, backend) in enumerate(zip(folders, backends, strict=True)):
            _begin(setup, folder, stale[index])
            policy = ResumablePolicy(interleaver.backends[index] if interleaver else backend, progress, config.run)
            its_callbacks = [*callbacks[index], status]
            runner = StageRunner(folder, policy, Checkpoints(backend), progress, budget, its_callbacks, start_entry)
            evaluator = setup.tests.evaluators[index] if setup.tests.evaluators else None
            runs.append(TrainingRun(setup, folder, runner, backend, evaluator))
        try:
            yield Job(runs, interleaver)
        except Stopped:
            raise Stopped(budget.reached()) from None


def _check_resumable(setup: Setup, folder: RunFolder) -> StaleStages:
    """Refuses a run that cannot go on. It changes nothing."""
    folder.check_inputs(setup.identity)
    folder.ledger.entries()  # Damage there must not show only when a stage has done its work.
    return StaleStages.find(folder, setup.plugin)


def _callbacks(
    setup: Setup, folder: RunFolder, stale: StaleStages, progress: Progress, stack: contextlib.ExitStack
) -> list[Callback]:
    callbacks: list[Callback] = []
    if setup.command == "run":
        time_left = TimeLeft(assumed_tokens(folder.config, setup.material), folder.config.rounds.num_rounds, progress)
        progress.estimates.append(time_left.seconds)
        callbacks.append(time_left)
    if setup.command != "sweep" and folder.config.run.wandb_project:
        tracker = WeightsAndBiases(folder, starts_anew=bool(stale.stages))
        stack.enter_context(tracker.connected())
        callbacks.append(tracker)
    return callbacks


def _load(setup: Setup, folders: Sequence[RunFolder], progress: Progress) -> list["JaxPolicy"]:
    """A backend for each run, all on one copy of the weights."""
    from gzero_jax.engine.start import set_adapters, start_policy

    model, hosts = setup.model, setup.job.path.hosts
    adapters, traces = _starting_adapters(setup, folders[0]), folders[0].config.profile_folder
    first = start_policy(model.pretrained, setup.plan, model.chat.stop_rule, progress, adapters, [*Role], hosts, traces)
    backends = [first]
    for folder in folders[1:]:
        backends.append(first.fork())
        set_adapters(backends[-1], _starting_adapters(setup, folder))
    return backends


def _starting_adapters(setup: Setup, folder: RunFolder) -> dict[Role, PeftAdapter]:
    from gzero_jax.engine.start import starting_adapters

    config, model = folder.config, setup.model
    return starting_adapters(config.lora, config.model.seed, model.pretrained.architecture, model.adapter)


def _begin(setup: Setup, folder: RunFolder, stale: StaleStages) -> None:
    stale.discard()
    how_it_answers = ("renderer_name", "system_prompt", "seed", "eval_seed")
    has_flags = (folder.path / "config.flags").exists()  # A full disk can fall between `run.json` and this file.
    if has_flags and folder.recorded_config().flags(*how_it_answers) != folder.config.flags(*how_it_answers):
        (folder.evaluation(0) / "summary.json").remove()  # Evaluations add to it, and it belongs to no stage.
    engine = setup.plan.as_json()
    if folder.manifest().get("engine", engine)["dtype"] != engine["dtype"]:
        for number, stage in itertools.product((0, *folder.rounds()), (EVAL, HELD_OUT, VALIDATION)):
            folder.stage(number, stage).unfinished.remove()  # Its samples would be filed under the new precision.
    begin_run(folder, setup.model.as_json(), setup.identity, engine, setup.plugin.file_digest)
    summarise_rounds(folder)
