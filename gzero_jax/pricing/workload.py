"""The work to be priced, as lengths, with its stages in the order in which they run."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gzero_jax.policy import Role
from gzero_jax.runs.accounting.ledger import LedgerEntry
from gzero_jax.runs.accounting.usage import Batch
from gzero_jax.runs.stages import EVAL, GRPO, PAIRS, POOL, WATCH


class StageWork(NamedTuple):
    stage: str
    batches: Sequence[Batch]
    times: float = 1
    """How often the stage does its batches, one after the other."""
    repeats: float = 1
    """How many rounds, seeds or arms do the same."""
    passes: float = 1
    """How much of a stage each of those is."""
    round: int = 1
    entry: LedgerEntry | None = None
    """Its entry in the ledger, if it has been done."""
    in_background: bool = False
    """Whether it is sampled in the idle slots of the stages before it."""
    delta_passes: int = 2
    """If it measures δ on a mixture in bfloat16, the plain passes that scoring takes: each product is made twice."""


@dataclass(frozen=True, eq=False)
class Workload:
    stages: Sequence[StageWork]
    rounds: int
    """The rounds of all runs together."""
    is_assumed: bool

    @property
    def evaluations(self) -> int:
        return round(sum(work.repeats * work.passes for work in self.stages if work.stage == EVAL.name))

    @classmethod
    def recorded(cls, entries: Sequence[LedgerEntry]) -> "Workload":
        entries = [entry for entry in entries if entry.stage != "start"]
        parts = Counter((entry.round, entry.stage) for entry in entries)
        stages = []
        for entry in entries:
            work = StageWork(entry.stage, entry.usage.batches, round=entry.round, entry=entry)
            in_background = any(batch.in_background for batch in work.batches)
            stages.append(work._replace(passes=1 / parts[entry.round, entry.stage], in_background=in_background))
        rounds = {number for number, stage in parts if number and stage != EVAL.name}
        return cls(stages, len(rounds), is_assumed=False)

    @functools.cached_property
    def on_another_engine(self) -> "Workload":
        """This workload on an engine that does one stage at a time, and scores δ as it scores anything."""
        stages = [work._replace(entry=None, in_background=False, delta_passes=1) for work in self.stages]
        return dataclasses.replace(self, stages=stages)

    def as_the_authors_code_does_it(self) -> "Workload":
        """It scores both halves of δ, answers every pool entry, shares no prompt and no wait, and does not monitor."""
        stages = []
        answers: list[Batch] = []
        times_of_the_pool = 1.0
        for work in self.on_another_engine.stages:
            batches, times = work.batches, work.times
            if work.stage == WATCH.name:
                continue
            if work.stage == POOL.name:
                answers, times_of_the_pool = _solvers("scored", batches)[: len(_solvers("sampled", batches))], times
                batches = [batch for batch in batches if batch.kind != "scored"] + answers  # It scores no placebo.
            if work.stage == PAIRS.name and answers:  # Ours may have been stopped early, so the unhinted ones stand in.
                batches, times = [dataclasses.replace(batch, kind="sampled") for batch in answers], times_of_the_pool
            if work.stage in (GRPO.name, POOL.name):
                batches = [*batches, *_unhinted_halves(batches)]
            batches = [_by_itself(batch, shares_a_queue=work.stage == EVAL.name) for batch in batches]
            stages.append(work._replace(batches=batches, times=times))
        return dataclasses.replace(self, stages=stages)


def _solvers(kind: str, batches: Sequence[Batch]) -> list[Batch]:
    return [batch for batch in batches if (batch.kind, batch.role) == (kind, Role.SOLVER)]


def _by_itself(batch: Batch, shares_a_queue: bool) -> Batch:
    """The batch with no prompt shared, and no answer that starts as soon as another ends."""
    overlaps = batch.overlaps and shares_a_queue
    return dataclasses.replace(batch, prompt_tokens=int(np.sum(batch.prompts)), overlaps=overlaps, after=None)


def _unhinted_halves(batches: Sequence[Batch]) -> Iterator[Batch]:
    """The unhinted half of δ for each hinted half that was scored. With some penalties, more answers are sampled."""
    for answers, hinted in zip(_solvers("sampled", batches), _solvers("scored", batches), strict=False):
        taken = np.linspace(0, len(answers.answers), len(hinted.answers), endpoint=False).astype(int)
        yield dataclasses.replace(hinted, prompts=np.take(answers.prompts, taken))
