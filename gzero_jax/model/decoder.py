"""The decoder. Prefill, decoding, scoring and training all run this forward pass, each with its own `Mixing`."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import DTypeLike

from gzero_jax.model.cpu import LayerMatrices, take_rows
from gzero_jax.model.experts import Experts
from gzero_jax.model.layers import Builder, Layers, Mixing, RMSNorm, Surroundings
from gzero_jax.model.linear import Context, Linear
from gzero_jax.model.multi_lora import LoraStack
from gzero_jax.model.parameters import Parameter, Source
from gzero_jax.model.projections import projections
from gzero_jax.pretrained.architecture import EMBED_TOKENS, EMBEDDING, FINAL_NORM, HEAD, TABLES, Architecture
from gzero_jax.pretrained.rope import Rope

Remat = Callable[[Callable[..., Any]], Callable[..., Any]]


class Decoder(nnx.Module):
    """A decoder-only model. Activations are float32 whatever the weights are, because δ is a small difference.

    The kinds of its layers repeat with a period, which is 1 in a dense model. Each layer of the period has a stack of
    weights, and one scan runs over all stacks side by side, so compile time does not grow with depth.
    """

    def __init__(self, architecture: Architecture, tensor: int, dtype: DTypeLike, source: Source) -> None:
        fused, period = projections(architecture, tensor), architecture.period
        self.architecture = architecture
        embedding = source(Parameter.table(architecture, EMBEDDING))
        self.embedding = nnx.Param(embedding)
        stacks = (range(first, architecture.layers, period) for first in range(period))
        self.stacks = nnx.data([Layers(Builder(architecture, layers, fused, dtype, source)) for layers in stacks])
        self.experts = nnx.data(Experts(architecture, dtype, source) if architecture.experts else None)
        norm = source(Parameter.whole(FINAL_NORM, ("embed",), (architecture.hidden_size,)))
        self.norm = RMSNorm(norm, architecture.norm_eps, architecture.norm_offset)
        # A tied head is the embedding's own buffer, and takes its own LoRA.
        head = embedding if architecture.tied_head else source(Parameter.table(architecture, HEAD))
        self.head = Linear(fused[HEAD], dtype, head)

    def embed(self, tokens_BT: Array, context: Context) -> Array:
        x_BTD = jax.lax.platform_dependent(
            self.embedding[...], tokens_BT, cpu=take_rows, default=lambda table, ids: table[ids].astype(jnp.float32)
        )
        return context.with_lora(EMBED_TOKENS, x_BTD, tokens_BT)

    def __call__(
        self,
        x_BTD: Array,
        positions_BT: Array,
        context: Context,
        mixing: Mixing,
        cache: Any = None,
        remat: Remat | None = None,
        frozen_layers: int = 0,
    ) -> tuple[Array, Any]:
        """From embedded tokens to the hidden states that `head` takes, and the cache as `mixing` left it.

        Give `remat` if gradients are wanted. They stop above the `frozen_layers`, in which all adapters must be zero.
        """
        architecture = self.architecture
        cos_sin = _rope_cos_sin(architecture.rope, positions_BT)
        around = Surroundings(context, mixing, cos_sin, self.experts, jnp.int32(0))
        periods, frozen = range(architecture.layers // architecture.period), frozen_layers // architecture.period
        if frozen:
            without_lora = around._replace(context=dataclasses.replace(context, lora={}))
            x_BTD, cache = self._run_periods(periods[:frozen], x_BTD, cache, without_lora, remat=None)
        x_BTD, cache = self._run_periods(periods[frozen:], x_BTD, cache, around, remat)
        return self.norm(x_BTD), cache

    def _run_periods(
        self, periods: range, x_BTD: Array, cache: Any, around: Surroundings, remat: Remat | None
    ) -> tuple[Array, Any]:
        context = around.context
        # A slice of the stacks would be a copy. So a scan over some of the periods reads each where it lies.
        scans_weights = len(periods) * self.architecture.period == self.architecture.layers
        scans_weights &= not any(map(_stays_in_place, jax.tree.leaves(self.stacks, _stays_in_place)))
        # Scanning over the factors stacks their gradients. Otherwise they stay whole, and unused ones are never read.
        scanned_lora = {name: each for name, each in context.lora.items() if name not in TABLES} if remat else {}

        def update(x_BTD: Array, cache: Any, layer: Layers, lora: LoraStack, index: Array) -> tuple[Array, Any]:
            if not scans_weights:
                layer = jax.tree.map(lambda weight: _at(weight, index), layer, is_leaf=_stays_in_place)
            if remat:
                in_layer = dataclasses.replace(context, lora=jax.tree.map(lambda factor: factor[None], lora))
            else:
                in_layer = dataclasses.replace(context, layer=index)
            return layer(x_BTD.astype(jnp.float32), cache, around._replace(context=in_layer, repeat=index))

        maybe_remat = remat(update) if remat else update

        def run_period(carry: tuple[Array, Any, Array], scanned: tuple[list[Layers], LoraStack]) -> tuple[Any, None]:
            (x_BTD, cache, index), (layers, lora) = carry, scanned
            for layer in layers or self.stacks:
                x_BTD = context.rules.constrain(x_BTD, ("batch", None, "residual"))
                update_BTD, cache = maybe_remat(x_BTD.astype(context.saved_dtype), cache, layer, lora, index)
                x_BTD += update_BTD
            return (x_BTD, cache, index + 1), None

        # The cache is carried whole and updated in place. Scanning over it would copy it at every step.
        # The index is a counter, because only then can a GPU multiply by a layer's factors without copying them out.
        carry = x_BTD, cache, jnp.int32(periods.start)
        lora = jax.tree.map(lambda factor: factor[periods.start :], scanned_lora)
        scanned = self.stacks if scans_weights else [], lora
        (x_BTD, cache, _), _ = jax.lax.scan(run_period, carry, scanned, length=len(periods))
        return x_BTD, cache


def _stays_in_place(weight: Any) -> bool:
    return isinstance(weight, LayerMatrices)


def _at(stacked: Any, index: Array) -> Any:
    if _stays_in_place(stacked):
        return stacked._replace(layer=index)
    return jax.lax.dynamic_index_in_dim(stacked, index, keepdims=False, allow_negative_indices=False)


def _rope_cos_sin(rope: Rope, positions_BT: Array) -> tuple[Array, Array]:
    angles = positions_BT[..., None, None] * jnp.array(rope.frequencies, jnp.float32)
    return jnp.cos(angles) * rope.amplitude, jnp.sin(angles) * rope.amplitude
