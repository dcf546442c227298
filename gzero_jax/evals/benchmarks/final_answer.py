"""Grading by the final answer: AIME, and the user's own tests."""

import dataclasses
import re
from collections.abc import Callable
from statistics import fmean

from gzero_jax.evals.grading.comparison import Grade, grade_aime, grade_answer
from gzero_jax.evals.grading.extraction import last_boxed, stated_answer
from gzero_jax.evals.grading.spelling import undressed
from gzero_jax.evals.intervals import Bootstrap
from gzero_jax.evals.judges.pairwise import PairwiseJudge
from gzero_jax.evals.task import WHOLE_TEXT, Benchmark, Grades, Problem, Responses, Task
from gzero_jax.io.rows import Row

ANSWER_KEYS = ("answer", "expected")


def grade(task: Task, responses: Responses, _: PairwiseJudge | None) -> Grades:
    return _grade_by(_by_final_answer, task, responses)


def grade_as_aime(task: Task, responses: Responses, _: PairwiseJudge | None) -> Grades:
    grades = _grade_by(_by_aimes_rule, task, responses)
    from_thinking = sum(_box_before_the_cut(row) is not None for rows in responses for row in rows)
    return dataclasses.replace(grades, notes={**grades.notes, **_if_any(boxes_from_thinking=from_thinking)})


def _by_final_answer(row: Row, expected: str, question: str) -> Grade:
    return grade_answer(row.text("response"), expected, question)


def _by_aimes_rule(row: Row, expected: str, question: str) -> Grade:
    if not expected.isdecimal():
        return _by_final_answer(row, expected, question)
    box = _box_before_the_cut(row)
    return grade_aime(row.text("response") if box is None else f"\\boxed{{{box}}}", expected)


def _box_before_the_cut(row: Row) -> str | None:
    """The last box of finished thinking, if the answer after it was cut off before it declared a result.

    Published AIME figures count that box. It is the only part of any thinking that is ever graded.
    """
    answer = row.text("response").strip()
    if row.has("finish_reason"):
        was_cut_off = row.text("finish_reason") == "length"
    else:
        was_cut_off = "\n" in answer and not re.search(r"(?:[.!?*$]|\\[\])]|\n-?\d+)\Z", answer)
    if not was_cut_off or WHOLE_TEXT not in row.fields or stated_answer(answer) is not None:
        return None
    return last_boxed(row.text(WHOLE_TEXT))


def _grade_by(rule: Callable[[Row, str, str], Grade], task: Task, responses: Responses) -> Grades:
    verdicts = []
    shares = []
    timed_out = 0
    for problem, rows in zip(task.problems, responses, strict=True):
        expected = expected_answer(problem)
        grades = [rule(row, expected, problem.prompt) for row in rows]
        verdicts += [{"prompt": problem.recorded_prompt, "answer": g.answer, "correct": g.correct} for g in grades]
        shares.append(fmean(each.correct for each in grades) if rows else 0.0)
        timed_out += sum(each.timed_out for each in grades)
    accuracy = Bootstrap(task.name, len(shares)).share(shares, list(map(bool, responses)))
    return Grades({"accuracy": accuracy}, verdicts, _if_any(timed_out=timed_out))


def _if_any(**counts: int) -> dict[str, int]:
    return {name: count for name, count in counts.items() if count}


def expected_answer(problem: Problem) -> str:
    """The problem's answer. Of a worked solution, it is the result."""
    row = problem.row
    if row.has("expected"):
        row = row.with_defaults(answer=row.fields["expected"])
    value = row.fields.get("answer")
    if isinstance(value, bool):
        return str(value)
    text = str(row.number("answer")) if isinstance(value, int | float) else row.text("answer")
    answer = undressed(stated_answer(text) or text)
    if not answer:
        raise row.error("the field 'answer' is empty.")
    return answer


BY_FINAL_ANSWER = Benchmark("your own test", source=None, grade=grade, check=expected_answer, takes_many_responses=True)
