"""AlpacaEval 2: each answer against the baseline's, before a judge."""

import contextlib
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from gzero_jax.digest import digest
from gzero_jax.errors import UserError
from gzero_jax.evals.intervals import Resamples
from gzero_jax.evals.length_control import LengthControl
from gzero_jax.evals.task import Grades, Problem, Responses, Task
from gzero_jax.files import exists, write_rows
from gzero_jax.hosts import Hosts
from gzero_jax.policy import Key
from gzero_jax.rows import Row, read_rows

_QUESTION = """\
Two assistants replied to the same request. Decide which reply the person who wrote the request would rather get. \
Judge how correct, useful and clear each one is. Their order and their length are no reason to prefer either.

<request>
{}
</request>

<reply_A>
{}
</reply_A>

<reply_B>
{}
</reply_B>

Which reply is better? Answer with one letter, A or B, and nothing else."""
_TIE = 1.5
_SAVE_SECONDS = 2.0


class Verdict(NamedTuple):
    first_wins: float | None
    """The chance that the first answer is the better one. None if the reply could not be read."""
    reply: str = ""


class Judge(Protocol):
    name: str

    def decide(self, questions: Sequence[str]) -> Iterator[dict[int, Verdict]]:
        """Yields verdicts as they come, by the question's index. One that got no reply at all is left out."""


def question(request: str, first: str, second: str) -> str:
    return _QUESTION.format(request, first, second)


class Bench:
    """A judge, and the file that keeps its verdicts so that none is asked for twice."""

    def __init__(self, judge: Judge, path: Path, hosts: Hosts, seed: int) -> None:
        self._judge, self._path, self._hosts, self._seed = judge, path, hosts, seed

    def preferences(self, answers: Sequence[tuple[Problem, str]]) -> list[float | None]:
        """From 1, where the baseline is better, to 2."""
        keys, questions, swaps = [], {}, []
        for problem, answer in answers:
            # By the problem and not the answer, so that every round meets the same order.
            swaps.append(Key(self._seed, 0, "judge", problem.number).entropy().generate_state(1)[0] % 2 == 1)
            both = problem.row.text("output"), answer
            text = question(problem.prompt, *both[:: -1 if swaps[-1] else 1])
            keys.append(key := digest((self._judge.name, text))[:32] if both[0] != both[1] else "")
            questions[key] = text
        questions.pop("", None)
        kept = self._ask(questions)
        chances = [kept.get(key, {}).get("first_wins") if key else 0.5 for key in keys]
        return [None if p is None else 1 + p if swap else 2 - p for p, swap in zip(chances, swaps, strict=True)]

    def _ask(self, questions: dict[str, str]) -> dict[str, dict[str, Any]]:
        path, hosts, name = self._path, self._hosts, self._judge.name
        kept = hosts.read(
            lambda: {row.text("key"): dict(row.fields) for row in read_rows(path)} if exists(path) else {}
        )
        if not (keys := [key for key in questions if key not in kept]):
            return kept
        saved_at = time.monotonic()
        with contextlib.ExitStack() as stack:
            stack.enter_context(hosts.deferring_signals())
            stack.callback(hosts.write, write_rows, path, kept.values())
            for verdicts in self._judge.decide([questions[key] for key in keys]):
                kept |= {keys[i]: {"key": keys[i], "judge": name, **each._asdict()} for i, each in verdicts.items()}
                if verdicts and time.monotonic() - saved_at > _SAVE_SECONDS:
                    hosts.write(write_rows, path, kept.values())
                    saved_at = time.monotonic()
        return kept


def is_judged(row: Row) -> bool:
    return "preference" in row.fields


def grade(task: Task, responses: Responses, bench: Bench | None) -> Grades:
    """A response that comes with its `preference` needs no judge."""
    answered = {index: (task.problems[index], rows[0]) for index, rows in enumerate(responses) if rows}
    preferences = {index: _given_preference(row) for index, (_, row) in answered.items() if is_judged(row)}
    if unjudged := [index for index in answered if index not in preferences]:
        if not bench:
            raise UserError("AlpacaEval needs a judge: set --judge_url or --judge_model.")
        answers = [(answered[index][0], answered[index][1].text("response")) for index in unjudged]
        preferences |= zip(unjudged, bench.preferences(answers), strict=True)

    verdicts = {index: _verdict(*both, preferences[index]) for index, both in answered.items()}
    counted = np.array([preferences.get(index) is not None for index in range(len(responses))])
    notes = {"unreadable": len(answered) - int(counted.sum()), "gamed_rows": len(task.gamed)}
    if not counted.any():
        return Grades({}, list(verdicts.values()), notes)

    def column(key: str) -> np.ndarray:
        return np.array([verdicts[index][key] or 0 for index in np.flatnonzero(counted).tolist()], float)

    wins, shorter_by = column("preference") - 1, column("baseline_chars") - column("model_chars")
    resamples, all_wins = Resamples(task.name, len(responses)), np.zeros(len(responses))
    all_wins[counted] = wins
    control = LengthControl.of(wins, shorter_by, column("instruction_difficulty"), task.gamed)
    scores = {
        "win_rate": resamples.share(all_wins, counted),
        "lc_win_rate": resamples.score(*control.win_rates(resamples.weights[:, counted]), counted),
    }
    return Grades(scores, list(verdicts.values()), notes | {"difficulty": bool(column("instruction_difficulty").any())})


def _given_preference(row: Row) -> float | None:
    if not row.has("preference"):
        return None
    if not 1 <= (preference := row.number("preference") or _TIE) <= 2:  # AlpacaEval once wrote 0 for a tie.
        raise row.wrong("preference", "between 1 and 2")
    return preference


def _verdict(problem: Problem, row: Row, preference: float | None) -> dict[str, Any]:
    """In the shape that `--responses` reads back."""
    with_difficulty = [each for each in (row, problem.row) if each.has("instruction_difficulty")]
    return {
        "prompt": problem.prompt,
        "preference": preference,
        "model_chars": row.number("model_chars") if row.has("model_chars") else len(row.text("response")),
        "baseline_chars": row.number("baseline_chars")
        if row.has("baseline_chars")
        else len(problem.row.text("output")),
        "instruction_difficulty": with_difficulty[0].number("instruction_difficulty") if with_difficulty else None,
    }
