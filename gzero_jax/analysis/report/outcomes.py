"""What became of each of a pool's entries, in words and with the threshold that decided."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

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
_NOT_NEEDED = "not needed"


class Outcome(NamedTuple):
    kind: str
    detail: str = ""
    is_dropped: bool = False


def outcomes(
    pool: Iterable[PoolEntry], pair_filter: PairFilter, config: FilterConfig, needed: float, is_trained: bool
) -> Iterator[tuple[PoolEntry, Outcome]]:
    """Each entry with its outcome, where DPO reads the first `needed` pairs."""
    pairs = 0
    for entry in pool:
        reason = pair_filter.drop_reason(entry)
        if reason in (None, UNANSWERED) and pairs >= needed:
            yield entry, Outcome(_NOT_NEEDED, "DPO had its pairs", is_dropped=reason is not None)
        elif reason:
            yield entry, Outcome(REASONS[reason], _detail(reason, entry, pair_filter, config), is_dropped=True)
        else:
            pairs += 1
            yield entry, Outcome(TRAINED) if is_trained else Outcome("kept", "DPO has yet to train on it")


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
        PLUGIN: lambda: "its `keep` returned False",
        MATHS_CAP: lambda: f"at most {config.max_maths_share:.0%} of the pairs may be maths",
    }
    return details[reason]()
