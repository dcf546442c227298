"""Continuous batching: which sequence holds which decode slot. A freed slot is refilled from the queue.

Sequences are served first come, first served, and those of the background after all others. They take pages as they
grow, and those with the same prompt share its pages. When a data shard runs out of pages, its last sequence is
preempted, and is prefilled again later, so any cache that fits the longest sequence is enough. In a recurrent model,
each also holds a state from when it is admitted.
"""

import math
from collections import deque
from typing import NamedTuple

from gzero_jax.scheduling.block_manager import MAX_NEW_TOKENS, PAGE_SIZE, BlockManager, Sequence
from gzero_jax.scheduling.config import SchedulerConfig
from gzero_jax.scheduling.drafts import Schedule, with_drafts


class Admission(NamedTuple):
    """The device work that each data shard's new sequences need: first prefill, and then copies."""

    prefills: list[list[Sequence]]
    tokens: list[int]
    """The tokens to prefill."""
    page_copies: list[list[tuple[int, int]]]
    """Pairs of source and destination."""
    state_copies: list[list[tuple[int, int]]]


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
        shards = self.shards
        admission = Admission([[] for _ in shards], [0] * len(shards), [[] for _ in shards], [[] for _ in shards])
        while waiting := self._foreground or self._background:
            index = self._find_shard(waiting[0], admission.tokens)
            if index is not None:
                self._admit(waiting.popleft(), index, admission)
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
        for shard, sequences, drafts in zip(self.shards, scheduled, schedule.drafts, strict=True):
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

    def _admit(self, sequence: Sequence, index: int, admission: Admission) -> None:
        shard = self.shards[index]
        sibling = shard.with_same_prompt(sequence)
        full_pages, rest = divmod(sequence.num_cached, PAGE_SIZE)
        shard.add(sequence)
        shard.block_manager.share(sequence, sibling.page_table[:full_pages] if sibling else [])
        shard.block_manager.allocate(sequence)
        shard.block_manager.give_state(sequence)
        if sibling and self.config.states:
            admission.state_copies[index].append((sibling.state, sequence.state))
        if sibling and rest:
            # The prompt's last page is only part full, and each sequence writes its own answer into it.
            admission.page_copies[index].append((sibling.page_table[full_pages], sequence.page_table[full_pages]))
        elif not sibling and sequence.num_cached:
            admission.prefills[index].append(sequence)
            admission.tokens[index] += sequence.num_cached

    def _find_shard(self, sequence: Sequence, used: list[int]) -> int | None:
        """The least busy shard with room for the sequence, where each already has `used` tokens to prefill."""
        config = self.config
        slots = config.background_slots if sequence.in_background else config.slots
        paid_for = math.ceil(max(used) / config.prefill_chunk) * config.prefill_chunk
        for index, shard in sorted(enumerate(self.shards), key=lambda entry: entry[1].ahead_of(sequence)):
            is_shared = shard.with_same_prompt(sequence) is not None
            shared_pages = sequence.num_cached // PAGE_SIZE if is_shared else 0
            tokens = 0 if is_shared else sequence.num_cached
            ahead = shard.ahead_of(sequence)
            fills_the_prefill = 0 < tokens <= paid_for - used[index] and ahead < 2 * slots
            # Some pages stay free for running sequences to grow into, or this one would be preempted at once.
            fits_the_cache = sequence.pages_needed() - shared_pages + ahead // 4 <= len(shard.block_manager.free_pages)
            if (ahead < slots or fills_the_prefill) and fits_the_cache and not shard.block_manager.lacks_a_state:
                return index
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
