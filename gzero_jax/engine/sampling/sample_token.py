"""Choosing tokens from logits: a random one, or the likeliest."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

_BLOCK = 128
# No block straddles these equal parts of the vocabulary, so tensor-parallel logits need no gathering.
# The count is fixed, because a draw must not depend on the mesh.
_PARTS = 8


def sample_token(
    logits_V: Array, temperature: Array, key: Array, replicate: Callable[[Array], Array] = lambda x: x
) -> tuple[Array, Array]:
    """A token from softmax(logits / temperature), and its log-probability at temperature 1. 0 is greedy.

    Gumbel-max picks a block of the vocabulary, then a token in it. That needs hundreds of random numbers
    instead of one per token. Unlike inverting a cumulative sum, it also lets rounding change only near-ties.
    Another batch shape or mesh may still tip one, and so change the rest of a sample: compare them on fixed tokens.

    Of sharded logits, only three numbers for each block are gathered by `replicate`, and then the chosen block.
    """
    logits_NB, token_at = _in_blocks(logits_V)
    block_max_N = logits_NB.max(axis=1)
    shifted_NB = logits_NB - block_max_N[:, None]
    masses = (jnp.exp(shifted_NB / each).sum(axis=1) for each in (jnp.maximum(temperature, 1e-20), 1))
    block_max_N, mass_N, mass_at_1_N = replicate(jnp.stack([block_max_N, *masses]))
    noise = replicate(jax.random.gumbel(key, (len(block_max_N) + _BLOCK,), mode="high"))
    noise_N, noise_B = jnp.split(noise, [len(block_max_N)])

    # Both scores are multiplied through by the temperature, which makes 0 an ordinary value.
    block = jnp.argmax(block_max_N + temperature * (jnp.log(mass_N) + noise_N))
    logits_B = logits_NB[block]
    offset = jnp.argmax(logits_B + temperature * noise_B)

    normaliser = jax.nn.logsumexp(block_max_N + jnp.log(mass_at_1_N))
    return token_at(block, offset), logits_B[offset] - normaliser


def top_tokens(logits_V: Array, count: int) -> Array:
    """The `count` likeliest tokens, in descending order.

    They lie in the `count` blocks with the highest maxima. So most of the vocabulary is neither sorted nor gathered.
    """
    logits_NB, token_at = _in_blocks(logits_V)
    # Sorted, because the partitioner gives `lax.top_k` the tokens of all data shards.
    blocks_K = jnp.argsort(-logits_NB.max(axis=1))[:count]
    places_K = jnp.argsort(-logits_NB[blocks_K].ravel())[:count]
    return token_at(blocks_K[places_K // _BLOCK], places_K % _BLOCK)


def _in_blocks(logits_V: Array) -> tuple[Array, Callable[[Array, Array], Array]]:
    """The logits as [N, B], and a function that gives the token at a block and an offset."""
    parts = logits_V.reshape(math.gcd(len(logits_V), _PARTS), -1)
    padded = jnp.pad(parts, ((0, 0), (0, -parts.shape[1] % _BLOCK)), constant_values=-jnp.inf)

    def token_at(block: Array, offset: Array) -> Array:
        part, within = jnp.divmod(block * _BLOCK + offset, padded.shape[1])
        return part * parts.shape[1] + within

    return padded.reshape(-1, _BLOCK), token_at
