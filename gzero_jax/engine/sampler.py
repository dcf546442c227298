"""The sampling loop: the scheduler decides, and the compiled programs do."""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass

import jax
import numpy as np

from gzero_jax.engine import decoding
from gzero_jax.engine.layout import Layout
from gzero_jax.engine.scheduler import Job
from gzero_jax.engine.tracing import Tracer
from gzero_jax.errors import UserError
from gzero_jax.model.decoder import Decoder
from gzero_jax.model.lora import Adapter
from gzero_jax.policy import Request, Role, Sample, Samples, StopRule
from gzero_jax.progress import Progress


@dataclass
class Sampler:
    layout: Layout
    stop_rule: StopRule
    progress: Progress
    tracer: Tracer
    slot_steps: int = 0
    """Slots times decode steps so far. Over this, the sampled tokens give the share of slots that were busy."""

    def run(self, decoder: Decoder, adapters: Mapping[Role, Adapter], queue: deque[Request], passes: int) -> Samples:
        """Roles without an adapter sample from `decoder` as it is. `passes` only informs the estimate of time left."""
        if not queue:
            return
        layout, target, active = self.layout, self.layout.target, tuple(adapters.values())
        scheduler = layout.scheduler(queue, adapters)
        # The cache lives only as long as this loop, which leaves its memory to training.
        cache = decoding.empty_cache(target, decoder.architecture, layout.pages)
        with self.progress.task("sampling", len(queue) * passes) as task:
            while scheduler.unfinished:
                while admission := scheduler.admit():
                    if admission.prefill:
                        batch = admission.prefill
                        cache = self.tracer.call("prefill", decoding.prefill, target, decoder, active, cache, batch)
                    for sources, targets in admission.copies:
                        cache = decoding.copy_page(target, cache, sources, targets, decoder.architecture.layers)
                    self.progress.count("prefilled", admission.prefilled_tokens)

                seated, slots = scheduler.seat()
                fewest = np.int32(scheduler.fewest_running(sum(map(len, seated)), slots.tokens_RS.shape[1]))
                cache, decoded = self.tracer.call(
                    "decode", decoding.decode, target, self.stop_rule.token_ids, decoder, active, cache, slots, fewest
                )
                tokens, logprobs, counts = jax.device_get(decoded)
                self.slot_steps += counts.size * int(counts.max())

                for index, (lane, jobs) in enumerate(zip(scheduler.lanes, seated, strict=True)):
                    for slot, job in enumerate(jobs):
                        new = np.s_[index, slot, : counts[index, slot]]
                        if sample := self._extend(job, tokens[new], logprobs[new]):
                            lane.release(job)
                            yield job.request, sample
                            task.total = max(task.total, task.done + 1 + scheduler.unfinished)
                            task.advance()

    def _extend(self, job: Job, tokens: np.ndarray, logprobs: np.ndarray) -> Sample | None:
        """Adds new tokens up to the stop, and returns the sample if it is complete."""
        if not np.isfinite(logprobs).all():
            raise UserError("The model's logits are not finite: its weights are damaged, or a rate is far too high.")
        before, stopped = len(job.answer), False
        for token, logprob in zip(tokens.tolist(), logprobs.tolist(), strict=True):
            job.answer.append(token)
            job.logprobs.append(logprob)
            if stopped := self.stop_rule(job.answer):
                break
        self.progress.count("sampled", len(job.answer) - before)
        if not stopped and job.budget:
            return None
        return Sample(tuple(job.answer), np.array(job.logprobs, np.float32), "stop" if stopped else "length")
