"""Which sequences get the idle slots of a batch for their draft tokens, and whether a larger batch would pay.

A step reads all the weights however few slots are busy, so idle ones cost little to fill. Text that never repeats gets
no drafts, and a loop gets a larger batch.
"""

import statistics
from typing import NamedTuple

from gzero_jax.scheduling.block_manager import Sequence
from gzero_jax.scheduling.config import SchedulerConfig


class Schedule(NamedTuple):
    """One dispatch. A sequence takes one slot of its data shard, and one more for each of its draft tokens."""

    sequences: list[list[Sequence]]
    drafts: list[list[int]]
    batch_size: int


def expected_drafts(hit_rate: float, drafts: int) -> tuple[float, float]:
    """How many of its draft tokens a sequence has accepted in a mean step, and how many checked.

    The device checks a draft only as far as its match is long, which wastes about one token a step.
    """
    accepted = hit_rate * (1 - hit_rate**drafts) / (1 - hit_rate) if hit_rate < 1 else drafts
    return accepted, min(drafts, accepted + 1)


def with_drafts(sequences: list[list[Sequence]], config: SchedulerConfig) -> Schedule:
    """The schedule that gives these sequences the least time per token. That may be one without drafts."""
    sizes = [size for size in config.batch_sizes if size >= max(map(len, sequences))]
    plain = Schedule(sequences, [[0] * len(each) for each in sequences], sizes[0])
    if not config.draft_tokens or min(map(len, sequences)) == config.slots:
        return plain
    drafted = (Schedule(sequences, [_shared_out(each, size, config) for each in sequences], size) for size in sizes)
    return min([plain, *drafted], key=lambda schedule: _cost_per_token(schedule, config))


def _shared_out(sequences: list[Sequence], batch_size: int, config: SchedulerConfig) -> list[int]:
    """Equal shares of the idle slots. What is left over goes to the best hit rates."""
    share, left_over = divmod(batch_size - len(sequences), len(sequences) or 1)
    best = set(sorted(sequences, key=lambda sequence: -sequence.hit_rate)[:left_over])
    return [min(share + (sequence in best), config.draft_tokens) for sequence in sequences]


def _cost_per_token(schedule: Schedule, config: SchedulerConfig) -> float:
    """A mean over sequences, not tokens: sampling ends with its slowest, which one fast loop must not slow."""
    busy_slots = attended = 0.0
    steps_per_token = []
    for sequences, drafts in zip(schedule.sequences, schedule.drafts, strict=True):
        for sequence, count in zip(sequences, drafts, strict=True):
            accepted, checked = expected_drafts(sequence.hit_rate, count)
            busy_slots += 1 + checked
            attended += (1 + checked) * sequence.num_cached
            steps_per_token.append(1 / (1 + accepted))
    step = config.step_cost(schedule.batch_size, busy_slots / config.data_shards, attended / config.data_shards)
    return step * statistics.fmean(steps_per_token)
