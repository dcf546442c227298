"""Sampling a token from logits."""

import math

import jax
import jax.numpy as jnp
from jax import Array

_BLOCK = 128
# No block straddles these equal parts of the vocabulary, so tensor-parallel logits need no gathering.
# The count is fixed, because a draw must not depend on the mesh.
_PARTS = 8


def sample_token(logits_V: Array, temperature: Array, key: Array) -> tuple[Array, Array]:
    """A token from softmax(logits / temperature), and its log-probability at temperature 1. 0 is greedy.

    Gumbel-max picks a block of the vocabulary, then a token in it. That needs hundreds of random numbers
    instead of one per token. Unlike inverting a cumulative sum, it also lets rounding change only near-ties.
    """
    parts = logits_V.reshape(math.gcd(len(logits_V), _PARTS), -1)
    padded = jnp.pad(parts, ((0, 0), (0, -parts.shape[1] % _BLOCK)), constant_values=-jnp.inf)
    logits_NB = padded.reshape(-1, _BLOCK)
    block_max_N = logits_NB.max(axis=1)
    shifted_NB = logits_NB - block_max_N[:, None]
    noise_N, noise_B = jnp.split(jax.random.gumbel(key, (len(block_max_N) + _BLOCK,), mode="high"), [len(block_max_N)])

    # Both scores are multiplied through by the temperature, which makes 0 an ordinary value.
    mass_N = jnp.exp(shifted_NB / jnp.maximum(temperature, 1e-20)).sum(axis=1)
    block = jnp.argmax(block_max_N + temperature * (jnp.log(mass_N) + noise_N))
    logits_B = logits_NB[block]
    offset = jnp.argmax(logits_B + temperature * noise_B)

    normaliser = jax.nn.logsumexp(block_max_N + jnp.log(jnp.exp(shifted_NB).sum(axis=1)))
    part, within = jnp.divmod(block * _BLOCK + offset, padded.shape[1])
    return part * parts.shape[1] + within, logits_B[offset] - normaliser
