"""One workload on every machine: each chip's best size, the cheapest and the fastest, and what saves how much."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from gzero_jax.hardware.prices import TIERS
from gzero_jax.pricing.catalogue import Catalogue
from gzero_jax.pricing.estimate import Estimate, Lines, hosted_dollars
from gzero_jax.pricing.workload import Workload

# A machine that takes at most this much longer does as well.
_AS_FAST = 1.1
_HOSTED_PARAMETERS = (6e9, 9e9)


def smallest_as_fast(sizes: Sequence[Estimate], as_this: Estimate) -> Estimate:
    """Of one chip's sizes, the smallest that does as well as this one, and as do all between."""
    smaller = reversed(sizes[: sizes.index(as_this) + 1])
    return list(itertools.takewhile(lambda each: each.run_hours <= _AS_FAST * as_this.run_hours, smaller))[-1]


def compare(catalogue: Catalogue, with_loops: Workload | None, rest: Workload | None) -> dict[str, Any]:
    """Each chip shows its cheapest size, and also its named, measured or fastest one. The cheapest come first."""
    workload, named = catalogue.workload, catalogue.named
    chips = list(catalogue.compared())
    by_chip = {chip.name: list(catalogue.on(chip)) for chip in chips}
    own = list(catalogue.unlisted())
    candidates = [*([estimate] for estimate in own), *filter(None, by_chip.values())]
    of_the_fastest = min(candidates, key=lambda sizes: sizes[-1].run_hours, default=[])
    fastest = smallest_as_fast(of_the_fastest, of_the_fastest[-1]) if candidates else None
    listed = []
    for sizes in filter(None, by_chip.values()):
        wanted = _cheapest_size(sizes), fastest
        listed += [each for each in sizes if each in wanted or each.ran_it or each.name == named]
    shown = own + sorted(listed, key=_lowest_bill)
    by_gpu = (list(catalogue.with_vllm(chip)) for chip in chips)
    with_vllm = sorted(map(_cheapest_size, filter(None, by_gpu)), key=_lowest_bill)

    authors = workload.as_the_authors_code_does_it()
    hosted = None
    model = catalogue.architecture.sizes
    if _HOSTED_PARAMETERS[0] < model.body + model.head < _HOSTED_PARAMETERS[1] and not (model.experts or model.state):
        hosted = hosted_dollars(authors, catalogue.prices.hosted)
    winners = dict(_cheapest(shown, hosted))

    def with_variants(estimate: Estimate) -> dict[str, Any]:
        is_of_note = estimate.name in (named, *winners.values())
        others = {"rest": rest, "reference": authors, "with_loops": with_loops if is_of_note else None}
        priced = {key: estimate.of(each).as_json() for key, each in others.items() if each}
        return _entry(estimate) | priced

    return {
        "rounds": workload.rounds,
        "evaluations": workload.evaluations,
        "options": list(map(with_variants, shown)),
        "vllm_and_peft": list(map(_entry, with_vllm)),
        "do_not_fit": [name for name, sizes in by_chip.items() if not sizes],
        "hosted": {"dollars": hosted} if hosted else None,
        "cheapest": winners,
        "fastest": fastest.name if fastest else None,
        "savings": dict(_savings(shown, authors)),
    }


def _cheapest_size(sizes: Sequence[Estimate]) -> Estimate:
    """More chips lower the bill only while memory is short, so the search ends where it first rises."""
    tier = next(iter(sizes[0].prices))
    return next((size for size, larger in itertools.pairwise(sizes) if size.bill(tier) <= larger.bill(tier)), sizes[-1])


def _lowest_bill(estimate: Estimate) -> float:
    return min(map(estimate.bill, estimate.prices))


def _entry(estimate: Estimate) -> dict[str, Any]:
    steps = round(sum(work.repeats * each.steps for work, histogram in estimate.decoded for each in histogram.values()))
    head = {"name": estimate.name, "family": estimate.family, "chips": estimate.roofline.machine.chips}
    head |= {"basis": estimate.hours["run"]["basis"], "uncalibrated": estimate.uncalibrated, "decode_steps": steps}
    return head | estimate.as_json()


def _cheapest(estimates: Sequence[Estimate], hosted: Lines | None) -> Iterator[tuple[str, str]]:
    for tier in TIERS:
        bills = {estimate.name: estimate.bill(tier) for estimate in estimates if tier in estimate.prices}
        if bills := bills | ({"hosted": hosted["run"]["value"]} if hosted else {}):
            yield tier, min(bills, key=bills.__getitem__)


def _savings(estimates: Sequence[Estimate], authors: Workload) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """The savings from the authors' algorithm on the cheapest GPUs, to ours there, to ours on the cheapest TPU."""
    for tier in TIERS:
        sold = sorted((each for each in estimates if tier in each.prices), key=lambda each: each.bill(tier))
        gpu, tpu = (next((each for each in sold if each.family == family), None) for family in ("gpu", "tpu"))
        if gpu and tpu:
            before, between, after = (each.bill(tier) for each in (gpu.of(authors), gpu, tpu))
            bills = {"reference_on_gpu": before, "ours_on_gpu": between, "ours_on_tpu": after}
            saved = {"by_algorithm": before - between, "by_hardware": between - after}
            yield tier, {"gpu": gpu.name, "tpu": tpu.name} | bills | saved
