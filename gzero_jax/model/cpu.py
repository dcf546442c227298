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


def weights_first_matmul(x_BTI: Array, weight_OI: Array) -> Array:
    """`matmul` with its operands swapped. The CPU's kernel repacks the right one, which should be the smaller."""
    return _transposing(lambda x_NI: contract("oi,ni->on", weight_OI, x_NI), x_BTI.astype(weight_OI.dtype))


def _transposing(multiply: Callable[[Array], Array], x_BTI: Array) -> Array:
    # The barrier keeps XLA from swapping the operands back.
    return on_rows(lambda x_NI: jax.lax.optimization_barrier(multiply(x_NI)).T, x_BTI)


class LayerMatrices(NamedTuple):
    """A projection's frozen matrices in all layers, on a single device.

    A scan would copy each layer out of its stack, which takes about as long as a decode step's products.
    """

    matrices: tuple[Array, ...] | Array
    """An array for each layer, or one stack if they have to be widened."""
    layer: Any = None
    """The one to multiply by, which the loop over the layers sets."""

    def matmul(self, x_BTI: Array, dtype: DTypeLike, weights_first: bool) -> Array:
        matrices, layer = self
        if isinstance(matrices, tuple):
            if weights_first:
                return _transposing(functools.partial(_with_layer, "oi,ni->on", self), x_BTI)
            return _unstacked_matmul(x_BTI, self)
        if weights_first:
            return _transposing(functools.partial(_in_blocks, matrices, layer), x_BTI.astype(dtype))
        return matmul(x_BTI, from_bits(matrices[layer], dtype).astype(dtype))


def _with_layer(subscripts: str, weights: LayerMatrices, x: Array) -> Array:
    """A branch for each layer. Each holds only a call of the library's kernel, and so adds little to compile."""

    def branch(weight_OI: Array, x: Array) -> Array:
        return contract(subscripts, weight_OI, x) if subscripts.startswith("oi") else contract(subscripts, x, weight_OI)

    branches = [functools.partial(branch, weight_OI) for weight_OI in weights.matrices]
    return jax.lax.switch(weights.layer, branches, x.astype(weights.matrices[0].dtype))


# Autodiff would have each branch return a copy of its matrix, for the backward pass.
@jax.custom_vjp
def _unstacked_matmul(x_BTI: Array, weights: LayerMatrices) -> Array:
    return on_rows(functools.partial(_with_layer, "ni,oi->no", weights), x_BTI)


_unstacked_matmul.defvjp(
    lambda x_BTI, weights: (_unstacked_matmul(x_BTI, weights), weights),
    lambda weights, dy_BTO: (on_rows(functools.partial(_with_layer, "no,oi->ni", weights), dy_BTO), None),
)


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
        y_RN = contract("ri,ni->rn", from_bits(block_RI, x_NI.dtype), x_NI)
        return jax.lax.dynamic_update_slice_in_dim(y_ON, y_RN, index * rows, axis=0)

    return jax.lax.fori_loop(0, blocks, add_block, jnp.zeros((outputs, len(x_NI))))
