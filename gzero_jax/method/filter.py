"""From a pool to preference pairs: the δ window, then the quality rules."""

import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from gzero_jax.config import FilterConfig
from gzero_jax.method.records import Pair, PoolRow

RULES = ("too_long", "too_short", "ratio", "repetition", "prompt_echo", "role_marker")

_SHORTEST_REPETITIVE = 500
# The reference's pools spell the stop token at the end of an answer. It is not part of the answer's length.
_SPELLED_STOP = re.compile(r"<\|(im_end|eot_id|endoftext|end_of_text)\|>\Z")


class Sieve:
    """Takes rows one at a time, once it knows the δ of all, and counts what becomes of them."""

    def __init__(self, deltas: Sequence[float], config: FilterConfig) -> None:
        self._config, self._rows = config, len(deltas)
        self.window = tuple(np.percentile(deltas, [config.pct_low, config.pct_high]).tolist()) if deltas else None
        """Both ends are inside."""
        self.dropped = dict.fromkeys(RULES, 0)
        self.unanswered = self._pairs = 0

    def holds(self, row: PoolRow) -> bool:
        return self.window is not None and self.window[0] <= row.delta <= self.window[1]

    def sift(self, pool: Iterable[PoolRow]) -> Iterator[Pair]:
        for row in filter(self.holds, pool):
            if row.a_assisted is None:
                self.unanswered += 1
            elif rule := broken_rule(row.question, row.a_assisted, row.a_hard, self._config):
                self.dropped[rule] += 1
            else:
                self._pairs += 1
                yield Pair(
                    row.question, row.a_assisted, row.a_hard, row.delta, row.a_assisted_ids, row.a_hard_ids, row.extra
                )

    def counts(self) -> dict[str, Any]:
        return {
            "rows": self._rows,
            "window": self.window,
            "in_window": self._pairs + sum(self.dropped.values()) + self.unanswered,
            "unanswered": self.unanswered,
            "dropped": self.dropped,
            "pairs": self._pairs,
        }


class Selection(NamedTuple):
    pairs: list[Pair]
    counts: dict[str, Any]


def inside_window(pool: Sequence[PoolRow], config: FilterConfig) -> list[int]:
    sieve = Sieve([row.delta for row in pool], config)
    return [index for index, row in enumerate(pool) if sieve.holds(row)]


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
    sieve = Sieve([row.delta for row in pool], config)
    return Selection(list(sieve.sift(pool)), sieve.counts())


def _compressed_share(text: str) -> float:
    data = text.encode("utf-8", "surrogatepass")
    return len(zlib.compress(data, level=1)) / len(data)
