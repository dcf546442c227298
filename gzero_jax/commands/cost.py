"""`cost`: one workload, priced on TPUs, GPUs and the hosted service."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from gzero_jax.commands import Result
from gzero_jax.config import Config
from gzero_jax.cost.assumptions import Assumptions
from gzero_jax.cost.catalogue import Pilot
from gzero_jax.cost.comparison import Variants, compare
from gzero_jax.cost.describe import describe_comparison
from gzero_jax.cost.sizing import catalogue_for
from gzero_jax.cost.workload import Workload
from gzero_jax.errors import UserError
from gzero_jax.hardware.accelerators import accelerator_named
from gzero_jax.hardware.prices import Prices
from gzero_jax.io.hosts import Hosts
from gzero_jax.io.progress import say
from gzero_jax.pretrained.model import PretrainedModel
from gzero_jax.pretrained.sizes import Sizes
from gzero_jax.runs.accounting.ledger import LedgerEntry
from gzero_jax.runs.folder import RunFolder
from gzero_jax.runs.opening import folder_at, run_named
from gzero_jax.runs.stages import DPO, EVAL, POOL, STAGES, WATCH

# These say which run to price, and how. Any other flag describes a workload.
_ABOUT_A_RUN = {"storage_path", "tag", "model_name", "accelerator", "prices", "price_per_hour", "pilot", "json"}


def execute(config: Config, hosts: Hosts) -> Result:
    prices = Prices.load(config.cost.prices)
    wanted = config.cost.accelerator
    named = wanted and accelerator_named(wanted, "--accelerator", prices.cards).name
    run = folder_at(config, hosts)
    entries = list[LedgerEntry]()
    if _means_the_run(run):
        config = _with_recorded_flags(run)
        entries = _recorded_work(run, may_predate=True)
    model = PretrainedModel.open(config.model.model_name)
    assumptions = Assumptions(config, prices.assumed, model.architecture.context_length)
    with_loops = rest = None
    if entries:
        workload = Workload.recorded(entries)
        rest = _rest(run, workload, assumptions)
    else:
        workload = Workload.assumed(assumptions)
        if workload.evaluations:
            with_loops = Workload.assumed(dataclasses.replace(assumptions, with_loops=True))

    pilots = _pilots(run, entries, is_the_workload=True) if entries else []
    if config.cost.pilot:
        pilot = run_named(config.cost.pilot, "--pilot", config, hosts, or_check=True)
        pilots += _pilots(pilot, _recorded_work(pilot), is_the_workload=False)
    catalogue = catalogue_for(config, model.architecture, prices, named, pilots)
    data: dict[str, Any] = {"model": model.name, "source": "ledger" if entries else "flags"}
    data["parameters"] = model.architecture.count_parameters()
    data |= compare(catalogue, workload, named, Variants(with_loops, rest, reference_everywhere=config.io.json))
    data["assumed"] = (
        {} if entries else {key: prices.assumed[key] for key in ("aime_looping_share", "greedy_looping_share")}
    )
    if config.eval.eval_cache and not entries:
        say("Note: the base model's evaluation is taken to be in --eval_cache already.")
    if named and all(option["name"] != named for option in data["options"]):
        say(f"Note: the run does not fit {named}, so that is left out. `gzero plan` says what would fit it.")
    return Result(data, describe_comparison(data))


def _rest(run: RunFolder, done: Workload, assumptions: Assumptions) -> Workload | None:
    """What the run's own command has left to do, if anything. A stage that was cut short counts in full."""
    config = assumptions.config
    if run.manifest()["inputs"].get("command") != "run" or config.sweep.is_set or run.stop_record():
        return None

    def is_done(number: int, stage: str) -> bool:
        if stage in STAGES:
            return bool(run.stage(number, STAGES[stage]).record())
        return bool({WATCH.name: run.watch_record, EVAL.name: run.evaluation_summary}[stage](number))

    rest = done.rest(assumptions, len(run.rounds_with(DPO)) + 1, is_done)
    return rest if rest.stages else None


def _means_the_run(run: RunFolder) -> bool:
    config = run.config
    if config.cost.from_flags:
        return False
    names_a_run = not config.given.isdisjoint({"storage_path", "tag"})
    if run.manifest():
        return names_a_run or config.given <= _ABOUT_A_RUN - {"model_name"}
    # With a pilot, the folder may be named only to find that.
    finds_the_pilot = config.cost.pilot and ("tag" not in config.given or run.check.manifest())
    if names_a_run and config.given <= _ABOUT_A_RUN and not finds_the_pilot:
        raise UserError(f"There is no run in {run.path}. Name one with --storage_path and --tag, or add --from_flags.")
    if "tag" in config.typed and not finds_the_pilot:
        say(f"Note: there is no run in {run.path}, so the flags are priced.")
    return False


def _with_recorded_flags(run: RunFolder) -> Config:
    """The run's own flags. Only the model may be another."""
    config = run.config
    recorded = run.recorded_config()
    mine = config.flags()
    theirs = recorded.flags()
    if changed := sorted(name for name in config.given - _ABOUT_A_RUN if mine[name] != theirs[name]):
        say(f"Note: the run in {run.path} is priced as it ran, without --{changed[0]}. --from_flags prices the flags.")
    own = {name: mine[name] for name in config.given & {"model_name", "price_per_hour"}}
    return dataclasses.replace(recorded.with_flags(**own), cost=config.cost)


def _recorded_work(run: RunFolder, may_predate: bool = False) -> list[LedgerEntry]:
    entries = run.ledger.entries()
    if any(entry.usage.batches for entry in entries):
        return entries
    if may_predate and not run.ledger.file.exists() and run.stage(1, POOL).record():
        say(f"Note: the run in {run.path} was made without a ledger, so its flags are priced.")
        return []
    raise UserError(
        f"The ledger of {run.path} is empty: no stage has finished. Go on with the run, or add --from_flags."
    )


def _pilots(run: RunFolder, entries: Sequence[LedgerEntry], is_the_workload: bool) -> list[Pilot]:
    if not (sizes := run.manifest()["model"].get("sizes")):  # As when only `eval` has added to an old run.
        return []
    return Pilot.all_in(entries, Sizes(**sizes), is_the_workload)
