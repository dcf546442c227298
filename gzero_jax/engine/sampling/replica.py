"""One replica's sampling: the scheduler decides, and the compiled programs do."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import jax
import numpy as np

from gzero_jax.engine.mesh.plan import ExecutionPlan
from gzero_jax.engine.profiling import Profiler
from gzero_jax.engine.sampling import decoding
from gzero_jax.engine.sampling.batches import DecodeBatch, PrefillBatch, own_slots, side_by_side
from gzero_jax.engine.sampling.cache import copy_page, copy_state, empty_cache
from gzero_jax.io.progress import TokenKind
from gzero_jax.model.decoder import Decoder
from gzero_jax.model.multi_lora import LoraStack
from gzero_jax.policy import Sample, StopRule, check_finite
from gzero_jax.scheduling.block_manager import Sequence
from gzero_jax.scheduling.drafts import Schedule
from gzero_jax.scheduling.scheduler import Scheduler

_MOST_QUEUED = 10
_T = TypeVar("_T")


class Replica:
    """Samples the sequences that are added to its scheduler."""

    def __init__(
        self, plan: ExecutionPlan, decoder: Decoder, lora: LoraStack, stop_rule: StopRule, profiler: Profiler
    ) -> None:
        self.scheduler = Scheduler(plan.scheduler_config)
        self.tokens: Counter[TokenKind] = Counter()
        self.steps = 0
        self.slot_steps = 0
        self._plan = plan
        self._mesh_context = plan.replica_context
        self._stop_rule = stop_rule
        self._profiler = profiler
        self._decoder = decoder
        self._lora = lora
        self._calls = itertools.count(1)
        self._cache = empty_cache(self._mesh_context, decoder.architecture, plan.pages, plan.states)

    def advance(self, steps: int) -> Iterator[tuple[Sequence, Sample]]:
        """Decodes for at least this many steps, or until no work is left. Yields the samples that end.

        The counts of tokens and steps are then those of this call.
        """
        scheduler = self.scheduler
        self.tokens.clear()
        self.steps = self.slot_steps = 0
        while scheduler.unfinished and self.steps < steps:
            self._prefill()
            schedule = scheduler.schedule()
            decoded = self._decode(schedule)
            self.steps += int(decoded.steps_BS.max())
            self.slot_steps += decoded.steps_BS.size * int(decoded.steps_BS.max())
            for index, shard in enumerate(scheduler.shards):
                for sequence, slot in zip(schedule.sequences[index], own_slots(schedule.drafts[index]), strict=True):
                    if sample := self._extend(sequence, *(each[index, slot] for each in decoded)):
                        shard.remove(sequence)
                        yield sequence, sample
                    elif sequence.request.on_tokens:
                        sequence.request.on_tokens(sequence.answer)

    def _prefill(self) -> None:
        admission = self.scheduler.admit()
        mesh_context = self._mesh_context
        batches = PrefillBatch.all_of(admission, self.scheduler.config.prefill_chunk, self._plan.pages_per_sequence)
        self._copy_pages(admission.prefix_copies)
        for batch in self._few_at_a_time(batches):
            arguments = mesh_context, self._decoder, self._lora, self._cache, batch
            self._cache = self._profiler.call("prefill", decoding.prefill, *arguments)
        self._copy_pages(admission.page_copies)
        for sources, destinations in self._few_at_a_time(side_by_side(admission.state_copies)):
            self._cache = copy_state(mesh_context, self._cache, sources, destinations)
        self.tokens["prefilled"] += sum(admission.tokens)

    def _copy_pages(self, copies: list[list[tuple[int, int]]]) -> None:
        layers = len(self._decoder.architecture.attention_layers)
        for sources, destinations in self._few_at_a_time(side_by_side(copies)):
            self._cache = copy_page(self._mesh_context, self._cache, sources, destinations, layers)

    def _few_at_a_time(self, work: Iterable[_T]) -> Iterator[_T]:
        """Lets the devices catch up now and then. XLA's CPU runtime can deadlock with 32 calls behind a collective."""
        for item in work:
            if next(self._calls) % _MOST_QUEUED == 0:
                jax.block_until_ready(self._cache)
            yield item

    def _decode(self, schedule: Schedule) -> decoding.Decoded:
        plan = self._plan
        batch = DecodeBatch.of(schedule, plan.pages_per_sequence, plan.draft_window)
        static = self._mesh_context, self._stop_rule.token_ids, plan.draft_tokens
        arguments = self._decoder, self._lora, self._cache, batch, np.int32(self.scheduler.fewest_running(schedule))
        self._cache, decoded = self._profiler.call("decode", decoding.decode, *static, *arguments)
        return jax.device_get(decoded)

    def _extend(
        self, sequence: Sequence, tokens: Any, logprobs: Any, count: Any, steps: Any, hits: Any
    ) -> Sample | None:
        """Adds new tokens up to the stop, and returns the sample if it is complete."""
        check_finite(logprobs[:count])
        sequence.count_hits(int(hits), int(count))
        max_chars = sequence.request.max_chars
        for index, (token, logprob) in enumerate(zip(tokens[:count].tolist(), logprobs.tolist(), strict=False)):
            sequence.answer.append(token)
            sequence.logprobs.append(logprob)
            sequence.accepted_drafts += index >= int(steps)
            self.tokens["sampled"] += 1
            if self._stop_rule(sequence.answer):
                return sequence.as_sample("stop")
            if not sequence.tokens_left:
                return sequence.as_sample("length")
            if max_chars is not None:
                sequence.chars += self._stop_rule.fewest_chars(token)
                if sequence.chars > max_chars:
                    return sequence.as_sample("abort")
        return None
