"""The head of scoring and training. It takes C answer tokens at a time, so logits of [B, T, V] never exist."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from gzero_jax.engine.mesh.context import MeshContext
from gzero_jax.model.linear import Context, Linear
from gzero_jax.model.multi_lora import AdapterMix, LoraStack
from gzero_jax.pretrained.architecture import HEAD
from gzero_jax.scheduling.packing import NO_TARGET


class _Frozen(NamedTuple):
    """The inputs that get no gradient. N counts chunks."""

    head: Linear
    mix: AdapterMix | None
    targets_NBC: Array

    @property
    def live_chunks(self) -> Array:
        return (self.targets_NBC != NO_TARGET).any(axis=(1, 2)).sum()


def target_logprobs(
    mesh_context: MeshContext,
    head: Linear,
    lora: LoraStack,
    mix: AdapterMix | None,
    hidden_BTD: Array,
    targets_BT: Array,
) -> Array:
    """log p(target) at each position, and 0 where there is none."""
    batch_size, tokens, _ = hidden_BTD.shape
    chunk = math.gcd(tokens, mesh_context.hardware.head_chunk)
    order_BT = jnp.argsort(targets_BT == NO_TARGET, axis=1, stable=True)  # Answer tokens first.

    def in_chunks(x: Array) -> Array:
        ordered = jax.vmap(lambda values, order: values[order])(x, order_BT)
        return ordered.reshape(batch_size, -1, chunk, *x.shape[2:]).swapaxes(0, 1)

    own_lora = {HEAD: lora[HEAD]} if HEAD in lora else {}
    frozen = _Frozen(head, mix, in_chunks(targets_BT))
    ordered_NBC = _live_chunks(mesh_context, frozen, own_lora, in_chunks(hidden_BTD))
    return jnp.take_along_axis(ordered_NBC.swapaxes(0, 1).reshape(batch_size, tokens), jnp.argsort(order_BT), axis=1)


def _one_chunk(mesh_context: MeshContext, frozen: _Frozen, index: Array, lora: LoraStack, hidden_BCD: Array) -> Array:
    targets_BC = frozen.targets_NBC[index]
    logits_BCV = frozen.head(hidden_BCD, Context(mesh_context.rules("packed"), lora, frozen.mix))
    if mesh_context.tensor == 1:
        picked_BC = jnp.take_along_axis(logits_BCV, targets_BC[..., None], axis=-1)[..., 0]
    else:  # A gather would have to collect the sharded vocabulary.
        picked_BC = jnp.where(jnp.arange(logits_BCV.shape[-1]) == targets_BC[..., None], logits_BCV, 0).sum(axis=-1)
    return jnp.where(targets_BC == NO_TARGET, 0, picked_BC - jax.nn.logsumexp(logits_BCV, axis=-1))


# Autodiff cannot reverse a loop of unknown length, and through a branch it would copy the head for every chunk.
@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _live_chunks(mesh_context: MeshContext, frozen: _Frozen, lora: LoraStack, hidden_NBCD: Array) -> Array:
    def add_chunk(index: Array, logprobs_NBC: Array) -> Array:
        return logprobs_NBC.at[index].set(_one_chunk(mesh_context, frozen, index, lora, hidden_NBCD[index]))

    return jax.lax.fori_loop(0, frozen.live_chunks, add_chunk, jnp.zeros(frozen.targets_NBC.shape))


def _forward(mesh_context: MeshContext, *inputs: Any) -> tuple[Array, tuple[Any, ...]]:
    return _live_chunks(mesh_context, *inputs), inputs


def _backward(mesh_context: MeshContext, inputs: tuple[Any, ...], dlogprobs_NBC: Array) -> tuple[Any, ...]:
    frozen, lora, hidden_NBCD = inputs

    def add_chunk(index: Array, gradients: tuple[LoraStack, Array]) -> tuple[LoraStack, Array]:
        _, pull_back = jax.vjp(functools.partial(_one_chunk, mesh_context, frozen, index), lora, hidden_NBCD[index])
        dlora, dhidden_BCD = pull_back(dlogprobs_NBC[index])
        return jax.tree.map(jnp.add, gradients[0], dlora), gradients[1].at[index].set(dhidden_BCD)

    return None, *jax.lax.fori_loop(0, frozen.live_chunks, add_chunk, jax.tree.map(jnp.zeros_like, (lora, hidden_NBCD)))


_live_chunks.defvjp(_forward, _backward)
