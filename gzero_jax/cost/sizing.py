"""What `plan` and `cost` share: the machines that a run fits."""

from collections.abc import Sequence

from gzero_jax.config import Config
from gzero_jax.cost.calibration import PublishedSpeeds
from gzero_jax.cost.catalogue import Catalogue, Pilot, Planned
from gzero_jax.hardware.accelerators import Gpus
from gzero_jax.hardware.prices import Prices
from gzero_jax.hardware.slices import Slice
from gzero_jax.pretrained.architecture import Architecture
from gzero_jax.session.fit import CHOSEN_FOR_YOU, plan_for
from gzero_jax.session.limits import run_limits


def catalogue_for(
    config: Config,
    architecture: Architecture,
    prices: Prices,
    named: str,
    pilots: Sequence[Pilot] = (),
    fits: bool = False,
) -> Catalogue:
    """The machines for a run. The engine's flags apply only to the `named` one, which `fits` says is known to fit."""
    automatic = config.with_flags(**CHOSEN_FOR_YOU)

    def plan_on(on: Slice | Gpus) -> Planned | None:
        is_named = named == on.name
        plan = plan_for(config if is_named else automatic, architecture, on)
        return Planned(plan.machine, plan.large_programs) if plan.fits or (fits and is_named) else None

    limits = run_limits(config, architecture.context_length)
    return Catalogue(
        prices, PublishedSpeeds.load(), architecture.sizes, limits, plan_on, pilots, config.cost.price_per_hour
    )
