"""Small, awkward inputs for a kernel, with one device's share of the model's heads or a few of its experts."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gzero_jax.engine.kernels import dispatch
from gzero_jax.engine.kernels.dispatch import PagedSlots
from gzero_jax.engine.mesh.plan import ExecutionPlan
from gzero_jax.model.attention.cache import Cache, HeadMajorCache
from gzero_jax.model.attention.plain import plain_packed_attention, plain_paged_attention
from gzero_jax.model.experts import Frozen, Settings, mix
from gzero_jax.model.grouped_matmul import Matrices
from gzero_jax.model.matmul import contract
from gzero_jax.policy import SequenceGroup
from gzero_jax.pretrained.quantization import quantize
from gzero_jax.scheduling.block_manager import PAGE_SIZE
from gzero_jax.scheduling.packing import pack

_EDGE_CASES = 8
_MOST_PAGES = 16
# Pages times key-value heads: more than a chip's own caches hold, and quick to make.
_POOL = 4096
_LAYERS = 8
_EXPERTS = 8
_TOKENS_OF_EXPERTS = 150

Results = tuple[Array, ...]
"""A trial's outputs, each with tokens on its first axis."""


class Trial(NamedTuple):
    run: Callable[..., Results]
    """Computes the results, given a kernel's name and the inputs."""
    inputs: Callable[[str], tuple[Any, ...]]
    """Gives the inputs as the named kernel takes them."""
    expected: Callable[[], Results]
    """Computes the plain formula's results: once for all kernels, and not at all if their trials are cached."""


def packed_trial(plan: ExecutionPlan) -> Trial:
    """A trial on one pack of several blocks: prompts with a common prefix, several answers to each, and padding."""
    hardware = plan.mesh_context.hardware
    kv_heads, group, head_dim = plan.memory.heads_per_device
    tokens = (2 if hardware.emulated else 4) * hardware.attention_block
    piece = (0,) * (tokens // 16 - 1)
    groups = [
        SequenceGroup((*piece, *piece, 1, 1), (5 * piece, 3 * piece)),
        SequenceGroup((*piece, 2, 2), (piece, (0,))),
        SequenceGroup((3, 3), (3 * piece,)),
    ]
    (batch,) = pack(groups, {tokens: 1})
    q, cotangent, k, v = _normal(*2 * [(tokens, kv_heads, group, head_dim)], *2 * [(tokens, kv_heads, head_dim)])
    inputs = tuple(x.astype(jnp.bfloat16) for x in (_as_queries(q), k, v)), batch.packed.visible_until_BT[0], cotangent

    def with_gradients(attend: Callable[..., Array], qkv: Results, visible_until: Array, cotangent: Array) -> Results:
        attn_out, pull_back = jax.vjp(lambda *qkv: attend(*qkv, visible_until), *qkv)
        return attn_out, *pull_back(cotangent)

    def run(kernel: str, *inputs: Any) -> Results:
        return with_gradients(lambda *arrays: dispatch.attend_packed(kernel, hardware, *arrays), *inputs)

    plain = jax.jit(functools.partial(with_gradients, plain_packed_attention))
    return Trial(run, lambda _: inputs, functools.cache(lambda: plain(*inputs)))


def paged_trial(plan: ExecutionPlan) -> Trial:
    """A trial of a decode step's attention, with the run's slots and page table: it stores a token, and then attends.

    Slots are idle, at a page's edge or several blocks long. Their pages are shuffled, and some are shared. Past the
    first few, every other slot checks a draft, so that a kernel's time shows whether it reads those pages again.
    """
    hardware = plan.mesh_context.hardware
    kv_heads, group, head_dim = plan.memory.heads_per_device
    slots = max(2 * _EDGE_CASES, 0 if hardware.emulated else plan.batch_sizes[-1])
    used = min(plan.pages_per_sequence, _MOST_PAGES)
    random = np.random.default_rng(0)
    lengths = random.integers(PAGE_SIZE + 1, used * PAGE_SIZE, slots, np.int32)
    lengths[2:_EDGE_CASES] = 0, 1, 0, PAGE_SIZE, PAGE_SIZE + 1, used * PAGE_SIZE

    # Each slot writes to a page of its own. It takes the earlier ones from a pool, which keeps the cache small.
    pool = min(slots * used, max(used, _POOL // kv_heads))
    pages = np.zeros((slots, plan.pages_per_sequence), np.int32)
    pages[:, :used] = slots + random.permutation(slots * used).reshape(slots, used) % pool
    pages[1, 0] = pages[0, 0]
    shared = (np.arange(slots) < 2).astype(np.int32)
    own, (last_page, offset) = np.arange(slots), np.divmod(np.maximum(lengths - 1, 0), PAGE_SIZE)
    pages[own, last_page] = own

    depth = np.zeros(slots, np.int32)
    for draft in range(_EDGE_CASES + 1, slots, 2):
        if offset[draft - 1] + 1 < PAGE_SIZE:
            pages[draft], lengths[draft], depth[draft] = pages[draft - 1], lengths[draft - 1] + 1, 1
            own[draft], offset[draft] = draft - 1, offset[draft - 1] + 1

    q, *new = _normal((slots, kv_heads, group, head_dim), *2 * [(slots, kv_heads, head_dim)])
    q, new = _as_queries(q), [x.astype(jnp.bfloat16) for x in new]
    stores = [x.astype(jnp.bfloat16) for x in _normal(*2 * [(kv_heads, slots + pool, PAGE_SIZE, head_dim)])]

    def inputs(kernel: str) -> tuple[Any, ...]:
        cache = dispatch.cache_layout(kernel).of(*(dispatch.as_cached(hardware, store) for store in stores))
        written = [dispatch.as_cached(hardware, x) for x in new]
        return q, cache, written, own * PAGE_SIZE + offset, PagedSlots(pages, lengths, shared, depth)

    def run(kernel: str, q: Array, cache: Cache, new: list[Array], slot_mapping: Array, seen: PagedSlots) -> Results:
        def layer(cache: Cache, _: None) -> tuple[Cache, Array]:
            cache = cache.write(new[0], new[1], slot_mapping)
            return cache, dispatch.attend_paged(kernel, hardware, q, cache, seen)

        # In a loop, as in the decoder, so that the time is that of writing in place.
        return (jax.lax.scan(layer, cache, length=1 if hardware.emulated else _LAYERS)[1].mean(axis=0),)

    def expected() -> Results:
        written = [store.copy() for store in stores]
        for store, x in zip(written, new, strict=True):
            store[:, own, offset] = x.swapaxes(0, 1)
        return (jax.jit(plain_paged_attention)(q, HeadMajorCache(*written), pages[:, :used], lengths),)

    return Trial(run, inputs, functools.cache(expected))


def experts_trial(plan: ExecutionPlan) -> Trial:
    """A trial on the second of two layers. One expert has no token, and some tokens go to another device's."""
    architecture, hardware = plan.memory.architecture, plan.mesh_context.hardware
    hidden, width = architecture.expert_shape("up_proj")
    tokens = _TOKENS_OF_EXPERTS
    choices = np.tile([-1, 0, *range(2, _EXPERTS + 1)], (tokens, 1))
    chosen = np.random.default_rng(0).permuted(choices, axis=1)[:, :2]
    x, cotangent, weights, *stacks = _normal(
        *2 * [(tokens, width)], chosen.shape, (2 * _EXPERTS, 2 * hidden, width), (2 * _EXPERTS, width, hidden)
    )
    gate_up, down = (_as_experts(each / math.sqrt(each.shape[-1]), plan.memory.quantized) for each in stacks)
    inputs = Frozen(jnp.array(chosen), _EXPERTS + jnp.arange(_EXPERTS), gate_up, down), x, weights, cotangent

    def with_gradients(mixture: Callable[..., Array], frozen: Frozen, x: Array, weights: Array, dy: Array) -> Results:
        y, pull_back = jax.vjp(functools.partial(mixture, frozen), x, weights)
        return y, jnp.concatenate(pull_back(dy), axis=-1)

    def run(kernel: str, *inputs: Any) -> Results:
        settings = Settings(hardware.grouped_matmul(kernel), _EXPERTS, jnp.bfloat16)
        return with_gradients(functools.partial(mix, settings), *inputs)

    plain = jax.jit(functools.partial(with_gradients, _through_every_expert))
    return Trial(run, lambda _: inputs, functools.cache(lambda: plain(*inputs)))


def _as_experts(stack_EOI: Any, quantized: bool) -> Matrices:
    if quantized:
        return Matrices(*map(jnp.stack, zip(*map(quantize, stack_EOI), strict=True)))
    return Matrices(stack_EOI.astype(jnp.bfloat16), None)


def _through_every_expert(frozen: Frozen, x_TD: Array, weights_TC: Array) -> Array:
    gate_up_EFD, down_EDF = (
        (values.astype(jnp.float32) * (1 if scales is None else scales[..., None]))[frozen.places_E]
        for values, scales in (frozen.gate_up, frozen.down)
    )
    weights_TE = (jax.nn.one_hot(frozen.chosen_TC, len(down_EDF)) * weights_TC[..., None]).sum(axis=1)
    gate_TEF, up_TEF = jnp.split(contract("td,efd->tef", x_TD, gate_up_EFD), 2, axis=-1)
    return contract("tef,edf->td", jax.nn.silu(gate_TEF) * up_TEF * weights_TE[..., None], down_EDF)


def _normal(*shapes: tuple[int, ...]) -> list[Any]:
    random = np.random.default_rng(0)
    return [random.standard_normal(shape, np.float32) for shape in shapes]


def _as_queries(normal: np.ndarray) -> np.ndarray:
    """Random queries, scaled so that a few keys take most of the weight and a wrong one shows."""
    return 2 * normal / math.sqrt(normal.shape[-1])
