"""`run`: the rounds, for one seed or for several."""

import functools
from collections.abc import Callable
from typing import Any

from gzero_jax.analysis.outcome import describe_outcome
from gzero_jax.commands import Result
from gzero_jax.config import Config
from gzero_jax.flags.unread import note_unread
from gzero_jax.io.hosts import Hosts
from gzero_jax.io.progress import say, show
from gzero_jax.runs.collapse import result_of
from gzero_jax.runs.summary import summarise_rounds
from gzero_jax.training.job import TrainingRun, open_job
from gzero_jax.training.loop import play
from gzero_jax.training.setup import prepare_self_play


def execute(config: Config, hosts: Hosts) -> Result:
    seeds, folder = config.rounds.seeds, config.run.folder
    if seeds:
        note_unread(config, ["seed"], "--seeds are given")
    with open_job(prepare_self_play(config, hosts, "run")) as job:
        runs = job.map(functools.partial(_play, report=say if config.io.json else show))
        outcome = describe_outcome(config, [run.folder for run in job.runs])
    if not seeds:
        return Result(runs[0], outcome)
    runs = [{"seed": int(seed), **run} for seed, run in zip(seeds, runs, strict=True)]
    return Result({"run_folder": str(folder), "runs": runs}, outcome)


def _play(run: TrainingRun, report: Callable[[str], None]) -> dict[str, Any]:
    folder = run.folder
    stopped = play(run, report)
    if stopped:
        report(folder.labelled(f"Stopped. {stopped}"))
    if collapse := result_of(folder).collapse:
        report(folder.labelled(collapse))
    endings = {"stopped": stopped, "collapsed": collapse}
    data = {"run_folder": str(folder.path), "rounds": summarise_rounds(folder)}
    return data | {key: reason for key, reason in endings.items() if reason}
