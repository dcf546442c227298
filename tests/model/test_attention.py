"""Every attention against the plain formula."""

import contextlib
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas.ops.tpu import ragged_paged_attention as ragged

from gzero_jax.engine.sampling.batches import DecodeBatch
from gzero_jax.model.attention import gpu, tpu
from gzero_jax.model.attention.cache import HeadMajorCache, InterleavedCache
from gzero_jax.model.attention.gpu import cudnn_attention, triton_paged_attention
from gzero_jax.model.attention.packed import blocked_attention
from gzero_jax.model.attention.paged import paged_attention
from gzero_jax.model.attention.plain import plain_packed_attention, plain_paged_attention
from gzero_jax.model.attention.tpu import mosaic_paged_attention, ragged_paged_attention, splash_attention
from gzero_jax.scheduling.block_manager import Sequence
from gzero_jax.scheduling.config import SchedulerConfig
from gzero_jax.scheduling.scheduler import Scheduler
from tests import engines

pytestmark = pytest.mark.integration

KV_HEADS, GROUP, HEAD_DIM, PAGE_SIZE = 2, 2, 128, 64


def normal(seed, *shape):
    return jnp.asarray(np.random.default_rng(seed).normal(0, 0.4, shape), jnp.float32)


def plain(q, k, v, mask):
    scores = jnp.where(mask, jnp.einsum("tkgh,skh->kgts", q, k), -jnp.inf)
    return jnp.einsum("kgts,skh->tkgh", jax.nn.softmax(scores), v)


def on_two_cores(*inputs):
    """The slower interpreter gives each core its own memory, and fails on a read out of bounds."""
    with pltpu.force_tpu_interpret_mode(pltpu.InterpretParams(num_cores_or_threads=2)):
        return jax.block_until_ready(mosaic_paged_attention(*inputs, megacore=True))


def in_chunks_of_one_block(*inputs):
    with mock.patch.object(tpu, "_QUERY_BLOCKS_AT_ONCE", 1):
        return splash_attention(*inputs, 128, interpret=True)


def head_by_head(*inputs):
    with mock.patch.object(gpu, "_MOST_SCORES", 1):
        return cudnn_attention(*inputs, stand_in=True)


def four_slots_at_once(kernel):
    return mock.patch.object(tpu, "_MOST_TABLE_ENTRIES", 4 * tpu.LANE_WIDTH)(lambda *inputs: PAGED[kernel](*inputs))


def by_the_ragged_kernels_reference(q, cache, pages, lengths, depth=None, calls=None):
    """No interpreter runs the kernel, so its own checks and its reference get what we would hand it."""

    def reference(q, store, num_kv_pages_per_block, num_queries_per_block, **sequences):
        blocks = {"num_kv_pages_per_block": num_kv_pages_per_block, "num_queries_per_block": num_queries_per_block}
        if calls is not None:
            calls.append(sequences | blocks)
        ragged.dynamic_validate_inputs(q, store, **sequences, **blocks)
        return ragged.ref_ragged_paged_attention(q, store, **sequences)

    with mock.patch.object(ragged, "ragged_paged_attention", reference):
        cache = InterleavedCache.of(*(x.astype(jnp.float32) for x in cache))
        return ragged_paged_attention(q, cache, pages, lengths, jnp.zeros_like(lengths) if depth is None else depth)


PACKED = {
    "xla": lambda *inputs: blocked_attention(*inputs, 128),
    "splash": lambda *inputs: splash_attention(*inputs, 128, interpret=True),
    "splash in chunks": in_chunks_of_one_block,
    "cudnn's reference": lambda *inputs: cudnn_attention(*inputs, stand_in=True),
    "cudnn's reference, head by head": head_by_head,
    "plain": plain_packed_attention,
}
PAGED = {
    "mosaic": lambda *inputs: mosaic_paged_attention(*inputs, megacore=False, interpret=True),
    "mosaic on two cores": on_two_cores,
    "triton": lambda *inputs: triton_paged_attention(*inputs, interpret=True),
    "ragged's reference": by_the_ragged_kernels_reference,
    "mosaic in parts": four_slots_at_once("mosaic"),
    "ragged's reference in parts": four_slots_at_once("ragged's reference"),
    "plain": plain_paged_attention,
}


@pytest.mark.parametrize("kernel", PACKED)
def test_packed_attention_and_its_gradients_match_plain_attention(kernel):
    # A prompt with three answers, another with one, then padding. Each answer sees its prompt and itself.
    pieces = [("a", 0, 100), ("a", 1, 150), ("a", 2, 140), ("a", 3, 20), ("b", 0, 30), ("b", 1, 60)]
    pieces += [(f"pad{n}", 0, 1) for n in range(12)]
    tree, branch = (np.repeat([piece[i] for piece in pieces], [piece[2] for piece in pieces]) for i in (0, 1))
    mask = np.tril((tree[:, None] == tree) & ((branch == 0) | (branch[:, None] == branch)))
    visible_until = jnp.asarray(len(mask) - mask[::-1].argmax(axis=0))
    inputs = (
        normal(0, 512, KV_HEADS, GROUP, HEAD_DIM),
        normal(1, 512, KV_HEADS, HEAD_DIM),
        normal(2, 512, KV_HEADS, HEAD_DIM),
    )

    def with_gradients(function):
        def run(*inputs):
            attn_out, pull_back = jax.vjp(function, *inputs)
            return attn_out, *pull_back(normal(3, *attn_out.shape))

        return jax.block_until_ready(jax.jit(run)(*inputs))

    actual = with_gradients(lambda q, k, v: PACKED[kernel](q, k, v, visible_until))
    for ours, expected in zip(actual, with_gradients(lambda q, k, v: plain(q, k, v, mask)), strict=True):
        np.testing.assert_allclose(ours, expected, atol=2e-5)


@pytest.mark.parametrize("kernel", ["xla", *PAGED])
def test_paged_attention_matches_plain_attention(kernel):
    lengths, shared = np.array([130, 0, 1, 500, 129, 64], np.int32), np.array([2, 0, 0, 0, 2, 0], np.int32)
    pages = np.random.default_rng(0).permutation(48).astype(np.int32).reshape(6, 8)
    pages[4, :2] = pages[0, :2]
    q = normal(0, 6, KV_HEADS, GROUP, HEAD_DIM)
    cache = HeadMajorCache(*(normal(seed, KV_HEADS, 48, PAGE_SIZE, HEAD_DIM).astype(jnp.bfloat16) for seed in (1, 2)))
    exact = HeadMajorCache(*(store.astype(jnp.float32) for store in cache))

    if kernel == "xla":
        attn_out = jax.jit(lambda q, *rest: paged_attention(q, exact.read, *rest, 4))(q, pages, lengths, shared)
    else:  # Triton's kernel rounds to the cache's dtype on the way, so only float32 shows it to be exact.
        attn_out = np.asarray(PAGED[kernel](q, exact if kernel == "triton" else cache, pages, lengths))

    assert not attn_out[1].any()
    for slot in np.flatnonzero(lengths):
        k, v = (np.asarray(x)[:, pages[slot]].reshape(KV_HEADS, -1, HEAD_DIM).swapaxes(0, 1) for x in exact)
        expected = plain(q[slot, None], k, v, np.arange(len(k)) < lengths[slot])[0]
        np.testing.assert_allclose(attn_out[slot], expected, atol=1e-5)


@pytest.mark.parametrize("kv_heads", range(1, 17))
def test_we_know_which_heads_the_ragged_kernel_takes(kv_heads):
    with contextlib.nullcontext() if tpu.fits_the_ragged_kernel(kv_heads) else pytest.raises(ValueError, match="tiled"):
        ragged.kernel.get_min_heads_per_blk(4 * kv_heads, 2 * kv_heads, jnp.bfloat16, jnp.bfloat16)


def test_a_scheduled_step_reads_each_sequences_cache_once_however_many_drafts_it_checks():
    config = SchedulerConfig(1, 48, (4, 32), 64, 15, 1 / 256, 1e-2, slots_per_read=tpu.SLOTS_PER_BLOCK)
    scheduler, prompts = Scheduler(config), [70, 250, 5, 190, 130]
    for seed, (prompt, hit_rate) in enumerate(zip(prompts, [0.1, 0.99, 0.5, 0.8, 0.6], strict=True)):
        scheduler.add(Sequence(engines.request(engines.tokens(prompt, seed), 100), hit_rate=hit_rate))
    scheduler.admit()
    batch = jax.tree.map(lambda x: x[0], DecodeBatch.of(schedule := scheduler.schedule(), 8, 1))
    busy = (batch.tokens_left_BS > 0) & (batch.depth_BS < 14)  # The device checks fewer than it may.
    lengths, depth = busy * (batch.positions_BS + batch.depth_BS + 1), jnp.asarray(busy * batch.depth_BS)
    assert max(schedule.drafts[0]) == 15

    q, calls = normal(0, 32, KV_HEADS, GROUP, HEAD_DIM), []
    cache = HeadMajorCache(*(normal(seed, KV_HEADS, 48, PAGE_SIZE, HEAD_DIM) for seed in (1, 2)))
    inputs = jnp.asarray(batch.pages_BSN), jnp.asarray(lengths)
    expected = plain_paged_attention(q, cache, *inputs)
    np.testing.assert_allclose(by_the_ragged_kernels_reference(q, cache, *inputs, depth, calls), expected, atol=1e-5)
    stand_in = ragged_paged_attention(q, InterleavedCache.of(*cache), *inputs, depth, stand_in=True)
    np.testing.assert_allclose(stand_in, expected, atol=1e-5)

    # The kernel reads a run's keys for each block of queries that the run reaches into, and one for an idle slot.
    (call,) = calls
    runs, block = int(call["num_seqs"][0]), call["num_queries_per_block"]
    blocks = (call["cu_q_lens"][1:] - 1) // block - call["cu_q_lens"][:-1] // block + 1
    read = int((blocks * call["kv_lens"])[:runs].sum()) - (~busy).sum()
    assert read == sum(prompts) + (depth > 0).sum() and lengths.sum() > 8 * read
