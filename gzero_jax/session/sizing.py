"""What `plan` and `cost` share: a run's execution plan on a slice, and the machines that it fits."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from gzero_jax.analysis.cost.calibration import PublishedSpeeds
from gzero_jax.analysis.cost.catalogue import Catalogue, Pilot
from gzero_jax.analysis.cost.prices import Prices
from gzero_jax.config import Config
from gzero_jax.hardware.machine import Machine
from gzero_jax.hardware.slices import Slice
from gzero_jax.pretrained.architecture import Architecture
from gzero_jax.session.limits import run_limits

if TYPE_CHECKING:
    from gzero_jax.engine.mesh.plan import ExecutionPlan

CHOSEN_FOR_YOU = {
    "mesh": "",
    "decode_slots": 0,
    "cache_tokens": 0,
    "micro_batch_tokens": 0,
    "dtype": "auto",
    "packed_attention": "auto",
    "paged_attention": "auto",
}


def plan_for_slice(config: Config, architecture: Architecture, on: Slice) -> "ExecutionPlan":
    from gzero_jax.engine.mesh.hardware import Hardware
    from gzero_jax.engine.mesh.plan import ExecutionPlan

    limits = run_limits(config, architecture.context_length)
    return ExecutionPlan.abstract(
        config.engine, config.lora, architecture, limits, Hardware.of_chip(on.chip), on.chips, on.chips_per_host
    )


def catalogue_for(
    config: Config,
    architecture: Architecture,
    prices: Prices,
    named: str,
    pilots: Sequence[Pilot] = (),
    fits: bool = False,
) -> Catalogue:
    """The machines for a run. The engine's flags apply only to the `named` slice, which `fits` says is known to fit."""
    automatic = config.with_flags(**CHOSEN_FOR_YOU)

    def machine_on(on: Slice) -> Machine | None:
        plan = plan_for_slice(config if on.name == named else automatic, architecture, on)
        return plan.machine if plan.fits or (fits and on.name == named) else None

    limits = run_limits(config, architecture.context_length)
    return Catalogue(
        prices, PublishedSpeeds.load(), architecture.sizes, limits, machine_on, pilots, config.prices.price_per_hour
    )
