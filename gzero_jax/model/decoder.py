"""The decoder. Prefill, decoding, scoring and training all run this forward pass, each with its own attention."""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import DTypeLike

from gzero_jax.model.cpu import take_rows
from gzero_jax.model.linear import Context, Linear
from gzero_jax.model.lora import Axes
from gzero_jax.model.multi_lora import LoraStack
from gzero_jax.model.projections import Projection, projections
from gzero_jax.pretrained.architecture import EMBEDDING, FINAL_NORM, HEAD, MATRIX_AXES, Architecture, module_path
from gzero_jax.pretrained.rope import Rope

Attend = Callable[[Array, Array, Array, Any, Array], tuple[Array, Any]]
"""(q_BTKGH, k_BTKH, v_BTKH, cache, layer) -> (attn_out_BTKGH, cache). The queries come scaled."""


class Parameter(NamedTuple):
    axes: Axes
    shape: tuple[int, ...]
    sources: Callable[[int, slice], Iterable[tuple[str, slice]]]
    """Gives the checkpoint's tensors, and the rows of each, that make up some rows of a layer."""

    @classmethod
    def stored(cls, architecture: Architecture, path: str, *axes: str) -> "Parameter":
        """The weight of one module, as the checkpoint has it."""
        shape = tuple(map(architecture.size, axes))
        return cls(axes, shape, lambda layer, rows: [(f"{path.format(layer)}.weight", rows)])

    @classmethod
    def fused(cls, architecture: Architecture, projection: Projection, kind: str) -> "Parameter":
        """The `weight` or the `bias` of a projection, in all layers."""

        def sources(layer: int, rows: slice) -> Iterable[tuple[str, slice]]:
            return ((f"{module_path(name, layer)}.{kind}", own) for name, own in projection.sources(rows))

        ndim = 3 if kind == "weight" else 2
        return cls(("layers", *projection.axes)[:ndim], (architecture.layers, *projection.shape)[:ndim], sources)


Source = Callable[[Parameter], Any]
"""A function that gives a parameter's value."""


class RMSNorm(nnx.Module):
    def __init__(self, weight: Any, eps: float) -> None:
        self.weight = nnx.Param(weight)
        self.eps = eps

    def __call__(self, x: Array) -> Array:
        return x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + self.eps) * self.weight[...]


class Layers(nnx.Module):
    """Every layer, stacked on a leading axis. `lax.scan` hands `__call__` one of them at a time."""

    def __init__(
        self, architecture: Architecture, fused: dict[str, Projection], dtype: DTypeLike, source: Source
    ) -> None:
        def linear(name: str) -> Linear:
            parameter = functools.partial(Parameter.fused, architecture, fused[name])
            bias = source(parameter("bias")) if fused[name].matrices[0] in architecture.biased else None
            return Linear(fused[name], dtype, source(parameter("weight")), bias)

        def norm(name: str, axis: str) -> RMSNorm:
            weight = source(Parameter.stored(architecture, module_path(name), "layers", axis))
            return RMSNorm(weight, architecture.norm_eps)

        self.kv_heads = architecture.kv_heads
        self.head_dim = architecture.head_dim
        self.attention_norm = norm("input_layernorm", "embed")
        self.qkv, self.o = map(linear, ("qkv_proj", "o_proj"))
        self.q_norm = nnx.data(norm("q_norm", "head_dim") if architecture.qk_norm else None)
        self.k_norm = nnx.data(norm("k_norm", "head_dim") if architecture.qk_norm else None)
        self.mlp_norm = norm("post_attention_layernorm", "embed")
        self.gate_up, self.down = map(linear, ("gate_up_proj", "down_proj"))

    def __call__(
        self,
        x_BTD: Array,
        cos_sin: tuple[Array, Array],
        attend: Callable[[Array, Array, Array], tuple[Array, Any]],
        context: Context,
    ) -> tuple[Array, Any]:
        """What the layer adds to the residual stream, and the cache."""
        batch_size, tokens, _ = x_BTD.shape
        qkv = self.qkv.projection.split(self.qkv(self.attention_norm(x_BTD), context))
        q_BTNH, k_BTKH, v_BTKH = (x.reshape(batch_size, tokens, -1, self.head_dim) for x in qkv)
        if self.q_norm is not None and self.k_norm is not None:
            q_BTNH = self.q_norm(q_BTNH)
            k_BTKH = self.k_norm(k_BTKH)
        q_BTKGH = _rotate(q_BTNH, *cos_sin).reshape(batch_size, tokens, self.kv_heads, -1, self.head_dim)
        attn_out_BTKGH, cache = attend(q_BTKGH * self.head_dim**-0.5, _rotate(k_BTKH, *cos_sin), v_BTKH)
        attended_BTD = self.o(attn_out_BTKGH.reshape(batch_size, tokens, -1), context)
        mlp = functools.partial(self._mlp, context=context)
        return attended_BTD + _in_chunks(mlp, x_BTD + attended_BTD, context.mlp_chunk or tokens), cache

    def _mlp(self, x_BTD: Array, context: Context) -> Array:
        gate_BTF, up_BTF = self.gate_up.projection.split(self.gate_up(self.mlp_norm(x_BTD), context))
        return self.down(jax.nn.silu(gate_BTF) * up_BTF, context)


class Decoder(nnx.Module):
    """A decoder-only transformer. Activations are float32 whatever the weights are, because δ is a small difference."""

    def __init__(self, architecture: Architecture, tensor: int, dtype: DTypeLike, source: Source) -> None:
        def stored(path: str, *axes: str) -> Any:
            return source(Parameter.stored(architecture, path, *axes))

        fused = projections(architecture, tensor)
        self.architecture = architecture
        embedding = stored(EMBEDDING, *MATRIX_AXES[HEAD])
        self.embedding = nnx.Param(embedding)
        self.layers = Layers(architecture, fused, dtype, source)
        self.norm = RMSNorm(stored(FINAL_NORM, "embed"), architecture.norm_eps)
        # A tied head is the embedding's own buffer, and takes its own LoRA.
        self.head = Linear(
            fused[HEAD], dtype, embedding if architecture.tied_head else stored(HEAD, *MATRIX_AXES[HEAD])
        )

    def embed(self, tokens_BT: Array) -> Array:
        return jax.lax.platform_dependent(
            self.embedding[...], tokens_BT, cpu=take_rows, default=lambda table, ids: table[ids].astype(jnp.float32)
        )

    def __call__(
        self,
        x_BTD: Array,
        positions_BT: Array,
        context: Context,
        attend: Attend,
        cache: Any = None,
        remat: Callable[[Callable[..., Any]], Callable[..., Any]] | None = None,
    ) -> tuple[Array, Any]:
        """From embedded tokens to the hidden states that `head` takes, and the cache as `attend` left it.

        Give `remat` if gradients are wanted.
        """
        cos_sin = _rope_cos_sin(self.architecture.rope, positions_BT)
        # Scanning over the factors stacks their gradients. Otherwise they stay whole, and unused ones are never read.
        scanned_lora = {name: each for name, each in context.lora.items() if name != HEAD} if remat else {}

        def update(x_BTD: Array, cache: Any, layer: Layers, lora: LoraStack, index: Array) -> tuple[Array, Any]:
            if remat:
                in_layer = dataclasses.replace(context, lora=jax.tree.map(lambda factor: factor[None], lora))
            else:
                in_layer = dataclasses.replace(context, layer=index)
            return layer(x_BTD.astype(jnp.float32), cos_sin, lambda q, k, v: attend(q, k, v, cache, index), in_layer)

        maybe_remat = remat(update) if remat else update

        def run_layer(carry: tuple[Array, Any, Array], scanned: tuple[Layers, LoraStack]) -> tuple[Any, None]:
            x_BTD, cache, index = carry
            x_BTD = context.partitioner.constrain(x_BTD, ("batch", None, "residual"))
            update_BTD, cache = maybe_remat(x_BTD.astype(context.saved_dtype), cache, *scanned, index)
            return (x_BTD + update_BTD, cache, index + 1), None

        # The cache is carried whole and updated in place. Scanning over it would copy it at every step.
        # The index is a counter, because only then can a GPU multiply by a layer's factors without copying them out.
        (x_BTD, cache, _), _ = jax.lax.scan(run_layer, (x_BTD, cache, jnp.int32(0)), (self.layers, scanned_lora))
        return self.norm(x_BTD), cache


def _in_chunks(function: Callable[[Array], Array], x_BTD: Array, chunk: int) -> Array:
    """Applies a function of single tokens to `chunk` of them at a time, in a backward pass too."""
    batch_size, tokens, width = x_BTD.shape
    if tokens <= chunk:
        return function(x_BTD)
    chunks = x_BTD.reshape(batch_size, -1, chunk, width).swapaxes(0, 1)
    return jax.lax.map(jax.checkpoint(function, prevent_cse=False), chunks).swapaxes(0, 1).reshape(x_BTD.shape)


def _rope_cos_sin(rope: Rope, positions_BT: Array) -> tuple[Array, Array]:
    angles = positions_BT[..., None, None] * jnp.array(rope.frequencies, jnp.float32)
    return jnp.cos(angles) * rope.amplitude, jnp.sin(angles) * rope.amplitude


def _rotate(x_BTNH: Array, cos: Array, sin: Array) -> Array:
    first, second = jnp.split(x_BTNH, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)
