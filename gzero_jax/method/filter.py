"""From a pool to preference pairs: the δ window, then the quality rules."""

import re
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gzero_jax.config import FilterConfig
from gzero_jax.method.records import Pair, PoolRow

RULES = ("too_long", "too_short", "ratio", "repetition", "prompt_echo", "role_marker")

_SHORTEST_REPETITIVE = 500
# The reference's pools spell the stop token at the end of an answer. It is not part of the answer's length.
_SPELLED_STOP = re.compile(r"<\|(im_end|eot_id|endoftext|end_of_text)\|>\Z")


@dataclass(frozen=True)
class Selection:
    pairs: list[Pair]
    rows: int
    window: tuple[float, float] | None
    dropped: dict[str, int]
    unanswered: int
    """Rows inside the window that have no hinted answer."""

    def counts(self) -> dict[str, Any]:
        return {
            "rows": self.rows,
            "window": self.window,
            "in_window": len(self.pairs) + sum(self.dropped.values()) + self.unanswered,
            "unanswered": self.unanswered,
            "dropped": self.dropped,
            "pairs": len(self.pairs),
        }


def delta_window(pool: Sequence[PoolRow], config: FilterConfig) -> tuple[tuple[float, float] | None, list[int]]:
    """The window's ends, both inclusive, and the indices of the rows inside it."""
    if not pool:
        return None, []
    low, high = np.percentile([row.delta for row in pool], [config.pct_low, config.pct_high]).tolist()
    return (low, high), [index for index, row in enumerate(pool) if low <= row.delta <= high]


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
    window, inside = delta_window(pool, config)
    pairs, dropped, unanswered = [], dict.fromkeys(RULES, 0), 0
    for row in (pool[index] for index in inside):
        if row.a_assisted is None:
            unanswered += 1
        elif rule := broken_rule(row.question, row.a_assisted, row.a_hard, config):
            dropped[rule] += 1
        else:
            pairs.append(
                Pair(row.question, row.a_assisted, row.a_hard, row.delta, row.a_assisted_ids, row.a_hard_ids, row.extra)
            )
    return Selection(pairs, len(pool), window, dropped, unanswered)


def _compressed_share(text: str) -> float:
    data = text.encode("utf-8", "surrogatepass")
    return len(zlib.compress(data, level=1)) / len(data)
