"""A projection with its bias and LoRA, on one device or on many."""

from dataclasses import dataclass, field
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.typing import DTypeLike

from gzero_jax.model.cpu import frozen_matmul
from gzero_jax.model.grouped_matmul import GroupedMatmul, expert_by_expert
from gzero_jax.model.lora import Axes
from gzero_jax.model.matmul import in_two_parts
from gzero_jax.model.multi_lora import AdapterMix, Factors, LoraStack, add_lora
from gzero_jax.model.projections import Projection
from gzero_jax.model.sharding import Rules
from gzero_jax.pretrained.quantization import Quantized


@dataclass(frozen=True)
class Context:
    """What a forward pass needs besides weights and tokens."""

    rules: Rules
    lora: LoraStack = field(default_factory=dict)
    mix: AdapterMix | None = None
    layer: Array | int = 0
    """The layer of `lora` to apply."""
    weights_first: bool = False
    """Whether products take the order that suits a CPU with few tokens. They then have no gradient."""
    saved_dtype: DTypeLike = jnp.float32
    """The dtype of what a backward pass keeps: each layer's input, and perhaps its projections.

    In bfloat16 it rounds the trainer's log-probabilities unlike the scorer's, so DPO's first margin is only near zero.
    """
    mlp_chunk: int | None = None
    """How many tokens of a sequence pass through the MLP at a time."""
    grouped_matmul: GroupedMatmul = expert_by_expert
    busy_BT: Array | None = None
    """False for padding and idle slots. Those reach the experts as zeros, which cost nothing."""
    precise: bool = False
    """Whether activations reach bfloat16 weights `in_two_parts`, and are float32 everywhere else."""

    def with_lora(self, name: str, y_BTO: Array, x_BTI: Array) -> Array:
        """The float32 result of a matrix that is no `Linear`, with the adapters that it may have."""
        factors = self.lora.get(name)
        return add_lora(y_BTO, x_BTI, factors, self.layer, self.mix, jnp.float32) if factors else y_BTO


class Linear(nnx.Module):
    def __init__(self, projection: Projection, dtype: DTypeLike, weight: Any, bias: Any = None) -> None:
        self.projection = projection
        self.dtype = dtype
        values, scales = weight if isinstance(weight, Quantized) else (weight, None)
        self.weight = nnx.Param(values)
        self.scales = nnx.data(None if scales is None else nnx.Param(scales))
        self.bias = nnx.data(None if bias is None else nnx.Param(bias))

    def __call__(self, x_BTI: Array, context: Context) -> Array:
        projection, mix = self.projection, context.mix
        dtype = jnp.float32 if context.precise else self.dtype
        operands: dict[str, tuple[Array, Axes]] = {}
        if self.scales is not None:
            operands["scales_O"] = self.scales[...], projection.axes[:1]
        if factors := context.lora.get(projection.name):
            operands |= zip(Factors._fields, zip(factors, Factors.axes(projection), strict=True), strict=True)
            operands |= {"index_BT": (mix.index_BT, ("batch",))} if mix else {}

        def on_one_device(
            x_BTI: Array, weight_OI: Any, scales_O: Array | None = None, index_BT: Any = None, **factors: Array
        ) -> Array:
            def multiply(x_BTI: Array) -> Array:
                return frozen_matmul(x_BTI, weight_OI, self.dtype, context.weights_first)

            y_BTO = in_two_parts(multiply, x_BTI) if context.precise else multiply(x_BTI)
            if scales_O is not None:
                y_BTO *= scales_O
            if not factors:
                return y_BTO
            # LoRA joins a device's partial sums, so it needs no collective of its own.
            own_mix = mix._replace(index_BT=index_BT) if mix else None
            return add_lora(y_BTO, x_BTI, Factors(**factors), context.layer, own_mix, dtype)

        # Only what is added to the residual stream is rounded. Logits and attention scores would magnify the error.
        sum_dtype = dtype if projection.axes[0] == "embed" else jnp.float32
        y_BTO = context.rules.product(
            on_one_device, x_BTI, self.weight.get_value(), operands, projection.axes, dtype, sum_dtype
        )
        if self.bias is not None:
            y_BTO += self.bias[...]
        return checkpoint_name(y_BTO.astype(context.saved_dtype), "projection").astype(jnp.float32)
