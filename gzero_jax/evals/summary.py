"""Scores with their intervals and their change from the base, as data and in words."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

from gzero_jax.evals.intervals import BootstrapEstimate, Score
from gzero_jax.evals.task import Responses
from gzero_jax.io.progress import counted
from gzero_jax.io.shared_path import SharedPath
from gzero_jax.plugin import SCORE

PAPER_FIGURES = (
    ("alpaca", "lc_win_rate"),
    *(("ifeval", f"{level}_{mode}") for level in ("prompt", "instruction") for mode in ("strict", "loose")),
    ("aime24", "accuracy"),
    ("aime25", "accuracy"),
)
ABOUT_INTERVALS = (
    "Intervals are 95% over problems. They leave out the spread between training seeds, which one run cannot show."
)
SELF_TEST = "self-test"
"""The task of a run's own held-out questions."""
ABOUT_THE_SELF_TEST = (
    "the run's own questions, held out of training. "
    "It measures agreement with the teacher where the hint matters, not truth"
)
PROMPTED = "prompted"
"""The base model with the hint in its prompt."""
HINT_TOKENS = "hint_tokens"
"""The mean number of tokens that the hint adds to a prompt."""


Scores = dict[tuple[str, str], Score]
"""Scores, keyed by task and metric."""
_Estimates = dict[str, BootstrapEstimate]


class Graded(NamedTuple):
    scores: Mapping[str, Score]
    counts: Mapping[str, Any]
    responses: Responses = ()
    seen_scores: Mapping[str, Score] = {}
    """The scores on the problems that were among the training questions."""


class Figure(NamedTuple):
    """A score, and its change from the base."""

    level: BootstrapEstimate
    change: BootstrapEstimate | None = None


class Evaluation(NamedTuple):
    tasks: Mapping[str, Graded]
    summary: dict[str, Any]
    figures: Mapping[tuple[str, str], Figure]
    """The scores that are complete."""
    folder: SharedPath | None = None
    prompted: Mapping[str, Graded] = {}
    """The base model with the hints in its prompts, on the tasks that have them."""


class ScoreLine(NamedTuple):
    """One score of a summary, spelled for people."""

    label: str
    score: str
    interval: str
    change: str = ""
    change_interval: str = ""
    meaning: str = ""


def summarise(
    tasks: Mapping[str, Graded], base: Evaluation | None = None, prompted: Mapping[str, Graded] | None = None
) -> Evaluation:
    """The summary, in percent and points. Its average takes those of the paper's seven scores that are complete."""
    figures: dict[tuple[str, str], Figure] = {}
    entries = {}
    prompted = base.prompted if base else prompted or {}
    for task, graded in tasks.items():
        before = base.tasks[task] if base else Graded({}, {})
        levels, changes = _estimates(graded.scores, before.scores)
        entries[task] = _entry(levels, changes) | {"complete": not graded.counts["missing"], **graded.counts}
        if task in prompted:
            entries[task] |= _beside_prompted(prompted[task], before if base else graded, changes)
        if graded.seen_scores:
            entries[task]["seen_scores"] = _entry(*_estimates(graded.seen_scores, before.seen_scores))
        if not graded.counts["missing"]:
            figures |= {(task, name): Figure(level, changes.get(name)) for name, level in levels.items()}
    return Evaluation(tasks, average_of(figures) | entries, figures, prompted=prompted)


def _beside_prompted(prompted: Graded, base: Graded, changes: _Estimates) -> dict[str, Any]:
    """The prompted base's entry, and the share of its lead over the base that these changes have made up."""
    levels, gaps = _estimates(prompted.scores, base.scores)
    closed = {name: _share_of(gaps[name], changes[name]) for name in changes if name in gaps and gaps[name].value > 0}
    entry = _entry(levels, gaps) | {HINT_TOKENS: prompted.counts[HINT_TOKENS]}
    return {PROMPTED: entry} | ({"gap_closed": closed} if closed else {})


def _share_of(gap: BootstrapEstimate, change: BootstrapEstimate) -> dict[str, Any]:
    """A ratio has no interval if its denominator may be zero."""
    share = change.over(gap)
    return {
        "percent": 100 * share.value,
        "interval": [100 * end for end in share.interval] if gap.interval[0] > 0 else None,
    }


def _estimates(scores: Mapping[str, Score], before: Mapping[str, Score]) -> tuple[_Estimates, _Estimates]:
    """The scores' levels, and their changes."""
    changes = {name: score.change_from(before[name]) for name, score in scores.items() if name in before}
    return {name: score.level() for name, score in scores.items()}, changes


def average_of(figures: Mapping[tuple[str, str], Figure]) -> dict[str, Any]:
    """A summary that has only the entry `average`, or nothing if there are fewer than two figures."""
    keys = [key for key in PAPER_FIGURES if key in figures]
    if len(keys) < 2:
        return {}
    level = {"value": BootstrapEstimate.mean([figures[key].level for key in keys])}
    changes = [change for key in keys if (change := figures[key].change)]
    mean_change = {"value": BootstrapEstimate.mean(changes)} if len(changes) == len(keys) else {}
    return {"average": _entry(level, mean_change) | {"figures": [" ".join(key) for key in keys]}}


def average_label(count: int) -> str:
    return f"average of {count} of the paper's 7"


def main_figures(figures: Collection[tuple[str, str]]) -> list[tuple[str, str]]:
    """Those that are not only a part of their task's `score`."""
    return [(task, name) for task, name in figures if name == SCORE or (task, SCORE) not in figures]


def primary_change(after: Scores, before: Scores) -> BootstrapEstimate | None:
    """The change in the mean of the paper's scores, or of all scores if none of them is the paper's."""
    both = [figure for figure in main_figures(after) if figure in before]
    figures = [figure for figure in both if figure in PAPER_FIGURES] or both
    return (
        BootstrapEstimate.mean([after[figure].change_from(before[figure]) for figure in figures]) if figures else None
    )


def as_change(value: float, low: float, high: float) -> dict[str, Any]:
    interval = [100 * max(low, -1), 100 * min(high, 1)]
    return {"points": 100 * value, "interval": interval, "within_noise": low <= 0 <= high}


def meaning_of(change: Mapping[str, Any]) -> str:
    return "within noise" if change["within_noise"] else "a gain" if change["points"] > 0 else "a loss"


def score_lines(summary: Mapping[str, Any]) -> Iterator[ScoreLine]:
    for task, entry in summary.items():
        for name, (low, high) in entry["intervals"].items():
            count = len(entry.get("figures", ()))
            label = f"{task} {name}" if task != "average" else average_label(count)
            line = ScoreLine(label, f"{entry[name]:.2f}", f"[{low:.2f}, {high:.2f}]")
            if change := entry.get("change", {}).get(name):
                points = change["points"]
                low, high = change["interval"]
                line = ScoreLine(*line[:3], f"{points:+.2f}", f"[{low:+.2f}, {high:+.2f}]", meaning_of(change))
            yield line


def describe_gaps(summary: Mapping[str, Any]) -> Iterator[str]:
    """For each score that has a prompted base: where it stands between that and the base."""
    for task, entry in summary.items():
        prompted = entry.get(PROMPTED, {})
        for _, name in main_figures([(task, name) for name in prompted.get("change", ())]):
            level, label = prompted[name], f"{task} {name}"
            base = level - prompted["change"][name]["points"]
            if "change" not in entry:
                yield f"{label}: the base scores {base:.1f}, and {level:.1f} with the hint in its prompt."
                continue
            text = f"{label}: base {base:.1f}, trained {entry[name]:.1f}, base with the hint in its prompt {level:.1f}."
            if closed := entry.get("gap_closed", {}).get(name):
                interval = " [{:.0f}, {:.0f}]".format(*closed["interval"]) if closed["interval"] else ""
                gap = "that gap" if interval else "that gap, which is itself within noise"
                text += f" Training closed {closed['percent']:.0f}%{interval} of {gap}."
            yield f"{text} Without the hint, each request saves {counted(prompted[HINT_TOKENS], 'prompt token')}."


def describe_seen(entry: Mapping[str, Any]) -> str:
    """A task's problems that were among the training questions, and their scores."""
    if "seen_scores" not in entry:
        return f"{counted(entry['seen_in_training'], 'prompt')} among the training questions"
    lines = score_lines({"with": entry["seen_scores"]})
    scores = (f"{each.label} {each.score}" + f" ({each.change} from the base)" * bool(each.change) for each in lines)
    return ", ".join(
        [f"{counted(entry['seen_in_training'], 'prompt')} among the training questions scored apart", *scores]
    )


def describe_undecided(entry: Mapping[str, Any]) -> str:
    return (
        f"{counted(entry['undecided'], 'undecided response')} counted as wrong (with them, accuracy would be "
        f"{entry['accuracy_with_undecided']:.2f}; a judge can decide them)"
    )


def describe_evaluation(summary: Mapping[str, Any]) -> str:
    lines = []
    for task, entry in summary.items():
        for each in score_lines({task: entry}):
            line = f"  {each.label:<30}{each.score:>6}  {each.interval}"
            if each.change:
                line = f"{line:<57}{each.change:>6} from the base {each.change_interval}: {each.meaning}"
            lines.append(line)
        if task == SELF_TEST:
            lines.append(f"    {task}: {entry['problems']} of {ABOUT_THE_SELF_TEST}")
        elif task != "average":
            lines.append(f"    {task}: {'; '.join(_remarks(entry))}")
    lines += [f"  {line}" for line in describe_gaps(summary)]
    if any("change" in entry for entry in summary.values()):
        lines.append(f"  {ABOUT_INTERVALS}")
        if "average" in summary:
            lines.append(
                "  The average is the primary figure: among many others, one may leave its interval by chance."
            )
    return "\n".join(lines)


def _entry(levels: _Estimates, changes: _Estimates) -> dict[str, Any]:
    entry: dict[str, Any] = {name: 100 * estimate.value for name, estimate in levels.items()}
    entry["intervals"] = {name: [100 * min(max(end, 0), 1) for end in each.interval] for name, each in levels.items()}
    if changes:
        entry["change"] = {name: as_change(estimate.value, *estimate.interval) for name, estimate in changes.items()}
    return entry


def _remarks(entry: Mapping[str, Any]) -> Iterator[str]:
    if entry["missing"]:
        yield f"INCOMPLETE, {entry['missing']} of {entry['problems']} prompts are missing, and only the rest are graded"
    else:
        yield f"{entry['problems']} of {entry['problems'] + entry['left_out']} problems"
    if entry["unknown"]:
        yield f"{entry['unknown']} unknown prompts are ignored"
    if entry.get("seen_in_training"):
        yield describe_seen(entry)
    if entry.get("proposed_in_training"):
        yield f"the Proposer wrote {entry['proposed_in_training']} of them too"
    if entry.get("judged"):
        yield f"the judge decided {entry['judged']} responses"
    if entry.get("undecided"):
        yield describe_undecided(entry)
    if entry["cut_off"] is not None:
        yield f"{entry['cut_off']} of {entry['responses']} answers cut off"
    if entry.get("unfinished_thinking"):
        yield f"{entry['unfinished_thinking']} never finished thinking, and so have no answer"
    if entry.get("boxes_from_thinking"):
        yield f"{entry['boxes_from_thinking']} cut-off answers are graded by the last box of their thinking"
    if "unreadable" in entry:
        yield f"{entry['unreadable']} verdicts unreadable, and not scored"
    if "lc_win_rate" in entry and not entry["gamed_rows"]:
        yield "LC is fitted without the gamed rows" + (
            "" if entry["difficulty"] else " or the instructions' difficulty"
        )
