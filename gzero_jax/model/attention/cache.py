"""The paged KV cache, in the two layouts that kernels ask for. Page n of a layer is at `layer × pages + n`."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array


class HeadMajorCache(NamedTuple):
    """Keys and values, each as [K, layers × pages, P, H]."""

    keys: Array
    values: Array

    @staticmethod
    def axes() -> tuple[str | None, ...]:
        return "kv", "shards"

    @classmethod
    def of(cls, keys_KCPH: Array, values_KCPH: Array) -> "HeadMajorCache":
        return cls(keys_KCPH, values_KCPH)

    @property
    def pages(self) -> int:
        return self.keys.shape[1]

    def write(self, k_TKH: Array, v_TKH: Array, slot_mapping_T: Array) -> "HeadMajorCache":
        """Stores each token at its place in the slot mapping, which is `page × P + offset`."""
        kv_heads, pages, page, head_dim = self.keys.shape
        # Whole rows of a flat view: scattering into the 4-D array makes a TPU copy the cache to another layout.
        rows = (slot_mapping_T[:, None] + jnp.arange(kv_heads) * pages * page).ravel()

        def put(store: Array, x_TKH: Array) -> Array:
            assert x_TKH.dtype == store.dtype
            flat = store.reshape(-1, head_dim).at[rows]
            return flat.set(x_TKH.reshape(-1, head_dim), mode="promise_in_bounds").reshape(store.shape)

        return HeadMajorCache(put(self.keys, k_TKH), put(self.values, v_TKH))

    def read(self, pages_C: Array) -> tuple[Array, ...]:
        """Keys and values as [K, C, P, H]. Gathering from a flat view spares a transposition."""
        kv_heads, pages, *page_shape = self.keys.shape
        rows_KC = jnp.arange(kv_heads)[:, None] * pages + pages_C
        return tuple(store.reshape(-1, *page_shape).at[rows_KC].get(mode="promise_in_bounds") for store in self)

    def copy_page(self, source: Array, target: Array, layers: int) -> "HeadMajorCache":
        """Copies one page in every layer."""
        return HeadMajorCache(*(_copy_page(store, 1, len(store) * layers, source, target) for store in self))


class InterleavedCache(NamedTuple):
    """One array of [layers × pages, P, 2K, H], in which each head's key is followed by its value."""

    store: Array

    @staticmethod
    def axes() -> tuple[str | None, ...]:
        return "shards", None, "kv"

    @classmethod
    def of(cls, keys_KCPH: Array, values_KCPH: Array) -> "InterleavedCache":
        return cls(_interleaved(*(jnp.moveaxis(x, 0, 2) for x in (keys_KCPH, values_KCPH))))

    @property
    def pages(self) -> int:
        return len(self.store)

    def write(self, k_TKH: Array, v_TKH: Array, slot_mapping_T: Array) -> "InterleavedCache":
        assert k_TKH.dtype == self.store.dtype
        flat = self.store.reshape(-1, *self.store.shape[2:]).at[slot_mapping_T]
        return InterleavedCache(
            flat.set(_interleaved(k_TKH, v_TKH), mode="promise_in_bounds").reshape(self.store.shape)
        )

    def read(self, pages_C: Array) -> tuple[Array, ...]:
        both = jnp.moveaxis(self.store.at[pages_C].get(mode="promise_in_bounds"), 2, 0)
        return both[::2], both[1::2]

    def copy_page(self, source: Array, target: Array, layers: int) -> "InterleavedCache":
        return InterleavedCache(_copy_page(self.store, 0, layers, source, target))


Cache = HeadMajorCache | InterleavedCache


def _interleaved(k: Array, v: Array) -> Array:
    return jnp.stack([k, v], axis=-2).reshape(*k.shape[:-2], -1, k.shape[-1])


def _copy_page(store: Array, page_axis: int, copies: int, source: Array, target: Array) -> Array:
    by_page = store.reshape(copies, -1, *store.shape[page_axis + 1 :])
    page = jax.lax.dynamic_index_in_dim(by_page, source, axis=1)
    return jax.lax.dynamic_update_index_in_dim(by_page, page, target, axis=1).reshape(store.shape)
