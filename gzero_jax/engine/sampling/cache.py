"""The sampler's only state on the device: keys and values in pages, and a row of recurrent states for each sequence."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from gzero_jax.engine.kernels import delta_rule
from gzero_jax.engine.kernels.dispatch import as_cached, cache_layout
from gzero_jax.engine.mesh.context import MeshContext
from gzero_jax.engine.mesh.sharding import kv_copies
from gzero_jax.engine.program import program
from gzero_jax.model.attention.cache import Cache
from gzero_jax.model.delta_rule.inputs import State
from gzero_jax.model.sharding import Place
from gzero_jax.pretrained.architecture import Architecture
from gzero_jax.scheduling.block_manager import PAGE_SIZE


class SamplerCache(NamedTuple):
    kv: Cache
    states: State | None

    def placed(self, place: Place) -> "SamplerCache":
        kv = jax.tree.map(lambda x: place(x, self.kv.axes()), self.kv)
        return SamplerCache(kv, jax.tree.map(lambda x: place(x, delta_rule.STATE_AXES), self.states))

    def pages_per_layer(self, mesh_context: MeshContext, architecture: Architecture) -> int:
        return self.kv.pages // (mesh_context.data_shards * len(architecture.attention_layers))


@program(static=("architecture", "pages", "states"))
def empty_cache(mesh_context: MeshContext, architecture: Architecture, pages: int, states: int) -> SamplerCache:
    """A cache with so many pages and recurrent states on each data shard."""
    shards, net = mesh_context.data_shards, architecture.delta_net
    heads = architecture.kv_heads * kv_copies(architecture.kv_heads, mesh_context.tensor)
    shape = (heads, shards * len(architecture.attention_layers) * pages, PAGE_SIZE, architecture.head_dim)
    zeros = as_cached(mesh_context.hardware, jnp.zeros(shape, mesh_context.dtype))
    cache = SamplerCache(
        cache_layout(mesh_context.kernels.paged_attention).of(zeros, zeros),
        delta_rule.empty_states(net, shards * states, len(architecture.recurrent_layers)) if net else None,
    )
    return cache.placed(mesh_context.rules("weights").constrain)


@program(static=("layers",), donate=("cache",))
def copy_page(
    mesh_context: MeshContext, cache: SamplerCache, sources_B: Array, targets_B: Array, layers: int
) -> SamplerCache:
    def local(kv: Cache, source: Array, target: Array) -> Cache:
        return kv.copy_page(source[0], target[0], layers)

    copy = mesh_context.per_device(local, [cache.kv.axes(), ("shards",), ("shards",)], cache.kv.axes())
    return cache._replace(kv=copy(cache.kv, sources_B, targets_B))


@program(donate=("cache",))
def copy_state(mesh_context: MeshContext, cache: SamplerCache, sources_B: Array, targets_B: Array) -> SamplerCache:
    assert cache.states
    return cache._replace(states=delta_rule.copy_state(mesh_context, cache.states, sources_B, targets_B))
