"""Small, awkward inputs for an attention kernel, with one device's share of the model's heads."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gzero_jax.engine import kernels
from gzero_jax.engine.layout import Layout
from gzero_jax.engine.packing import pack
from gzero_jax.engine.scheduler import PAGE
from gzero_jax.model.paged_attention import Cache
from gzero_jax.model.plain_attention import plain_packed_attention, plain_paged_attention
from gzero_jax.policy import Exchange

_FEWEST_SLOTS, _MOST_PAGES = 8, 16
# Slots times key-value heads: enough work that a timing is not that of the dispatch, and quick to make.
_MOST_HEADS = 256

Results = tuple[Array, ...]
"""Each has tokens on its first axis."""


class Trial(NamedTuple):
    run: Callable[..., Results]
    """(a kernel's name, *inputs) -> its results."""
    inputs: tuple[Any, ...]
    expected: Callable[[], Results]
    """Those of plain attention, computed once for all candidates, and not at all if they are remembered."""


def packed_trial(layout: Layout) -> Trial:
    """A row of several blocks: prompts with a common beginning, several answers to each, and padding."""
    hardware, (kv_heads, group, head_dim) = layout.target.hardware, layout.footprint.heads_per_device
    tokens = (2 if hardware.emulated else 4) * hardware.attention_block
    piece = (0,) * (tokens // 16 - 1)
    exchanges = [
        Exchange((*piece, *piece, 1, 1), (5 * piece, 3 * piece)),
        Exchange((*piece, 2, 2), (piece, (0,))),
        Exchange((3, 3), (3 * piece,)),
    ]
    (batch,) = pack(exchanges, 1, [tokens])
    q, cotangent, k, v = _normal(*2 * [(tokens, kv_heads, group, head_dim)], *2 * [(tokens, kv_heads, head_dim)])
    inputs = tuple(x.astype(jnp.bfloat16) for x in (_as_queries(q), k, v)), batch.rows.reach_RT[0], cotangent

    def with_gradients(attend: Callable[..., Array], qkv: Results, reach: Array, cotangent: Array) -> Results:
        mixed, pull_back = jax.vjp(lambda *qkv: attend(*qkv, reach), *qkv)
        return mixed, *pull_back(cotangent)

    def run(kernel: str, *inputs: Any) -> Results:
        return with_gradients(lambda *arrays: kernels.attend_packed(kernel, hardware, *arrays), *inputs)

    plain = jax.jit(functools.partial(with_gradients, plain_packed_attention))
    return Trial(run, inputs, functools.cache(lambda: plain(*inputs)))


def paged_trial(layout: Layout) -> Trial:
    """Slots that are idle, at a page's edge and several blocks long, on pages in no order. Two share a page."""
    hardware, (kv_heads, group, head_dim) = layout.target.hardware, layout.footprint.heads_per_device
    wanted = 0 if hardware.emulated else min(layout.batch_sizes[-1], _MOST_HEADS // kv_heads)
    slots = _FEWEST_SLOTS * max(1, wanted // _FEWEST_SLOTS)
    used, random = min(layout.pages_per_sequence, _MOST_PAGES), np.random.default_rng(0)
    lengths = random.integers(PAGE + 1, used * PAGE, slots, np.int32)
    lengths[2:8] = 0, 1, 0, PAGE, PAGE + 1, used * PAGE
    pages, shared = np.zeros((slots, layout.pages_per_sequence), np.int32), np.zeros(slots, np.int32)
    pages[:, :used] = random.permutation(slots * used).reshape(slots, used)
    pages[1, 0], shared[:2] = pages[0, 0], 1

    q, *stores = _normal((slots, kv_heads, group, head_dim), *2 * [(kv_heads, slots * used, PAGE, head_dim)])
    q, cache = _as_queries(q), Cache(*(store.astype(jnp.bfloat16) for store in stores))
    return Trial(
        lambda kernel, *inputs: (kernels.attend_paged(kernel, hardware, *inputs),),
        (q, Cache(*(kernels.as_cached(hardware, store) for store in cache)), pages, lengths, shared),
        functools.cache(lambda: (jax.jit(plain_paged_attention)(q, cache, pages[:, :used], lengths),)),
    )


def _normal(*shapes: tuple[int, ...]) -> list[Any]:
    random = np.random.default_rng(0)
    return [random.standard_normal(shape, np.float32) for shape in shapes]


def _as_queries(normal: np.ndarray) -> np.ndarray:
    """Scaled so that a few keys take most of the weight, and a wrong one shows."""
    return 2 * normal / math.sqrt(normal.shape[-1])
