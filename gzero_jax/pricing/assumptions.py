"""A workload from flags alone: the expected work of each stage, with lengths that are log-normal."""

import dataclasses
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import special

from gzero_jax.analysis.sweep import Arm
from gzero_jax.config import Config
from gzero_jax.pricing.workload import StageWork, Workload
from gzero_jax.runs.accounting.expected import ExpectedBatch, ExpectedRound, ExpectedWork
from gzero_jax.runs.accounting.usage import Batch
from gzero_jax.runs.stages import EVAL, HELD_OUT, WATCH

# A stage of more answers is priced as several of this many, which bounds the time that an estimate takes.
_MOST_ANSWERS = 20_000
# An answer that loops has some text of its own first.
_HIT_RATE_OF_A_LOOP = 0.97


def log_normal(count: int, mean: float, log_deviation: float, limit: float, salt: int = 0) -> np.ndarray:
    """Lengths at evenly spaced quantiles. They are mixed evenly, so that one order stands for the mean of many."""
    logs = np.exp(log_deviation * special.ndtri((np.arange(count) + 0.5) / count))
    order = np.argsort((np.arange(count) * (5**0.5 - 1) / 2 + salt * 2**0.5) % 1)
    return (mean * logs[order] / logs.mean()).clip(1, limit).round()


@dataclass(frozen=True)
class Assumptions:
    config: Config
    assumed: Mapping[str, float]
    context_length: int
    with_loops: bool = False

    def workload(self) -> Workload:
        """What `run` would do with the flags, or `sweep` if they name something to vary."""
        config = self.config
        runs = len(config.rounds.seeds) or 1
        if config.sweep.is_set:
            runs, stages = len(Arm.all_of(config)), list(self._sweep())
        else:
            stages = [work._replace(repeats=runs * work.repeats) for work in self._rounds(first=1)]
        if config.eval.named_cache:
            stages = [work for work in stages if (work.round, work.stage) != (0, EVAL.name)]
        return Workload(stages, runs * config.rounds.num_rounds, is_assumed=True)

    def rest_of(self, done: Workload, first_round: int, is_done: Callable[[int, str], bool]) -> Workload:
        """What a recorded run has left, from `first_round` on. A stage that it has done before takes the same work."""
        latest = {work.stage: work for work in done.stages if work.batches}
        stages = []
        for work in self._rounds(first_round):
            if before := latest.get(work.stage):
                work = work._replace(batches=before.batches, times=work.passes or 1, delta_passes=before.delta_passes)
            if not is_done(work.round, work.stage):
                stages.append(work)
        rounds = self.config.rounds.num_rounds - first_round + 1
        return Workload(stages, rounds, is_assumed=any(work.stage not in latest for work in stages))

    def _rounds(self, first: int) -> Iterator[StageWork]:
        """One run from its `first` round on. All rounds after that one are alike, and stand once."""
        expected, last = ExpectedRound(self.config, self.assumed), self.config.rounds.num_rounds
        for number, repeats in ((first, min(1, last - first + 1)), (first + 1, last - first)):
            if repeats > 0:
                yield from self._stages([*expected.grpo(), *expected.pool(), *expected.pairs()], number, repeats)
                yield from self._measurement(expected, number - 1, repeats)
                yield from self._stages(expected.solver(), number, repeats)
        yield from self._measurement(expected, last, repeats=1)

    def _measurement(self, expected: ExpectedRound, number: int, repeats: int) -> Iterator[StageWork]:
        rounds = self.config.rounds
        for work in self._stages(
            [*expected.probes(), *expected.evaluation(), *expected.self_test(number)], number, repeats
        ):
            is_probes = work.stage == WATCH.name
            may_wait = not (self.config.run.deterministic or (is_probes and number and rounds.stop_on_warning))
            may_wait &= work.stage != HELD_OUT.name
            # The base model's probes are no stage of their own, so that a mean round holds its share of them.
            passes = 0 if work.stage != EVAL.name and not number else 1
            yield work._replace(in_background=rounds.fill_tails and may_wait, passes=passes)

    def _sweep(self) -> Iterator[StageWork]:
        """Arms share hinted answers where their windows overlap, which is not counted."""
        config = self.config.with_flags(stop_pool_early=False)
        shared = ExpectedRound(config, self.assumed)
        arms, rounds = Arm.all_of(config), config.rounds.num_rounds
        pools = len({arm.seed if arm.has_own_pool else None for arm in arms})
        yield from self._stages(shared.evaluation(), 0, repeats=1)
        yield from self._stages([*shared.grpo(), *shared.pool()], 1, pools)
        for arm, seeds in Counter(arm._replace(seed=0, has_own_pool=False) for arm in arms).items():
            own = ExpectedRound(arm.config(config), self.assumed)
            # A control's arm finds the real pairs in the pool, from the real arm before it.
            pairs = own.control() if arm.control != arms[0].control else own.pairs()
            yield from self._stages([*pairs, *own.solver()], 1, seeds)
            if rounds > 1:
                yield from self._stages(
                    [*own.grpo(), *own.pool(), *own.pairs(), *own.solver()], 2, seeds * (rounds - 1)
                )
            yield from self._stages(own.evaluation(), rounds, seeds * rounds)

    def _stages(self, parts: Sequence[ExpectedWork], number: int, repeats: int) -> Iterator[StageWork]:
        for stage, expected, times in parts:
            pieces = max(1, max(batch.answers for batch in expected) / _MOST_ANSWERS)
            batches = [self._batch(batch, pieces, place) for place, batch in enumerate(expected)]
            passes = 1 / sum(part.stage == stage for part in parts)
            # Only the hinted half of δ is expected, and a mixture scores both.
            yield StageWork(stage, batches, times * pieces, repeats, passes, number, delta_passes=4)

    def _batch(self, expected: ExpectedBatch, pieces: float, place: int) -> Batch:
        count, limit = math.ceil(expected.answers / pieces), max(1, min(expected.limit, self.context_length))
        salt = place * expected.overlaps
        lengths = log_normal(count, expected.mean_length, self.assumed["log_deviation"], limit, salt)
        loops = np.diff(np.floor(np.arange(count + 1) * expected.looping_share * self.with_loops + 0.5)) > 0
        lengths = np.where(loops, limit, lengths)
        drafts = lengths * np.where(loops, _HIT_RATE_OF_A_LOOP, self.assumed["draft_hit_share"])
        prompt_tokens = expected.prompt * math.ceil(count / expected.answers_per_prompt)
        batch = Batch(expected.kind, expected.role, np.full(count, expected.prompt), lengths, prompt_tokens)
        after = np.arange(count) % math.ceil(expected.follows / pieces) if expected.follows else None
        return dataclasses.replace(batch, overlaps=expected.overlaps, after=after, accepted_drafts=drafts)
