"""The delta rule on the mesh. Each device works within its own data shard and key heads."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from gzero_jax.engine.mesh.context import MeshContext
from gzero_jax.model.delta_rule import recurrent
from gzero_jax.model.delta_rule.chunked import chunked_delta_rule
from gzero_jax.model.delta_rule.inputs import Inputs, State
from gzero_jax.model.delta_rule.recurrent import Slots, Update
from gzero_jax.pretrained.architecture import DeltaNetShape
from gzero_jax.scheduling.packing import PackedBatch, Unfolding

STATE_AXES = ("shards", None, "heads")
"""Those of the cache's states, [shards × R, L, K, …], and of a layer's inputs, [B, T, K, …]."""
_UPDATES = ("shards", None, None, "heads")
_TAPS = ("heads",)
_PER_SHARD = ("shards",)


def empty_states(net: DeltaNetShape, *leading: int) -> State:
    heads, group = net.key_heads, net.value_heads // net.key_heads
    matrix = *leading, heads, group, net.key_dim, net.value_dim
    return State(jnp.zeros(matrix), jnp.zeros((*leading, heads, net.conv_width - 1, sum(net.qkv_widths) // heads)))


def empty_updates(states: State, shards: int, slots: int) -> Update:
    """Room for one decode step's updates, as [B, S, L, …]."""
    _, layers, heads, group, key_dim, value_dim = states.matrix_KGHV.shape
    shapes = (group,), (key_dim,), (group, value_dim), states.recent_KWC.shape[-1:]
    return Update(*(jnp.zeros((shards, slots, layers, heads, *shape)) for shape in shapes))


def recur_packed(
    mesh_context: MeshContext, net: DeltaNetShape, inputs: Inputs, taps_KCW: Array, packed: PackedBatch
) -> Array:
    """For a pack. Only the recurrence repeats the tokens that its sequences share."""

    def local(inputs: Inputs, taps_KCW: Array, positions_BT: Array, unfolding: Unfolding) -> Array:
        in_pack_U, in_sequences_T = _own(unfolding)
        unfolded, positions_U = jax.tree.map(lambda x: x[0, in_pack_U], (inputs, positions_BT))
        nothing = jax.tree.map(lambda x: x[: len(taps_KCW)], empty_states(net))
        return chunked_delta_rule(unfolded, taps_KCW, positions_U, nothing)[0][None, in_sequences_T]

    axes = [STATE_AXES, _TAPS, _PER_SHARD, _PER_SHARD]
    return _per_device(mesh_context, net.key_heads, local, axes, [STATE_AXES])(
        inputs, taps_KCW, packed.positions_BT, packed.unfolding
    )


def recur_prefill(
    mesh_context: MeshContext,
    inputs: Inputs,
    taps_KCW: Array,
    states: State,
    layer: Array,
    positions_BT: Array,
    rows_BT: Array,
    is_last_BT: Array,
) -> tuple[Array, State]:
    """For a chunk of prompts. The first goes on from its row's state, and each stores its last one."""

    def local(inputs: Inputs, taps_KCW: Array, states: State, layer: Array, *by_token: Array) -> tuple[Array, State]:
        positions_T, rows_T, is_last_T = _own(by_token)
        first = jax.tree.map(lambda x: x[rows_T[0], layer], states)
        out_TKGV, history = chunked_delta_rule(_own(inputs), taps_KCW, positions_T, first)
        last_tokens = jnp.argsort(~is_last_T, stable=True)

        def store(index: Array, states: State) -> State:
            return recurrent.put(states, history.state_after(last_tokens[index]), rows_T[last_tokens[index]], layer)

        return out_TKGV[None], jax.lax.fori_loop(0, is_last_T.sum(), store, states)

    axes = [STATE_AXES, _TAPS, STATE_AXES, (), *[_PER_SHARD] * 3]
    return _per_device(mesh_context, len(taps_KCW), local, axes, [STATE_AXES] * 2)(
        inputs, taps_KCW, states, layer, positions_BT, rows_BT, is_last_BT
    )


def recur_decode(
    mesh_context: MeshContext,
    inputs: Inputs,
    taps_KCW: Array,
    states: State,
    layer: Array,
    slots: Slots,
    updates: Update,
) -> tuple[Array, Update]:
    """For one token in each slot. It leaves the states as they are, and adds this layer's to the `updates`."""

    def local(
        inputs: Inputs, taps_KCW: Array, states: State, layer: Array, slots: Slots, updates: Update
    ) -> tuple[Array, Update]:
        out_SKGV, own = recurrent.recurrent_delta_rule(_own(inputs), taps_KCW, _own(slots), states, layer)
        add = jax.lax.dynamic_update_index_in_dim
        return out_SKGV[None], jax.tree.map(lambda whole, x: add(whole, x[None], layer, 2), updates, own)

    axes = [STATE_AXES, _TAPS, STATE_AXES, (), _PER_SHARD, _UPDATES]
    return _per_device(mesh_context, len(taps_KCW), local, axes, [STATE_AXES, _UPDATES])(
        inputs, taps_KCW, states, layer, slots, updates
    )


def commit(mesh_context: MeshContext, states: State, updates: Update, rows_BS: Array, accepted_BS: Array) -> State:
    def local(states: State, *by_slot: Any) -> State:
        return recurrent.commit(states, *_own(by_slot))

    axes = [STATE_AXES, _UPDATES, _PER_SHARD, _PER_SHARD]
    return _per_device(mesh_context, states.matrix_KGHV.shape[2], local, axes, [STATE_AXES])(
        states, updates, rows_BS, accepted_BS
    )


def copy_state(mesh_context: MeshContext, states: State, sources_B: Array, targets_B: Array) -> State:
    def local(states: State, source: Array, target: Array) -> State:
        return recurrent.put(states, jax.tree.map(lambda x: x[source[0]], states), target[0])

    return _per_device(
        mesh_context, states.matrix_KGHV.shape[2], local, [STATE_AXES, _PER_SHARD, _PER_SHARD], [STATE_AXES]
    )(states, sources_B, targets_B)


def _own(arrays: Any) -> Any:
    """A device's arrays without the axis of the data shards."""
    return jax.tree.map(lambda x: x[0], arrays)


def _per_device(
    mesh_context: MeshContext, key_heads: int, local: Callable[..., Any], inputs: list[Any], outputs: list[Any]
) -> Callable[..., Any]:
    """Where the tensor axis does not divide the key heads, each of its devices computes them all."""
    whole = "heads" if key_heads % mesh_context.tensor else ""
    inputs, outputs = (
        [tuple(None if axis == whole else axis for axis in axes) for axes in each] for each in (inputs, outputs)
    )
    return mesh_context.per_device(local, inputs, *outputs)
