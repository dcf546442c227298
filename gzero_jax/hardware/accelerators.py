"""The accelerators that `--accelerator` and `--emulate` can name: Cloud TPU slices, and machines with GPUs."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from gzero_jax.errors import UserError

GIB = 1 << 30
GPU_COUNTS = (1, 2, 4, 8)
GPU_MEMORY_FRACTION = 0.92
"""The share of a GPU's memory that JAX is told to take. CUDA's own context and libraries need the rest."""


@dataclass(frozen=True, eq=False)
class Chip:
    name: str
    prefix: str
    """The start of its slices' names."""
    device_kinds: tuple[str, ...]
    """Its names in JAX."""
    memory: int
    """The bytes that the compiler allows."""
    cores: int
    runtime: str
    topologies: Mapping[int, str]
    """Its slices' topologies, keyed by the number of chips."""


@dataclass(frozen=True)
class Slice:
    chip: Chip
    chips: int

    @classmethod
    def named(cls, name: str, flag: str = "--accelerator") -> "Slice":
        for chip in CHIPS:
            if name.lower().partition("-")[0] in (chip.name, chip.prefix):
                sizes = {each.name.partition("-")[2]: each for each in cls.all_of(chip)}
                if found := sizes.get(name.partition("-")[2]):
                    return found
                raise UserError(f"{flag}: there is no {name}. The sizes of {chip.prefix} are {', '.join(sizes)}.")
        raise UserError(f"{flag} must name a slice such as v4-32, v5litepod-16, v5p-8 or v6e-8, not {name!r}.")

    @classmethod
    def all_of(cls, chip: Chip) -> list["Slice"]:
        return [cls(chip, chips) for chips in chip.topologies]

    @property
    def name(self) -> str:
        return f"{self.chip.prefix}-{self.chips * self.chip.cores}"

    @property
    def topology(self) -> str:
        return self.chip.topologies[self.chips]

    @property
    def host_bounds(self) -> tuple[int, int, int]:
        """The block of chips that one host drives."""
        return {1: (1, 1, 1), 8: (2, 4, 1)}.get(self.chips, (2, 2, 1)) if self.chip.cores == 1 else (2, 2, 1)

    @property
    def chips_per_host(self) -> int:
        return math.prod(self.host_bounds)

    @property
    def hosts(self) -> int:
        return self.chips // self.chips_per_host


_FLAT = {1: "1x1", 4: "2x2", 8: "2x4", 16: "4x4", 32: "4x8", 64: "8x8", 128: "8x16", 256: "16x16"}
_CUBIC = {4: "2x2x1", 8: "2x2x2", 16: "2x2x4", 32: "2x4x4", 64: "4x4x4", 128: "4x4x8", 256: "4x8x8", 512: "8x8x8"}
CHIPS = (
    Chip("v4", "v4", ("TPU v4",), int(30.7 * GIB), 2, "tpu-ubuntu2204-base", _CUBIC),
    Chip("v5e", "v5litepod", ("TPU v5 lite", "TPU v5e"), int(15.7 * GIB), 1, "v2-alpha-tpuv5-lite", _FLAT),
    Chip("v5p", "v5p", ("TPU v5", "TPU v5p"), int(95.7 * GIB), 2, "v2-alpha-tpuv5", _CUBIC),
    Chip("v6e", "v6e", ("TPU v6 lite", "TPU v6e"), int(31.2 * GIB), 1, "v2-alpha-tpuv6e", _FLAT),
)


class Card(NamedTuple):
    """A model of GPU."""

    name: str
    kind: str
    """Its name in JAX."""
    memory: float
    """The bytes that CUDA reports, which are fewer than those on the box."""
    compute_capability: tuple[int, int]


CARDS = {
    card.name: card
    for card in (
        Card("t4", "Tesla T4", 14.5 * GIB, (7, 5)),
        Card("l4", "NVIDIA L4", 22.0 * GIB, (8, 9)),
        Card("rtx4090", "NVIDIA GeForce RTX 4090", 23.6 * GIB, (8, 9)),
        Card("a100", "NVIDIA A100-SXM4-80GB", 79.1 * GIB, (8, 0)),
        Card("h100", "NVIDIA H100 80GB HBM3", 79.1 * GIB, (9, 0)),
        Card("h200", "NVIDIA H200", 139.8 * GIB, (9, 0)),
    )
}


@dataclass(frozen=True)
class Gpus:
    """The GPUs of one host."""

    card: Card
    chips: int
    hosts = 1

    @classmethod
    def all_of(cls, card: Card) -> list["Gpus"]:
        return [cls(card, chips) for chips in GPU_COUNTS]

    @property
    def name(self) -> str:
        return f"{self.card.name}-{self.chips}"

    @property
    def chips_per_host(self) -> int:
        return self.chips


def accelerator_named(name: str, flag: str = "--emulate", cards: Mapping[str, Card] = CARDS) -> Slice | Gpus:
    card, _, count = name.lower().partition("-")
    if card in cards and (count or "1") in map(str, GPU_COUNTS):
        return Gpus(cards[card], int(count or 1))
    try:
        return Slice.named(name, flag)
    except UserError as error:
        raise UserError(f"{error} For GPUs, name one of {', '.join(cards)} with -1, -2, -4 or -8.") from None
