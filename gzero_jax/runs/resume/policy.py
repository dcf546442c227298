"""A policy that caches each result, so that the method can run an unfinished stage again from its top."""

import contextlib
import dataclasses
import functools
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar, cast

from gzero_jax.config import RunConfig
from gzero_jax.errors import UserError
from gzero_jax.io.digest import digest
from gzero_jax.io.progress import Progress, say
from gzero_jax.io.shared_path import SharedPath
from gzero_jax.policy import (
    Backend,
    Counters,
    Example,
    LogProbs,
    OptimizerStep,
    Paused,
    Request,
    Role,
    Sample,
    Samples,
    SequenceGroup,
    TopLogprobs,
    TrainablePolicy,
    UpdateResult,
    logprobs_as_text,
    logprobs_from_text,
)
from gzero_jax.policy.losses import Loss
from gzero_jax.runs.accounting.ledger import LedgerEntry
from gzero_jax.runs.accounting.stopwatch import Stopwatch
from gzero_jax.runs.accounting.usage import TokenUsage
from gzero_jax.runs.resume.cache import ResultCache

_T = TypeVar("_T")


class ResumablePolicy:
    """Wraps a backend. It saves samples and scores as they come, returns saved ones at once, and counts all tokens."""

    def __init__(self, backend: Backend, progress: Progress, config: RunConfig) -> None:
        self._backend = backend
        self.is_coarse = backend.is_coarse
        self._progress = progress
        self._config = config
        self._queue = deque[Request]()
        """The queue that all stages submit to. Between two calls, it holds the requests of the background."""
        self._background: dict[Path, ResultCache] = {}
        """The caches of the stages that those are for."""
        self.usage = TokenUsage()

    def submit(self, folder: SharedPath, requests: Iterable[Request]) -> None:
        """Has idle slots sample the Solver for a stage that will later be `saving_to` this folder."""
        # Its time belongs to the stages in which it is sampled, so its own stopwatch stands still.
        cache = ResultCache(folder, {}, self._config.save_seconds, self._backend.machine, Stopwatch(Counters))
        self._background[folder.path] = cache
        unsaved = (request for request in requests if not cache.sample_for(request))
        self._queue.extend(dataclasses.replace(request, on_end=cache.add_sample) for request in unsaved)

    def discard_background(self) -> None:
        """Removes what was sampled for stages that turned out not to need it."""
        self._queue.clear()
        while self._background:
            self._background.popitem()[1].discard()

    @contextlib.contextmanager
    def saving_to(
        self,
        folder: SharedPath,
        flags: Mapping[str, str],
        on_step_end: Callable[[], None] = lambda: None,
        label: str = "",
    ) -> Iterator[ResultCache]:
        """Caches the block's results in `folder`, which is removed if the block ends well.

        The weights must be those of any earlier try. `on_step_end` is called at the start, and after each piece of
        work on the device.
        """
        backend = self._backend
        self._paused = self._take_from_background(folder)
        cache = ResultCache(folder, flags, self._config.save_seconds, backend.machine, Stopwatch(backend.counters))
        self._cache = cache
        self.usage = TokenUsage()
        if cache.loaded and self._paused is None:
            say(f"{label or self._progress.stage}: going on from {len(cache.loaded):,} saved samples and scores")

        def save_and_call_back() -> None:
            for each in (cache, *self._background.values()):
                each.save_if_due()  # Samples that have ended must not wait for the longest one.
            on_step_end()

        self._progress.listeners.append(save_and_call_back)
        try:
            with folder.hosts.deferring_signals():
                on_step_end()
                folder.hosts.stop_if_asked()
                yield cache
                for each in self._background.values():
                    each.save()
        except BaseException:
            try:
                for each in (cache, *self._background.values()):
                    each.save()
            except UserError as error:
                say(f"The last seconds of work were not saved. {error}")
            raise
        finally:
            self._progress.listeners.remove(save_and_call_back)
        cache.discard()

    def ledger_entry(self, number: int, stage: str) -> LedgerEntry:
        """The work since `saving_to` was entered."""
        stopwatch = self._cache.stopwatch
        return LedgerEntry(number, stage, self._cache.machine, stopwatch.read(), self.usage, stopwatch.decode_steps)

    def sample(self, queue: deque[Request], roles: Collection[Role]) -> Samples:
        queued: dict[Request, Request | None] = dict.fromkeys(queue)
        ended: dict[Request, Sample] = {}
        sampler = self._sample_in_chunks if self._config.deterministic else self._sample_continuously
        try:
            with contextlib.closing(sampler(queue, roles)) as samples, self._cache.stopwatch.timing("sampling"):
                for request, sample in samples:
                    ended[request], waiting = sample, len(queue)
                    yield request, sample
                    queued |= {queue[index]: request for index in range(waiting, len(queue))}
        finally:
            self.usage.add_call(queued, ended, background=self._paused is not None)

    def score(self, role: Role, groups: Sequence[SequenceGroup], for_delta: bool = False) -> list[tuple[LogProbs, ...]]:
        score = functools.partial(self._backend.score, for_delta=for_delta)
        return self._scored("", score, role, groups, logprobs_as_text, logprobs_from_text)

    def top_logprobs(self, role: Role, groups: Sequence[SequenceGroup]) -> list[tuple[TopLogprobs, ...]]:
        score = self._backend.top_logprobs
        return self._scored("top/", score, role, groups, TopLogprobs.as_json, TopLogprobs.from_json)

    def reset_optimizer(self) -> None:
        cast(TrainablePolicy, self._backend).reset_optimizer()

    def snapshot(self, role: Role) -> Callable[[], None]:
        return cast(TrainablePolicy, self._backend).snapshot(role)

    def update(self, role: Role, examples: Sequence[Example], loss: Loss, step: OptimizerStep) -> UpdateResult:
        assert role is not Role.SOLVER or not self._background, "the background needs the Solver as it is"
        self.usage.add("trained", role, [example.group for example in examples])
        with self._cache.stopwatch.timing("training"):
            return cast(TrainablePolicy, self._backend).update(role, examples, loss, step)

    def _take_from_background(self, folder: SharedPath) -> dict[Request, Paused | None] | None:
        """Where each request of a stage that now starts was left off. None if the stage submitted none."""
        if not (cache := self._background.pop(folder.path, None)):
            return None
        cache.save()
        its_own = {request: request.paused for request in self._queue if request.on_end == cache.add_sample}
        self._queue = deque(request for request in self._queue if request not in its_own)
        return its_own

    def _sample_continuously(self, queue: deque[Request], roles: Collection[Role]) -> Samples:
        def take_from_queue() -> Samples:
            while queue:
                request = queue.popleft()
                if saved := self._cache.sample_for(request):
                    yield request, saved
                else:
                    self._queue.append(dataclasses.replace(request, paused=(self._paused or {}).get(request)))

        try:
            yield from take_from_queue()
            with contextlib.closing(self._backend.sample(self._queue, roles)) as samples:
                for request, sample in samples:
                    self._cache.add_sample(request, sample)
                    yield request, sample
                    yield from take_from_queue()
        finally:  # A caller that ends early wants no more of its own.
            self._queue = deque(request for request in self._queue if request.in_background)

    def _sample_in_chunks(self, queue: deque[Request], roles: Collection[Role]) -> Samples:
        """Saves each chunk whole or runs it again whole, so that a sample has the same neighbours in every try."""
        while queue:
            chunk = [queue.popleft() for _ in range(min(len(queue), self._backend.chunk_sizes.samples))]
            saved = {request: sample for request in chunk if (sample := self._cache.sample_for(request))}
            fresh = dict(self._backend.sample(deque(request for request in chunk if request not in saved), roles))
            self._cache.add_samples(fresh)
            for request in chunk:
                yield request, fresh.get(request) or saved[request]

    def _scored(
        self,
        prefix: str,
        score: Callable[[Role, Sequence[SequenceGroup]], list[tuple[_T, ...]]],
        role: Role,
        groups: Sequence[SequenceGroup],
        as_json: Callable[[_T], Any],
        from_json: Callable[[Any], _T],
    ) -> list[tuple[_T, ...]]:
        """What `score` gives for each answer. It is saved under keys with this `prefix`."""
        cache = self._cache
        call = digest((role.value, [(group.prompt, group.answers) for group in groups]))[:32]
        keys = [f"{prefix}{call}/{index}" for index in range(len(groups))]
        scores = {key: tuple(map(from_json, cache.loaded[key])) for key in keys if key in cache.loaded}
        for chunk in self._scoring_chunks(groups):
            if missing := {keys[index]: groups[index] for index in chunk if keys[index] not in scores}:
                with cache.stopwatch.timing("scoring"):
                    scores |= zip(missing, score(role, list(missing.values())), strict=True)
                cache.add({key: list(map(as_json, scores[key])) for key in missing})
        self.usage.add("scored", role, groups)
        return [scores[key] for key in keys]

    def _scoring_chunks(self, groups: Sequence[SequenceGroup]) -> Iterator[range]:
        start = tokens = 0
        for end, group in enumerate(groups, start=1):
            tokens += len(group.prompt) + sum(map(len, group.answers))
            if tokens >= self._backend.chunk_sizes.scored_tokens or end == len(groups):
                yield range(start, end)
                start, tokens = end, 0
