"""The pool's entries as the page lists them: what became of each, and as many as fit its size."""

import base64
import heapq
import json
import random
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from gzero_jax.config import FilterConfig
from gzero_jax.method.pool.filter import (
    MATHS_CAP,
    MORE_REPETITIVE,
    OUTSIDE,
    PLUGIN,
    UNANSWERED,
    PairFilter,
    compressed_share,
)
from gzero_jax.method.proposer.diversity import repeated_share
from gzero_jax.method.records import PoolEntry

TRAINED = "trained on"
REASONS = {
    OUTSIDE: "outside the δ window",
    UNANSWERED: "no hinted answer",
    "too_long": "too long",
    "too_short": "too short",
    "ratio": "far longer than without the hint",
    "repetition": "repeats itself",
    "prompt_echo": "repeats the question",
    "role_marker": "starts with a role's name",
    MORE_REPETITIVE: "repeats itself more than without the hint",
    PLUGIN: "dropped by the plugin",
    MATHS_CAP: "over the share of maths",
}
"""The filter's reasons for dropping an entry."""
PAGE_BYTES = 40_000_000
"""What all rounds' entries may take together. The charts come on top."""
_TRAINED_FIRST = 400
_STEPS_PER_NAT = 1000


class Outcome(NamedTuple):
    kind: str
    detail: str = ""
    is_dropped: bool = False


def outcomes(
    pool: Iterable[PoolEntry], pair_filter: PairFilter, config: FilterConfig, needed: float, is_trained: bool
) -> Iterator[tuple[PoolEntry, Outcome]]:
    """Each entry with its outcome, where training reads the first `needed` pairs."""
    pairs = 0
    for entry in pool:
        reason = pair_filter.drop_reason(entry)
        if reason in (None, UNANSWERED) and pairs >= needed:
            yield entry, Outcome("not needed", "training had its pairs", is_dropped=reason is not None)
        elif reason:
            yield entry, Outcome(REASONS[reason], _detail(reason, entry, pair_filter, config), is_dropped=True)
        else:
            pairs += 1
            yield entry, Outcome(TRAINED) if is_trained else Outcome("kept", "the Solver has yet to train on it")


def _detail(reason: str, entry: PoolEntry, pair_filter: PairFilter, config: FilterConfig) -> str:
    chosen, unhinted = entry.a_assisted or "", len(entry.a_hard)
    length = f"{len(chosen):,} characters"
    if entry.a_assisted_longer_than:
        length = f"stopped after {entry.a_assisted_longer_than:,} characters"
    details = {
        OUTSIDE: lambda: "it keeps {:.4f} to {:.4f}".format(*pair_filter.window_of(entry)),
        UNANSWERED: lambda: "none has been sampled yet",
        "too_long": lambda: f"{length}, over the limit of {config.chosen_max_chars:,}",
        "too_short": lambda: f"{length}, under the floor of {config.chosen_min_chars:,}",
        "ratio": lambda: f"{length}, over {config.chosen_rejected_ratio_max:g} times the unhinted {unhinted:,}",
        "repetition": lambda: (
            f"it compresses to {compressed_share(chosen):.1%}, under {config.chosen_repetition_zlib_threshold:.1%}"
        ),
        "prompt_echo": lambda: f"both start with the same {config.chosen_prompt_prefix_overlap} characters",
        "role_marker": lambda: f"one of {' '.join(config.chosen_role_marker_prefixes)}",
        MORE_REPETITIVE: lambda: (
            f"{repeated_share(chosen):.1%} of its 4-grams, against {repeated_share(entry.a_hard):.1%}"
        ),
        PLUGIN: lambda: "your function `keep` was shown both answers, and returned False",
        MATHS_CAP: lambda: f"at most {config.max_maths_share:.0%} of the pairs may be maths",
    }
    return details[reason]()


class ListedEntries:
    """Keeps the first entries that were trained on, and a random sample of all others, within a number of bytes."""

    def __init__(self, run: str, number: int, most_bytes: int) -> None:
        self._run = run
        self._round = number
        self._bytes_left = most_bytes
        self._trained = 0
        self._random = random.Random(0)
        self._least_wanted_first: list[tuple[bool, float, int, str]] = []

    def offer(self, index: int, entry: PoolEntry, outcome: Outcome) -> None:
        self._trained += outcome.kind == TRAINED
        comes_first = outcome.kind == TRAINED and self._trained <= _TRAINED_FIRST
        rank = comes_first, self._random.random(), index
        text = self._as_json(entry, outcome)
        heapq.heappush(self._least_wanted_first, (*rank, text))
        self._bytes_left -= len(text) + 1
        while self._bytes_left < 0:
            self._bytes_left += len(heapq.heappop(self._least_wanted_first)[-1]) + 1

    def in_pool_order(self) -> list[str]:
        """Each kept entry as JSON."""
        return [text for *_, text in sorted(self._least_wanted_first, key=lambda item: item[2])]

    def _as_json(self, entry: PoolEntry, outcome: Outcome) -> str:
        fields = {
            "run": self._run,
            "round": f"round {self._round}",
            "fate": outcome.kind,
            "detail": outcome.detail,
            "dropped": outcome.is_dropped,
            "family": entry.family,
            "delta": entry.delta,
            "question": entry.question,
            "hint": entry.hint,
            "unhinted": entry.a_hard,
            "hinted": entry.a_assisted,
            **({"why_unanswered": _why_unanswered(entry, outcome)} if entry.a_assisted is None else {}),
            "tokens": _tokens(entry),
        }
        # Without a `<`, no text can end the element that holds it.
        return json.dumps(fields, separators=(",", ":")).replace("<", "\\u003c")


def _why_unanswered(entry: PoolEntry, outcome: Outcome) -> str:
    if entry.a_assisted_longer_than:
        return "it grew too long for a pair, and was stopped"
    if outcome.kind == REASONS[UNANSWERED]:
        return "the run has not got that far"
    return "only the questions that may be trained on get one, unless you give --full_pool"


def _tokens(entry: PoolEntry) -> str:
    """Each token's characters and its δ in thousandths, as 16-bit integers: a page may hold millions."""
    if not entry.a_hard_token_chars or not entry.a_hard_token_deltas:
        return ""
    both = np.column_stack([entry.a_hard_token_chars, np.multiply(entry.a_hard_token_deltas, _STEPS_PER_NAT)])
    return base64.b64encode(both.round().clip(-(2**15), 2**15 - 1).astype("<i2").tobytes()).decode()
