"""Attention within one packed sequence, for prefill, scoring and training.

It holds several prompts, each followed by its answers. One integer per token gives the whole mask: token i sees token j
when j ≤ i < visible_until[j]. An answer's tokens are visible to the end of that answer, and a prompt's to the end of
the last answer that they lead to. So answers share their prompt, and never see each other.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from gzero_jax.model.matmul import contract

MASKED = -1e30
"""The score of a hidden key. It is finite, so that a block with no visible key gives no NaN."""


def visible(query_index_Q: Array, key_index_S: Array, visible_until_S: Array) -> Array:
    return (key_index_S <= query_index_Q[:, None]) & (query_index_Q[:, None] < visible_until_S)


def dense_mask(visible_until_T: Array) -> Array:
    """The mask of a whole packed sequence, as [query, key]."""
    index_T = jnp.arange(len(visible_until_T))
    return visible(index_T, index_T, visible_until_T)


def blocked_attention(q_TKGH: Array, k_TKH: Array, v_TKH: Array, visible_until_T: Array, block: int) -> Array:
    """Flash attention in plain XLA: memory is linear in T, and blocks that the mask hides cost nothing."""
    tokens, kv_heads, group, head_dim = q_TKGH.shape
    # Blocks lead, and each key head's queries form one matrix.
    q = q_TKGH.reshape(-1, block, kv_heads, group, head_dim).transpose(0, 2, 3, 1, 4)
    k, v = (x.reshape(-1, block, kv_heads, head_dim).swapaxes(1, 2) for x in (k_TKH, v_TKH))
    attn_out = _attend(q.reshape(len(q), kv_heads, group * block, head_dim), k, v, visible_until_T.reshape(-1, block))
    return attn_out.reshape(q.shape).transpose(0, 3, 1, 2, 4).reshape(tokens, kv_heads, group, head_dim)


def _live_blocks(visible_until_NB: Array) -> tuple[Array, Array, Array]:
    """The (query block, key block) pairs with anything to see, and how many there are."""
    blocks, block = visible_until_NB.shape
    starts_N = jnp.arange(blocks) * block
    live_NN = visible(starts_N, starts_N, visible_until_NB.max(axis=1))
    queries, keys = jnp.divmod(jnp.argsort(~live_NN.ravel(), stable=True), blocks)
    return queries, keys, live_NN.sum()


def _scores(q_NKQH: Array, k_NKBH: Array, visible_until_NB: Array, i: Array, j: Array) -> Array:
    block = visible_until_NB.shape[1]
    mask_QB = visible(
        i * block + jnp.arange(q_NKQH.shape[2]) % block, j * block + jnp.arange(block), visible_until_NB[j]
    )
    return jnp.where(mask_QB, contract("kqh,kbh->kqb", q_NKQH[i], k_NKBH[j]), MASKED)


@jax.custom_vjp
def _attend(q_NKQH: Array, k_NKBH: Array, v_NKBH: Array, visible_until_NB: Array) -> Array:
    return _forward(q_NKQH, k_NKBH, v_NKBH, visible_until_NB)[0]


def _forward(q_NKQH: Array, k_NKBH: Array, v_NKBH: Array, visible_until_NB: Array) -> tuple[Array, tuple[Array, ...]]:
    queries, keys, count = _live_blocks(visible_until_NB)

    def add_block(step: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        running_max_NKQ, running_sum_NKQ, attn_out_NKQH = state
        i = queries[step]
        j = keys[step]
        scores_KQB = _scores(q_NKQH, k_NKBH, visible_until_NB, i, j)
        running_max_KQ = jnp.maximum(running_max_NKQ[i], scores_KQB.max(axis=-1))
        weights_KQB = jnp.exp(scores_KQB - running_max_KQ[..., None])
        decay_KQ = jnp.exp(running_max_NKQ[i] - running_max_KQ)
        attn_out_KQH = attn_out_NKQH[i] * decay_KQ[..., None] + contract("kqb,kbh->kqh", weights_KQB, v_NKBH[j])
        running_sum_KQ = running_sum_NKQ[i] * decay_KQ + weights_KQB.sum(axis=-1)
        return (
            _put(running_max_NKQ, running_max_KQ, i),
            _put(running_sum_NKQ, running_sum_KQ, i),
            _put(attn_out_NKQH, attn_out_KQH, i),
        )

    empty = jnp.full(q_NKQH.shape[:3], MASKED), jnp.zeros(q_NKQH.shape[:3]), jnp.zeros(q_NKQH.shape)
    running_max_NKQ, running_sum_NKQ, attn_out_NKQH = jax.lax.fori_loop(0, count, add_block, empty)
    attn_out_NKQH = checkpoint_name(attn_out_NKQH / running_sum_NKQ[..., None], "attention")
    logsumexp_NKQ = checkpoint_name(running_max_NKQ + jnp.log(running_sum_NKQ), "attention")
    return attn_out_NKQH, (q_NKQH, k_NKBH, v_NKBH, visible_until_NB, attn_out_NKQH, logsumexp_NKQ)


def _backward(saved: tuple[Array, ...], dattn_out_NKQH: Array) -> tuple[Array | None, ...]:
    q_NKQH, k_NKBH, v_NKBH, visible_until_NB, attn_out_NKQH, logsumexp_NKQ = saved
    queries, keys, count = _live_blocks(visible_until_NB)
    # Rounded first: the scores' gradient is a small difference of two terms, which have to round alike.
    dattn_out_NKQH = dattn_out_NKQH.astype(v_NKBH.dtype)
    baseline_NKQ = (dattn_out_NKQH * attn_out_NKQH).sum(axis=-1)

    def add_block(step: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
        dq, dk, dv = state
        i = queries[step]
        j = keys[step]
        weights_KQB = jnp.exp(_scores(q_NKQH, k_NKBH, visible_until_NB, i, j) - logsumexp_NKQ[i][..., None])
        dscores_KQB = weights_KQB * (
            contract("kqh,kbh->kqb", dattn_out_NKQH[i], v_NKBH[j]) - baseline_NKQ[i][..., None]
        )
        return (
            _put(dq, dq[i] + contract("kqb,kbh->kqh", dscores_KQB, k_NKBH[j]), i),
            _put(dk, dk[j] + contract("kqb,kqh->kbh", dscores_KQB, q_NKQH[i]), j),
            _put(dv, dv[j] + contract("kqb,kqh->kbh", weights_KQB, dattn_out_NKQH[i]), j),
        )

    inputs = q_NKQH, k_NKBH, v_NKBH
    gradients = jax.lax.fori_loop(0, count, add_block, tuple(jnp.zeros(x.shape) for x in inputs))
    return *(gradient.astype(x.dtype) for gradient, x in zip(gradients, inputs, strict=True)), None


_attend.defvjp(_forward, _backward)
_put = functools.partial(jax.lax.dynamic_update_index_in_dim, axis=0)
