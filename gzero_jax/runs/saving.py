"""A policy that saves each result, and recalls it after a restart. The method just runs a stage from its top."""

import contextlib
from collections import Counter, deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from gzero_jax.config import ResumeConfig
from gzero_jax.digest import digest
from gzero_jax.errors import UserError
from gzero_jax.hosts import Hosts
from gzero_jax.policy import (
    Exchange,
    LogProbs,
    Preference,
    Request,
    Role,
    Rollout,
    Sample,
    Samples,
    Update,
    logprobs_as_text,
    logprobs_from_text,
)
from gzero_jax.progress import Progress, TokenKind, say
from gzero_jax.runs.memo import Memo, clear_away


class SavingPolicy:
    def __init__(self, policy: Any, hosts: Hosts, progress: Progress, config: ResumeConfig) -> None:
        """`policy` is a `Policy`, and a `TrainablePolicy` if it is to be trained."""
        self._policy, self._hosts, self._progress, self._config = policy, hosts, progress, config
        self.units = policy.units
        self.tokens: Counter[TokenKind] = Counter()
        """Of the results handed out in this stage, new or recalled, so that a restart changes no count."""

    @contextlib.contextmanager
    def saving_to(self, folder: Path, flags: Mapping[str, str]) -> Iterator[Memo]:
        """The weights must be those of any earlier try. The folder goes once the block has stored its results."""
        self._memo = memo = Memo(folder, flags, self._hosts, self._config.save_seconds)
        self.tokens = Counter()
        if memo.recalled:
            say(f"{self._progress.stage}: going on from {len(memo.recalled):,} saved samples and scores")
        self._progress.on_count = memo.save_if_due  # Samples that have ended must not wait for the longest one.
        try:
            with self._hosts.deferring_signals():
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

    def sample(self, queue: deque[Request], roles: Collection[Role]) -> Samples:
        prompts = set()
        samples = self._in_units(queue, roles) if self._config.deterministic else self._as_they_end(queue, roles)
        with contextlib.closing(samples):
            for request, sample in samples:
                if (request.role, request.prompt) not in prompts:
                    prompts.add((request.role, request.prompt))
                    self.tokens["prefilled"] += len(request.prompt) - 1
                self.tokens["sampled"] += len(sample.token_ids)
                yield request, sample

    def score(self, role: Role, exchanges: Sequence[Exchange]) -> list[tuple[LogProbs, ...]]:
        call = digest((role.value, [(exchange.prompt, exchange.answers) for exchange in exchanges]))[:32]
        scores: dict[int, tuple[LogProbs, ...]] = {}
        for unit in self._scoring_units(exchanges):
            missing = [index for index in unit if f"{call}/{index}" not in self._memo.recalled]
            if missing:
                scores |= zip(missing, self._policy.score(role, [exchanges[index] for index in missing]), strict=True)
                self._memo.keep({f"{call}/{index}": list(map(logprobs_as_text, scores[index])) for index in missing})
            for index in set(unit).difference(missing):
                scores[index] = tuple(map(logprobs_from_text, self._memo.recalled[f"{call}/{index}"]))
        return self._counted("scored", [scores[index] for index in range(len(exchanges))])

    def reset_optimizer(self) -> None:
        self._policy.reset_optimizer()

    def grpo_update(self, role: Role, rollouts: Sequence[Rollout], rate: float) -> Update:
        update = self._policy.grpo_update(role, rollouts, rate)
        self._counted("trained", update.logprobs)
        return update

    def dpo_update(self, role: Role, preferences: Sequence[Preference], beta: float, rate: float) -> Update:
        update = self._policy.dpo_update(role, preferences, beta, rate)
        self._counted("trained", update.logprobs)
        return update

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

    def _counted(self, kind: TokenKind, scores: list[tuple[LogProbs, ...]]) -> list[tuple[LogProbs, ...]]:
        self.tokens[kind] += sum(len(logprobs) for answers in scores for logprobs in answers)
        return scores
