"""A user's test of prompts alone: scored by their `grade`, or judged against the base model's answers."""

import dataclasses
import functools
import itertools
import re
from collections.abc import Iterable, Mapping
from statistics import fmean

from gzero_jax.errors import PluginError, UserError
from gzero_jax.evals.benchmarks.final_answer import BY_FINAL_ANSWER
from gzero_jax.evals.intervals import Bootstrap, Score
from gzero_jax.evals.judges.cached import CachedJudge
from gzero_jax.evals.judges.judge import OVERALL, Comparison
from gzero_jax.evals.task import UNFINISHED, Benchmark, Grades, Responses, Task
from gzero_jax.plugin import SCORE, TRIAL_ANSWER, Grade

# Named scores stand beside these keys, in a summary's entries and in verdicts.
_TAKEN = {
    *("problems", "responses", "missing", "unknown", "left_out", "cut_off", "complete", UNFINISHED),
    *("intervals", "change", "other", "figures", "prompted", "gap_closed", "hint_tokens"),
    *("seen_scores", "seen_in_training", "proposed_in_training", "judged", "undecided", "unreadable"),
    *("boxes_from_thinking", "lc_win_rate", "prompt"),
}


def by_grader(grade: Grade, grader_digest: str) -> Benchmark:
    def try_out(task: Task, _: object) -> Task:
        _names_in(grade([(task.problems[0].prompt, TRIAL_ANSWER)]))
        return task

    return dataclasses.replace(
        BY_FINAL_ANSWER,
        grade=functools.partial(_score, grade),
        check=lambda _: None,
        prepare=try_out,
        calls_a_plugin=True,
        graded_by=grader_digest,
    )


def by_judge(rubric: str) -> Benchmark:
    return dataclasses.replace(
        BY_FINAL_ANSWER,
        grade=functools.partial(_judge, rubric or OVERALL),
        check=lambda _: None,
        needs_judge=True,
        needs_base=True,
        graded_by=rubric,
    )


def _score(grade: Grade, task: Task, responses: Responses, _: CachedJudge | None) -> Grades:
    answered = [(problem, row) for problem, rows in zip(task.problems, responses, strict=True) for row in rows]
    finished = [(problem.prompt, row.text("response")) for problem, row in answered if UNFINISHED not in row.fields]
    given = iter(grade(finished))
    graded = [None if UNFINISHED in row.fields else next(given) for _, row in answered]
    names = _names_in(filter(None, graded))
    scores = [each or dict.fromkeys(names, 0.0) for each in graded]
    verdicts = [{"prompt": each.recorded_prompt, **own} for (each, _), own in zip(answered, scores, strict=True)]
    in_order, bootstrap = iter(scores), Bootstrap(task.name, len(responses))
    by_problem = [[next(in_order) for _ in rows] for rows in responses]

    def mean_of(name: str) -> Score:
        """Over the problems that have this score: a rule need not apply to all."""
        values = [[each[name] for each in own if name in each] for own in by_problem]
        is_right_or_wrong = {value for own in values for value in own} <= {0, 1}
        estimate = bootstrap.share if is_right_or_wrong else bootstrap.mean
        return estimate([fmean(own or [0]) for own in values], list(map(bool, values)))

    return Grades({name: mean_of(name) for name in names}, verdicts)


def _names_in(scores: Iterable[Mapping[str, float]]) -> list[str]:
    names = list(dict.fromkeys(itertools.chain([SCORE], *scores)))
    for name in names:
        if not re.fullmatch(r"[\w-]{1,40}", name):
            raise PluginError(f"`grade` named a score {name!r:.60}. Use up to 40 letters, digits, - and _.")
        if name in _TAKEN:
            raise PluginError(f"`grade` named a score {name!r}, which an evaluation's own files use. Rename it.")
    return names


def _judge(rubric: str, task: Task, responses: Responses, judge: CachedJudge | None) -> Grades:
    """The base model's own answers tie with themselves, so it scores 50 and the judge is not asked."""
    if not judge:
        raise UserError(f"{task.name} needs a judge: set --judge_url or --judge_model.")
    answers = {each.number: row.text("response") for each, (row,) in zip(task.problems, responses, strict=True)}
    of_the_base = task.base_responses or answers
    comparisons = [
        Comparison(each.as_request, answers[each.number], of_the_base[each.number], rubric) for each in task.problems
    ]
    wins = [fmean(both) if both else None for both in judge.in_both_orders(comparisons)]
    for index, (comparison, (row,)) in enumerate(zip(comparisons, responses, strict=True)):
        if UNFINISHED in row.fields and comparison.second:
            wins[index] = 0.0
    verdicts = [{"prompt": each.recorded_prompt, "wins": won} for each, won in zip(task.problems, wins, strict=True)]
    counted = [won is not None for won in wins]
    share = Bootstrap(task.name, len(wins)).share([won or 0 for won in wins], counted) if any(counted) else None
    notes = {"unreadable": counted.count(False), **judge.description}
    return Grades({"win_rate": share} if share else {}, verdicts, notes)
