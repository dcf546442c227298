"""The head of scoring and training. It takes C answer tokens at a time, so logits of [B, T, V] never exist.

Arrays here also have K top tokens.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from gzero_jax.engine.mesh.context import MeshContext
from gzero_jax.engine.sampling.sample_token import top_tokens
from gzero_jax.model.linear import Context, Linear
from gzero_jax.model.multi_lora import AdapterMix, LoraStack
from gzero_jax.policy import TOP_TOKENS
from gzero_jax.pretrained.architecture import HEAD
from gzero_jax.scheduling.packing import NO_TARGET


class Predictions(NamedTuple):
    """Log-probabilities at each position. Only a run that distils has those of top tokens."""

    own_BT: Array
    """That of the target, and 0 where there is none."""
    top_ids_BTK: Array | None = None
    """The model's own likeliest tokens, unless it was asked about a teacher's."""
    top_BTK: Array | None = None


class _Frozen(NamedTuple):
    """The inputs that get no gradient. N counts chunks."""

    head: Linear
    mix: AdapterMix | None
    targets_NBC: Array
    teacher_ids_NBCK: Array | None

    @property
    def live_chunks(self) -> Array:
        return (self.targets_NBC != NO_TARGET).any(axis=(1, 2)).sum()


def predict(
    mesh_context: MeshContext,
    head: Linear,
    lora: LoraStack,
    mix: AdapterMix | None,
    hidden_BTD: Array,
    targets_BT: Array,
    teacher_ids_BTK: Array | None,
) -> Predictions:
    batch_size, tokens, _ = hidden_BTD.shape
    chunk = math.gcd(tokens, mesh_context.hardware.head_chunk)
    order_BT = jnp.argsort(targets_BT == NO_TARGET, axis=1, stable=True)  # Answer tokens first.

    def in_chunks(x: Array) -> Array:
        ordered = jax.vmap(lambda values, order: values[order])(x, order_BT)
        return ordered.reshape(batch_size, -1, chunk, *x.shape[2:]).swapaxes(0, 1)

    def as_packed(x: Array) -> Array:
        ordered = x.swapaxes(0, 1).reshape(batch_size, tokens, *x.shape[3:])
        return jnp.take_along_axis(ordered, jnp.expand_dims(jnp.argsort(order_BT), range(2, ordered.ndim)), axis=1)

    own_lora = {HEAD: lora[HEAD]} if HEAD in lora else {}
    frozen = _Frozen(head, mix, *jax.tree.map(in_chunks, (targets_BT, teacher_ids_BTK)))
    return jax.tree.map(as_packed, _live_chunks(mesh_context, frozen, own_lora, in_chunks(hidden_BTD)))


def _one_chunk(
    mesh_context: MeshContext, frozen: _Frozen, index: Array, lora: LoraStack, hidden_BCD: Array
) -> Predictions:
    targets_BC = frozen.targets_NBC[index]
    logits_BCV = frozen.head(hidden_BCD, Context(mesh_context.rules("packed"), lora, frozen.mix))
    if mesh_context.tensor == 1:
        picked_BC = jnp.take_along_axis(logits_BCV, targets_BC[..., None], axis=-1)[..., 0]
    else:  # A masked sum leaves the vocabulary sharded.
        picked_BC = jnp.where(jnp.arange(logits_BCV.shape[-1]) == targets_BC[..., None], logits_BCV, 0).sum(axis=-1)
    no_target_BC = targets_BC == NO_TARGET
    normaliser_BC = jax.nn.logsumexp(logits_BCV, axis=-1)
    own_BC = jnp.where(no_target_BC, 0, picked_BC - normaliser_BC)

    def logprobs_of(ids_BCK: Array) -> Array:
        """Each device picks from its own part of the vocabulary, and only the picks are added up."""
        return jnp.take_along_axis(logits_BCV, ids_BCK, axis=-1) - normaliser_BC[..., None]

    if frozen.teacher_ids_NBCK is not None:
        return Predictions(own_BC, top_BTK=logprobs_of(frozen.teacher_ids_NBCK[index]))
    if mesh_context.distills:
        ids_BCK = jax.vmap(jax.vmap(functools.partial(top_tokens, count=TOP_TOKENS)))(logits_BCV)
        return Predictions(own_BC, ids_BCK, logprobs_of(ids_BCK))
    return Predictions(own_BC)


# Autodiff cannot reverse a loop of unknown length, and through a branch it would copy the head for every chunk.
@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _live_chunks(mesh_context: MeshContext, frozen: _Frozen, lora: LoraStack, hidden_NBCD: Array) -> Predictions:
    def chunk_at(index: Array) -> Predictions:
        return _one_chunk(mesh_context, frozen, index, lora, hidden_NBCD[index])

    def add_chunk(index: Array, chunks: Predictions) -> Predictions:
        return jax.tree.map(lambda whole, one: whole.at[index].set(one), chunks, chunk_at(index))

    count, one = frozen.live_chunks, jax.eval_shape(chunk_at, 0)
    empty = jax.tree.map(lambda x: jnp.zeros((len(hidden_NBCD), *x.shape), x.dtype), one)
    return jax.lax.fori_loop(0, count, add_chunk, empty)


def _forward(mesh_context: MeshContext, *inputs: Any) -> tuple[Predictions, tuple[Any, ...]]:
    return _live_chunks(mesh_context, *inputs), inputs


def _backward(mesh_context: MeshContext, inputs: tuple[Any, ...], dchunks: Predictions) -> tuple[Any, ...]:
    frozen, lora, hidden_NBCD = inputs

    def add_chunk(index: Array, gradients: tuple[LoraStack, Array]) -> tuple[LoraStack, Array]:
        _, pull_back = jax.vjp(functools.partial(_one_chunk, mesh_context, frozen, index), lora, hidden_NBCD[index])
        dlora, dhidden_BCD = pull_back(jax.tree.map(lambda x: x[index], dchunks))
        return jax.tree.map(jnp.add, gradients[0], dlora), gradients[1].at[index].set(dhidden_BCD)

    return None, *jax.lax.fori_loop(0, frozen.live_chunks, add_chunk, jax.tree.map(jnp.zeros_like, (lora, hidden_NBCD)))


_live_chunks.defvjp(_forward, _backward)
