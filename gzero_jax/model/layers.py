"""A layer: a token mixer, which is attention or Gated DeltaNet, and then an MLP, routed experts or both.

Each module holds its weights for several layers, stacked on a leading axis. `lax.scan` hands `__call__` one of them.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import DTypeLike

from gzero_jax.model.delta_rule.inputs import Inputs
from gzero_jax.model.experts import Experts
from gzero_jax.model.linear import Context, Linear
from gzero_jax.model.matmul import contract
from gzero_jax.model.parameters import Parameter, Source
from gzero_jax.model.projections import Projection, place_among, projection_name
from gzero_jax.pretrained.architecture import SHARED_GATE, Architecture


class Mixing(NamedTuple):
    """How tokens reach each other in one forward pass. Both functions count only the layers of their own kind."""

    attend: Callable[[Array, Array, Array, Any, Array], tuple[Array, Any]]
    """(q_BTKGH, k_BTKH, v_BTKH, cache, layer) -> (attn_out_BTKGH, cache). The queries come scaled."""
    recur: Callable[[Inputs, Array, Any, Array], tuple[Array, Any]]
    """(inputs, taps_KCW, cache, layer) -> (out_BTKGV, cache), in the terms of `model.delta_rule`."""


class Surroundings(NamedTuple):
    """What a layer takes from the forward pass, besides tokens, weights and the cache."""

    context: Context
    mixing: Mixing
    cos_sin: tuple[Array, Array]
    experts: Experts | None
    repeat: Array
    """How many periods lie below the layer, which is its place in its stack."""


class RMSNorm(nnx.Module):
    def __init__(self, weight: Any, eps: float, offset: int) -> None:
        self.weight = nnx.Param(weight)
        self.eps = eps
        self.offset = offset

    def __call__(self, x: Array) -> Array:
        scale = self.weight[...].astype(jnp.float32) + self.offset
        return x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + self.eps) * scale


@dataclass(frozen=True)
class Builder:
    """Makes the modules of one stack of layers."""

    architecture: Architecture
    layers: range
    projections: dict[str, Projection]
    dtype: DTypeLike
    source: Source

    def linear(self, kind: str) -> Linear:
        projection = self.projections[projection_name(self.layers[0], kind)]
        parameter = functools.partial(Parameter.fused, self.architecture, projection)
        bias = self.source(parameter("bias")) if projection.matrices[0] in self.architecture.biased else None
        return Linear(projection, self.dtype, self.source(parameter("weight")), bias)

    def small(self, name: str) -> Any:
        return self.source(Parameter.small(self.architecture, self.layers, name))

    def norm(self, name: str) -> RMSNorm:
        return RMSNorm(self.small(f"{name}.weight"), self.architecture.norm_eps, self.architecture.norm_offset)


class Attention(nnx.Module):
    def __init__(self, build: Builder) -> None:
        architecture = build.architecture
        self.kv_heads = architecture.kv_heads
        self.head_dim = architecture.head_dim
        self.gated = architecture.gated_attention
        self.place = place_among(architecture.attention_layers, build.layers)
        self.has_rope = tuple(layer not in architecture.layers_without_rope for layer in build.layers)
        self.qkv, self.o = map(build.linear, ("qkv_proj", "o_proj"))
        self.q_norm = nnx.data(build.norm("self_attn.q_norm") if architecture.qk_norm else None)
        self.k_norm = nnx.data(build.norm("self_attn.k_norm") if architecture.qk_norm else None)

    def __call__(self, x_BTD: Array, cache: Any, around: Surroundings) -> tuple[Array, Any]:
        batch_size, tokens, _ = x_BTD.shape
        qkv = self.qkv.projection.split(self.qkv(x_BTD, around.context))
        q_BTNH, k_BTKH, v_BTKH = (x.reshape(batch_size, tokens, -1, self.head_dim) for x in qkv)
        if self.gated:
            q_BTNH, gate_BTNH = jnp.split(q_BTNH.reshape(batch_size, tokens, -1, 2 * self.head_dim), 2, axis=-1)
        if self.q_norm is not None and self.k_norm is not None:
            q_BTNH = self.q_norm(q_BTNH)
            k_BTKH = self.k_norm(k_BTKH)
        cos, sin = around.cos_sin
        if not all(self.has_rope):  # A turn by no angle, so that such a layer needs no stack of its own.
            has_rope = jnp.array(self.has_rope)[around.repeat]
            cos, sin = jnp.where(has_rope, cos, 1), jnp.where(has_rope, sin, 0)
        q_BTKGH = _rotate(q_BTNH, cos, sin).reshape(batch_size, tokens, self.kv_heads, -1, self.head_dim)
        attn_out_BTKGH, cache = around.mixing.attend(
            q_BTKGH * self.head_dim**-0.5, _rotate(k_BTKH, cos, sin), v_BTKH, cache, _at(self.place, around)
        )
        if self.gated:
            attn_out_BTKGH *= jax.nn.sigmoid(gate_BTNH).reshape(attn_out_BTKGH.shape)
        return self.o(attn_out_BTKGH.reshape(batch_size, tokens, -1), around.context), cache


class GatedDeltaNet(nnx.Module):
    def __init__(self, build: Builder) -> None:
        architecture = build.architecture
        assert architecture.delta_net
        self.shape = architecture.delta_net
        self.place = place_among(architecture.recurrent_layers, build.layers)
        self.in_proj, self.out_proj = map(build.linear, ("in_proj", "out_proj"))
        self.taps = nnx.Param(build.small("linear_attn.conv1d.weight"))
        self.log_rate = nnx.Param(build.small("linear_attn.A_log"))
        self.step_bias = nnx.Param(build.small("linear_attn.dt_bias"))
        self.norm = RMSNorm(build.small("linear_attn.norm.weight"), architecture.norm_eps, offset=0)

    def __call__(self, x_BTD: Array, cache: Any, around: Surroundings) -> tuple[Array, Any]:
        key_heads, (queries, keys, _) = self.shape.key_heads, self.shape.qkv_widths

        def by_key_head(x: Array) -> Array:
            return x.reshape(*x.shape[:-1], key_heads, -1)

        *qkv, gate_BTV, beta_BTG, step_BTG = self.in_proj.projection.split(self.in_proj(x_BTD, around.context))
        log_decay_BTG = -jnp.exp(self.log_rate[...]) * jax.nn.softplus(step_BTG + self.step_bias[...])
        channels_BTKC = jnp.concatenate([by_key_head(x) for x in qkv], axis=-1)
        inputs = Inputs(channels_BTKC, by_key_head(log_decay_BTG), by_key_head(jax.nn.sigmoid(beta_BTG)))
        taps = jnp.split(self.taps[...][:, 0], [queries, queries + keys])
        taps_KCW = jnp.concatenate([x.reshape(key_heads, -1, self.shape.conv_width) for x in taps], axis=1)
        out_BTKGV, cache = around.mixing.recur(inputs, taps_KCW, cache, _at(self.place, around))
        gated_BTV = self.norm(out_BTKGV).reshape(gate_BTV.shape) * jax.nn.silu(gate_BTV)
        return self.out_proj(gated_BTV, around.context), cache


class Mlp(nnx.Module):
    def __init__(self, build: Builder) -> None:
        self.gate_up, self.down = map(build.linear, ("gate_up_proj", "down_proj"))

    def __call__(self, x_BTD: Array, around: Surroundings) -> Array:
        gate_BTF, up_BTF = self.gate_up.projection.split(self.gate_up(x_BTD, around.context))
        return self.down(jax.nn.silu(gate_BTF) * up_BTF, around.context)


class SparseMlp(nnx.Module):
    """Routed experts, and perhaps a shared one. The decoder holds the routed ones, so that no scan copies them."""

    def __init__(self, build: Builder) -> None:
        has_shared = build.architecture.experts and build.architecture.experts.has_shared
        self.place = place_among(build.architecture.sparse_layers, build.layers)
        self.first_layer = build.layers[0]
        self.shared = nnx.data(Mlp(build) if has_shared else None)
        self.shared_gate = nnx.data(nnx.Param(build.small("mlp.shared_expert_gate.weight")) if has_shared else None)

    def __call__(self, x_BTD: Array, around: Surroundings) -> Array:
        assert around.experts
        y_BTD = around.experts(x_BTD, around.context, _at(self.place, around), self.first_layer)
        if self.shared is None or self.shared_gate is None:
            return y_BTD
        gate_BT1 = contract("btd,od->bto", x_BTD, self.shared_gate[...].astype(jnp.float32))
        gate_BT1 = around.context.with_lora(projection_name(self.first_layer, SHARED_GATE), gate_BT1, x_BTD)
        return y_BTD + jax.nn.sigmoid(gate_BT1) * self.shared(x_BTD, around)


class Layers(nnx.Module):
    def __init__(self, build: Builder) -> None:
        kind = build.architecture.layer_kinds[build.layers[0]]
        self.mixer_norm = build.norm("input_layernorm")
        self.mixer = GatedDeltaNet(build) if kind.recurrent else Attention(build)
        self.mlp_norm = build.norm("post_attention_layernorm")
        self.mlp = SparseMlp(build) if kind.sparse else Mlp(build)

    def __call__(self, x_BTD: Array, cache: Any, around: Surroundings) -> tuple[Array, Any]:
        """What the layer adds to the residual stream, and the cache."""
        mixed_BTD, cache = self.mixer(self.mixer_norm(x_BTD), cache, around)
        x_BTD += mixed_BTD
        if around.experts and (busy_BT := around.context.busy_BT) is not None:
            x_BTD *= busy_BT[..., None]
        chunk = around.context.mlp_chunk or x_BTD.shape[1]
        return mixed_BTD + _in_chunks(lambda x: self.mlp(self.mlp_norm(x), around), x_BTD, chunk), cache


def _at(place: tuple[int, int], around: Surroundings) -> Array:
    """The layer's number among those of its kind."""
    first, step = place
    return first + step * around.repeat


def _in_chunks(function: Callable[[Array], Array], x_BTD: Array, chunk: int) -> Array:
    """Applies a function of single tokens to `chunk` of them at a time, in a backward pass too."""
    batch_size, tokens, width = x_BTD.shape
    if tokens <= chunk:
        return function(x_BTD)
    chunks = x_BTD.reshape(batch_size, -1, chunk, width).swapaxes(0, 1)
    return jax.lax.map(jax.checkpoint(function, prevent_cse=False), chunks).swapaxes(0, 1).reshape(x_BTD.shape)


def _rotate(x_BTNH: Array, cos: Array, sin: Array) -> Array:
    pairs = cos.shape[-1]
    first, second, unturned = jnp.split(x_BTNH, [pairs, 2 * pairs], axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin, unturned], axis=-1)
