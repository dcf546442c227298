"""Several runs on one engine, with one decode batch.

Each run is plain code in a greenlet, and gives way only where it waits for samples. Once all of them wait, their
queues are sampled as one. They go on, one after the other, when that is done: training needs the cache's memory.
Nothing depends on timing, so all hosts switch between runs at the same points.
"""

import contextlib
import dataclasses
import itertools
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

import numpy as np
from greenlet import getcurrent, greenlet

from gzero_jax.io.hosts import Hosts
from gzero_jax.io.progress import Progress
from gzero_jax.policy import Backend, Counters, Request, Role, Sample, Samples, TrainablePolicy

_Run = TypeVar("_Run")
_T = TypeVar("_T")
_Askers = dict[Request, list[tuple["InterleavedBackend", Request]]]
"""For each request that is sampled, the runs that asked for it, with their own requests."""


class SharedBackend(Backend, TrainablePolicy, Protocol):
    def fork(self) -> "SharedBackend":
        """A backend for the next `Request.run`. Each samples for all."""

    def is_adapted(self, role: Role) -> bool: ...


@dataclass
class _Call:
    """A run's call of `sample`."""

    queue: deque[Request]
    roles: Collection[Role]
    is_open: bool = True


class InterleavedBackend:
    """One run's backend. Its counters have that run's own work, and an equal share of the sampling that it joins."""

    def __init__(self, interleaver: "Interleaver", own: SharedBackend) -> None:
        self.own = own
        self.machine, self.chunk_sizes, self.is_coarse = own.machine, own.chunk_sizes, own.is_coarse
        self.score, self.update, self.reset_optimizer = own.score, own.update, own.reset_optimizer
        self.snapshot, self.top_logprobs = own.snapshot, own.top_logprobs
        self.greenlet = greenlet()
        self.call: _Call | None = None
        self.adapted: set[Role] = set()
        """The roles that differed from the base model at the start of that call."""
        self.stage = ""
        self.used = np.zeros(len(Counters._fields))
        self._interleaver = interleaver

    def counters(self) -> Counters:
        self._interleaver.charge()
        return Counters(*self.used.tolist())

    def sample(self, queue: deque[Request], roles: Collection[Role]) -> Samples:
        if all(request.in_background for request in queue):
            return
        self.call = call = _Call(queue, roles)
        self.adapted = set(filter(self.own.is_adapted, Role))
        try:
            while ended := self._give_way():
                yield ended
        except GeneratorExit:
            call.is_open = False
            if getcurrent() is self.greenlet:  # Otherwise the run has failed, and this is only being cleaned up.
                self._give_way()
            raise

    def _give_way(self) -> tuple[Request, Sample] | None:
        """Returns the next sample, or None once the sampling of all runs is over."""
        assert self.greenlet.parent
        return self.greenlet.parent.switch()


class _MergedQueue:
    """The runs' requests as one queue. Equal requests of the base model are sampled once, for all that made them."""

    def __init__(self, run_of: Callable[[InterleavedBackend, Role], int]) -> None:
        self.queue = deque[Request]()
        self.waiting: _Askers = {}
        self._in_background: _Askers = {}
        self._run_of = run_of

    def take(self, calls: Mapping[InterleavedBackend, _Call]) -> None:
        """Empties the calls' queues by turns, so that each run's first requests come first."""
        taken = []
        for run, call in calls.items():
            taken.append([(run, request) for request in sorted(call.queue, key=lambda each: each.in_background)])
            call.queue.clear()
        for run, request in filter(None, itertools.chain(*itertools.zip_longest(*taken))):
            askers, on_end = (self._in_background, self._hand_out) if request.in_background else (self.waiting, None)
            merged = dataclasses.replace(request, run=self._run_of(run, request.role), on_end=on_end)
            if merged not in askers:
                self.queue.append(merged)
            askers.setdefault(merged, []).append((run, request))

    def give_back(self, calls: Mapping[InterleavedBackend, _Call]) -> None:
        """Returns the paused requests of the background to the queues that they came from."""
        for merged in self.queue:
            for run, request in self._in_background[merged] if merged.in_background else ():
                calls[run].queue.append(dataclasses.replace(request, paused=merged.paused))

    def _hand_out(self, merged: Request, sample: Sample) -> None:
        for _, request in self._in_background.pop(merged):
            assert request.on_end
            request.on_end(request, sample)


class Interleaver:
    def __init__(self, backends: Sequence[SharedBackend], progress: Progress, hosts: Hosts) -> None:
        self.backends = [InterleavedBackend(self, backend) for backend in backends]
        self._engine = backends[0].fork()
        self._progress = progress
        self._hosts = hosts
        self._working: Sequence[InterleavedBackend] = ()
        self._mark = self._engine.counters()

    def map(self, function: Callable[[_Run], _T], runs: Sequence[_Run]) -> list[_T]:
        """Calls the function on the run of each backend, side by side. What ends one call early is raised in all."""
        results: dict[int, _T] = {}
        with self._hosts.deferring_signals():
            try:
                for index, run in enumerate(self.backends):
                    run.greenlet = greenlet(lambda index=index: results.update({index: function(runs[index])}))
                    self._resume(run)
                while waiting := [run for run in self.backends if run.greenlet]:
                    self._sample({run: run.call for run in waiting if run.call})
                    for run in waiting:
                        self._resume(run, None)
            except BaseException as error:
                for run in self.backends:  # Each saves its work on its way out.
                    with contextlib.suppress(type(error)):
                        if run.greenlet:
                            run.greenlet.throw(error)
                raise
        return [results[index] for index in range(len(runs))]

    def charge(self) -> None:
        """Splits what has been used since the last call among the runs that were at work."""
        then, self._mark = self._mark, self._engine.counters()
        for run in self._working:
            run.used += np.subtract(self._mark, then) / len(self._working)

    def _sample(self, calls: dict[InterleavedBackend, _Call]) -> None:
        merged = _MergedQueue(self._run_of)
        merged.take(calls)
        self._work_for(list(calls), "all seeds")
        roles = {role for call in calls.values() for role in call.roles}
        with contextlib.closing(self._engine.sample(merged.queue, roles)) as samples:
            for ended, sample in samples:
                for run, request in merged.waiting.pop(ended):
                    if calls[run].is_open:
                        run.greenlet.switch((request, sample))
                        merged.take({run: calls[run]} if calls[run].is_open else {})
                if not any(calls[run].is_open for askers in merged.waiting.values() for run, _ in askers):
                    break
        merged.give_back(calls)

    def _resume(self, run: InterleavedBackend, *value: None) -> None:
        self._work_for([run], run.stage)
        run.greenlet.switch(*value)
        run.stage = self._progress.stage

    def _work_for(self, runs: Sequence[InterleavedBackend], stage: str) -> None:
        self.charge()
        self._working = runs
        self._progress.stage = stage

    def _run_of(self, run: InterleavedBackend, role: Role) -> int:
        """The run's own index; or for a role that is still the base model, that of the engine, which has no adapter."""
        return self.backends.index(run) if role in run.adapted else len(self.backends)
