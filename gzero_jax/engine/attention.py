"""Attention on the mesh. Each device attends within its own lane and heads, on the kernel that suits it.

Where the tensor axis does not divide the key-value heads, each is repeated, and its queries are shared out among
the copies.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from gzero_jax.engine import kernels
from gzero_jax.engine.layout import Target
from gzero_jax.engine.sharding import kv_copies
from gzero_jax.model.paged_attention import Cache

CACHE_AXES = ("kv", "lanes")
_HEADS, _PER_LANE = ("lanes", None, "kv"), ("lanes",)


def attend_packed(target: Target, q_RTKGH: Array, k_RTKH: Array, v_RTKH: Array, reach_RT: Array) -> Array:
    def local(q: Array, k: Array, v: Array, reach: Array) -> Array:
        q, k, v = (x[0].astype(target.attention_dtype) for x in (q, k, v))
        return kernels.attend_packed(target.kernels.packed_attention, target.hardware, q, k, v, reach[0])[None]

    attend = _per_device(target, local, [_HEADS, _HEADS, _HEADS, _PER_LANE], _HEADS)
    return _shared_out(target, q_RTKGH, lambda q: attend(q, *_repeated(target, k_RTKH, v_RTKH), reach_RT))


def attend_paged(
    target: Target, q_RSKGH: Array, cache: Cache, pages_RSN: Array, lengths_RS: Array, shared_RS: Array
) -> Array:
    def local(q: Array, cache: Cache, pages: Array, lengths: Array, shared: Array) -> Array:
        kernel = target.kernels.paged_attention
        return kernels.attend_paged(kernel, target.hardware, q[0], cache, pages[0], lengths[0], shared[0])[None]

    attend = _per_device(target, local, [_HEADS, CACHE_AXES, _PER_LANE, _PER_LANE, _PER_LANE], _HEADS)
    return _shared_out(target, q_RSKGH, lambda q: attend(q, cache, pages_RSN, lengths_RS, shared_RS))


def write_cache(target: Target, cache: Cache, k_RTKH: Array, v_RTKH: Array, cells_RT: Array) -> Cache:
    def local(cache: Cache, k: Array, v: Array, cells: Array) -> Cache:
        k, v = (kernels.as_cached(target.hardware, x[0].astype(target.attention_dtype)) for x in (k, v))
        return cache.write(k, v, cells[0])

    inputs = [CACHE_AXES, _HEADS, _HEADS, _PER_LANE]
    return _per_device(target, local, inputs, CACHE_AXES)(cache, *_repeated(target, k_RTKH, v_RTKH), cells_RT)


def copy_page(target: Target, cache: Cache, sources_R: Array, targets_R: Array, layers: int) -> Cache:
    def local(cache: Cache, source: Array, destination: Array) -> Cache:
        return cache.copy_page(source[0], destination[0], layers)

    return _per_device(target, local, [CACHE_AXES, _PER_LANE, _PER_LANE], CACHE_AXES)(cache, sources_R, targets_R)


def _repeated(target: Target, k_RTKH: Array, v_RTKH: Array) -> tuple[Array, Array]:
    copies = kv_copies(k_RTKH.shape[2], target.mesh.shape["tensor"])
    return (k_RTKH, v_RTKH) if copies == 1 else (jnp.repeat(k_RTKH, copies, 2), jnp.repeat(v_RTKH, copies, 2))


def _shared_out(target: Target, q_RTKGH: Array, attend: Callable[[Array], Array]) -> Array:
    rows, tokens, kv_heads, group, head_dim = q_RTKGH.shape
    copies = kv_copies(kv_heads, target.mesh.shape["tensor"])
    if copies == 1:
        return attend(q_RTKGH)
    padded = jnp.pad(q_RTKGH, ((0, 0), (0, 0), (0, 0), (0, -group % copies), (0, 0)))
    return attend(padded.reshape(rows, tokens, kv_heads * copies, -1, head_dim)).reshape(padded.shape)[..., :group, :]


def _per_device(target: Target, local: Callable[..., Any], inputs: list[Any], output: Any) -> Callable[..., Any]:
    rules = target.rules("packed")
    in_specs = tuple(rules.spec(*axes) for axes in inputs)
    return jax.shard_map(local, mesh=target.mesh, in_specs=in_specs, out_specs=rules.spec(*output), check_vma=False)
