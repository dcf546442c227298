"""Grading by the final answer: AIME, and the user's own tests."""

import re
from statistics import fmean

from gzero_jax.evals.intervals import Bootstrap
from gzero_jax.evals.judges.pairwise import PairwiseJudge
from gzero_jax.evals.task import Benchmark, Grades, Problem, Responses, Task

ANSWER_KEYS = ("answer", "expected")

_BRACES = re.compile(r"\\(?:boxed|fbox)\s*\{|[{}]")
_INTEGER = re.compile(r"(?:(?<![\w)}\]])-)?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)")
_DRESSING = re.compile(r"\\(?:text|math)[a-z]*|\\[,;!: ]|\^\s*\{?\\circ|\\?[$%]|[{}*°]")
_WHOLE_NUMBER = re.compile(r"\(?(-?)0*(\d+?)(?:\.0*)?\)?(?:\s+[a-z][a-z ]*)?")


def grade(task: Task, responses: Responses, _: PairwiseJudge | None) -> Grades:
    verdicts = []
    shares = []
    for problem, rows in zip(task.problems, responses, strict=True):
        expected = expected_answer(problem)
        found = [final_answer(row.text("response"), is_number=expected.lstrip("-").isdecimal()) for row in rows]
        verdicts += [{"prompt": problem.prompt, "answer": each, "correct": each == expected} for each in found]
        shares.append(fmean(each == expected for each in found) if rows else 0.0)
    accuracy = Bootstrap(task.name, len(shares)).share(shares, list(map(bool, responses)))
    return Grades({"accuracy": accuracy}, verdicts)


def expected_answer(problem: Problem) -> str:
    row = problem.row
    if row.has("expected"):
        row = row.with_defaults(answer=row.fields["expected"])
    text = str(row.number("answer")) if type(row.fields.get("answer")) in (int, float) else row.text("answer")
    answer = _plain(last_boxed(text) or text)
    if not answer:
        raise row.error("the field 'answer' is empty.")
    return answer


def final_answer(response: str, is_number: bool) -> str | None:
    """The last boxed answer. Without one, the last integer; or for a text, the last line after any `answer:`."""
    if (boxed := last_boxed(response)) is not None:
        return _plain(boxed.rpartition("=")[2] if is_number else boxed)
    if is_number:
        integers = _INTEGER.findall(response)
        return _plain(integers[-1]) if integers else None
    last_line = response.strip().rpartition("\n")[2]
    return _plain(re.split(r"(?i)answer\**(?: is:?|:)", last_line)[-1]) or None


def last_boxed(text: str) -> str | None:
    """The contents of the last box that is closed and not empty. An answer that was cut off may end inside one."""
    found = None
    opened = []
    for brace in _BRACES.finditer(text):
        if brace[0] != "}":
            opened.append(brace)
        elif opened:
            start = opened.pop()
            if start[0] != "{" and brace.start() > start.end():
                found = slice(start.end(), brace.start())
    return None if found is None else text[found]


def _plain(answer: str) -> str:
    """One spelling for answers that differ only in LaTeX dressing, case, separators or leading zeros."""
    answer = re.sub(r"\\[dt]frac", r"\\frac", answer).replace("}{", "}/{")
    answer = " ".join(_DRESSING.sub("", answer).casefold().split()).rstrip(".")
    number = _WHOLE_NUMBER.fullmatch(re.sub(r"(?<=\d),(?=\d{3}(?!\d))", "", answer)) if len(answer) < 100 else None
    return number[1] + number[2] if number else answer


BY_FINAL_ANSWER = Benchmark("your own test", source=None, grade=grade, check=expected_answer, takes_many_responses=True)
