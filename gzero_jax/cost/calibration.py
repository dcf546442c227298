"""The speeds that chips reach: fitted to published figures, or to a ledger."""

import dataclasses
import functools
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy import optimize

from gzero_jax.cost.assumptions import log_normal
from gzero_jax.cost.replay import Trace, replay
from gzero_jax.cost.roofline import Roofline, Speeds
from gzero_jax.cost.work import StageWork
from gzero_jax.cost.workload import Workload
from gzero_jax.hardware.machine import Machine
from gzero_jax.hardware.prices import ChipPrice, Prices, read_toml
from gzero_jax.policy import Role
from gzero_jax.pretrained.sizes import Sizes
from gzero_jax.runs.accounting.ledger import LedgerEntry
from gzero_jax.runs.accounting.usage import Batch

# How hard a chip's own efficiency is pulled towards that of all chips, against the pull of one point.
_SHRINKAGE = 0.5
# Where a ledger's activities leave a speed open, it stays at its first guess.
_PULL_OF_THE_GUESS = 0.01
_A_CPU = Speeds(bandwidth=1e10, flops=1e11, training_flops=1e11, overlaps=False)

Point = Mapping[str, Any]


class Efficiency(NamedTuple):
    """The shares of its peak bandwidth and peak FLOP/s that a chip reaches."""

    memory: float
    compute: float

    def speeds(self, chip_price: ChipPrice, prices: Prices) -> Speeds:
        flops = self.compute * chip_price.flops
        hop = prices.assumed["hop_microseconds"] * 1e-6
        return Speeds(
            self.memory * chip_price.bandwidth, flops, flops, chip_price.link, hop, reads_int8=chip_price.is_tpu
        )


@dataclass(frozen=True)
class PublishedSpeeds:
    points: Sequence[Point]
    models: Mapping[str, Sizes]
    prices: Prices
    """The shipped specifications. The points were measured on those chips, whatever a user overrides."""
    unsold: Mapping[str, ChipPrice]
    """The chips that have a published speed and no entry among the prices."""

    @classmethod
    @functools.cache
    def load(cls) -> "PublishedSpeeds":
        tables = read_toml(Path(__file__).with_name("published.toml"))
        models = {name: Sizes(*sizes) for name, sizes in tables["models"].items()}
        unsold = {name: ChipPrice(name, name, card=None, prices={}, **each) for name, each in tables["chips"].items()}
        return cls(tables["points"], models, Prices.load(), unsold)

    def efficiency(self, chip: str) -> Efficiency:
        return self._efficiencies.get(chip, self._efficiencies[""])

    def uncalibrated(self, chip: str) -> list[str]:
        covered = {"decoding" if "batch" in point else "training" for point in self.points if point["chip"] == chip}
        return [work for work in ("decoding", "training") if work not in covered]

    def left_out_errors(self) -> list[float]:
        """Each published speed's relative error, when it is predicted from a fit to the others."""
        rests = (dataclasses.replace(self, points=[p for p in self.points if p is not out]) for out in self.points)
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
        speeds = efficiency.speeds({**self.prices.chip_prices, **self.unsold}[point["chip"]], self.prices)
        machine, work, trace = _replayed(json.dumps(point), self.models[point["model"]])
        speeds = speeds._replace(flops=speeds.flops * 2 / point.get("weight_bytes", 2))
        seconds = sum(Roofline(self.models[point["model"]], machine, speeds).seconds(work, trace).values())
        return float(np.sum(work.batches[0].answers)) / seconds / point["tokens_per_second"]


@functools.cache
def _replayed(point_as_json: str, sizes: Sizes) -> tuple[Machine, StageWork, Trace]:
    point = json.loads(point_as_json)
    chips = point.get("chips", 1)
    if "batch" in point:
        prompt, answer = point["lengths"]
        count = point.get("requests", point["batch"])
        answers = log_normal(count, answer, point.get("log_deviation", 0), point.get("most_tokens", answer))
        batch = Batch("sampled", Role.SOLVER, np.full(count, prompt), answers, count * prompt)
        machine = Machine("", chips, 1, chips, point["batch"], None, 1, point.get("weight_bytes", 2), 2)
    else:
        batch = Batch("trained", Role.SOLVER, [0] * chips, [point["sequence"]] * chips, 0)
        machine = Machine("", chips, copies=chips)
    work = StageWork("", [batch])
    return machine, work, replay([work], machine, sizes)[0]


def fit_speeds(entries: Sequence[LedgerEntry], sizes: Sizes, guess: Speeds | None) -> Speeds:
    """The speeds at which the roofline gives these stages' seconds of sampling, scoring and training."""
    start = guess or _A_CPU
    stages = Workload.recorded(entries).stages
    traces = {machine: replay(stages, machine, sizes) for machine in {entry.machine for entry in entries} if machine}
    replayed = [
        (work.entry, machine, work, traces[machine][index])
        for index, work in enumerate(stages)
        if work.entry and (machine := work.entry.machine)
    ]

    def scaled(logs: np.ndarray) -> Speeds:
        bandwidth, flops, training_flops = np.exp(logs) * start[:3]
        return start._replace(bandwidth=bandwidth, flops=flops, training_flops=training_flops)

    def misses(logs: np.ndarray) -> list[float]:
        both = [
            (predicted, entry.seconds[activity])
            for entry, machine, work, trace in replayed
            for activity, predicted in Roofline(sizes, machine, scaled(logs)).seconds(work, trace).items()
            if predicted and entry.seconds[activity]
        ]
        total = sum(measured for _, measured in both)
        weighted = (math.log(predicted / measured) * math.sqrt(measured / total) for predicted, measured in both)
        return [*weighted, *_PULL_OF_THE_GUESS * logs]

    return scaled(optimize.least_squares(misses, np.zeros(3)).x)
