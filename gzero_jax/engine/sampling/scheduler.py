"""Continuous batching: which sequence holds which decode slot. Host code, with no JAX.

Sequences are served first come, first served. They take pages as they grow, and those with the same prompt share its
pages. When a data shard runs out of pages, its youngest sequence is preempted, and is prefilled again later.
"""

import itertools
from collections import Counter, deque
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from gzero_jax.engine.sampling.block_manager import PAGE_SIZE, BlockManager, Sequence
from gzero_jax.policy import Request, Role

_BASE_MODEL = -1


class PrefillBatch(NamedTuple):
    """Packed prompts. `slot_mapping` is each token's place in the cache: page × `PAGE_SIZE` + offset."""

    tokens_BT: Any
    positions_BT: Any
    visible_until_BT: Any
    slot_mapping_BT: Any
    adapter_BT: Any


class DecodeBatch(NamedTuple):
    """Each slot's next input token, and all else that decoding needs to know of it. Idle slots are zero."""

    tokens_BS: Any
    positions_BS: Any
    tokens_left_BS: Any
    shared_BS: Any
    """How many of the slot's first pages are the prefix that most slots of its shard have in common."""
    adapter_BS: Any
    temperature_BS: Any
    keys_BS2: Any
    pages_BSN: Any


class Admission(NamedTuple):
    """The device work that new sequences need: one prefill, and then copies of pages."""

    prefill: PrefillBatch | None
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
        prefill_lengths: tuple[int, ...],
    ) -> None:
        self.shards = [Shard(pages) for _ in range(data_shards)]
        self._queue = queue
        self._waiting: deque[Sequence] = deque()
        self._adapter_index = adapter_index
        self._pages_per_sequence = pages_per_sequence
        self._batch_sizes = batch_sizes
        self._slots = batch_sizes[-1]
        self._prefill_lengths = prefill_lengths

    @property
    def unfinished(self) -> int:
        return len(self._queue) + len(self._waiting) + sum(len(shard.running) for shard in self.shards)

    def admit(self) -> Admission | None:
        """Takes on sequences for the free slots, and more as long as they fill the same prefill. None if none fits."""
        packs: list[list[Sequence]] = [[] for _ in self.shards]
        copies: list[list[tuple[int, int]]] = [[] for _ in self.shards]
        used = [0] * len(self.shards)
        length = self._prefill_lengths[:2][-1]
        admitted = False
        while sequence := self._next_waiting():
            index = self._find_shard(sequence, used, length)
            if index is None:
                break
            shard = self.shards[index]
            sibling = shard.with_same_prompt(sequence)
            full_pages, rest = divmod(sequence.num_cached, PAGE_SIZE)
            shard.running.append(self._waiting.popleft())
            shard.block_manager.share(sequence, sibling.page_table[:full_pages] if sibling else [])
            shard.block_manager.allocate(sequence)
            admitted = True
            if sibling and rest:
                # The prompt's last page is only part full, and each sequence writes its own answer into it.
                copies[index].append((sibling.page_table[full_pages], sequence.page_table[full_pages]))
            elif not sibling and sequence.num_cached:
                packs[index].append(sequence)
                used[index] += sequence.num_cached
                length = max(length, _smallest(self._prefill_lengths, sequence.num_cached))
        if not admitted:
            return None
        prefill = self._prefill_batch(packs, _smallest(self._prefill_lengths, max(used))) if any(used) else None
        # A shard with nothing left to copy copies page 0 onto itself.
        waves = [np.array(wave, np.int32).T for wave in itertools.zip_longest(*copies, fillvalue=(0, 0))]
        return Admission(prefill, sum(used), waves)

    def schedule(self) -> tuple[list[list[Sequence]], DecodeBatch]:
        """Each shard's sequences for the next dispatch, with pages for it, in the smallest batch that holds them."""
        scheduled = []
        for shard in self.shards:
            self._preempt_until_pages_suffice(shard)
            scheduled.append(shard.running[: self._slots])
            for sequence in scheduled[-1]:
                shard.block_manager.allocate(sequence)
        return scheduled, self._decode_batch(scheduled)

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

    def _find_shard(self, sequence: Sequence, used: list[int], length: int) -> int | None:
        """The least busy shard with room for the sequence, where each has `used` tokens of a prefill's `length`."""
        for index, shard in sorted(enumerate(self.shards), key=lambda entry: len(entry[1].running)):
            is_shared = shard.with_same_prompt(sequence) is not None
            shared_pages = sequence.num_cached // PAGE_SIZE if is_shared else 0
            tokens = 0 if is_shared else sequence.num_cached
            running = len(shard.running)
            has_slot = running < self._slots
            fills_the_prefill = tokens > 0 and any(used) and running < 2 * self._slots
            fits_the_prefill = not used[index] or used[index] + tokens <= length
            # Some pages stay free for running sequences to grow into, or this one would be preempted at once.
            fits_the_cache = sequence.pages_needed - shared_pages + running // 4 <= len(shard.block_manager.free_pages)
            if (has_slot or fills_the_prefill) and fits_the_prefill and fits_the_cache:
                return index
        return None

    def _preempt_until_pages_suffice(self, shard: Shard) -> None:
        while sum(each.pages_needed for each in shard.running[: self._slots]) > len(shard.block_manager.free_pages):
            youngest = shard.running[-1]
            shard.remove(youngest)
            self._waiting.appendleft(youngest)

    def _prefill_batch(self, packs: list[list[Sequence]], length: int) -> PrefillBatch:
        tokens, positions, slot_mapping, adapter = np.zeros((4, len(packs), length), np.int32)
        visible_until = np.tile(np.arange(1, length + 1, dtype=np.int32), (len(packs), 1))  # Padding sees only itself.
        for index, sequences in enumerate(packs):
            start = 0
            for sequence in sequences:
                end = start + sequence.num_cached
                span = np.s_[index, start:end]
                offsets = np.arange(sequence.num_cached)
                tokens[span] = (*sequence.request.prompt, *sequence.answer)[:-1]
                positions[span] = offsets
                visible_until[span] = end
                slot_mapping[span] = (
                    np.take(sequence.page_table, offsets // PAGE_SIZE) * PAGE_SIZE + offsets % PAGE_SIZE
                )
                adapter[span] = self._adapter_index.get(sequence.request.role, _BASE_MODEL)
                start = end
        return PrefillBatch(tokens, positions, visible_until, slot_mapping, adapter)

    def _decode_batch(self, scheduled: list[list[Sequence]]) -> DecodeBatch:
        shape = (len(scheduled), _smallest(self._batch_sizes, max(map(len, scheduled))))
        tokens, positions, tokens_left, shared, adapter = np.zeros((5, *shape), np.int32)
        temperature = np.zeros(shape, np.float32)
        keys = np.zeros((*shape, 2), np.uint32)
        pages = np.zeros((*shape, self._pages_per_sequence), np.int32)
        for index, sequences in enumerate(scheduled):
            common_page = _most_shared_first_page(sequences)
            for slot, sequence in enumerate(sequences):
                at = index, slot
                request = sequence.request
                tokens[at] = (sequence.answer or request.prompt)[-1]
                positions[at] = sequence.num_cached
                tokens_left[at] = sequence.tokens_left
                adapter[at] = self._adapter_index.get(request.role, _BASE_MODEL)
                temperature[at] = request.temperature
                keys[at] = sequence.key
                pages[at][: len(sequence.page_table)] = sequence.page_table
                if sequence.page_table[0] == common_page:
                    shared[at] = (len(request.prompt) - 1) // PAGE_SIZE
        return DecodeBatch(tokens, positions, tokens_left, shared, adapter, temperature, keys, pages)


def _most_shared_first_page(sequences: list[Sequence]) -> int | None:
    counts = Counter(sequence.page_table[0] for sequence in sequences)
    return next((page for page, count in counts.most_common(1) if count > 1), None)


def _smallest(sizes: tuple[int, ...], needed: int) -> int:
    return min(size for size in sizes if size >= needed)
