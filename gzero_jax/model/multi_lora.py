"""Several adapters in one forward pass, where each token takes one of them or none. So both roles share a batch.

Arrays here also have L layers, N adapters, R columns of rank, I inputs and O outputs.
"""

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.typing import DTypeLike

from gzero_jax.model.cpu import from_bits
from gzero_jax.model.lora import Adapter, Axes
from gzero_jax.model.matmul import matmul
from gzero_jax.model.projections import Projection


class Factors(NamedTuple):
    """All adapters' factors for one projection, with the scale in `b`. The head counts as one layer.

    Those of routed experts have an axis of experts before the rank.
    """

    a_LNRI: Array
    b_LNRO: Array

    @staticmethod
    def axes(projection: Projection) -> tuple[Axes, Axes]:
        outputs, inputs = projection.axes
        leading = None, None, *("experts" for _ in projection.experts)
        return (*leading, None, inputs), (*leading, None, outputs)


LoraStack = dict[str, Factors]
"""Adapters as the forward pass takes them, keyed by projection. Its shapes do not depend on which are in use."""


class AdapterMix(NamedTuple):
    """Which adapter each token takes. A negative index means the base model."""

    index_BT: Array
    in_use_N: Array | None
    """Whether any token takes each adapter. None multiplies by all of them, where a branch would cost more."""

    @classmethod
    def of(cls, index_BT: Array, stack: LoraStack, skip_unused: bool) -> "AdapterMix":
        adapters = max((factors.a_LNRI.shape[1] for factors in stack.values()), default=0)
        return cls(index_BT, (index_BT[..., None] == jnp.arange(adapters)).any(axis=(0, 1)) if skip_unused else None)


def stack_adapters(adapters: Sequence[Adapter], projections: Iterable[Projection]) -> LoraStack:
    """Adapters may differ in rank and in their matrices. Zeros make up the difference."""
    stack = {}
    for projection in projections:
        if any(name in each for each in adapters for name in projection.matrices):
            rank = max(sum(_ranks(adapter, projection)) for adapter in adapters)
            a, b = zip(*(_fused(adapter, projection, rank) for adapter in adapters), strict=True)
            stack[projection.name] = Factors(jnp.stack(a, axis=1), jnp.stack(b, axis=1))
    return stack


def _ranks(adapter: Adapter, projection: Projection) -> list[int]:
    return [adapter[name].a.shape[-2] if name in adapter else 0 for name in projection.matrices]


def _fused(adapter: Adapter, projection: Projection, rank: int) -> tuple[Array, Array]:
    """One pair of factors for all of a projection's matrices: each `a` below the last, and a block-diagonal `b`."""
    leading, (first, step) = (len(projection.layers), *projection.experts), projection.in_adapter

    def placed(factor: Array, start: int) -> Array:
        factor = factor.reshape(-1, *leading[1:], *factor.shape[-2:])[first::step]
        return jnp.pad(factor, [*[(0, 0)] * len(leading), (start, rank - start - factor.shape[-2]), (0, 0)])

    a_LRI = jnp.zeros((*leading, rank, projection.inputs))
    blocks = []
    starts = itertools.accumulate(_ranks(adapter, projection), initial=0)
    for name, width, start in zip(projection.matrices, projection.widths, starts, strict=False):
        if lora := adapter.get(name):
            a_LRI += placed(lora.a, start)
        blocks.append(placed(lora.scale * lora.b.mT, start) if lora else jnp.zeros((*leading, rank, width)))
    return a_LRI, projection.join(blocks)


def add_lora(
    y_BTO: Array, x_BTI: Array, factors: Factors, layer: Array | int, mix: AdapterMix | None, dtype: DTypeLike
) -> Array:
    """`y` with each token's adapter applied to `x`. Without a `mix`, all tokens take the stack's one adapter.

    For the embedding, `x` is the tokens themselves.
    """
    adapters, rank = factors.a_LNRI.shape[1:3]

    def add(first: Array | int, count: int) -> Array:
        def side_by_side(factor: Array) -> Array:
            sizes = 1, count, *factor.shape[2:]
            own = jax.lax.dynamic_slice(factor, (layer, first, 0, 0), sizes, allow_negative_indices=False)
            return from_bits(own, dtype).astype(dtype).reshape(count * rank, -1)

        a_RI = side_by_side(factors.a_LNRI)
        inner_BTR = checkpoint_name(a_RI.T[x_BTI] if x_BTI.ndim == 2 else matmul(x_BTI, a_RI), "projection")
        if mix is not None:
            inner_BTR = jnp.where(mix.index_BT[..., None] == first + jnp.arange(count * rank) // rank, inner_BTR, 0)
        # This product stays apart from the base's until float32: bfloat16 weights would swallow a small update.
        return y_BTO + matmul(inner_BTR, side_by_side(factors.b_LNRO).T)

    if mix is None or (in_use_N := mix.in_use_N) is None:
        return add(0, adapters)
    none_one_or_all = [lambda: y_BTO, lambda: add(in_use_N.argmax(), 1), lambda: add(0, adapters)]
    return jax.lax.switch(in_use_N.sum(), none_one_or_all[: adapters + 1])
