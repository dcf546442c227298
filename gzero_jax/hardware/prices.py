"""`prices.toml`, with the user's own values over it."""

import math
import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gzero_jax.errors import UserError
from gzero_jax.hardware.accelerators import CARDS, CHIPS, GIB, Card, Gpus, Slice
from gzero_jax.hardware.machine import Machine
from gzero_jax.io.files import as_path, read_text

TIERS = ("on_demand", "spot")
_SPEEDS = ("tflop_s", "memory_tb_s", "link_gb_s")
_TPUS = {chip.name: chip for chip in CHIPS}
_BYTES_PER_GB = 0.99 * GIB
"""What CUDA reports for each gigabyte on a GPU's box."""


@dataclass(frozen=True)
class ChipPrice:
    """A chip, at one seller's prices."""

    name: str
    chip: str
    flops: float
    bandwidth: float
    link: float
    card: Card | None
    """None for a TPU."""
    prices: Mapping[str, tuple[float, float]]
    """The lowest and the highest dollars per chip-hour, keyed by tier."""
    on_request: bool = False
    """Whether a comparison has it only if the user names it, has run on it, or gives a price for it."""

    @property
    def is_tpu(self) -> bool:
        return self.chip in _TPUS

    @property
    def accelerators(self) -> Mapping[str, Slice | Gpus]:
        """The machines of this chip, smallest first, keyed by names that tell this seller's from another's."""
        if self.card:
            return {each.name: each for each in Gpus.all_of(self.card)}
        seller = "" if self.name == self.chip else f" ({self.name})"
        return {each.name + seller: each for each in Slice.all_of(_TPUS[self.chip])}

    def prices_of(self, machine: Slice | Gpus) -> dict[str, tuple[float, float]]:
        return {tier: (low * machine.chips, high * machine.chips) for tier, (low, high) in self.prices.items()}

    def runs(self, machine: Machine) -> bool:
        is_this_card = self.card is not None and self.card.kind == machine.kind
        return is_this_card or self.chip.lower() in re.split(r"[\s-]+", machine.kind.lower())


@dataclass(frozen=True)
class Prices:
    chip_prices: Mapping[str, ChipPrice]
    hosted: Mapping[str, float]
    assumed: Mapping[str, float]

    @property
    def cards(self) -> dict[str, Card]:
        return {name: each.card for name, each in self.chip_prices.items() if each.card}

    @classmethod
    def load(cls, own_file: str = "") -> "Prices":
        tables = read_toml(Path(__file__).with_name("prices.toml"))
        try:
            _override(tables, read_toml(as_path(own_file)) if own_file else {})
            chip_prices = {name: _chip_price(name, tables["chips"]) for name in tables["chips"]}
        except UserError as error:
            raise UserError(f"--prices: {error}") from None
        return cls(chip_prices, tables["hosted"], tables["assumed"])


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise UserError(f"{path} is not valid TOML ({error}).") from None


def _override(tables: dict[str, Any], own: Mapping[str, Any]) -> None:
    for section, values in own.items():
        _check_table(values, section)
        if section not in tables:
            raise UserError(f"there is no section [{section}]. The sections are {', '.join(tables)}.")
        for key, value in values.items():
            if section == "chips":
                _check_table(value, f"chips.{key}")
                tables[section][key] = tables[section].get(key, {}) | {"on_request": False} | value
            elif key not in tables[section]:
                raise UserError(f"[{section}] has no {key}. It has {', '.join(tables[section])}.")
            else:
                most = 1 if key.endswith("_share") else math.inf
                may_be_zero = section == "hosted" or key.endswith(
                    ("seconds", "deviation", "hit_share", "looping_share", "loading_share")
                )
                tables[section][key] = _number(value, f"{section}.{key}", may_be_zero, most)


def _chip_price(name: str, chips: Mapping[str, Any]) -> ChipPrice:
    own = chips[name]
    known = ("like", *_SPEEDS, "memory_gb", "on_request", *TIERS)
    if unknown := next((key for key in own if key not in known), None):
        raise UserError(f"[chips.{name}] cannot have {unknown}. A chip has {', '.join(known)}.")
    chip = str(own.get("like", name))
    fields = chips.get(chip, {}) | own
    needed = _SPEEDS if chip in _TPUS or (chip in CARDS and "memory_gb" not in fields) else (*_SPEEDS, "memory_gb")
    if lacking := [key for key in needed if key not in fields]:
        others = ", ".join(other for other in chips if other != name)
        raise UserError(f"the chip {chip!r} is unknown. Name one of {others}; or for a GPU, give {', '.join(lacking)}.")
    tflops, terabytes, gigabytes, *memory = (_number(fields[key], f"chips.{name}.{key}") for key in needed)
    prices = {}
    for tier in (tier for tier in TIERS if tier in own):
        listed = own[tier] if isinstance(own[tier], list) and own[tier] else [own[tier]]
        ends = [_number(price, f"chips.{name}.{tier}", may_be_zero=True) for price in listed]
        prices[tier] = min(ends), max(ends)
    if not prices:
        raise UserError(f"[chips.{name}] needs a price: {' or '.join(TIERS)}.")
    card = None
    if chip not in _TPUS:
        known_card = CARDS.get(chip, CARDS["a100"]._replace(kind=chip))
        card = known_card._replace(name=name, memory=memory[0] * _BYTES_PER_GB if memory else known_card.memory)
    speeds = tflops * 1e12, terabytes * 1e12, gigabytes * 1e9
    return ChipPrice(name, chip, *speeds, card, prices, bool(own.get("on_request")))


def _check_table(value: object, name: str) -> None:
    if not isinstance(value, dict):
        raise UserError(f"{name} must be a table, as in [chips.v5e] with on_demand = 1.20 below it.")


def _number(value: Any, name: str, may_be_zero: bool = False, most: float = math.inf) -> float:
    if type(value) not in (int, float) or not 0 <= value < 1e12 or value > most or not (value or may_be_zero):
        bounds = ("at least 0" if may_be_zero else "above 0") + (f" and at most {most}" if most < math.inf else "")
        raise UserError(f"{name} must be a number {bounds}, not {value!r}.")
    return value
