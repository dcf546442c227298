"""Continuous batching: which sequence holds which slot and which cache pages. Host code, with no JAX.

Sequences are served first come, first served. They take pages as they grow, and those with the same prompt
share its pages. When a lane runs out, its youngest sequence gives its pages back, waits, and is prefilled again.
"""

import math
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from gzero_jax.policy import Request, Role

PAGE = 64
"""Tokens in a cache page."""
MAX_STEPS = 32
"""The most decode steps in one dispatch."""

_BASE_MODEL = -1


class Prefill(NamedTuple):
    tokens_RT: Any
    positions_RT: Any
    reach_RT: Any
    cells_RT: Any
    adapter_RT: Any


class Slots(NamedTuple):
    """Each slot's next input token, and all else that decoding needs to know of it. Idle slots are zero."""

    tokens_RS: Any
    positions_RS: Any
    budget_RS: Any
    shared_RS: Any
    adapter_RS: Any
    temperature_RS: Any
    keys_RS2: Any
    pages_RSN: Any


@dataclass(eq=False)
class Job:
    request: Request
    answer: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    pages: list[int] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.key = self.request.key.entropy().generate_state(2)

    @property
    def cached(self) -> int:
        """Tokens whose keys and values are in the cache: all but the last, which is the next input."""
        return len(self.request.prompt) + len(self.answer) - 1

    @property
    def budget(self) -> int:
        return self.request.max_tokens - len(self.answer)

    @property
    def pages_lacking(self) -> int:
        """For the next dispatch."""
        return math.ceil((self.cached + min(MAX_STEPS, self.budget)) / PAGE) - len(self.pages)


class Lane:
    def __init__(self, pages: int) -> None:
        self.jobs: list[Job] = []
        """Prefilled, oldest first. Those beyond the slots are ready to take the next free one."""
        self.free = list(range(pages - 1, 0, -1))  # Page 0 takes the writes of padding and idle slots.
        self._holders: Counter[int] = Counter()

    def sibling(self, job: Job) -> Job | None:
        """A job whose pages hold this one's prompt."""
        request = job.request
        same = (
            other
            for other in self.jobs
            if other.request.role is request.role and other.request.prompt == request.prompt
        )
        return None if job.answer else next(same, None)

    def give(self, job: Job, pages: Sequence[int]) -> None:
        job.pages += pages
        self._holders.update(pages)

    def grow(self, job: Job) -> None:
        self.give(job, [self.free.pop() for _ in range(job.pages_lacking)])

    def release(self, job: Job) -> None:
        self.jobs.remove(job)
        self._holders.subtract(job.pages)
        self.free += [page for page in job.pages if not self._holders[page]]
        job.pages = []


class Admission(NamedTuple):
    """The device work that new jobs need: one prefill, then page copies as [(source, target) per lane]."""

    prefill: Prefill | None
    prefilled_tokens: int
    copies: list[np.ndarray]


class Scheduler:
    def __init__(
        self,
        queue: deque[Request],
        adapter_index: Mapping[Role, int],
        *,
        lanes: int,
        pages: int,
        pages_per_sequence: int,
        batch_sizes: Sequence[int],
        prefill_lengths: Sequence[int],
    ) -> None:
        self.lanes = [Lane(pages) for _ in range(lanes)]
        self._queue = queue
        self._waiting: deque[Job] = deque()
        self._adapter_index = adapter_index
        self._pages_per_sequence = pages_per_sequence
        self._batch_sizes, self._slots = batch_sizes, batch_sizes[-1]
        self._prefill_lengths = prefill_lengths

    @property
    def unfinished(self) -> int:
        return len(self._queue) + len(self._waiting) + sum(len(lane.jobs) for lane in self.lanes)

    def admit(self) -> Admission | None:
        """Takes on jobs for the free slots, and more as long as they fill the same prefill. None if none fits."""
        rows: list[list[Job]] = [[] for _ in self.lanes]
        copies: list[list[tuple[int, int]]] = [[] for _ in self.lanes]
        used, admitted = [0] * len(self.lanes), False
        length = self._prefill_lengths[:2][-1]
        while job := self._next_job():
            for index, lane in sorted(enumerate(self.lanes), key=lambda entry: len(entry[1].jobs)):
                sibling = lane.sibling(job)
                shared = sibling.pages[: job.cached // PAGE] if sibling else []
                tokens = 0 if sibling else job.cached
                has_slot = len(lane.jobs) < self._slots
                rides_along = tokens > 0 and any(used) and len(lane.jobs) < 2 * self._slots
                fits_row = not used[index] or used[index] + tokens <= length
                # Some pages stay free for running jobs to grow into, or this one would be evicted at once.
                fits_cache = job.pages_lacking - len(shared) + len(lane.jobs) // 4 <= len(lane.free)
                if (has_slot or rides_along) and fits_row and fits_cache:
                    break
            else:
                break
            lane.jobs.append(self._waiting.popleft())
            lane.give(job, shared)
            lane.grow(job)
            admitted = True
            if tokens:
                rows[index].append(job)
                used[index] += tokens
                length = max(length, _smallest(self._prefill_lengths, tokens))
            elif sibling and job.cached % PAGE:
                # The prompt's last page is only part full, and each job writes its own answer into it.
                copies[index].append((sibling.pages[len(shared)], job.pages[len(shared)]))
        if not admitted:
            return None
        prefill = self._pack(rows, _smallest(self._prefill_lengths, max(used))) if any(used) else None
        waves = [
            np.array([pairs[wave] if wave < len(pairs) else (0, 0) for pairs in copies], np.int32).T
            for wave in range(max(map(len, copies)))
        ]
        return Admission(prefill, sum(used), waves)

    def seat(self) -> tuple[list[list[Job]], Slots]:
        """Each lane's jobs for the next dispatch, with room for it, in the smallest batch that holds them."""
        for lane in self.lanes:
            while sum(job.pages_lacking for job in lane.jobs[: self._slots]) > len(lane.free):
                self._waiting.appendleft(lane.jobs[-1])
                lane.release(lane.jobs[-1])
        seated = [lane.jobs[: self._slots] for lane in self.lanes]
        shape = (len(self.lanes), _smallest(self._batch_sizes, max(map(len, seated))))
        tokens, positions, budget, shared, adapter = np.zeros((5, *shape), np.int32)
        temperature, keys = np.zeros(shape, np.float32), np.zeros((*shape, 2), np.uint32)
        pages = np.zeros((*shape, self._pages_per_sequence), np.int32)
        for index, (lane, jobs) in enumerate(zip(self.lanes, seated, strict=True)):
            for job in jobs:
                lane.grow(job)
            first_page, sharers = max(Counter(job.pages[0] for job in jobs).items(), key=lambda e: e[1], default=(0, 0))
            for slot, job in enumerate(jobs):
                at, request = (index, slot), job.request
                tokens[at], positions[at], budget[at] = (job.answer or request.prompt)[-1], job.cached, job.budget
                adapter[at] = self._adapter_index.get(request.role, _BASE_MODEL)
                temperature[at], keys[at] = request.temperature, job.key
                pages[at][: len(job.pages)] = job.pages
                if sharers > 1 and job.pages[0] == first_page:
                    shared[at] = (len(request.prompt) - 1) // PAGE
        return seated, Slots(tokens, positions, budget, shared, adapter, temperature, keys, pages)

    def fewest_running(self, running: int, batch_size: int) -> int:
        """The count of running slots under which a dispatch should return: to refill, or to shrink the batch."""
        if self.unfinished > running:
            return running - running // 16
        smaller = [size for size in self._batch_sizes if size < batch_size]
        return min(running, max(smaller, default=0) * len(self.lanes) + 1)

    def _next_job(self) -> Job | None:
        if not self._waiting and self._queue:
            self._waiting.append(Job(self._queue.popleft()))
        return self._waiting[0] if self._waiting else None

    def _pack(self, rows: list[list[Job]], length: int) -> Prefill:
        tokens, positions, cells, adapter = np.zeros((4, len(rows), length), np.int32)
        reach = np.tile(np.arange(1, length + 1, dtype=np.int32), (len(rows), 1))
        for index, jobs in enumerate(rows):
            start = 0
            for job in jobs:
                span, offsets = np.s_[index, start : start + job.cached], np.arange(job.cached)
                start += job.cached
                tokens[span], positions[span], reach[span] = (*job.request.prompt, *job.answer)[:-1], offsets, start
                cells[span] = np.take(job.pages, offsets // PAGE) * PAGE + offsets % PAGE
                adapter[span] = self._adapter_index.get(job.request.role, _BASE_MODEL)
        return Prefill(tokens, positions, reach, cells, adapter)


def _smallest(sizes: Sequence[int], needed: int) -> int:
    return min(size for size in sizes if size >= needed)
