"""Both attentions as Pallas kernels, for bfloat16 on a TPU. Each runs on one device's share of the heads."""

import contextlib
import math
from typing import Any, cast

import jax.numpy as jnp
from jax import Array
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas.ops.tpu import paged_attention as paged
from jax.experimental.pallas.ops.tpu import splash_attention as splash

from gzero_jax.model.attention.packed import dense_mask
from gzero_jax.model.attention.paged import Cache

LANE_WIDTH = 128
"""The width of a TPU's vector lanes. The kernels need heads whose size is a multiple of it."""

_PAGES_PER_BLOCK = 8


def splash_attention(
    q_TKGH: Array, k_TKH: Array, v_TKH: Array, visible_until_T: Array, block: int, interpret: bool = False
) -> Array:
    """`blocked_attention` as a kernel. It too skips the blocks that the mask hides."""
    kernel = splash.make_splash_mha_single_device(
        dense_mask(visible_until_T)[None],
        block_sizes=splash.BlockSizes(
            block_q=block, block_kv=block, block_q_dkv=block, block_kv_dkv=block, block_q_dq=block, block_kv_dq=block
        ),
        residual_checkpoint_name="attention",
        interpret=interpret,
    )
    # JAX turns this flag into a traced value and then branches on it. It only names a profiler scope.
    kernel.fwd_mask_info = kernel.fwd_mask_info._replace(is_dynamic_mask=None)
    q_NTH = q_TKGH.reshape(len(q_TKGH), -1, q_TKGH.shape[-1]).swapaxes(0, 1)
    attn_out_NTH = kernel(q_NTH, k_TKH.swapaxes(0, 1), v_TKH.swapaxes(0, 1))
    return attn_out_NTH.swapaxes(0, 1).reshape(q_TKGH.shape).astype(jnp.float32)


def mosaic_paged_attention(
    q_SKGH: Array, cache: Cache, pages_SN: Array, lengths_S: Array, megacore: bool, interpret: bool = False
) -> Array:
    """`paged_attention` as a kernel. With `megacore`, a chip's two cores each take half of the slots."""
    slots, _, _, head_dim = q_SKGH.shape
    # The kernel has no such argument. True asks for the interpreter that compiles, the faster of the two.
    with pltpu.force_tpu_interpret_mode(cast(Any, True)) if interpret else contextlib.nullcontext():
        attn_out_SNH = paged.paged_attention(
            q_SKGH.reshape(slots, -1, head_dim),
            cache.keys,
            cache.values,
            lengths_S,
            pages_SN,
            pages_per_compute_block=math.gcd(_PAGES_PER_BLOCK, pages_SN.shape[1]),
            megacore_mode="batch" if megacore and slots % 2 == 0 else None,
        )
    # The kernel skips an idle slot, and may leave anything in its output.
    return jnp.where(lengths_S[:, None, None] > 0, attn_out_SNH, 0).reshape(q_SKGH.shape)
