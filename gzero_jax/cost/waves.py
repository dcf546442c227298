"""The queues that a replay drains. A wave is one call of the sampler."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from gzero_jax.cost.work import AssumedBatch
from gzero_jax.policy import Role
from gzero_jax.runs.accounting.usage import Batch

# Of a longer queue, only the end is played step by step: so many times the slots.
_BATCHES_PLAYED = 4


class Answer(NamedTuple):
    role: int
    prompt: int
    length: int
    shares_prompt: bool
    hit_rate: float
    is_recorded: bool
    """Whether a ledger gave `hit_rate`, as the share of its tokens that were accepted drafts."""
    followers: tuple["Answer", ...] = ()
    """Those that are queued when it ends."""
    run: int = 0
    done: int = 0
    stage: int = 0

    def with_followers(self) -> Iterator["Answer"]:
        yield self
        for each in self.followers:
            yield from each.with_followers()

    @property
    def span(self) -> int:
        """The tokens until the last of its followers ends."""
        return self.length + max((each.span for each in self.followers), default=0)

    def in_run(self, run: int) -> "Answer":
        return self._replace(run=run, followers=tuple(each.in_run(run) for each in self.followers))


Wave = tuple[Answer, ...]


class Skipped(NamedTuple):
    sampled: float = 0
    attended: float = 0
    prefilled: float = 0


def spread(count: int, salt: int = 0) -> np.ndarray:
    """An order that leaves sorted lengths evenly mixed, so that one replay stands for the mean of many shuffles."""
    return np.argsort((np.arange(count) * (5**0.5 - 1) / 2 + salt * 2**0.5) % 1, kind="stable")


def waves_of(batches: Sequence[Batch]) -> Iterator[Wave]:
    calls: list[list[Batch]] = []
    for batch in (batch for batch in batches if batch.kind == "sampled"):
        if batch.overlaps and calls:
            calls[-1].append(batch)
        else:
            calls.append([batch])
    return map(_wave, calls)


def for_shard(wave: Wave, shards: int, runs: int) -> Wave:
    """The share of all runs' requests that goes to the data shard with the longest."""
    if runs > 1:
        copies = (wave[run * len(wave) // runs :] + wave[: run * len(wave) // runs] for run in range(runs))
        wave = tuple(answer.in_run(run) for each in zip(*copies, strict=True) for run, answer in enumerate(each))
    return wave[np.argmax([answer.span for answer in wave]) % shards :: shards] if shards > 1 else wave


def skip_ahead(wave: Wave, slots: int, cache_tokens: int) -> tuple[Wave, Skipped]:
    """A long queue as it stands shortly before its end, and the work until then, in which every step is full."""
    head, rest = wave[: -_BATCHES_PLAYED * slots], wave[-_BATCHES_PLAYED * slots :]
    if len(head) < slots or any(answer.followers for answer in head):
        return wave, Skipped()
    prompts, lengths, done = np.array([(each.prompt, each.length, each.done) for each in head], float).T
    left = lengths - done
    running = min(slots, max(1, cache_tokens * left.sum() / (left @ (prompts + done + left / 2))))
    # Each has been running for as long as it took to start all that came after it.
    new = np.minimum(left, np.floor(np.cumsum(left[::-1])[::-1] / running) - np.floor(left / running))
    begun = tuple(
        each._replace(done=each.done + int(n)) for each, n, end in zip(head, new, left, strict=True) if n < end
    )
    # The replay prefills those that have begun, and with them the tokens that were skipped.
    prefilled = sum(each.prompt + each.done for each in head if not each.shares_prompt)
    prefilled -= sum(each.prompt + each.done for each in begun)
    return begun + rest, Skipped(new.sum(), new @ (prompts + done + new / 2), prefilled)


def _wave(batches: Sequence[Batch]) -> Wave:
    answers: list[Answer] = []
    after: list[int] = []
    for salt, batch in enumerate(batches):
        count = len(batch.answers)
        if batch.after is not None:
            order = np.arange(count)
            after += map(int, batch.after)
        else:  # Only the lengths are known.
            order = spread(count, salt)
            after += (index % len(batches[0].answers) if salt else -1 for index in range(count))
        answers += _answers(batch, order)

    followers = defaultdict(list)
    for index, earlier in enumerate(after):
        followers[earlier].append(index)

    def linked(index: int) -> Answer:
        if index not in followers:
            return answers[index]
        return answers[index]._replace(followers=tuple(map(linked, followers[index])))

    return tuple(map(linked, followers[-1]))


def _answers(batch: Batch, order: np.ndarray) -> Iterator[Answer]:
    role, shares_prompt = list(Role).index(Role(batch.role)), batch.prompt_tokens <= batch.prompts[0]
    accepted = batch.accepted_drafts
    assumed = batch.hit_rates if isinstance(batch, AssumedBatch) else 0.0
    hit_rates = assumed if accepted is None else np.divide(accepted, batch.answers)
    columns = (np.broadcast_to(each, len(order))[order].tolist() for each in (batch.prompts, batch.answers, hit_rates))
    for prompt, length, hit_rate in zip(*columns, strict=True):
        yield Answer(role, prompt, length, bool(shares_prompt), hit_rate, accepted is not None)
