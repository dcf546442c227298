"""The machines that could run a workload."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gzero_jax.cost.calibration import PublishedSpeeds, fit_speeds
from gzero_jax.cost.machines import MachineOption
from gzero_jax.cost.roofline import Roofline, Speeds
from gzero_jax.hardware.accelerators import GPU_COUNTS, Gpus
from gzero_jax.hardware.machine import Machine
from gzero_jax.hardware.prices import ChipPrice, Prices
from gzero_jax.hardware.slices import CHIPS, Slice
from gzero_jax.policy import TokenLimits
from gzero_jax.pretrained.sizes import Sizes
from gzero_jax.runs.accounting.ledger import LedgerEntry

_USABLE_SHARE = 0.9
_BFLOAT16 = 2


class Planned(NamedTuple):
    """A run's execution plan on a machine that it fits."""

    machine: Machine
    programs: int
    """The large programs that it compiles."""


@dataclass(frozen=True)
class Pilot:
    """A ledger's stages on one machine, and the model that they ran."""

    machine: Machine
    entries: Sequence[LedgerEntry]
    sizes: Sizes
    is_the_workload: bool

    @classmethod
    def all_in(cls, entries: Sequence[LedgerEntry], sizes: Sizes, is_the_workload: bool) -> list["Pilot"]:
        """A ledger's pilots: one for each kind of chip, at the latest count of chips that did any work."""
        latest = {e.machine.kind: e.machine for e in entries if e.machine and e.usage.batches}
        return [cls(m, [e for e in entries if _alike(e.machine, m)], sizes, is_the_workload) for m in latest.values()]

    @property
    def start_seconds(self) -> float:
        return sum(entry.seconds["other" if entry.stage == "start" else "compiling"] for entry in self.entries)


@dataclass(frozen=True)
class Catalogue:
    prices: Prices
    published: PublishedSpeeds
    sizes: Sizes
    limits: TokenLimits
    plan_on: Callable[[Slice | Gpus], Planned | None]
    """Plans the run for a machine, and returns None if it does not fit."""
    pilots: Sequence[Pilot] = ()
    own_price: float = 0.0
    """Dollars for an hour of a pilot's machine, if the user gave them."""

    def compared(self, named: str) -> list[ChipPrice]:
        """The chips that a comparison has, when the user has `named` this machine."""
        return [
            each
            for each in self.prices.chip_prices.values()
            if not each.on_request
            or each.name == named.rpartition("-")[0]
            or any(each.runs(pilot.machine) for pilot in self.pilots)
        ]

    def options(self, chip_price: ChipPrice) -> Iterator[MachineOption]:
        """The machines of one chip that the run fits, smallest first."""
        pilot = next((pilot for pilot in self.pilots if chip_price.runs(pilot.machine)), None)
        speeds = self._published_speeds(chip_price)._replace(dispatch_seconds=self.prices.assumed["dispatch_seconds"])
        speeds = fit_speeds(pilot.entries, pilot.sizes, speeds) if pilot else speeds
        family = "tpu" if chip_price.is_tpu else "gpu"
        for name, each in _sizes_of(chip_price):
            prices = _for_all(chip_price, each.chips)
            if pilot and pilot.machine.chips == each.chips and pilot.sizes == self.sizes:
                option = self._piloted(pilot, speeds)
                yield dataclasses.replace(option, name=name, family=family, prices={**prices, **option.prices})
            elif planned := self.plan_on(each):
                start = self._start_seconds(planned.programs, chip_price)
                uncalibrated = [] if pilot else self.published.uncalibrated(chip_price.chip)
                roofline = Roofline(self.sizes, planned.machine, speeds)
                yield MachineOption(name, family, roofline, prices, start, uncalibrated, pilot.entries if pilot else ())

    def with_vllm(self, chip_price: ChipPrice) -> Iterator[MachineOption]:
        """The GPU machines on which vLLM and PEFT would do the work, smallest first."""
        assumed = self.prices.assumed
        start = assumed["start_seconds"] + assumed["gpu_compile_seconds"]
        uncalibrated = self.published.uncalibrated(chip_price.chip)
        for name, each in _sizes_of(chip_price):
            if isinstance(each, Gpus) and (machine := self._gpus(each)):
                roofline = Roofline(self.sizes, machine, self._published_speeds(chip_price))
                yield MachineOption(name, "gpu", roofline, _for_all(chip_price, each.chips), start, uncalibrated)

    def unlisted(self) -> Iterator[MachineOption]:
        """The machines that only a ledger knows, such as a CPU."""
        for pilot in self.pilots:
            if not any(chip_price.runs(pilot.machine) for chip_price in self.prices.chip_prices.values()):
                yield self._piloted(pilot, fit_speeds(pilot.entries, pilot.sizes, None))

    def _piloted(self, pilot: Pilot, speeds: Speeds) -> MachineOption:
        name = f"{pilot.machine.kind} ({'this run' if pilot.is_the_workload else 'pilot'})"
        ran_it = pilot.is_the_workload and pilot.sizes == self.sizes
        roofline = Roofline(self.sizes, pilot.machine, speeds)
        prices = {"on_demand": (self.own_price, self.own_price)} if self.own_price else {}
        return MachineOption(name, "other", roofline, prices, pilot.start_seconds, (), pilot.entries, ran_it)

    def _published_speeds(self, chip_price: ChipPrice) -> Speeds:
        return self.published.efficiency(chip_price.chip).speeds(chip_price, self.prices)

    def _start_seconds(self, programs: int, chip_price: ChipPrice) -> float:
        assumed = self.prices.assumed
        compiling = (chip_price.is_tpu and assumed["tpu_compile_seconds"]) or programs * assumed[
            "program_compile_seconds"
        ]
        return assumed["start_seconds"] + max(0, compiling - assumed["loading_share"] * assumed["start_seconds"])

    def _gpus(self, gpus: Gpus) -> Machine | None:
        """A GPU machine on which the sampler and the trainer take turns, or None if the run does not fit.

        A copy of the weights spans as few GPUs as hold the longest pair.
        """
        sizes, chips = self.sizes, gpus.chips
        weights = _BFLOAT16 * (sizes.body + 2 * sizes.head)
        cached = _BFLOAT16 * sizes.cached_per_token
        checkpointed = _BFLOAT16 * sizes.layers * sizes.width
        working = max(self.limits.sampled * cached, 2 * self.limits.group * checkpointed)
        for tensor in (count for count in GPU_COUNTS if count <= chips):
            states = self.prices.assumed["gpu_slots"] * sizes.state_bytes
            free = _USABLE_SHARE * tensor * gpus.card.memory - weights - states
            if free >= working:
                copies = chips // tensor
                slots = max(1, int(copies * self.prices.assumed["gpu_slots"]))
                cache = int(copies * free / cached)
                return Machine(gpus.card.kind, chips, copies, tensor, slots, cache, 1, _BFLOAT16, _BFLOAT16)
        return None


def _sizes_of(chip_price: ChipPrice) -> Iterator[tuple[str, Slice | Gpus]]:
    if chip_price.card:
        yield from ((each.name, each) for each in Gpus.all_of(chip_price.card))
    else:
        suffix = "" if chip_price.name == chip_price.chip else f" ({chip_price.name})"
        for each in Slice.all_of(next(chip for chip in CHIPS if chip.name == chip_price.chip)):
            yield each.name + suffix, each


def _for_all(chip_price: ChipPrice, chips: int) -> dict[str, tuple[float, float]]:
    return {tier: (low * chips, high * chips) for tier, (low, high) in chip_price.prices.items()}


def _alike(a: Machine | None, b: Machine) -> bool:
    return a is not None and (a.kind, a.chips) == (b.kind, b.chips)
