"""One replica's sampling: the scheduler decides, and the compiled programs do."""

from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar

import jax
import numpy as np

from gzero_jax.engine.mesh.plan import ExecutionPlan
from gzero_jax.engine.profiling.profiler import Profiler
from gzero_jax.engine.sampling import decoding
from gzero_jax.engine.sampling.batches import DecodeBatch
from gzero_jax.engine.sampling.block_manager import Sequence
from gzero_jax.io.progress import TokenKind
from gzero_jax.model.decoder import Decoder
from gzero_jax.model.multi_lora import LoraStack
from gzero_jax.policy import Request, Role, Sample, StopRule, check_finite

_MOST_QUEUED = 12
_T = TypeVar("_T")


class Replica:
    """Samples the requests in its queue. Roles without an index into `lora` sample from the base model."""

    def __init__(
        self,
        plan: ExecutionPlan,
        decoder: Decoder,
        lora: LoraStack,
        adapter_index: Mapping[Role, int],
        stop_rule: StopRule,
        profiler: Profiler,
    ) -> None:
        self.queue: deque[Request] = deque()
        self.tokens: Counter[TokenKind] = Counter()
        self.slot_steps = 0
        self._mesh_context = plan.replica_context
        self._stop_rule = stop_rule
        self._profiler = profiler
        self._decoder = decoder
        self._lora = lora
        self._cache = decoding.empty_cache(self._mesh_context, decoder.architecture, plan.pages)
        self._scheduler = plan.scheduler(self.queue, adapter_index)

    def advance(self, steps: int) -> Iterator[tuple[Request, Sample]]:
        """Decodes for at least this many steps, or until no work is left. Yields the samples that end."""
        scheduler = self._scheduler
        while scheduler.unfinished and steps > 0:
            self._prefill()
            scheduled, batch = scheduler.schedule()
            fewest_running = scheduler.fewest_running(sum(map(len, scheduled)), batch.tokens_BS.shape[1])
            tokens, logprobs, counts = self._decode(batch, fewest_running)
            steps -= int(counts.max())
            self.slot_steps += counts.size * int(counts.max())

            for index, (shard, sequences) in enumerate(zip(scheduler.shards, scheduled, strict=True)):
                for slot, sequence in enumerate(sequences):
                    new = np.s_[index, slot, : counts[index, slot]]
                    if sample := self._extend(sequence, tokens[new], logprobs[new]):
                        shard.remove(sequence)
                        yield sequence.request, sample

    def _prefill(self) -> None:
        admission = self._scheduler.admit()
        mesh_context, layers = self._mesh_context, self._decoder.architecture.layers
        for batch in self._few_at_a_time(admission.prefills):
            arguments = mesh_context, self._decoder, self._lora, self._cache, batch
            self._cache = self._profiler.call("prefill", decoding.prefill, *arguments)
        for sources, destinations in self._few_at_a_time(admission.copies):
            self._cache = decoding.copy_page(mesh_context, self._cache, sources, destinations, layers)
        self.tokens["prefilled"] += admission.prefilled_tokens

    def _few_at_a_time(self, work: Iterable[_T]) -> Iterator[_T]:
        """Lets the devices catch up now and then. XLA's CPU runtime can deadlock with 32 calls behind a collective."""
        for count, item in enumerate(work, start=1):
            if count % _MOST_QUEUED == 0:
                jax.block_until_ready(self._cache)
            yield item

    def _decode(self, batch: DecodeBatch, fewest_running: int) -> decoding.Decoded:
        static = self._mesh_context, self._stop_rule.token_ids
        arguments = self._decoder, self._lora, self._cache, batch, np.int32(fewest_running)
        self._cache, decoded = self._profiler.call("decode", decoding.decode, *static, *arguments)
        return jax.device_get(decoded)

    def _extend(self, sequence: Sequence, tokens: Any, logprobs: Any) -> Sample | None:
        """Adds new tokens up to the stop, and returns the sample if it is complete."""
        check_finite(logprobs)
        stopped = False
        for token, logprob in zip(tokens.tolist(), logprobs.tolist(), strict=True):
            sequence.answer.append(token)
            sequence.logprobs.append(logprob)
            self.tokens["sampled"] += 1
            stopped = self._stop_rule(sequence.answer)
            if stopped:
                break
        if not stopped and sequence.tokens_left:
            return None
        return Sample(tuple(sequence.answer), np.array(sequence.logprobs, np.float32), "stop" if stopped else "length")
