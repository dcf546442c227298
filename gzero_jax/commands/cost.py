"""`cost`: one workload, priced on TPUs, GPUs and the hosted service."""

import atexit
import dataclasses
import gc
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from gzero_jax.commands import Result
from gzero_jax.config import Config
from gzero_jax.errors import UserError
from gzero_jax.hardware.accelerators import accelerator_named
from gzero_jax.hardware.prices import Prices
from gzero_jax.io.hosts import Hosts
from gzero_jax.io.process import is_borrowed
from gzero_jax.io.progress import as_table, counted, say
from gzero_jax.pretrained.model import PretrainedModel
from gzero_jax.pretrained.sizes import Sizes
from gzero_jax.pricing.assumptions import Assumptions
from gzero_jax.pricing.catalogue import Catalogue, Pilot
from gzero_jax.pricing.comparison import compare
from gzero_jax.pricing.workload import Workload
from gzero_jax.runs.accounting.ledger import LedgerEntry
from gzero_jax.runs.folder import RunFolder
from gzero_jax.runs.opening import folder_at, run_named
from gzero_jax.runs.stages import EVAL, HELD_OUT, SOLVER, STAGES, WATCH

Json = Mapping[str, Any]

_TIERS = {"on_demand": "on demand", "spot": "spot"}
_VLLM = " with vLLM and PEFT"
# These say which run to price, and how. Any other flag describes a workload.
_ABOUT_A_RUN = {"storage_path", "tag", "model_name", "accelerator", "prices", "price_per_hour", "pilot", "json"}


def execute(config: Config, hosts: Hosts) -> Result:
    if not is_borrowed():
        atexit.register(gc.freeze)  # Collecting JAX's objects at exit would take a tenth of this command's time.
    prices = Prices.load(config.cost.prices)
    wanted = config.cost.accelerator
    named = wanted and accelerator_named(wanted, "--accelerator", prices.cards).name
    run = folder_at(config, hosts)
    entries = list[LedgerEntry]()
    pilots = list[Pilot]()
    if _means_the_run(run):
        config = _with_recorded_flags(run)
        entries = _recorded_work(run)
        pilots += _pilots(run, entries, is_the_workload=True)
    if config.cost.pilot:
        pilot = run_named(config.cost.pilot, "--pilot", config, hosts, or_check=True)
        pilots += _pilots(pilot, _recorded_work(pilot), is_the_workload=False)
    model = PretrainedModel.open(config.model.model_name)
    assumptions = Assumptions(config, prices.assumed, model.architecture.context_length)
    workload = Workload.recorded(entries) if entries else assumptions.workload()
    rest = _rest(run, workload, assumptions) if entries else None
    may_loop = workload.evaluations and not entries
    with_loops = dataclasses.replace(assumptions, with_loops=True).workload() if may_loop else None

    data: dict[str, Any] = {"model": model.name, "source": "ledger" if entries else "flags"}
    data["parameters"] = model.architecture.count_parameters()
    data |= compare(Catalogue(config, model.architecture, prices, workload, named, pilots), with_loops, rest)
    data["assumed"] = {} if entries else {key: share for key, share in prices.assumed.items() if "looping" in key}
    if config.eval.named_cache and not entries:
        say("Note: the base model's evaluation is taken to be in --eval_cache already.")
    if named and all(option["name"] != named for option in data["options"]):
        say(f"Note: the run does not fit {named}, so that is left out. `gzero plan` says what would fit it.")
    return Result(data, _describe(data))


def _rest(run: RunFolder, done: Workload, assumptions: Assumptions) -> Workload | None:
    """What the run's own command has left to do, if anything. A stage that was cut short counts in full."""
    config = assumptions.config
    if run.manifest()["inputs"].get("command") != "run" or config.sweep.is_set or run.stop_record():
        return None

    if config.rollouts.gives_hints and run.self_test_record(config.rounds.num_rounds):  # Its files need not be here.
        return None

    def is_done(number: int, stage: str) -> bool:
        if stage in STAGES:
            return bool(run.stage(number, STAGES[stage]).record())
        records = {WATCH.name: run.watch_record, EVAL.name: run.evaluation_summary, HELD_OUT.name: run.self_test_record}
        return bool(records[stage](number))

    rest = assumptions.rest_of(done, len(run.rounds_with(SOLVER)) + 1, is_done)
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


def _recorded_work(run: RunFolder) -> list[LedgerEntry]:
    entries = run.ledger.entries()
    if not any(entry.usage.batches for entry in entries):
        raise UserError(
            f"The ledger of {run.path} is empty: no stage has finished. Go on with the run, or add --from_flags."
        )
    return entries


def _pilots(run: RunFolder, entries: Sequence[LedgerEntry], is_the_workload: bool) -> Iterator[Pilot]:
    """One for each kind of chip, at the latest count of chips that did any work."""
    for kind, machine in {e.machine.kind: e.machine for e in entries if e.machine and e.usage.batches}.items():
        alike = [e for e in entries if e.machine and (e.machine.kind, e.machine.chips) == (kind, machine.chips)]
        yield Pilot(machine, alike, Sizes(**run.manifest()["model"]["sizes"]), is_the_workload)


def _describe(data: Json) -> str:
    work = f"{counted(data['rounds'], 'round')} and {counted(data['evaluations'], 'evaluation')}"
    source = "the run's ledger" if data["source"] == "ledger" else "flags, with assumed lengths"
    head = f"{data['model']}: {work}, from {source}\n{describe_parameters(data['parameters'])}"
    paragraphs = [head, "\n".join(_verdict(data))]
    options = data["options"]
    machines = {_label(each): each for each in options} | {_label(each, _VLLM): each for each in data["vllm_and_peft"]}
    if options:
        paragraphs.append(_table("Hours", {label: each["hours"] for label, each in machines.items()}, _hours))
    for tier, words in _TIERS.items():
        rows = {label: each["dollars"][tier] for label, each in machines.items() if tier in each["dollars"]}
        rows |= {"hosted": data["hosted"]["dollars"]} if data["hosted"] and tier == "on_demand" else {}
        if rows := dict(sorted(rows.items(), key=lambda row: row[1]["run"]["value"])):
            paragraphs.append(_table(f"US dollars, {words}", rows, _dollars))
    if left := [f"  {each['name']}: {describe_run(each['rest'])}" for each in options if "rest" in each]:
        paragraphs.append("\n".join(["The run is not finished. The rest, with another start:", *left]))
    return "\n\n".join([*paragraphs, "\n".join(_key(data))])


def describe_run(estimate: Json, part: str = "run") -> str:
    bills = (f"${_with_range(lines[part], _dollars)} {_TIERS[tier]}" for tier, lines in estimate["dollars"].items())
    return f"{_with_range(estimate['hours'][part], _hours)} hours; {' or '.join(bills)}".removesuffix("; ")


def _hours(value: float) -> str:
    return f"{value:.2f}" if value >= 0.1 else f"{value:.3f}"


def _dollars(value: float) -> str:
    return f"{value:,.2f}"


def _with_range(amount: Json, spell: Callable[[float], str]) -> str:
    value, low, high = (spell(amount[end]) for end in ("value", "low", "high"))
    return value if low == high else f"{value} ({low} to {high})"


def _label(option: Json, stack: str = "") -> str:
    return option["name"] + stack + (" *" if option["uncalibrated"] else "")


def _table(title: str, rows: Mapping[str, Json], spell: Callable[[float], str]) -> str:
    names = max((list(lines) for lines in rows.values()), key=len)
    cells: list[Sequence[str]] = [(title, *names, "range of the run")]
    for label, lines in rows.items():
        spelled = {name: "~" * (each["basis"] == "estimated") + spell(each["value"]) for name, each in lines.items()}
        amounts = (spelled.get(name, "") for name in names)
        low, high = (spell(lines["run"][end]) for end in ("low", "high"))
        cells.append((f"  {label}", *amounts, f"{low} to {high}" if low != high else lines["run"]["basis"]))
    return as_table(cells)


def _key(data: Json) -> Iterator[str]:
    yield "~ is estimated; all else is measured. Stages are those of a mean round. start includes all compilation."
    yield "Rows are this engine's unless they name another. Work in idle slots counts in the stage that lends them."
    yield "A judge's fee is not counted."
    for work in ("decoding", "training"):
        if names := [option["name"] for option in data["options"] if work in option["uncalibrated"]]:
            yield f"* Uncalibrated: no published speed covers {work} on {', '.join(names)}."
    if data["do_not_fit"]:
        yield f"It fits no size of {', '.join(data['do_not_fit'])}."
    if data["hosted"]:
        yield "The hosted service retired the paper's models on 2026-06-12. Its row has the prices of Qwen3-8B."
    else:
        yield "The hosted service is left out: its prices are for 8B models."


def _verdict(data: Json) -> Iterator[str]:
    options = {option["name"]: option for option in data["options"]}
    for tier, name in data["cheapest"].items():
        bill = data["hosted"]["dollars"] if name == "hosted" else options[name]["dollars"][tier]
        yield f"Cheapest, {_TIERS[tier]}: {name}, ${_with_range(bill['run'], _dollars)}"
        if looping := options.get(name, {}).get("with_loops"):
            aime, greedy = (data["assumed"][f"{kind}_looping_share"] for kind in ("aime", "greedy"))
            dollars = _dollars(looping["dollars"][tier]["run"]["value"])
            yield f"  ${dollars} if {aime:.0%} of AIME's answers and {greedy:.0%} of greedy ones loop to their limit"
    if name := data["fastest"]:
        yield f"Fastest: {name}, {_with_range(options[name]['hours']['run'], _hours)} hours"
    for tier, saving in data["savings"].items():
        before, algorithm, hardware = (saving[key] for key in ("reference_on_gpu", "by_algorithm", "by_hardware"))
        moving = f"saves ${_dollars(hardware)} more" if hardware > 0 else f"costs ${_dollars(-hardware)} more: GPUs win"
        yield (
            f"Savings, {_TIERS[tier]}: the authors' algorithm on {saving['gpu']} costs ${_dollars(before)}. "
            f"Ours saves ${_dollars(algorithm)} there. Moving to {saving['tpu']} {moving}."
        )


def describe_parameters(counts: Mapping[str, int]) -> str:
    resident, active = (f"{counts[key] / 1e9:,.2f} billion" for key in ("resident", "active"))
    of_which = f" resident, of which {active} are active for a token" * (counts["active"] != counts["resident"])
    return f"Parameters: {resident}{of_which}"
