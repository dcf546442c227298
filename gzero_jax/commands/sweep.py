"""`sweep`: δ windows, pool sizes, seeds and controls, on one loaded model."""

from gzero_jax.analysis.seeds import describe_detectable_gain
from gzero_jax.analysis.sweep import Arm, sweep_cells, sweep_remark, sweep_verdict, tabulate
from gzero_jax.commands import Result
from gzero_jax.config import Config
from gzero_jax.errors import UserError
from gzero_jax.flags.unread import note_unread
from gzero_jax.io.hosts import Hosts
from gzero_jax.io.progress import as_table, say
from gzero_jax.training.arms import play_arms
from gzero_jax.training.job import open_job
from gzero_jax.training.preflight import check_controls
from gzero_jax.training.setup import prepare_self_play


def checked_arms(config: Config) -> list[Arm]:
    if not config.sweep.is_set:
        raise UserError(
            "Name what to vary: --sweep_windows=0-50,50-100, --sweep_pool_sizes, --sweep_seeds or --sweep_controls."
        )
    arms = Arm.all_of(config)
    largest = max(arm.size for arm in arms)
    if 0 < config.pool.num_questions < largest:
        raise UserError(f"--sweep_pool_sizes are parts of one pool. Raise --num_questions to {largest}.")
    return arms


def execute(config: Config, hosts: Hosts) -> Result:
    arms = checked_arms(config)
    note_unread(config, ["stop_pool_early"], "the arms share one whole pool")
    config = config.with_flags(stop_pool_early=False)
    setup = prepare_self_play(config, hosts, "sweep")
    check_controls({arm.control for arm in arms}, config, setup.rows)
    if evaluators := setup.tests.evaluators:
        settings, seeds = {(arm.window, arm.size) for arm in arms}, {arm.seed for arm in arms}
        has_controls = any(arm.control != arms[0].control for arm in arms)
        say(describe_detectable_gain(evaluators[0].tasks, len(seeds), on_half=len(settings) > 1 or not has_controls))

    with open_job(setup) as job:
        (run,) = job.runs
        folder = run.folder
        (folder.sweep / "summary.json").remove()
        summary = tabulate(play_arms(run, arms))
        summary |= {"rounds": config.rounds.num_rounds, "own_pools": config.sweep.sweep_own_pools}
        (folder.sweep / "summary.json").write_json(summary)
    lines = [as_table(sweep_cells(summary)), sweep_remark(summary), *sweep_verdict(summary)]
    text = "\n".join([*lines, f"The arms are run folders in {folder.sweep}"])
    return Result({"run_folder": str(folder.path), **summary}, text)
