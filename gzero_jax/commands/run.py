"""`run`: the rounds, for one seed or for several."""

import functools
from collections.abc import Callable
from typing import Any

from gzero_jax.commands import Result
from gzero_jax.config import Config
from gzero_jax.flags.unread import note_unread
from gzero_jax.io.hosts import Hosts
from gzero_jax.io.progress import say, show
from gzero_jax.runs.collapse import result_of
from gzero_jax.runs.summary import summarise_rounds
from gzero_jax.training.loop import Rounds
from gzero_jax.training.self_play import SelfPlaySession, open_seeds, open_self_play


def execute(config: Config, hosts: Hosts) -> Result:
    report = say if config.io.json else show
    if not config.rounds.seeds:
        with open_self_play(config, hosts) as session:
            return Result(_play(session, report), f"The run is in {session.training.folder.path}")
    note_unread(config, ["seed"], "--seeds are given")
    with open_seeds(config, hosts) as (sessions, interleaver):
        runs = interleaver.run([functools.partial(_play, session, report) for session in sessions])
    runs = [{"seed": int(seed), **run} for seed, run in zip(config.rounds.seeds, runs, strict=True)]
    folder = config.run.folder
    return Result({"run_folder": str(folder), "runs": runs}, f"The runs are in {folder}, a folder for each seed")


def _play(session: SelfPlaySession, report: Callable[[str], None]) -> dict[str, Any]:
    folder = session.training.folder
    stopped = Rounds(session, report).play()
    if stopped:
        report(folder.labelled(f"Stopped. {stopped}"))
    if collapse := result_of(folder).collapse:
        report(folder.labelled(collapse))
    endings = {"stopped": stopped, "collapsed": collapse}
    data = {"run_folder": str(folder.path), "rounds": summarise_rounds(folder)}
    return data | {key: reason for key, reason in endings.items() if reason}
