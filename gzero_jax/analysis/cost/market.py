"""The machines that could run a workload."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from gzero_jax.accelerators import GPU_COUNTS
from gzero_jax.analysis.cost.calibration import Published, fit_speeds
from gzero_jax.analysis.cost.prices import Offer, Prices
from gzero_jax.analysis.cost.quotes import Option
from gzero_jax.analysis.cost.roofline import Roofline, Speeds
from gzero_jax.machine import Machine
from gzero_jax.policy import Limits
from gzero_jax.pretrained.architecture import Sizes
from gzero_jax.runs.ledger import Entry
from gzero_jax.slices import CHIPS, Slice

_USABLE_SHARE = 0.9
_BFLOAT16 = 2


@dataclass(frozen=True)
class Pilot:
    """A ledger's stages on one machine, and the model that they ran."""

    machine: Machine
    entries: Sequence[Entry]
    sizes: Sizes
    is_the_workload: bool

    @classmethod
    def all_in(cls, entries: Sequence[Entry], sizes: Sizes, is_the_workload: bool) -> list["Pilot"]:
        """One for each kind of chip: the latest count of chips that did any work."""
        latest = {e.machine.kind: e.machine for e in entries if e.machine and e.tally.batches}
        return [cls(m, [e for e in entries if _alike(e.machine, m)], sizes, is_the_workload) for m in latest.values()]

    @property
    def start_seconds(self) -> float:
        return sum(entry.seconds["other" if entry.stage == "start" else "compiling"] for entry in self.entries)


@dataclass(frozen=True)
class Market:
    prices: Prices
    published: Published
    sizes: Sizes
    limits: Limits
    lay_out: Callable[[Slice], Machine | None]
    """None if the run does not fit."""
    pilots: Sequence[Pilot] = ()
    own_price: float = 0.0
    """Dollars for an hour of a pilot's machine, if the user gave them."""

    def options(self, offer: Offer) -> Iterator[Option]:
        """Those that fit, smallest first."""
        pilot = next((pilot for pilot in self.pilots if offer.runs(pilot.machine)), None)
        speeds = self.published.efficiency(offer.chip).speeds(offer, self.prices)
        speeds = fit_speeds(pilot.entries, pilot.sizes, speeds) if pilot else speeds
        family, assumed = "tpu" if offer.is_tpu else "gpu", self.prices.assumed
        for name, chips, machine in self._machines(offer):
            prices = {tier: (low * chips, high * chips) for tier, (low, high) in offer.prices.items()}
            if pilot and pilot.machine.chips == chips and pilot.sizes == self.sizes:
                option = self._piloted(pilot, speeds)
                yield dataclasses.replace(option, name=name, family=family, prices={**prices, **option.prices})
            elif machine:
                start = assumed["start_seconds"] + assumed[f"{family}_compile_seconds"]
                uncalibrated = [] if pilot else self.published.uncalibrated(offer.chip)
                roofline = Roofline(self.sizes, machine, speeds)
                yield Option(name, family, roofline, prices, start, uncalibrated, pilot.entries if pilot else ())

    def unlisted(self) -> Iterator[Option]:
        """The machines that only a ledger knows, such as a CPU."""
        for pilot in self.pilots:
            if not any(offer.runs(pilot.machine) for offer in self.prices.offers.values()):
                yield self._piloted(pilot, fit_speeds(pilot.entries, pilot.sizes, None))

    def _piloted(self, pilot: Pilot, speeds: Speeds) -> Option:
        name = f"{pilot.machine.kind} ({'this run' if pilot.is_the_workload else 'pilot'})"
        ran_it = pilot.is_the_workload and pilot.sizes == self.sizes
        roofline = Roofline(self.sizes, pilot.machine, speeds)
        prices = {"on_demand": (self.own_price, self.own_price)} if self.own_price else {}
        return Option(name, "other", roofline, prices, pilot.start_seconds, (), pilot.entries, ran_it)

    def _machines(self, offer: Offer) -> Iterator[tuple[str, int, Machine | None]]:
        if offer.is_tpu:
            suffix = "" if offer.name == offer.chip else f" ({offer.name})"
            for each in Slice.all_of(next(chip for chip in CHIPS if chip.name == offer.chip)):
                yield each.name + suffix, each.chips, self.lay_out(each)
        else:
            yield from ((f"{offer.name}-{chips}", chips, self._gpus(offer, chips)) for chips in GPU_COUNTS)

    def _gpus(self, offer: Offer, chips: int) -> Machine | None:
        """The sampler and the trainer take turns. A copy of the weights spans as few GPUs as hold the longest pair."""
        sizes = self.sizes
        weights = _BFLOAT16 * (sizes.body + 2 * sizes.head)
        cached, checkpointed = _BFLOAT16 * sizes.cached_per_token, _BFLOAT16 * sizes.layers * sizes.width
        working = max(self.limits.sequence * cached, 2 * self.limits.exchange * checkpointed)
        for tensor in (count for count in GPU_COUNTS if count <= chips):
            if (free := _USABLE_SHARE * tensor * offer.memory - weights) >= working:
                copies = chips // tensor
                slots, cache = max(1, int(copies * self.prices.assumed["gpu_slots"])), int(copies * free / cached)
                return Machine(offer.chip, chips, copies, tensor, slots, cache, 1, _BFLOAT16, _BFLOAT16)
        return None


def _alike(a: Machine | None, b: Machine) -> bool:
    return a is not None and (a.kind, a.chips) == (b.kind, b.chips)
