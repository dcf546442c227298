"""Every size that a compiled program depends on, chosen once from the model, the hardware and the limits.

A lane is one position on the data and FSDP axes. It takes one packed row at a time, and has its own decode
slots and cache pages; the tensor axis splits each lane's heads. A replica is the fewest whole hosts that hold
whole copies of the weights. It samples by itself.
"""

import dataclasses
import math
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, Mesh

from gzero_jax.config import Config, EngineConfig
from gzero_jax.engine.footprint import Footprint
from gzero_jax.engine.hardware import Hardware, host_memory
from gzero_jax.engine.kernels import Kernels
from gzero_jax.engine.scheduler import PAGE, Scheduler
from gzero_jax.engine.sharding import MESH_AXES, MeshShape, Rules, arrange
from gzero_jax.errors import UserError
from gzero_jax.machine import Machine
from gzero_jax.policy import Limits, Request, Role
from gzero_jax.pretrained.architecture import Architecture

# Shares of a device's memory, after the weights.
_CACHE_SHARE = 0.5
_SAVED_ACTIVATIONS_SHARE = 0.06
# Of this machine's memory, for the caches of all emulated devices.
_EMULATED_CACHE_SHARE = 0.1
# An estimate has to leave this much of the memory unused to count as a fit.
_MARGIN = 0.1


@dataclass(frozen=True)
class Target:
    """What the programs are specialised on besides their arguments' shapes."""

    mesh: Any
    """A `Mesh`, or an `AbstractMesh` until there are devices."""
    hardware: Hardware
    dtype: str
    kernels: Kernels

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
    """All devices, for scoring and training."""
    replica: Target
    """This host's replica, for sampling."""
    footprint: Footprint
    batch_sizes: tuple[int, ...]
    """Decode slots, ascending. The smaller sizes serve the tail."""
    pages: int
    pages_per_sequence: int
    prefill_lengths: tuple[int, ...]
    row_lengths: tuple[int, ...]
    """For scoring and training, ascending. There are at most three, because each takes minutes to compile."""
    longest_saved_row: int
    room_to_fold: bool
    """Whether a second copy of the weights, with an adapter folded in, is small beside the memory."""
    replica_index: int = 0
    kernels_left_out: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """Those that failed their trial, and how."""

    @classmethod
    def choose(
        cls,
        config: Config,
        architecture: Architecture,
        limits: Limits,
        devices: Sequence[jax.Device],
        hardware: Hardware | None = None,
        per_host: int | None = None,
    ) -> "Layout":
        """`per_host` is for emulation, where a process may stand for several hosts, whose replicas then act as one."""
        per_process = sum(device.process_index == devices[0].process_index for device in devices)
        hardware = hardware or Hardware.of(devices[0])
        layout = cls.size(config, architecture, limits, hardware, len(devices), per_host or per_process)
        _, fsdp, tensor = layout.footprint.mesh
        copies = math.lcm(layout.replica.mesh.size, per_process) // (fsdp * tensor)
        replicas = arrange(devices, (copies, fsdp, tensor))
        own = next(i for i, each in enumerate(replicas) if jax.process_index() in {d.process_index for d in each.flat})
        return dataclasses.replace(
            layout,
            target=dataclasses.replace(layout.target, mesh=Mesh(replicas.reshape(layout.footprint.mesh), MESH_AXES)),
            replica=dataclasses.replace(layout.replica, mesh=Mesh(replicas[own], MESH_AXES)),
            replica_index=own,
        )

    @classmethod
    def size(
        cls, config: Config, architecture: Architecture, limits: Limits, hardware: Hardware, devices: int, per_host: int
    ) -> "Layout":
        """All but the devices. Without `--mesh`, the smallest replica that fits, or else the nearest to a fit."""
        if config.engine.mesh:
            meshes = [MeshShape.parse(config.engine.mesh, devices, hardware.kind)]
        else:
            meshes = list(_candidates(architecture, devices, per_host))
        layouts = [cls._on(mesh, config, architecture, limits, hardware, per_host) for mesh in meshes]
        return min(layouts, key=lambda each: 0 if each.has_room else max(each.estimate().values()))

    @classmethod
    def _on(
        cls, mesh: MeshShape, config: Config, model: Architecture, limits: Limits, hardware: Hardware, per_host: int
    ) -> "Layout":
        engine = config.engine
        dtype = engine.dtype if engine.dtype != "auto" else "bfloat16" if hardware.native_bfloat16 else "float32"
        kernels = Kernels.preferred(engine, hardware, dtype)
        copy, part = mesh.fsdp * mesh.tensor, hardware.smallest_part(math.prod(mesh), per_host)
        target, replica = (
            Target(AbstractMesh(tuple(shape), MESH_AXES), hardware, dtype, kernels)
            for shape in (mesh, mesh._replace(data=math.lcm(copy, part) // copy))
        )
        footprint = Footprint(model, hardware, mesh, dtype, config.lora.lora_rank)
        free, block = max(0, hardware.memory - footprint.weights), hardware.attention_block
        usual_slots = hardware.decode_slots * mesh.tensor / math.lcm(copy, per_host)
        slots = math.ceil(engine.decode_slots / target.lanes or usual_slots)
        pages_per_sequence = math.ceil(limits.sequence / PAGE)
        cache_bytes = _CACHE_SHARE * free
        if hardware.emulated:
            cache_bytes = min(cache_bytes, _EMULATED_CACHE_SHARE * host_memory() / math.prod(mesh))
        return cls(
            target=target,
            replica=replica,
            footprint=footprint,
            batch_sizes=_batch_sizes(slots),
            pages=_pages(engine, target, slots, pages_per_sequence, cache_bytes / footprint.page),
            pages_per_sequence=_round_up(pages_per_sequence, 8),
            prefill_lengths=_prefill_lengths(block, _round_up(limits.sequence, block)),
            row_lengths=_row_lengths(engine.micro_batch_tokens or hardware.shortest_row, limits.exchange, block),
            longest_saved_row=int(_SAVED_ACTIVATIONS_SHARE * free / footprint.saved_per_token),
            room_to_fold=footprint.weights < hardware.memory / 8,
        )

    @property
    def replicas(self) -> int:
        return self.target.lanes // self.replica.lanes

    @property
    def slots(self) -> int:
        """Over all devices."""
        return self.batch_sizes[-1] * self.target.lanes

    @property
    def machine(self) -> Machine:
        target, mesh = self.target, self.footprint.mesh
        return Machine(
            # Without the chip's name, so that nothing takes these timings, or this hour's price, for the chip's.
            kind="cpu (emulating)" if target.hardware.emulated else target.hardware.kind,
            chips=target.mesh.size,
            copies=mesh.data,
            tensor=mesh.tensor,
            slots=self.slots,
            cache_tokens=self.pages * PAGE * target.lanes,
            row_tokens=self.row_lengths[0],
            weight_bytes=jnp.dtype(target.dtype).itemsize,
        )

    @property
    def has_room(self) -> bool:
        return max(self.estimate().values()) <= (1 - _MARGIN) * self.target.hardware.memory

    def saves_projections(self, row_length: int) -> bool:
        """Whether training keeps a row's projections for the backward pass, instead of recomputing them."""
        return row_length <= self.longest_saved_row

    def resident(self) -> dict[str, int]:
        """For each program, the bytes on a device that are there before it starts."""
        footprint = self.footprint
        folded = footprint.weights if self.room_to_fold and footprint.dtype == "float32" else 0
        sampling = footprint.resident + self.pages * footprint.page + folded
        training = footprint.resident + footprint.adapter
        return {
            "prefill": sampling,
            "decode": sampling,
            "score": footprint.resident,
            "train": training,
            "adam": training,
        }

    def estimate(self) -> dict[str, int]:
        """Each program's peak bytes on a device, at its largest shape."""
        footprint, row = self.footprint, self.row_lengths[-1]
        saved = int(row * footprint.saved_per_token) if self.saves_projections(row) else 0
        working = {
            "prefill": footprint.forward(self.prefill_lengths[-1]),
            "decode": footprint.decoding(self.batch_sizes[-1] * footprint.mesh.fsdp),
            "score": footprint.forward(row),
            "train": footprint.training(row) + saved,
            "adam": footprint.adapter,
        }
        return {name: resident + working[name] for name, resident in self.resident().items()}

    def scheduler(self, queue: deque[Request], adapted: Iterable[Role]) -> Scheduler:
        """`adapted` are the roles that have an adapter, in the order of the adapters."""
        return Scheduler(
            queue,
            {role: index for index, role in enumerate(adapted)},
            lanes=self.replica.lanes,
            pages=self.pages,
            pages_per_sequence=self.pages_per_sequence,
            batch_sizes=self.batch_sizes,
            prefill_lengths=self.prefill_lengths,
        )

    def as_json(self) -> dict[str, Any]:
        target = self.target
        return {
            "devices": target.mesh.size,
            "kind": target.hardware.kind,
            "emulated": target.hardware.emulated,
            "mesh": self.footprint.mesh._asdict(),
            "dtype": target.dtype,
            "kernels": target.kernels._asdict(),
            "kernels_left_out": self.kernels_left_out,
        }

    def describe(self) -> str:
        target = self.target
        replicas = f" in {self.replicas} sampling replicas" if self.replicas > 1 else ""
        emulated = "emulated " if target.hardware.emulated else ""
        return (
            f"{target.mesh.size} x {emulated}{target.hardware.kind} ({self.footprint.mesh}), {target.dtype}, "
            f"{self.slots} decode slots{replicas}, {self.machine.cache_tokens:,} cached tokens"
        )


def _candidates(architecture: Architecture, devices: int, per_host: int) -> Iterator[MeshShape]:
    """Smaller replicas first. Within one, tensor parallelism as far as the heads divide, and only then beyond."""
    for copy in (size for size in range(per_host, devices + 1, per_host) if devices % size == 0):
        even = math.gcd(architecture.kv_heads, copy)
        for tensor in (even, *(size for size in (2, 4, 8) if size > even and copy % size == 0)):
            yield MeshShape(devices // copy, copy // tensor, tensor)


def _pages(config: EngineConfig, target: Target, slots: int, per_sequence: int, room: float) -> int:
    fewest = per_sequence + 1  # The longest sequence, and the page that idle slots write to.
    if config.cache_tokens:
        if config.cache_tokens < fewest * PAGE * target.lanes:
            raise UserError(
                f"--cache_tokens={config.cache_tokens} cannot hold the longest prompt and answer. "
                f"Raise it to {fewest * PAGE * target.lanes}, or lower the token limits."
            )
        return config.cache_tokens // (PAGE * target.lanes)
    wanted = slots * min(per_sequence, (target.hardware.cached_tokens_per_slot or per_sequence * PAGE) // PAGE)
    return max(fewest, min(wanted + 1, int(room)))


def _batch_sizes(slots: int) -> tuple[int, ...]:
    """Each size is a compilation, so they are a matrix unit's 8 rows apart at least, with one more for stragglers."""
    sizes = {4, *(_round_up(math.ceil(slots * share), 8) for share in (1, 3 / 4, 1 / 2, 1 / 4, 1 / 8, 1 / 16))}
    return tuple(sorted({min(size, slots) for size in sizes}))


def _prefill_lengths(shortest: int, longest: int) -> tuple[int, ...]:
    return (longest,) if shortest >= longest else (shortest, *_prefill_lengths(4 * shortest, longest))


def _row_lengths(shortest: int, longest: int, block: int) -> tuple[int, ...]:
    shortest, longest = _round_up(shortest, block), _round_up(longest, block)
    if longest <= shortest:
        return (shortest,)
    if longest <= 2 * shortest:
        return shortest, longest, 3 * shortest  # Exchanges of over half a row would each have one to themselves.
    return shortest, _round_up(math.isqrt(shortest * longest), block), longest


def _round_up(value: int, multiple: int) -> int:
    return math.ceil(value / multiple) * multiple
