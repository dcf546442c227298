"""A user's test of prompts alone: scored by their `grade`, or judged against the base model's answers."""

import dataclasses
import functools
from statistics import fmean

from gzero_jax.errors import UserError
from gzero_jax.evals.benchmarks.final_answer import BY_FINAL_ANSWER
from gzero_jax.evals.intervals import Bootstrap
from gzero_jax.evals.judges.cached import CachedJudge
from gzero_jax.evals.judges.judge import OVERALL, Comparison
from gzero_jax.evals.task import UNFINISHED, Benchmark, Grades, Responses, Task
from gzero_jax.plugin import TRIAL_ANSWER, Grade


def by_grader(grade: Grade, grader_digest: str) -> Benchmark:
    def try_out(task: Task, _: object) -> Task:
        grade([(task.problems[0].prompt, TRIAL_ANSWER)])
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
    scores = [0.0 if UNFINISHED in row.fields else next(given) for _, row in answered]
    verdicts = [{"prompt": each.recorded_prompt, "score": s} for (each, _), s in zip(answered, scores, strict=True)]
    in_order = iter(scores)
    means = [fmean(next(in_order) for _ in rows) if rows else 0.0 for rows in responses]
    return Grades({"score": Bootstrap(task.name, len(means)).share(means, list(map(bool, responses)))}, verdicts)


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
