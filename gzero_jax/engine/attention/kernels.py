"""The attention kernels by name, and which of them a machine can take."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from gzero_jax.config import EngineConfig
from gzero_jax.engine.mesh.hardware import Hardware
from gzero_jax.errors import UserError
from gzero_jax.model.attention import gpu, tpu
from gzero_jax.model.attention.packed import blocked_attention
from gzero_jax.model.attention.paged import Cache, paged_attention
from gzero_jax.model.cpu import from_bits

XLA = "xla"
"""Attention from XLA's own operations, which runs anywhere and in any dtype."""


class Kernels(NamedTuple):
    """The names of the two attention kernels. Each field has a flag of its name."""

    packed_attention: str = XLA
    """The kernel for prefill, scoring and training."""
    paged_attention: str = XLA
    """The kernel for decoding."""

    @classmethod
    def preferred(cls, config: EngineConfig, hardware: Hardware, dtype: str) -> "Kernels":
        """The kernels that the flags name, and otherwise the platform's own, which have yet to pass their trial."""
        own = _BY_PLATFORM.get(hardware.platform, cls()) if dtype == "bfloat16" else cls()
        named = {kind: name for kind in cls._fields if (name := getattr(config, kind)) != "auto"}
        for kind, name in named.items():
            if name not in (XLA, getattr(own, kind)):
                raise UserError(f"--{kind}={name} does not run on {hardware.kind} in {dtype}. Leave the flag out.")
        return own._replace(**named)

    def describe(self, emulated: bool) -> str:
        """The kernels in words. Under emulation, it also says what runs in their place."""
        stand_ins = {XLA: "", "cudnn": " (JAX's reference stands in)"}
        packed, paged = (name + (stand_ins.get(name, " (interpreted)") if emulated else "") for name in self)
        return f"{packed} for packed sequences, {paged} for decoding"


_BY_PLATFORM = {"tpu": Kernels("splash", "mosaic"), "gpu": Kernels("cudnn", "triton")}


def attend_packed(
    kernel: str, hardware: Hardware, q_TKGH: Array, k_TKH: Array, v_TKH: Array, visible_until_T: Array
) -> Array:
    head_dim = q_TKGH.shape[-1]
    if kernel == XLA:
        return blocked_attention(q_TKGH, k_TKH, v_TKH, visible_until_T, hardware.attention_block)
    q_TKGH, k_TKH, v_TKH = (_padded(hardware, x) for x in (q_TKGH, k_TKH, v_TKH))
    if kernel == "splash":
        block = hardware.attention_block
        attn_out_TKGH = tpu.splash_attention(q_TKGH, k_TKH, v_TKH, visible_until_T, block, interpret=hardware.emulated)
    else:
        attn_out_TKGH = gpu.cudnn_attention(q_TKGH, k_TKH, v_TKH, visible_until_T, stand_in=hardware.emulated)
    return attn_out_TKGH[..., :head_dim]


def attend_paged(
    kernel: str, hardware: Hardware, q_SKGH: Array, cache: Cache, pages_SN: Array, lengths_S: Array, shared_S: Array
) -> Array:
    """Paged attention by the named kernel. The cache holds what `as_cached` gives."""

    def attend(q_SKGH: Array, cache: Cache, pages_SN: Array, lengths_S: Array, shared_S: Array) -> Array:
        inputs = q_SKGH, cache, pages_SN, lengths_S
        if kernel == "mosaic":
            return tpu.mosaic_paged_attention(*inputs, hardware.megacore, interpret=hardware.emulated)
        if kernel == "triton":
            return gpu.triton_paged_attention(*inputs, interpret=hardware.emulated)
        return paged_attention(*inputs, shared_S, min(hardware.pages_at_once, max(4, 2 * len(q_SKGH))))

    inputs = _padded(hardware, q_SKGH), cache, pages_SN, lengths_S, shared_S
    # Only the TPU's kernel carries anything from one slot to the next.
    few = math.gcd(len(q_SKGH), 4 if kernel == "mosaic" else 1)
    attn_out_SKGH = _on_few_pages(attend, few, *inputs) if hardware.emulated else attend(*inputs)
    return attn_out_SKGH[..., : q_SKGH.shape[-1]]


def as_cached(hardware: Hardware, x: Array) -> Array:
    """Keys or values as the cache holds them.

    An emulated cache keeps bfloat16 as its bits, because XLA's CPU code would widen all of it to write one token.
    """
    x = _padded(hardware, x)
    return jax.lax.bitcast_convert_type(x, jnp.uint16) if hardware.emulated and x.dtype == jnp.bfloat16 else x


def _padded(hardware: Hardware, x: Array) -> Array:
    """Heads with zeros up to a size that the kernels take. They change no score, because the queries come scaled."""
    extra = hardware.padded_head_dim(x.shape[-1]) - x.shape[-1]
    return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, extra)]) if extra else x


def _on_few_pages(attend: Callable[..., Array], few: int, q_SKGH: Array, cache: Cache, *by_slot: Array) -> Array:
    """Attends `few` slots at a time, with only their pages.

    An interpreter copies its inputs at each step of its grid.
    """

    def few_slots(inputs: tuple[Array, ...]) -> Array:
        q_FKGH, pages_FN, *rest = inputs
        used_C, renumbered_FN = jnp.unique(pages_FN, size=pages_FN.size, return_inverse=True)
        return attend(q_FKGH, Cache(*(from_bits(x, jnp.bfloat16) for x in cache.read(used_C))), renumbered_FN, *rest)

    grouped = tuple(x.reshape(-1, few, *x.shape[1:]) for x in (q_SKGH, *by_slot))
    return jax.lax.map(few_slots, grouped).reshape(q_SKGH.shape)
