"""Workarounds for XLA's CPU code. They matter when a step has few tokens, and its time goes into moving weights."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from gzero_jax.model.matmul import contract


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
    y_OBT = contract("oi,bti->obt", weight_OI, x_BTI.astype(weight_OI.dtype))
    return jnp.moveaxis(jax.lax.optimization_barrier(y_OBT), 0, -1)  # The barrier keeps XLA from swapping them back.
