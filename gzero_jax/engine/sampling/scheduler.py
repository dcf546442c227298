"""Continuous batching: which sequence holds which decode slot. Host code, with no JAX.

Sequences are served first come, first served. They take pages as they grow, and those with the same prompt share its
pages. When a data shard runs out of pages, its youngest sequence is preempted, and is prefilled again later.
"""

import itertools
import math
from collections import deque
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from gzero_jax.engine.sampling.batches import DecodeBatch, PrefillBatch
from gzero_jax.engine.sampling.block_manager import PAGE_SIZE, BlockManager, Sequence
from gzero_jax.policy import Request, Role


class Admission(NamedTuple):
    """The device work that new sequences need: chunks of prefill, in this order, and then copies of pages."""

    prefills: list[PrefillBatch]
    prefilled_tokens: int
    copies: list[np.ndarray]
    """Each holds [source, destination] for every data shard."""


class Shard:
    """One data shard's sequences and pages."""

    def __init__(self, pages: int) -> None:
        self.block_manager = BlockManager(pages)
        self.running: list[Sequence] = []
        """The prefilled sequences, oldest first. Those beyond the slots are ready to take the next free one."""

    def with_same_prompt(self, sequence: Sequence) -> Sequence | None:
        """A running sequence whose pages hold this one's prompt. One that was preempted shares nothing."""
        if sequence.answer:
            return None
        wanted = sequence.request.role, sequence.request.prompt
        return next((other for other in self.running if (other.request.role, other.request.prompt) == wanted), None)

    def remove(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self.block_manager.free(sequence)


class Scheduler:
    def __init__(
        self,
        queue: deque[Request],
        adapter_index: Mapping[Role, int],
        *,
        data_shards: int,
        pages: int,
        pages_per_sequence: int,
        batch_sizes: tuple[int, ...],
        prefill_chunk: int,
    ) -> None:
        self.shards = [Shard(pages) for _ in range(data_shards)]
        self._queue = queue
        self._waiting: deque[Sequence] = deque()
        self._adapter_index = adapter_index
        self._pages_per_sequence = pages_per_sequence
        self._batch_sizes = batch_sizes
        self._slots = batch_sizes[-1]
        self._prefill_chunk = prefill_chunk

    @property
    def unfinished(self) -> int:
        return len(self._queue) + len(self._waiting) + sum(len(shard.running) for shard in self.shards)

    def admit(self) -> Admission:
        """Takes on sequences for the free slots, and more as long as they fill the last chunk of prefill."""
        packs: list[list[Sequence]] = [[] for _ in self.shards]
        copies: list[list[tuple[int, int]]] = [[] for _ in self.shards]
        used = [0] * len(self.shards)
        while sequence := self._next_waiting():
            index = self._find_shard(sequence, used)
            if index is None:
                break
            shard = self.shards[index]
            sibling = shard.with_same_prompt(sequence)
            full_pages, rest = divmod(sequence.num_cached, PAGE_SIZE)
            shard.running.append(self._waiting.popleft())
            shard.block_manager.share(sequence, sibling.page_table[:full_pages] if sibling else [])
            shard.block_manager.allocate(sequence)
            if sibling and rest:
                # The prompt's last page is only part full, and each sequence writes its own answer into it.
                copies[index].append((sibling.page_table[full_pages], sequence.page_table[full_pages]))
            elif not sibling and sequence.num_cached:
                packs[index].append(sequence)
                used[index] += sequence.num_cached
        # A shard with nothing left to copy copies page 0 onto itself.
        waves = [np.array(wave, np.int32).T for wave in itertools.zip_longest(*copies, fillvalue=(0, 0))]
        return Admission(self._prefill_batches(packs, max(used)), sum(used), waves)

    def schedule(self) -> tuple[list[list[Sequence]], DecodeBatch]:
        """Each shard's sequences for the next dispatch, with pages for it, in the smallest batch that holds them."""
        scheduled = []
        for shard in self.shards:
            self._preempt_until_pages_suffice(shard)
            scheduled.append(shard.running[: self._slots])
            for sequence in scheduled[-1]:
                shard.block_manager.allocate(sequence)
        slots = min(size for size in self._batch_sizes if size >= max(map(len, scheduled)))
        batch = DecodeBatch.idle(len(scheduled), slots, self._pages_per_sequence)
        for index, sequences in enumerate(scheduled):
            batch.put(index, sequences, self._adapter_index)
        return scheduled, batch

    def fewest_running(self, running: int, batch_size: int) -> int:
        """The count of running slots under which a dispatch should return: to refill, or to shrink the batch."""
        if self.unfinished > running:
            return running - running // 16
        smaller = [size for size in self._batch_sizes if size < batch_size]
        return min(running, max(smaller, default=0) * len(self.shards) + 1)

    def _next_waiting(self) -> Sequence | None:
        if not self._waiting and self._queue:
            self._waiting.append(Sequence(self._queue.popleft()))
        return self._waiting[0] if self._waiting else None

    def _find_shard(self, sequence: Sequence, used: list[int]) -> int | None:
        """The least busy shard with room for the sequence, where each already has `used` tokens to prefill."""
        paid_for = math.ceil(max(used) / self._prefill_chunk) * self._prefill_chunk
        for index, shard in sorted(enumerate(self.shards), key=lambda entry: len(entry[1].running)):
            is_shared = shard.with_same_prompt(sequence) is not None
            shared_pages = sequence.num_cached // PAGE_SIZE if is_shared else 0
            tokens = 0 if is_shared else sequence.num_cached
            running = len(shard.running)
            has_slot = running < self._slots
            fills_the_prefill = 0 < tokens <= paid_for - used[index] and running < 2 * self._slots
            # Some pages stay free for running sequences to grow into, or this one would be preempted at once.
            fits_the_cache = sequence.pages_needed - shared_pages + running // 4 <= len(shard.block_manager.free_pages)
            if (has_slot or fills_the_prefill) and fits_the_cache:
                return index
        return None

    def _preempt_until_pages_suffice(self, shard: Shard) -> None:
        while sum(each.pages_needed for each in shard.running[: self._slots]) > len(shard.block_manager.free_pages):
            youngest = shard.running[-1]
            shard.remove(youngest)
            self._waiting.appendleft(youngest)

    def _prefill_batches(self, packs: list[list[Sequence]], most_tokens: int) -> list[PrefillBatch]:
        """Lays each shard's sequences end to end, and cuts them into chunks."""
        chunk = self._prefill_chunk
        batches = [
            PrefillBatch.padding(len(packs), chunk, self._pages_per_sequence) for _ in range(0, most_tokens, chunk)
        ]
        for shard, sequences in enumerate(packs):
            laid = 0
            for sequence in sequences:
                left = range(sequence.num_cached)
                while left:
                    index, start = divmod(laid, chunk)
                    piece, left = left[: chunk - start], left[chunk - start :]
                    batches[index].put(shard, start, sequence, piece, self._adapter_index)
                    laid += len(piece)
        return batches
