"""The decoder. Prefill, decoding, scoring and training all run this forward pass, each with its own attention."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from gzero_jax.model.cpu import from_bits, take_rows
from gzero_jax.model.lora import Adapter, Axes
from gzero_jax.model.matmul import matmul
from gzero_jax.pretrained.architecture import EMBEDDING, FINAL_NORM, HEAD, MATRIX_AXES, Architecture, module_path
from gzero_jax.pretrained.rope import Rope

Source = Callable[[str, Axes], Any]
"""A function that gives a parameter's value from its checkpoint name and logical axes."""

Attend = Callable[[Array, Array, Array, Any, Array], tuple[Array, Any]]
"""(q_BTKGH, k_BTKH, v_BTKH, cache, layer) -> (attn_out_BTKGH, cache). The queries come scaled."""


@dataclass(frozen=True)
class Context:
    """What a forward pass needs besides weights and tokens."""

    constrain: Callable[[Array, Axes], Array]
    adapters: tuple[Adapter, ...] = ()
    adapter_index_BT: Array | None = None
    """Which adapter serves each token; any other index means the base. None applies them all."""
    matmul: Callable[[Array, Array], Array] = matmul


class Linear(nnx.Module):
    def __init__(self, name: str, weight: Any, bias: Any = None) -> None:
        self.name = name
        self.weight = nnx.Param(weight)
        self.bias = nnx.data(None if bias is None else nnx.Param(bias))

    def __call__(self, x_BTI: Array, context: Context) -> Array:
        outputs, inputs = MATRIX_AXES[self.name]
        weight_OI = self.weight[...]
        x_BTI = context.constrain(x_BTI, ("batch", None, inputs))
        y_BTO = context.matmul(x_BTI, weight_OI)
        if self.bias is not None:
            y_BTO += self.bias[...]
        for index, adapter in enumerate(context.adapters):
            if self.name in adapter:
                gate_BT = None if context.adapter_index_BT is None else context.adapter_index_BT == index
                y_BTO += adapter[self.name](x_BTI, weight_OI.dtype, gate_BT)
        y_BTO = context.constrain(y_BTO, ("batch", None, "residual" if outputs == "embed" else outputs))
        return checkpoint_name(y_BTO, "projection")


class RMSNorm(nnx.Module):
    def __init__(self, weight: Any, eps: float) -> None:
        self.weight = nnx.Param(weight)
        self.eps = eps

    def __call__(self, x: Array) -> Array:
        return x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + self.eps) * self.weight[...]


class Layers(nnx.Module):
    """Every layer, stacked on a leading axis. `lax.scan` hands `__call__` one of them at a time."""

    def __init__(self, architecture: Architecture, source: Source) -> None:
        def linear(name: str) -> Linear:
            path = module_path(name)
            axes = ("layers", *MATRIX_AXES[name])
            bias = source(f"{path}.bias", axes[:2]) if name in architecture.biased else None
            return Linear(name, source(f"{path}.weight", axes), bias)

        def norm(name: str, axis: str) -> RMSNorm:
            return RMSNorm(source(f"{module_path(name)}.weight", ("layers", axis)), architecture.norm_eps)

        self.kv_heads = architecture.kv_heads
        self.head_dim = architecture.head_dim
        self.attention_norm = norm("input_layernorm", "embed")
        self.q, self.k, self.v, self.o = map(linear, ("q_proj", "k_proj", "v_proj", "o_proj"))
        self.q_norm = nnx.data(norm("q_norm", "head_dim") if architecture.qk_norm else None)
        self.k_norm = nnx.data(norm("k_norm", "head_dim") if architecture.qk_norm else None)
        self.mlp_norm = norm("post_attention_layernorm", "embed")
        self.gate, self.up, self.down = map(linear, ("gate_proj", "up_proj", "down_proj"))

    def __call__(
        self,
        x_BTD: Array,
        cos_sin: tuple[Array, Array],
        attend: Callable[[Array, Array, Array], tuple[Array, Any]],
        context: Context,
    ) -> tuple[Array, Any]:
        batch_size, tokens, _ = x_BTD.shape
        normed_BTD = self.attention_norm(x_BTD)
        q_BTNH, k_BTKH, v_BTKH = (
            project(normed_BTD, context).reshape(batch_size, tokens, -1, self.head_dim)
            for project in (self.q, self.k, self.v)
        )
        if self.q_norm is not None and self.k_norm is not None:
            q_BTNH = self.q_norm(q_BTNH)
            k_BTKH = self.k_norm(k_BTKH)
        q_BTKGH = _rotate(q_BTNH, *cos_sin).reshape(batch_size, tokens, self.kv_heads, -1, self.head_dim)
        attn_out_BTKGH, cache = attend(q_BTKGH * self.head_dim**-0.5, _rotate(k_BTKH, *cos_sin), v_BTKH)
        x_BTD += self.o(attn_out_BTKGH.reshape(batch_size, tokens, -1), context)

        normed_BTD = self.mlp_norm(x_BTD)
        x_BTD += self.down(jax.nn.silu(self.gate(normed_BTD, context)) * self.up(normed_BTD, context), context)
        return x_BTD, cache


class Decoder(nnx.Module):
    """A decoder-only transformer. Activations are float32 whatever the weights are, because δ is a small difference."""

    def __init__(self, architecture: Architecture, source: Source) -> None:
        self.architecture = architecture
        embedding = source(f"{EMBEDDING}.weight", MATRIX_AXES[HEAD])
        self.embedding = nnx.Param(embedding)
        self.layers = Layers(architecture, source)
        self.norm = RMSNorm(source(f"{FINAL_NORM}.weight", ("embed",)), architecture.norm_eps)
        # A tied head is the embedding's own buffer, and takes its own LoRA.
        self.head = Linear(HEAD, embedding if architecture.tied_head else source(f"{HEAD}.weight", MATRIX_AXES[HEAD]))

    def __call__(
        self,
        tokens_BT: Array,
        positions_BT: Array,
        context: Context,
        attend: Attend,
        cache: Any = None,
        remat: Callable[[Callable[..., Any]], Callable[..., Any]] = lambda layer: layer,
    ) -> tuple[Array, Any]:
        """The final hidden states, which `head` turns into logits, and the cache as `attend` left it."""
        cos_sin = _rope_cos_sin(self.architecture.rope, positions_BT)
        embedded_BTD = jax.lax.platform_dependent(
            self.embedding[...], tokens_BT, cpu=take_rows, default=lambda table, ids: table[ids].astype(jnp.float32)
        )

        def run_layer(carry: tuple[Array, Any], scanned: tuple[Layers, Any, Array]) -> tuple[Any, None]:
            x_BTD, cache = carry
            layer, adapters, index = scanned
            layer = jax.tree.map(lambda weight: from_bits(weight, self.embedding.dtype), layer)
            x_BTD = context.constrain(x_BTD, ("batch", None, "residual"))
            in_layer = dataclasses.replace(context, adapters=adapters)
            return layer(x_BTD, cos_sin, lambda q, k, v: attend(q, k, v, cache, index), in_layer), None

        # The cache is carried whole and updated in place. Scanning over it would copy it at every step.
        stacked = tuple({name: lora for name, lora in each.items() if name != HEAD} for each in context.adapters)
        (x_BTD, cache), _ = jax.lax.scan(
            remat(run_layer),
            (embedded_BTD, cache),
            (self.layers, stacked, jnp.arange(self.architecture.layers)),
        )
        return self.norm(x_BTD), cache


def _rope_cos_sin(rope: Rope, positions_BT: Array) -> tuple[Array, Array]:
    angles = positions_BT[..., None, None] * jnp.array(rope.frequencies, jnp.float32)
    return jnp.cos(angles) * rope.amplitude, jnp.sin(angles) * rope.amplitude


def _rotate(x_BTNH: Array, cos: Array, sin: Array) -> Array:
    first, second = jnp.split(x_BTNH, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)
