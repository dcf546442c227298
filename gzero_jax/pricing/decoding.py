"""A histogram of the batch sizes at which a stage decodes, estimated from the lengths of its answers.

Time passes in a few long slices. Each has so many slots and so much cache, and gives them to the queue in its order.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from gzero_jax.hardware.machine import Machine
from gzero_jax.pretrained.sizes import Sizes
from gzero_jax.pricing.workload import StageWork, Workload
from gzero_jax.runs.accounting.usage import Batch
from gzero_jax.runs.stages import SOLVER
from gzero_jax.scheduling.block_manager import MAX_DECODE_STEPS, PAGE_SIZE
from gzero_jax.scheduling.config import SchedulerConfig
from gzero_jax.scheduling.drafts import HIGHEST_HIT_RATE, expected_drafts, slots_worth_taking, tokens_per_step

# A slice lasts until this share of the running answers has ended, or of a long queue's work.
_SLICE = 0.4
# Only so many of a stage's repeats lend their idle slots, which bounds the time that an estimate takes.
_MOST_LENDING = 12

Queue = np.ndarray
"""A column for each answer: its tokens left, those of its context, those that a start prefills, its drafts' hit rate,
and the column of the answer whose end it waits for, or -1."""


class Decoding(NamedTuple):
    """What the data shard with the longest answers does at one batch size, for one run. The others wait for it."""

    steps: float
    dispatches: float
    sampled: float
    cache_reads: float
    """The cached tokens that are read."""
    prefilled: float


Histogram = dict[int, Decoding]


@functools.lru_cache(64)
def histograms(workload: Workload, machine: Machine, sizes: Sizes) -> list[Histogram]:
    """One for a repeat of each stage."""
    sampler = _Sampler(machine, sizes)
    stages = [(work, list(_queues(work, machine.runs))) for work in workload.stages]
    results = []
    for index, (work, queues) in enumerate(stages):
        same_solver = itertools.takewhile(lambda stage: stage[0].stage != SOLVER.name, stages[index:])
        background = [queue for later, its in same_solver if later.in_background and later is not work for queue in its]
        total, times = np.zeros(sampler.shape), work.times
        while times > 0 and queues:
            background = [queue for queue in background if queue[0].any() and work.times - times < _MOST_LENDING]
            # Once the background is used up, every repeat is like the one before.
            repeats = min(times, 1) if background else times
            total += repeats / machine.runs * sum(sampler.sample(queue, background) for queue in queues)
            times -= repeats
        results.append(dict(zip(sampler.config.batch_sizes, map(Decoding._make, total.tolist()), strict=True)))
    return results


def _queues(work: StageWork, runs: int) -> Iterator[Queue]:
    """One for each call of the sampler, with the answers of all runs that share the machine."""
    sampled = [batch for batch in work.batches if batch.kind == "sampled"]
    starts = [place for place, batch in enumerate(sampled) if not (place and (batch.overlaps or work.in_background))]
    for start, end in itertools.pairwise([*starts, None]):
        of_one_run = np.hstack(list(map(_queue, sampled[start:end])))
        queue, size = np.tile(of_one_run, runs), of_one_run.shape[1]
        queue[-1] += np.repeat(size * np.arange(runs), size) * (queue[-1] >= 0)  # Each waits for one of its own run.
        yield queue


def _queue(batch: Batch) -> Queue:
    accepted = 0 if batch.accepted_drafts is None else batch.accepted_drafts
    hit_rates = np.divide(accepted, batch.answers).clip(max=HIGHEST_HIT_RATE)
    rows = batch.answers, batch.prompts, batch.prompt_tokens / len(batch.answers), hit_rates
    return np.stack(np.broadcast_arrays(*rows, -1 if batch.after is None else batch.after))


class _Sampler:
    def __init__(self, machine: Machine, sizes: Sizes) -> None:
        self.config = SchedulerConfig.of(machine, sizes, data_shards=1)
        self.shape = len(self.config.batch_sizes), len(Decoding._fields)
        self._shards = machine.chips // machine.tensor
        self._known: dict[tuple[bytes, int], tuple[np.ndarray, Queue]] = {}

    def sample(self, awaited: Queue, background: list[Queue]) -> np.ndarray:
        """One call's histogram. The background keeps how far it got. Rounds and arms make the same calls."""
        queue = np.hstack([awaited, *background, np.zeros((len(awaited), 1))])  # So that column -1 has ended.
        if (key := (queue.tobytes(), len(background))) not in self._known:
            self._known[key] = self._drain(queue, awaited.shape[1]), queue
        histogram, queue = self._known[key]
        ends = itertools.accumulate(each.shape[1] for each in (awaited, *background))
        for each, (start, end) in zip(background, itertools.pairwise(ends), strict=True):
            each[:] = queue[:, start:end]
        return histogram

    def _drain(self, queue: Queue, awaited: int) -> np.ndarray:
        """Samples until the first `awaited` answers have ended."""
        config, histogram = self.config, np.zeros(self.shape)
        left, context, prefill, hit_rates, after = queue
        after, tokens = after.astype(int), np.zeros_like(left)
        slots, background_slots = config.slots * self._shards, config.background_slots * self._shards
        cache = max(config.pages * PAGE_SIZE or math.inf, (context + left).max() + PAGE_SIZE) * self._shards
        widths = slots_worth_taking(hit_rates, context + left / 2, config)
        while left[:awaited].any():
            ready = np.flatnonzero((left > 0) & (left[after] == 0))
            taken = widths[ready].cumsum()
            open_slots = min(slots, max(background_slots, widths[ready[ready < awaited]].sum()))
            running = ready[: max(1, taken.searchsorted(open_slots, side="right"))]
            running = running[: 1 + (context[running] + PAGE_SIZE).cumsum().searchsorted(cache)]
            batch_size, shared_out = self._schedule(hit_rates[running], context[running], widths[running])
            drafts = np.maximum(widths - 1, shared_out)
            speeds = tokens_per_step(hit_rates, 1 + drafts)

            # The steps of this slice, and how many of them each answer gets within the slots and the cache.
            needed = left / speeds
            ends = np.sort(needed[running[running < awaited]])
            queued = (needed * widths)[:awaited].sum() / widths[running].sum()
            steps = math.ceil(max(ends[int(_SLICE * len(ends))], _SLICE * queued))
            available = np.maximum(0, steps - np.maximum(needed[after], steps / 2))  # On average, slots free half way.
            available[running] = steps
            wanted = np.minimum(needed, available)
            so_far = (wanted * widths).cumsum()
            held = (wanted * (context + wanted * speeds / 2 + PAGE_SIZE)).cumsum()
            slot_steps = min(slots * steps, max(background_slots * steps, so_far[awaited - 1]))
            budget = min(slot_steps, np.interp(cache * steps, held, so_far))
            granted = np.maximum(0, wanted - np.maximum(0, so_far - budget) / widths)

            starts = (granted > 0) & (tokens == 0)
            prefilled = math.ceil(self._on_the_shard(prefill[starts]) / config.prefill_chunk) * config.prefill_chunk
            tokens = np.ceil(granted * speeds - 1e-6)
            per_step = config.cache_reads(1 + np.minimum(drafts, speeds))
            reads = self._on_the_shard(granted * per_step * (context + tokens / 2))
            decoding = Decoding(steps, max(1, steps / MAX_DECODE_STEPS), self._on_the_shard(tokens), reads, prefilled)
            histogram[config.batch_sizes.index(batch_size)] += decoding
            left -= tokens
            context += tokens
            prefill += tokens
        return histogram

    def _schedule(self, hit_rates: np.ndarray, contexts: np.ndarray, widths: np.ndarray) -> tuple[int, int]:
        """The batch size, and each answer's share of its idle slots, that give the least time per token."""
        config, running = self.config, math.ceil(len(contexts) / self._shards)
        taken = min(config.slots, math.ceil(widths.sum() / self._shards))
        sizes = [size for size in config.batch_sizes if size >= taken]
        if not config.draft_tokens or taken + running > config.slots:
            return sizes[0], 0
        hit_rate, context = float(hit_rates.mean()), float(contexts.mean())

        def cost(choice: tuple[int, int]) -> float:
            accepted, checked = expected_drafts(hit_rate, choice[1])
            reads = running * config.cache_reads(1 + checked) * context
            return config.step_cost(choice[0], running * (1 + checked), reads) / (1 + accepted)

        return min(
            (sizes[0], 0), *((size, min(config.draft_tokens, (size - taken) // running)) for size in sizes), key=cost
        )

    def _on_the_shard(self, amounts: np.ndarray) -> float:
        """The largest of the amounts, and an equal share of the rest."""
        return amounts.sum() / self._shards + (1 - 1 / self._shards) * amounts.max(initial=0)
