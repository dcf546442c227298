"""What `plan` and `cost` share: a run's layout on a slice, and the machines that it fits."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from gzero_jax.analysis.cost.calibration import Published
from gzero_jax.analysis.cost.market import Market, Pilot
from gzero_jax.analysis.cost.prices import Prices
from gzero_jax.commands.limits import run_limits
from gzero_jax.config import Config
from gzero_jax.machine import Machine
from gzero_jax.pretrained.architecture import Architecture
from gzero_jax.slices import Slice

if TYPE_CHECKING:
    from gzero_jax.engine.layout import Layout

CHOSEN_FOR_YOU = {
    "mesh": "",
    "decode_slots": 0,
    "cache_tokens": 0,
    "micro_batch_tokens": 0,
    "dtype": "auto",
    "packed_attention": "auto",
    "paged_attention": "auto",
}


def size(config: Config, architecture: Architecture, on: Slice) -> "Layout":
    from gzero_jax.engine.hardware import Hardware
    from gzero_jax.engine.layout import Layout

    limits = run_limits(config, architecture.context)
    return Layout.size(config, architecture, limits, Hardware.of_chip(on.chip), on.chips, on.chips_per_host)


def market_for(
    config: Config,
    architecture: Architecture,
    prices: Prices,
    named: str,
    pilots: Sequence[Pilot] = (),
    fits: bool = False,
) -> Market:
    """The engine's flags apply to the `named` slice alone. `fits` says that it is known to."""
    automatic = config.with_flags(**CHOSEN_FOR_YOU)

    def lay_out(on: Slice) -> Machine | None:
        layout = size(config if on.name == named else automatic, architecture, on)
        return layout.machine if layout.has_room or (fits and on.name == named) else None

    limits = run_limits(config, architecture.context)
    return Market(prices, Published.load(), architecture.sizes, limits, lay_out, pilots, config.prices.price_per_hour)
