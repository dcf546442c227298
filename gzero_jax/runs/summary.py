"""A run's finished rounds: `rounds_summary.json`, and a round's summary in words."""

import contextlib
import itertools
from collections.abc import Mapping
from typing import Any

from gzero_jax.errors import UserError
from gzero_jax.io.files import read_json
from gzero_jax.runs.describe import describe_control, describe_families, describe_metrics, describe_placebo
from gzero_jax.runs.events import update_events
from gzero_jax.runs.folder import RunFolder
from gzero_jax.runs.stages import PAIRS, POOL, SOLVER, STAGES, WATCH, Record


def finished_rounds(folder: RunFolder) -> list[Record]:
    finished = itertools.takewhile(lambda number: folder.stage(number, SOLVER).record(), itertools.count(1))
    return [_summarise_round(folder, number) for number in finished]


def summarise_rounds(folder: RunFolder) -> list[Record]:
    """Returns one entry per finished round, and brings `rounds_summary.json` and its events up to date."""
    rounds = finished_rounds(folder)
    file = folder.path / "rounds_summary.json"
    with contextlib.suppress(UserError):
        if file.read(read_json) == rounds:
            return rounds
    if rounds or file.exists():
        update_events(folder.path / "tensorboard", [base_summary(folder), *rounds])
    file.write_json(rounds)
    return rounds


def base_summary(folder: RunFolder) -> Record:
    """The base model's figures, under the keys that a round has them."""
    return {"eval": folder.evaluation_summary(0), "watch": (folder.watch_record(0) or {}).get("figures")}


def warnings_in(watch: Mapping[str, Any]) -> list[str]:
    """A watch record's warnings: those of a collapse, and the notices that stop no run."""
    return [*watch["warnings"], *watch["notices"]]


def describe_round(summary: Mapping[str, Any]) -> str:
    lines = [f"Round {summary['round']}"]
    for name, stage in STAGES.items():
        if record := summary.get(name):
            lines.append(f"  {stage.title:<11}{stage.describe(record)}")
    if placebo := summary.get(POOL.name, {}).get("placebo"):
        lines.append(f"  {'placebo':<11}{describe_placebo(placebo)}")
    if control := summary.get("control"):
        lines.append(f"  {'CONTROL':<11}{describe_control(control)}")
    if families := summary.get(PAIRS.name, {}).get("families"):
        lines.append(f"  {'families':<11}{describe_families(families)}")
    if watch := summary.get("watch"):
        if figures := describe_metrics(watch):
            lines.append(f"  {WATCH.title:<11}{figures}")
        lines += [f"  WARNING    {warning}" for warning in watch["warnings"]]
    return "\n".join(lines)


def _summarise_round(folder: RunFolder, number: int) -> Record:
    summary: Record = {"round": number}
    for name, record in folder.records(number).items():
        summary[name] = {key: value for key, value in record.items() if key != "flags"}
    if control := summary.get(PAIRS.name, {}).get("control"):
        summary["control"] = control
    if watch := folder.watch_record(number):
        summary["watch"] = watch["figures"] | {"warnings": warnings_in(watch)}
    if evaluation := folder.evaluation_summary(number):
        summary["eval"] = evaluation
    return summary
