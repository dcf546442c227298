"""Both attentions as fused kernels, for bfloat16 on an NVIDIA GPU. Each runs on one device's share of the heads."""

import math
import warnings

import jax
import jax.numpy as jnp
from jax import Array

from gzero_jax.model.attention.cache import HeadMajorCache
from gzero_jax.model.attention.packed import dense_mask

# One page of keys and one of values, twice buffered, take 64 KB: any GPU from Ampere on has that much shared memory.
_PAGES_PER_BLOCK = 1
# A sequence is attended in parts, one for each program of the kernel. Few slots need many parts to keep the GPU busy.
# With many slots the parts' results cost more to write, but a few keep one long sequence from holding up the step.
_PROGRAMS = 2048
_FEWEST_PARTS = 4
_WARPS = 4


def cudnn_attention(q_TKGH: Array, k_TKH: Array, v_TKH: Array, visible_until_T: Array, stand_in: bool = False) -> Array:
    """`blocked_attention` by cuDNN. It has no interpreter, so without a GPU XLA's attention is its `stand_in`."""
    attn_out_TNH = jax.nn.dot_product_attention(
        q_TKGH.reshape(len(q_TKGH), -1, q_TKGH.shape[-1]),
        k_TKH,
        v_TKH,
        mask=dense_mask(visible_until_T),
        scale=1.0,
        is_causal=True,  # The mask says so too, but only this lets cuDNN skip the upper half.
        implementation="xla" if stand_in else "cudnn",
    )
    return attn_out_TNH.reshape(q_TKGH.shape).astype(jnp.float32)


def triton_paged_attention(
    q_SKGH: Array, cache: HeadMajorCache, pages_SN: Array, lengths_S: Array, interpret: bool = False
) -> Array:
    """`paged_attention` as a Pallas kernel. The size of a head has to be a power of two."""
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        # JAX 0.12 has dropped it. Imported this late, its absence would only leave this kernel out.
        from jax.experimental.pallas.ops.gpu import paged_attention as paged

    slots, kv_heads, _, head_dim = q_SKGH.shape
    parts = max(_FEWEST_PARTS, 1 << (_PROGRAMS // (slots * kv_heads) // 2).bit_length())
    attn_out_SNH = paged.paged_attention(
        q_SKGH.reshape(slots, -1, head_dim).astype(cache.keys.dtype),
        cache.keys,
        cache.values,
        pages_SN,
        lengths_S,
        pages_per_compute_block=_PAGES_PER_BLOCK,
        k_splits=math.gcd(parts, pages_SN.shape[1]),
        num_warps=_WARPS,
        interpret=interpret,
    )
    return attn_out_SNH.reshape(q_SKGH.shape).astype(jnp.float32)
