"""The sizes and costs that one replica's scheduler works with."""

import math
from typing import Any, NamedTuple

import numpy as np

from gzero_jax.hardware.machine import Machine
from gzero_jax.pretrained.sizes import Sizes
from gzero_jax.scheduling.block_manager import PAGE_SIZE


class SchedulerConfig(NamedTuple):
    """Counts are per data shard. Costs are in units of one reading of the weights."""

    data_shards: int
    pages: int
    batch_sizes: tuple[int, ...]
    prefill_chunk: int
    draft_tokens: int = 0
    slot_cost: float = 0.0
    """What a slot adds to a decode step, busy or not."""
    context_cost: float = 0.0
    """What each cached token that is read adds."""
    states: int = 0
    """The rows of recurrent states, if the model has such layers."""
    token_cost: float = 0.0
    """What a busy slot adds, by moving its recurrent state."""
    experts_cost: float = 0.0
    """The part of the weights that is in routed experts."""
    unrouted_share: float = 1.0
    """The share of those that one busy slot on each data shard leaves unread."""
    slots_per_read: int = 1
    """A sequence's cache is read once for each block of so many slots that it has some of."""

    @classmethod
    def of(cls, machine: Machine, sizes: Sizes, data_shards: int) -> "SchedulerConfig":
        """For a replica with so many of the machine's data shards."""
        shards = machine.chips // machine.tensor
        shards_per_copy = shards / machine.copies
        matrix_bytes = machine.matrix_bytes or machine.weight_bytes
        weights = sizes.body * matrix_bytes + sizes.head * machine.weight_bytes
        slots = math.ceil(machine.slots / shards)
        return cls(
            data_shards=data_shards,
            pages=(machine.cache_tokens or 0) // (PAGE_SIZE * shards),
            batch_sizes=batch_sizes(slots),
            prefill_chunk=machine.prefill_chunk,
            draft_tokens=machine.draft_tokens,
            slot_cost=shards_per_copy / machine.ridge_slots * (sizes.active + sizes.head) / (sizes.body + sizes.head),
            context_cost=shards_per_copy * sizes.cached_per_token * machine.weight_bytes / weights,
            states=state_rows(slots) if sizes.state else 0,
            token_cost=shards_per_copy * sizes.state_traffic / weights,
            experts_cost=sizes.experts * matrix_bytes / weights,
            unrouted_share=(1 - sizes.routed_share) ** shards_per_copy,
            slots_per_read=machine.slots_per_read,
        )

    def step_cost(self, batch_size: int, busy_slots: float, attended: float) -> float:
        weights = 1 - self.experts_cost * self.unrouted_share**busy_slots
        return weights + batch_size * self.slot_cost + busy_slots * self.token_cost + attended * self.context_cost

    def cache_reads(self, busy_slots: Any) -> Any:
        """How often a step reads the cache of a sequence that keeps so many slots busy. It takes an array too."""
        return np.maximum(1.0, busy_slots / self.slots_per_read)

    @property
    def slots(self) -> int:
        return self.batch_sizes[-1]

    @property
    def background_slots(self) -> int:
        """The largest batch that the background may fill: one whose slots cost less than reading the weights.

        Beyond that, sharing a step saves less than it costs to prefill a paused sequence again.
        """
        return max(
            (size for size in self.batch_sizes if size * (self.slot_cost + self.token_cost) <= 1),
            default=self.batch_sizes[0],
        )


def state_rows(slots: int) -> int:
    """A recurrent state for each slot, and some for sequences that are prefilled and wait for one."""
    return slots + slots // 8


def batch_sizes(slots: int) -> tuple[int, ...]:
    """The decode batch sizes: all slots, a quarter of them, and 4 for the stragglers. Each is a compilation."""
    quarter = 8 * math.ceil(slots // 4 / 8) if slots > 16 else 4
    return tuple(sorted({min(size, slots) for size in (4, quarter, slots)}))
