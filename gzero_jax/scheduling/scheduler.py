"""Continuous batching: which sequence holds which decode slot. A freed slot is refilled from the queue.

Sequences are served first come, first served, and those of the background after all others. They take pages as they
grow, and those whose prompts begin alike share the pages of that prefix. When a data shard runs out of pages, its last
sequence is preempted, and is prefilled again later, so any cache that fits the longest sequence is enough. In a
recurrent model, each also holds a state from when it is admitted.
"""

import itertools
import math
from collections import deque
from typing import Any, NamedTuple

from gzero_jax.scheduling.block_manager import MAX_NEW_TOKENS, PAGE_SIZE, BlockManager, Sequence, common_prefix
from gzero_jax.scheduling.config import SchedulerConfig
from gzero_jax.scheduling.drafts import Schedule, with_drafts

# Requests that begin alike come one after the other, so a prefix is looked for only in the last few sequences.
_PREFIX_SOURCES = 8


class Admission(NamedTuple):
    """The device work that each data shard's new sequences need, in this order. A copy is (source, destination)."""

    prefix_copies: list[list[tuple[int, int]]]
    """The pages on which a shared prefix ends."""
    prefills: list[list[Sequence]]
    tokens: list[int]
    """The tokens to prefill."""
    page_copies: list[list[tuple[int, int]]]
    """The pages on which a shared prompt ends."""
    state_copies: list[list[tuple[int, int]]]
    admitted: set[Sequence]

    @classmethod
    def empty(cls, shards: int) -> "Admission":
        def lists() -> list[list[Any]]:
            return [[] for _ in range(shards)]

        return cls(lists(), lists(), [0] * shards, lists(), lists(), set())


class Prefix(NamedTuple):
    """The first tokens of a sequence that another holds in the cache."""

    tokens: int = 0
    source: Sequence | None = None


class Shard:
    """One data shard's sequences and pages."""

    def __init__(self, pages: int, states: int) -> None:
        self.block_manager = BlockManager(pages, states)
        self.running: list[Sequence] = []
        """The prefilled sequences, in the order in which they get slots. The rest are ready to take a free one."""
        self.foreground = 0
        """How many of them are not in the background."""

    def ahead_of(self, sequence: Sequence) -> int:
        """How many running sequences would get a slot before this one."""
        return len(self.running) if sequence.in_background else self.foreground

    def with_same_prompt(self, sequence: Sequence) -> Sequence | None:
        """A running sequence that holds this one's prompt. One that was preempted shares nothing.

        A recurrent state is that of the prompt only until its sequence begins to answer.
        """
        if sequence.answer:
            return None
        prompt, adapter = sequence.request.prompt, sequence.adapter
        alike = (each for each in self.running if each.adapter == adapter and each.request.prompt == prompt)
        return next((each for each in alike if not (self.block_manager.is_recurrent and each.answer)), None)

    def cached_prefix(self, sequence: Sequence, unwritten: set[Sequence]) -> Prefix:
        """The longest beginning of a sequence that a running one holds, if that is all of it or at least a page.

        The `unwritten` have yet to be prefilled, so their pages can be shared, but not copied beforehand.
        """
        if sibling := self.with_same_prompt(sequence):
            return Prefix(sequence.num_cached, sibling)
        if self.block_manager.is_recurrent:  # No state is kept of the middle of a prompt.
            return Prefix()
        first_page, longest = sequence.request.prompt[:PAGE_SIZE], Prefix()
        alike = (each for each in reversed(self.running) if each.request.prompt[:PAGE_SIZE] == first_page)
        for source in itertools.islice((each for each in alike if each.adapter == sequence.adapter), _PREFIX_SOURCES):
            tokens = common_prefix(source.prompt[:-1], sequence.prompt[: sequence.num_cached - 1])
            tokens -= tokens % PAGE_SIZE if source in unwritten else 0
            if tokens >= PAGE_SIZE and tokens > longest.tokens:
                longest = Prefix(tokens, source)
        return longest

    def add(self, sequence: Sequence) -> None:
        self.running.insert(self.ahead_of(sequence), sequence)
        self.foreground += not sequence.in_background

    def remove(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self.foreground -= not sequence.in_background
        self.block_manager.free(sequence)


class Scheduler:
    def __init__(self, config: SchedulerConfig) -> None:
        self.config = config
        self.shards = [Shard(config.pages, config.states) for _ in range(config.data_shards)]
        self._foreground: deque[Sequence] = deque()
        self._background: deque[Sequence] = deque()

    @property
    def unfinished(self) -> int:
        return len(self._foreground) + len(self._background) + sum(len(shard.running) for shard in self.shards)

    def add(self, sequence: Sequence) -> None:
        self._waiting_like(sequence).append(sequence)

    def in_background(self) -> list[Sequence]:
        """The unfinished sequences of the background, oldest first."""
        return [*(each for shard in self.shards for each in shard.running[shard.foreground :]), *self._background]

    def admit(self) -> Admission:
        """Takes on sequences for the free slots, and more as long as they fill the last chunk of prefill."""
        admission = Admission.empty(len(self.shards))
        while waiting := self._foreground or self._background:
            if place := self._find_shard(waiting[0], admission):
                self._admit(waiting.popleft(), *place, admission)
            elif waiting is self._background or not self._preempt_background(admission):
                break
        return admission

    def schedule(self) -> Schedule:
        """Each shard's sequences for the next dispatch, with pages for it."""
        config = self.config
        scheduled = []
        for shard in self.shards:
            blocks = shard.block_manager
            slots = config.slots if shard.foreground > config.background_slots else config.background_slots
            growing = [each for each in shard.running[:slots] if each.pages_needed()]
            while sum(each.pages_needed() for each in growing) > len(blocks.free_pages):
                self._preempt(shard)
                growing = [each for each in growing if each.page_table]
            for sequence in growing:
                blocks.allocate(sequence)
            scheduled.append(shard.running[:slots])
        schedule = with_drafts(scheduled, config)
        for shard, sequences, drafts in zip(self.shards, schedule.sequences, schedule.drafts, strict=True):
            blocks = shard.block_manager
            for sequence, count in zip(sequences, drafts, strict=True):
                # Drafts get further with more pages, but must not take those that another sequence is about to need.
                if count and sequence.pages_needed(MAX_NEW_TOKENS) + len(sequences) <= len(blocks.free_pages):
                    blocks.allocate(sequence, MAX_NEW_TOKENS)
        return schedule

    def fewest_running(self, schedule: Schedule) -> int:
        """The count of running sequences under which a dispatch should return: to refill, or to shrink the batch."""
        running = sum(map(len, schedule.sequences))
        if self.unfinished > running:
            return running - running // 16
        smaller = [size for size in self.config.batch_sizes if size < max(map(len, schedule.sequences))]
        return min(running, max(smaller, default=0) * len(self.shards) + 1)

    def _admit(self, sequence: Sequence, index: int, prefix: Prefix, admission: Admission) -> None:
        shard, (tokens, source) = self.shards[index], prefix
        full_pages, rest = divmod(tokens, PAGE_SIZE)
        needs_prefill = tokens < sequence.num_cached
        sequence.prefix_tokens = tokens
        admission.admitted.add(sequence)
        shard.add(sequence)
        shard.block_manager.share(sequence, source.page_table[:full_pages] if source else [])
        shard.block_manager.allocate(sequence)
        shard.block_manager.give_state(sequence)
        if source and self.config.states:
            admission.state_copies[index].append((source.state, sequence.state))
        if source and rest:
            # The last page is shared only in part, and each sequence writes its own tokens into the remainder.
            copies = admission.prefix_copies if needs_prefill else admission.page_copies
            copies[index].append((source.page_table[full_pages], sequence.page_table[full_pages]))
        if needs_prefill:
            admission.prefills[index].append(sequence)
            admission.tokens[index] += sequence.num_cached - tokens

    def _find_shard(self, sequence: Sequence, admission: Admission) -> tuple[int, Prefix] | None:
        """The least busy shard with room for the sequence, and what that shard has of it in its cache."""
        config, used = self.config, admission.tokens
        slots = config.background_slots if sequence.in_background else config.slots
        paid_for = math.ceil(max(used) / config.prefill_chunk) * config.prefill_chunk
        for index, shard in sorted(enumerate(self.shards), key=lambda entry: entry[1].ahead_of(sequence)):
            prefix, ahead = shard.cached_prefix(sequence, admission.admitted), shard.ahead_of(sequence)
            fills_the_prefill = 0 < sequence.num_cached - prefix.tokens <= paid_for - used[index] and ahead < 2 * slots
            # Some pages stay free for running sequences to grow into, or this one would be preempted at once.
            pages = sequence.pages_needed() - prefix.tokens // PAGE_SIZE + ahead // 4
            fits_the_cache = pages <= len(shard.block_manager.free_pages)
            if (ahead < slots or fills_the_prefill) and fits_the_cache and not shard.block_manager.lacks_a_state:
                return index, prefix
        return None

    def _preempt_background(self, admission: Admission) -> bool:
        """Frees pages where the foreground has a slot to fill. Returns whether the background held any there."""
        for shard, pages, states in zip(self.shards, admission.page_copies, admission.state_copies, strict=True):
            if shard.foreground < min(self.config.slots, len(shard.running)):
                last = shard.running[-1]
                if any(source in last.page_table for source, _ in pages) or last.state in dict(states):
                    continue  # Prefill would overwrite what is yet to be copied.
                self._preempt(shard)
                return True
        return False

    def _preempt(self, shard: Shard) -> None:
        last = shard.running[-1]
        shard.remove(last)
        self._waiting_like(last).appendleft(last)

    def _waiting_like(self, sequence: Sequence) -> deque[Sequence]:
        return self._background if sequence.in_background else self._foreground
