"""Prefill and decoding as compiled programs. Each of them donates the cache, which is then updated in place."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from gzero_jax.engine.adapters import sharded_stack
from gzero_jax.engine.kernels import attention, delta_rule
from gzero_jax.engine.kernels.dispatch import PagedSlots
from gzero_jax.engine.mesh.context import MeshContext
from gzero_jax.engine.program import program
from gzero_jax.engine.sampling.batches import NO_STATE, NO_TOKEN, DecodeBatch, PrefillBatch
from gzero_jax.engine.sampling.cache import SamplerCache
from gzero_jax.engine.sampling.ngram import propose
from gzero_jax.engine.sampling.sample_token import sample_token
from gzero_jax.model.attention.cache import Cache
from gzero_jax.model.decoder import Decoder
from gzero_jax.model.delta_rule.inputs import Inputs
from gzero_jax.model.delta_rule.recurrent import Slots, Update
from gzero_jax.model.layers import Mixing
from gzero_jax.model.linear import Context
from gzero_jax.model.multi_lora import AdapterMix, LoraStack
from gzero_jax.scheduling.block_manager import MAX_DECODE_STEPS, MAX_NEW_TOKENS, PAGE_SIZE


class Decoded(NamedTuple):
    """Each slot's new tokens: the first `counts` of M."""

    tokens_BSM: Array
    logprobs_BSM: Array
    counts_BS: Array
    steps_BS: Array
    """The steps that those took."""
    hits_BS: Array
    """How many of them a draft had right, checked or not. So a loop is noticed at no cost."""


class _LoopState(NamedTuple):
    step: Array
    running_BS: Array
    cache: SamplerCache
    decoded: Decoded


class _Written(NamedTuple):
    """What the layers of a decode step write. Recurrent states wait until it is known which tokens are accepted."""

    kv: Cache
    updates: Update | None


@program(donate=("cache",))
def prefill(
    mesh_context: MeshContext, decoder: Decoder, lora: LoraStack, cache: SamplerCache, batch: PrefillBatch
) -> SamplerCache:
    """Stores what decoding needs of a chunk of prompts. It makes no logits: last tokens are left to `decode`."""
    pages = cache.pages_per_layer(mesh_context, decoder.architecture)
    continues_BT111 = batch.seen_BTN.any(axis=-1)[..., None, None, None]

    def attend(q: Array, k: Array, v: Array, cache: SamplerCache, layer: Array) -> tuple[Array, SamplerCache]:
        kv = attention.write_cache(mesh_context, cache.kv, k, v, batch.slot_mapping_BT + layer * pages * PAGE_SIZE)
        within_chunk = attention.attend_packed(mesh_context, q, k, v, batch.visible_until_BT)
        from_cache = attention.attend_chunk(mesh_context, q, kv, batch.pages_BN + layer * pages, batch.seen_BTN)
        return jnp.where(continues_BT111, from_cache, within_chunk), cache._replace(kv=kv)

    def recur(inputs: Inputs, taps: Array, cache: SamplerCache, layer: Array) -> tuple[Array, SamplerCache]:
        assert cache.states
        rows_BT = batch.states_BT
        is_last_BT = (batch.visible_until_BT == jnp.arange(rows_BT.shape[1]) + 1) & (rows_BT != NO_STATE)
        by_token = batch.positions_BT, rows_BT, is_last_BT
        out, states = delta_rule.recur_prefill(mesh_context, inputs, taps, cache.states, layer, *by_token)
        return out, cache._replace(states=states)

    rules = mesh_context.rules("packed")
    mix = AdapterMix.of(batch.adapter_BT, lora, mesh_context.hardware.skips_unused_lora)
    lora = sharded_stack(rules, rules, decoder.architecture, lora)
    context = Context(rules, lora, mix, grouped_matmul=mesh_context.grouped_matmul, busy_BT=batch.states_BT != NO_STATE)
    embedded_BTD = decoder.embed(batch.tokens_BT, context)
    return decoder(embedded_BTD, batch.positions_BT, context, Mixing(attend, recur), cache)[1]


@program(static=("stop_tokens", "draft_tokens"), donate=("cache",))
def decode(
    mesh_context: MeshContext,
    stop_tokens: frozenset[int],
    draft_tokens: int,
    decoder: Decoder,
    lora: LoraStack,
    cache: SamplerCache,
    batch: DecodeBatch,
    fewest_running: Array,
) -> tuple[SamplerCache, Decoded]:
    """Takes up to `MAX_DECODE_STEPS` steps. It returns early once fewer than `fewest_running` sequences run.

    A draft's slot reads its token at the position that it would have, on the sequence's own pages. The random numbers
    follow the position, so for as long as the drafts equal the draws, those slots draw what plain decoding would,
    at any temperature. An attention kernel need not know of drafts, but one that does reads those pages once.
    """
    rules, hardware = mesh_context.rules("decode"), mesh_context.hardware
    mix = AdapterMix.of(batch.adapter_BS, lora, hardware.skips_unused_lora)
    context = Context(
        rules, lora, mix, weights_first=hardware.platform == "cpu", grouped_matmul=mesh_context.grouped_matmul
    )
    pages = cache.pages_per_layer(mesh_context, decoder.architecture)
    keys_BS = jax.random.wrap_key_data(batch.keys_BS2, impl="threefry2x32")
    sample = _per_slot(functools.partial(sample_token, replicate=rules.replicate))
    shards, slots, window = batch.history_BSW.shape
    depths_D = jnp.arange(1 + draft_tokens)
    own_slots_BSD = (jnp.arange(slots) - batch.depth_BS)[..., None] + depths_D

    def draw(tokens_BS: Array, positions_BS: Array, busy_BS: Array, cache: SamplerCache) -> tuple[Any, _Written]:
        page_BS = _pick(batch.pages_BSN, positions_BS // PAGE_SIZE)
        # An idle slot writes to the spare page 0, and attends to nothing.
        slot_mapping_BS = busy_BS * (page_BS * PAGE_SIZE + positions_BS % PAGE_SIZE)
        seen = PagedSlots(batch.pages_BSN, *(busy_BS * x for x in (positions_BS + 1, batch.shared_BS, batch.depth_BS)))

        def attend(q: Array, k: Array, v: Array, written: _Written, layer: Array) -> tuple[Array, _Written]:
            kv = attention.write_cache(mesh_context, written.kv, k, v, slot_mapping_BS + layer * pages * PAGE_SIZE)
            attn_out = attention.attend_paged(
                mesh_context, q, kv, seen._replace(pages_SN=seen.pages_SN + layer * pages)
            )
            return attn_out, written._replace(kv=kv)

        def recur(inputs: Inputs, taps: Array, written: _Written, layer: Array) -> tuple[Array, _Written]:
            assert cache.states and written.updates
            by_slot = Slots(batch.states_BS, positions_BS, seen.depth_S)
            out, updates = delta_rule.recur_decode(
                mesh_context, inputs, taps, cache.states, layer, by_slot, written.updates
            )
            return out, written._replace(updates=updates)

        written = _Written(cache.kv, cache.states and delta_rule.empty_updates(cache.states, shards, slots))
        embedded_BSD = decoder.embed(busy_BS * tokens_BS, context)
        hidden_BSD, written = decoder(
            embedded_BSD, positions_BS, dataclasses.replace(context, busy_BT=busy_BS), Mixing(attend, recur), written
        )
        step_keys_BS = _per_slot(jax.random.fold_in)(keys_BS, positions_BS)
        return sample(decoder.head(hidden_BSD, context), batch.temperature_BS, step_keys_BS), written

    def step(state: _LoopState) -> _LoopState:
        index, running_BS, cache, decoded = state
        history_BSH = jnp.concatenate([batch.history_BSW, decoded.tokens_BSM], axis=-1)
        length_BS = window + decoded.counts_BS
        guesses_BSD, worth_BS = _per_slot(functools.partial(propose, count=len(depths_D)))(history_BSH, length_BS)
        left_BS = batch.tokens_left_BS - decoded.counts_BS
        busy_slots_BS = running_BS * jnp.minimum(1 + jnp.minimum(worth_BS, batch.drafts_BS), left_BS)

        last_BS = _pick(history_BSH, length_BS - 1)
        tokens_BS = jnp.where(batch.depth_BS > 0, _pick(guesses_BSD, batch.depth_BS - 1), last_BS)
        positions_BS = batch.positions_BS + decoded.counts_BS + batch.depth_BS
        drawn, (kv, updates) = draw(tokens_BS, positions_BS, batch.depth_BS < busy_slots_BS, cache)

        # All slots of a sequence see all of its draws, and so keep the same state.
        drawn_BSD, logprobs_BSD = (jax.vmap(functools.partial(jnp.take, mode="clip"))(x, own_slots_BSD) for x in drawn)
        stops_BSD = jnp.isin(drawn_BSD, jnp.array(sorted(stop_tokens), jnp.int32))
        hits_BSD = drawn_BSD == guesses_BSD
        new_BS = jnp.minimum(busy_slots_BS, 1 + jnp.where(hits_BSD & ~stops_BSD, draft_tokens, depths_D).min(axis=-1))
        kept_BSD = depths_D < new_BS[..., None]
        states = cache.states
        if states and updates:
            states = delta_rule.commit(mesh_context, states, updates, batch.states_BS, batch.depth_BS < new_BS)
        decoded = Decoded(
            _append(decoded.tokens_BSM, drawn_BSD, decoded.counts_BS),
            _append(decoded.logprobs_BSM, logprobs_BSD, decoded.counts_BS),
            decoded.counts_BS + new_BS,
            decoded.steps_BS + running_BS,
            decoded.hits_BS + (hits_BSD & kept_BSD).sum(axis=-1),
        )
        running_BS &= ~(stops_BSD & kept_BSD).any(axis=-1) & (new_BS < left_BS)
        return _LoopState(index + 1, running_BS, SamplerCache(kv, states), decoded)

    def goes_on(state: _LoopState) -> Array:
        sequences = (state.running_BS & (batch.depth_BS == 0)).sum()
        has_room = state.decoded.counts_BS.max() < MAX_NEW_TOKENS
        return (state.step < MAX_DECODE_STEPS) & (sequences >= fewest_running) & has_room

    shape = shards, slots, MAX_NEW_TOKENS + len(depths_D)
    nothing = Decoded(jnp.full(shape, NO_TOKEN, jnp.int32), jnp.zeros(shape), *[jnp.zeros_like(batch.depth_BS)] * 3)
    end = jax.lax.while_loop(goes_on, step, _LoopState(jnp.int32(0), batch.tokens_left_BS > 0, cache, nothing))
    return end.cache, jax.tree.map(rules.replicate, end.decoded)


def _append(values_BSM: Array, new_BSD: Array, counts_BS: Array) -> Array:
    """Writes all D after each slot's first `counts` values. The next step overwrites those that are not kept."""
    return _per_slot(functools.partial(jax.lax.dynamic_update_slice_in_dim, axis=0))(values_BSM, new_BSD, counts_BS)


def _pick(values_BSN: Array, index_BS: Array) -> Array:
    return jnp.take_along_axis(values_BSN, index_BS[..., None], axis=-1, mode="clip")[..., 0]


def _per_slot(function: Callable[..., Any]) -> Callable[..., Any]:
    return jax.vmap(jax.vmap(function))
