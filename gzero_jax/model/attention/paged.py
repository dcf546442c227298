"""Attention to a paged KV cache in plain XLA: from one new token per slot, or from a chunk of prompts."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from gzero_jax.model.attention.packed import MASKED
from gzero_jax.model.matmul import contract

Read = Callable[[Array], tuple[Array, ...]]
"""A function like `Cache.read`, which gives keys and values in the dtype to attend in."""


class _Softmax(NamedTuple):
    """The state of an online softmax, per KV head, slot and query head."""

    running_max_KSG: Array
    running_sum_KSG: Array
    attn_out_KSGH: Array

    @classmethod
    def empty(cls, shape: tuple[int, ...]) -> "_Softmax":
        return cls(jnp.full(shape[:3], MASKED), jnp.zeros(shape[:3]), jnp.zeros(shape))

    def result(self) -> Array:
        # A query that saw nothing gets zeros. Any other has a total of at least 1, from its peak.
        return (self.attn_out_KSGH / jnp.maximum(self.running_sum_KSG, 1)[..., None]).swapaxes(0, 1)


def paged_attention(
    q_SKGH: Array, read: Read, pages_SN: Array, lengths_S: Array, shared_S: Array, pages_at_once: int
) -> Array:
    """Decoding, with work that follows the pages in use.

    Slot s sees the first `lengths[s]` tokens of `pages[s]`. Slots with a nonzero `shared` all begin with the
    same that many full pages, which are read once for all of them.
    """
    q_KSGH = q_SKGH.swapaxes(0, 1)
    seen_SN = _page_size(read) * (jnp.arange(pages_SN.shape[1]) < shared_S[:, None])
    state = _attend_to_common_pages(q_KSGH, read, pages_SN[shared_S.argmax()], seen_SN, 1)
    return _add_own_pages(state, q_KSGH, read, pages_SN, lengths_S, shared_S, pages_at_once).result()


def chunk_attention(q_TKGH: Array, read: Read, pages_N: Array, seen_TN: Array, pages_at_once: int) -> Array:
    """Token t sees the first `seen[t, n]` tokens of `pages[n]`. It costs nothing if none sees any."""
    return _attend_to_common_pages(q_TKGH.swapaxes(0, 1), read, pages_N, seen_TN, pages_at_once).result()


def _page_size(read: Read) -> int:
    return jax.eval_shape(read, jnp.zeros(1, jnp.int32))[0].shape[2]


def _attend_to_common_pages(q_KSGH: Array, read: Read, pages_N: Array, seen_SN: Array, at_once: int) -> _Softmax:
    """Reads each page once, for all queries."""
    page = _page_size(read)
    in_use = jnp.where(seen_SN > 0, jnp.arange(len(pages_N)) + 1, 0).max()

    def add_block(index: Array, state: _Softmax) -> _Softmax:
        index_C = index * at_once + jnp.arange(at_once)
        k_KBH, v_KBH = (x.reshape(len(x), at_once * page, -1) for x in read(pages_N.at[index_C].get(mode="clip")))
        seen_SC = seen_SN.at[:, index_C].get(mode="fill", fill_value=0)
        seen = (jnp.arange(page) < seen_SC[..., None]).reshape(len(seen_SC), 1, -1)
        scores_KSGB = jnp.where(seen, contract("ksgh,kbh->ksgb", q_KSGH, k_KBH), MASKED)
        running_max_KSG = jnp.maximum(state.running_max_KSG, scores_KSGB.max(axis=-1))
        weights_KSGB = seen * jnp.exp(scores_KSGB - running_max_KSG[..., None])
        decay_KSG = jnp.exp(state.running_max_KSG - running_max_KSG)
        return _Softmax(
            running_max_KSG,
            state.running_sum_KSG * decay_KSG + weights_KSGB.sum(axis=-1),
            state.attn_out_KSGH * decay_KSG[..., None] + contract("ksgb,kbh->ksgh", weights_KSGB, v_KBH),
        )

    return jax.lax.fori_loop(0, -(-in_use // at_once), add_block, _Softmax.empty(q_KSGH.shape))


def _add_own_pages(
    state: _Softmax, q_KSGH: Array, read: Read, pages_SN: Array, lengths_S: Array, shared_S: Array, at_once: int
) -> _Softmax:
    """Lays all slots' pages end to end and takes C of them at a time, so a long sequence holds up no short one."""
    page = _page_size(read)
    filled_S = -(-lengths_S // page)
    ends_S = jnp.cumsum(filled_S - shared_S)

    def add_pages(step: Array, state: _Softmax) -> _Softmax:
        item_C = step * at_once + jnp.arange(at_once)
        # Items past the end fall to the last slot, beyond its length, where the mask hides them.
        slot_C = (item_C[:, None] >= ends_S[:-1]).sum(axis=1)
        index_C = item_C - ends_S[slot_C] + filled_S[slot_C]
        pages_C = pages_SN.at[slot_C, index_C].get(mode="clip")
        k_KCPH, v_KCPH = read(pages_C)
        seen = (index_C[:, None] * page + jnp.arange(page) < lengths_S[slot_C, None])[:, None]

        scores_KCGP = jnp.where(seen, contract("kcgh,kcph->kcgp", q_KSGH[:, slot_C], k_KCPH), MASKED)
        running_max_KSG = state.running_max_KSG.at[:, slot_C].max(scores_KCGP.max(axis=-1))
        weights_KCGP = seen * jnp.exp(scores_KCGP - running_max_KSG[:, slot_C, :, None])
        decay_KSG = jnp.exp(state.running_max_KSG - running_max_KSG)
        attn_out_KCGH = contract("kcgp,kcph->kcgh", weights_KCGP, v_KCPH)
        return _Softmax(
            running_max_KSG,
            (state.running_sum_KSG * decay_KSG).at[:, slot_C].add(weights_KCGP.sum(axis=-1)),
            (state.attn_out_KSGH * decay_KSG[..., None]).at[:, slot_C].add(attn_out_KCGH),
        )

    return jax.lax.fori_loop(0, -(-ends_S[-1] // at_once), add_pages, state)
