"""The top of the page: whether the model got better, what went wrong, and what it took."""

from collections.abc import Iterator
from typing import NamedTuple

from gzero_jax.analysis.report.record import RoundRecord, RunRecord
from gzero_jax.evals.summary import ScoreLine, score_lines
from gzero_jax.io.progress import counted
from gzero_jax.runs.stages import DPO, POOL
from gzero_jax.runs.summary import warnings_in

_FEWEST_VALID = 0.5
_MOST_CUT_OFF = 0.2


class Overview(NamedTuple):
    state: str
    headline: str
    scores: list[tuple[int, ScoreLine]]
    """Each score with its round, the latest round first."""
    warnings: list[str]
    time: str
    cost: str


def overview_of(run: RunRecord) -> Overview:
    done = run.finished_rounds
    planned = max(run.planned_rounds, run.finished_rounds)
    state = f"Finished {counted(done, 'round')}" if done == planned else f"Not finished: {done} of {planned} rounds"
    if run.stopped:
        state = f"Stopped itself after round {run.stopped['round']}"
    elif run.sweep and not done:
        state = "The shared pool of a sweep"
    evaluations = [(each.number, each.evaluation) for each in reversed(run.rounds) if each.evaluation]
    if not evaluations and run.base_evaluation:
        evaluations = [(0, run.base_evaluation)]
    scores = [(number, line) for number, summary in evaluations for line in score_lines(summary)]
    hours, dollars = run.spent
    machines = dict.fromkeys(f"{entry.machine.chips} × {entry.machine.kind}" for entry in run.ledger if entry.machine)
    time = f"{hours:.1f} hours" if hours >= 1 else f"{60 * hours:.1f} minutes"
    return Overview(
        state,
        _headline(scores),
        scores,
        [f"Round {each.number}: {warning}" for each in run.rounds for warning in _warnings(each)]
        + ([run.stopped["reason"]] if run.stopped else []),
        f"{time} on {' and '.join(machines)}" if machines else time,
        f"${dollars:,.2f}" if dollars else "no price is known for this machine (see --price_per_hour)",
    )


def _headline(scores: list[tuple[int, ScoreLine]]) -> str:
    if not scores or not scores[0][1].change:
        return "No round has been evaluated, so nothing here says that the model got better."
    number, first = scores[0]
    return f"Round {number}, {first.label}: {first.change} points {first.change_interval}, {first.meaning}."


def _warnings(record: RoundRecord) -> Iterator[str]:
    pool = record.stages.get(POOL.name)
    solver = record.stages.get(DPO.name)
    if pool and pool["valid"] < _FEWEST_VALID * pool["proposals"]:
        yield f"only {pool['valid']} of {pool['proposals']} proposals were valid."
    if solver and not solver["steps"]:
        yield "no pair was left, so the Solver was not trained."
    yield from warnings_in(record.watch) if record.watch else ()
    for task, entry in (record.evaluation or {}).items():
        if (entry.get("cut_off") or 0) > _MOST_CUT_OFF * entry.get("responses", 0):
            yield f"{entry['cut_off']} of {entry['responses']} answers on {task} were cut off."
        if entry.get("unfinished_thinking"):
            yield f"{entry['unfinished_thinking']} answers on {task} never finished thinking."
        if entry.get("unreadable"):
            yield f"{entry['unreadable']} of the judge's verdicts could not be read."
    for line in score_lines(record.evaluation or {}):
        if line.meaning == "a loss":
            yield f"{line.label} fell by more than noise."
