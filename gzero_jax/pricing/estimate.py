"""A workload's hours and dollars on one machine, and its dollars on the hosted service."""

import dataclasses
import functools
import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from gzero_jax.pricing.decoding import Histogram, histograms
from gzero_jax.pricing.roofline import Roofline
from gzero_jax.pricing.workload import StageWork, Workload
from gzero_jax.runs.accounting.ledger import LedgerEntry
from gzero_jax.runs.stages import EVAL

# An estimate's range is this factor either way.
_FITTED_TO_A_LEDGER = 1.25
_FITTED_TO_PUBLISHED = 1.5
_UNCALIBRATED = 2.0
_ASSUMED_LENGTHS = 1.5

Lines = dict[str, dict[str, Any]]
"""A `Range` as JSON: for each stage of a mean round, that `round`, one `eval`, the `start`, and the whole `run`."""


class Range(NamedTuple):
    value: float
    low: float
    high: float
    basis: str = "estimated"

    @classmethod
    def within(cls, value: float, factor: float, basis: str = "estimated") -> "Range":
        return cls(value, value / factor, value * factor, basis)

    @classmethod
    def total(cls, amounts: Sequence["Range"]) -> "Range":
        """One model's errors all go the same way, so the ends simply add up."""
        values, lows, highs, bases = zip(*amounts, strict=True)
        return cls(sum(values), sum(lows), sum(highs), "estimated" if "estimated" in bases else "measured")

    def times(self, low: float, high: float | None = None) -> "Range":
        high = low if high is None else high
        return Range(self.value * (low + high) / 2, self.low * low, self.high * high, self.basis)


@dataclass(frozen=True, eq=False)
class Estimate:
    """A workload on a machine. Nothing is worked out until it is asked for."""

    workload: Workload
    name: str
    family: str
    """`tpu`, `gpu` or `other`."""
    roofline: Roofline
    prices: Mapping[str, tuple[float, float]]
    """The lowest and highest dollars for an hour of the whole machine, keyed by tier."""
    start_seconds: float
    """The seconds of start-up, with all compilation."""
    uncalibrated: Sequence[str] = ()
    pilot: Sequence[LedgerEntry] = ()
    """The stages that its speeds were fitted to, if a ledger has any on this kind of chip."""
    ran_it: bool = False
    """Whether `pilot` is the very ledger that is being priced, with the same model."""

    def of(self, workload: Workload) -> "Estimate":
        return dataclasses.replace(self, workload=workload)

    @property
    def decoded(self) -> Iterable[tuple[StageWork, Histogram]]:
        stages, roofline = self.workload.stages, self.roofline
        return zip(stages, histograms(self.workload, roofline.machine, roofline.sizes), strict=True)

    @functools.cached_property
    def hours(self) -> Lines:
        start = self.start_seconds / 3600
        return _lines(
            self.workload,
            [self._seconds(*each).times(1 / 3600) for each in self.decoded],
            Range.within(start, 1, "measured") if self.ran_it else Range.within(start, _UNCALIBRATED),
        )

    @property
    def run_hours(self) -> float:
        return self.hours["run"]["value"]

    def bill(self, tier: str) -> float:
        return self.run_hours * statistics.fmean(self.prices[tier])

    def as_json(self) -> dict[str, Any]:
        dollars = {
            tier: {name: Range(**hours).times(*price)._asdict() for name, hours in self.hours.items()}
            for tier, price in self.prices.items()
        }
        return {"hours": self.hours, "dollars": dollars}

    def _seconds(self, work: StageWork, histogram: Histogram) -> Range:
        if self.ran_it and work.entry and work.entry in self.pilot:
            return Range.within(sum(work.entry.seconds.values()) - work.entry.seconds["compiling"], 1, "measured")
        on_devices = sum(self.roofline.seconds(work, histogram).values())
        on_the_host = [entry.seconds["other"] for entry in self.pilot if entry.stage == work.stage] or [0]
        factor = _FITTED_TO_A_LEDGER if self.pilot else _UNCALIBRATED if self.uncalibrated else _FITTED_TO_PUBLISHED
        factor *= _ASSUMED_LENGTHS if self.workload.is_assumed else 1
        return Range.within(on_devices + work.passes * statistics.fmean(on_the_host), factor)


def hosted_dollars(workload: Workload, per_million: Mapping[str, float]) -> Lines:
    """The bill of the hosted service, which charges every prompt token of every sample, and scoring as prefill."""

    def dollars(work: StageWork) -> Range:
        bill = 0.0
        for batch in work.batches:
            prompts, answers = ("trained",) * 2 if batch.kind == "trained" else ("prefilled", batch.kind)
            bill += float(np.sum(batch.prompts)) * per_million[prompts]
            bill += float(np.sum(batch.answers)) * per_million.get(answers, per_million["prefilled"])
        return Range.within(work.times * bill / 1e6, _ASSUMED_LENGTHS if workload.is_assumed else _FITTED_TO_A_LEDGER)

    return _lines(workload, map(dollars, workload.stages), Range(0, 0, 0))


def _lines(workload: Workload, amounts: Iterable[Range], start: Range) -> Lines:
    """`amounts` has one repeat of each stage."""
    totals = [(work, amount.times(work.repeats)) for work, amount in zip(workload.stages, amounts, strict=True)]
    means = {}
    for stage in dict.fromkeys(work.stage for work in workload.stages):
        count = sum(work.repeats * work.passes for work in workload.stages if work.stage == stage)
        means[stage] = Range.total([total for work, total in totals if work.stage == stage]).times(1 / (count or 1))
    evaluation = {EVAL.name: means.pop(EVAL.name)} if EVAL.name in means else {}
    whole = {"round": Range.total(list(means.values()))} if means else {}
    lines = means | whole | evaluation | {"start": start, "run": Range.total([start, *(total for _, total in totals)])}
    return {name: amount._asdict() for name, amount in lines.items()}
