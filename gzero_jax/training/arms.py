"""Playing a sweep's arms. Each takes its first pool from another run, and goes on by itself from there."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from gzero_jax.analysis.sweep import Arm, Outcome
from gzero_jax.evals.evaluator import Evaluator
from gzero_jax.evals.intervals import BootstrapEstimate
from gzero_jax.evals.summary import Evaluation, Scores, primary_change
from gzero_jax.io.digest import digest
from gzero_jax.io.progress import say
from gzero_jax.method.records import Pool
from gzero_jax.policy import Role
from gzero_jax.runs.describe import describe_placebo, placebo_warning
from gzero_jax.runs.pools import load_pool, save_pool
from gzero_jax.runs.stages import EVAL, GRPO, PAIRS, POOL
from gzero_jax.runs.summary import summarise_rounds
from gzero_jax.training.job import TrainingRun
from gzero_jax.training.loop import fill_pool, make_pairs, train_proposer, train_solver

_Changes = list[BootstrapEstimate | None]


@dataclass(frozen=True)
class _FirstPool:
    pool: Pool
    """The hinted answers that an arm samples are added to it, for the arms after it."""
    seed: int
    restore_proposer: Callable[[], None]


def play_arms(sweep: TrainingRun, arms: Sequence[Arm]) -> dict[Arm, Outcome]:
    base = _BaseScores(sweep.evaluator, sweep) if sweep.evaluator else None
    outcomes: dict[Arm, Outcome] = {}
    for source, its_arms in _by_source(sweep, arms):
        first = _build_first_pool(source)
        outcomes |= {arm: _play_arm(sweep, arm, first, base) for arm in its_arms}
    return {arm: outcomes[arm] for arm in arms}


def _by_source(sweep: TrainingRun, arms: Sequence[Arm]) -> Iterator[tuple[TrainingRun, list[Arm]]]:
    """The runs that build first pools, each with its arms. The sweep's own is first, while its adapters are fresh."""
    if sharing := [arm for arm in arms if not arm.has_own_pool]:
        yield sweep, sharing
    config = sweep.folder.config
    for seed in dict.fromkeys(arm.seed for arm in arms if arm.has_own_pool):
        own = config.with_flags(tag=f"{config.run.tag}/sweep/pool_of_seed{seed}", seed=seed)
        yield sweep.fork(own, sweep.setup.inputs), [arm for arm in arms if arm.has_own_pool and arm.seed == seed]


def _build_first_pool(source: TrainingRun) -> _FirstPool:
    runner, folder = source.runner, source.folder
    runner.resume([each for each in source.stages(1) if each.stage in (GRPO, POOL)])
    train_proposer(source, 1)
    pool = fill_pool(source, 1)
    runner.restore()

    record, seed = folder.records(1)[POOL.name], folder.config.model.seed
    if "placebo" in record:
        say(f"The pool of seed {seed}: {describe_placebo(record['placebo'])}")
    if warning := placebo_warning(record):
        say(f"Warning: {warning}")
    return _FirstPool(pool, seed, runner.policy.snapshot(Role.PROPOSER))


def _play_arm(sweep: TrainingRun, arm: Arm, first: _FirstPool, base: "_BaseScores | None") -> Outcome:
    say(f"Arm {arm.name}")
    config, shared = arm.config(sweep.folder.config), first.pool.entries
    # The user's questions may be fewer than --num_questions.
    proposals = min(arm.size or first.pool.proposals, first.pool.proposals)
    indices = arm.pool_order(len(shared), first.seed)[: round(len(shared) * proposals / first.pool.proposals)]
    given = Pool([shared[index] for index in indices], proposals)
    inputs = {"command": "sweep", "pool": digest([(each.question, each.hint, each.a_hard) for each in given.entries])}
    run = sweep.fork(config, inputs)
    runner, folder, rounds = run.runner, run.folder, config.rounds.num_rounds
    stages = [each for each in run.stages(rounds) if (each.round, each.stage) != (1, GRPO)]
    runner.resume(stages, base.unmeasured(run, rounds) if base else ())

    changes: _Changes = [None] * 3
    for number in range(1, rounds + 1):
        if number == 2 and run.trains_proposer and not folder.stage(2, GRPO).record():
            runner.restore()
            first.restore_proposer()  # Round 2 goes on from the Proposer that wrote the first pool.
        if number == 1:
            pool = runner.compute(1, POOL, lambda: given, save_pool, load_pool)
        else:
            train_proposer(run, number)
            pool = fill_pool(run, number)
        train_solver(run, number, make_pairs(run, number, pool))
        changes = base.changes(run, number) if base else changes

    for index, entry in zip(indices, folder.whole_pool(1), strict=True):
        if entry.a_assisted is not None or entry.a_assisted_longer_than:
            shared[index] = entry
    counts = [summary[PAIRS.name]["pairs"] for summary in summarise_rounds(folder)[:rounds]]
    choosing, reporting, whole = changes
    trained_on = sum(min(pairs, run.objective.pairs_needed or pairs) for pairs in counts)
    return Outcome(trained_on, choosing, reporting, whole, proposals)


class _BaseScores:
    """The base model's evaluation, which every arm is compared with. It is graded anew beside each."""

    def __init__(self, evaluator: Evaluator, sweep: TrainingRun) -> None:
        self._evaluator = evaluator
        self._base = sweep.folder.evaluation(0), functools.partial(sweep.runner.sampling, 0, EVAL)
        evaluator.evaluate(*self._base)

    def unmeasured(self, arm: TrainingRun, rounds: int) -> list[int]:
        sampler = self._evaluator.sampler
        return [each for each in range(1, rounds + 1) if sampler.missing(arm.folder.evaluation(each), is_base=False)]

    def changes(self, arm: TrainingRun, number: int) -> _Changes:
        """Evaluates an arm, and returns its change from the base on each half of the problems, and on all."""
        evaluator, base = self._evaluator, self._evaluator.evaluate(*self._base)
        folder, solver = arm.folder.evaluation(number), functools.partial(arm.runner.sampling, number, EVAL)
        whole = evaluator.evaluate(folder, solver, base, arm.folder.trained_prompts(number))
        parts = [*evaluator.halves(folder, solver, base), _scores_in(whole)]
        return list(map(primary_change, parts, [*evaluator.halves(*self._base), _scores_in(base)]))


def _scores_in(evaluation: Evaluation) -> Scores:
    return {(task, name): score for task, graded in evaluation.tasks.items() for name, score in graded.scores.items()}
