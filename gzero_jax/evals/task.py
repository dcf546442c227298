"""A task's problems, and how they are put to a model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from gzero_jax.evals.intervals import Score
from gzero_jax.rows import Row
from gzero_jax.text.formats import Turn

Kind = Literal["answer", "ifeval", "alpaca"]


class Problem(NamedTuple):
    number: int
    """Its place in the whole data, whatever subset is taken."""
    prompt: str
    row: Row


@dataclass(frozen=True)
class Task:
    name: str
    kind: Kind
    problems: Sequence[Problem]
    max_tokens: int
    system: str = ""
    samples: int = 1
    temperature: float = 0.0
    left_out: frozenset[str] = frozenset()
    """The prompts that `--eval_limit` did not take."""
    gamed: Sequence[Row] = ()
    """AlpacaEval's rows of answers that were made longer or shorter on purpose."""

    def turns(self, problem: Problem) -> list[Turn]:
        already_asked = self.kind == "answer" and "\\boxed" in problem.prompt
        system = [Turn("system", self.system)] if self.system and not already_asked else []
        return [*system, Turn("user", problem.prompt)]


@dataclass(frozen=True)
class Grades:
    scores: Mapping[str, Score]
    verdicts: Sequence[Mapping[str, Any]]
    """One for each response, to keep."""
    notes: Mapping[str, Any] = field(default_factory=dict)


Responses = Sequence[Sequence[Row]]
"""For each problem, its rows of {response}: none if it was not answered."""
