"""Draft tokens from a sequence's own text: what followed the last time that it read as it does now.

Arrays here have H tokens of history and D draft tokens.
"""

import jax.numpy as jnp
from jax import Array

_LONGEST_MATCH = 6


def propose(history_H: Array, length: Array, count: int) -> tuple[Array, Array]:
    """`count` guesses at what follows the history's first `length` tokens, and how many of them are worth a check."""
    index_H = jnp.arange(len(history_H))
    matches_H = index_H < length - 1
    matched_H = jnp.zeros_like(index_H)
    for back in range(_LONGEST_MATCH):
        matches_H &= jnp.roll(history_H, back) == history_H[length - 1 - back]
        matched_H += matches_H
    longest_and_latest = (matched_H * len(history_H) + index_H).max()
    matched, last = jnp.divmod(longest_and_latest, len(history_H))
    # A match that is nearer than the draft is long means a loop, which the draft goes round again.
    period = jnp.maximum(length - 1 - last, 1)
    guesses_D = history_H.at[last + 1 + jnp.arange(count) % period].get(mode="clip")
    # A short match is often chance, and most kernels read the sequence's cache again for each token that is checked.
    return guesses_D, jnp.where(matched == _LONGEST_MATCH, count, matched)
