"""Workarounds for XLA's CPU code. They matter when a step has few tokens, and its time goes into moving weights."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from gzero_jax.model.matmul import contract, matmul, on_rows

# Widened, a block takes 4 MB, which a processor's last cache holds. Smaller ones leave too little work for each thread.
_BLOCK_WEIGHTS = 2**20
# The bfloat16 kernel pads the tokens to 32. With this many or fewer, that of float32 is faster.
_TOKENS_FOR_FLOAT32 = 16


def as_bits(weight: Any) -> Any:
    """bfloat16 as integers, in NumPy or in JAX.

    A scan copies each layer out of its stack. That copy is fastest from 16-bit integers, even if it makes float32.
    """
    return weight.view(np.uint16)


def from_bits(weight: Array, dtype: DTypeLike) -> Array:
    """Undoes `as_bits` exactly, and passes any other weight through."""
    if weight.dtype != jnp.uint16:
        return weight
    if dtype == jnp.bfloat16:
        return jax.lax.bitcast_convert_type(weight, dtype)
    return jax.lax.bitcast_convert_type(weight.astype(jnp.uint32) << 16, jnp.float32)


def take_rows(table_VD: Array, rows: Array) -> Array:
    """`table[rows]` in float32. Asked for rows of bfloat16, XLA would first convert the whole table."""
    if table_VD.dtype == jnp.bfloat16:
        # Without the barrier, the conversion would move out of a decode loop, and so copy the table after all.
        table_VD, rows = jax.lax.optimization_barrier((table_VD, rows))
        table_VD = as_bits(table_VD)
    return from_bits(table_VD[rows], jnp.float32)


class LayerMatrices(NamedTuple):
    """A projection's frozen matrices in all layers, on a single device.

    A scan would copy each layer out of its stack, which takes about as long as a decode step's products.
    """

    matrices: tuple[Array, ...] | Array
    """An array for each layer, or one stack if they have to be widened."""
    layer: Any = None
    """The one to multiply by, which the loop over the layers sets."""


def frozen_matmul(x_BTI: Array, weight_OI: Array | LayerMatrices, dtype: DTypeLike, weights_first: bool) -> Array:
    """`matmul` in `dtype` with a matrix of the base model, however that is kept.

    The CPU's kernel repacks its right operand. With `weights_first`, that is the tokens, and there is no gradient.
    """
    if isinstance(weight_OI, LayerMatrices):
        matrices, layer = weight_OI
        if isinstance(matrices, tuple):
            if weights_first:
                return _transposing(functools.partial(_with_layer, _weights_first, weight_OI), x_BTI)
            return _unstacked_matmul(x_BTI, weight_OI)
        if weights_first:
            return _transposing(functools.partial(_in_blocks, matrices, layer), x_BTI.astype(dtype))
        weight_OI = matrices[layer]
    widened_OI = from_bits(weight_OI, dtype).astype(dtype)
    if weights_first:
        return _transposing(lambda x_NI: _weights_first(x_NI, widened_OI), x_BTI.astype(dtype))
    return matmul(x_BTI, widened_OI)


def _weights_first(x_NI: Array, weight_OI: Array) -> Array:
    return contract("oi,ni->on", weight_OI, x_NI)


def _transposing(multiply: Callable[[Array], Array], x_BTI: Array) -> Array:
    # The barrier keeps XLA from swapping the operands back.
    return on_rows(lambda x_NI: jax.lax.optimization_barrier(multiply(x_NI)).T, x_BTI)


def _with_layer(multiply: Callable[[Array, Array], Array], weights: LayerMatrices, x: Array) -> Array:
    """A branch for each layer. Each holds only a call of the library's kernel, and so adds little to compile."""
    branches = [lambda x, weight_OI=weight_OI: multiply(x, weight_OI) for weight_OI in weights.matrices]
    return jax.lax.switch(weights.layer, branches, x.astype(weights.matrices[0].dtype))


# Autodiff would have each branch return a copy of its matrix, for the backward pass.
@jax.custom_vjp
def _unstacked_matmul(x_BTI: Array, weights: LayerMatrices) -> Array:
    return on_rows(functools.partial(_with_layer, functools.partial(contract, "ni,oi->no"), weights), x_BTI)


def _backward(weights: LayerMatrices, dy_BTO: Array) -> tuple[Array, None]:
    return on_rows(functools.partial(_with_layer, functools.partial(contract, "no,oi->ni"), weights), dy_BTO), None


_unstacked_matmul.defvjp(lambda x_BTI, weights: (_unstacked_matmul(x_BTI, weights), weights), _backward)


def _in_blocks(stack_LOI: Array, layer: Array, x_NI: Array) -> Array:
    """Widens a block of rows at a time. A whole matrix would be written to memory in its wider form, and read back."""
    _, outputs, inputs = stack_LOI.shape
    blocks = math.ceil(outputs * inputs / _BLOCK_WEIGHTS)
    rows = math.ceil(outputs / blocks)
    if len(x_NI) <= _TOKENS_FOR_FLOAT32:
        x_NI = jax.lax.optimization_barrier(x_NI).astype(jnp.float32)  # XLA may drop a cast there and back.

    def add_block(index: Array, y_ON: Array) -> Array:
        # Both slices are moved back to fit, so the last block may repeat a few rows of the one before.
        block_RI = jax.lax.dynamic_slice(stack_LOI, (layer, index * rows, 0), (1, rows, inputs))[0]
        y_RN = _weights_first(x_NI, from_bits(block_RI, x_NI.dtype))
        return jax.lax.dynamic_update_slice_in_dim(y_ON, y_RN, index * rows, axis=0)

    return jax.lax.fori_loop(0, blocks, add_block, jnp.zeros((outputs, len(x_NI))))
