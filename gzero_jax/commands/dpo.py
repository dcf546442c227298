"""`dpo`: Phase 3 alone."""

import dataclasses

from gzero_jax.analysis.outcome import describe_outcome
from gzero_jax.commands import Result
from gzero_jax.config import Config
from gzero_jax.io.hosts import Hosts
from gzero_jax.io.progress import say
from gzero_jax.method.objectives.dpo import DpoTrainer, pairs_needed
from gzero_jax.monitor.warnings import cut_off_warning
from gzero_jax.plugin import Plugin
from gzero_jax.runs.opening import folder_for_training
from gzero_jax.runs.stages import SOLVER
from gzero_jax.runs.summary import describe_round, summarise_rounds
from gzero_jax.session.data.rows import encode_pairs, input_rows
from gzero_jax.session.limits import limits_for
from gzero_jax.session.model import open_model
from gzero_jax.text.overlap import user_text
from gzero_jax.text.pairs import PAIR_KEYS
from gzero_jax.training.job import open_job
from gzero_jax.training.setup import Setup
from gzero_jax.upgrade.inputs import pairs_as_begun


def execute(config: Config, hosts: Hosts) -> Result:
    rows = list(input_rows(config.io, PAIR_KEYS))
    if "dpo_max_steps" not in config.given:  # Its default is the length of a round, whose pool is sized to match.
        config = config.with_flags(dpo_max_steps=0)
    config = config.with_flags(objective="dpo", hint_file="", documents_as_hints=False)  # A flag file may be a run's.
    folder = folder_for_training(config, hosts)
    config = folder.config
    texts, input_digest = pairs_as_begun(rows, folder.recorded_inputs().get("--input"))
    model = open_model(config, folder, trains=True)
    pairs = encode_pairs(model.chat, rows, texts)[: pairs_needed(config.dpo)]
    if len(pairs) < len(rows):
        say(f"Note: --dpo_max_steps={config.dpo.dpo_max_steps} reads the first {len(pairs)} of {len(rows)} pairs.")

    if warning := cut_off_warning([answer for pair in pairs for answer in pair.answers], model.chat.stop_rule):
        say(f"Warning: {warning}")

    inputs = {"command": "dpo", "--input": input_digest}
    plan = model.plan_execution(limits_for(pairs, trains=True), hosts)
    folder = dataclasses.replace(folder, questions=[user_text(each.prompt) for each in texts[: len(pairs)]])
    with open_job(Setup("dpo", folder, [folder], model, plan, inputs, Plugin(hosts))) as job:
        (run,) = job.runs
        run.runner.resume([run.folder.stage(1, SOLVER)])
        run.runner.train(1, SOLVER, DpoTrainer(run.runner.policy, pairs, config.dpo))
        run.runner.end_round(1)
        rounds = summarise_rounds(folder)
        text = f"{describe_round(rounds[0])}\n{describe_outcome(config, [folder])}"
    return Result({"run_folder": str(folder.path), "rounds": rounds}, text)
