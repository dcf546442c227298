"""Which sequences get the idle slots of a batch for their draft tokens, and whether a larger batch would pay.

A step reads all the weights however few slots are busy, so idle ones cost little to fill. Text that never repeats gets
no drafts, and a loop gets a larger batch. Where a block of slots shares one reading of the cache, a long loop's drafts
are worth more than another sequence's token, and get their slots even if that one has to wait.
"""

import statistics
from typing import NamedTuple

import numpy as np

from gzero_jax.scheduling.block_manager import Sequence
from gzero_jax.scheduling.config import SchedulerConfig

HIGHEST_HIT_RATE = 0.999
"""A stand-in for 1, at which the sum of a geometric series would divide by zero."""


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


def tokens_per_step(hit_rates: np.ndarray, slots: np.ndarray) -> np.ndarray:
    """What a mean step adds to each sequence, given its own slot and those of its drafts."""
    hit_rates = hit_rates.clip(max=HIGHEST_HIT_RATE)
    return (1 - hit_rates**slots) / (1 - hit_rates)


def slots_worth_taking(hit_rates: np.ndarray, contexts: np.ndarray, config: SchedulerConfig) -> np.ndarray:
    """For each sequence, the slots with which its tokens take the least of a full batch's time."""
    widths = 2 ** np.arange(min(config.slots_per_read, 1 + config.draft_tokens).bit_length())[:, None]
    costs = widths * config.step_cost(config.slots, config.slots, 0) / config.slots + contexts * config.context_cost
    return 2 ** (costs / tokens_per_step(hit_rates, widths)).argmin(axis=0)


def with_drafts(sequences: list[list[Sequence]], config: SchedulerConfig) -> Schedule:
    """The schedule that gives these sequences the least time per token. That may be one without drafts."""
    sizes = [size for size in config.batch_sizes if size >= max(map(len, sequences))]
    plain = Schedule(sequences, [[0] * len(each) for each in sequences], sizes[0])
    if not config.draft_tokens:
        return plain
    if config.slots_per_read > 1:
        drafted = [_in_blocks(sequences, size, config) for size in sizes]
        if sum(map(len, drafted[-1].sequences)) < sum(map(len, sequences)):
            return drafted[-1]
    elif min(map(len, sequences)) == config.slots:
        return plain
    else:
        drafted = [Schedule(sequences, [_shared_out(each, size, config) for each in sequences], size) for size in sizes]
    return min([plain, *drafted], key=lambda schedule: _cost_per_token(schedule, config))


def _shared_out(sequences: list[Sequence], batch_size: int, config: SchedulerConfig) -> list[int]:
    """Equal shares of the idle slots. What is left over goes to the best hit rates."""
    share, left_over = divmod(batch_size - len(sequences), len(sequences) or 1)
    best = set(sorted(sequences, key=lambda sequence: -sequence.hit_rate)[:left_over])
    return [min(share + (sequence in best), config.draft_tokens) for sequence in sequences]


def _in_blocks(sequences: list[list[Sequence]], batch_size: int, config: SchedulerConfig) -> Schedule:
    """Each sequence gets a power of two of slots. With the widest first, none then lies in more blocks than it must."""
    shards = [_widths(each, batch_size, config) for each in sequences]
    ordered = [sorted(widths, key=widths.__getitem__, reverse=True) for widths in shards]
    drafts = [sorted((width - 1 for width in widths.values()), reverse=True) for widths in shards]
    return Schedule(ordered, drafts, batch_size)


def _widths(sequences: list[Sequence], batch_size: int, config: SchedulerConfig) -> dict[Sequence, int]:
    """The slots of each sequence that gets any. Only in the largest batch may some have to wait."""
    hit_rates, contexts = np.reshape([(each.hit_rate, each.num_cached) for each in sequences], (-1, 2)).T
    wanted = slots_worth_taking(hit_rates, contexts, config).tolist()
    if sum(wanted) > batch_size and batch_size < config.slots:
        wanted = [1] * len(sequences)
    widths, idle = {}, batch_size
    for sequence, width in zip(sequences, wanted, strict=True):
        if idle:
            widths[sequence] = min(width, 1 << idle.bit_length() - 1)
            idle -= widths[sequence]
    # What is still idle doubles the narrowest first.
    best_first = sorted(widths, key=lambda sequence: -sequence.hit_rate)
    for width in (1 << power for power in range((1 + config.draft_tokens).bit_length() - 1)):
        for sequence in best_first:
            if widths[sequence] == width <= idle:
                widths[sequence] *= 2
                idle -= width
    return widths


def _cost_per_token(schedule: Schedule, config: SchedulerConfig) -> float:
    """A mean over sequences, not tokens: sampling ends with its slowest, which one fast loop must not slow."""
    busy_slots = attended = 0.0
    steps_per_token = []
    for sequences, drafts in zip(schedule.sequences, schedule.drafts, strict=True):
        for sequence, count in zip(sequences, drafts, strict=True):
            accepted, checked = expected_drafts(sequence.hit_rate, count)
            busy_slots += 1 + checked
            attended += config.cache_reads(1 + checked) * sequence.num_cached
            steps_per_token.append(1 / (1 + accepted))
    step = config.step_cost(schedule.batch_size, busy_slots / config.data_shards, attended / config.data_shards)
    return step * statistics.fmean(steps_per_token)
