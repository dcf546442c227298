"""The speeds that chips reach: fitted to published figures, or to a ledger."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy import optimize

from gzero_jax.analysis.cost.prices import ChipPrice, Prices, read_toml
from gzero_jax.analysis.cost.roofline import Roofline, Speeds
from gzero_jax.hardware.machine import Machine
from gzero_jax.pretrained.architecture import Sizes
from gzero_jax.runs.ledger import LedgerEntry
from gzero_jax.runs.usage import Batch

# How hard a chip's own efficiency is pulled towards that of all chips, against the pull of one point.
_SHRINKAGE = 0.5
# Where a ledger's activities leave a speed open, it stays at its first guess.
_PULL_OF_THE_GUESS = 0.01
_A_CPU = Speeds(bandwidth=1e10, flops=1e11, training_flops=1e11, overlaps=False)
_STEADY_WAVES = 100

Point = Mapping[str, Any]


class Efficiency(NamedTuple):
    """The shares of its peak bandwidth and peak FLOP/s that a chip reaches."""

    memory: float
    compute: float

    def speeds(self, chip_price: ChipPrice, prices: Prices) -> Speeds:
        flops = self.compute * chip_price.flops
        hop = prices.assumed["hop_microseconds"] * 1e-6
        return Speeds(self.memory * chip_price.bandwidth, flops, flops, chip_price.link, hop)


@dataclass(frozen=True)
class PublishedSpeeds:
    points: Sequence[Point]
    models: Mapping[str, Sizes]
    prices: Prices
    """The shipped specifications. The points were measured on those chips, whatever a user overrides."""

    @classmethod
    @functools.cache
    def load(cls) -> "PublishedSpeeds":
        tables = read_toml(Path(__file__).with_name("published.toml"))
        return cls(tables["points"], {name: Sizes(*sizes) for name, sizes in tables["models"].items()}, Prices.load())

    def efficiency(self, chip: str) -> Efficiency:
        return self._efficiencies.get(chip, self._efficiencies[""])

    def uncalibrated(self, chip: str) -> list[str]:
        covered = {"decoding" if "batch" in point else "training" for point in self.points if point["chip"] == chip}
        return [work for work in ("decoding", "training") if work not in covered]

    def left_out_errors(self) -> list[float]:
        """Each published speed's relative error, when it is predicted from a fit to the others."""
        rests = (
            PublishedSpeeds([p for p in self.points if p is not point], self.models, self.prices)
            for point in self.points
        )
        return [rest._ratio(p, rest.efficiency(p["chip"])) - 1 for p, rest in zip(self.points, rests, strict=True)]

    @functools.cached_property
    def _efficiencies(self) -> dict[str, Efficiency]:
        """The fitted efficiencies, keyed by chip. The key "" is for a chip with no published speed."""
        chips = ["", *sorted({point["chip"] for point in self.points})]

        def unpack(logs: np.ndarray) -> dict[str, Efficiency]:
            common, *offsets = logs.reshape(-1, 2)
            return {chip: Efficiency(*np.exp(common + own)) for chip, own in zip(chips, [0, *offsets], strict=True)}

        def misses(logs: np.ndarray) -> list[float]:
            fitted = unpack(logs)
            return [
                *(math.log(self._ratio(point, fitted[point["chip"]])) for point in self.points),
                *_SHRINKAGE * logs[2:],
            ]

        return unpack(optimize.least_squares(misses, np.zeros(2 * len(chips))).x)

    def _ratio(self, point: Point, efficiency: Efficiency) -> float:
        if "share_of_peak" in point:
            return efficiency.compute / point["share_of_peak"]
        chips = point.get("chips", 1)
        weight_bytes = point.get("weight_bytes", 2)
        speeds = efficiency.speeds(self.prices.chip_prices[point["chip"]], self.prices)
        speeds = speeds._replace(flops=speeds.flops * 2 / weight_bytes)
        if "batch" in point:
            prompt, answer = point["lengths"]
            count = _STEADY_WAVES * point["batch"]
            batch = Batch("sampled", "", np.full(count, prompt), np.full(count, answer), count * prompt)
            machine = Machine("", chips, 1, chips, point["batch"], None, 1, weight_bytes, activation_bytes=2)
        else:
            batch = Batch("trained", "", [0] * chips, [point["sequence"]] * chips, 0)
            machine = Machine("", chips, copies=chips)
        seconds = sum(Roofline(self.models[point["model"]], machine, speeds).seconds([batch]).values())
        return float(np.sum(batch.answers)) / seconds / point["tokens_per_second"]


def fit_speeds(entries: Sequence[LedgerEntry], sizes: Sizes, guess: Speeds | None) -> Speeds:
    """The speeds at which the roofline gives these stages' seconds of sampling, scoring and training."""
    start = guess or _A_CPU

    def scaled(logs: np.ndarray) -> Speeds:
        bandwidth, flops, training_flops = np.exp(logs) * start[:3]
        return start._replace(bandwidth=bandwidth, flops=flops, training_flops=training_flops)

    def misses(logs: np.ndarray) -> list[float]:
        both = [
            (predicted, entry.seconds[activity])
            for entry in entries
            if entry.machine
            for activity, predicted in Roofline(sizes, entry.machine, scaled(logs)).seconds(entry.usage.batches).items()
            if predicted and entry.seconds[activity]
        ]
        total = sum(measured for _, measured in both)
        weighted = (math.log(predicted / measured) * math.sqrt(measured / total) for predicted, measured in both)
        return [*weighted, *_PULL_OF_THE_GUESS * logs]

    return scaled(optimize.least_squares(misses, np.zeros(3)).x)
