"""A workload's hours on one machine, and its dollars on the hosted service."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from gzero_jax.analysis.cost.figures import Figure
from gzero_jax.analysis.cost.roofline import Roofline
from gzero_jax.analysis.cost.workload import Work, Workload
from gzero_jax.runs.ledger import Entry

# An estimate's range is this factor either way.
FITTED_TO_A_LEDGER, FITTED_TO_PUBLISHED, UNCALIBRATED = 1.25, 1.5, 2.0
_ASSUMED_LENGTHS = 1.5

Lines = dict[str, Figure]
"""Each stage of a mean round; that `round`; one `eval`; the `start`, with all compilation; and the whole `run`."""


@dataclass(frozen=True)
class Option:
    """A machine, and what is known of its speed."""

    name: str
    family: str
    """`tpu`, `gpu` or `other`."""
    roofline: Roofline
    prices: Mapping[str, tuple[float, float]]
    """By tier, for an hour of the whole machine."""
    start_seconds: float
    """With compilation."""
    uncalibrated: Sequence[str] = ()
    pilot: Sequence[Entry] = ()
    """The stages that its speeds were fitted to, if a ledger has any on this kind of chip."""
    ran_it: bool = False
    """Whether `pilot` is the very ledger that is being priced, with the same model."""

    def hours(self, workload: Workload) -> Lines:
        factor = FITTED_TO_A_LEDGER if self.pilot else UNCALIBRATED if self.uncalibrated else FITTED_TO_PUBLISHED
        factor *= _ASSUMED_LENGTHS if workload.is_assumed else 1

        def seconds(work: Work) -> Figure:
            if self.ran_it and work.entry and work.entry in self.pilot:
                return Figure.exactly(sum(work.entry.seconds.values()) - work.entry.seconds["compiling"])
            on_devices = work.times * sum(self.roofline.seconds(work.batches).values())
            on_the_host = [entry.seconds["other"] for entry in self.pilot if entry.stage == work.stage] or [0]
            return Figure.within(on_devices + work.passes * statistics.fmean(on_the_host), factor)

        start = Figure.exactly(self.start_seconds) if self.ran_it else Figure.within(self.start_seconds, UNCALIBRATED)
        return {name: figure.times(1 / 3600) for name, figure in _lines(workload, seconds, start).items()}

    def dollars(self, hours: Lines) -> dict[str, Lines]:
        return {tier: {name: h.times(*price) for name, h in hours.items()} for tier, price in self.prices.items()}


def hosted_dollars(workload: Workload, per_million: Mapping[str, float]) -> Lines:
    """It bills every prompt token of every sample, and scoring as prefill."""

    def dollars(work: Work) -> Figure:
        bill = 0.0
        for batch in work.batches:
            prompts, answers = ("trained",) * 2 if batch.kind == "trained" else ("prefilled", batch.kind)
            bill += float(np.sum(batch.prompts)) * per_million[prompts]
            bill += float(np.sum(batch.answers)) * per_million.get(answers, per_million["prefilled"])
        return Figure.within(work.times * bill / 1e6, _ASSUMED_LENGTHS if workload.is_assumed else FITTED_TO_A_LEDGER)

    return _lines(workload, dollars, Figure.within(0, 1))


def _lines(workload: Workload, price: Callable[[Work], Figure], start: Figure) -> Lines:
    totals, means = {}, {}
    for stage in dict.fromkeys(work.stage for work in workload.works):
        works = [work for work in workload.works if work.stage == stage]
        totals[stage] = Figure.total(map(price, works))
        means[stage] = totals[stage].times(1 / sum(work.passes for work in works))
    evaluation = {"eval": means.pop("eval")} if "eval" in means else {}
    whole = {"round": Figure.total(means.values())} if means else {}
    return means | whole | evaluation | {"start": start, "run": Figure.total([start, *totals.values()])}
