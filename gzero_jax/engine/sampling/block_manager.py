"""Sequences, and the pages of the KV cache (vLLM's blocks) that they hold. Host code, with no JAX."""

import math
from collections import Counter
from dataclasses import dataclass, field

from gzero_jax.policy import Request

PAGE_SIZE = 64
"""The tokens in a cache page."""
MAX_DECODE_STEPS = 32
"""The most decode steps in one dispatch."""


@dataclass(eq=False)
class Sequence:
    """A request that is being sampled."""

    request: Request
    answer: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    page_table: list[int] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.key = self.request.key.entropy().generate_state(2)

    @property
    def num_cached(self) -> int:
        """The tokens whose keys and values are in the cache: all but the last, which is the next input."""
        return len(self.request.prompt) + len(self.answer) - 1

    @property
    def tokens_left(self) -> int:
        return self.request.max_tokens - len(self.answer)

    @property
    def pages_needed(self) -> int:
        """The pages that it lacks for the next dispatch."""
        length = self.num_cached + min(MAX_DECODE_STEPS, self.tokens_left)
        return math.ceil(length / PAGE_SIZE) - len(self.page_table)


class BlockManager:
    """Hands out one data shard's pages. Sequences may share a page, so each has a reference count."""

    def __init__(self, pages: int) -> None:
        self.free_pages = list(range(pages - 1, 0, -1))  # Page 0 takes the writes of padding and idle slots.
        self._ref_counts: Counter[int] = Counter()

    def share(self, sequence: Sequence, pages: list[int]) -> None:
        sequence.page_table += pages
        self._ref_counts.update(pages)

    def allocate(self, sequence: Sequence) -> None:
        """Gives the sequence the pages that it needs for the next dispatch."""
        self.share(sequence, [self.free_pages.pop() for _ in range(sequence.pages_needed)])

    def free(self, sequence: Sequence) -> None:
        self._ref_counts.subtract(sequence.page_table)
        self.free_pages += [page for page in sequence.page_table if not self._ref_counts[page]]
        sequence.page_table = []
