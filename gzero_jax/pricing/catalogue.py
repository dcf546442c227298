"""The machines that could run a workload, and what is known of their speed."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gzero_jax.config import Config
from gzero_jax.hardware.accelerators import GPU_COUNTS, Gpus
from gzero_jax.hardware.machine import Machine
from gzero_jax.hardware.prices import ChipPrice, Prices
from gzero_jax.pretrained.architecture import Architecture
from gzero_jax.pretrained.sizes import Sizes
from gzero_jax.pricing.calibration import Efficiency, fit_efficiencies, fit_speeds, published_points, uncalibrated
from gzero_jax.pricing.estimate import Estimate
from gzero_jax.pricing.roofline import BFLOAT16, Roofline, Speeds
from gzero_jax.pricing.workload import Workload
from gzero_jax.runs.accounting.ledger import LedgerEntry
from gzero_jax.session.fit import plan_for, without_own_sizes
from gzero_jax.session.limits import run_limits

_USABLE_SHARE = 0.9


class Pilot(NamedTuple):
    """A ledger's stages on one machine, and the model that they ran."""

    machine: Machine
    entries: Sequence[LedgerEntry]
    sizes: Sizes
    is_the_workload: bool


@dataclass(frozen=True)
class Catalogue:
    config: Config
    architecture: Architecture
    prices: Prices
    workload: Workload
    named: str
    """The machine in `--accelerator`. The engine's flags apply only to it."""
    pilots: Sequence[Pilot] = ()
    named_fits: bool = False
    """Whether the run is known to fit that machine, whatever the estimate of its memory says."""

    def compared(self) -> Iterator[ChipPrice]:
        for chip in self.prices.chip_prices.values():
            if not chip.on_request or chip.name == self.named.rpartition("-")[0] or self._pilot_on(chip):
                yield chip

    def on(self, chip: ChipPrice) -> Iterator[Estimate]:
        """The machines of one chip that the run fits, smallest first."""
        assumed, sizes, pilot = self.prices.assumed, self.architecture.sizes, self._pilot_on(chip)
        speeds = self._efficiencies[chip.chip].speeds(chip, assumed)
        speeds = speeds._replace(dispatch_seconds=assumed["dispatch_seconds"])
        speeds = fit_speeds(pilot.entries, pilot.sizes, speeds) if pilot else speeds
        calibration = ((), pilot.entries) if pilot else (uncalibrated(chip.chip), ())
        family = "tpu" if chip.is_tpu else "gpu"
        automatic = without_own_sizes(self.config)
        for name, each in chip.accelerators.items():
            prices, is_named = chip.prices_of(each), each.name == self.named
            if pilot and pilot.machine.chips == each.chips and pilot.sizes == sizes:
                piloted = self._piloted(pilot, speeds)
                yield dataclasses.replace(piloted, name=name, family=family, prices={**prices, **piloted.prices})
                continue
            plan = plan_for(self.config if is_named else automatic, self.architecture, each)
            if plan.fits or (is_named and self.named_fits):
                roofline = Roofline(sizes, plan.machine, speeds)
                start = self._start_seconds(chip, plan.large_programs)
                yield Estimate(self.workload, name, family, roofline, prices, start, *calibration)

    def with_vllm(self, chip: ChipPrice) -> Iterator[Estimate]:
        """The GPU machines on which vLLM and PEFT would do the work, smallest first."""
        assumed, workload = self.prices.assumed, self.workload.on_another_engine
        start = assumed["start_seconds"] + assumed["gpu_compile_seconds"]
        speeds = self._efficiencies[chip.chip].speeds(chip, assumed)
        for name, each in chip.accelerators.items():
            if isinstance(each, Gpus) and (machine := self._vllm_on(each)):
                roofline = Roofline(self.architecture.sizes, machine, speeds)
                yield Estimate(workload, name, "gpu", roofline, chip.prices_of(each), start, uncalibrated(chip.chip))

    def unlisted(self) -> Iterator[Estimate]:
        """The machines that only a ledger knows, such as a CPU."""
        for pilot in self.pilots:
            if not any(chip.runs(pilot.machine) for chip in self.prices.chip_prices.values()):
                yield self._piloted(pilot, fit_speeds(pilot.entries, pilot.sizes))

    @functools.cached_property
    def _efficiencies(self) -> Mapping[str, Efficiency]:
        return fit_efficiencies(published_points())

    def _pilot_on(self, chip: ChipPrice) -> Pilot | None:
        return next((pilot for pilot in self.pilots if chip.runs(pilot.machine)), None)

    def _piloted(self, pilot: Pilot, speeds: Speeds) -> Estimate:
        name = f"{pilot.machine.kind} ({'this run' if pilot.is_the_workload else 'pilot'})"
        sizes, price = self.architecture.sizes, self.config.cost.price_per_hour
        prices = {"on_demand": (price, price)} if price else {}
        start = sum(entry.seconds["other" if entry.stage == "start" else "compiling"] for entry in pilot.entries)
        ran_it = pilot.is_the_workload and pilot.sizes == sizes
        roofline = Roofline(sizes, pilot.machine, speeds)
        return Estimate(self.workload, name, "other", roofline, prices, start, (), pilot.entries, ran_it)

    def _start_seconds(self, chip: ChipPrice, programs: int) -> float:
        assumed = self.prices.assumed
        compiling = (chip.is_tpu and assumed["tpu_compile_seconds"]) or programs * assumed["program_compile_seconds"]
        return assumed["start_seconds"] + max(0, compiling - assumed["loading_share"] * assumed["start_seconds"])

    def _vllm_on(self, gpus: Gpus) -> Machine | None:
        """The sampler and the trainer take turns. A copy of the weights spans as few GPUs as hold the longest pair."""
        sizes, limits = self.architecture.sizes, run_limits(self.config, self.architecture.context_length)
        slots, cached = self.prices.assumed["gpu_slots"], BFLOAT16 * sizes.cached_per_token
        resident = BFLOAT16 * (sizes.body + 2 * sizes.head) + slots * sizes.state_bytes
        working = max(limits.sampled * cached, 2 * limits.group * BFLOAT16 * sizes.layers * sizes.width)
        for tensor in (count for count in GPU_COUNTS if count <= gpus.chips):
            if (free := _USABLE_SHARE * tensor * gpus.card.memory - resident) >= working:
                copies = gpus.chips // tensor
                slots, cache = max(1, int(copies * slots)), int(copies * free / cached)
                return Machine(gpus.card.kind, gpus.chips, copies, tensor, slots, cache, 1, BFLOAT16, BFLOAT16)
        return None
