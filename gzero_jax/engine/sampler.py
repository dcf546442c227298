"""Sampling on all replicas. Every host deals the requests out alike, and learns of every sample in the same order.

Replicas share no device program. After each tick they post what has ended, and read what all posted a tick
earlier, so a replica waits for another only if that one falls a whole tick behind.
"""

import itertools
import math
from collections import deque
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import jax

from gzero_jax.engine.compilation_cache import compiling_for
from gzero_jax.engine.layout import Layout
from gzero_jax.engine.replica import Replica
from gzero_jax.engine.scheduler import MAX_STEPS
from gzero_jax.engine.sharding import local_view
from gzero_jax.engine.tracing import Tracer
from gzero_jax.errors import Stopped
from gzero_jax.hosts import Hosts
from gzero_jax.model.decoder import Decoder
from gzero_jax.model.lora import Adapter
from gzero_jax.policy import Request, Role, Sample, Samples, StopRule
from gzero_jax.progress import Progress


@dataclass
class Sampler:
    layout: Layout
    stop_rule: StopRule
    hosts: Hosts
    progress: Progress
    tracer: Tracer
    slot_steps: int = 0
    """Slots times decode steps so far. Over this, the sampled tokens give the share of slots that were busy."""

    def run(self, decoder: Decoder, adapters: Mapping[Role, Adapter], queue: deque[Request], passes: int) -> Samples:
        """`passes` only informs the estimate of time left."""
        if not queue:
            return
        layout, alone = self.layout, self.layout.replicas == 1
        decoder, adapters = jax.tree.map(lambda array: local_view(array, layout.replica.mesh), (decoder, adapters))
        with self._compiling():
            # The cache lives only as long as this loop, which leaves its memory to training.
            replica = Replica(layout, decoder, adapters, self.stop_rule, self.tracer)
        dealer, tickets = _Dealer(layout, replica.queue), deque[int]()
        with self.progress.task("sampling", len(queue) * passes) as task:
            stopping = False
            while (queue or dealer.open) and not stopping:
                dealer.deal(queue)
                tickets.append(self.hosts.post(self._tick(replica, dealer, 1 if alone else MAX_STEPS)))
                while len(tickets) > (0 if alone or stopping else 1):
                    reports, stop = self.hosts.collect(tickets.popleft())
                    stopping |= stop
                    for report in filter(None, reports):
                        for number, sample in report["ended"]:
                            yield dealer.close(number), Sample.from_json(sample)
                            task.total = max(task.total, task.done + 1 + len(queue) + dealer.open)
                            task.advance()
                        for kind, count in report["tokens"].items():
                            self.progress.count(kind, count)
                        self.slot_steps += report["slot_steps"]
            if stopping:
                raise Stopped

    def _compiling(self) -> AbstractContextManager[None]:
        return compiling_for(self.layout.replica.hardware, self.layout.replica.mesh.devices.flat)

    def _tick(self, replica: Replica, dealer: "_Dealer", steps: int) -> dict[str, Any] | None:
        """What the replica did, if this host is the one that speaks for it."""
        replica.tokens.clear()
        replica.slot_steps = 0
        with self._compiling():
            ended = [(dealer.number(request), sample.as_json()) for request, sample in replica.advance(steps)]
        if self.layout.replica.mesh.devices.flat[0].process_index != jax.process_index():
            return None
        return {"ended": ended, "tokens": replica.tokens, "slot_steps": replica.slot_steps}


class _Dealer:
    """Gives each request to the replica with the fewest. None gets more than it needs to keep its slots full."""

    def __init__(self, layout: Layout, own_queue: deque[Request]) -> None:
        self._own, self._own_queue = layout.replica_index, own_queue
        self._most = math.inf if layout.replicas == 1 else 2 * layout.slots // layout.replicas
        self._loads = [0] * layout.replicas
        self._dealt: dict[int, tuple[Request, int]] = {}
        self._numbers, self._own_numbers = itertools.count(), dict[Request, deque[int]]()

    @property
    def open(self) -> int:
        return len(self._dealt)

    def deal(self, queue: deque[Request]) -> None:
        while queue and min(self._loads) < self._most:
            number, request, replica = next(self._numbers), queue.popleft(), self._loads.index(min(self._loads))
            self._dealt[number] = request, replica
            self._loads[replica] += 1
            if replica == self._own:
                self._own_numbers.setdefault(request, deque()).append(number)
                self._own_queue.append(request)

    def number(self, own_request: Request) -> int:
        return self._own_numbers[own_request].popleft()

    def close(self, number: int) -> Request:
        request, replica = self._dealt.pop(number)
        self._loads[replica] -= 1
        return request
