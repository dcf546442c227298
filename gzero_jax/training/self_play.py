"""What `run` and `sweep` open: a training session, with the user's material and code, and the evaluator."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from gzero_jax.config import Config
from gzero_jax.io.digest import digest
from gzero_jax.io.hosts import Hosts
from gzero_jax.io.progress import say
from gzero_jax.method.context import RoundContext
from gzero_jax.method.material import Material
from gzero_jax.method.round import Runner, run_round
from gzero_jax.plugin import Plugin
from gzero_jax.runs.folder import RunFolder
from gzero_jax.runs.interleaver import Interleaver
from gzero_jax.runs.opening import Kind, folder_for_training
from gzero_jax.runs.resume.plugin import logging_rewards
from gzero_jax.runs.stages import GRPO
from gzero_jax.session.callbacks import CallbacksOf, tracking_and_timing
from gzero_jax.session.data.material import (
    UserFiles,
    UserRow,
    content_digests,
    describe_material,
)
from gzero_jax.session.limits import run_limits
from gzero_jax.session.model import open_model
from gzero_jax.training.job import TrainingSession, open_job
from gzero_jax.training.preflight import check_controls, try_out
from gzero_jax.training.validation import Validator, check_validation_prompts

if TYPE_CHECKING:
    from gzero_jax.evals.evaluator import Evaluator
    from gzero_jax.evals.task import Task


@dataclass(frozen=True)
class SelfPlaySession:
    training: TrainingSession
    material: Material
    evaluator: "Evaluator | None"
    validation: "Evaluator | None"

    def play_round(self, number: int, runner: Runner, before_dpo: Callable[[], None] = lambda: None) -> None:
        training = self.training
        folder, reward = training.folder, training.plugin.reward
        validator = Validator(training, self.validation) if folder.config.rounds.keep_if_no_worse else None
        context = RoundContext(
            policy=training.runner.policy,
            chat=training.model.chat,
            config=folder.config,
            material=self.material,
            round=number,
            earlier_pool=folder.whole_pool,
            reward=logging_rewards(reward, folder.stage(number, GRPO)) if reward else None,
            keep=training.plugin.keep,
            validate=functools.partial(validator.validate, number) if validator else None,
        )

        def measure() -> None:
            before_dpo()
            if validator:
                validator.measure_base()

        run_round(context, runner, measure)


Job = tuple[list[SelfPlaySession], Interleaver]
_OnChecked = Callable[[Sequence[UserRow], Sequence["Task"]], None]
"""Is given the user's rows and the tasks of the evaluation, before the weights load."""


@contextlib.contextmanager
def open_self_play(
    config: Config,
    hosts: Hosts,
    kind: Kind = "run",
    callbacks_of: CallbacksOf = tracking_and_timing,
    on_checked: _OnChecked = lambda *_: None,
) -> Iterator[SelfPlaySession]:
    folder = folder_for_training(config, hosts, kind)
    rounds = 1 if kind == "sweep" else config.rounds.num_rounds  # A sweep's later rounds are its arms'.
    with _open_runs(folder, [folder], rounds, callbacks_of, on_checked) as ((session,), _):
        yield session


def open_seeds(config: Config, hosts: Hosts) -> contextlib.AbstractContextManager[Job]:
    """A run for each of `--seeds`. Its folder holds the flags with which it would run alone."""
    job = folder_for_training(config, hosts, "seeds")
    folders = []
    for seed in map(int, config.rounds.seeds):
        alone = job.config.with_flags(seeds=(), seed=seed, tag=f"{config.run.tag}/seed_{seed}")
        path = folder_for_training(alone, hosts).path  # A new seed begins as the job did, with its defaults.
        folders.append(dataclasses.replace(job, path=path, config=alone, label=f"seed {seed}"))
    return _open_runs(job, folders, config.rounds.num_rounds, tracking_and_timing)


@contextlib.contextmanager
def _open_runs(
    job: RunFolder,
    folders: Sequence[RunFolder],
    rounds: int,
    callbacks_of: CallbacksOf,
    on_checked: _OnChecked = lambda *_: None,
) -> Iterator[Job]:
    config, hosts = job.config, job.path.hosts
    files = UserFiles.read(config.rollouts, folders[0])
    plugin = Plugin.load(config, hosts)
    try_out(plugin, config, files.questions)
    # A new seed begins as the job did.
    eldest = max((*folders, *job.seed_folders()), key=lambda run: (bool(run.recorded_inputs()), bool(run.manifest())))
    model = open_model(config, eldest, trains=True)
    material, rows = files.encode(model.chat)
    contents = content_digests(config.rollouts, rows)
    hosts.check_same({"their --questions or --documents": digest(contents)})
    if rows:
        say(describe_material(config.rollouts, rows, config.pool.num_questions))
    if plugin.reward and not (config.grpo.run_phase1 and material.needs_proposer):
        say("Note: the plugin's `reward` is for the Proposer, which this run does not train.")
    check_controls(config, [config.pool.control], rows)
    limits = run_limits(config, model.chat.context_length, material.longest_prompt, len(folders))
    plan = model.plan_execution(limits, hosts)
    questions = [each.text for each in files.questions]
    check_validation_prompts(model, folders[0])
    evaluators: Sequence[Evaluator] = ()
    validation = None
    contents |= {"reward": "yes"} if plugin.reward else {}
    if config.eval.eval_tasks or config.rounds.validation_tasks:
        from gzero_jax.session.evaluation import prepare_run_tests  # The graders are slow to import.

        evaluators, validation, tested = prepare_run_tests(model, plugin, folders, plan.mesh_context.dtype, questions)
        contents |= tested
    folders = [dataclasses.replace(folder, contents=contents, questions=questions) for folder in folders]
    on_checked(rows, evaluators[0].tasks if evaluators else ())
    inputs = {"command": "run", **files.inputs}
    with open_job(model, job, folders, plan, inputs, rounds, plugin, callbacks_of) as (trainings, interleaver):
        both = itertools.zip_longest(trainings, evaluators)
        yield [SelfPlaySession(training, material, evaluator, validation) for training, evaluator in both], interleaver
