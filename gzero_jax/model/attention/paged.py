"""A paged KV cache, and one new token per slot attending to it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from gzero_jax.model.attention.packed import MASKED
from gzero_jax.model.matmul import contract


class Cache(NamedTuple):
    """Keys and values, each as [K, layers × pages, P, H]. Page n of a layer is at `layer × pages + n`."""

    keys: Array
    values: Array

    def write(self, k_TKH: Array, v_TKH: Array, slot_mapping_T: Array) -> "Cache":
        """Stores each token at its place in the slot mapping, which is `page × P + offset`."""
        kv_heads, pages, page, head_dim = self.keys.shape
        # Whole rows of a flat view: scattering into the 4-D array makes a TPU copy the cache to another layout.
        rows = (slot_mapping_T[:, None] + jnp.arange(kv_heads) * pages * page).ravel()

        def put(store: Array, x_TKH: Array) -> Array:
            assert x_TKH.dtype == store.dtype
            flat = store.reshape(-1, head_dim).at[rows]
            return flat.set(x_TKH.reshape(-1, head_dim), mode="promise_in_bounds").reshape(store.shape)

        return Cache(put(self.keys, k_TKH), put(self.values, v_TKH))

    def read(self, pages_C: Array) -> tuple[Array, ...]:
        """Keys and values as [K, C, P, H]. Gathering from a flat view spares a transposition."""
        kv_heads, pages, *page_shape = self.keys.shape
        rows_KC = jnp.arange(kv_heads)[:, None] * pages + pages_C
        return tuple(store.reshape(-1, *page_shape).at[rows_KC].get(mode="promise_in_bounds") for store in self)

    def copy_page(self, source: Array, target: Array, layers: int) -> "Cache":
        """Copies one page in every layer."""

        def copy(store: Array) -> Array:
            by_layer = store.reshape(len(store) * layers, -1, *store.shape[2:])
            page = jax.lax.dynamic_index_in_dim(by_layer, source, axis=1)
            return jax.lax.dynamic_update_index_in_dim(by_layer, page, target, axis=1).reshape(store.shape)

        return Cache(copy(self.keys), copy(self.values))


class _Softmax(NamedTuple):
    """The state of an online softmax, per KV head, slot and query head."""

    running_max_KSG: Array
    running_sum_KSG: Array
    attn_out_KSGH: Array


def paged_attention(
    q_SKGH: Array, cache: Cache, pages_SN: Array, lengths_S: Array, shared_S: Array, pages_at_once: int
) -> Array:
    """Attention in plain XLA, whose work follows the pages in use.

    Slot s sees the first `lengths[s]` tokens of `pages[s]`. Slots with a nonzero `shared` all begin with the
    same that many full pages, which are read once for all of them.
    """
    q_KSGH = q_SKGH.swapaxes(0, 1).astype(cache.keys.dtype)
    state = _Softmax(jnp.full(q_KSGH.shape[:3], MASKED), jnp.zeros(q_KSGH.shape[:3]), jnp.zeros(q_KSGH.shape))
    state = _add_shared_pages(state, q_KSGH, cache, pages_SN[shared_S.argmax()], shared_S)
    state = _add_own_pages(state, q_KSGH, cache, pages_SN, lengths_S, shared_S, pages_at_once)
    # An idle slot sees nothing. Any other has a total of at least 1, from its peak.
    return (state.attn_out_KSGH / jnp.maximum(state.running_sum_KSG, 1)[..., None]).swapaxes(0, 1)


def _add_shared_pages(state: _Softmax, q_KSGH: Array, cache: Cache, pages_N: Array, shared_S: Array) -> _Softmax:
    def add_page(index: Array, state: _Softmax) -> _Softmax:
        k_KPH, v_KPH = (store[:, pages_N[index]] for store in cache)
        seen = (index < shared_S)[:, None, None]
        scores_KSGP = jnp.where(seen, contract("ksgh,kph->ksgp", q_KSGH, k_KPH), MASKED)
        running_max_KSG = jnp.maximum(state.running_max_KSG, scores_KSGP.max(axis=-1))
        weights_KSGP = seen * jnp.exp(scores_KSGP - running_max_KSG[..., None])
        decay_KSG = jnp.exp(state.running_max_KSG - running_max_KSG)
        return _Softmax(
            running_max_KSG,
            state.running_sum_KSG * decay_KSG + weights_KSGP.sum(axis=-1),
            state.attn_out_KSGH * decay_KSG[..., None] + contract("ksgp,kph->ksgh", weights_KSGP, v_KPH),
        )

    return jax.lax.fori_loop(0, shared_S.max(), add_page, state)


def _add_own_pages(
    state: _Softmax, q_KSGH: Array, cache: Cache, pages_SN: Array, lengths_S: Array, shared_S: Array, at_once: int
) -> _Softmax:
    """Lays all slots' pages end to end and takes C of them at a time, so a long sequence holds up no short one."""
    page = cache.keys.shape[2]
    filled_S = -(-lengths_S // page)
    ends_S = jnp.cumsum(filled_S - shared_S)

    def add_pages(step: Array, state: _Softmax) -> _Softmax:
        item_C = step * at_once + jnp.arange(at_once)
        # Items past the end fall to the last slot, beyond its length, where the mask hides them.
        slot_C = (item_C[:, None] >= ends_S[:-1]).sum(axis=1)
        index_C = item_C - ends_S[slot_C] + filled_S[slot_C]
        pages_C = pages_SN.at[slot_C, index_C].get(mode="clip")
        k_KCPH, v_KCPH = cache.read(pages_C)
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
