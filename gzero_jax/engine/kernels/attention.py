"""Attention on the mesh. Each device attends within its own data shard and heads.

Where the tensor axis does not divide the key-value heads, each is repeated, and its queries are shared out among
the copies.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from gzero_jax.engine.kernels import dispatch
from gzero_jax.engine.kernels.dispatch import PagedSlots
from gzero_jax.engine.mesh.context import MeshContext
from gzero_jax.engine.mesh.sharding import kv_copies
from gzero_jax.model.attention.cache import Cache

_HEADS = ("shards", None, "kv")
_PER_SHARD = ("shards",)


def attend_packed(
    mesh_context: MeshContext, q_BTKGH: Array, k_BTKH: Array, v_BTKH: Array, visible_until_BT: Array
) -> Array:
    def local(q: Array, k: Array, v: Array, visible_until: Array) -> Array:
        q, k, v = (x[0].astype(mesh_context.attention_dtype) for x in (q, k, v))
        return dispatch.attend_packed(
            mesh_context.kernels.packed_attention, mesh_context.hardware, q, k, v, visible_until[0]
        )[None]

    attend = mesh_context.per_device(local, [_HEADS, _HEADS, _HEADS, _PER_SHARD], _HEADS)
    return _shared_out(
        mesh_context, q_BTKGH, lambda q: attend(q, *_repeated(mesh_context, k_BTKH, v_BTKH), visible_until_BT)
    )


def attend_paged(mesh_context: MeshContext, q_BSKGH: Array, cache: Cache, slots: PagedSlots) -> Array:
    """Each array of `slots` has a leading axis of data shards."""

    def local(q: Array, cache: Cache, *by_slot: Array) -> Array:
        kernel, own = mesh_context.kernels.paged_attention, PagedSlots(*(x[0] for x in by_slot))
        return dispatch.attend_paged(kernel, mesh_context.hardware, q[0], cache, own)[None]

    attend = mesh_context.per_device(local, [_HEADS, cache.axes(), *[_PER_SHARD] * len(slots)], _HEADS)
    return _shared_out(mesh_context, q_BSKGH, lambda q: attend(q, cache, *slots))


def attend_chunk(mesh_context: MeshContext, q_BTKGH: Array, cache: Cache, pages_BN: Array, seen_BTN: Array) -> Array:
    def local(q: Array, cache: Cache, pages: Array, seen: Array) -> Array:
        return dispatch.attend_chunk(mesh_context.hardware, q[0], cache, pages[0], seen[0])[None]

    attend = mesh_context.per_device(local, [_HEADS, cache.axes(), _PER_SHARD, _PER_SHARD], _HEADS)
    return _shared_out(mesh_context, q_BTKGH, lambda q: attend(q, cache, pages_BN, seen_BTN))


def write_cache(mesh_context: MeshContext, cache: Cache, k_BTKH: Array, v_BTKH: Array, slot_mapping_BT: Array) -> Cache:
    def local(cache: Cache, k: Array, v: Array, slot_mapping: Array) -> Cache:
        k, v = (dispatch.as_cached(mesh_context.hardware, x[0].astype(mesh_context.dtype)) for x in (k, v))
        return cache.write(k, v, slot_mapping[0])

    inputs = [cache.axes(), _HEADS, _HEADS, _PER_SHARD]
    return mesh_context.per_device(local, inputs, cache.axes())(
        cache, *_repeated(mesh_context, k_BTKH, v_BTKH), slot_mapping_BT
    )


def _repeated(mesh_context: MeshContext, k_BTKH: Array, v_BTKH: Array) -> tuple[Array, Array]:
    copies = kv_copies(k_BTKH.shape[2], mesh_context.tensor)
    return (k_BTKH, v_BTKH) if copies == 1 else (jnp.repeat(k_BTKH, copies, 2), jnp.repeat(v_BTKH, copies, 2))


def _shared_out(mesh_context: MeshContext, q_BTKGH: Array, attend: Callable[[Array], Array]) -> Array:
    batch_size, tokens, kv_heads, group, head_dim = q_BTKGH.shape
    copies = kv_copies(kv_heads, mesh_context.tensor)
    if copies == 1:
        return attend(q_BTKGH)
    padded = jnp.pad(q_BTKGH, ((0, 0), (0, 0), (0, 0), (0, -group % copies), (0, 0)))
    return attend(padded.reshape(batch_size, tokens, kv_heads * copies, -1, head_dim)).reshape(padded.shape)[
        ..., :group, :
    ]
