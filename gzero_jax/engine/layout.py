"""Every size that a compiled program depends on, chosen once from the model, the hardware and the limits.

A lane is one position on the data and FSDP axes. It takes one packed row at a time, and has its own decode
slots and cache pages; the tensor axis splits each lane's heads.
"""

import math
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from gzero_jax.config import EngineConfig
from gzero_jax.engine.hardware import Hardware
from gzero_jax.engine.scheduler import PAGE, Scheduler
from gzero_jax.engine.sharding import Rules, build_mesh
from gzero_jax.errors import UserError
from gzero_jax.model.tpu_attention import LANE_WIDTH
from gzero_jax.policy import Limits, Request, Role
from gzero_jax.pretrained.architecture import Architecture

# Shares of a device's memory, after the weights.
_CACHE_SHARE = 0.5
_SAVED_ACTIVATIONS_SHARE = 0.06


@dataclass(frozen=True)
class Target:
    """What the programs are specialised on besides their arguments' shapes."""

    mesh: Mesh
    hardware: Hardware
    dtype: str
    kernels: bool

    @property
    def lanes(self) -> int:
        return self.mesh.shape["data"] * self.mesh.shape["fsdp"]

    @property
    def attention_dtype(self) -> str:
        return self.hardware.attention_dtype(self.dtype)

    def rules(self, column: str) -> Rules:
        return Rules(self.mesh, column)


@dataclass(frozen=True)
class Layout:
    """Counts are per lane."""

    target: Target
    batch_sizes: tuple[int, ...]
    """Decode slots, ascending. The smaller sizes serve the tail."""
    pages: int
    pages_per_sequence: int
    prefill_lengths: tuple[int, ...]
    row_lengths: tuple[int, ...]
    """For scoring and training, ascending. There are at most three, because each takes minutes to compile."""
    longest_saved_row: int
    """Training keeps the projections of rows up to this length, and recomputes those of longer ones."""
    room_to_fold: bool
    """Whether a second copy of the weights, with an adapter folded in, is small beside the memory."""

    @classmethod
    def choose(
        cls, config: EngineConfig, architecture: Architecture, limits: Limits, devices: Sequence[jax.Device]
    ) -> "Layout":
        hardware = Hardware.of(devices[0])
        mesh = build_mesh(config.mesh, architecture, devices)
        dtype = config.dtype if config.dtype != "auto" else "bfloat16" if hardware.native_bfloat16 else "float32"
        kernels = hardware.platform == "tpu" and dtype == "bfloat16" and architecture.head_dim % LANE_WIDTH == 0
        target = Target(mesh, hardware, dtype, kernels)

        parameters = sum(math.prod(shape) for shape in architecture.tensor_shapes().values())
        weight_bytes = parameters * jnp.dtype(dtype).itemsize * mesh.shape["data"] // mesh.size
        lane_bytes = max(0, hardware.memory - weight_bytes) * mesh.shape["tensor"]
        slots = math.ceil((config.decode_slots or hardware.decode_slots) / target.lanes)
        pages_per_sequence = math.ceil(limits.sequence / PAGE)
        saved_per_token = 4 * architecture.layers * sum(map(architecture.size, 2 * ("embed", "heads", "kv", "mlp")))
        block = hardware.attention_block
        return cls(
            target=target,
            batch_sizes=_batch_sizes(slots),
            pages=_pages(config, architecture, target, slots, pages_per_sequence, lane_bytes),
            pages_per_sequence=_round_up(pages_per_sequence, 8),
            prefill_lengths=_prefill_lengths(block, _round_up(limits.sequence, block)),
            row_lengths=_row_lengths(config.micro_batch_tokens or hardware.shortest_row, limits.exchange, block),
            longest_saved_row=int(_SAVED_ACTIVATIONS_SHARE * lane_bytes / saved_per_token),
            room_to_fold=weight_bytes < hardware.memory / 8,
        )

    def scheduler(self, queue: deque[Request], adapted: Iterable[Role]) -> Scheduler:
        """`adapted` are the roles that have an adapter, in the order of the adapters."""
        return Scheduler(
            queue,
            {role: index for index, role in enumerate(adapted)},
            lanes=self.target.lanes,
            pages=self.pages,
            pages_per_sequence=self.pages_per_sequence,
            batch_sizes=self.batch_sizes,
            prefill_lengths=self.prefill_lengths,
        )

    def describe(self) -> str:
        target = self.target
        mesh = ",".join(f"{axis}={size}" for axis, size in target.mesh.shape.items())
        return (
            f"{target.mesh.size} x {target.mesh.devices.flat[0].device_kind} ({mesh}), {target.dtype}, "
            f"{self.batch_sizes[-1] * target.lanes} decode slots, {self.pages * PAGE * target.lanes:,} cached tokens"
        )


def _pages(
    config: EngineConfig, architecture: Architecture, target: Target, slots: int, per_sequence: int, lane_bytes: int
) -> int:
    fewest = per_sequence + 1  # The longest sequence, and the page that idle slots write to.
    if config.cache_tokens:
        if config.cache_tokens < fewest * PAGE * target.lanes:
            raise UserError(
                f"--cache_tokens={config.cache_tokens} cannot hold the longest prompt and answer. "
                f"Raise it to {fewest * PAGE * target.lanes}, or lower the token limits."
            )
        return config.cache_tokens // (PAGE * target.lanes)
    page_bytes = 2 * PAGE * architecture.layers * architecture.size("kv") * jnp.dtype(target.attention_dtype).itemsize
    wanted = slots * min(per_sequence, (target.hardware.cached_tokens_per_slot or per_sequence * PAGE) // PAGE)
    return max(fewest, min(wanted + 1, int(_CACHE_SHARE * lane_bytes / page_bytes)))


def _batch_sizes(slots: int) -> tuple[int, ...]:
    """Each size is a compilation, so they are a matrix unit's 8 rows apart at least, with one more for stragglers."""
    sizes = {4, *(_round_up(math.ceil(slots * share), 8) for share in (1, 3 / 4, 1 / 2, 1 / 4, 1 / 8, 1 / 16))}
    return tuple(sorted({min(size, slots) for size in sizes}))


def _prefill_lengths(shortest: int, longest: int) -> tuple[int, ...]:
    return (longest,) if shortest >= longest else (shortest, *_prefill_lengths(4 * shortest, longest))


def _row_lengths(shortest: int, longest: int, block: int) -> tuple[int, ...]:
    shortest, longest = _round_up(shortest, block), _round_up(longest, block)
    if longest <= 2 * shortest:
        return tuple(sorted({shortest, max(shortest, longest)}))
    return shortest, _round_up(math.isqrt(shortest * longest), block), longest


def _round_up(value: int, multiple: int) -> int:
    return math.ceil(value / multiple) * multiple
