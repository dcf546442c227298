"""The tokens that a stage uses. Cached results count as new ones do, so a restart changes nothing."""

import itertools
import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from gzero_jax.io.progress import TokenKind
from gzero_jax.policy import Request, Role, Sample, SequenceGroup, Tokens

Kind = Literal["sampled", "scored", "trained"]
Lengths = Sequence[int] | np.ndarray
_SHORTEST_SHARED = 64
"""The sampler shares no prefix of less than a page."""


@dataclass(frozen=True)
class Batch:
    """One role's part in one call of a policy. `prompts` and `answers` are lengths, one of each per answer."""

    kind: Kind
    role: str
    prompts: Lengths
    answers: Lengths
    prompt_tokens: int
    """The prompt tokens that are computed: a long prefix once, and none's last, which counts with the answer."""
    overlaps: bool = False
    """Whether each of these samples began as soon as one of the batch before had ended."""
    after: Lengths | None = None
    """For each sample, the one whose end queued it, counted through all batches of the call; or -1."""
    accepted_drafts: Lengths | None = None
    in_background: bool = False
    """Whether these were queued early, to be sampled in the idle slots of the stages before theirs."""


@dataclass
class TokenUsage:
    tokens: Counter[TokenKind] = field(default_factory=Counter)
    batches: list[Batch] = field(default_factory=list)

    def add(self, kind: Kind, role: Role, groups: Sequence[SequenceGroup], **details: Any) -> None:
        if not groups:
            return
        prompts = [len(group.prompt) for group in groups for _ in group.answers]
        answers = [len(answer) for group in groups for answer in group.answers]
        distinct = _computed_tokens({group.prompt for group in groups})
        self.batches.append(Batch(kind, role.value, prompts, answers, distinct, **details))
        self.tokens += Counter[TokenKind]({"prefilled": distinct if kind == "sampled" else 0, kind: sum(answers)})

    def add_call(
        self, queued: Mapping[Request, Request | None], ended: Mapping[Request, Sample], background: bool
    ) -> None:
        """Adds one call's samples. `queued` has its requests in their order, each with the one that it followed."""
        first = [request for request, earlier in queued.items() if not earlier]
        # Which sample ends first varies from try to try, so those that followed are put in the order of their keys.
        later = sorted((request for request, earlier in queued.items() if earlier), key=lambda request: request.key)
        by_role = {role: [each for each in first + later if each.role is role and each in ended] for role in Role}
        places = {request: place for place, request in enumerate(itertools.chain(*by_role.values()))}
        for role, requests in by_role.items():
            self.add(
                "sampled",
                role,
                [SequenceGroup(request.prompt, (ended[request].token_ids,)) for request in requests],
                overlaps=bool(requests) and places[requests[0]] > 0,
                after=[places[earlier] if (earlier := queued[request]) else -1 for request in requests],
                accepted_drafts=[ended[request].accepted_drafts for request in requests],
                in_background=background,
            )

    def lengths(self) -> list[tuple[int, int]]:
        """Of each prompt and its answer."""
        return [both for batch in self.batches for both in zip(batch.prompts, batch.answers, strict=True)]

    def as_json(self) -> dict[str, Any]:
        batches = [{key: value for key, value in vars(each).items() if value is not None} for each in self.batches]
        return {"tokens": dict(self.tokens), "batches": batches}

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> "TokenUsage":
        return cls(Counter(fields["tokens"]), [Batch(**batch) for batch in fields["batches"]])


def _computed_tokens(prompts: Iterable[Tokens]) -> int:
    total = 0
    for before, prompt in itertools.pairwise([(), *sorted(prompts)]):
        shared = len(os.path.commonprefix([before[:-1], prompt[:-1]]))  # noqa: RUF071  (these are no paths)
        total += len(prompt) - 1 - shared * (shared >= _SHORTEST_SHARED)
    return total
