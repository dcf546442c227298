"""Log-probabilities of packed answers. Training differentiates this very function."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from gzero_jax.engine.adapters import sharded_stack
from gzero_jax.engine.kernels.attention import attend_packed
from gzero_jax.engine.kernels.delta_rule import recur_packed
from gzero_jax.engine.mesh.context import MeshContext
from gzero_jax.engine.program import program
from gzero_jax.engine.training.head import Predictions, predict
from gzero_jax.model.decoder import Decoder
from gzero_jax.model.delta_rule.inputs import Inputs
from gzero_jax.model.layers import Mixing
from gzero_jax.model.linear import Context
from gzero_jax.model.multi_lora import AdapterMix, LoraStack
from gzero_jax.scheduling.packing import NO_TARGET, PackedBatch

_HIDDEN = ("batch", None, "residual")


def answer_logprobs(
    mesh_context: MeshContext,
    decoder: Decoder,
    lora: LoraStack,
    packed: PackedBatch,
    mix: AdapterMix | None = None,
    saved: tuple[str, ...] | None = None,
    teacher_ids_BTK: Array | None = None,
) -> Predictions:
    """The log-probabilities of the targets, and perhaps of top tokens: the teacher's, or else the model's own.

    To differentiate it, give `saved`: the names of what the backward pass keeps instead of recomputing.
    """
    packs, tokens = packed.tokens_BT.shape
    # The embedding and the head always stay split over the tensor axis: they are large, and used only once.
    ends = mesh_context.rules("packed")
    layers = dataclasses.replace(mesh_context, fully_sharded=packs > mesh_context.data_shards)
    lora = sharded_stack(layers.rules("packed"), ends, decoder.architecture, lora)
    is_seen_BT = packed.visible_until_BT > jnp.arange(tokens) + 1
    context = Context(
        layers.rules("packed"),
        lora,
        mix,
        grouped_matmul=mesh_context.grouped_matmul,
        busy_BT=is_seen_BT | (packed.targets_BT != NO_TARGET),
        precise=mesh_context.precise,
    )
    if not saved:
        context = dataclasses.replace(context, mlp_chunk=mesh_context.hardware.mlp_chunk(tokens))
    remat = None
    if saved is not None:
        context = dataclasses.replace(context, saved_dtype=mesh_context.attention_dtype)
        policy = jax.checkpoint_policies.save_only_these_names(*saved)
        # The layers of a period share one loop body, where XLA could recompute them all before it frees any.
        remat = functools.partial(jax.checkpoint, policy=policy, prevent_cse=decoder.architecture.period > 1)

    def attend(q: Array, k: Array, v: Array, cache: None, _: Array) -> tuple[Array, None]:
        return attend_packed(layers, q, k, v, packed.visible_until_BT), cache

    def recur(inputs: Inputs, taps: Array, cache: None, _: Array) -> tuple[Array, None]:
        assert decoder.architecture.delta_net
        return recur_packed(layers, decoder.architecture.delta_net, inputs, taps, packed), cache

    embedded_BTD = ends.constrain(decoder.embed(packed.tokens_BT, context), _HIDDEN)
    mixing, frozen_layers = Mixing(attend, recur), mesh_context.frozen_layers if remat else 0
    hidden_BTD, _ = decoder(
        embedded_BTD, packed.positions_BT, context, mixing, remat=remat, frozen_layers=frozen_layers
    )
    hidden_BTD = ends.constrain(hidden_BTD, _HIDDEN)
    return predict(mesh_context, decoder.head, lora, mix, hidden_BTD, packed.targets_BT, teacher_ids_BTK)


@program()
def score(
    mesh_context: MeshContext, decoder: Decoder, lora: LoraStack, adapter: ArrayLike, packed: PackedBatch
) -> Predictions:
    """Scores with the stack's `adapter`, or with the base model if that is negative."""
    index_B1 = jnp.full((len(packed.tokens_BT), 1), adapter)
    mix = AdapterMix.of(index_B1, lora, mesh_context.hardware.skips_unused_lora)
    return jax.tree.map(
        mesh_context.rules("packed").replicate, answer_logprobs(mesh_context, decoder, lora, packed, mix)
    )
