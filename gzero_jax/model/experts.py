"""A mixture of experts. No token is dropped, and each is multiplied only by the experts that its router chose.

Arrays here also have L sparse layers, E experts, C chosen experts of a token, and R rows in a block.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import DTypeLike

from gzero_jax.model.cpu import from_bits
from gzero_jax.model.grouped_matmul import Blocks, GroupedMatmul, Matrices
from gzero_jax.model.linear import Context
from gzero_jax.model.matmul import contract, in_two_parts
from gzero_jax.model.parameters import Parameter, Source
from gzero_jax.model.projections import projection_name
from gzero_jax.pretrained.architecture import ROUTED, ROUTER, Architecture
from gzero_jax.pretrained.quantization import Quantized


class Experts(nnx.Module):
    """The routers and the routed experts of all sparse layers. An adapter's factors on experts get no gradient."""

    def __init__(self, architecture: Architecture, dtype: DTypeLike, source: Source) -> None:
        def matrices(*names: str) -> Any:
            weight = source(Parameter.of_experts(architecture, *names))
            return nnx.Param(Matrices(*weight) if isinstance(weight, Quantized) else Matrices(weight, None))

        assert architecture.experts
        self.shape = architecture.experts
        self.dtype = dtype
        self.router = nnx.Param(source(Parameter.small(architecture, architecture.sparse_layers, "mlp.gate.weight")))
        self.gate_up = matrices("gate_proj", "up_proj")
        self.down = matrices("down_proj")

    def __call__(self, x_BTD: Array, context: Context, layer: Array, first_of_stack: int) -> Array:
        """`layer` counts the sparse layers. `first_of_stack` names that layer's stack, and so its LoRA."""
        # In float32, because rounding that swaps two experts changes a token's result by far more than itself.
        logits_BTE = contract("btd,ed->bte", x_BTD, self.router[...][layer].astype(jnp.float32))
        logits_BTE = context.with_lora(projection_name(first_of_stack, ROUTER), logits_BTE, x_BTD)
        weights_BTC, chosen_BTC = jax.lax.top_k(jax.nn.softmax(logits_BTE), self.shape.per_token)
        if self.shape.renormalised:
            weights_BTC /= weights_BTC.sum(axis=-1, keepdims=True)
        chosen_BTC = jnp.where(x_BTD.any(axis=-1, keepdims=True), chosen_BTC, -1)  # Every expert maps zeros to zeros.
        settings = Settings(context.grouped_matmul, self.shape.number, self.dtype, context.precise)

        def on_one_device(x_BTD: Array, by_token: tuple[Array, ...], own: Any, first_expert: Array | int) -> Array:
            weights_TC, chosen_TC, layer_T, adapter_T = (x.reshape(-1, *x.shape[2:]) for x in by_token)
            experts = own[0].values_EOI.shape[1]
            gate_up, down, lora = jax.tree.map(lambda x_LE: x_LE.reshape(-1, *x_LE.shape[2:]), own)
            places_E = jnp.arange(experts) + layer_T[0] * experts
            frozen = Frozen(chosen_TC - first_expert, places_E, gate_up, down, lora, adapter_T)
            return mix(settings, frozen, x_BTD.reshape(-1, x_BTD.shape[-1]), weights_TC).reshape(x_BTD.shape)

        def of_this_layer(factor_LNE: Array) -> Array:
            factor_NE = jax.lax.stop_gradient(factor_LNE[context.layer])
            return from_bits(factor_NE, self.dtype).astype(self.dtype).swapaxes(0, 1)[None]

        lora = tuple(context.lora.get(projection_name(first_of_stack, name)) for name in ROUTED)
        adapter = context.mix.index_BT if context.mix else 0
        by_token = weights_BTC, chosen_BTC, *(jnp.broadcast_to(x, x_BTD.shape[:2]) for x in (layer, adapter))
        experts = self.gate_up.get_value(), self.down.get_value(), jax.tree.map(of_this_layer, lora)
        between_devices = jnp.float32 if context.precise else self.dtype
        return context.rules.over_experts(on_one_device, x_BTD, by_token, experts, between_devices)


class Settings(NamedTuple):
    grouped_matmul: GroupedMatmul
    experts: int
    """Those of a layer, on all devices."""
    dtype: DTypeLike
    precise: bool = False


class Frozen(NamedTuple):
    """The inputs that get no gradient."""

    chosen_TC: Array
    """Counted from this device's first expert. Those out of its range are left to other devices."""
    places_E: Array
    """Where the matrices have this layer's experts."""
    gate_up: Matrices
    down: Matrices
    lora: tuple[tuple[Array, Array] | None, ...] = (None, None)
    """For each of those, this layer's factors as [expert, adapter, rank, inputs] and [..., outputs]."""
    adapter_T: Array | None = None


class _Block(NamedTuple):
    """A row for each of some pairs of a token and a chosen expert."""

    pairs_R: Array
    tokens_R: Array
    """Out of bounds for a row that does not count, so that scattering drops it. So are the pairs."""
    gate_up: Callable[[Array, bool], Array]
    down: Callable[[Array, bool], Array]
    """Both are (x, backward) -> each row's product with its expert's matrix."""
    add_to_tokens: Callable[[Array, Array], Array]
    """(total_TD, values_RD) -> the total, with each row that counts added to its token's."""

    def activate(self, x_TD: Array, weights_TC: Array) -> tuple[Array, Callable[[Array], Any]]:
        """The inputs of the down projection, and their derivative by the projection before it and by the weights."""

        def weighted_swiglu(gate_up_RF: Array, weights_R: Array) -> Array:
            gate_RF, up_RF = jnp.split(gate_up_RF, 2, axis=-1)
            return jax.nn.silu(gate_RF) * up_RF * weights_R[:, None]

        gate_up_RF = self.gate_up(_take(x_TD, self.tokens_R), False)
        return jax.vjp(weighted_swiglu, gate_up_RF, _take(weights_TC.ravel(), self.pairs_R))


# The number of blocks may depend on the routing, and autodiff cannot reverse a loop of unknown length.
@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def mix(settings: Settings, frozen: Frozen, x_TD: Array, weights_TC: Array) -> Array:
    """The weighted sum of the outputs of each token's experts, as far as this device holds them."""

    def add(block: _Block, y_TD: Array) -> Array:
        hidden_RF, _ = block.activate(x_TD, weights_TC)
        return block.add_to_tokens(y_TD, block.down(hidden_RF, False))

    return _over_blocks(settings, frozen, add, jnp.zeros_like(x_TD))


def _forward(settings: Settings, *inputs: Any) -> tuple[Array, tuple[Any, ...]]:
    return mix(settings, *inputs), inputs


def _backward(settings: Settings, inputs: tuple[Any, ...], dy_TD: Array) -> tuple[Any, ...]:
    frozen, x_TD, weights_TC = inputs

    def add(block: _Block, gradients: tuple[Array, Array]) -> tuple[Array, Array]:
        _, pull_back = block.activate(x_TD, weights_TC)
        dgate_up_RF, dweights_R = pull_back(block.down(_take(dy_TD, block.tokens_R), True))
        dx_TD = block.add_to_tokens(gradients[0], block.gate_up(dgate_up_RF, True))
        return dx_TD, gradients[1].at[block.pairs_R].set(dweights_R, mode="drop")

    dx_TD, dweights = _over_blocks(settings, frozen, add, (jnp.zeros_like(x_TD), jnp.zeros(weights_TC.size)))
    return None, dx_TD, dweights.reshape(weights_TC.shape)


mix.defvjp(_forward, _backward)


def _over_blocks(settings: Settings, frozen: Frozen, add: Callable[[_Block, Any], Any], total: Any) -> Any:
    """Sorts the pairs of a token and a chosen expert by expert, and adds up the blocks of those that are here."""
    chosen, per_token, experts = frozen.chosen_TC.ravel(), frozen.chosen_TC.shape[1], len(frozen.places_E)
    pairs = len(chosen)
    order = jnp.argsort(jnp.where(chosen < 0, experts, chosen))
    counts_E = (chosen[:, None] == jnp.arange(experts)).sum(axis=0)

    def blocks_from(first: Array) -> Blocks:
        return settings.grouped_matmul(counts_E, first, pairs, pairs / settings.experts, settings.dtype)

    blocks = blocks_from(frozen.places_E[0])

    def add_block(index: Array, total: Any) -> Any:
        start, end = blocks.bounds(index)
        rows_R = start + jnp.arange(blocks.rows)
        pairs_R = jnp.where(rows_R < end, _take(order, rows_R), pairs)
        tokens_R = pairs_R // per_token

        def multiply(matrices: Matrices, lora: tuple[Array, Array] | None, x: Array, backward: bool) -> Array:
            def product(x: Array) -> Array:
                return blocks.multiply(index, x, matrices, backward)

            y = in_two_parts(product, x) if settings.precise else product(x)
            if lora is None or frozen.adapter_T is None:
                return y
            by_factor = functools.partial(blocks_from(jnp.int32(0)).multiply, index)
            return y + _through_lora(by_factor, x, lora[::-1] if backward else lora, _take(frozen.adapter_T, tokens_R))

        def add_to_tokens(total_TD: Array, values_RD: Array) -> Array:
            if blocks.number is not None:
                return total_TD.at[tokens_R].add(values_RD, mode="drop")
            # A GPU would scatter the rows of one token in any order, and so round differently from run to run.
            rows_TC = jnp.argsort(order).reshape(-1, per_token)
            return total_TD + jnp.where(rows_TC[..., None] < end, _take(values_RD, rows_TC), 0).sum(axis=1)

        gate_up = functools.partial(multiply, frozen.gate_up, frozen.lora[0])
        down = functools.partial(multiply, frozen.down, frozen.lora[1])
        return add(_Block(pairs_R, tokens_R, gate_up, down, add_to_tokens), total)

    if blocks.number is None:
        return add_block(jnp.int32(0), total)
    return jax.lax.fori_loop(0, blocks.number, add_block, total)


def _through_lora(multiply: Callable[..., Array], x: Array, factors: tuple[Array, Array], adapter_R: Array) -> Array:
    """Each row through both factors of its own expert and adapter."""
    experts, adapters, rank, _ = factors[0].shape
    first, second = (Matrices(factor.reshape(experts, adapters * rank, -1), None) for factor in factors)
    is_own = adapter_R[:, None] == jnp.arange(adapters * rank) // rank
    return multiply(jnp.where(is_own, multiply(x, first, False), 0), second, True)


def _take(values: Array, index_R: Array) -> Array:
    return values.at[index_R].get(mode="clip")
