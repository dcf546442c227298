"""The charts, as SVG. Each is drawn once per run, on the same scales. They hold no text from users or models."""

import base64
import io
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from gzero_jax.analysis.report.entries import REASONS
from gzero_jax.analysis.report.record import RunRecord
from gzero_jax.config import FAMILIES
from gzero_jax.method.pool.filter import OUTSIDE, UNANSWERED
from gzero_jax.runs.accounting.stopwatch import ACTIVITIES
from gzero_jax.runs.describe import METRICS
from gzero_jax.runs.stages import PAIRS, TITLES

_STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "gzero",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "legend.frameon": False,
    "legend.fontsize": 8,
}
_INCHES = 4.0, 2.5
# The charts that warnings link to.
PROBE_LENGTHS = "Probes: answer length"
PROBE_ENTROPY = "Probes: entropy"
PROBE_KL = "Probes: KL"
REPETITION = "Repetition"


def draw_charts(runs: Sequence[RunRecord]) -> Iterator[tuple[str, list[str | None]]]:
    """Each chart's title, and a data URL for each run that has something to show."""
    for title, draw in _charts(runs).items():
        with matplotlib.rc_context(_STYLE):
            all_axes = [Figure(_INCHES, layout="constrained").subplots() for _ in runs]
            for axes, run in zip(all_axes, runs, strict=True):
                draw(axes, run)
            if drawn := [axes for axes in all_axes if axes.has_data()]:
                _share_scales(drawn)
                yield title, [_as_url(axes) if axes.has_data() else None for axes in all_axes]


def _steps(phase: str, key: str, axes: Axes, run: RunRecord) -> None:
    for each in run.rounds:
        if values := [step[key] for step in getattr(each, phase) if key in step]:
            steps = np.arange(1, len(values) + 1)
            axes.plot(steps, values, ".-", color=_colour(each.number), label=f"round {each.number}")
    _count_along(axes, "step")


def _deltas(edges: np.ndarray, axes: Axes, run: RunRecord) -> None:
    for each in run.rounds:
        if each.window:
            colour = _colour(each.number)
            counts, _ = np.histogram(each.deltas, edges)
            axes.stairs(counts, edges, color=colour, label=f"round {each.number}")
            axes.axvspan(each.window[0], each.window[1], color=colour, alpha=0.12, linewidth=0)
    axes.set(xlabel="δ", ylabel="rows")


def _lost(pairs: Mapping[str, Any]) -> dict[str, int]:
    """The count of a pool's rows that gave no pair, for each reason."""
    before_the_rules = {OUTSIDE: pairs["rows"] - pairs["in_window"], UNANSWERED: pairs["unanswered"]}
    return {reason: count for reason, count in before_the_rules.items() if count} | pairs["dropped"]


def _dropped(rules: Sequence[str], axes: Axes, run: RunRecord) -> None:
    left = np.zeros(len(rules))
    for each in run.rounds:
        if pairs := each.stages.get(PAIRS.name):
            counts = [_lost(pairs).get(rule, 0) for rule in rules]
            label = f"round {each.number}, {pairs['pairs']} of {pairs['rows']} kept"
            axes.barh([REASONS[rule] for rule in rules], counts, left=left, color=_colour(each.number), label=label)
            left = left + counts
    axes.set_xlim(0, max(1, 1.05 * left.max(initial=0)))
    _count_along(axes, "pairs")


def _lengths(axes: Axes, run: RunRecord) -> None:
    for key, label in (("unhinted_chars", "without the hint"), ("hinted_chars", "with the hint")):
        answers = {
            r.number: [size for entry in r.pool if (size := getattr(entry, key)) is not None] for r in run.rounds
        }
        if quartiles := {number: np.percentile(each, [25, 50, 75]) for number, each in answers.items() if each}:
            low, median, high = np.transpose(list(quartiles.values()))
            axes.errorbar(list(quartiles), median, [median - low, high - median], fmt="o-", capsize=3, label=label)
    axes.set(ylim=(0, None), ylabel="characters: median, quartiles")
    _count_along(axes, "round")


def _reward_terms(names: Sequence[str], axes: Axes, run: RunRecord) -> None:
    steps = [step for each in run.rounds for step in each.grpo]
    for name in names:
        if terms := [step[key] for step in steps if (key := f"challenger/{name}_mean") in step]:
            axes.plot(np.arange(1, len(terms) + 1), terms, ".-", label=name.removesuffix("_penalty").replace("_", " "))
    _count_along(axes, "step, over all rounds")


def _monitored(keys: Sequence[str], unit: str, axes: Axes, run: RunRecord) -> None:
    records = {0: run.base_watch} | {each.number: each.watch for each in run.rounds}
    for key in keys:
        if values := {
            n: record["figures"][key] for n, record in records.items() if record and key in record["figures"]
        }:
            axes.plot(list(values), list(values.values()), "o-", label=METRICS[key].name)
    axes.set_ylim(0, 1.1 * axes.dataLim.y1 if axes.dataLim.y1 > 0 else None)
    axes.set_ylabel(unit)
    _count_along(axes, "round (0 is the base)")


def _families(key: str, axes: Axes, run: RunRecord) -> None:
    rounds = [each for each in run.rounds if any(family[key] is not None for family in each.families.values())]
    for place, each in enumerate(rounds):
        values = [each.families.get(family, {}).get(key, 0) for family in FAMILIES]
        height = 0.8 / len(rounds)
        rows = np.arange(len(FAMILIES)) + 0.4 - height * (place + 0.5)
        axes.barh(rows, values, height, color=_colour(each.number), label=f"round {each.number}")
    axes.set_yticks(range(len(FAMILIES)), FAMILIES)


def _calibration(axes: Axes, run: RunRecord) -> None:
    if summaries := [each.calibration for each in run.rounds if each.calibration]:
        for place, (name, entry) in enumerate(summaries[-1]["criteria"].items()):
            middle, wins, low, high = np.transpose(
                [(np.mean(b["percentiles"]), b["hinted_wins"], *b["interval"]) for b in entry["curve"]]
            )
            axes.errorbar(middle + 2 * place - 2, wins, [wins - low, high - wins], fmt="o-", capsize=3, label=name)
        axes.axhline(50, color="grey", linewidth=0.8)
        axes.set(xlabel="percentile of δ", ylabel="the hinted answer wins, %", xlim=(0, 100), ylim=(0, 100))


def _time(axes: Axes, run: RunRecord) -> None:
    stages = list(dict.fromkeys(entry.stage for entry in run.ledger))[::-1]
    left = np.zeros(len(stages))
    for activity in ACTIVITIES if stages else ():
        minutes = [sum(each.seconds[activity] for each in run.ledger if each.stage == stage) / 60 for stage in stages]
        axes.barh([TITLES.get(stage, stage) for stage in stages], minutes, left=left, label=activity)
        left = left + minutes
    axes.set_xlabel("minutes")


def _charts(runs: Sequence[RunRecord]) -> dict[str, Callable[[Axes, RunRecord], None]]:
    """Each chart's title, and what draws it. All runs get the same bins and the same bars."""
    rounds = [each for run in runs for each in run.rounds]
    edges = np.histogram_bin_edges([delta for each in rounds for delta in each.deltas], "sqrt")
    used = {rule for each in rounds if PAIRS.name in each.stages for rule in _lost(each.stages[PAIRS.name])}
    rules = [rule for rule in REASONS if rule in used]
    return {
        "Proposer: reward": partial(_steps, "grpo", "challenger/reward_mean"),
        "Proposer: valid proposals": partial(_steps, "grpo", "challenger/valid_frac"),
        "Proposer: penalty for similar questions": partial(_steps, "grpo", "challenger/penalty_mean"),
        "δ, with the kept window shaded": partial(_deltas, edges),
        "Pairs lost at each filter rule": partial(_dropped, rules),
        "The pool: answer length": _lengths,
        "Solver: DPO loss": partial(_steps, "solver", "dpo_loss"),
        "Solver: margin": partial(_steps, "solver", "margin"),
        "Solver: distillation loss": partial(_steps, "solver", "distill_loss"),
        "Rows in each task family": partial(_families, "rows"),
        "Mean δ in each task family": partial(_families, "delta_mean"),
        "Proposer: optional penalties": partial(
            _reward_terms, ("shortness_penalty", "novelty_penalty", "copying_penalty")
        ),
        "Proposer: the plugin's reward": partial(_reward_terms, ("plugin_reward",)),
        PROBE_LENGTHS: partial(_monitored, ["answer_chars"], "median characters"),
        PROBE_ENTROPY: partial(_monitored, ["entropy"], "nats a token"),
        PROBE_KL: partial(_monitored, ["kl_from_base", "kl_from_last"], "nats a token"),
        REPETITION: partial(_monitored, ["repetition", "diversity", "overlap"], "share"),
        "Calibration of δ, in the latest round that has one": _calibration,
        "Where the time went": _time,
    }


def _colour(number: int) -> str:
    return f"C{number - 1}"


def _count_along(axes: Axes, label: str) -> None:
    axes.set_xlabel(label)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))


def _share_scales(all_axes: Sequence[Axes]) -> None:
    xs = np.array([axes.get_xlim() for axes in all_axes])
    ys = np.array([axes.get_ylim() for axes in all_axes])
    for axes in all_axes:
        axes.set(xlim=(xs.min(), xs.max()), ylim=(ys.min(), ys.max()))


def _as_url(axes: Axes) -> str:
    figure: Any = axes.figure
    figure.legend(loc="outside upper center", ncols=2)
    svg = io.BytesIO()
    figure.savefig(svg, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}"
