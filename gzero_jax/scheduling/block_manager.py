"""Sequences, and what they hold: pages of the KV cache (vLLM's blocks), and perhaps a row of recurrent states.

Pages are handed out as a sequence grows, so memory and attention's work follow the tokens in use.
"""

import functools
import math
from array import array
from collections import Counter
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import numpy.typing as npt

from gzero_jax.policy import Request, Sample

PAGE_SIZE = 64
"""The tokens in a cache page."""
MAX_DECODE_STEPS = 32
"""The most decode steps in one dispatch. They draw their tokens on the device, and do not wait for the host."""
MAX_NEW_TOKENS = 128
"""The most tokens that one dispatch adds to a sequence, with its drafts."""
_STREAMED_TOKENS = 2
BASE_MODEL = -1
"""The adapter index of a token that takes none."""

# A hit counts half after so many more tokens.
_HIT_HALF_LIFE = 32


def common_prefix(a: npt.ArrayLike, b: npt.ArrayLike) -> int:
    """For how many of their first items two lists of tokens, or of pages, are equal."""
    a, b = np.asarray(a), np.asarray(b)
    return int(np.append(a[: len(b)] != b[: len(a)], True).argmax())


@dataclass(eq=False)
class Sequence:
    """A request that is being sampled."""

    request: Request
    adapter: int = BASE_MODEL
    in_background: bool = False
    answer: "array[int]" = field(default_factory=lambda: array("i"))
    logprobs: list[float] = field(default_factory=list)
    chars: int = 0
    """A lower bound on the length of the answer's text, kept where the request limits that."""
    page_table: list[int] = field(default_factory=list)
    prefix_tokens: int = 0
    """How many of its first tokens were in the cache when it was admitted, and so need no prefill."""
    state: int = 0
    """Its row of recurrent states, while it has pages. Its slot could not name one: that changes at every dispatch."""
    accepted_drafts: int = 0
    hit_rate: float = 0.25
    """The share of its recent tokens that a draft had right, whether or not a slot was free to check that."""

    def __post_init__(self) -> None:
        if self.request.paused and (so_far := self.request.paused.so_far):
            self.answer.extend(so_far.token_ids)
            self.logprobs += so_far.logprobs.tolist()
            self.accepted_drafts = so_far.accepted_drafts

    @functools.cached_property
    def key(self) -> np.ndarray:
        return self.request.key.entropy().generate_state(2)

    @functools.cached_property
    def prompt(self) -> np.ndarray:
        return np.array(self.request.prompt, np.int32)

    @property
    def num_cached(self) -> int:
        """The tokens whose keys and values are in the cache: all but the last, which is the next input."""
        return len(self.request.prompt) + len(self.answer) - 1

    @property
    def tokens_left(self) -> int:
        return self.request.max_tokens - len(self.answer)

    @property
    def room(self) -> int:
        """The tokens that the next dispatch may add, as far as its pages go."""
        most = _STREAMED_TOKENS if self.request.on_tokens else MAX_NEW_TOKENS
        return min(len(self.page_table) * PAGE_SIZE - self.num_cached, self.tokens_left, most)

    def pages_needed(self, new_tokens: int = MAX_DECODE_STEPS) -> int:
        """The pages that it lacks for the next dispatch."""
        length = self.num_cached + min(new_tokens, self.tokens_left)
        return max(0, math.ceil(length / PAGE_SIZE) - len(self.page_table))

    def count_hits(self, hits: float, tokens: int) -> None:
        self.hit_rate += (hits / tokens - self.hit_rate) * (1 - 0.5 ** (tokens / _HIT_HALF_LIFE))

    def as_sample(self, finish_reason: Literal["stop", "length", "abort"]) -> Sample:
        return Sample(tuple(self.answer), np.array(self.logprobs, np.float32), finish_reason, self.accepted_drafts)


class BlockManager:
    """Hands out one data shard's pages and states. Sequences may share a page, so each has a reference count."""

    def __init__(self, pages: int, states: int) -> None:
        self.is_recurrent = states > 0
        self.free_states = list(range(states))
        self.free_pages = list(range(pages - 1, 0, -1))  # Page 0 takes the writes of padding and idle slots.
        self._ref_counts: Counter[int] = Counter()

    def share(self, sequence: Sequence, pages: list[int]) -> None:
        sequence.page_table += pages
        self._ref_counts.update(pages)

    def allocate(self, sequence: Sequence, new_tokens: int = MAX_DECODE_STEPS) -> None:
        """Gives the sequence the pages that it needs for the next dispatch."""
        self.share(sequence, [self.free_pages.pop() for _ in range(sequence.pages_needed(new_tokens))])

    @property
    def lacks_a_state(self) -> bool:
        return self.is_recurrent and not self.free_states

    def give_state(self, sequence: Sequence) -> None:
        if self.is_recurrent:
            sequence.state = self.free_states.pop()

    def free(self, sequence: Sequence) -> None:
        self._ref_counts.subtract(sequence.page_table)
        self.free_pages += [page for page in sequence.page_table if not self._ref_counts[page]]
        sequence.page_table = []
        if self.is_recurrent:
            self.free_states.append(sequence.state)
