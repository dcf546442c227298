"""The work to be priced, with its stages in the order in which they run: from a ledger, or from flags."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from gzero_jax.analysis.sweep import Arm
from gzero_jax.cost.assumptions import Assumptions
from gzero_jax.cost.work import StageWork
from gzero_jax.policy import Role
from gzero_jax.runs.accounting.ledger import LedgerEntry
from gzero_jax.runs.accounting.usage import Batch
from gzero_jax.runs.stages import EVAL, GRPO, PAIRS, POOL, WATCH


@dataclass(frozen=True)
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
        parts = Counter((entry.round, entry.stage) for entry in entries if entry.stage != "start")
        stages = [
            StageWork(e.stage, e.usage.batches, passes=1 / parts[e.round, e.stage], round=e.round, entry=e)
            for e in entries
            if e.stage != "start"
        ]
        rounds = {number for number, stage in parts if number and stage != EVAL.name}
        return cls(stages, len(rounds), is_assumed=False)

    @classmethod
    def assumed(cls, assumptions: Assumptions) -> "Workload":
        """What `run` would do with the flags, or `sweep` if they name something to vary."""
        config = assumptions.config
        if config.sweep.is_set:
            return cls._sweep(assumptions)
        runs = len(config.rounds.seeds) or 1
        stages = [work._replace(repeats=runs * work.repeats) for work in _rounds(assumptions, 1)]
        if config.eval.eval_cache:
            stages = [work for work in stages if (work.round, work.stage) != (0, EVAL.name)]
        return cls(stages, runs * config.rounds.num_rounds, is_assumed=True)

    def rest(self, assumptions: Assumptions, first_round: int, is_done: Callable[[int, str], bool]) -> "Workload":
        """What a recorded run has left, from `first_round` on. A stage that it has done before takes the same work."""
        latest = {work.stage: work.batches for work in self.stages}
        stages = []
        for work in _rounds(assumptions, first_round):
            if not is_done(work.round, work.stage):
                if batches := latest.get(work.stage):
                    in_background = any(batch.in_background for batch in work.batches)
                    batches = [dataclasses.replace(batch, in_background=in_background) for batch in batches]
                    work = work._replace(batches=batches, times=work.passes or 1)
                stages.append(work)
        rounds = assumptions.config.rounds.num_rounds - first_round + 1
        return Workload(stages, rounds, is_assumed=any(work.stage not in latest for work in stages))

    def one_stage_at_a_time(self) -> "Workload":
        """This workload on an engine that cannot see which work is independent."""
        stages = [
            work._replace(batches=[dataclasses.replace(b, in_background=False) for b in work.batches], entry=None)
            for work in self.stages
        ]
        return dataclasses.replace(self, stages=stages)

    def as_the_authors_code_does_it(self) -> "Workload":
        """This workload as the authors' code would do it.

        That code scores both halves of δ, answers every pool entry, shares no prompt and no wait, and does not monitor.
        """
        stages = []
        answers: list[Batch] = []
        times_of_the_pool = 1.0
        for work in self.one_stage_at_a_time().stages:
            batches, times = work.batches, work.times
            if work.stage == WATCH.name:
                continue
            if work.stage == POOL.name:
                answered = sum((batch.kind, batch.role) == ("sampled", Role.SOLVER) for batch in batches)
                answers, times_of_the_pool = [batch for batch in batches if batch.kind == "scored"][:answered], times
                batches = [batch for batch in batches if batch.kind != "scored"] + answers  # It scores no placebo.
            if work.stage == PAIRS.name and answers:  # Ours may have been stopped early, so the unhinted ones stand in.
                batches, times = [dataclasses.replace(batch, kind="sampled") for batch in answers], times_of_the_pool
            if work.stage in (GRPO.name, POOL.name):
                batches = [*batches, *_unhinted_halves(batches)]
            stages.append(work._replace(batches=list(map(_by_itself, batches)), times=times))
        return dataclasses.replace(self, stages=stages)

    @classmethod
    def _sweep(cls, assumptions: Assumptions) -> "Workload":
        """Arms share hinted answers where their windows overlap, which is not counted."""
        config = assumptions.config.with_flags(stop_pool_early=False)
        shared = dataclasses.replace(assumptions, config=config)
        base = [] if config.eval.eval_cache else _in_round(0, shared.evaluation())
        arms, rounds = Arm.all_of(config), config.rounds.num_rounds
        pools = len({arm.seed if arm.has_own_pool else None for arm in arms})
        stages = [*base, *(work._replace(repeats=pools) for work in (*shared.grpo(), *shared.pool()))]
        for arm, seeds in Counter(arm._replace(seed=0, has_own_pool=False) for arm in arms).items():
            own = dataclasses.replace(assumptions, config=arm.config(config))
            # A control's arm finds the real pairs in the pool, from the real arm before it.
            first = own.control() if arm.control != arms[0].control else own.pairs()
            later = _in_round(2, [*own.grpo(), *own.pool(), *own.pairs(), *own.dpo()]) if rounds > 1 else []
            stages += (work._replace(repeats=seeds) for work in (*first, *own.dpo()))
            stages += (work._replace(repeats=seeds * (rounds - 1)) for work in later)
            stages += (work._replace(repeats=seeds * rounds) for work in _in_round(rounds, own.evaluation()))
        return cls(stages, len(arms) * rounds, is_assumed=True)


def _rounds(assumptions: Assumptions, first: int) -> Iterator[StageWork]:
    """One run from its `first` round on. All rounds after that one are alike, and stand once."""
    config = assumptions.config
    in_background = config.rounds.fill_tails and not config.run.deterministic
    last = config.rounds.num_rounds

    def measurement(number: int) -> list[StageWork]:
        probes, evaluation = assumptions.probes(), assumptions.evaluation()
        if not number:  # So that a mean round holds its share of the base model's probes.
            probes = [work._replace(passes=0) for work in probes]
        stages = []
        for work in (*probes, *evaluation):
            waits = in_background and not (number and work.stage == WATCH.name and config.rounds.stop_on_warning)
            stages.append(work._replace(batches=[dataclasses.replace(b, in_background=waits) for b in work.batches]))
        return _in_round(number, stages)

    for number, repeats in ((first, min(1, last - first + 1)), (first + 1, last - first)):
        frozen = _in_round(number, [*assumptions.grpo(), *assumptions.pool(), *assumptions.pairs()])
        stages = *frozen, *measurement(number - 1), *_in_round(number, assumptions.dpo())
        yield from (work._replace(repeats=repeats) for work in stages if repeats > 0)
    yield from measurement(last)


def _in_round(number: int, stages: Iterable[StageWork]) -> list[StageWork]:
    return [work._replace(round=number) for work in stages]


def _by_itself(batch: Batch) -> Batch:
    """The batch in a call of its own, with no prompt shared."""
    after = None if batch.after is None else np.full(len(batch.answers), -1)
    return dataclasses.replace(batch, prompt_tokens=int(np.sum(batch.prompts)), overlaps=False, after=after)


def _unhinted_halves(batches: Sequence[Batch]) -> Iterator[Batch]:
    """The unhinted half of δ for each hinted half that was scored. With some penalties, more answers are sampled."""
    sampled, scored = (
        [b for b in batches if (b.kind, b.role) == (kind, Role.SOLVER)] for kind in ("sampled", "scored")
    )
    for answers, hinted in zip(sampled, scored, strict=False):
        taken = np.linspace(0, len(answers.answers), len(hinted.answers), endpoint=False).astype(int)
        yield dataclasses.replace(hinted, prompts=np.take(answers.prompts, taken))
