"""Attention on the mesh. Each device attends within its own lane and heads, on the kernel that suits it."""

from collections.abc import Callable
from typing import Any

import jax
from jax import Array

from gzero_jax.engine.layout import Target
from gzero_jax.model.packed_attention import blocked_attention
from gzero_jax.model.paged_attention import Cache, paged_attention
from gzero_jax.model.tpu_attention import paged_kernel_attention, splash_attention

CACHE_AXES = ("kv", "lanes")
_HEADS, _PER_LANE = ("lanes", None, "kv"), ("lanes",)


def attend_packed(target: Target, q_RTKGH: Array, k_RTKH: Array, v_RTKH: Array, reach_RT: Array) -> Array:
    attention = splash_attention if target.kernels else blocked_attention

    def local(q: Array, k: Array, v: Array, reach: Array) -> Array:
        q, k, v = (x[0].astype(target.attention_dtype) for x in (q, k, v))
        return attention(q, k, v, reach[0], target.hardware.attention_block)[None]

    return _per_device(target, local, [_HEADS, _HEADS, _HEADS, _PER_LANE], _HEADS)(q_RTKGH, k_RTKH, v_RTKH, reach_RT)


def attend_paged(
    target: Target, q_RSKGH: Array, cache: Cache, pages_RSN: Array, lengths_RS: Array, shared_RS: Array
) -> Array:
    def local(q: Array, cache: Cache, pages: Array, lengths: Array, shared: Array) -> Array:
        if target.kernels:
            return paged_kernel_attention(q[0], cache, pages[0], lengths[0], target.hardware.megacore)[None]
        at_once = min(target.hardware.pages_at_once, max(4, 2 * q.shape[1]))
        return paged_attention(q[0], cache, pages[0], lengths[0], shared[0], at_once)[None]

    inputs = [_HEADS, CACHE_AXES, _PER_LANE, _PER_LANE, _PER_LANE]
    return _per_device(target, local, inputs, _HEADS)(q_RSKGH, cache, pages_RSN, lengths_RS, shared_RS)


def write_cache(target: Target, cache: Cache, k_RTKH: Array, v_RTKH: Array, cells_RT: Array) -> Cache:
    def local(cache: Cache, k: Array, v: Array, cells: Array) -> Cache:
        return cache.write(k[0], v[0], cells[0])

    inputs = [CACHE_AXES, _HEADS, _HEADS, _PER_LANE]
    return _per_device(target, local, inputs, CACHE_AXES)(cache, k_RTKH, v_RTKH, cells_RT)


def copy_page(target: Target, cache: Cache, sources_R: Array, targets_R: Array, layers: int) -> Cache:
    def local(cache: Cache, source: Array, destination: Array) -> Cache:
        return cache.copy_page(source[0], destination[0], layers)

    return _per_device(target, local, [CACHE_AXES, _PER_LANE, _PER_LANE], CACHE_AXES)(cache, sources_R, targets_R)


def _per_device(target: Target, local: Callable[..., Any], inputs: list[Any], output: Any) -> Callable[..., Any]:
    rules = target.rules("packed")
    in_specs = tuple(rules.spec(*axes) for axes in inputs)
    return jax.shard_map(local, mesh=target.mesh, in_specs=in_specs, out_specs=rules.spec(*output), check_vma=False)
