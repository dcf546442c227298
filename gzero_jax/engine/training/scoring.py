"""Log-probabilities of packed answers. Training differentiates this very function."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from gzero_jax.engine.attention.sharded import attend_packed
from gzero_jax.engine.mesh.context import MeshContext
from gzero_jax.engine.training.packing import NO_TARGET, PackedBatch
from gzero_jax.model.decoder import Context, Decoder
from gzero_jax.model.lora import Adapter


def answer_logprobs(
    mesh_context: MeshContext,
    decoder: Decoder,
    adapters: tuple[Adapter, ...],
    packed: PackedBatch,
    saved: tuple[str, ...] = (),
) -> Array:
    """log p(target) at each position, and 0 where there is none. A backward pass recomputes all but `saved`."""
    context = Context(mesh_context.rules("packed").constrain, adapters)

    def attend(q: Array, k: Array, v: Array, cache: None, _: Array) -> tuple[Array, None]:
        return attend_packed(mesh_context, q, k, v, packed.visible_until_BT), cache

    policy = jax.checkpoint_policies.save_only_these_names(*saved)
    remat = functools.partial(jax.checkpoint, policy=policy, prevent_cse=False)
    hidden_BTD, _ = decoder(packed.tokens_BT, packed.positions_BT, context, attend, remat=remat)
    return _target_logprobs(
        mesh_context, lambda chunk_BCD: decoder.head(chunk_BCD, context), hidden_BTD, packed.targets_BT
    )


@functools.partial(jax.jit, static_argnums=0)
def score(mesh_context: MeshContext, decoder: Decoder, adapters: tuple[Adapter, ...], packed: PackedBatch) -> Array:
    return mesh_context.rules("packed").replicate(answer_logprobs(mesh_context, decoder, adapters, packed))


def _target_logprobs(
    mesh_context: MeshContext, head: Callable[[Array], Array], hidden_BTD: Array, targets_BT: Array
) -> Array:
    """Applies the head to C tokens at a time, so [B, T, V] never exists, and to answer tokens only."""
    batch_size, tokens, _ = hidden_BTD.shape
    chunk = mesh_context.hardware.head_chunk

    def live_chunk(hidden_BCD: Array, targets_BC: Array) -> Array:
        logits_BCV = head(hidden_BCD)
        if mesh_context.mesh.shape["tensor"] == 1:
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
