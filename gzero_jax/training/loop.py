"""The order of a run: its rounds, their three phases, and when the Solver is measured.

The `runner` saves each stage's work, and loads a stage that is finished instead of running it. So this same code
begins a run and resumes one.
"""

from collections.abc import Callable
from functools import partial

from gzero_jax.config.learning import needs_delta
from gzero_jax.method.pool.build import PoolSettings, build_pairs, build_pool
from gzero_jax.method.pool.filter import Selection
from gzero_jax.method.proposer.grpo import GrpoTrainer
from gzero_jax.method.records import Pool
from gzero_jax.runs.pools import load_pairs, load_pool, save_pairs, save_pool
from gzero_jax.runs.stages import GRPO, PAIRS, POOL, SOLVER
from gzero_jax.runs.summary import summarise_rounds
from gzero_jax.training.job import TrainingRun
from gzero_jax.training.measurements import Measurements
from gzero_jax.training.validation import Validator


def play(run: TrainingRun, report: Callable[[str], None]) -> str:
    """Plays a run's rounds. Returns the reason for which it ended early, if it did."""
    config = run.folder.config
    rounds = config.rounds.num_rounds
    measurements = Measurements(run, config.rounds, config.run.deterministic, report)
    run.runner.resume(run.stages(rounds), measurements.overdue())
    measurements.check_teacher()

    # A Solver stays as it is until the next Phase 3, so it is measured in the slots that Phases 1 and 2 leave idle.
    measurements.begin(0)
    for number in range(1, rounds + 1):
        train_proposer(run, number)
        pool = fill_pool(run, number)
        pairs = make_pairs(run, number, pool)
        measurements.finish(number - 1)

        train_solver(run, number, pairs)
        measurements.begin(number)
        if reason := measurements.reason_to_stop(number):
            break
    measurements.finish(number)
    return reason


def train_proposer(run: TrainingRun, number: int) -> None:
    """Phase 1: the Proposer learns to write questions with hints that move the Solver."""
    if run.trains_proposer:
        run.runner.train(number, GRPO, GrpoTrainer(run.context(number), run.folder.config.grpo))


def fill_pool(run: TrainingRun, number: int) -> Pool:
    """Phase 2: the Proposer fills a pool, and each entry gets its δ."""
    build = partial(build_pool, run.context(number), _pool_settings(run))
    return run.runner.compute(number, POOL, build, save_pool, load_pool)


def make_pairs(run: TrainingRun, number: int, pool: Pool) -> Selection:
    """Phase 2: the entries inside the δ window get a hinted answer, and become pairs."""
    build = partial(build_pairs, run.context(number), _pool_settings(run), pool.entries)
    return run.runner.compute(number, PAIRS, build, save_pairs, load_pairs)


def train_solver(run: TrainingRun, number: int, pairs: Selection) -> None:
    """Phase 3: the Solver learns to give its hinted answers without the hint."""
    validate = None
    if run.folder.config.rounds.keep_if_no_worse:
        validator = Validator(run)
        validator.measure_base()
        validate = partial(validator.validate, number)
    run.runner.train(number, SOLVER, run.objective.trainer(run.context(number), pairs), validate)
    summarise_rounds(run.folder)


def _pool_settings(run: TrainingRun) -> PoolSettings:
    config = run.folder.config
    return PoolSettings(config.pool, config.filter, run.objective.pairs_needed, needs_delta(config))
