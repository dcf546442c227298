"""Whether a command fits an accelerator's memory, and the flags with which it would."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from gzero_jax.config import Config
from gzero_jax.errors import UserError
from gzero_jax.hardware.accelerators import GIB, Gpus, Slice
from gzero_jax.io.files import read_object
from gzero_jax.pretrained.architecture import Architecture
from gzero_jax.pretrained.families import FAMILIES, text_config
from gzero_jax.pretrained.families.family import SHAPE_KEYS
from gzero_jax.pretrained.model import PretrainedModel
from gzero_jax.session.limits import run_limits

if TYPE_CHECKING:
    from gzero_jax.engine.mesh.plan import ExecutionPlan

_CHOSEN_FOR_YOU = {
    "mesh": "",
    "decode_slots": 0,
    "cache_tokens": 0,
    "micro_batch_tokens": 0,
    "dtype": "auto",
    "packed_attention": "auto",
    "paged_attention": "auto",
    "grouped_matmul": "auto",
}
_LIMITS = ("solver_max_tokens", "challenger_max_tokens", "eval_max_tokens")
_SHORTER = (4096, 2048, 1024)
# The estimate of a program's peak can be this much above the compiler's figure.
_OVERESTIMATE = 1.25


def without_own_sizes(config: Config) -> Config:
    """The config for another machine than the user's flags were meant for. A default of `learn` holds on all."""
    return config.with_flags(**{name: value for name, value in _CHOSEN_FOR_YOU.items() if name in config.given})


def plan_for(config: Config, architecture: Architecture, on: Slice | Gpus) -> "ExecutionPlan":
    """The plan that `run` would take on an accelerator that need not be here."""
    from gzero_jax.engine.mesh.hardware import Hardware
    from gzero_jax.engine.mesh.plan import ExecutionPlan

    runs = 1 if config.sweep.is_set else len(config.rounds.seeds) or 1
    limits = run_limits(config, architecture.context_length, runs=runs)
    hardware = Hardware.of_accelerator(on)
    return ExecutionPlan.abstract(
        config.engine, config.lora, architecture, limits, hardware, on.chips, on.chips_per_host
    )


def refuse_if_too_large(config: Config, model: PretrainedModel, plan: "ExecutionPlan") -> None:
    """Refuses a plan that its devices cannot hold, so that nobody waits for weights that will not load."""
    from gzero_jax.engine.ahead_of_time import compiled_peak_bytes
    from gzero_jax.engine.mesh.plan import ExecutionPlan

    hardware = plan.mesh_context.hardware
    if plan.needed_bytes <= hardware.memory:
        return
    if hardware.platform != "cpu" and not hardware.emulated and plan.needed_bytes <= _OVERESTIMATE * hardware.memory:
        doubtful = [name for name in plan.programs if plan.peak_bytes()[name] > hardware.memory]
        peaks = (compiled_peak_bytes(plan, name, model.end_tokens) for name in doubtful)
        if all(peak is not None and peak <= hardware.memory for peak in peaks):
            return

    def fits(config: Config, architecture: Architecture) -> bool:
        limits = plan.limits
        if limits.sampled:  # Otherwise the lengths are those of the user's rows, whatever the flags say.
            most = dataclasses.astuple(run_limits(config, architecture.context_length, runs=limits.runs))
            limits = type(limits)(*map(min, dataclasses.astuple(limits), most))
        mesh = plan.mesh_context.mesh
        other = ExecutionPlan.abstract(
            config.engine, config.lora, architecture, limits, hardware, mesh.size, len(mesh.local_devices)
        )
        return other.fits

    advice = "".join(f"\n  {each}" for each in flags_that_would_fit(config, model, fits))
    raise UserError(
        f"{model.name} does not fit: it needs {plan.needed_bytes / GIB:.1f} GiB on each {hardware.kind}, which has "
        f"{hardware.memory / GIB:.1f}. "
        + (f"By estimate, each of these would fit:{advice}" if advice else "Take a smaller model or more devices.")
    )


def flags_that_would_fit(
    config: Config, model: PretrainedModel, fits: Callable[[Config, Architecture], bool]
) -> Iterator[str]:
    """Changes that each make it fit on the same devices: the least for this model, and then smaller models."""
    automatic = without_own_sizes(config)
    own = [f"--{name}" for name in _CHOSEN_FOR_YOU if config.flags(name) != automatic.flags(name)]
    if own and fits(automatic, model.architecture):
        yield f"leave out {', '.join(own)}"

    now = config.flags()
    int8 = (
        {"quantize": "int8"} if config.engine.quantize == "none" and config.engine.grouped_matmul != "megablox" else {}
    )
    shorter = [{name: tokens for name in _LIMITS if now[name] > tokens} for tokens in _SHORTER]

    def first_to_fit(changes: list[dict[str, Any]], architecture: Architecture) -> list[dict[str, Any]]:
        fitting = (each for each in changes if fits(config.with_flags(**each), architecture))
        return list(itertools.islice(fitting, 1))

    alone = first_to_fit([int8], model.architecture) + first_to_fit(shorter, model.architecture)
    yield from filter(None, map(_spelled, alone or first_to_fit([int8 | each for each in shorter], model.architecture)))
    if config.model.adapter:  # It fits no other model.
        return
    # The largest that fits at all, and if that one takes other flags, also the largest that fits as it is.
    changes: list[dict[str, Any]] = [{}, int8, *shorter, *(int8 | each for each in shorter)]
    for name, architecture in smaller_models(model).items():
        for change in first_to_fit(changes, architecture):
            yield _spelled({"model_name": name} | change)
            changes = [{}] if change else []


def smaller_models(model: PretrainedModel) -> dict[str, Architecture]:
    """The smaller dense models of its series, by their names on the hub, the largest first."""
    config = text_config(read_object(model.folder / "config.json"))
    family = FAMILIES[config["model_type"].removesuffix("_moe")]
    siblings = {}
    for series in (series for series in family.series if config["vocab_size"] in series.vocab_sizes):
        suffix = series.suffix if series.suffix.lower() in model.name.lower() else ""
        for name, shape in series.shapes.items():
            if not (suffix and name in series.without_suffix):
                siblings[name + suffix] = architecture_of(family.model_type, shape, config)
    return {name: each for name, each in siblings.items() if each.parameters < model.architecture.parameters}


def architecture_of(model_type: str, shape: tuple[int, ...], like: Mapping[str, Any]) -> Architecture:
    """A published model's, with the settings of the config `like` that all sizes share."""
    shared = {key: value for key, value in like.items() if key.startswith(("linear_", "max_position", "vocab"))}
    return Architecture.from_config(shared | dict(zip(SHAPE_KEYS, shape, strict=False)) | {"model_type": model_type})


def _spelled(flags: dict[str, Any]) -> str:
    return " ".join(f"--{name}={value}" for name, value in flags.items())
