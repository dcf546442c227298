"""`status`: where a run stands. It takes no lock, and loads no model."""

import time
from collections.abc import Mapping
from typing import Any

from gzero_jax.commands import Result
from gzero_jax.config import Config
from gzero_jax.errors import UserError
from gzero_jax.io.hosts import Hosts
from gzero_jax.io.progress import as_duration
from gzero_jax.runs.accounting.budget import Spent
from gzero_jax.runs.collapse import result_of
from gzero_jax.runs.folder import RunFolder
from gzero_jax.runs.opening import folder_at
from gzero_jax.runs.stages import SOLVER
from gzero_jax.runs.tracking.status import running_status
from gzero_jax.runs.tracking.time_left import Pace, assumed_tokens


def execute(config: Config, hosts: Hosts) -> Result:
    job = folder_at(config, hosts)
    runs = [job] if job.manifest() else job.seed_folders()
    running = running_status(job)
    if not runs and not running:
        raise UserError(f"There is no run in {job.path}. Name one with --storage_path and --tag.")
    data = _from_the_files([run.as_recorded() for run in runs])
    if running:
        silence = max(0.0, time.time() - running["time"])
        data |= {"state": "running", "doing": running["doing"], "seconds_left": running["seconds_left"]}
        data |= {"seconds_since_update": round(silence)}
    hours, dollars = Spent.by(job.path)
    left = data["seconds_left"]
    dollars_left = dollars / hours * left / 3600 if dollars and left is not None else None
    data = {
        "run_folder": str(job.path),
        **data,
        "hours": hours,
        "dollars": dollars or None,
        "dollars_left": dollars_left,
    }
    return Result(data, _describe(data))


def _from_the_files(runs: list[RunFolder]) -> dict[str, Any]:
    """The state of the runs if nothing is running. Of several seeds, the one that is furthest behind counts."""
    if runs and (runs[0].sweep.exists() or runs[0].config.sweep.is_set):
        state = "finished" if (runs[0].sweep / "summary.json").exists() else "stopped"
        return {"state": state, "rounds_finished": None, "rounds": runs[0].planned_rounds(), "seconds_left": None}
    unfinished = [run for run in runs if not _has_ended(run)]
    data: dict[str, Any] = {
        "state": "stopped" if unfinished else "finished",
        "rounds_finished": min((len(run.rounds_with(SOLVER)) for run in unfinished or runs), default=0),
        "rounds": max((run.planned_rounds() for run in runs), default=None),
    }
    endings = {
        "stopped": [run.labelled(stopped["reason"]) for run in runs if (stopped := run.stop_record())],
        "collapsed": [run.labelled(collapse) for run in runs if (collapse := result_of(run).collapse)],
    }
    estimates = list(map(_seconds_left, unfinished))
    data["seconds_left"] = None if None in estimates else sum(filter(None, estimates))
    return data | {key: " ".join(reasons) for key, reasons in endings.items() if reasons}


def _has_ended(run: RunFolder) -> bool:
    last = run.planned_rounds()
    is_trained = bool(run.stop_record() or run.stage(last, SOLVER).record())
    last = (run.stop_record() or {}).get("round", last)
    # What measured the base model measures each round too.
    return is_trained and all(read(last) or not read(0) for read in (run.watch_record, run.evaluation_summary))


def _seconds_left(run: RunFolder) -> float | None:
    """At the pace of its finished stages, and with the stage that was cut short counted in full."""
    try:
        pace = Pace(assumed_tokens(run.config), run.ledger.entries())
    except UserError:  # Its --prices may be on another machine.
        return None
    unfinished = pace.unfinished(len(run.rounds_with(SOLVER)) + 1, run.planned_rounds())
    return None if pace.seconds_per_token is None else pace.seconds_for(unfinished, pace.seconds_per_token)


def _describe(data: Mapping[str, Any]) -> str:
    state, done = data["state"], data["rounds_finished"]
    if state == "running":
        lines = [f"Running: {data['doing']} (as of {as_duration(data['seconds_since_update'])} ago)."]
    elif state == "stopped":
        where = "" if done is None else f" in round {min(done + 1, data['rounds'])} of {data['rounds']}"
        lines = [f"Stopped{where}. The same command goes on from what was saved."]
    else:
        lines = ["Finished." if done is None else f"Finished round {done} of {max(done, data['rounds'])}."]
    lines += [data[key] for key in ("stopped", "collapsed") if key in data]
    if state != "finished":
        left = data["seconds_left"]
        price = "" if data["dollars_left"] is None else f", or ${data['dollars_left']:,.2f}"
        lines.append("The time left is not known." if left is None else f"About {as_duration(left)} left{price}.")
    cost = f"${data['dollars']:,.2f}" if data["dollars"] else "no known cost (see --price_per_hour)"
    return "\n".join([data["run_folder"], *lines, f"So far: {as_duration(3600 * data['hours'])}, and {cost}."])
