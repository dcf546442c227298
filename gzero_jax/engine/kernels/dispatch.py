"""Attention on one device, by the kernel of a given name."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from gzero_jax.engine.mesh.hardware import XLA, Hardware
from gzero_jax.model.attention import gpu, tpu
from gzero_jax.model.attention.cache import Cache, HeadMajorCache, InterleavedCache
from gzero_jax.model.attention.packed import blocked_attention
from gzero_jax.model.attention.paged import chunk_attention, paged_attention
from gzero_jax.model.cpu import as_bits, from_bits
from gzero_jax.scheduling.block_manager import PAGE_SIZE


class PagedSlots(NamedTuple):
    """What each decode slot attends to: the first `lengths` tokens of its pages."""

    pages_SN: Any
    lengths_S: Any
    shared_S: Any
    """How many of its first pages are the prefix that several slots have."""
    depth_S: Any
    """Above 0 for a draft token, which sees what the slot before it does and one token more."""


def cache_layout(paged_kernel: str) -> type[Cache]:
    return InterleavedCache if paged_kernel == "ragged" else HeadMajorCache


def attend_packed(
    kernel: str, hardware: Hardware, q_TKGH: Array, k_TKH: Array, v_TKH: Array, visible_until_T: Array
) -> Array:
    head_dim = q_TKGH.shape[-1]
    if kernel == XLA:
        return blocked_attention(q_TKGH, k_TKH, v_TKH, visible_until_T, hardware.attention_block)
    q_TKGH, k_TKH, v_TKH = (_padded(hardware, x) for x in (q_TKGH, k_TKH, v_TKH))
    if kernel == "splash":
        block = hardware.attention_block
        attn_out_TKGH = tpu.splash_attention(q_TKGH, k_TKH, v_TKH, visible_until_T, block, interpret=hardware.emulated)
    else:
        attn_out_TKGH = gpu.cudnn_attention(q_TKGH, k_TKH, v_TKH, visible_until_T, stand_in=hardware.emulated)
    return attn_out_TKGH[..., :head_dim]


def attend_paged(kernel: str, hardware: Hardware, q_SKGH: Array, cache: Cache, slots: PagedSlots) -> Array:
    """Paged attention by the named kernel. The cache holds what `as_cached` gives."""

    def attend(q_SKGH: Array, cache: Any, slots: PagedSlots) -> Array:
        inputs = q_SKGH, cache, slots.pages_SN, slots.lengths_S
        if kernel == "mosaic":
            return tpu.mosaic_paged_attention(*inputs, hardware.megacore, interpret=hardware.emulated)
        if kernel == "ragged":
            return tpu.ragged_paged_attention(*inputs, slots.depth_S, stand_in=hardware.emulated)
        if kernel == "triton":
            return gpu.triton_paged_attention(*inputs, interpret=hardware.emulated)
        at_once = min(hardware.pages_at_once, max(4, 2 * len(q_SKGH)))
        read = functools.partial(_read, hardware, cache)
        return paged_attention(q_SKGH, read, slots.pages_SN, slots.lengths_S, slots.shared_S, at_once)

    inputs = _padded(hardware, q_SKGH), cache, slots
    # Only the TPU's kernels carry anything from one slot to the next.
    few = math.gcd(len(q_SKGH), {"mosaic": 4, "ragged": tpu.SLOTS_PER_BLOCK}.get(kernel, 1))
    attn_out_SKGH = _on_few_pages(attend, hardware, few, *inputs) if hardware.emulated else attend(*inputs)
    return attn_out_SKGH[..., : q_SKGH.shape[-1]]


def attend_chunk(hardware: Hardware, q_TKGH: Array, cache: Cache, pages_N: Array, seen_TN: Array) -> Array:
    """`chunk_attention` on a cache that holds what `as_cached` gives."""
    pages_at_once = math.ceil(hardware.attention_block / PAGE_SIZE)
    read = functools.partial(_read, hardware, cache)
    return chunk_attention(_padded(hardware, q_TKGH), read, pages_N, seen_TN, pages_at_once)[..., : q_TKGH.shape[-1]]


def as_cached(hardware: Hardware, x: Array) -> Array:
    """Keys or values as the cache holds them.

    A CPU keeps bfloat16 as its bits, because XLA's code there would widen all of the cache to write one token.
    """
    x = _padded(hardware, x)
    return as_bits(x) if (hardware.emulated or hardware.platform == "cpu") and x.dtype == jnp.bfloat16 else x


def _read(hardware: Hardware, cache: Cache, pages_C: Array) -> tuple[Array, ...]:
    return tuple(from_bits(x, jnp.dtype(hardware.attention_dtype("bfloat16"))) for x in cache.read(pages_C))


def _padded(hardware: Hardware, x: Array) -> Array:
    """Heads with zeros up to a size that the kernels take. They change no score, because the queries come scaled."""
    extra = hardware.padded_head_dim(x.shape[-1]) - x.shape[-1]
    return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, extra)]) if extra else x


def _on_few_pages(
    attend: Callable[..., Array], hardware: Hardware, few: int, q_SKGH: Array, cache: Cache, slots: PagedSlots
) -> Array:
    """Attends `few` slots at a time, with only their pages.

    An interpreter copies its inputs at each step of its grid.
    """

    def few_slots(inputs: tuple[Array, PagedSlots]) -> Array:
        q_FKGH, own = inputs
        used_C, renumbered_FN = jnp.unique(own.pages_SN, size=own.pages_SN.size, return_inverse=True)
        return attend(q_FKGH, cache.of(*_read(hardware, cache, used_C)), own._replace(pages_SN=renumbered_FN))

    grouped = jax.tree.map(lambda x: x.reshape(-1, few, *x.shape[1:]), (q_SKGH, slots))
    return jax.lax.map(few_slots, grouped).reshape(q_SKGH.shape)
