"""Sampling on all replicas. Every host learns of every sample, in the same order.

Replicas share no device program. After each few decode steps they send a report of what has ended, and read the
reports before that one. So a replica waits for another only if that one falls a whole report behind.
"""

from collections import deque
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import jax

from gzero_jax.engine.compilation_cache import compiling_for
from gzero_jax.engine.mesh.plan import ExecutionPlan
from gzero_jax.engine.mesh.sharding import local_view
from gzero_jax.engine.profiling.profiler import Profiler
from gzero_jax.engine.sampling.block_manager import MAX_DECODE_STEPS
from gzero_jax.engine.sampling.replica import Replica
from gzero_jax.engine.sampling.router import Router
from gzero_jax.errors import Stopped
from gzero_jax.io.hosts import Hosts
from gzero_jax.io.progress import Progress
from gzero_jax.model.decoder import Decoder
from gzero_jax.model.multi_lora import LoraStack
from gzero_jax.policy import Request, Role, Sample, Samples, StopRule


@dataclass
class Sampler:
    plan: ExecutionPlan
    stop_rule: StopRule
    hosts: Hosts
    progress: Progress
    profiler: Profiler
    slot_steps: int = 0
    """Slots times decode steps so far. The sampled tokens over this give the share of slots that were busy."""

    def run(
        self,
        decoder: Decoder,
        lora: LoraStack,
        adapter_index: Mapping[Role, int],
        queue: deque[Request],
        passes: int,
        on_step_end: Callable[[], None],
    ) -> Samples:
        """Drains the queue. The progress bar expects `passes` samples for each request that is in it now."""
        if not queue:
            return
        plan = self.plan
        decoder, lora = jax.tree.map(lambda x: local_view(x, plan.replica_context.mesh), (decoder, lora))
        with self._compiling():
            # The cache lives only as long as this loop, which leaves its memory to training.
            replica = Replica(plan, decoder, lora, adapter_index, self.stop_rule, self.profiler)
        router = Router(plan.replicas, plan.slots, plan.replica_index, replica.queue)
        alone = plan.replicas == 1
        tickets = deque[int]()
        stopping = False
        with self.progress.task("sampling", len(queue) * passes) as task:
            while (queue or router.in_flight) and not stopping:
                router.route(queue)
                tickets.append(self.hosts.send(self._advance(replica, router, 1 if alone else MAX_DECODE_STEPS)))
                while len(tickets) > (0 if alone or stopping else 1):
                    reports, stop = self.hosts.receive(tickets.popleft())
                    stopping |= stop
                    for report in filter(None, reports):
                        for request_id, sample in report["ended"]:
                            yield router.finish(request_id), Sample.from_json(sample)
                            task.total = max(task.total, task.done + 1 + len(queue) + router.in_flight)
                            task.advance()
                        for kind, count in report["tokens"].items():
                            self.progress.count(kind, count)
                        self.slot_steps += report["slot_steps"]
                    on_step_end()
            if stopping:
                raise Stopped

    def _compiling(self) -> AbstractContextManager[None]:
        return compiling_for(self.plan.replica_context.hardware, self.plan.replica_context.mesh.devices.flat)

    def _advance(self, replica: Replica, router: Router, steps: int) -> dict[str, Any] | None:
        """Decodes, and returns the replica's report if this host is the one that speaks for it."""
        replica.tokens.clear()
        replica.slot_steps = 0
        with self._compiling():
            ended = [(router.take_id(request), sample.as_json()) for request, sample in replica.advance(steps)]
        if self.plan.replica_context.mesh.devices.flat[0].process_index != jax.process_index():
            return None
        return {"ended": ended, "tokens": replica.tokens, "slot_steps": replica.slot_steps}
