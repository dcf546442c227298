"""What proposals start from: one request for all, or the user's questions or documents."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gzero_jax.config import GrpoConfig
from gzero_jax.policy import RngKey, Tokens
from gzero_jax.text.passages import Passage


@dataclass(frozen=True)
class Source:
    """The start of one proposal. The Proposer writes the parts that are empty."""

    prompt: Tokens
    """The Proposer's prompt, unless it has nothing to write."""
    question: str = ""
    hint: str = ""
    row: int | None = None
    """The place of its question or document among the user's, from 0."""
    passage: Passage | None = None
    """The part of that document, unless it is a whole row."""
    prompt_prefix: str = ""
    """What stands before the question when the Solver is trained on it."""


@dataclass(frozen=True)
class Material:
    """Sources are taken in an order that the seed fixes. Each round goes on where the last one ended."""

    sources: Sequence[Source]
    longest_prompt: int = 0
    """The most tokens in a source's prompt, if that is over `--max_prompt_tokens`."""
    guide: str = ""
    passages: Sequence[Passage] = ()
    """The guide or the passages, where those are the hints."""

    @property
    def hints(self) -> list[str]:
        return [self.guide] if self.guide else [each.titled_text for each in self.passages]

    @property
    def needs_proposer(self) -> bool:
        return any(source.prompt for source in self.sources)

    @property
    def has_questions(self) -> bool:
        return any(source.question for source in self.sources)

    def for_pool(self, count: int, seed: int, round: int) -> list[Source]:
        """A source for each of a pool's proposals; or all, for a count of 0. No question of the user's comes twice."""
        count = count or len(self.sources)
        if self.has_questions:
            count = min(count, len(self.sources))
        return _take(self.sources, RngKey(seed, 0, "sources/pool", 0), (round - 1) * count, count)

    def for_self_test(self, count: int, seed: int) -> list[Source]:
        return _take(self.sources, RngKey(seed, 0, "sources/self_test", 0), 0, min(count, len(self.sources)))

    def for_grpo(self, grpo: GrpoConfig, seed: int, round: int, step: int) -> list[Source]:
        """A source for each of a step's proposals. A group shares one, or its mean would be no fair baseline."""
        unfinished = [each for each in self.sources if each.prompt] if self.has_questions else self.sources
        start = ((round - 1) * grpo.challenger_steps + step) * grpo.challenger_batch_size
        groups = _take(unfinished, RngKey(seed, 0, "sources/grpo", 0), start, grpo.challenger_batch_size)
        return [source for source in groups for _ in range(grpo.challenger_group_size)]


def _take(sources: Sequence[Source], key: RngKey, start: int, count: int) -> list[Source]:
    order = np.random.default_rng(key.entropy()).permutation(len(sources))
    return [sources[index] for index in order.take(np.arange(start, start + count), mode="wrap")]
