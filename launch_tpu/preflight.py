"""The checks that a command makes before it loads weights, made here before a slice is rented. Then its price."""

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from gzero_jax.commands import dispatch
from gzero_jax.config import Config
from gzero_jax.errors import Outage, UserError
from gzero_jax.io.hosts import Hosts
from gzero_jax.io.progress import say
from launch_tpu.options import Options

if TYPE_CHECKING:
    from gzero_jax.session.model import ModelSource

# The product's modules are imported where they are used, since they take seconds and any check may be skipped.


def check_command(options: Options) -> None:
    launch, config = options.launch, options.config
    if options.command == "sweep":
        from gzero_jax.commands.sweep import checked_arms

        checked_arms(config)
    try:
        if not launch.skip_plan:
            config = _with_the_model_to_load(options)
        if not launch.dry_run:
            _check_inputs(options, config)
        if config.cost.accelerator and launch.checks("fit"):
            _check_fit(options, config)
    except Outage as error:
        if not launch.dry_run:
            raise Outage(f"{error} Nothing was rented. If only the hosts can reach that, see --skip_checks.") from None
        say(f"Note: the fit and the price are NOT checked. {error}")


def _with_the_model_to_load(options: Options) -> Config:
    """A command that reads a run takes that run's model."""
    from gzero_jax.commands.eval import means_a_run
    from gzero_jax.runs.opening import existing_run

    config = options.config
    if options.command == "eval":
        reads_a_run = not config.io.responses and means_a_run(config, Hosts())
    else:
        reads_a_run = options.command == "calibrate" and not config.io.input
    return existing_run(config, Hosts()).config if reads_a_run else config


def _check_inputs(options: Options, config: Config) -> None:
    launch = options.launch
    if launch.checks("model") or launch.checks("data"):
        from gzero_jax.pretrained.model import PretrainedModel
        from gzero_jax.session.model import open_model

        model = open_model(config, trains=options.command in ("run", "learn", "sweep", "dpo"))
        if launch.checks("model"):
            model.pretrained.check_weights()
            if config.judge.judge_model:
                PretrainedModel.open(config.judge.judge_model).check_weights()
        if launch.checks("data"):
            _check_data(options.command, model)
    if config.judge.judge_url and launch.checks("judge"):
        from gzero_jax.session.evaluation import prepare_judge

        prepare_judge(config, Hosts())


def _check_data(command: str, model: "ModelSource") -> None:
    from gzero_jax.method.records import PoolEntry
    from gzero_jax.plugin import Plugin
    from gzero_jax.session.data import material
    from gzero_jax.session.data.rows import encode_pairs, input_rows
    from gzero_jax.session.evaluation import check_held_out, load_and_encode_tasks, load_tests_and_validation
    from gzero_jax.text.pairs import PAIR_KEYS, read_pair
    from gzero_jax.training import preflight

    config = model.config
    if command == "dpo":
        rows = list(input_rows(config.io, PAIR_KEYS))
        encode_pairs(model.chat, rows, list(map(read_pair, rows)))
    elif command == "calibrate":
        for row in input_rows(config.io, PoolEntry.keys()) if config.io.input else ():
            PoolEntry.from_row(row)
    elif command == "eval":
        load_and_encode_tasks(config, model.chat, Plugin.load(config.rollouts.plugin, config.functions, Hosts()))
    else:
        plugin = Plugin.load(config.rollouts.plugin, config.functions, Hosts())
        files = material.UserFiles.read(config.rollouts)
        preflight.try_out(plugin, files.questions)
        _, own_rows = files.encode(model.chat)
        preflight.check_pool_size(config.pool, config.rollouts)
        preflight.check_controls([config.pool.control, *config.sweep.sweep_controls], config, own_rows)
        check_held_out(load_tests_and_validation(model, plugin, [each.text for each in files.questions])[1])
        preflight.check_validation_prompts(model.chat, config.rounds)


def _check_fit(options: Options, config: Config) -> None:
    """`plan` describes a whole run. Of that, `eval` and `calibrate` only sample."""
    plan = dispatch("plan", dataclasses.replace(config, typed=frozenset()))
    plays_rounds = options.command in ("run", "learn", "sweep")
    peaks = [plan.data["peak_gib"][name] for name in ("prefill", "decode")]
    sampling_fits = all(peak is not None and peak <= plan.data["limit_gib"] for peak in peaks)
    if plan.status and not (sampling_fits and options.command in ("eval", "calibrate")):
        say(plan.text)
        raise UserError("It does not fit, so nothing was created. --skip_checks=fit overrides this.")
    say(plan.text if plays_rounds else _describe_other(options.command, plan.data))
    deadline = options.launch.deadline_hours
    if plays_rounds and not options.launch.attach and plan.data["hours"]["run"]["value"] > deadline:
        say(f"Warning: that is longer than --deadline_hours={deadline:g}. The same command would go on from there.")


def _describe_other(command: str, plan: Mapping[str, Any]) -> str:
    from gzero_jax.commands.cost import describe_run

    if command == "eval" and "eval" in plan.get("hours", ()):
        return f"It fits. Estimated for each model that is evaluated: {describe_run(plan, 'eval')}"
    whole = f" A whole run with these flags is estimated at {describe_run(plan)}" if plan["fits"] else ""
    return f"It fits. `{command}` has no estimate of its own.{whole}"
