"""Scheduled sequences as the arrays that the compiled programs take. Host code, with no JAX."""

from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from gzero_jax.engine.sampling.block_manager import PAGE_SIZE, Sequence
from gzero_jax.policy import Role

BASE_MODEL = -1
"""The adapter index of a token that takes none."""


class PrefillBatch(NamedTuple):
    """One chunk of each data shard's prompts, laid end to end. Its first prompt may have begun in an earlier chunk."""

    tokens_BT: Any
    positions_BT: Any
    visible_until_BT: Any
    slot_mapping_BT: Any
    """Each token's place in the cache: page × `PAGE_SIZE` + offset."""
    adapter_BT: Any
    continued_BT: Any
    """For a token of a prompt that began earlier, how many tokens it sees in the cache. Otherwise 0."""
    pages_BN: Any
    """The page table of that prompt."""

    @classmethod
    def padding(cls, shards: int, chunk: int, pages_per_sequence: int) -> "PrefillBatch":
        tokens, positions, slot_mapping, continued = np.zeros((4, shards, chunk), np.int32)
        visible_until = np.tile(np.arange(1, chunk + 1, dtype=np.int32), (shards, 1))  # Padding sees only itself.
        adapter = np.full((shards, chunk), BASE_MODEL, np.int32)
        pages = np.zeros((shards, pages_per_sequence), np.int32)
        return cls(tokens, positions, visible_until, slot_mapping, adapter, continued, pages)

    def put(self, shard: int, start: int, sequence: Sequence, positions: range, adapters: Mapping[Role, int]) -> None:
        """Lays these positions of a sequence into the chunk, from `start` on."""
        span, offsets = np.s_[shard, start : start + len(positions)], np.array(positions)
        self.tokens_BT[span] = (*sequence.request.prompt, *sequence.answer)[positions.start : positions.stop]
        self.positions_BT[span] = offsets
        self.visible_until_BT[span] = start + len(positions)
        self.slot_mapping_BT[span] = (
            np.take(sequence.page_table, offsets // PAGE_SIZE) * PAGE_SIZE + offsets % PAGE_SIZE
        )
        self.adapter_BT[span] = adapters.get(sequence.request.role, BASE_MODEL)
        if positions.start:
            self.continued_BT[span] = offsets + 1
            self.pages_BN[shard, : len(sequence.page_table)] = sequence.page_table


class DecodeBatch(NamedTuple):
    """Each slot's next input token, and all else that decoding needs to know of it."""

    tokens_BS: Any
    positions_BS: Any
    tokens_left_BS: Any
    shared_BS: Any
    """How many of the slot's first pages are the prefix that most slots of its shard have in common."""
    adapter_BS: Any
    temperature_BS: Any
    keys_BS2: Any
    pages_BSN: Any

    @classmethod
    def idle(cls, shards: int, slots: int, pages_per_sequence: int) -> "DecodeBatch":
        shape = shards, slots
        tokens, positions, tokens_left, shared = np.zeros((4, *shape), np.int32)
        adapter = np.full(shape, BASE_MODEL, np.int32)
        keys, pages = np.zeros((*shape, 2), np.uint32), np.zeros((*shape, pages_per_sequence), np.int32)
        return cls(tokens, positions, tokens_left, shared, adapter, np.zeros(shape, np.float32), keys, pages)

    def put(self, shard: int, sequences: list[Sequence], adapters: Mapping[Role, int]) -> None:
        """Gives the sequences a shard's first slots."""
        common_page = _most_shared_first_page(sequences)
        for slot, sequence in enumerate(sequences):
            at, request = (shard, slot), sequence.request
            self.tokens_BS[at] = (sequence.answer or request.prompt)[-1]
            self.positions_BS[at] = sequence.num_cached
            self.tokens_left_BS[at] = sequence.tokens_left
            self.adapter_BS[at] = adapters.get(request.role, BASE_MODEL)
            self.temperature_BS[at] = request.temperature
            self.keys_BS2[at] = sequence.key
            self.pages_BSN[at][: len(sequence.page_table)] = sequence.page_table
            if sequence.page_table[0] == common_page:
                self.shared_BS[at] = (len(request.prompt) - 1) // PAGE_SIZE


def _most_shared_first_page(sequences: list[Sequence]) -> int | None:
    counts = Counter(sequence.page_table[0] for sequence in sequences)
    return next((page for page, count in counts.most_common(1) if count > 1), None)
