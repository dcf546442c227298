"""Scheduled sequences as the arrays that the compiled programs take. Host code, with no JAX."""

import itertools
import math
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np

from gzero_jax.scheduling.block_manager import BASE_MODEL, PAGE_SIZE, Sequence, common_prefix
from gzero_jax.scheduling.drafts import Schedule
from gzero_jax.scheduling.scheduler import Admission

NO_TOKEN = -1
NO_STATE = -1
# Prompts that share a prefix each add a page of their own to a chunk's list. It has room for one in so many tokens.
_TOKENS_PER_LISTED_PAGE = 16


class PrefillBatch(NamedTuple):
    """One chunk of each data shard's prompts, laid end to end.

    A prompt's beginning may be in the cache already: from an earlier chunk, or from another prompt that begins alike.
    So one small program serves prompts of any length, with little padding.
    """

    tokens_BT: Any
    positions_BT: Any
    visible_until_BT: Any
    slot_mapping_BT: Any
    """Each token's place in the cache: page × `PAGE_SIZE` + offset."""
    adapter_BT: Any
    seen_BTN: Any
    """For a token of such a prompt, how many tokens it sees on each of `pages`. Otherwise zeros."""
    pages_BN: Any
    """The pages of all such prompts, each listed once, and then zeros."""
    states_BT: Any
    """The row of recurrent states of each token's sequence, and `NO_STATE` for padding."""

    @classmethod
    def padding(cls, shards: int, chunk: int, pages_per_sequence: int) -> "PrefillBatch":
        tokens, positions, slot_mapping = np.zeros((3, shards, chunk), np.int32)
        visible_until = np.tile(np.arange(1, chunk + 1, dtype=np.int32), (shards, 1))  # Padding sees only itself.
        adapter = np.full((shards, chunk), BASE_MODEL, np.int32)
        pages = np.zeros((shards, pages_per_sequence + chunk // _TOKENS_PER_LISTED_PAGE), np.int32)
        seen = np.zeros((shards, chunk, pages.shape[1]), np.int8)
        states = np.full((shards, chunk), NO_STATE, np.int32)
        return cls(tokens, positions, visible_until, slot_mapping, adapter, seen, pages, states)

    @classmethod
    def all_of(cls, admission: Admission, chunk: int, pages_per_sequence: int) -> list["PrefillBatch"]:
        """Lays each shard's sequences end to end, and cuts them into chunks."""
        shards = len(admission.prefills)
        batches: list[PrefillBatch] = []
        for shard, sequences in enumerate(admission.prefills):
            laid = 0
            for sequence in sequences:
                left = range(sequence.prefix_tokens, sequence.num_cached)
                while left:
                    index, start = divmod(laid, chunk)
                    if index == len(batches):
                        batches.append(cls.padding(shards, chunk, pages_per_sequence))
                    piece = left[: chunk - start]
                    if piece.start and not batches[index]._list_pages(shard, start, sequence, piece):
                        laid += chunk - start
                        continue
                    batches[index]._put(shard, start, sequence, piece)
                    laid, left = laid + len(piece), left[len(piece) :]
        return batches

    def _list_pages(self, shard: int, start: int, sequence: Sequence, positions: range) -> bool:
        """Has these positions of a sequence attend to its pages. False if the list has no room for those."""
        pages = sequence.page_table[: math.ceil(positions.stop / PAGE_SIZE)]
        listed = list(dict.fromkeys([*filter(None, self.pages_BN[shard].tolist()), *pages]))
        if len(listed) > self.pages_BN.shape[1]:
            return False
        self.pages_BN[shard, : len(listed)] = listed
        seen_TN = np.array(positions)[:, None] + 1 - PAGE_SIZE * np.arange(len(pages))
        self.seen_BTN[shard, start : start + len(positions)][:, list(map(listed.index, pages))] = seen_TN.clip(
            0, PAGE_SIZE
        )
        return True

    def _put(self, shard: int, start: int, sequence: Sequence, positions: range) -> None:
        """Lays these positions of a sequence into the chunk, from `start` on."""
        span, offsets = np.s_[shard, start : start + len(positions)], np.array(positions)
        self.tokens_BT[span] = _tokens(sequence)[offsets]
        self.positions_BT[span] = offsets
        self.visible_until_BT[span] = start + len(positions)
        self.slot_mapping_BT[span] = (
            np.take(sequence.page_table, offsets // PAGE_SIZE) * PAGE_SIZE + offsets % PAGE_SIZE
        )
        self.adapter_BT[span] = sequence.adapter
        self.states_BT[span] = sequence.state


def side_by_side(copies: list[list[tuple[int, int]]]) -> list[np.ndarray]:
    """Arrays of [source, destination] for every data shard. One with nothing left to copy copies 0 onto itself."""
    return [np.array(wave, np.int32).T for wave in itertools.zip_longest(*copies, fillvalue=(0, 0))]


class DecodeBatch(NamedTuple):
    """All that decoding needs to know of each slot.

    A sequence's own slot is followed by one for each of its draft tokens. These differ from it only in `depth`.
    """

    history_BSW: Any
    """The sequence's last tokens, which drafts are taken from. The very last is its next input."""
    positions_BS: Any
    tokens_left_BS: Any
    drafts_BS: Any
    depth_BS: Any
    shared_BS: Any
    """How many of the slot's first pages are the one prefix that its shard reads once for several slots."""
    adapter_BS: Any
    temperature_BS: Any
    keys_BS2: Any
    pages_BSN: Any
    states_BS: Any

    @classmethod
    def idle(cls, shards: int, slots: int, pages_per_sequence: int, window: int) -> "DecodeBatch":
        shape = shards, slots
        history = np.full((*shape, window), NO_TOKEN, np.int32)
        positions, tokens_left, drafts, depth, shared, states = np.zeros((6, *shape), np.int32)
        adapter, temperature = np.full(shape, BASE_MODEL, np.int32), np.zeros(shape, np.float32)
        keys, pages = np.zeros((*shape, 2), np.uint32), np.zeros((*shape, pages_per_sequence), np.int32)
        return cls(history, positions, tokens_left, drafts, depth, shared, adapter, temperature, keys, pages, states)

    @classmethod
    def of(cls, schedule: Schedule, pages_per_sequence: int, window: int) -> "DecodeBatch":
        batch = cls.idle(len(schedule.sequences), schedule.batch_size, pages_per_sequence, window)
        for shard, (sequences, drafts) in enumerate(zip(schedule.sequences, schedule.drafts, strict=True)):
            shared = _shared_pages(sequences, drafts)
            for sequence, count, slot in zip(sequences, drafts, own_slots(drafts), strict=True):
                at, history = np.s_[shard, slot : slot + 1 + count], _tokens(sequence)[-window:]
                batch.history_BSW[at][:, -len(history) :] = history
                batch.positions_BS[at] = sequence.num_cached
                batch.tokens_left_BS[at] = sequence.room
                batch.drafts_BS[at] = count
                batch.depth_BS[at] = range(1 + count)
                batch.adapter_BS[at] = sequence.adapter
                batch.temperature_BS[at] = sequence.request.temperature
                batch.keys_BS2[at] = sequence.key
                batch.pages_BSN[at][:, : len(sequence.page_table)] = sequence.page_table
                batch.states_BS[at] = sequence.state
                batch.shared_BS[at] = shared.get(sequence, 0)
        return batch


def own_slots(drafts: list[int]) -> list[int]:
    """The slots of a shard's sequences, given how many draft tokens each has."""
    return list(itertools.accumulate((1 + count for count in drafts), initial=0))[:-1]


def _tokens(sequence: Sequence) -> np.ndarray:
    return np.concatenate([sequence.prompt, sequence.answer])


def _shared_pages(sequences: list[Sequence], drafts: list[int]) -> dict[Sequence, int]:
    """The prefix that saves most reading: one that several sequences share, or the pages of one with drafts."""
    slots = {sequence: 1 + count for sequence, count in zip(sequences, drafts, strict=True)}
    by_first_page: dict[int, list[Sequence]] = defaultdict(list)
    for sequence in sequences:
        by_first_page[sequence.page_table[0]].append(sequence)

    def shared_with(first: Sequence, *others: Sequence) -> dict[Sequence, int]:
        counts = {each: common_prefix(first.page_table, each.page_table) for each in others}
        return {first: max(counts.values(), default=0), **counts}

    def pages_saved(prefix: dict[Sequence, int]) -> int:
        return sum(pages * slots[sequence] for sequence, pages in prefix.items()) - max(prefix.values(), default=0)

    drafted = ({sequence: sequence.num_cached // PAGE_SIZE} for sequence in sequences if slots[sequence] > 1)
    return max([{}, *itertools.starmap(shared_with, by_first_page.values()), *drafted], key=pages_saved)
