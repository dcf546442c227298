"""Log-probabilities of packed answers. Training differentiates this very function."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from gzero_jax.engine.adapters import sharded_stack
from gzero_jax.engine.attention.sharded import attend_packed
from gzero_jax.engine.mesh.context import MeshContext
from gzero_jax.engine.program import program
from gzero_jax.engine.training.packing import NO_TARGET, PackedBatch
from gzero_jax.model.decoder import Decoder
from gzero_jax.model.linear import Context
from gzero_jax.model.multi_lora import AdapterMix, LoraStack

_HIDDEN = ("batch", None, "residual")


def answer_logprobs(
    mesh_context: MeshContext,
    decoder: Decoder,
    lora: LoraStack,
    packed: PackedBatch,
    mix: AdapterMix | None = None,
    saved: tuple[str, ...] | None = None,
) -> Array:
    """log p(target) at each position, and 0 where there is none.

    To differentiate it, give `saved`: the names of what the backward pass keeps instead of recomputing.
    """
    packs, tokens = packed.tokens_BT.shape
    # The embedding and the head always stay split over the tensor axis: they are large, and used only once.
    ends = mesh_context.rules("packed")
    layers = dataclasses.replace(mesh_context, fully_sharded=packs > mesh_context.data_shards)
    lora = sharded_stack(layers.rules("packed"), ends, decoder.architecture, lora)
    context = Context(layers.rules("packed"), lora, mix)
    if not saved:
        context = dataclasses.replace(context, mlp_chunk=mesh_context.hardware.mlp_chunk(tokens))
    remat = None
    if saved is not None:
        context = dataclasses.replace(context, saved_dtype=mesh_context.attention_dtype)
        policy = jax.checkpoint_policies.save_only_these_names(*saved)
        remat = functools.partial(jax.checkpoint, policy=policy, prevent_cse=False)

    def attend(q: Array, k: Array, v: Array, cache: None, _: Array) -> tuple[Array, None]:
        return attend_packed(layers, q, k, v, packed.visible_until_BT), cache

    embedded_BTD = ends.constrain(decoder.embed(packed.tokens_BT), _HIDDEN)
    hidden_BTD, _ = decoder(embedded_BTD, packed.positions_BT, context, attend, remat=remat)
    head = functools.partial(decoder.head, context=Context(ends, lora, mix))
    return _target_logprobs(mesh_context, head, ends.constrain(hidden_BTD, _HIDDEN), packed.targets_BT)


@program()
def score(
    mesh_context: MeshContext, decoder: Decoder, lora: LoraStack, adapter: ArrayLike, packed: PackedBatch
) -> Array:
    """Scores with the stack's `adapter`, or with the base model if that is negative."""
    index_B1 = jnp.full((len(packed.tokens_BT), 1), adapter)
    mix = AdapterMix.of(index_B1, lora, mesh_context.hardware.skips_unused_lora)
    return mesh_context.rules("packed").replicate(answer_logprobs(mesh_context, decoder, lora, packed, mix))


def _target_logprobs(
    mesh_context: MeshContext, head: Callable[[Array], Array], hidden_BTD: Array, targets_BT: Array
) -> Array:
    """Applies the head to C tokens at a time, so [B, T, V] never exists, and to answer tokens only."""
    batch_size, tokens, _ = hidden_BTD.shape
    chunk = math.gcd(tokens, mesh_context.hardware.head_chunk)

    def live_chunk(hidden_BCD: Array, targets_BC: Array) -> Array:
        logits_BCV = head(hidden_BCD)
        if mesh_context.tensor == 1:
            picked_BC = jnp.take_along_axis(logits_BCV, targets_BC[..., None], axis=-1)[..., 0]
        else:  # A gather would have to collect the sharded vocabulary.
            picked_BC = jnp.where(jnp.arange(logits_BCV.shape[-1]) == targets_BC[..., None], logits_BCV, 0).sum(axis=-1)
        return jnp.where(targets_BC == NO_TARGET, 0, picked_BC - jax.nn.logsumexp(logits_BCV, axis=-1))

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def any_chunk(inputs: tuple[Array, Array]) -> Array:
        is_live = (inputs[1] != NO_TARGET).any()
        return jax.lax.cond(is_live, jax.checkpoint(live_chunk), lambda _, targets: jnp.zeros(targets.shape), *inputs)

    def in_chunks(x: Any) -> Array:
        ordered = jax.vmap(lambda values, order: values[order])(x, order_BT)
        return ordered.reshape(batch_size, -1, chunk, *x.shape[2:]).swapaxes(0, 1)

    order_BT = jnp.argsort(targets_BT == NO_TARGET, axis=1, stable=True)  # Answer tokens first.
    ordered_NBC = jax.lax.map(any_chunk, (in_chunks(hidden_BTD), in_chunks(targets_BT)))
    return jnp.take_along_axis(ordered_NBC.swapaxes(0, 1).reshape(batch_size, tokens), jnp.argsort(order_BT), axis=1)
