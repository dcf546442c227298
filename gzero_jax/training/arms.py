"""Playing a sweep's arms. Each takes its first pool from another run, and goes on by itself from there."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from gzero_jax.analysis.sweep import Arm, Outcome
from gzero_jax.evals.evaluator import Evaluator
from gzero_jax.evals.intervals import BootstrapEstimate
from gzero_jax.evals.summary import Evaluation, Scores, primary_change
from gzero_jax.io.digest import digest
from gzero_jax.io.progress import say
from gzero_jax.method.objectives.dpo import pairs_needed
from gzero_jax.method.records import Pool
from gzero_jax.method.trainer import Metrics, Trainer
from gzero_jax.policy import Role
from gzero_jax.runs.describe import describe_placebo, placebo_warning
from gzero_jax.runs.runner import StageRunner
from gzero_jax.runs.stages import EVAL, GRPO, PAIRS, POOL
from gzero_jax.runs.summary import summarise_rounds
from gzero_jax.training.job import TrainingSession
from gzero_jax.training.self_play import SelfPlaySession

_Changes = list[BootstrapEstimate | None]


def play_arms(session: SelfPlaySession, arms: Sequence[Arm]) -> dict[Arm, Outcome]:
    base = _BaseScores(session.evaluator, session.training) if session.evaluator else None
    outcomes: dict[Arm, Outcome] = {}
    for source, its_arms in _by_source(session, arms):
        first = _FirstPool.built_by(source)
        outcomes |= {arm: _play_arm(session, arm, first, base) for arm in its_arms}
    return {arm: outcomes[arm] for arm in arms}


def _by_source(session: SelfPlaySession, arms: Sequence[Arm]) -> Iterator[tuple[SelfPlaySession, list[Arm]]]:
    """The runs that build first pools, each with its arms. The sweep's own is first, while its adapters are fresh."""
    if sharing := [arm for arm in arms if not arm.has_own_pool]:
        yield session, sharing
    training = session.training
    config = training.folder.config
    for seed in dict.fromkeys(arm.seed for arm in arms if arm.has_own_pool):
        own = config.with_flags(tag=f"{config.run.tag}/sweep/pool_of_seed{seed}", seed=seed)
        source = dataclasses.replace(session, training=training.fork(own, training.folder.manifest()["inputs"]))
        yield source, [arm for arm in arms if arm.has_own_pool and arm.seed == seed]


class _BaseScores:
    """The base model's evaluation, which every arm is compared with. It is graded anew beside each."""

    def __init__(self, evaluator: Evaluator, session: TrainingSession) -> None:
        self._evaluator = evaluator
        self._base = session.folder.evaluation(0), functools.partial(session.runner.sampling, 0, EVAL)
        evaluator.evaluate(*self._base)

    def changes(self, arm: TrainingSession, number: int) -> _Changes:
        """Evaluates an arm, and returns its change from the base on each half of the problems, and on all."""
        evaluator, base = self._evaluator, self._evaluator.evaluate(*self._base)
        folder, solver = arm.folder.evaluation(number), functools.partial(arm.runner.sampling, number, EVAL)
        whole = evaluator.evaluate(folder, solver, base, arm.folder.trained_prompts(number))
        parts = [*evaluator.halves(folder, solver, base), _scores_in(whole)]
        return list(map(primary_change, parts, [*evaluator.halves(*self._base), _scores_in(base)]))


def _scores_in(evaluation: Evaluation) -> Scores:
    return {(task, name): score for task, graded in evaluation.tasks.items() for name, score in graded.scores.items()}


class _PoolIsBuilt(Exception):
    pass


@dataclass(frozen=True)
class _UpToThePool:
    """A runner that ends the round once its pool is built."""

    runner: StageRunner

    def train(self, stage: str, trainer: Trainer) -> None:
        self.runner.train(stage, trainer)

    def compute(self, stage: str, function: Callable[..., Any], *arguments: Any) -> Any:
        self.runner.compute(stage, function, *arguments)
        raise _PoolIsBuilt


@dataclass(frozen=True)
class _FirstPool:
    pool: Pool
    """The hinted answers that an arm samples are added to it, for the arms after it."""
    seed: int
    restore_proposer: Callable[[], None]

    @classmethod
    def built_by(cls, source: SelfPlaySession) -> "_FirstPool":
        runner, folder = source.training.runner, source.training.folder

        def play_up_to_the_pool(number: int) -> None:
            with contextlib.suppress(_PoolIsBuilt):
                source.play_round(number, _UpToThePool(runner))

        runner.run_rounds(1, play_up_to_the_pool)
        record, seed = folder.records(1)[POOL.name], folder.config.model.seed
        if "placebo" in record:
            say(f"The pool of seed {seed}: {describe_placebo(record['placebo'])}")
        if warning := placebo_warning(record):
            say(f"Warning: {warning}")
        return cls(Pool(folder.whole_pool(1), record["proposals"]), seed, runner.policy.snapshot(Role.PROPOSER))


@dataclass(frozen=True)
class _FromAGivenPool:
    """A runner whose round 1 starts at a given pool. Round 2 goes on from the Proposer that wrote it."""

    runner: StageRunner
    pool: Pool
    restore_proposer: Callable[[], None]

    def train(self, stage: str, trainer: Trainer) -> None:
        if (self.runner.round, stage) == (2, GRPO.name):
            self.runner.train(stage, _AfterRestoring(trainer, self.restore_proposer))
        elif (self.runner.round, stage) != (1, GRPO.name):
            self.runner.train(stage, trainer)

    def compute(self, stage: str, function: Callable[..., Any], *arguments: Any) -> Any:
        if (self.runner.round, stage) == (1, POOL.name):
            return self.runner.compute(stage, Pool, *self.pool)
        return self.runner.compute(stage, function, *arguments)


@dataclass(frozen=True)
class _AfterRestoring:
    """A trainer that first restores an adapter. That has to follow the runner's own restoring of a checkpoint."""

    trainer: Trainer
    restore: Callable[[], None]

    @property
    def num_steps(self) -> int:
        return self.trainer.num_steps

    def prepare(self) -> None:
        self.restore()
        self.trainer.prepare()

    def step(self, index: int) -> Metrics:
        return self.trainer.step(index)

    def conclude(self) -> dict[str, Any]:
        return self.trainer.conclude()


def _play_arm(session: SelfPlaySession, arm: Arm, first: _FirstPool, base: _BaseScores | None) -> Outcome:
    say(f"Arm {arm.name}")
    sweep_config = session.training.folder.config
    config, shared = arm.config(sweep_config), first.pool.entries
    proposals = min(arm.size, first.pool.proposals)  # The user's questions may be fewer than --num_questions.
    indices = arm.pool_order(len(shared), first.seed)[: round(len(shared) * proposals / first.pool.proposals)]
    pool = Pool([shared[index] for index in indices], proposals)
    inputs = {"command": "sweep", "pool": digest([(each.question, each.hint, each.a_hard) for each in pool.entries])}
    training = session.training.fork(config, inputs)
    own, runner = dataclasses.replace(session, training=training), training.runner
    rounds = config.rounds.num_rounds
    changes: _Changes = [None] * 3

    def play_round(number: int) -> None:
        own.play_round(number, _FromAGivenPool(runner, pool, first.restore_proposer))
        if base:
            changes[:] = base.changes(training, number)

    runner.run_rounds(rounds, play_round)
    for index, entry in zip(indices, training.folder.whole_pool(1), strict=True):
        if entry.a_assisted is not None or entry.a_assisted_longer_than:
            shared[index] = entry
    choosing, reporting, whole = changes
    counts = [summary[PAIRS.name]["pairs"] for summary in summarise_rounds(training.folder)[:rounds]]
    return Outcome(
        sum(min(pairs, pairs_needed(config.dpo) or pairs) for pairs in counts), choosing, reporting, whole, proposals
    )
