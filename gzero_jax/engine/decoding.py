"""The sampler's compiled programs. The cache is their only state on the device, and each of them donates it."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from gzero_jax.engine import attention
from gzero_jax.engine.draw import draw
from gzero_jax.engine.kernels import as_cached
from gzero_jax.engine.layout import Target
from gzero_jax.engine.scheduler import MAX_STEPS, PAGE, Prefill, Slots
from gzero_jax.engine.sharding import kv_copies
from gzero_jax.model.decoder import Context, Decoder
from gzero_jax.model.lora import Adapter
from gzero_jax.model.paged_attention import Cache
from gzero_jax.pretrained.architecture import Architecture


class Decoded(NamedTuple):
    """Each slot's new tokens: the first `counts` of M."""

    tokens_RSM: Array
    logprobs_RSM: Array
    counts_RS: Array


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def empty_cache(target: Target, architecture: Architecture, pages: int) -> Cache:
    heads = architecture.kv_heads * kv_copies(architecture.kv_heads, target.mesh.shape["tensor"])
    shape = (heads, target.lanes * architecture.layers * pages, PAGE, architecture.head_dim)
    zeros = as_cached(target.hardware, jnp.zeros(shape, target.attention_dtype))
    zeros = target.rules("weights").constrain(zeros, attention.CACHE_AXES)
    return Cache(zeros, zeros)


@functools.partial(jax.jit, static_argnums=0, donate_argnames="cache")
def prefill(target: Target, decoder: Decoder, adapters: tuple[Adapter, ...], cache: Cache, batch: Prefill) -> Cache:
    """Stores the keys and values of packed prompts. Their last tokens are left to `decode`, so no logits are made."""
    cells = _pages_per_layer(target, decoder, cache) * PAGE

    def attend(q: Array, k: Array, v: Array, cache: Cache, layer: Array) -> tuple[Array, Cache]:
        cache = attention.write_cache(target, cache, k, v, batch.cells_RT + layer * cells)
        return attention.attend_packed(target, q, k, v, batch.reach_RT), cache

    context = Context(target.rules("packed").constrain, adapters, batch.adapter_RT)
    return decoder(batch.tokens_RT, batch.positions_RT, context, attend, cache)[1]


copy_page = jax.jit(attention.copy_page, static_argnames=("target", "layers"), donate_argnames="cache")


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnames="cache")
def decode(
    target: Target,
    stop_tokens: frozenset[int],
    decoder: Decoder,
    adapters: tuple[Adapter, ...],
    cache: Cache,
    slots: Slots,
    fewest_running: Array,
) -> tuple[Cache, Decoded]:
    """Decodes up to `MAX_STEPS` tokens per slot, and returns early once fewer than `fewest_running` slots run."""
    context = Context(target.rules("decode").constrain, adapters, slots.adapter_RS, target.hardware.decode_matmul)
    pages = _pages_per_layer(target, decoder, cache)
    keys_RS = jax.random.wrap_key_data(slots.keys_RS2, impl="threefry2x32")
    per_slot = lambda function: jax.vmap(jax.vmap(function))  # noqa: E731

    def step(state: tuple[Array, Array, Array, Cache, Decoded]) -> tuple[Array, Array, Array, Cache, Decoded]:
        index, tokens_RS, running_RS, cache, decoded = state
        positions_RS = slots.positions_RS + decoded.counts_RS
        page_RS = jnp.take_along_axis(slots.pages_RSN, positions_RS[..., None] // PAGE, axis=-1, mode="clip")[..., 0]
        # A slot that has stopped writes to the spare page 0, and attends to nothing.
        cells_RS = running_RS * (page_RS * PAGE + positions_RS % PAGE)
        lengths_RS, shared_RS = running_RS * (positions_RS + 1), running_RS * slots.shared_RS

        def attend(q: Array, k: Array, v: Array, cache: Cache, layer: Array) -> tuple[Array, Cache]:
            cache = attention.write_cache(target, cache, k, v, cells_RS + layer * pages * PAGE)
            pages_RSN = slots.pages_RSN + layer * pages
            return attention.attend_paged(target, q, cache, pages_RSN, lengths_RS, shared_RS), cache

        hidden_RSD, cache = decoder(tokens_RS, positions_RS, context, attend, cache)
        step_keys_RS = per_slot(jax.random.fold_in)(keys_RS, positions_RS)
        tokens_RS, logprobs_RS = per_slot(draw)(decoder.head(hidden_RSD, context), slots.temperature_RS, step_keys_RS)

        decoded = Decoded(
            decoded.tokens_RSM.at[..., index].set(tokens_RS),
            decoded.logprobs_RSM.at[..., index].set(logprobs_RS),
            decoded.counts_RS + running_RS,
        )
        stopped_RS = jnp.isin(tokens_RS, jnp.array(sorted(stop_tokens), jnp.int32))
        return index + 1, tokens_RS, running_RS & ~stopped_RS & (decoded.counts_RS < slots.budget_RS), cache, decoded

    shape = (*slots.tokens_RS.shape, MAX_STEPS)
    nothing = Decoded(jnp.zeros(shape, jnp.int32), jnp.zeros(shape), jnp.zeros_like(slots.tokens_RS))
    *_, cache, decoded = jax.lax.while_loop(
        lambda state: (state[0] < MAX_STEPS) & (state[2].sum() >= fewest_running),
        step,
        (jnp.int32(0), slots.tokens_RS, slots.budget_RS > 0, cache, nothing),
    )
    return cache, jax.tree.map(target.rules("decode").replicate, decoded)


def _pages_per_layer(target: Target, decoder: Decoder, cache: Cache) -> int:
    return cache.keys.shape[1] // (target.lanes * decoder.architecture.layers)
