"""The tokens that a stage uses. Cached results count as new ones do, so a restart changes nothing."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from gzero_jax.io.progress import TokenKind
from gzero_jax.policy import Role, SequenceGroup

Kind = Literal["sampled", "scored", "trained"]
Lengths = Sequence[int] | np.ndarray


@dataclass(frozen=True)
class Batch:
    """One role's part in one call of a policy. `prompts` and `answers` are lengths, one of each per answer."""

    kind: Kind
    role: str
    prompts: Lengths
    answers: Lengths
    prompt_tokens: int
    """The prompt tokens that are computed: each distinct prompt once, less its last, which counts with the answer."""
    overlaps: bool = False
    """Whether each of these samples began as soon as one of the batch before had ended."""


@dataclass
class TokenUsage:
    tokens: Counter[TokenKind] = field(default_factory=Counter)
    batches: list[Batch] = field(default_factory=list)

    def add(self, kind: Kind, role: Role, groups: Sequence[SequenceGroup], overlaps: bool = False) -> None:
        if not groups:
            return
        lengths = sorted((len(group.prompt), len(answer)) for group in groups for answer in group.answers)
        prompts, answers = map(list, zip(*lengths, strict=True))
        distinct = sum(len(prompt) - 1 for prompt in {group.prompt for group in groups})
        self.batches.append(Batch(kind, role.value, prompts, answers, distinct, overlaps))
        self.tokens += Counter[TokenKind]({"prefilled": distinct if kind == "sampled" else 0, kind: sum(answers)})

    def as_json(self) -> dict[str, Any]:
        return {"tokens": dict(self.tokens), "batches": list(map(vars, self.batches))}

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> "TokenUsage":
        return cls(Counter(fields["tokens"]), [Batch(**batch) for batch in fields.get("batches", ())])
