"""One replica's sampling: the scheduler decides, and the compiled programs do."""

from collections import Counter, deque
from collections.abc import Iterator, Mapping

import jax
import numpy as np

from gzero_jax.engine import decoding
from gzero_jax.engine.layout import Layout
from gzero_jax.engine.scheduler import Job
from gzero_jax.engine.tracing import Tracer
from gzero_jax.errors import UserError
from gzero_jax.model.decoder import Decoder
from gzero_jax.model.lora import Adapter
from gzero_jax.policy import Request, Role, Sample, StopRule
from gzero_jax.progress import TokenKind


class Replica:
    """Roles without an adapter sample from `decoder` as it is."""

    def __init__(
        self, layout: Layout, decoder: Decoder, adapters: Mapping[Role, Adapter], stop_rule: StopRule, tracer: Tracer
    ) -> None:
        self.queue: deque[Request] = deque()
        self.tokens: Counter[TokenKind] = Counter()
        self.slot_steps = 0
        self._target, self._stop_rule, self._tracer = layout.replica, stop_rule, tracer
        self._decoder, self._adapters = decoder, tuple(adapters.values())
        self._cache = decoding.empty_cache(self._target, decoder.architecture, layout.pages)
        self._scheduler = layout.scheduler(self.queue, adapters)

    def advance(self, steps: int) -> Iterator[tuple[Request, Sample]]:
        """Decodes for at least this many steps, or until no work is left. Yields the samples that end."""
        scheduler = self._scheduler
        while scheduler.unfinished and steps > 0:
            self._admit()
            seated, slots = scheduler.seat()
            fewest = np.int32(scheduler.fewest_running(sum(map(len, seated)), slots.tokens_RS.shape[1]))
            state = self._decoder, self._adapters, self._cache
            self._cache, decoded = self._tracer.call(
                "decode", decoding.decode, self._target, self._stop_rule.token_ids, *state, slots, fewest
            )
            tokens, logprobs, counts = jax.device_get(decoded)
            steps -= int(counts.max())
            self.slot_steps += counts.size * int(counts.max())

            for index, (lane, jobs) in enumerate(zip(scheduler.lanes, seated, strict=True)):
                for slot, job in enumerate(jobs):
                    new = np.s_[index, slot, : counts[index, slot]]
                    if sample := self._extend(job, tokens[new], logprobs[new]):
                        lane.release(job)
                        yield job.request, sample

    def _admit(self) -> None:
        target, layers = self._target, self._decoder.architecture.layers
        while admission := self._scheduler.admit():
            if admission.prefill:
                state = self._decoder, self._adapters, self._cache
                self._cache = self._tracer.call("prefill", decoding.prefill, target, *state, admission.prefill)
            for sources, targets in admission.copies:
                self._cache = decoding.copy_page(target, self._cache, sources, targets, layers)
            self.tokens["prefilled"] += admission.prefilled_tokens

    def _extend(self, job: Job, tokens: np.ndarray, logprobs: np.ndarray) -> Sample | None:
        """Adds new tokens up to the stop, and returns the sample if it is complete."""
        if not np.isfinite(logprobs).all():
            raise UserError("The model's logits are not finite: its weights are damaged, or a rate is far too high.")
        before, stopped = len(job.answer), False
        for token, logprob in zip(tokens.tolist(), logprobs.tolist(), strict=True):
            job.answer.append(token)
            job.logprobs.append(logprob)
            if stopped := self._stop_rule(job.answer):
                break
        self.tokens["sampled"] += len(job.answer) - before
        if not stopped and job.budget:
            return None
        return Sample(tuple(job.answer), np.array(job.logprobs, np.float32), "stop" if stopped else "length")
