"""The speeds that chips reach: fitted to published figures, or to a ledger."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy import optimize

from gzero_jax.hardware.machine import Machine
from gzero_jax.hardware.prices import ChipPrice, Prices, read_toml
from gzero_jax.policy import Role
from gzero_jax.pretrained.sizes import Sizes
from gzero_jax.pricing.assumptions import log_normal
from gzero_jax.pricing.decoding import histograms
from gzero_jax.pricing.roofline import BFLOAT16, Roofline, Speeds
from gzero_jax.pricing.workload import StageWork, Workload
from gzero_jax.runs.accounting.ledger import LedgerEntry
from gzero_jax.runs.accounting.usage import Batch

PUBLISHED = Path(__file__).with_name("published.toml")
# How hard a chip's own efficiency is pulled towards that of all chips, against the pull of one point.
_SHRINKAGE = 0.5
# Where a ledger's activities leave a speed open, it stays at its first guess.
_PULL_OF_THE_GUESS = 0.01
_A_CPU = Speeds(bandwidth=1e10, flops=1e11, training_flops=1e11, overlaps=False)


class Efficiency(NamedTuple):
    """The shares of its peak bandwidth and peak FLOP/s that a chip reaches."""

    memory: float
    compute: float

    def speeds(self, chip: ChipPrice, assumed: Mapping[str, float]) -> Speeds:
        flops, hop = self.compute * chip.flops, assumed["hop_microseconds"] * 1e-6
        return Speeds(self.memory * chip.bandwidth, flops, flops, chip.link, hop, reads_int8=chip.is_tpu)


class Point(NamedTuple):
    """A published speed."""

    name: str
    chip: str
    work: str
    """`decoding` or `training`."""
    ratio: Callable[[Efficiency], float]
    """What the roofline predicts, over what was published."""


@functools.cache
def published_points() -> list[Point]:
    """They were measured on chips as the shipped prices specify them, whatever a user overrides."""
    tables, prices = read_toml(PUBLISHED), Prices.load()
    unsold = {name: ChipPrice(name, name, card=None, prices={}, **each) for name, each in tables["chips"].items()}
    return [_point(each, tables["models"], {**prices.chip_prices, **unsold}, prices) for each in tables["points"]]


def _point(fields: Mapping[str, Any], models: Mapping[str, Any], chips: Mapping[str, Any], prices: Prices) -> Point:
    point = functools.partial(Point, fields["name"], fields["chip"], "decoding" if "batch" in fields else "training")
    if "share_of_peak" in fields:
        return point(lambda efficiency: efficiency.compute / fields["share_of_peak"])
    sizes = Sizes(*models[fields["model"]])
    count, weight_bytes = fields.get("chips", 1), fields.get("weight_bytes", BFLOAT16)
    if "batch" in fields:
        (prompt, answer), requests = fields["lengths"], fields.get("requests", fields["batch"])
        answers = log_normal(requests, answer, fields.get("log_deviation", 0), fields.get("most_tokens", answer))
        batch = Batch("sampled", Role.SOLVER, np.full(requests, prompt), answers, requests * prompt)
        machine = Machine("", count, 1, count, fields["batch"], None, 1, weight_bytes, BFLOAT16)
    else:
        batch = Batch("trained", Role.SOLVER, [0] * count, [fields["sequence"]] * count, 0)
        machine = Machine("", count, copies=count)
    work = StageWork("", [batch])
    (histogram,) = histograms(Workload([work], 1, is_assumed=False), machine, sizes)
    published_seconds = float(np.sum(batch.answers)) / fields["tokens_per_second"]

    def ratio(efficiency: Efficiency) -> float:
        speeds = efficiency.speeds(chips[fields["chip"]], prices.assumed)
        roofline = Roofline(sizes, machine, speeds._replace(flops=speeds.flops * BFLOAT16 / weight_bytes))
        return published_seconds / sum(roofline.seconds(work, histogram).values())

    return point(ratio)


def fit_efficiencies(points: Sequence[Point]) -> Mapping[str, Efficiency]:
    """Each chip's efficiency. One with no point has that which is common to all."""
    chips = sorted({point.chip for point in points})

    def unpack(logs: np.ndarray) -> Mapping[str, Efficiency]:
        common, *offsets = logs.reshape(-1, 2)
        own = {chip: Efficiency(*np.exp(common + offset)) for chip, offset in zip(chips, offsets, strict=True)}
        return defaultdict(lambda: Efficiency(*np.exp(common)), own)

    def misses(logs: np.ndarray) -> list[float]:
        fitted = unpack(logs)
        return [*(math.log(point.ratio(fitted[point.chip])) for point in points), *_SHRINKAGE * logs[2:]]

    return unpack(optimize.least_squares(misses, np.zeros(2 * len(chips) + 2)).x)


def left_out_errors(points: Sequence[Point]) -> list[float]:
    """Each published speed's relative error, when it is predicted from a fit to the others."""
    return [out.ratio(fit_efficiencies([each for each in points if each is not out])[out.chip]) - 1 for out in points]


def uncalibrated(chip: str) -> list[str]:
    covered = {point.work for point in published_points() if point.chip == chip}
    return [work for work in ("decoding", "training") if work not in covered]


def fit_speeds(entries: Sequence[LedgerEntry], sizes: Sizes, guess: Speeds = _A_CPU) -> Speeds:
    """The speeds at which the roofline gives these stages' seconds of sampling, scoring and training."""
    workload = Workload.recorded(entries)

    def scaled(logs: np.ndarray) -> Speeds:
        bandwidth, flops, training_flops = np.exp(logs) * guess[:3]
        return guess._replace(bandwidth=bandwidth, flops=flops, training_flops=training_flops)

    def misses(logs: np.ndarray) -> list[float]:
        both = []
        for index, work in enumerate(workload.stages):
            if (entry := work.entry) and entry.machine:
                histogram = histograms(workload, entry.machine, sizes)[index]
                seconds = Roofline(sizes, entry.machine, scaled(logs)).seconds(work, histogram)
                both += [(seconds[key], entry.seconds[key]) for key in seconds if seconds[key] and entry.seconds[key]]
        total = sum(measured for _, measured in both)
        weighted = (math.log(predicted / measured) * math.sqrt(measured / total) for predicted, measured in both)
        return [*weighted, *_PULL_OF_THE_GUESS * logs]

    return scaled(optimize.least_squares(misses, np.zeros(3)).x)
