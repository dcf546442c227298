"""One workload on every machine: each chip's best size, the cheapest and the fastest, and what saves how much."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from gzero_jax.analysis.cost.catalogue import Catalogue
from gzero_jax.analysis.cost.machines import Breakdown, MachineOption, hosted_dollars
from gzero_jax.analysis.cost.prices import TIERS
from gzero_jax.analysis.cost.workload import Workload

# A machine that takes at most this much longer does as well.
_AS_FAST = 1.1
_HOSTED_PARAMETERS = (6e9, 9e9)


@dataclass(frozen=True)
class CostEstimate:
    option: MachineOption
    hours: Breakdown

    @classmethod
    def of(cls, option: MachineOption, workload: Workload) -> "CostEstimate":
        return cls(option, option.hours(workload))

    @property
    def run_hours(self) -> float:
        return self.hours["run"].value

    def bill(self, tier: str) -> float:
        return self.option.dollars(self.hours)[tier]["run"].value

    def as_json(self) -> dict[str, Any]:
        dollars = {tier: _as_json(lines) for tier, lines in self.option.dollars(self.hours).items()}
        return {"hours": _as_json(self.hours), "dollars": dollars}


def smallest_as_fast(estimates: Iterable[CostEstimate], as_this: CostEstimate) -> CostEstimate:
    good = (estimate for estimate in estimates if estimate.run_hours <= _AS_FAST * as_this.run_hours)
    return min([as_this, *good], key=lambda estimate: estimate.option.roofline.machine.chips)


def compare(catalogue: Catalogue, workload: Workload, named: str) -> dict[str, Any]:
    """Prices the workload. Each chip shows its cheapest size, and also its `named`, measured or fastest one."""
    by_chip_price = [
        [CostEstimate.of(option, workload) for option in catalogue.options(o)]
        for o in catalogue.prices.chip_prices.values()
    ]
    own = [CostEstimate.of(option, workload) for option in catalogue.unlisted()]
    by_chip = [*([estimate] for estimate in own), *filter(None, by_chip_price)]
    sizes = min(by_chip, key=lambda estimates: _fastest(estimates).run_hours, default=[])
    fastest = smallest_as_fast(sizes, _fastest(sizes)) if sizes else None
    shown = list(own)
    for estimates in filter(None, by_chip_price):
        cheapest = min(estimates, key=lambda estimate: estimate.bill(next(iter(estimate.option.prices))))
        shown += [q for q in estimates if q is cheapest or q is fastest or q.option.ran_it or q.option.name == named]

    authors = workload.as_the_authors_code_does_it()
    hosted = None
    if _HOSTED_PARAMETERS[0] < catalogue.sizes.body + catalogue.sizes.head < _HOSTED_PARAMETERS[1]:
        hosted = hosted_dollars(authors, catalogue.prices.hosted)
    return {
        "rounds": workload.rounds,
        "evaluations": workload.evaluations,
        "options": [_entry(estimate, CostEstimate.of(estimate.option, authors)) for estimate in shown],
        "do_not_fit": [
            name for name, estimates in zip(catalogue.prices.chip_prices, by_chip_price, strict=True) if not estimates
        ],
        "hosted": {"dollars": _as_json(hosted)} if hosted else None,
        "cheapest": dict(_cheapest(shown, hosted)),
        "fastest": fastest.option.name if fastest else None,
        "savings": dict(_savings(shown, authors)),
    }


def _fastest(estimates: Iterable[CostEstimate]) -> CostEstimate:
    return min(estimates, key=lambda estimate: estimate.run_hours)


def _entry(ours: CostEstimate, authors: CostEstimate) -> dict[str, Any]:
    option = ours.option
    basis = "measured" if ours.hours["run"].measured else "estimated"
    head = {"name": option.name, "family": option.family, "chips": option.roofline.machine.chips, "basis": basis}
    return head | {"uncalibrated": option.uncalibrated, **ours.as_json(), "reference": authors.as_json()}


def _cheapest(estimates: Sequence[CostEstimate], hosted: Breakdown | None) -> Iterator[tuple[str, str]]:
    for tier in TIERS:
        bills = {estimate.option.name: estimate.bill(tier) for estimate in estimates if tier in estimate.option.prices}
        if bills := bills | ({"hosted": hosted["run"].value} if hosted else {}):
            yield tier, min(bills, key=bills.__getitem__)


def _savings(estimates: Sequence[CostEstimate], authors: Workload) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """The savings from the authors' algorithm on the cheapest GPUs, to ours there, to ours on the cheapest TPU."""
    for tier in TIERS:
        gpus, tpus = (
            [q for q in estimates if q.option.family == f and tier in q.option.prices] for f in ("gpu", "tpu")
        )
        if gpus and tpus:
            gpu, tpu = (min(each, key=lambda estimate: estimate.bill(tier)) for each in (gpus, tpus))
            bills = {"reference_on_gpu": CostEstimate.of(gpu.option, authors), "ours_on_gpu": gpu, "ours_on_tpu": tpu}
            before, between, after = (estimate.bill(tier) for estimate in bills.values())
            saved = {"by_algorithm": before - between, "by_hardware": between - after}
            names = {"gpu": gpu.option.name, "tpu": tpu.option.name}
            yield tier, names | {name: estimate.bill(tier) for name, estimate in bills.items()} | saved


def _as_json(lines: Breakdown) -> dict[str, Any]:
    return {name: amount.as_json() for name, amount in lines.items()}
