"""A benchmark's record, and a task: a benchmark with its problems loaded."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from gzero_jax.config import EvalConfig
from gzero_jax.evals.intervals import Score
from gzero_jax.evals.judges.cached import CachedJudge
from gzero_jax.io.rows import Row
from gzero_jax.policy import Tokens
from gzero_jax.text.turns import Turn, Turns, as_messages

Responses = Sequence[Sequence[Row]]
"""Each problem's rows of {response}. A problem that was not answered has none."""
UNFINISHED = "unfinished_thinking"
"""The field that marks a response as empty because the model never finished thinking."""
WHOLE_TEXT = "response_with_thinking"
"""The field with all that the model wrote. A grader's `response` has no thinking."""


class Problem(NamedTuple):
    number: int
    """Its place in the whole data set, whatever subset is taken."""
    turns: Turns
    row: Row
    token_ids: Tokens = ()
    """Its prompt, once that has been encoded for a model."""

    @property
    def prompt(self) -> str:
        """The user's last message."""
        return self.turns[-1].content

    @property
    def as_request(self) -> str:
        """What a judge is shown of it: all of its turns, if it has several."""
        if not self.turns[:-1]:
            return self.prompt
        return "\n\n".join(f"{role.capitalize()}: {content}" for role, content in self.turns)

    @property
    def recorded_prompt(self) -> str | list[dict[str, str]]:
        """The prompt as files of results spell it, so that `--responses` reads them back."""
        return as_messages(self.turns) if self.turns[:-1] else self.prompt


class Sampling(NamedTuple):
    max_tokens: int
    samples: int = 1
    temperature: float = 0.0


@dataclass(frozen=True)
class Grades:
    scores: Mapping[str, Score]
    verdicts: Sequence[Mapping[str, Any]]
    """One record for each response, which goes to `<task>_verdicts.jsonl`."""
    notes: Mapping[str, Any] = field(default_factory=dict)
    """More keys for the task's entry in the summary."""


@dataclass(frozen=True)
class Source:
    """Where a benchmark's rows come from."""

    repository: str
    """The data set's id on the hub."""
    size: int
    """How many problems it has."""
    columns: tuple[str, ...]
    """The fields that grading reads."""
    local_names: tuple[str, ...]
    """The names, without suffix, that its file may have in `--eval_data`."""
    file: str
    """The file of its rows in the repository."""
    recognises: Callable[[Row], bool] | None = None
    """Tells its rows from others. Without this, a lone file in `--eval_data` is told by its name."""


@dataclass(frozen=True)
class Benchmark:
    title: str
    source: Source | None
    """None for a user's own test."""
    grade: Callable[["Task", Responses, CachedJudge | None], Grades]
    check: Callable[[Problem], object]
    """Raises a `UserError` if a problem could not be graded. It runs before any weights are loaded."""
    system_prompt: Callable[[Problem], str] = lambda _: ""
    sampling: Callable[[EvalConfig], Sampling] = lambda config: Sampling(config.eval_max_tokens)
    prepare: Callable[["Task", Path | None], "Task"] = lambda task, _: task
    """Loads what grading needs besides the problems. It is given their local file, or None if they are the hub's."""
    needs_judge: bool = False
    may_ask_a_judge: bool = False
    """Whether a judge, if there is one, decides what its rules cannot."""
    calls_a_plugin: bool = False
    needs_base: bool = False
    """Whether it grades responses against those of the base model."""
    graded_by: str = ""
    """What tells its grader or rubric from another."""
    takes_many_responses: bool = False
    """Whether a problem may have several responses, which are averaged."""
    assumed_length: str = "other_eval_answer_tokens"
    """The key in `prices.toml` of its answers' mean length."""

    @property
    def takes_a_judge(self) -> bool:
        return self.needs_judge or self.may_ask_a_judge


@dataclass(frozen=True)
class Task:
    name: str
    benchmark: Benchmark
    problems: Sequence[Problem]
    sampling: Sampling
    left_out: Sequence[Problem] = ()
    """The problems that `--eval_limit` did not take."""
    seen: frozenset[int] = frozenset()
    """The numbers of the problems that are among the user's training questions, and so are scored apart."""
    extra_rows: Sequence[Row] = ()
    """What `Benchmark.prepare` loaded."""
    base_responses: Mapping[int, str] = field(default_factory=dict)
    """By problem number, where the benchmark `needs_base`. There are none while the base itself is graded."""
    seed: int = 0
    """For what grading draws at random."""
    prompted: Sequence[Problem] = ()
    """The problems again, encoded with their hints, if they have any. Only the base model is asked these."""

    def turns(self, problem: Problem, system_prompt: str = "") -> list[Turn]:
        """The conversation that the model is asked.

        The benchmark's system prompt follows the Solver's, and a problem's own replaces both.
        """
        system = "\n\n".join(filter(None, (system_prompt, self.benchmark.system_prompt(problem))))
        return [*([Turn("system", system)] if system and problem.turns[0].role != "system" else []), *problem.turns]
