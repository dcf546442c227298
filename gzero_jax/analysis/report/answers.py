"""Before and after: the base model's answers beside the trained Solver's."""

from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

from gzero_jax.evals.summary import PROMPTED
from gzero_jax.io.rows import Row
from gzero_jax.io.shared_path import SharedPath
from gzero_jax.plugin import SCORE
from gzero_jax.runs.folder import RunFolder

_MOST_LISTED = 200
_MOST_CHARACTERS = 4000
_PASS_MARK = 0.5


class Answer(NamedTuple):
    text: str
    grade: float | None
    """From 0 to 1. Where a problem has many answers, it is the mean of all."""
    was_cut_off: bool = False
    is_undecided: bool = False


class BeforeAndAfter(NamedTuple):
    prompt: str
    before: Answer
    after: Answer
    prompted: Answer | None = None
    """The base model's answer with the hint in its prompt."""

    @property
    def change(self) -> float:
        before, after = self.before.grade, self.after.grade
        return 0.0 if before is None or after is None else after - before

    @property
    def fails(self) -> bool:
        return self.after.grade is not None and self.after.grade < _PASS_MARK


class AnswerList(NamedTuple):
    title: str
    round: int
    listed: Sequence[BeforeAndAfter]
    """The changed verdicts come first, then the failures, and then the changed texts."""
    total: int
    better: int
    worse: int
    failing: int

    @classmethod
    def of(cls, title: str, number: int, rows: Sequence[BeforeAndAfter]) -> "AnswerList":
        ordered = sorted(rows, key=lambda row: (-abs(row.change), not row.fails, row.before.text == row.after.text))
        better, worse = sum(row.change > 0 for row in rows), sum(row.change < 0 for row in rows)
        return cls(title, number, ordered[:_MOST_LISTED], len(rows), better, worse, sum(row.fails for row in rows))


def answer_lists(folder: RunFolder, numbers: Sequence[int]) -> list[AnswerList]:
    """A list for each task of the last of these rounds that was evaluated; or else one for the monitor's probes."""
    for number in reversed(numbers):
        if summary := folder.evaluation_summary(number):
            rows = {task: list(_evaluated(folder, number, task)) for task in summary if task != "average"}
            return [AnswerList.of(task, number, each) for task, each in rows.items() if each]
    base = folder.watch_record(0) or {}
    for number in reversed(numbers):
        now = folder.watch_record(number) or {}
        if base.get("prompts") and now.get("key") == base["key"]:
            answers = ([Answer(_shortened(text), None) for text in each["answers"]] for each in (base, now))
            return [AnswerList.of("probes", number, list(map(BeforeAndAfter, base["prompts"], *answers)))]
    return []


def _evaluated(folder: RunFolder, number: int, task: str) -> Iterator[BeforeAndAfter]:
    before, after = (_graded_answers(folder.evaluation(each), task) for each in (0, number))
    prompted = _graded_answers(folder.evaluation(0) / PROMPTED, task)
    for prompt in filter(before.__contains__, after):
        # Of a problem's many answers, the two with the same random numbers whose verdicts differ most are shown.
        shown = max(
            zip(before[prompt], after[prompt], strict=False), key=lambda both: abs(BeforeAndAfter("", *both).change)
        )
        means = (_mean_grade(answers[prompt]) for answers in (before, after))
        base, trained = (answer._replace(grade=mean) for answer, mean in zip(shown, means, strict=True))
        yield BeforeAndAfter(_shortened(prompt), base, trained, *prompted.get(prompt, [])[:1])


def _graded_answers(folder: SharedPath, task: str) -> dict[str, list[Answer]]:
    responses, verdicts = ((folder / f"{task}_{kind}.jsonl").read_rows() for kind in ("responses", "verdicts"))
    answers: dict[str, list[Answer]] = {}
    if len(responses) == len(verdicts):  # Otherwise an evaluation is under way.
        for response, verdict in zip(responses, verdicts, strict=True):
            if verdict.has("seen_in_training"):  # It is in no score.
                continue
            was_cut_off = response.fields.get("finish_reason") == "length"
            answer = Answer(
                _shortened(response.text("response")), _grade_in(verdict.fields), was_cut_off, verdict.has("undecided")
            )
            answers.setdefault(_prompt_in(response), []).append(answer)
    return answers


def _grade_in(verdict: Mapping[str, Any]) -> float | None:
    if SCORE in verdict:  # The others may then be the user's own names.
        return verdict[SCORE]
    if "strict" in verdict:
        return float(all(verdict["strict"]))
    if verdict.get("preference") is not None:
        return verdict["preference"] - 1
    return next((float(verdict[key]) for key in ("correct", "wins") if verdict.get(key) is not None), None)


def _mean_grade(answers: Sequence[Answer]) -> float | None:
    grades = [answer.grade for answer in answers if answer.grade is not None]
    return fmean(grades) if grades else None


def _prompt_in(response: Row) -> str:
    prompt = response.fields["prompt"]
    return prompt if isinstance(prompt, str) else "\n\n".join(f"{turn['role']}: {turn['content']}" for turn in prompt)


def _shortened(text: str) -> str:
    """A long text's two ends, since a final answer stands at the last."""
    if len(text) <= _MOST_CHARACTERS:
        return text
    half = _MOST_CHARACTERS // 2
    return f"{text[:half]}\n[… {len(text) - 2 * half:,} characters are left out …]\n{text[-half:]}"
