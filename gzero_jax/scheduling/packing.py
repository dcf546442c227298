"""Sequence groups packed into sequences of a few fixed lengths.

The prompts in a pack form a prefix tree, in which a beginning that several share stands once: the chat header, the
question in both halves of δ, the Proposer's request. A prompt's last token is left out of the tree. Each of its answers
follows as that last token and the answer without its own last, so every position of an answer predicts exactly one of
its tokens.

The tree is an attention mask, which a recurrence cannot follow. So for a recurrent model a pack says how it unfolds
into plain sequences, which repeat what the tree shares. Those may be `repeats` tokens longer than the pack.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from gzero_jax.policy import SequenceGroup, Tokens

NO_TARGET = -1

# Filling a pack looks at this many groups per data shard, which keeps packing linear in their number.
_WINDOW = 128
# A longer pack costs memory and perhaps a compilation, so it has to waste clearly less.
_WORTH_A_LONGER_PACK = 1.1
_MUCH_OF_A_PACK = 0.25


class Unfolding(NamedTuple):
    """Indices between a pack of T tokens and its plain sequences, which lie end to end in U."""

    in_pack_BU: Any
    in_sequences_BT: Any


class PackedBatch(NamedTuple):
    """One packed sequence for each data shard. `visible_until` is the mask of `model.attention.packed`."""

    tokens_BT: Any
    positions_BT: Any
    visible_until_BT: Any
    targets_BT: Any
    unfolding: Unfolding | None

    @classmethod
    def padding(cls, packs: int, length: int, repeats: int | None = None) -> "PackedBatch":
        tokens, positions = np.zeros((2, packs, length), np.int32)
        visible_until = np.tile(np.arange(1, length + 1, dtype=np.int32), (packs, 1))  # Padding sees only itself.
        # Unfolded padding repeats the pack's first token, whose position 0 makes each a sequence of its own.
        unfolding = None if repeats is None else Unfolding(np.zeros((packs, length + repeats), np.int32), tokens.copy())
        return cls(tokens, positions, visible_until, np.full((packs, length), NO_TARGET, np.int32), unfolding)


class AnswerSpan(NamedTuple):
    """Where in a packed batch one answer's tokens are predicted."""

    group: int
    answer: int
    shard: int
    positions: slice


@dataclass(frozen=True)
class MicroBatch:
    packed: PackedBatch
    spans: list[AnswerSpan]

    @property
    def answer_tokens(self) -> int:
        return int((self.packed.targets_BT != NO_TARGET).sum())


def pack(
    groups: Sequence[SequenceGroup], shapes: Mapping[int, int], repeats: int | None = None
) -> Iterator[MicroBatch]:
    """Yields micro-batches, with the longest groups first. `shapes` has a batch's packs for each length, ascending.

    A group's answers stay in one pack, unless it `is_split`.
    """
    pieces, origins = [], []
    for index, group in enumerate(groups):
        apart = [(answer,) for answer in group.answers] if is_split(group, list(shapes), repeats) else [group.answers]
        pieces += [SequenceGroup(group.prompt, answers) for answers in apart]
        origins += [(index, first) for first in range(len(apart))]
    for batch in _pack_whole(pieces, shapes, repeats):
        spans = [
            span._replace(group=origins[span.group][0], answer=origins[span.group][1] + span.answer)
            for span in batch.spans
        ]
        yield MicroBatch(batch.packed, spans)


def is_split(group: SequenceGroup, lengths: Sequence[int], repeats: int | None) -> bool:
    """Whether each answer is packed by itself: they do not fit together, or only that would need the third length."""
    alone = len(group.prompt) - 1 + max(map(len, group.answers))
    return _shortest_pack(group, repeats) > max(lengths[:2][-1], min(length for length in lengths if length >= alone))


def _pack_whole(
    groups: Sequence[SequenceGroup], shapes: Mapping[int, int], repeats: int | None
) -> Iterator[MicroBatch]:
    lengths, needs = list(shapes), [_shortest_pack(group, repeats) for group in groups]
    upcoming = iter(range(len(groups)))
    pending: list[int] = []
    while pending := pending + list(itertools.islice(upcoming, _WINDOW * max(shapes.values()) - len(pending))):
        pending.sort(key=lambda index: -needs[index])
        length, *longer = (length for length in lengths if length >= needs[pending[0]])
        packs, efficiency = _fill(groups, pending, shapes[length], length, repeats)
        # A longer one is not taken by choice if it would take devices' own packs from them.
        for other in [each for each in longer if shapes[each] == shapes[length]]:
            if other not in lengths[:2] and not _shares_much(groups, pending, length):
                continue
            other_packs, other_efficiency = _fill(groups, pending, shapes[other], other, repeats)
            if other_efficiency > efficiency * _WORTH_A_LONGER_PACK:
                length, packs, efficiency = other, other_packs, other_efficiency
        batch = _lay_out(groups, packs, length, repeats)
        placed = {span.group for span in batch.spans}
        pending = [index for index in pending if index not in placed]
        yield batch


def _shares_much(groups: Sequence[SequenceGroup], pending: list[int], length: int) -> bool:
    """Whether a prefix, such as a guide, would fill much of every pack. Only that is worth the longest length."""
    first, *others = (groups[index].prompt for index in pending[:2])
    return any(_common_prefix(first, other) > _MUCH_OF_A_PACK * length for other in others)


def _size(group: SequenceGroup) -> int:
    return len(group.prompt) - 1 + sum(map(len, group.answers))


def _unfolded_size(group: SequenceGroup) -> int:
    return sum(len(group.prompt) - 1 + len(answer) for answer in group.answers)


def _shortest_pack(group: SequenceGroup, repeats: int | None) -> int:
    return _size(group) if repeats is None else max(_size(group), _unfolded_size(group) - repeats)


def _common_prefix(a: Tokens, b: Tokens) -> int:
    """How many tokens two prompts share in the tree."""
    most = min(len(a), len(b)) - 1
    return most if a == b else next((index for index in range(most) if a[index] != b[index]), most)


def _fill(
    groups: Sequence[SequenceGroup], pending: list[int], data_shards: int, length: int, repeats: int | None
) -> tuple[list[list[int]], float]:
    """Each pack's groups, and the efficiency: the tokens that those groups would take alone, over `length`."""
    packs: list[list[int]] = []
    unplaced = {index: _size(groups[index]) for index in pending}
    unfolded = {index: _unfolded_size(groups[index]) for index in pending}
    for _ in range(data_shards):
        members: list[int] = []
        room, unfolded_room = length, math.inf if repeats is None else length + repeats
        shared = dict.fromkeys(itertools.islice(unplaced, _WINDOW), 0)
        # Of those that fit, the one that shares most with the pack comes next, and among equals the longest.
        while shared := {
            index: tokens
            for index, tokens in shared.items()
            if unplaced[index] - tokens <= room and unfolded[index] <= unfolded_room
        }:
            best = max(shared, key=shared.__getitem__)
            members.append(best)
            room -= unplaced.pop(best) - shared.pop(best)
            unfolded_room -= unfolded[best]
            for index in shared:
                shared[index] = max(shared[index], _common_prefix(groups[best].prompt, groups[index].prompt))
        packs.append(members)
    return packs, sum(_size(groups[index]) for members in packs for index in members) / length


def _lay_out(groups: Sequence[SequenceGroup], packs: list[list[int]], length: int, repeats: int | None) -> MicroBatch:
    tokens, positions, visible_until, targets, unfolding = packed = PackedBatch.padding(len(packs), length, repeats)
    spans = []
    for shard, members in enumerate(packs):
        end = unfolded_end = 0
        prompt_positions: list[int] = []
        previous: Tokens = (0,)
        # Sorted prompts walk the tree depth first, so all that descends from a token follows it without a gap.
        for index in sorted(members, key=lambda index: groups[index].prompt[:-1]):
            prompt = groups[index].prompt
            shared = _common_prefix(previous, prompt)
            added = len(prompt) - 1 - shared
            prompt_positions[shared:] = range(end, end + added)
            end += added
            previous = prompt
            for number, answer in enumerate(groups[index].answers):
                own = slice(end, end + len(answer))
                end = own.stop
                tokens[shard, own] = (prompt[-1], *answer[:-1])
                targets[shard, own] = answer
                positions[shard, own] = len(prompt_positions) + np.arange(len(answer))
                visible_until[shard, own] = end
                spans.append(AnswerSpan(index, number, shard, own))
                if unfolding:
                    in_pack = [*prompt_positions, *range(own.start, own.stop)]
                    in_sequences = range(unfolded_end, unfolded_end := unfolded_end + len(in_pack))
                    unfolding.in_pack_BU[shard, in_sequences] = in_pack
                    unfolding.in_sequences_BT[shard, in_pack] = in_sequences
            tokens[shard, prompt_positions] = prompt[:-1]
            positions[shard, prompt_positions] = np.arange(len(prompt_positions))
            visible_until[shard, prompt_positions] = end
    return MicroBatch(packed, spans)
