"""The one matrix product: operands in the weights' precision, sums in float32."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array


def contract(subscripts: str, a: Array, b: Array) -> Array:
    """An einsum in `b`'s dtype. float32 is asked for in full, since accelerators would round it to fewer bits."""
    precision = jax.lax.Precision.HIGHEST if b.dtype == jnp.float32 else None
    return jnp.einsum(subscripts, a.astype(b.dtype), b, precision=precision, preferred_element_type=jnp.float32)


def in_two_parts(multiply: Callable[[Array], Array], x: Array) -> Array:
    """A bfloat16 product that keeps 16 bits of `x` instead of 8: that of its rounded value, plus that of the rest."""
    rounded = jax.lax.reduce_precision(x, exponent_bits=8, mantissa_bits=7)  # XLA may drop a cast there and back.
    return multiply(rounded) + multiply(x - rounded)


def on_rows(multiply: Callable[[Array], Array], x_BTI: Array) -> Array:
    """A product with the tokens as one axis. With two, XLA's CPU code would first convert or transpose the weights."""
    return multiply(x_BTI.reshape(-1, x_BTI.shape[-1])).reshape(*x_BTI.shape[:-1], -1)


@jax.custom_vjp
def matmul(x_BTI: Array, weight_OI: Array) -> Array:
    """`x @ weight.T` for a float32 `x`.

    Autodiff would multiply the float32 cotangent by upcast weights. This rule rounds the cotangent instead,
    so the backward pass runs on the same fast units as the forward pass.
    """
    return on_rows(lambda x_NI: contract("ni,oi->no", x_NI, weight_OI), x_BTI)


def _forward(x_BTI: Array, weight_OI: Array) -> tuple[Array, tuple[Array, Array]]:
    return matmul(x_BTI, weight_OI), (x_BTI.astype(weight_OI.dtype), weight_OI)


def _backward(saved: tuple[Array, Array], dy_BTO: Array) -> tuple[Array, Array]:
    x_BTI, weight_OI = saved
    dy_BTO = dy_BTO.astype(weight_OI.dtype)
    # The left operand has to be transposed, so it is the narrower one: for LoRA, the one as wide as the rank.
    if x_BTI.shape[-1] < dy_BTO.shape[-1]:
        dweight_OI = jax.lax.optimization_barrier(contract("bti,bto->io", x_BTI, dy_BTO)).T
    else:
        dweight_OI = contract("bto,bti->oi", dy_BTO, x_BTI)
    return on_rows(lambda dy_NO: contract("no,oi->ni", dy_NO, weight_OI), dy_BTO), dweight_OI.astype(weight_OI.dtype)


matmul.defvjp(_forward, _backward)
