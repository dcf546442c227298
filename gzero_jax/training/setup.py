"""All that a training command reads and checks before the weights load."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from gzero_jax.config import Config
from gzero_jax.io.digest import digest
from gzero_jax.io.hosts import Hosts
from gzero_jax.io.progress import say
from gzero_jax.method.material import Material
from gzero_jax.plugin import Plugin
from gzero_jax.runs.folder import RunFolder
from gzero_jax.runs.opening import folder_for_training
from gzero_jax.session.data.hints import describe_hints
from gzero_jax.session.data.material import UserFiles, UserRow, content_digests, describe_material
from gzero_jax.session.evaluation import RunTests, prepare_run_tests
from gzero_jax.session.limits import run_limits
from gzero_jax.session.model import ModelSource, open_model
from gzero_jax.training.preflight import check_controls, check_pool_size, check_validation_prompts, try_out

if TYPE_CHECKING:
    from gzero_jax.engine.mesh.plan import ExecutionPlan


@dataclass(frozen=True)
class Setup:
    command: Literal["run", "sweep", "dpo"]
    job: RunFolder
    """The command's own folder, which keeps its budget and its status."""
    folders: Sequence[RunFolder]
    """Its runs: the job itself, or one for each of `--seeds`."""
    model: ModelSource
    plan: "ExecutionPlan"
    inputs: Mapping[str, str]
    """What the runs are made from, besides the flags, the model and the adapter."""
    plugin: Plugin
    material: Material = Material(())
    rows: Sequence[UserRow] = ()
    tests: RunTests = RunTests((), None, {})

    @property
    def identity(self) -> dict[str, str]:
        """The `inputs` and the model's digests. A run records them, and goes on only with the same."""
        return {**self.inputs, **self.model.identity}


def prepare_self_play(config: Config, hosts: Hosts, command: Literal["run", "sweep"]) -> Setup:
    has_seeds = command == "run" and bool(config.rounds.seeds)
    job = folder_for_training(config, hosts, "seeds" if has_seeds else command)
    config = job.config
    folders = [_folder_of_seed(job, int(seed)) for seed in config.rounds.seeds] if has_seeds else [job]

    check_pool_size(config.pool, config.rollouts)
    files = UserFiles.read(config.rollouts, folders[0])
    plugin = Plugin.load(config.rollouts.plugin, config.functions, hosts)
    try_out(plugin, files.questions)
    # A new seed begins as the job did.
    eldest = max((*folders, *job.seed_folders()), key=lambda run: (bool(run.recorded_inputs()), bool(run.manifest())))
    model = open_model(config, eldest, trains=True)
    material, rows = files.encode(model.chat)
    contents = content_digests(config.rollouts, rows, material.guide)
    hosts.check_same({"their --questions, --documents or --hint_file": digest(contents)})
    if material.hints:
        say(describe_hints(material, config.pool.num_questions))
    elif rows:
        say(describe_material(config.rollouts, rows, config.pool.num_questions))
    if plugin.reward and not (config.grpo.run_phase1 and material.needs_proposer):
        say("Note: the plugin's `reward` is for the Proposer, which this run does not train.")
    check_controls([config.pool.control], config, rows)

    limits = run_limits(config, model.chat.context_length, material.longest_prompt, len(folders))
    plan = model.plan_execution(limits, hosts)
    questions = [each.text for each in files.questions]
    check_validation_prompts(model.chat, config.rounds, folders[0])
    tests = Setup.tests
    if config.eval.eval_tasks or config.rounds.validation_tasks:
        tests = prepare_run_tests(model, plugin, folders, plan.mesh_context.dtype, questions, material)

    contents |= ({"reward": "yes"} if plugin.reward else {}) | dict(tests.contents)
    folders = [dataclasses.replace(folder, contents=contents, questions=questions) for folder in folders]
    inputs = {"command": "run", **files.inputs}
    return Setup(command, job, folders, model, plan, inputs, plugin, material, rows, tests)


def _folder_of_seed(job: RunFolder, seed: int) -> RunFolder:
    """It holds the flags with which that seed would run alone, and the job's defaults."""
    alone = job.config.with_flags(seeds=(), seed=seed, tag=f"{job.config.run.tag}/seed_{seed}")
    path = folder_for_training(alone, job.path.hosts).path
    return dataclasses.replace(job, path=path, config=alone, label=f"seed {seed}")
