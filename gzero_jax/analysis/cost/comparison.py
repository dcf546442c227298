"""One workload across the market: each chip's best size, the cheapest and fastest, and what saves how much."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from gzero_jax.analysis.cost.market import Market
from gzero_jax.analysis.cost.prices import TIERS
from gzero_jax.analysis.cost.quotes import Lines, Option, hosted_dollars
from gzero_jax.analysis.cost.workload import Workload

# A machine that takes at most this much longer does as well.
_AS_FAST = 1.1
_HOSTED_PARAMETERS = (6e9, 9e9)


@dataclass(frozen=True)
class Quote:
    option: Option
    hours: Lines

    @classmethod
    def of(cls, option: Option, workload: Workload) -> "Quote":
        return cls(option, option.hours(workload))

    @property
    def run_hours(self) -> float:
        return self.hours["run"].value

    def bill(self, tier: str) -> float:
        return self.option.dollars(self.hours)[tier]["run"].value

    def as_json(self) -> dict[str, Any]:
        dollars = {tier: _as_json(lines) for tier, lines in self.option.dollars(self.hours).items()}
        return {"hours": _as_json(self.hours), "dollars": dollars}


def smallest_as_fast(quotes: Iterable[Quote], as_this: Quote) -> Quote:
    good = (quote for quote in quotes if quote.run_hours <= _AS_FAST * as_this.run_hours)
    return min([as_this, *good], key=lambda quote: quote.option.roofline.machine.chips)


def compare(market: Market, workload: Workload, named: str) -> dict[str, Any]:
    """Each offer shows its cheapest size, and also its `named`, measured or fastest one."""
    by_offer = [[Quote.of(option, workload) for option in market.options(o)] for o in market.prices.offers.values()]
    own = [Quote.of(option, workload) for option in market.unlisted()]
    by_chip = [*([quote] for quote in own), *filter(None, by_offer)]
    sizes = min(by_chip, key=lambda quotes: _fastest(quotes).run_hours, default=[])
    fastest = smallest_as_fast(sizes, _fastest(sizes)) if sizes else None
    shown = list(own)
    for quotes in filter(None, by_offer):
        cheapest = min(quotes, key=lambda quote: quote.bill(next(iter(quote.option.prices))))
        shown += [q for q in quotes if q is cheapest or q is fastest or q.option.ran_it or q.option.name == named]

    reference, hosted = workload.as_the_reference_does_it(), None
    if _HOSTED_PARAMETERS[0] < market.sizes.body + market.sizes.head < _HOSTED_PARAMETERS[1]:
        hosted = hosted_dollars(reference, market.prices.hosted)
    return {
        "rounds": workload.rounds,
        "evaluations": workload.evaluations,
        "options": [_entry(quote, Quote.of(quote.option, reference)) for quote in shown],
        "do_not_fit": [name for name, quotes in zip(market.prices.offers, by_offer, strict=True) if not quotes],
        "hosted": {"dollars": _as_json(hosted)} if hosted else None,
        "cheapest": dict(_cheapest(shown, hosted)),
        "fastest": fastest.option.name if fastest else None,
        "savings": dict(_savings(shown, reference)),
    }


def _fastest(quotes: Iterable[Quote]) -> Quote:
    return min(quotes, key=lambda quote: quote.run_hours)


def _entry(ours: Quote, as_the_reference: Quote) -> dict[str, Any]:
    option = ours.option
    basis = "measured" if ours.hours["run"].measured else "estimated"
    head = {"name": option.name, "family": option.family, "chips": option.roofline.machine.chips, "basis": basis}
    return head | {"uncalibrated": option.uncalibrated, **ours.as_json(), "reference": as_the_reference.as_json()}


def _cheapest(quotes: Sequence[Quote], hosted: Lines | None) -> Iterator[tuple[str, str]]:
    for tier in TIERS:
        bills = {quote.option.name: quote.bill(tier) for quote in quotes if tier in quote.option.prices}
        if bills := bills | ({"hosted": hosted["run"].value} if hosted else {}):
            yield tier, min(bills, key=bills.__getitem__)


def _savings(quotes: Sequence[Quote], reference: Workload) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """From the reference's algorithm on the cheapest GPUs, to ours on those GPUs, to ours on the cheapest TPU."""
    for tier in TIERS:
        gpus, tpus = ([q for q in quotes if q.option.family == f and tier in q.option.prices] for f in ("gpu", "tpu"))
        if gpus and tpus:
            gpu, tpu = (min(each, key=lambda quote: quote.bill(tier)) for each in (gpus, tpus))
            bills = {"reference_on_gpu": Quote.of(gpu.option, reference), "ours_on_gpu": gpu, "ours_on_tpu": tpu}
            before, between, after = (quote.bill(tier) for quote in bills.values())
            saved = {"by_algorithm": before - between, "by_hardware": between - after}
            names = {"gpu": gpu.option.name, "tpu": tpu.option.name}
            yield tier, names | {name: quote.bill(tier) for name, quote in bills.items()} | saved


def _as_json(lines: Lines) -> dict[str, Any]:
    return {name: figure.as_json() for name, figure in lines.items()}
