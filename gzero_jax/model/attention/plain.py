"""Both attentions by the textbook formula, in float32 and with every score in memory. Kernels are held to these."""

import jax
import jax.numpy as jnp
from jax import Array

from gzero_jax.model.attention.cache import Cache
from gzero_jax.model.attention.packed import MASKED, dense_mask
from gzero_jax.model.matmul import contract


def plain_packed_attention(q_TKGH: Array, k_TKH: Array, v_TKH: Array, visible_until_T: Array) -> Array:
    return _attend(q_TKGH, k_TKH, v_TKH, dense_mask(visible_until_T))


def plain_paged_attention(q_SKGH: Array, cache: Cache, pages_SN: Array, lengths_S: Array) -> Array:
    def one_slot(slot: tuple[Array, Array, Array]) -> Array:
        q_KGH, pages_N, length = slot
        k_TKH, v_TKH = (x.reshape(len(x), -1, x.shape[-1]).swapaxes(0, 1) for x in cache.read(pages_N))
        return _attend(q_KGH[None], k_TKH, v_TKH, jnp.arange(len(k_TKH))[None] < length)[0]

    return jax.lax.map(one_slot, (q_SKGH, pages_SN, lengths_S))


def plain_ragged_attention(
    q_SNH: Array, cache: Cache, kv_lens: Array, page_indices: Array, cu_q_lens: Array, num_seqs: Array
) -> Array:
    """On the arguments of JAX's ragged kernel. A sequence's queries are the last of its `kv_lens` tokens."""
    slots_S, kv_heads = jnp.arange(len(q_SNH)), len(cache.read(jnp.zeros(1, int))[0])
    ends = cu_q_lens[1:]
    sequence_S = ((ends <= slots_S[:, None]) & (jnp.arange(len(ends)) < num_seqs)).sum(axis=1)
    lengths_S = kv_lens[sequence_S] - (ends[sequence_S] - 1 - slots_S)
    q_SKGH = q_SNH.reshape(len(q_SNH), kv_heads, -1, q_SNH.shape[-1])
    return plain_paged_attention(q_SKGH, cache, page_indices[sequence_S], lengths_S).reshape(q_SNH.shape)


def _attend(q_QKGH: Array, k_TKH: Array, v_TKH: Array, mask_QT: Array) -> Array:
    scores_KGQT = jnp.where(mask_QT, contract("qkgh,tkh->kgqt", q_QKGH, k_TKH.astype(jnp.float32)), MASKED)
    return contract("kgqt,tkh->qkgh", mask_QT * jax.nn.softmax(scores_KGQT), v_TKH.astype(jnp.float32))
