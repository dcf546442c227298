"""The sampler's compiled programs. The cache is their only state on the device, and each of them donates it."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from gzero_jax.engine.adapters import sharded_stack
from gzero_jax.engine.attention import sharded
from gzero_jax.engine.attention.kernels import as_cached, cache_layout
from gzero_jax.engine.mesh.context import MeshContext
from gzero_jax.engine.mesh.sharding import kv_copies
from gzero_jax.engine.program import program
from gzero_jax.engine.sampling.batches import DecodeBatch, PrefillBatch
from gzero_jax.engine.sampling.block_manager import MAX_DECODE_STEPS, PAGE_SIZE
from gzero_jax.engine.sampling.sample_token import sample_token
from gzero_jax.model.attention.cache import Cache
from gzero_jax.model.decoder import Decoder
from gzero_jax.model.linear import Context
from gzero_jax.model.multi_lora import AdapterMix, LoraStack
from gzero_jax.pretrained.architecture import Architecture


class Decoded(NamedTuple):
    """Each slot's new tokens: the first `counts` of M."""

    tokens_BSM: Array
    logprobs_BSM: Array
    counts_BS: Array


class _LoopState(NamedTuple):
    step: Array
    tokens_BS: Array
    running_BS: Array
    cache: Cache
    decoded: Decoded


@program(static=("architecture", "pages"))
def empty_cache(mesh_context: MeshContext, architecture: Architecture, pages: int) -> Cache:
    heads = architecture.kv_heads * kv_copies(architecture.kv_heads, mesh_context.tensor)
    shape = (heads, mesh_context.data_shards * architecture.layers * pages, PAGE_SIZE, architecture.head_dim)
    zeros = as_cached(mesh_context.hardware, jnp.zeros(shape, mesh_context.dtype))
    cache = cache_layout(mesh_context.kernels.paged_attention).of(zeros, zeros)
    return jax.tree.map(lambda store: mesh_context.rules("weights").constrain(store, cache.axes()), cache)


@program(donate=("cache",))
def prefill(mesh_context: MeshContext, decoder: Decoder, lora: LoraStack, cache: Cache, batch: PrefillBatch) -> Cache:
    """Stores the keys and values of a chunk of prompts. It makes no logits: last tokens are left to `decode`."""
    pages = _pages_per_layer(mesh_context, decoder, cache)
    continues_BT111 = (batch.continued_BT > 0)[..., None, None, None]

    def attend(q: Array, k: Array, v: Array, cache: Cache, layer: Array) -> tuple[Array, Cache]:
        cache = sharded.write_cache(mesh_context, cache, k, v, batch.slot_mapping_BT + layer * pages * PAGE_SIZE)
        within_chunk = sharded.attend_packed(mesh_context, q, k, v, batch.visible_until_BT)
        from_cache = sharded.attend_chunk(mesh_context, q, cache, batch.pages_BN + layer * pages, batch.continued_BT)
        return jnp.where(continues_BT111, from_cache, within_chunk), cache

    rules = mesh_context.rules("packed")
    mix = AdapterMix.of(batch.adapter_BT, lora, mesh_context.hardware.skips_unused_lora)
    context = Context(rules, sharded_stack(rules, rules, decoder.architecture, lora), mix)
    return decoder(decoder.embed(batch.tokens_BT), batch.positions_BT, context, attend, cache)[1]


copy_page = program(static=("layers",), donate=("cache",))(sharded.copy_page)


@program(static=("stop_tokens",), donate=("cache",))
def decode(
    mesh_context: MeshContext,
    stop_tokens: frozenset[int],
    decoder: Decoder,
    lora: LoraStack,
    cache: Cache,
    batch: DecodeBatch,
    fewest_running: Array,
) -> tuple[Cache, Decoded]:
    """Decodes up to `MAX_DECODE_STEPS` tokens per slot. It returns early once fewer than `fewest_running` run."""
    rules, hardware = mesh_context.rules("decode"), mesh_context.hardware
    mix = AdapterMix.of(batch.adapter_BS, lora, hardware.skips_unused_lora)
    context = Context(rules, lora, mix, matmul=hardware.decode_matmul)
    pages = _pages_per_layer(mesh_context, decoder, cache)
    keys_BS = jax.random.wrap_key_data(batch.keys_BS2, impl="threefry2x32")
    sample = _per_slot(functools.partial(sample_token, replicate=rules.replicate))

    def step(state: _LoopState) -> _LoopState:
        index, tokens_BS, running_BS, cache, decoded = state
        positions_BS = batch.positions_BS + decoded.counts_BS
        page_index_BS1 = positions_BS[..., None] // PAGE_SIZE
        page_BS = jnp.take_along_axis(batch.pages_BSN, page_index_BS1, axis=-1, mode="clip")[..., 0]
        # A slot that has stopped writes to the spare page 0, and attends to nothing.
        slot_mapping_BS = running_BS * (page_BS * PAGE_SIZE + positions_BS % PAGE_SIZE)
        lengths_BS = running_BS * (positions_BS + 1)
        shared_BS = running_BS * batch.shared_BS

        def attend(q: Array, k: Array, v: Array, cache: Cache, layer: Array) -> tuple[Array, Cache]:
            cache = sharded.write_cache(mesh_context, cache, k, v, slot_mapping_BS + layer * pages * PAGE_SIZE)
            pages_BSN = batch.pages_BSN + layer * pages
            return sharded.attend_paged(mesh_context, q, cache, pages_BSN, lengths_BS, shared_BS), cache

        hidden_BSD, cache = decoder(decoder.embed(tokens_BS), positions_BS, context, attend, cache)
        step_keys_BS = _per_slot(jax.random.fold_in)(keys_BS, positions_BS)
        logits_BSV = decoder.head(hidden_BSD, context)
        tokens_BS, logprobs_BS = sample(logits_BSV, batch.temperature_BS, step_keys_BS)

        decoded = Decoded(
            decoded.tokens_BSM.at[..., index].set(tokens_BS),
            decoded.logprobs_BSM.at[..., index].set(logprobs_BS),
            decoded.counts_BS + running_BS,
        )
        stopped_BS = jnp.isin(tokens_BS, jnp.array(sorted(stop_tokens), jnp.int32))
        running_BS = running_BS & ~stopped_BS & (decoded.counts_BS < batch.tokens_left_BS)
        return _LoopState(index + 1, tokens_BS, running_BS, cache, decoded)

    def goes_on(state: _LoopState) -> Array:
        return (state.step < MAX_DECODE_STEPS) & (state.running_BS.sum() >= fewest_running)

    shape = (*batch.tokens_BS.shape, MAX_DECODE_STEPS)
    nothing = Decoded(jnp.zeros(shape, jnp.int32), jnp.zeros(shape), jnp.zeros_like(batch.tokens_BS))
    start = _LoopState(jnp.int32(0), batch.tokens_BS, batch.tokens_left_BS > 0, cache, nothing)
    end = jax.lax.while_loop(goes_on, step, start)
    return end.cache, jax.tree.map(rules.replicate, end.decoded)


def _per_slot(function: Callable[..., Any]) -> Callable[..., Any]:
    return jax.vmap(jax.vmap(function))


def _pages_per_layer(mesh_context: MeshContext, decoder: Decoder, cache: Cache) -> int:
    return cache.pages // (mesh_context.data_shards * decoder.architecture.layers)
