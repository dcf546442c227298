"""From a pool to preference pairs: the δ window, then the quality rules."""

import dataclasses
import itertools
import math
import re
import statistics
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from gzero_jax.config import FAMILIES, FilterConfig, parse_family_windows
from gzero_jax.method.records import Pair, PoolRow

RULES = ("too_long", "too_short", "ratio", "repetition", "prompt_echo", "role_marker")
KEPT, OUTSIDE, UNANSWERED, MATHS_CAP = "kept", "outside the window", "no hinted answer", "maths_cap"

_SHORTEST_REPETITIVE = 500
# The reference's pools spell the stop token at the end of an answer. It is not part of the answer's length.
_SPELLED_STOP = re.compile(r"<\|(im_end|eot_id|endoftext|end_of_text)\|>\Z")


class Sieve:
    """Takes rows one at a time and in order, once it knows the δ of all, and counts what becomes of them."""

    def __init__(self, pool: Iterable[PoolRow], config: FilterConfig) -> None:
        self._config, self._deltas = config, {family: list[float]() for family in FAMILIES}
        for row in pool:
            self._deltas[row.family].append(row.delta)
        self._deltas = {family: deltas for family, deltas in self._deltas.items() if deltas}
        everything, common = list(itertools.chain(*self._deltas.values())), (config.pct_low, config.pct_high)
        self.window = _between(everything, common) if everything else None
        own = dict.fromkeys(FAMILIES if config.per_family else (), common)
        own |= parse_family_windows(config.family_windows, "--family_windows")
        self._windows = {f: _between(d, own[f]) if f in own else self.window for f, d in self._deltas.items()}
        self._fates, self._pairs = Counter[str](), Counter[str]()

    def inside(self, pool: Iterable[PoolRow]) -> list[int]:
        return [index for index, row in enumerate(pool) if self._holds(row)]

    def fate(self, row: PoolRow) -> str:
        """`KEPT`, `OUTSIDE`, `UNANSWERED`, or the rule that drops it."""
        if not self._holds(row):
            fate = OUTSIDE
        elif row.a_assisted is None:
            fate = UNANSWERED
        elif rule := broken_rule(row.question, row.a_assisted, row.a_hard, self._config):
            fate = rule
        elif row.family == "maths" and self._maths_is_full():
            fate = MATHS_CAP
        else:
            fate = KEPT
            self._pairs[row.family] += 1
        self._fates[fate] += 1
        return fate

    def sift(self, pool: Iterable[PoolRow]) -> Iterator[Pair]:
        for row in pool:
            if self.fate(row) == KEPT:
                chosen = row.a_assisted or ""
                yield Pair(row.question, chosen, row.a_hard, row.delta, row.a_assisted_ids, row.a_hard_ids, row.extra)

    def counts(self) -> dict[str, Any]:
        fates = self._fates
        return {
            "rows": fates.total(),
            "window": self.window,
            "in_window": fates.total() - fates[OUTSIDE],
            "unanswered": fates[UNANSWERED],
            "dropped": {rule: fates[rule] for rule in rules_of(self._config)},
            "pairs": fates[KEPT],
            "floor": self._config.chosen_min_chars,
            "families": {
                family: {"rows": len(deltas), "delta_mean": statistics.fmean(deltas)}
                | {"window": self._windows[family], "pairs": self._pairs[family]}
                for family, deltas in self._deltas.items()
            },
        }

    def _holds(self, row: PoolRow) -> bool:
        """Both ends of a window are inside."""
        window = self._windows[row.family]
        return window is not None and window[0] <= row.delta <= window[1]

    def _maths_is_full(self) -> bool:
        """The cap holds at every point, because DPO reads only the first pairs."""
        return self._pairs["maths"] + 1 > self._config.max_maths_share * (self._pairs.total() + 1)


class Selection(NamedTuple):
    pairs: list[Pair]
    counts: dict[str, Any]


def with_length_floor(config: FilterConfig, base_answers: Iterable[str]) -> FilterConfig:
    """The shortest chosen answer follows the base model's own answers, instead of being fixed."""
    if not config.length_floor_percentile or not (lengths := list(map(len, base_answers))):
        return config
    floor = math.ceil(np.percentile(lengths, config.length_floor_percentile))
    return dataclasses.replace(config, chosen_min_chars=min(floor, config.chosen_max_chars))


def rules_of(config: FilterConfig) -> tuple[str, ...]:
    return (*RULES, MATHS_CAP) if config.max_maths_share < 1 else RULES


def broken_rule(question: str, chosen: str, rejected: str, config: FilterConfig) -> str | None:
    """The first rule that the pair breaks."""
    chosen, rejected = _SPELLED_STOP.sub("", chosen), _SPELLED_STOP.sub("", rejected)
    if len(chosen) > config.chosen_max_chars:
        return "too_long"
    if len(chosen) < config.chosen_min_chars:
        return "too_short"
    if len(chosen) / max(1, len(rejected)) > config.chosen_rejected_ratio_max:
        return "ratio"
    if len(chosen) >= _SHORTEST_REPETITIVE and _compressed_share(chosen) < config.chosen_repetition_zlib_threshold:
        return "repetition"
    opening = question.lstrip()[: config.chosen_prompt_prefix_overlap]
    if 0 < len(opening) == config.chosen_prompt_prefix_overlap and chosen.lstrip().startswith(opening):
        return "prompt_echo"
    if chosen.lstrip().startswith(config.chosen_role_marker_prefixes):
        return "role_marker"
    return None


def select_pairs(pool: Sequence[PoolRow], config: FilterConfig) -> Selection:
    sieve = Sieve(pool, config)
    return Selection(list(sieve.sift(pool)), sieve.counts())


def _between(deltas: Sequence[float], percentiles: tuple[float, float]) -> tuple[float, ...]:
    return tuple(np.percentile(deltas, percentiles).tolist())


def _compressed_share(text: str) -> float:
    data = text.encode("utf-8", "surrogatepass")
    return len(zlib.compress(data, level=1)) / len(data)
