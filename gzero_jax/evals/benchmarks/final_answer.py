"""Grading by the final answer: AIME, and the user's own tests."""

import dataclasses
import functools
import importlib.metadata
import importlib.resources
import re
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any

from gzero_jax.evals import grading
from gzero_jax.evals.grading.extraction import declared_answer, last_boxed
from gzero_jax.evals.grading.rules import Grade, grade_aime, grade_answer, rule_for
from gzero_jax.evals.grading.spelling import undressed
from gzero_jax.evals.intervals import Bootstrap
from gzero_jax.evals.judges.cached import CachedJudge
from gzero_jax.evals.task import WHOLE_TEXT, Benchmark, Grades, Problem, Responses, Task
from gzero_jax.io.digest import digest
from gzero_jax.io.rows import Row

ANSWER_KEYS = ("answer", "expected")
DATA_SET_KEYS = ("answers", "ground_truth", "reward_model")
"""Where SQuAD and verl have their answers."""
_FOR_THE_JUDGE = """\
Grade a response to a question by the accepted answers. Do not answer the question yourself.

<question>
{}
</question>

<accepted_answers>
{}
</accepted_answers>

<response>
{}
</response>

A: The response settles on an accepted answer, in any wording.
B: It settles on another answer, on several, or on none.

Answer with one letter, A or B, and nothing else."""

_Rule = Callable[[Row, Sequence[str], str], Grade]


def by_final_answer(match: str) -> Benchmark:
    """A user's test with answers. Its grader is told from another release's by the text of the rules."""
    files = (file for file in importlib.resources.files(grading).iterdir() if file.name.endswith(".py"))
    rules = sorted(file.read_text("utf-8") for file in files), importlib.metadata.version("math-verify")
    return dataclasses.replace(
        BY_FINAL_ANSWER,
        grade=functools.partial(_grade_by, functools.partial(_by_rule, match)),
        check=lambda problem: _check_rule(problem, match),
        may_ask_a_judge=True,
        graded_by=digest((match, rules)),
    )


def grade_as_aime(task: Task, responses: Responses, _: CachedJudge | None) -> Grades:
    grades = _grade_by(_by_aimes_rule, task, responses, None)
    from_thinking = sum(_box_before_the_cut(row) is not None for rows in responses for row in rows)
    return dataclasses.replace(grades, notes={**grades.notes, **_if_any(boxes_from_thinking=from_thinking)})


def _by_rule(match: str, row: Row, accepted: Sequence[str], prompt: str) -> Grade:
    return grade_answer(row.text("response"), accepted, prompt, match)


def _by_aimes_rule(row: Row, accepted: Sequence[str], prompt: str) -> Grade:
    if accepted[1:] or not accepted[0].isdecimal():
        return _by_rule("auto", row, accepted, prompt)
    box = _box_before_the_cut(row)
    return grade_aime(row.text("response") if box is None else f"\\boxed{{{box}}}", accepted[0])


def _box_before_the_cut(row: Row) -> str | None:
    """The last box of finished thinking, if the answer after it was cut off before it declared a result.

    Published AIME figures count that box. It is the only part of any thinking that is ever graded.
    """
    answer = row.text("response").strip()
    if row.has("finish_reason"):
        was_cut_off = row.text("finish_reason") == "length"
    else:
        was_cut_off = "\n" in answer and not re.search(r"(?:[.!?*$]|\\[\])]|\n-?\d+)\Z", answer)
    if not was_cut_off or WHOLE_TEXT not in row.fields or declared_answer(answer) is not None:
        return None
    return last_boxed(row.text(WHOLE_TEXT))


def _grade_by(rule: _Rule, task: Task, responses: Responses, judge: CachedJudge | None) -> Grades:
    verdicts: list[list[dict[str, Any]]] = []
    undecided = []
    for problem, rows in zip(task.problems, responses, strict=True):
        accepted = accepted_answers(problem)
        verdicts.append([])
        for row in rows:
            answer, correct = rule(row, accepted, problem.prompt)
            verdicts[-1].append(
                verdict := {"prompt": problem.recorded_prompt, "answer": answer, "correct": bool(correct)}
            )
            if correct is None:
                question = _FOR_THE_JUDGE.format(problem.as_request, "\n".join(accepted), row.text("response"))
                undecided.append((verdict, question))
    chances = judge.chances_of_a([question for _, question in undecided]) if judge else [None] * len(undecided)
    for (verdict, _), chance in zip(undecided, chances, strict=True):
        verdict |= {"undecided": True} if chance is None else {"correct": chance > 0.5, "judged": True}

    def shares(*keys: str) -> list[float]:
        return [fmean(any(map(each.get, keys)) for each in rows) if rows else 0.0 for rows in verdicts]

    answered = list(map(bool, responses))
    notes: dict[str, Any] = _if_any(undecided=chances.count(None), judged=len(chances) - chances.count(None))
    if "undecided" in notes:
        notes["accuracy_with_undecided"] = 100 * sum(shares("correct", "undecided")) / sum(answered)
    if judge and "judged" in notes:
        notes |= judge.description
    accuracy = Bootstrap(task.name, len(answered)).share(shares("correct"), answered)
    return Grades({"accuracy": accuracy}, [each for rows in verdicts for each in rows], notes)


def _if_any(**counts: int) -> dict[str, int]:
    return {name: count for name, count in counts.items() if count}


def answer_fields(row: Row, columns: Sequence[str] | None = None) -> list[str]:
    """The fields that grading reads, to tell when they change. By default they are those of a user's own test."""
    return [str(row.fields.get(key)) for key in columns or (*ANSWER_KEYS, *filter(row.has, DATA_SET_KEYS))]


def accepted_answers(problem: Problem) -> list[str]:
    """The problem's answers. Of a worked solution, it is the result."""
    row = problem.row
    key = next(filter(row.has, (*ANSWER_KEYS, *DATA_SET_KEYS)), "answer")
    value = row.nested(key)
    while isinstance(value, dict):
        value = next((value[name] for name in ("ground_truth", "text", "aliases", "target") if name in value), None)
    values = value if isinstance(value, list) else [value]
    if row.from_sheet and key in ANSWER_KEYS and not (values and all(isinstance(each, str) for each in values)):
        values = [row.text(key)]  # The cell `[0, 1]` is an interval.
    if not all(isinstance(each, str | int | float) and each == each for each in values):
        raise row.wrong(key, "a text, a number, or a list of those")
    answers = [undressed(declared_answer(str(each)) or str(each)) for each in values]
    if not (answers and all(answers)):
        raise row.error(f"the field {key!r} is empty.")
    return answers


def _check_rule(problem: Problem, match: str) -> None:
    for answer in accepted_answers(problem):
        # Options do not keep a number from being compared as one.
        if match in ("math", "choice") and rule_for(answer, problem.prompt if match == "choice" else "") != match:
            raise problem.row.error(f"--eval_match={match} cannot compare the answer {answer[:60]!r}. Use auto.")


BY_FINAL_ANSWER = Benchmark(
    "your own test",
    source=None,
    grade=functools.partial(_grade_by, functools.partial(_by_rule, "auto")),
    check=accepted_answers,
    takes_many_responses=True,
)
