"""A comparison in words and tables."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from gzero_jax.io.progress import as_table, counted

Json = Mapping[str, Any]
_TIERS = {"on_demand": "on demand", "spot": "spot"}
_VLLM = " with vLLM and PEFT"


def describe_comparison(data: Json) -> str:
    work = f"{counted(data['rounds'], 'round')} and {counted(data['evaluations'], 'evaluation')}"
    source = "the run's ledger" if data["source"] == "ledger" else "flags, with assumed lengths"
    paragraphs = [f"{data['model']}: {work}, from {source}\n{describe_parameters(data['parameters'])}"]
    options = data["options"]
    vllm = data["vllm_and_peft"]
    if options:
        hours = {_label(each): each["hours"] for each in options} | {
            _label(each, _VLLM): each["hours"] for each in vllm
        }
        paragraphs.append(_table("Hours", hours, _hours))
    for tier, words in _TIERS.items():
        rows = {_label(option): option["dollars"][tier] for option in options if tier in option["dollars"]}
        rows |= {_label(each, _VLLM): each["dollars"][tier] for each in vllm if tier in each["dollars"]}
        rows |= {"hosted": data["hosted"]["dollars"]} if data["hosted"] and tier == "on_demand" else {}
        if rows:
            paragraphs.append(_table(f"US dollars, {words}", rows, _dollars))
    if left := [f"  {each['name']}: {describe_run(each['rest'])}" for each in options if "rest" in each]:
        paragraphs.append("\n".join(["The run is not finished. The rest, with another start:", *left]))
    return "\n\n".join([*paragraphs, "\n".join(_key(data)), "\n".join(_verdict(data))])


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
    names = list(next(iter(rows.values())))
    cells: list[Sequence[str]] = [(title, *names, "range of the run")]
    for label, lines in rows.items():
        amounts = (_cell(lines[name], spell) if name in lines else "" for name in names)
        low, high = (spell(lines["run"][end]) for end in ("low", "high"))
        cells.append((f"  {label}", *amounts, f"{low} to {high}" if low != high else lines["run"]["basis"]))
    return as_table(cells)


def _cell(amount: Json, spell: Callable[[float], str]) -> str:
    return ("~" if amount["basis"] == "estimated" else "") + spell(amount["value"])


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
    are_all_active = counts["active"] == counts["resident"]
    return f"Parameters: {resident}" + (
        "" if are_all_active else f" resident, of which {active} are active for a token"
    )
