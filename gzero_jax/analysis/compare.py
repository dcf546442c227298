"""Two runs, or two groups of seeds, on the tasks that both were evaluated on."""

import itertools
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

from gzero_jax.analysis.seeds import Difference, between_groups, over_seeds
from gzero_jax.config import ROUND_FLAGS
from gzero_jax.config.declare import spell
from gzero_jax.errors import UserError
from gzero_jax.evals.evaluator import regraded
from gzero_jax.evals.intervals import BootstrapEstimate
from gzero_jax.evals.kept import SEEN, Resamples
from gzero_jax.evals.summary import PAPER_FIGURES, SELF_TEST, as_change, meaning_of
from gzero_jax.io.progress import counted
from gzero_jax.io.shared_path import SharedPath
from gzero_jax.plugin import SCORE, Grade
from gzero_jax.runs.collapse import choose_round
from gzero_jax.runs.folder import RunFolder

ABOUT = "summary"
"""The one key of a comparison that is no task's. No task may have that name."""
_BEAR_ON_SCORES = ("model", "quantize", "dtype", "eval_seed", *ROUND_FLAGS)


class Contender(NamedTuple):
    """One run's round, as it was evaluated."""

    name: str
    round: int
    flags: Mapping[str, str]
    resamples: Resamples
    summary: Mapping[str, Any]
    folder: SharedPath
    """That of its evaluation."""

    @classmethod
    def read(cls, run: RunFolder, round: int) -> "Contender":
        number = choose_round(run, round)
        summary, resamples = run.evaluation_summary(number), Resamples.read(run.evaluation(number))
        tests = resamples.tests
        lacks_detail = (
            task not in tests or ("seen_in_training" in entry and SEEN not in tests[task])
            for task, entry in (summary or {}).items()
            if task != "average"
        )
        if not summary or any(lacks_detail):
            reason = "by an earlier release, which kept too little" if summary else "on nothing"
            raise UserError(f"Round {number} of {run.path} was evaluated {reason}. Run `gzero eval` on that run first.")
        return cls(
            str(run.path), number, flags_of(run) | {"round": str(number)}, resamples, summary, run.evaluation(number)
        )

    def graded_now(self, tasks: Sequence[str], grade: Grade | None) -> "Contender":
        """No digest shows what a user's function reads, so its scores from two times cannot be compared."""
        resamples = self.resamples
        for task in (task for task in tasks if (task, SCORE) in self.resamples.figures):
            if not grade:
                raise UserError(
                    f"A plugin's `grade` scored {task}, and may have changed between the runs. Name it in --plugin "
                    "(from Python, in grade=), and it grades both sides now."
                )
            resamples = regraded(resamples, task, self.folder, grade)
        return self._replace(resamples=resamples)


def flags_of(run: RunFolder) -> dict[str, str]:
    """What may bear on a run's scores."""
    flags = {name: spell(value) for name, value in run.recorded_config().flags(*_BEAR_ON_SCORES).items()}
    manifest = run.manifest()
    # A file may have changed under one name.
    for name, contents in (manifest.get("contents", {}) | {"plugin": manifest.get("plugin", "")}).items():
        if name in ("questions", "documents", "hint_file", "plugin"):
            flags[name] = "functions from Python" if contents is None else contents and f"contents {contents[:8]}"
    flags["plugin's reward"] = manifest.get("contents", {}).get("reward", "")
    return flags


def compare(ours: Sequence[Contender], theirs: Sequence[Contender], grade: Grade | None = None) -> dict[str, Any]:
    """For each task, our mean scores and their `change` from theirs. It refuses runs that were not tested alike."""
    tasks = [task for task in ours[0].resamples.tests if all(task in each.resamples.tests for each in (*ours, *theirs))]
    if SELF_TEST in tasks and len({str(each.resamples.tests[SELF_TEST]) for each in (*ours, *theirs)}) > 1:
        tasks.remove(SELF_TEST)  # Each seed holds out questions of its own.
    ours, theirs = ([each.graded_now(tasks, grade) for each in group] for group in (ours, theirs))
    _check_tested_alike([*ours, *theirs], tasks)
    seeds = [[each.flags["seed"] for each in group] for group in (ours, theirs)]
    is_paired = sorted(seeds[0]) == sorted(seeds[1]) and len(set(seeds[0])) == len(ours)
    if is_paired:
        ours, theirs = (sorted(group, key=lambda each: each.flags["seed"]) for group in (ours, theirs))

    def entry(figures: Mapping[str, Sequence[tuple[str, str]]]) -> dict[str, Any]:
        """Each of its figures is the mean of some of the evaluation's."""
        result: dict[str, Any] = {"other": {}, "change": {}}
        for name, keys in figures.items():
            our, their = ([_mean_level(each, keys) for each in group] for group in (ours, theirs))
            result[name], result["other"][name] = (100 * BootstrapEstimate.mean(each).value for each in (our, their))
            result["change"][name] = as_change(*difference(our, their, is_paired))
        return result

    keys = [key for key in ours[0].resamples.figures if key[0] in tasks]
    keys = [key for key in keys if all(key in each.resamples.figures for each in (*ours, *theirs))]
    of_the_paper = [key for key in PAPER_FIGURES if key in keys]
    comparison = {"average": entry({"value": of_the_paper})} if len(of_the_paper) > 1 else {}
    comparison |= {task: entry({name: [(of, name)] for of, name in keys if of == task}) for task in tasks}
    for task in tasks:
        _add_counts(comparison[task], *([each.summary.get(task, {}) for each in group] for group in (ours, theirs)))
    runs, others = ([{"run_folder": each.name, "round": each.round} for each in group] for group in (ours, theirs))
    flags = differing_flags(*([each.flags for each in group] for group in (ours, theirs)))
    about = {"runs": runs, "other_runs": others, "paired_by_seed": is_paired, "flags": flags}
    left_out = sorted({task for each in (*ours, *theirs) for task in each.resamples.tests} - set(tasks))
    return comparison | {ABOUT: about | {"left_out": left_out}}


def difference(ours: Sequence[BootstrapEstimate], theirs: Sequence[BootstrapEstimate], is_paired: bool) -> Difference:
    """The difference between two groups' scores, which are on the same problems."""
    if is_paired:
        return over_seeds([our.change_from(their) for our, their in zip(ours, theirs, strict=True)])
    return between_groups(ours, theirs)


def comparison_cells(comparison: Mapping[str, Any]) -> list[list[str]]:
    cells = [["benchmark", "this", "other", "difference, in points", ""]]
    for task, entry in comparison.items():
        for name, change in entry.get("change", {}).items():
            spelled = "{:+.2f} [{:+.2f}, {:+.2f}]".format(change["points"], *change["interval"])
            label = task if task == "average" else f"{task} {name}"
            cells.append([label, f"{entry[name]:.2f}", f"{entry['other'][name]:.2f}", spelled, meaning_of(change)])
    return cells


def comparison_remarks(comparison: Mapping[str, Any]) -> list[str]:
    about = comparison[ABOUT]
    sizes = len(about["runs"]), len(about["other_runs"])
    if sizes == (1, 1):
        remarks = ["Intervals are 95% over problems. They leave out the spread between seeds: for that, give --seeds."]
    else:
        unpaired = f"{counted(sizes[0], 'run')} against {sizes[1]}"
        groups = f"{sizes[0]} pairs of seeds" if about["paired_by_seed"] else unpaired
        remarks = [f"Intervals are 95% over problems and seeds, from {groups}."]
    if about["left_out"]:
        remarks.append(f"Not all runs were evaluated on these, so they are left out: {', '.join(about['left_out'])}.")
    for task, entry in comparison.items():
        if count := entry.get("seen_in_training"):
            remarks.append(f"{task}: both scores leave out {counted(count, 'prompt')} among the training questions.")
        if "undecided" in entry:
            own, other = entry["undecided"], entry["other"]["undecided"]
            remarks.append(
                f"{task}: {own} undecided responses against {other} count as wrong. With them, accuracy would be "
                f"{entry['accuracy_with_undecided']:.2f} against {entry['other']['accuracy_with_undecided']:.2f}."
            )
    return remarks


def describe_flags(differing: Mapping[str, Sequence[Sequence[str]]]) -> str:
    flags = (f"{name}: {_listed(own)} against {_listed(other)}" for name, (own, other) in differing.items())
    return f"They differ in {'; '.join(flags)}." if differing else "No flag differs."


def _check_tested_alike(runs: Sequence[Contender], tasks: Sequence[str]) -> None:
    if not tasks:
        raise UserError("These runs were not tested alike: they share no task. Run the same `gzero eval` on each.")
    first, *others = runs
    for other, task in itertools.product(others, tasks):
        ours, theirs = first.resamples.tests[task], other.resamples.tests[task]
        if part := next((part for part in {**ours, **theirs} if ours.get(part) != theirs.get(part)), None):
            fix = (
                "`gzero eval` on each with the other's --questions" if part == SEEN else "the same `gzero eval` on each"
            )
            raise UserError(
                f"{first.name} and {other.name} were not tested alike: on {task}, they differ in the {part}. Run {fix}."
            )


def _add_counts(entry: dict[str, Any], ours: Sequence[Mapping[str, Any]], theirs: Sequence[Mapping[str, Any]]) -> None:
    """Adds what a task's scores leave out or count as wrong, from each side's summaries."""
    if "seen_scores" in ours[0]:
        entry["seen_in_training"] = ours[0]["seen_in_training"]
    if any("undecided" in each for each in (*ours, *theirs)) and "accuracy" in entry:
        for side, summaries in ((entry, ours), (entry["other"], theirs)):
            side["undecided"] = sum(each.get("undecided", 0) for each in summaries)
            side["accuracy_with_undecided"] = fmean(s.get("accuracy_with_undecided", s["accuracy"]) for s in summaries)


def _mean_level(run: Contender, keys: Sequence[tuple[str, str]]) -> BootstrapEstimate:
    return BootstrapEstimate.mean([run.resamples.figures[key].level for key in keys])


def differing_flags(*groups: Sequence[Mapping[str, str]]) -> dict[str, list[list[str]]]:
    """The values that each side has of a flag: where the sides differ, or the runs of one side in more than a seed."""
    values = {name: [sorted({flags[name] for flags in group}) for group in groups] for name in groups[0][0]}
    return {name: [own, other] for name, (own, other) in values.items() if own != other or (name != "seed" and own[1:])}


def _listed(values: Sequence[str]) -> str:
    return " and ".join(value or "none" for value in values)
