"""Sampling on all replicas. Every host learns of every sample, in the same order.

Replicas share no device program. After each few decode steps they send a report of what has ended, and read the
reports before that one. So a replica waits for another only if that one falls a whole report behind.
"""

import contextlib
import dataclasses
import itertools
import math
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import jax

from gzero_jax.engine.mesh.plan import ExecutionPlan
from gzero_jax.engine.mesh.sharding import local_view
from gzero_jax.engine.profiling import Profiler
from gzero_jax.engine.sampling.replica import Replica
from gzero_jax.errors import Stopped, explaining_memory_errors
from gzero_jax.io.hosts import Hosts
from gzero_jax.io.progress import Progress
from gzero_jax.model.decoder import Decoder
from gzero_jax.model.multi_lora import LoraStack
from gzero_jax.policy import Paused, Request, Sample, Samples, StopRule
from gzero_jax.scheduling.block_manager import MAX_DECODE_STEPS, Sequence


@dataclass
class Sampler:
    plan: ExecutionPlan
    stop_rule: StopRule
    hosts: Hosts
    progress: Progress
    profiler: Profiler
    decode_steps: int = 0
    """The decode steps so far. Of replicas that decode side by side, the one with the most counts."""
    slot_steps: int = 0
    """Slots times decode steps so far. The sampled tokens over this give the share of slots that were busy."""

    def run(
        self,
        decoder: Decoder,
        lora: LoraStack,
        adapter_of: Callable[[Request], int],
        queue: deque[Request],
        passes: int,
    ) -> Samples:
        """Drains the queue. The progress bar expects `passes` samples for each request that is in it now."""
        waited_for = sum(not request.in_background for request in queue)
        if not waited_for:
            return
        plan = self.plan
        decoder, lora = jax.tree.map(lambda x: local_view(x, plan.replica_context.mesh), (decoder, lora))
        with _on_the_devices(plan):
            # The cache lives only as long as this loop, which leaves its memory to training.
            exchange = _Exchange(self, Replica(plan, decoder, lora, self.stop_rule, self.profiler))
        with self.progress.task("sampling", waited_for * passes) as task:
            # A caller that closes this generator has what it needs, and the background goes on in its next call.
            with contextlib.suppress(GeneratorExit):
                while (queue or exchange.waited_for) and not exchange.stopping:
                    exchange.route(queue, adapter_of)
                    exchange.decode_and_send()
                    while exchange.is_due():
                        ended = exchange.receive()
                        for done, each in enumerate(ended):
                            yield each
                            left = len(ended) - done + len(queue) + exchange.waited_for
                            task.total = max(task.total, task.done + left)
                            task.advance()
                        self.progress.end_step()
                if exchange.stopping:
                    raise Stopped
            queue.extend(exchange.pause_background())


class _Router:
    """A router that gives each request to the least busy replica, but no more than it needs to keep its slots full.

    A paused request goes back to the replica that has its beginning. Every host routes alike, and so knows each
    request by the same id.
    """

    def __init__(self, replicas: int, total_slots: int) -> None:
        self._capacity = math.inf if replicas == 1 else 2 * total_slots // replicas
        self._loads = [0] * replicas
        self._ids = itertools.count()
        self.in_flight: dict[int, tuple[Request, int]] = {}
        """Each request with its replica, keyed by its id."""

    def route(self, queue: deque[Request]) -> Iterator[tuple[int, Request, int]]:
        """Takes requests from the queue for as long as a replica has room. Yields each between its id and replica."""
        while queue and min(self._loads) < self._capacity:
            request_id = next(self._ids)
            request = queue.popleft()
            replica = request.paused.replica if request.paused else self._loads.index(min(self._loads))
            self.in_flight[request_id] = request, replica
            self._loads[replica] += 1
            yield request_id, request, replica

    def finish(self, request_id: int) -> Request:
        request, replica = self.in_flight.pop(request_id)
        self._loads[replica] -= 1
        return request


class _Exchange:
    """The requests of one call that are on the replicas, and the reports about them."""

    def __init__(self, sampler: Sampler, replica: Replica) -> None:
        self.stopping = False
        self._sampler = sampler
        self._plan = plan = sampler.plan
        self._replica = replica
        self._waiting = {in_background: deque[Request]() for in_background in (False, True)}
        self._routers = {in_background: _Router(plan.replicas, plan.slots) for in_background in (False, True)}
        self._own_ids: dict[Sequence, int] = {}
        self._tickets = deque[int]()

    @property
    def waited_for(self) -> int:
        return len(self._waiting[False]) + len(self._routers[False].in_flight)

    def route(self, queue: deque[Request], adapter_of: Callable[[Request], int]) -> None:
        while queue:
            self._waiting[queue[0].in_background].append(queue.popleft())
        for in_background, requests in self._waiting.items():
            for request_id, request, replica in self._routers[in_background].route(requests):
                if replica == self._plan.replica_index:
                    sequence = Sequence(request, adapter_of(request), in_background)
                    self._own_ids[sequence] = request_id
                    self._replica.scheduler.add(sequence)

    def decode_and_send(self) -> None:
        """Decodes, and sends the replica's report if this host is the one that speaks for it."""
        replica = self._replica
        with _on_the_devices(self._plan):
            samples = replica.advance(1 if self._plan.replicas == 1 else MAX_DECODE_STEPS)
            ended = [(each.in_background, self._own_ids.pop(each), sample.as_json()) for each, sample in samples]
        report = {"ended": ended, "tokens": replica.tokens, "steps": replica.steps, "slot_steps": replica.slot_steps}
        speaks = self._plan.replica_context.mesh.devices.flat[0].process_index == jax.process_index()
        self._tickets.append(self._sampler.hosts.send(report if speaks else None))

    def is_due(self) -> bool:
        """Whether the oldest report has to be read before decoding goes on."""
        return len(self._tickets) > (0 if self._plan.replicas == 1 or self.stopping else 1)

    def receive(self) -> list[tuple[Request, Sample]]:
        """Reads the oldest reports. Hands the background its samples, and returns the others."""
        sampler = self._sampler
        messages, stop = sampler.hosts.receive(self._tickets.popleft())
        self.stopping |= stop
        reports = list(filter(None, messages))
        sampler.decode_steps += max(report["steps"] for report in reports)
        ended = []
        for report in reports:
            for in_background, request_id, sample in report["ended"]:
                request = self._routers[in_background].finish(request_id)
                if request.on_end:
                    request.on_end(request, Sample.from_json(sample))
                else:
                    ended.append((request, Sample.from_json(sample)))
            for kind, count in report["tokens"].items():
                sampler.progress.count(kind, count)
            sampler.slot_steps += report["slot_steps"]
        return ended

    def pause_background(self) -> list[Request]:
        """What the background has not finished. It sends nothing: a host may be failing."""
        routed = self._routers[True].in_flight
        while routed and self._tickets:
            self.receive()
        begun = [each for each in self._replica.scheduler.in_background() if each.answer]
        so_far = {self._own_ids[each]: each.as_sample("abort") for each in begun}
        paused = [
            dataclasses.replace(request, paused=Paused(replica, so_far.get(request_id)))
            for request_id, (request, replica) in routed.items()
        ]
        return [*paused, *self._waiting[True]]


def _on_the_devices(plan: ExecutionPlan) -> contextlib.AbstractContextManager[None]:
    return explaining_memory_errors(plan.advice_on_memory("sampling"))
