"""A workload's hours on one machine, and its dollars on the hosted service."""

import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from gzero_jax.cost.ranges import Range
from gzero_jax.cost.replay import Trace, replay
from gzero_jax.cost.roofline import Roofline
from gzero_jax.cost.work import StageWork
from gzero_jax.cost.workload import Workload
from gzero_jax.runs.accounting.ledger import LedgerEntry
from gzero_jax.runs.stages import EVAL

# An estimate's range is this factor either way.
FITTED_TO_A_LEDGER = 1.25
FITTED_TO_PUBLISHED = 1.5
UNCALIBRATED = 2.0
_ASSUMED_LENGTHS = 1.5

Breakdown = dict[str, Range]
"""Hours or dollars: for each stage of a mean round, that `round`, one `eval`, the `start`, and the whole `run`."""


@dataclass(frozen=True)
class MachineOption:
    """A machine, and what is known of its speed."""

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

    def traces(self, workload: Workload) -> list[Trace]:
        return replay(workload.stages, self.roofline.machine, self.roofline.sizes)

    def decode_steps(self, workload: Workload) -> int:
        """What the replay takes, also where the run's own count is known."""
        both = zip(workload.stages, self.traces(workload), strict=True)
        return round(sum(work.repeats * trace.decode_steps for work, trace in both))

    def hours(self, workload: Workload) -> Breakdown:
        factor = FITTED_TO_A_LEDGER if self.pilot else UNCALIBRATED if self.uncalibrated else FITTED_TO_PUBLISHED
        factor *= _ASSUMED_LENGTHS if workload.is_assumed else 1

        def seconds(work: StageWork, trace: Trace) -> Range:
            if self.ran_it and work.entry and work.entry in self.pilot:
                return Range.exactly(sum(work.entry.seconds.values()) - work.entry.seconds["compiling"])
            on_devices = sum(self.roofline.seconds(work, trace).values())
            on_the_host = [entry.seconds["other"] for entry in self.pilot if entry.stage == work.stage] or [0]
            return Range.within(on_devices + work.passes * statistics.fmean(on_the_host), factor)

        start = Range.exactly(self.start_seconds) if self.ran_it else Range.within(self.start_seconds, UNCALIBRATED)
        lines = _lines(workload, map(seconds, workload.stages, self.traces(workload)), start)
        return {name: amount.times(1 / 3600) for name, amount in lines.items()}

    def dollars(self, hours: Breakdown) -> dict[str, Breakdown]:
        return {tier: {name: h.times(*price) for name, h in hours.items()} for tier, price in self.prices.items()}


def hosted_dollars(workload: Workload, per_million: Mapping[str, float]) -> Breakdown:
    """The bill of the hosted service, which charges every prompt token of every sample, and scoring as prefill."""

    def dollars(work: StageWork) -> Range:
        bill = 0.0
        for batch in work.batches:
            prompts, answers = ("trained",) * 2 if batch.kind == "trained" else ("prefilled", batch.kind)
            bill += float(np.sum(batch.prompts)) * per_million[prompts]
            bill += float(np.sum(batch.answers)) * per_million.get(answers, per_million["prefilled"])
        return Range.within(work.times * bill / 1e6, _ASSUMED_LENGTHS if workload.is_assumed else FITTED_TO_A_LEDGER)

    return _lines(workload, map(dollars, workload.stages), Range.within(0, 1))


def _lines(workload: Workload, amounts: Iterable[Range], start: Range) -> Breakdown:
    """`amounts` has one repeat of each stage."""
    priced = list(zip(workload.stages, amounts, strict=True))
    totals = {}
    means = {}
    for stage in dict.fromkeys(work.stage for work in workload.stages):
        own = [(work, amount) for work, amount in priced if work.stage == stage]
        totals[stage] = Range.total(amount.times(work.repeats) for work, amount in own)
        means[stage] = totals[stage].times(1 / (sum(work.repeats * work.passes for work, _ in own) or 1))
    evaluation = {EVAL.name: means.pop(EVAL.name)} if EVAL.name in means else {}
    whole = {"round": Range.total(means.values())} if means else {}
    return means | whole | evaluation | {"start": start, "run": Range.total([start, *totals.values()])}
