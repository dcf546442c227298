"""A run's trained Solver as a model: its base, with the adapter of one round."""

import dataclasses

from gzero_jax.config import Config
from gzero_jax.errors import UserError
from gzero_jax.io.files import as_path
from gzero_jax.io.hosts import Hosts
from gzero_jax.io.shared_path import SharedPath
from gzero_jax.runs.collapse import choose_round
from gzero_jax.runs.folder import RunFolder
from gzero_jax.runs.stages import DPO
from gzero_jax.session.exports import AS_TRAINED
from gzero_jax.session.model import ModelSource, is_run_folder, open_model


def open_model_or_run(config: Config, hosts: Hosts) -> ModelSource:
    """Opens `--model_name`, which may be a run's folder."""
    name = config.model.model_name
    if not is_run_folder(name):
        if config.io.round and "round" in config.typed:
            raise UserError(f"--round chooses among a run's rounds, and --model_name={name} is no run's folder.")
        return open_model(config)
    if config.model.adapter and "adapter" in config.typed:
        raise UserError(f"--model_name={name} is a run, which brings its own adapter. Leave --adapter out.")
    run = RunFolder(SharedPath(as_path(name), hosts), config)
    # Only the command line itself can ask for another way to use the Solver than it was trained for.
    recorded = run.recorded_config().flags("model_name", "lora", *(set(AS_TRAINED) - config.typed))
    run = dataclasses.replace(run, config=config.with_flags(**recorded))
    return open_trained(run, choose_round(run, config.io.round))


def open_trained(run: RunFolder, number: int) -> ModelSource:
    """The Solver as a round left it. The adapter that the run began with is in that, and need not be there."""
    from gzero_jax.engine.checkpoints import read_solver

    base = open_model(run.config.with_flags(adapter=""), run)
    run.check_inputs({"model or revision": base.pretrained.revision} | base.pretrained.digests)
    return dataclasses.replace(base, adapter=read_solver(run.stage(number, DPO).checkpoint.path))
