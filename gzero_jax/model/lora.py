"""LoRA. An adapter is a small float32 pytree that is passed beside the one frozen base.

bfloat16 would round away a step of 1e-5. So gradients and Adam's moments are float32 too, and no adapter is merged.
"""

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gzero_jax.pretrained.architecture import HEAD, MATRIX_AXES, ROUTED, TABLES, Architecture

Axes = tuple[str | None, ...]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Lora:
    """A pair of factors that adds `scale · b a` to one matrix. Both are stacked over the layers that have it."""

    a: Array
    b: Array
    scale: float = field(metadata={"static": True})


Adapter = dict[str, Lora]
"""LoRA factors, keyed by the name of their matrix: `q_proj`, …, `lm_head`."""


def factor_axes(name: str) -> tuple[Axes, Axes]:
    """The logical axes of `a` and of `b`."""
    outputs, inputs = MATRIX_AXES.get(name, (None, None))
    stacked = () if name in TABLES else ("layers", "experts") if name in ROUTED else ("layers",)
    return (*stacked, None, inputs), (*stacked, outputs, None)


def factor_shapes(architecture: Architecture, name: str, rank: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    outputs, inputs = architecture.matrix_shape(name)
    stacked = () if name == HEAD else (len(architecture.layers_with(name)),)
    return (*stacked, rank, inputs), (*stacked, outputs, rank)


def fresh_factors(
    architecture: Architecture, rank: int, random: np.random.Generator
) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """New factors for every matrix: `a` uniform in ±1/√inputs, and `b` zero.

    No mesh changes them, as the host draws them.
    """
    factors = {}
    for name in architecture.matrices:
        a, b = factor_shapes(architecture, name, rank)
        factors[name] = random.uniform(-(a[-1] ** -0.5), a[-1] ** -0.5, a).astype(np.float32), np.zeros(b, np.float32)
    return factors


@jax.jit
def is_zero(adapter: Adapter) -> Array:
    return ~jnp.stack([jnp.any(lora.b) for lora in adapter.values()]).any()
