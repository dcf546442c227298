"""A policy that saves each result, and recalls it after a restart. The method just runs a stage from its top."""

import contextlib
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from gzero_jax.config import ResumeConfig
from gzero_jax.digest import digest
from gzero_jax.errors import UserError
from gzero_jax.hosts import Hosts
from gzero_jax.policy import (
    UNRESTRAINED,
    Exchange,
    LogProbs,
    Preference,
    Request,
    Restraint,
    Role,
    Rollout,
    Sample,
    Samples,
    Update,
    logprobs_as_text,
    logprobs_from_text,
)
from gzero_jax.progress import Progress, say
from gzero_jax.runs.ledger import Entry
from gzero_jax.runs.memo import Memo, clear_away
from gzero_jax.runs.stopwatch import Stopwatch
from gzero_jax.runs.tally import Tally


class SavingPolicy:
    def __init__(self, policy: Any, hosts: Hosts, progress: Progress, config: ResumeConfig) -> None:
        """`policy` is a `Policy`, and a `TrainablePolicy` if it is to be trained."""
        self._policy, self._hosts, self._progress, self._config = policy, hosts, progress, config
        self.units, self.tally = policy.units, Tally()

    @contextlib.contextmanager
    def saving_to(
        self, folder: Path, flags: Mapping[str, str], tick: Callable[[], None] = lambda: None
    ) -> Iterator[Memo]:
        """The weights must be those of any earlier try. The folder goes once the block has stored its results.

        `tick` is called at the start, and after each piece of work on the device.
        """
        machine, watch = self._policy.machine, Stopwatch(self._policy.compile_seconds)
        self._memo = memo = Memo(folder, flags, self._hosts, self._config.save_seconds, machine, watch)
        self.tally = Tally()
        if memo.recalled:
            say(f"{self._progress.stage}: going on from {len(memo.recalled):,} saved samples and scores")

        def after_work() -> None:
            memo.save_if_due()  # Samples that have ended must not wait for the longest one.
            tick()

        self._progress.on_count = after_work
        try:
            with self._hosts.deferring_signals():
                tick()
                self._hosts.stop_if_asked()
                yield memo
        except BaseException:
            try:
                memo.save()
            except UserError as error:
                say(f"The last seconds of work were not saved. {error}")
            raise
        finally:
            self._progress.on_count = None
        self._hosts.write(clear_away, folder)

    def entry(self, number: int, stage: str) -> Entry:
        """The ledger's account of the work since `saving_to`."""
        return Entry(number, stage, self._memo.machine, self._memo.watch.read(), self.tally)

    def sample(self, queue: deque[Request], roles: Collection[Role]) -> Samples:
        ended: dict[Role, list[Exchange]] = {role: [] for role in Role if role in roles}
        samples = self._in_units(queue, roles) if self._config.deterministic else self._as_they_end(queue, roles)
        try:
            with contextlib.closing(samples), self._memo.watch.timing("sampling"):
                for request, sample in samples:
                    ended[request.role].append(Exchange(request.prompt, (sample.token_ids,)))
                    yield request, sample
        finally:
            for index, (role, exchanges) in enumerate(ended.items()):
                self.tally.add("sampled", role, exchanges, overlaps=index > 0)

    def score(self, role: Role, exchanges: Sequence[Exchange]) -> list[tuple[LogProbs, ...]]:
        call = digest((role.value, [(exchange.prompt, exchange.answers) for exchange in exchanges]))[:32]
        scores: dict[int, tuple[LogProbs, ...]] = {}
        for unit in self._scoring_units(exchanges):
            if missing := [index for index in unit if f"{call}/{index}" not in self._memo.recalled]:
                with self._memo.watch.timing("scoring"):
                    scores |= zip(missing, self._policy.score(role, [exchanges[i] for i in missing]), strict=True)
                self._memo.keep({f"{call}/{index}": list(map(logprobs_as_text, scores[index])) for index in missing})
            for index in set(unit).difference(missing):
                scores[index] = tuple(map(logprobs_from_text, self._memo.recalled[f"{call}/{index}"]))
        self.tally.add("scored", role, exchanges)
        return [scores[index] for index in range(len(exchanges))]

    def reset_optimizer(self) -> None:
        self._policy.reset_optimizer()

    def grpo_update(self, role: Role, rollouts: Sequence[Rollout], rate: float) -> Update:
        self.tally.add("trained", role, [rollout.exchange for rollout in rollouts])
        with self._memo.watch.timing("training"):
            return self._policy.grpo_update(role, rollouts, rate)

    def dpo_update(
        self,
        role: Role,
        preferences: Sequence[Preference],
        beta: float,
        rate: float,
        restraint: Restraint = UNRESTRAINED,
    ) -> Update:
        self.tally.add("trained", role, [preference.exchange for preference in preferences])
        with self._memo.watch.timing("training"):
            return self._policy.dpo_update(role, preferences, beta, rate, restraint)

    def _as_they_end(self, queue: deque[Request], roles: Collection[Role]) -> Samples:
        fresh: deque[Request] = deque()

        def recall() -> Samples:
            while queue:
                if saved := self._memo.recalled.get((request := queue.popleft()).digest()):
                    yield request, Sample.from_json(saved)
                else:
                    fresh.append(request)

        yield from recall()
        with contextlib.closing(self._policy.sample(fresh, roles)) as samples:
            for request, sample in samples:
                self._memo.keep({request.digest(): sample.as_json()})
                yield request, sample
                yield from recall()

    def _in_units(self, queue: deque[Request], roles: Collection[Role]) -> Samples:
        """A unit is saved whole or run again whole, so each sample has the same neighbours in every try."""
        while unit := [queue.popleft() for _ in range(min(len(queue), self.units.samples))]:
            saved = {request: self._memo.recalled.get(request.digest(), ()) for request in unit}
            fresh = dict(self._policy.sample(deque(request for request in unit if not saved[request]), roles))
            self._memo.keep({request.digest(): sample.as_json() for request, sample in fresh.items()})
            yield from ((request, fresh.get(request) or Sample.from_json(saved[request])) for request in unit)

    def _scoring_units(self, exchanges: Sequence[Exchange]) -> Iterator[range]:
        start = tokens = 0
        for end, exchange in enumerate(exchanges, start=1):
            tokens += len(exchange.prompt) + sum(map(len, exchange.answers))
            if tokens >= self.units.scored_tokens or end == len(exchanges):
                yield range(start, end)
                start, tokens = end, 0
