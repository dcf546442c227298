"""Both attentions as Pallas kernels, for bfloat16 on a TPU. Each runs on one device's share of the heads."""

import contextlib
import math
from collections.abc import Callable
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas.ops.tpu import paged_attention as paged
from jax.experimental.pallas.ops.tpu import ragged_paged_attention as ragged
from jax.experimental.pallas.ops.tpu import splash_attention as splash

from gzero_jax.model.attention.cache import HeadMajorCache, InterleavedCache
from gzero_jax.model.attention.packed import visible
from gzero_jax.model.attention.plain import plain_ragged_attention

LANE_WIDTH = 128
"""The width of a TPU's vector lanes. The kernels need heads whose size is a multiple of it."""

SLOTS_PER_BLOCK = 16
"""The ragged kernel reads a sequence's cache once for each such block that holds some of its queries."""

_PAGES_PER_BLOCK = 8
_QUERY_BLOCKS_AT_ONCE = 4
# The paged kernels keep their page table in SMEM, which has 1 MiB. This many entries leave half of it free.
_MOST_TABLE_ENTRIES = 128 * 1024


def queries_at_once(tokens: int, block: int) -> int:
    return math.gcd(tokens, _QUERY_BLOCKS_AT_ONCE * block)


def splash_attention(
    q_TKGH: Array, k_TKH: Array, v_TKH: Array, visible_until_T: Array, block: int, interpret: bool = False
) -> Array:
    """`blocked_attention` as a kernel. It too skips the blocks that the mask hides.

    The kernel takes its mask as a matrix, so it gets a chunk of the queries at a time, and no T × T array exists.
    """
    tokens = len(q_TKGH)
    chunk = queries_at_once(tokens, block)
    sizes = splash.BlockSizes(
        block_q=block, block_kv=block, block_q_dkv=block, block_kv_dkv=block, block_q_dq=block, block_kv_dq=block
    )

    def attend(q_CKGH: Array, index_C: Array, k_KTH: Array, v_KTH: Array) -> Array:
        mask_CT = visible(index_C, jnp.arange(tokens), visible_until_T)
        kernel = splash.make_splash_mha_single_device(
            mask_CT[None], block_sizes=sizes, residual_checkpoint_name="attention", interpret=interpret
        )
        # JAX turns this flag into a traced value and then branches on it. It only names a profiler scope.
        kernel.fwd_mask_info = kernel.fwd_mask_info._replace(is_dynamic_mask=None)
        q_NCH = q_CKGH.reshape(chunk, -1, q_CKGH.shape[-1]).swapaxes(0, 1)
        attn_out_NCH = kernel(q_NCH, k_KTH.astype(q_NCH.dtype), v_KTH.astype(q_NCH.dtype))
        return attn_out_NCH.swapaxes(0, 1).reshape(q_CKGH.shape).astype(jnp.float32)

    # In float32, because the chunks' gradients add up in the dtype that these have.
    keys_and_values = [x.swapaxes(0, 1).astype(jnp.float32) for x in (k_TKH, v_TKH)]
    if chunk == tokens:
        return attend(q_TKGH, jnp.arange(tokens), *keys_and_values)
    without_masks = jax.checkpoint(attend, policy=jax.checkpoint_policies.save_only_these_names("attention"))
    chunks = q_TKGH.reshape(-1, chunk, *q_TKGH.shape[1:]), jnp.arange(tokens).reshape(-1, chunk)
    return jax.lax.map(lambda each: without_masks(*each, *keys_and_values), chunks).reshape(q_TKGH.shape)


def fits_the_ragged_kernel(kv_heads: int) -> bool:
    """Whether a device's keys and values fill whole tiles, in bfloat16."""
    return kv_heads in (1, 2, 4) or kv_heads % 8 == 0


def ragged_paged_attention(
    q_SKGH: Array, cache: InterleavedCache, pages_SN: Array, lengths_S: Array, depth_S: Array, stand_in: bool = False
) -> Array:
    """`paged_attention` as a kernel, in which a sequence's slot and those of its drafts are one run of causal queries.

    No interpreter runs it, so without a TPU plain attention is its `stand_in`, on the same arguments.
    """

    def attend(q_SNH: Array, pages_SN: Array, lengths_S: Array, depth_S: Array) -> Array:
        slots = len(q_SNH)
        is_first_S = (depth_S == 0).at[0].set(True)
        (starts,) = jnp.nonzero(is_first_S, size=slots + 1, fill_value=slots)
        last_S = starts[1:] - 1
        runs = {
            # It starts a copy for every run, and waits only if there is a key.
            "kv_lens": jnp.maximum(lengths_S[last_S], 1),
            "page_indices": pages_SN[last_S],
            "cu_q_lens": starts.astype(jnp.int32),
            "num_seqs": is_first_S.sum(dtype=jnp.int32)[None],
        }
        if stand_in:
            return plain_ragged_attention(q_SNH, cache, **runs)
        return ragged.ragged_paged_attention(
            q_SNH.astype(cache.store.dtype),
            cache.store,
            **runs,
            num_kv_pages_per_block=min(_PAGES_PER_BLOCK, pages_SN.shape[1]),
            num_queries_per_block=math.gcd(SLOTS_PER_BLOCK, slots),
        )

    return _within_smem(attend, q_SKGH, pages_SN, lengths_S, depth_S)


def mosaic_paged_attention(
    q_SKGH: Array, cache: HeadMajorCache, pages_SN: Array, lengths_S: Array, megacore: bool, interpret: bool = False
) -> Array:
    """`paged_attention` as a kernel. With `megacore`, a chip's two cores each take half of the slots."""

    def attend(q_SNH: Array, pages_SN: Array, lengths_S: Array) -> Array:
        return paged.paged_attention(
            q_SNH,
            cache.keys,
            cache.values,
            lengths_S,
            pages_SN,
            pages_per_compute_block=math.gcd(_PAGES_PER_BLOCK, pages_SN.shape[1]),
            megacore_mode="batch" if megacore and len(q_SNH) % 2 == 0 else None,
        )

    # The kernel has no such argument. True asks for the interpreter that compiles, the faster of the two.
    with pltpu.force_tpu_interpret_mode(cast(Any, True)) if interpret else contextlib.nullcontext():
        return _within_smem(attend, q_SKGH, pages_SN, lengths_S)


def _within_smem(
    attend: Callable[..., Array], q_SKGH: Array, pages_SN: Array, lengths_S: Array, *by_slot: Array
) -> Array:
    """Calls a paged kernel on as many slots at a time as SMEM has room for."""
    slots, _, _, head_dim = q_SKGH.shape
    at_once = max(1, _MOST_TABLE_ENTRIES // max(LANE_WIDTH, pages_SN.shape[1]))  # A row may be padded to whole lanes.
    at_once -= at_once % SLOTS_PER_BLOCK if at_once > SLOTS_PER_BLOCK else 0
    inputs = q_SKGH.reshape(slots, -1, head_dim), pages_SN, lengths_S, *by_slot
    parts = [attend(*(x[start : start + at_once] for x in inputs)) for start in range(0, slots, at_once)]
    # A kernel may leave anything in an idle slot's output.
    return jnp.where(lengths_S[:, None, None] > 0, jnp.concatenate(parts), 0).reshape(q_SKGH.shape).astype(jnp.float32)
