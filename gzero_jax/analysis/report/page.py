"""The HTML page, and its top: whether the model got better, what went wrong, and what it took."""

import base64
import hashlib
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jinja2

from gzero_jax import __version__
from gzero_jax.analysis.calibration.relation import findings
from gzero_jax.analysis.compare import comparison_cells, comparison_remarks
from gzero_jax.analysis.report.charts import PROBE_ENTROPY, PROBE_KL, PROBE_LENGTHS, REPETITION, draw_charts
from gzero_jax.analysis.report.record import RoundRecord, RunRecord
from gzero_jax.analysis.sweep import sweep_cells, sweep_remark, sweep_verdict
from gzero_jax.evals.summary import (
    ABOUT_INTERVALS,
    ABOUT_THE_SELF_TEST,
    SELF_TEST,
    ScoreLine,
    describe_gaps,
    describe_seen,
    describe_undecided,
    score_lines,
)
from gzero_jax.io.progress import counted
from gzero_jax.runs.describe import describe_control, describe_placebo, placebo_warning, why_undone
from gzero_jax.runs.stages import POOL, SOLVER

_FEWEST_VALID = 0.5
_MOST_CUT_OFF = 0.2
# Words in the monitor's warnings, and the chart of the figure that each is about.
_CHART_OF = {
    "characters": PROBE_LENGTHS,
    "their length": PROBE_LENGTHS,
    "entropy": PROBE_ENTROPY,
    "KL": PROBE_KL,
    "repetition": REPETITION,
    "Proposer's questions": REPETITION,
    "earlier rounds": REPETITION,
}


class Compared(NamedTuple):
    """A comparison of two runs or groups, or the reason why there is none."""

    title: str
    flags: str
    """How their flags differ, in words."""
    comparison: Mapping[str, Any] | None = None
    refusal: str = ""


def render_page(runs: Sequence[RunRecord], comparisons: Sequence[Compared]) -> str:
    """The page's content security policy lets a browser run our one script, and fetch nothing."""
    template, script, style = (Path(__file__).with_suffix(kind).read_text("utf-8") for kind in (".html", ".js", ".css"))
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    return environment.from_string(template).render(
        runs=[(run, _overview_of(run)) for run in runs],
        charts=dict(draw_charts(runs)),
        pairs="[" + ",".join(entry for run in runs for each in run.rounds for entry in each.listed) + "]",
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        style=style,
        anchor_of=lambda title: "-".join(re.findall(r"\w+", title.lower())),
        about_intervals=ABOUT_INTERVALS,
        comparisons=comparisons,
        comparison_cells=comparison_cells,
        comparison_remarks=comparison_remarks,
        findings=findings,
        sweep_cells=sweep_cells,
        sweep_remark=sweep_remark,
        sweep_verdict=sweep_verdict,
        version=__version__,
    )


class Caution(NamedTuple):
    text: str
    chart: str = ""
    """The title of the chart that shows it."""


class Overview(NamedTuple):
    state: str
    headline: str
    scores: list[tuple[int, ScoreLine]]
    """Each score with its round, the latest round first. Round 0 is the base model."""
    warnings: list[Caution]
    time: str
    cost: str
    control: str
    """What the run is a control for, in words, if it is one."""
    placebos: list[str]
    gaps: list[str]
    """Where the result stands between the base and the base with the hint in its prompt."""


def _overview_of(run: RunRecord) -> Overview:
    done = run.finished_rounds
    planned = max(run.planned_rounds, run.finished_rounds)
    state = f"Finished {counted(done, 'round')}" if done == planned else f"Not finished: {done} of {planned} rounds"
    if run.stopped:
        state = f"Stopped itself after round {run.stopped['round']}"
    elif run.sweep and not done:
        state = "The shared pool of a sweep"
    evaluations = [(each.number, each.evaluation) for each in reversed(run.rounds) if each.evaluation]
    evaluations += [(0, run.base_evaluation)] if run.base_evaluation else []
    scores = [(number, line) for number, summary in evaluations for line in score_lines(summary)]
    hours, dollars = run.spent
    machines = dict.fromkeys(f"{entry.machine.chips} × {entry.machine.kind}" for entry in run.ledger if entry.machine)
    time = f"{hours:.1f} hours" if hours >= 1 else f"{60 * hours:.1f} minutes"
    return Overview(
        state,
        _headline(run, scores),
        scores,
        list(_all_warnings(run)),
        f"{time} on {' and '.join(machines)}" if machines else time,
        f"${dollars:,.2f}" if dollars else "no price is known for this machine (see --price_per_hour)",
        describe_control(run.control) if run.control else "",
        [
            f"Round {each.number}: {describe_placebo(placebo).replace('delta', 'δ')}."
            for each in run.rounds
            if (placebo := each.stages.get(POOL.name, {}).get("placebo"))
        ],
        list(_gaps(next((summary for number, summary in evaluations if number <= run.result.round), {}))),
    )


def _gaps(summary: Mapping[str, Any]) -> Iterator[str]:
    yield from describe_gaps(summary)
    if SELF_TEST in summary:
        yield f"The {SELF_TEST} has {summary[SELF_TEST]['problems']} of {ABOUT_THE_SELF_TEST}."


def _headline(run: RunRecord, scores: list[tuple[int, ScoreLine]]) -> str:
    if run.sweep:
        return (sweep_verdict(run.sweep) or ["The sweep's table says how each setting did."])[-1]
    if run.result.collapse and not run.result.round:
        return run.result.collapse
    scores = [(number, line) for number, line in scores if number <= run.result.round] or scores
    if not scores or not scores[0][1].change:
        return "No round has been evaluated, so nothing here says that the model got better."
    number, first = scores[0]
    meaning = first.meaning if first.meaning == "within noise" else f"{first.meaning} beyond noise"
    return f"Round {number}, {first.label}: {first.change} points {first.change_interval}, {meaning}."


def _all_warnings(run: RunRecord) -> Iterator[Caution]:
    yield from (Caution(f"The base model: {text}") for text in _incomplete(run.base_evaluation or {}))
    for each in run.rounds:
        for text in (each.watch or {}).get("warnings", ()):
            chart = next((chart for words, chart in _CHART_OF.items() if words in text), "")
            yield Caution(f"Round {each.number}: {text}", chart)
        yield from (Caution(f"Round {each.number}: {text}") for text in _warnings(each))
        lacking = sorted((run.base_evaluation or {}).keys() - (each.evaluation or {}).keys() - {"average"})
        if lacking and each.number == run.finished_rounds:
            yield Caution(f"Round {each.number}: its evaluation is incomplete, and lacks {', '.join(lacking)}.")
    if run.stopped:
        yield Caution(run.stopped["reason"])
    if run.result.collapse:
        yield Caution(run.result.collapse)


def _incomplete(summary: Mapping[str, Any]) -> Iterator[str]:
    for task, entry in summary.items():
        if entry.get("missing") or entry.get("complete") is False:
            yield f"the evaluation on {task} is incomplete: {entry.get('missing')} of its prompts have no answer."
        if entry.get("undecided"):
            yield f"{task}: {describe_undecided(entry)}."


def _warnings(record: RoundRecord) -> Iterator[str]:
    pool = record.stages.get(POOL.name)
    solver = record.stages.get(SOLVER.name)
    if pool and pool["valid"] < _FEWEST_VALID * pool["proposals"]:
        yield f"only {pool['valid']} of {pool['proposals']} proposals were valid."
    if solver and not solver["steps"]:
        yield "no pair was left, so the Solver was not trained."
    if undone := why_undone(solver or {}):
        yield f"its training was undone, because on held-out prompts {undone}."
    # A sweep's pool has no monitor to repeat the first.
    yield from filter(None, dict.fromkeys([placebo_warning(pool or {}), *(record.watch or {}).get("notices", ())]))
    yield from _incomplete(record.evaluation or {})
    for task, entry in (record.evaluation or {}).items():
        if (entry.get("cut_off") or 0) > _MOST_CUT_OFF * entry.get("responses", 0):
            yield f"{entry['cut_off']} of {entry['responses']} answers on {task} were cut off."
        if entry.get("unfinished_thinking"):
            yield f"{entry['unfinished_thinking']} answers on {task} never finished thinking."
        if entry.get("seen_in_training"):
            yield f"{task}: {describe_seen(entry)}."
        if entry.get("proposed_in_training"):
            yield f"the Proposer wrote {entry['proposed_in_training']} prompts of {task} too."
        if entry.get("unreadable"):
            yield f"{entry['unreadable']} of the judge's verdicts could not be read."
    for line in score_lines(record.evaluation or {}):
        if line.meaning == "a loss":
            yield f"{line.label} fell by more than noise."
