"""A benchmark's record, and a task: a benchmark with its problems loaded."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from gzero_jax.config import EvalConfig
from gzero_jax.evals.intervals import Score
from gzero_jax.evals.judges.pairwise import PairwiseJudge
from gzero_jax.io.rows import Row
from gzero_jax.text.formats import Turn

Responses = Sequence[Sequence[Row]]
"""Each problem's rows of {response}. A problem that was not answered has none."""


class Problem(NamedTuple):
    number: int
    """Its place in the whole data set, whatever subset is taken."""
    prompt: str
    row: Row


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
    file: str | None = None
    """The file to read from the repository. None takes the split `train`."""
    recognises: Callable[[Row], bool] | None = None
    """Tells its rows from others. Without this, a lone file in `--eval_data` is told by its name."""


@dataclass(frozen=True)
class Benchmark:
    title: str
    source: Source | None
    """None for a user's own test."""
    grade: Callable[["Task", Responses, PairwiseJudge | None], Grades]
    check: Callable[[Problem], object]
    """Raises a `UserError` if a problem could not be graded. It runs before any weights are loaded."""
    system_prompt: Callable[[Problem], str] = lambda _: ""
    sampling: Callable[[EvalConfig], Sampling] = lambda config: Sampling(config.eval_max_tokens)
    prepare: Callable[["Task", Path | None], "Task"] = lambda task, _: task
    """Loads what grading needs besides the problems. It is given their local file, or None if they are the hub's."""
    needs_judge: bool = False
    takes_many_responses: bool = False
    """Whether a problem may have several responses, which are averaged."""
    assumed_length: str = "other_eval_answer_tokens"
    """The key in `prices.toml` of its answers' mean length."""


@dataclass(frozen=True)
class Task:
    name: str
    benchmark: Benchmark
    problems: Sequence[Problem]
    sampling: Sampling
    left_out: frozenset[str] = frozenset()
    """The prompts that `--eval_limit` did not take."""
    extra_rows: Sequence[Row] = ()
    """What `Benchmark.prepare` loaded."""

    def turns(self, problem: Problem) -> list[Turn]:
        system = self.benchmark.system_prompt(problem)
        return [*([Turn("system", system)] if system else []), Turn("user", problem.prompt)]
