"""From a pool to preference pairs: the δ window, then the quality rules."""

import dataclasses
import itertools
import math
import re
import statistics
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gzero_jax.config import FAMILIES, FilterConfig, parse_family_windows
from gzero_jax.method.proposer.diversity import repeated_share
from gzero_jax.method.records import Pair, PoolEntry
from gzero_jax.plugin import Keep

RULES = ("too_long", "too_short", "ratio", "repetition", "prompt_echo", "role_marker")
# The other reasons for which an entry gives no pair.
OUTSIDE = "outside the window"
UNANSWERED = "no hinted answer"
MATHS_CAP = "maths_cap"
PLUGIN = "plugin"
MORE_REPETITIVE = "more_repetitive"

_SHORTEST_REPETITIVE = 500
# The authors' pools spell the stop token at the end of an answer. It is not part of the answer's length.
_SPELLED_STOP = re.compile(r"<\|(im_end|eot_id|endoftext|end_of_text)\|>\Z")


class PairFilter:
    """Decides which of a pool's entries become pairs, and counts why the others do not.

    It reads the pool once for its δ values. After that it takes the entries one at a time, in order.
    """

    def __init__(self, pool: Iterable[PoolEntry], config: FilterConfig) -> None:
        self._config = config
        by_family: dict[str, list[float]] = {family: [] for family in FAMILIES}
        self._rows = Counter[str]()
        for entry in pool:
            self._rows[family := entry.family] += 1
            if entry.delta is not None:
                by_family[family].append(entry.delta)
        self._deltas = {family: deltas for family, deltas in by_family.items() if deltas}

        all_deltas = list(itertools.chain(*self._deltas.values()))
        percentiles = config.pct_low, config.pct_high
        self.window = _between(all_deltas, percentiles) if all_deltas else None
        family_percentiles = dict.fromkeys(FAMILIES if config.per_family else (), percentiles)
        family_percentiles |= parse_family_windows(config.family_windows, "--family_windows")
        self._windows = {
            family: _between(deltas, family_percentiles[family]) if family in family_percentiles else self.window
            for family, deltas in self._deltas.items()
        }
        self._dropped = Counter[str]()
        self._kept_by_family = Counter[str]()
        self._has_verdicts = False

    def window_of(self, entry: PoolEntry) -> tuple[float, ...]:
        """The lowest and the highest δ that are kept in the entry's family."""
        return self._windows[entry.family] or ()

    def in_window(self, entry: PoolEntry) -> bool:
        if entry.delta is None:
            return True
        low, high = self.window_of(entry)
        return low <= entry.delta <= high

    def with_verdict(self, entry: PoolEntry, keep: Keep | None) -> PoolEntry:
        """The entry with what `keep` says in place of any earlier verdict. Only what passes our rules is put to it."""
        if entry.kept_by_plugin is not None:
            entry = dataclasses.replace(entry, kept_by_plugin=None)
        if not keep or entry.a_assisted is None or not self.in_window(entry) or rule_broken_by(entry, self._config):
            return entry
        verdict = keep(entry.question, entry.hint, entry.a_assisted, entry.a_hard)
        return dataclasses.replace(entry, kept_by_plugin=verdict)

    def drop_reason(self, entry: PoolEntry) -> str | None:
        """Why the entry gives no pair, or None if it gives one. Each call counts, so make one for each entry."""
        self._has_verdicts |= entry.kept_by_plugin is not None
        if not self.in_window(entry):
            reason = OUTSIDE
        elif not is_answered(entry, self._config):
            reason = UNANSWERED
        elif rule := rule_broken_by(entry, self._config):
            reason = rule
        elif entry.family == "maths" and self._maths_is_full():
            reason = MATHS_CAP
        else:
            self._kept_by_family[entry.family] += 1
            return None
        self._dropped[reason] += 1
        return reason

    def pairs(self, pool: Iterable[PoolEntry]) -> Iterator[Pair]:
        return (Pair.from_entry(entry) for entry in pool if not self.drop_reason(entry))

    def counts(self) -> dict[str, Any]:
        dropped = self._dropped
        kept = self._kept_by_family.total()
        optional = {
            MORE_REPETITIVE: self._config.drop_more_repetitive,
            PLUGIN: self._has_verdicts,
            MATHS_CAP: self._config.max_maths_share < 1,
        }
        rules = [*RULES, *filter(optional.get, optional)]
        return {
            "rows": kept + dropped.total(),
            "window": self.window,
            "in_window": kept + dropped.total() - dropped[OUTSIDE],
            "unanswered": dropped[UNANSWERED],
            "dropped": {rule: dropped[rule] for rule in rules},
            "pairs": kept,
            "floor": self._config.chosen_min_chars,
            "families": {
                family: {
                    "rows": self._rows[family],
                    "delta_mean": statistics.fmean(self._deltas[family]) if family in self._deltas else None,
                    "window": self._windows.get(family),
                    "pairs": self._kept_by_family[family],
                }
                for family in filter(self._rows.get, FAMILIES)
            },
        }

    def _maths_is_full(self) -> bool:
        """Whether one more maths pair would break the cap. It holds at every point, since DPO reads the first pairs."""
        kept = self._kept_by_family
        return kept["maths"] + 1 > self._config.max_maths_share * (kept.total() + 1)


@dataclass(frozen=True)
class Selection:
    """The pairs that a pool gives, and the filter's counts."""

    pool: Sequence[PoolEntry] = dataclasses.field(compare=False)
    pairs: list[Pair]
    counts: dict[str, Any]
    kept: Sequence[int] = ()
    """The place in the pool of each pair's entry."""


def with_length_floor(config: FilterConfig, base_answers: Iterable[str]) -> FilterConfig:
    """The config with `chosen_min_chars` at a percentile of the base model's answer lengths, if it asks for that."""
    lengths = list(map(len, base_answers)) if config.length_floor_percentile else []
    if not lengths:
        return config
    floor = math.ceil(np.percentile(lengths, config.length_floor_percentile))
    return dataclasses.replace(config, chosen_min_chars=min(floor, config.chosen_max_chars))


def longest_chosen(entry: PoolEntry, config: FilterConfig) -> int:
    """The count of characters past which the entry's hinted answer is too long, whatever else it says."""
    by_ratio = config.chosen_rejected_ratio_max * max(1, len(entry.a_hard))
    return math.ceil(max(config.chosen_min_chars, min(config.chosen_max_chars, by_ratio)))


def is_answered(entry: PoolEntry, config: FilterConfig) -> bool:
    """Whether enough of the hinted answer has been sampled for these rules to decide."""
    return entry.a_assisted is not None or (entry.a_assisted_longer_than or 0) >= longest_chosen(entry, config)


def rule_broken_by(entry: PoolEntry, config: FilterConfig) -> str | None:
    """The first rule that an answered entry is known to break."""
    if entry.a_assisted is None:
        return "too_long" if (entry.a_assisted_longer_than or 0) >= config.chosen_max_chars else "ratio"
    ours = broken_rule(entry.question, entry.a_assisted, entry.a_hard, config)
    return ours or (PLUGIN if entry.kept_by_plugin is False else None)


def broken_rule(question: str, chosen: str, rejected: str, config: FilterConfig) -> str | None:
    """The first rule that the pair breaks."""
    chosen = _SPELLED_STOP.sub("", chosen)
    rejected = _SPELLED_STOP.sub("", rejected)
    if len(chosen) > config.chosen_max_chars:
        return "too_long"
    if len(chosen) < config.chosen_min_chars:
        return "too_short"
    if len(chosen) / max(1, len(rejected)) > config.chosen_rejected_ratio_max:
        return "ratio"
    if len(chosen) >= _SHORTEST_REPETITIVE and compressed_share(chosen) < config.chosen_repetition_zlib_threshold:
        return "repetition"
    opening = question.lstrip()[: config.chosen_prompt_prefix_overlap]
    if 0 < len(opening) == config.chosen_prompt_prefix_overlap and chosen.lstrip().startswith(opening):
        return "prompt_echo"
    if chosen.lstrip().startswith(config.chosen_role_marker_prefixes):
        return "role_marker"
    if config.drop_more_repetitive and repeated_share(chosen) > repeated_share(rejected):
        return MORE_REPETITIVE
    return None


def select_pairs(pool: Sequence[PoolEntry], config: FilterConfig) -> Selection:
    pair_filter = PairFilter(pool, config)
    kept = [index for index, entry in enumerate(pool) if not pair_filter.drop_reason(entry)]
    return Selection(pool, [Pair.from_entry(pool[index]) for index in kept], pair_filter.counts(), kept)


def _between(deltas: Sequence[float], percentiles: tuple[float, float]) -> tuple[float, ...]:
    return tuple(np.percentile(deltas, percentiles).tolist())


def compressed_share(text: str) -> float:
    data = text.encode("utf-8", "surrogatepass")
    return len(zlib.compress(data, level=1)) / len(data)
