"""One workload on every machine: each chip's best size, the cheapest and the fastest, and what saves how much."""

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from gzero_jax.cost.catalogue import Catalogue
from gzero_jax.cost.machines import Breakdown, MachineOption, hosted_dollars
from gzero_jax.cost.workload import Workload
from gzero_jax.hardware.prices import TIERS

# A machine that takes at most this much longer does as well.
_AS_FAST = 1.1
_HOSTED_PARAMETERS = (6e9, 9e9)


@dataclass(frozen=True, eq=False)
class CostEstimate:
    """A workload on a machine. It is replayed only once its hours are asked for."""

    option: MachineOption
    workload: Workload

    @functools.cached_property
    def hours(self) -> Breakdown:
        return self.option.hours(self.workload)

    @property
    def run_hours(self) -> float:
        return self.hours["run"].value

    def bill(self, tier: str) -> float:
        return self.option.dollars(self.hours)[tier]["run"].value

    def as_json(self) -> dict[str, Any]:
        dollars = {tier: _as_json(lines) for tier, lines in self.option.dollars(self.hours).items()}
        return {"hours": _as_json(self.hours), "dollars": dollars}


def smallest_as_fast(sizes: Sequence[CostEstimate], as_this: CostEstimate) -> CostEstimate:
    """Of one chip's sizes, the smallest that does as well as this one, and as do all between."""
    smaller = reversed(sizes[: sizes.index(as_this) + 1])
    return list(itertools.takewhile(lambda each: each.run_hours <= _AS_FAST * as_this.run_hours, smaller))[-1]


class Variants(NamedTuple):
    """What is priced beside a workload."""

    with_loops: Workload | None = None
    rest: Workload | None = None
    reference_everywhere: bool = True
    """Whether the authors' algorithm is priced on every machine, which doubles the replays."""


def compare(catalogue: Catalogue, workload: Workload, named: str, variants: Variants) -> dict[str, Any]:
    """Prices the workload. Each chip shows its cheapest size, and also its `named`, measured or fastest one."""
    chip_prices = catalogue.compared(named)
    by_chip_price = [[CostEstimate(option, workload) for option in catalogue.options(each)] for each in chip_prices]
    own = [CostEstimate(option, workload) for option in catalogue.unlisted()]
    by_chip = [*([estimate] for estimate in own), *filter(None, by_chip_price)]
    sizes = min(by_chip, key=lambda estimates: estimates[-1].run_hours, default=[])
    fastest = smallest_as_fast(sizes, sizes[-1]) if sizes else None
    shown = list(own)
    for estimates in filter(None, by_chip_price):
        cheapest = _cheapest_size(estimates)
        shown += [q for q in estimates if q is cheapest or q is fastest or q.option.ran_it or q.option.name == named]
    in_turn = workload.one_stage_at_a_time()
    by_gpu = ([CostEstimate(option, in_turn) for option in catalogue.with_vllm(each)] for each in chip_prices)
    with_vllm = list(map(_cheapest_size, filter(None, by_gpu)))

    authors = workload.as_the_authors_code_does_it()
    hosted = None
    model = catalogue.sizes
    if _HOSTED_PARAMETERS[0] < model.body + model.head < _HOSTED_PARAMETERS[1] and not (model.experts or model.state):
        hosted = hosted_dollars(authors, catalogue.prices.hosted)
    winners = dict(_cheapest(shown, hosted))

    def entry(estimate: CostEstimate) -> dict[str, Any]:
        others = {"rest": variants.rest, "reference": authors if variants.reference_everywhere else None}
        if estimate.option.name in (named, *winners.values()):
            others["with_loops"] = variants.with_loops
        priced = {key: CostEstimate(estimate.option, each).as_json() for key, each in others.items() if each}
        return _entry(estimate) | priced

    return {
        "rounds": workload.rounds,
        "evaluations": workload.evaluations,
        "options": list(map(entry, shown)),
        "vllm_and_peft": list(map(_entry, with_vllm)),
        "do_not_fit": [each.name for each, estimates in zip(chip_prices, by_chip_price, strict=True) if not estimates],
        "hosted": {"dollars": _as_json(hosted)} if hosted else None,
        "cheapest": winners,
        "fastest": fastest.option.name if fastest else None,
        "savings": dict(_savings(shown, authors)),
    }


def _cheapest_size(sizes: Sequence[CostEstimate]) -> CostEstimate:
    """More chips lower the bill only while memory is short, so the search ends where it first rises."""
    tier = next(iter(sizes[0].option.prices))
    return next((size for size, larger in itertools.pairwise(sizes) if size.bill(tier) <= larger.bill(tier)), sizes[-1])


def _entry(ours: CostEstimate) -> dict[str, Any]:
    option = ours.option
    basis = "measured" if ours.hours["run"].measured else "estimated"
    head = {"name": option.name, "family": option.family, "chips": option.roofline.machine.chips, "basis": basis}
    head |= {"uncalibrated": option.uncalibrated, "decode_steps": option.decode_steps(ours.workload)}
    return head | ours.as_json()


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
            bills = {"reference_on_gpu": CostEstimate(gpu.option, authors), "ours_on_gpu": gpu, "ours_on_tpu": tpu}
            before, between, after = (estimate.bill(tier) for estimate in bills.values())
            saved = {"by_algorithm": before - between, "by_hardware": between - after}
            names = {"gpu": gpu.option.name, "tpu": tpu.option.name}
            yield tier, names | {name: estimate.bill(tier) for name, estimate in bills.items()} | saved


def _as_json(lines: Breakdown) -> dict[str, Any]:
    return {name: amount.as_json() for name, amount in lines.items()}
