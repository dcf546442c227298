"""`plan`: whether a run fits a TPU slice or some GPUs, and its time and price there, from `config.json` alone."""

import importlib.util
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from gzero_jax.commands import Result
from gzero_jax.commands.cost import describe_parameters, describe_run
from gzero_jax.config import Config, EngineConfig, LoraConfig
from gzero_jax.errors import UserError
from gzero_jax.hardware.accelerators import CARDS, CHIPS, GIB, Gpus, Slice, accelerator_named
from gzero_jax.hardware.prices import Prices
from gzero_jax.io.hosts import Hosts
from gzero_jax.io.progress import say
from gzero_jax.policy import TokenLimits
from gzero_jax.pretrained.architecture import Architecture
from gzero_jax.pretrained.model import PretrainedModel
from gzero_jax.pricing.assumptions import Assumptions
from gzero_jax.pricing.catalogue import Catalogue
from gzero_jax.pricing.comparison import smallest_as_fast
from gzero_jax.session.fit import flags_that_would_fit, plan_for, without_own_sizes

if TYPE_CHECKING:
    from gzero_jax.engine.mesh.plan import ExecutionPlan

_DOES_NOT_FIT = 1


def execute(config: Config, _: Hosts) -> Result:
    if not config.cost.accelerator:
        raise UserError("--accelerator is missing: name a slice or GPUs, such as v5litepod-16 or h100-1.")
    prices = Prices.load(config.cost.prices)
    wanted = accelerator_named(config.cost.accelerator, "--accelerator", prices.cards)
    model = PretrainedModel.open(config.model.model_name)
    plan = plan_for(config, model.architecture, wanted)
    limit = plan.mesh_context.hardware.memory
    peaks: dict[str, int | None] = dict(plan.peak_bytes())
    if config.cost.estimate:
        reason = "as --estimate asks"
    elif isinstance(wanted, Gpus):
        reason = "as always for GPUs"
    elif max(plan.resident_bytes().values()) > limit:
        reason = "since what stays resident is already too large to compile for"
    elif not importlib.util.find_spec("libtpu"):
        reason = "since libtpu is not installed; the extra `tpu` brings it"
    else:
        reason = ""
        peaks = _compile(config.engine, config.lora, model, plan.limits, wanted)

    fits = all(peak is not None and peak <= limit for peak in peaks.values())
    data = {
        "accelerator": wanted.name,
        "fits": fits,
        "basis": "estimated" if reason else "compiled",
        "dtype": plan.mesh_context.dtype,
        "parameters": model.architecture.count_parameters(),
        "hosts": wanted.hosts,
        "mesh": plan.memory.mesh._asdict(),
        "replicas": plan.replicas,
        "decode_slots": plan.slots,
        "row_lengths": list(plan.pack_lengths),
        "limit_gib": round(limit / GIB, 2),
        "resident_gib": _in_gib(plan.resident_bytes()),
        "peak_gib": _in_gib(peaks),
        "advice": [] if fits else list(_advise(config, model, wanted)),
    } | (_price(config, model.architecture, wanted, prices) if fits else {})
    return Result(data, _describe(data, model.name, plan, reason), 0 if fits else _DOES_NOT_FIT)


def _price(config: Config, architecture: Architecture, wanted: Slice | Gpus, prices: Prices) -> dict[str, Any]:
    workload = Assumptions(config, prices.assumed, architecture.context_length).workload()
    catalogue = Catalogue(config, architecture, prices, workload, wanted.name, named_fits=True)
    chip = prices.chip_prices[wanted.chip.name if isinstance(wanted, Slice) else wanted.card.name]
    estimates = list(catalogue.on(chip))
    estimate = next(estimate for estimate in estimates if estimate.name == wanted.name)
    smaller = smallest_as_fast(estimates, estimate)
    return estimate.as_json() | {
        "uncalibrated": estimate.uncalibrated,
        "smaller_slice": None if smaller is estimate else {"accelerator": smaller.name, **smaller.as_json()},
    }


def _compile(
    engine: EngineConfig, lora: LoraConfig, model: PretrainedModel, limits: TokenLimits, on: Slice
) -> dict[str, int | None]:
    from gzero_jax.engine import ahead_of_time
    from gzero_jax.engine.mesh.plan import ExecutionPlan

    plan = ExecutionPlan.for_devices(engine, lora, model.architecture, limits, ahead_of_time.absent_devices(on))
    say(f"Compiling for {on.name}, which takes a few minutes. --estimate answers at once.")
    return {name: ahead_of_time.compiled_peak_bytes(plan, name, model.end_tokens) for name in plan.resident_bytes()}


def _advise(config: Config, model: PretrainedModel, wanted: Slice | Gpus) -> Iterator[str]:
    """Flags that would make it fit, by an estimate with room to spare: here, and then on more or other chips."""
    yield from flags_that_would_fit(
        config, model, lambda flags, architecture: plan_for(flags, architecture, wanted).fits
    )
    automatic = without_own_sizes(config)
    by_chip: list[Sequence[Slice | Gpus]] = (
        list(map(Slice.all_of, CHIPS)) if isinstance(wanted, Slice) else list(map(Gpus.all_of, CARDS.values()))
    )
    for sizes in sorted(by_chip, key=lambda sizes: wanted not in sizes):
        larger = (each for each in sizes if wanted not in sizes or each.chips > wanted.chips)
        if roomy := next((each for each in larger if plan_for(automatic, model.architecture, each).fits), None):
            yield f"--accelerator={roomy.name}"


def _in_gib(sizes: Mapping[str, int | None]) -> dict[str, float | None]:
    return {name: None if size is None else round(size / GIB, 2) for name, size in sizes.items()}


def _describe(data: Mapping[str, Any], model: str, plan: "ExecutionPlan", reason: str) -> str:
    lines = [
        f"{model} on {data['accelerator']}: {plan.describe()}",
        describe_parameters(data["parameters"]),
        f"Packed sequences for scoring and training: {', '.join(map(str, plan.pack_lengths))} tokens",
        f"\nGiB per chip, {f'estimated, {reason}' if reason else 'compiled and not run'}:",
        f"  {'program':<9}{'resident':>9}{'peak':>9}{'limit':>9}",
    ]
    for name, peak in data["peak_gib"].items():
        shown = "refused" if peak is None else f"{peak:.1f}"
        lines.append(f"  {name:<9}{data['resident_gib'][name]:>9.1f}{shown:>9}{data['limit_gib']:>9.1f}")
    if data["fits"]:
        lines += [
            "\nIt fits, by this estimate." if reason else "\nIt fits.",
            f"Estimated, from assumed lengths: {describe_run(data)}",
        ]
        if data["uncalibrated"]:
            lines.append(f"No published speed calibrates {' or '.join(data['uncalibrated'])} on this chip.")
        if smaller := data["smaller_slice"]:
            lines.append(f"--accelerator={smaller['accelerator']} would do as well: {describe_run(smaller)}")
        return "\n".join(lines)
    advice = [f"  {each}" for each in data["advice"]]
    verdict = "By estimate, each of these would:" if advice else "No accelerator of this kind holds it."
    return "\n".join([*lines, f"\nIt does not fit. {verdict}", *advice])
