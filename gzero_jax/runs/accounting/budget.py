"""`--max_hours` and `--max_cost`. They count all that a run has used, so that no restart begins a new allowance."""

import time
from pathlib import Path
from typing import NamedTuple

from gzero_jax.config import CostConfig, RunConfig
from gzero_jax.errors import BadFile, UserError
from gzero_jax.hardware.machine import Machine
from gzero_jax.hardware.prices import Prices
from gzero_jax.io.files import exists, read_object
from gzero_jax.io.shared_path import SharedPath

_FEWEST_SECONDS_BETWEEN_WRITES = 5.0


class Spent(NamedTuple):
    """The contents of `spent.json`."""

    hours: float = 0.0
    dollars: float = 0.0
    """The price of the hours on machines whose price is known."""

    @classmethod
    def by(cls, folder: SharedPath) -> "Spent":
        return (folder / "spent.json").read(cls._read)

    @classmethod
    def _read(cls, path: Path) -> "Spent":
        try:
            fields = read_object(path) if exists(path) else cls()._asdict()
            return cls(float(fields["hours"]), float(fields["dollars"]))
        except (BadFile, KeyError, TypeError, ValueError):
            raise UserError(f"{path} is damaged. Restore it, or delete it to count from zero.") from None


def hourly_price(config: CostConfig, run: RunConfig, machine: Machine) -> float:
    """The dollars for an hour of the whole machine. An unknown price is 0, unless `--max_cost` needs it."""
    chips = (chip for chip in Prices.load(config.prices).chip_prices.values() if chip.runs(machine))
    listed = next((max(chip.prices["on_demand"]) for chip in chips if "on_demand" in chip.prices), 0.0)
    price = config.price_per_hour or listed * machine.chips
    if not price and run.max_cost:
        raise UserError(f"--max_cost needs a price, and none is known for {machine.kind}. Set --price_per_hour.")
    return price


class Budget:
    """Counts what a run spends, and asks it to stop at a limit."""

    def __init__(self, folder: SharedPath, config: RunConfig, dollars_per_hour: float, started: float) -> None:
        """`started` is the command's start, by `time.monotonic`."""
        self._folder = folder
        self._config = config
        self._dollars_per_hour = dollars_per_hour
        self._started = started
        self._saved_at = started
        self._earlier = Spent.by(folder)

    def refuse_if_used_up(self) -> None:
        if reached := self._reached(self._earlier):
            raise UserError(reached)

    def reached(self) -> str:
        """The limit that has been reached, in words, or nothing."""
        return self._reached(self._spent())

    def check(self) -> None:
        """Asks the hosts to stop if a limit is reached, and saves the count now and then."""
        if self.reached():
            self._folder.hosts.stop_requested = True
        due = max(_FEWEST_SECONDS_BETWEEN_WRITES, self._config.save_seconds)
        if time.monotonic() - self._saved_at >= due:
            self.save()

    def save(self) -> None:
        self._saved_at = time.monotonic()
        (self._folder / "spent.json").write_json(self._spent()._asdict())

    def _spent(self) -> Spent:
        hours = (time.monotonic() - self._started) / 3600
        return Spent(self._earlier.hours + hours, self._earlier.dollars + hours * self._dollars_per_hour)

    def _reached(self, spent: Spent) -> str:
        limits = self._config
        for name, limit, used in (("hours", limits.max_hours, spent.hours), ("cost", limits.max_cost, spent.dollars)):
            if limit and used >= limit:
                return f"The run has used {used:.3g} of --max_{name}={limit:g}. Raise the limit to go on from here."
        return ""
