"""The execution plan: every size that a compiled program depends on, chosen once from the model and the hardware.

Scoring and training use all devices. Sampling runs on replicas: the fewest whole hosts that hold whole copies of the
weights.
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

from gzero_jax.config import EngineConfig, LoraConfig
from gzero_jax.engine.attention.kernels import Kernels
from gzero_jax.engine.mesh.context import MeshContext
from gzero_jax.engine.mesh.hardware import Hardware, host_memory
from gzero_jax.engine.mesh.memory import MemoryEstimate
from gzero_jax.engine.mesh.sharding import MESH_AXES, MeshShape, arrange
from gzero_jax.engine.sampling.block_manager import PAGE_SIZE
from gzero_jax.engine.sampling.scheduler import Scheduler
from gzero_jax.errors import UserError
from gzero_jax.hardware.machine import Machine
from gzero_jax.policy import Request, Role, TokenLimits
from gzero_jax.pretrained.architecture import Architecture

# Shares of the memory that the weights leave on a device.
_CACHE_SHARE = 0.5
_SAVED_ACTIVATIONS_SHARE = 0.06
# The share of this machine's memory for the caches of all emulated devices.
_EMULATED_CACHE_SHARE = 0.1
# An estimate has to leave this much of the memory unused to count as a fit.
_MARGIN = 0.1


@dataclass(frozen=True)
class ExecutionPlan:
    """The mesh and the shapes of all programs. Counts are per data shard."""

    mesh_context: MeshContext
    """All devices, for scoring and training."""
    replica_context: MeshContext
    """This host's replica, for sampling."""
    memory: MemoryEstimate
    batch_sizes: tuple[int, ...]
    """The numbers of decode slots, ascending. The smaller ones serve the tail."""
    pages: int
    pages_per_sequence: int
    prefill_lengths: tuple[int, ...]
    pack_lengths: tuple[int, ...]
    """The lengths of packed sequences, ascending. There are at most three, because each takes minutes to compile."""
    longest_saved_pack: int
    """The longest packed sequence whose projections training keeps for the backward pass."""
    can_merge_lora: bool
    """Whether a second copy of the weights, with an adapter merged in, is small beside the memory."""
    replica_index: int = 0
    kernels_left_out: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """The kernels that failed their trial, each with the reason."""

    @classmethod
    def for_devices(
        cls,
        engine: EngineConfig,
        lora: LoraConfig,
        architecture: Architecture,
        limits: TokenLimits,
        devices: Sequence[jax.Device],
        hardware: Hardware | None = None,
        per_host: int | None = None,
    ) -> "ExecutionPlan":
        """A plan on real devices. Emulation gives `per_host`, because there a process may stand for several hosts."""
        per_process = sum(device.process_index == devices[0].process_index for device in devices)
        hardware = hardware or Hardware.of(devices[0])
        plan = cls.abstract(engine, lora, architecture, limits, hardware, len(devices), per_host or per_process)

        shape = plan.memory.mesh
        copies = math.lcm(plan.replica_context.mesh.size, per_process) // (shape.fsdp * shape.tensor)
        replicas = arrange(devices, (copies, shape.fsdp, shape.tensor))
        processes = [{device.process_index for device in replica.flat} for replica in replicas]
        own = next(index for index, each in enumerate(processes) if jax.process_index() in each)
        return dataclasses.replace(
            plan,
            mesh_context=dataclasses.replace(plan.mesh_context, mesh=Mesh(replicas.reshape(shape), MESH_AXES)),
            replica_context=dataclasses.replace(plan.replica_context, mesh=Mesh(replicas[own], MESH_AXES)),
            replica_index=own,
        )

    @classmethod
    def abstract(
        cls,
        engine: EngineConfig,
        lora: LoraConfig,
        architecture: Architecture,
        limits: TokenLimits,
        hardware: Hardware,
        devices: int,
        per_host: int,
    ) -> "ExecutionPlan":
        """A plan on an abstract mesh. Without `--mesh`, it takes the smallest replica that fits, or comes nearest."""
        if engine.mesh:
            shapes = [MeshShape.parse(engine.mesh, devices, hardware.kind)]
        else:
            shapes = list(_candidates(architecture, devices, per_host))
        dtype = engine.dtype
        if dtype == "auto":
            dtype = "bfloat16" if hardware.native_bfloat16 else "float32"
        memories = (MemoryEstimate(architecture, hardware, shape, dtype, lora.lora_rank) for shape in shapes)
        plans = [cls._sized(memory, engine, limits, per_host) for memory in memories]
        return min(plans, key=lambda plan: 0 if plan.fits else max(plan.peak_bytes().values()))

    @classmethod
    def _sized(
        cls, memory: MemoryEstimate, engine: EngineConfig, limits: TokenLimits, per_host: int
    ) -> "ExecutionPlan":
        shape, hardware = memory.mesh, memory.hardware
        kernels = Kernels.preferred(engine, hardware, memory.dtype)
        mesh_context = MeshContext(AbstractMesh(tuple(shape), MESH_AXES), hardware, memory.dtype, kernels)
        devices_per_copy = shape.fsdp * shape.tensor
        replica_devices = math.lcm(devices_per_copy, hardware.smallest_part(math.prod(shape), per_host))
        replica_shape = shape._replace(data=replica_devices // devices_per_copy)

        usual_slots = hardware.decode_slots * shape.tensor / math.lcm(devices_per_copy, per_host)
        slots = math.ceil(engine.decode_slots / mesh_context.data_shards or usual_slots)
        free_bytes = max(0, hardware.memory - memory.weights)
        cache_bytes = _CACHE_SHARE * free_bytes
        if hardware.emulated:
            cache_bytes = min(cache_bytes, _EMULATED_CACHE_SHARE * host_memory() / math.prod(shape))
        pages_per_sequence = math.ceil(limits.sequence / PAGE_SIZE)
        block = hardware.attention_block
        return cls(
            mesh_context=mesh_context,
            replica_context=dataclasses.replace(mesh_context, mesh=AbstractMesh(tuple(replica_shape), MESH_AXES)),
            memory=memory,
            batch_sizes=_batch_sizes(slots),
            pages=_pages(engine, mesh_context, slots, pages_per_sequence, cache_bytes / memory.page),
            pages_per_sequence=_round_up(pages_per_sequence, 8),
            prefill_lengths=_prefill_lengths(block, _round_up(limits.sequence, block)),
            pack_lengths=_pack_lengths(engine.micro_batch_tokens or hardware.shortest_pack, limits.group, block),
            longest_saved_pack=int(_SAVED_ACTIVATIONS_SHARE * free_bytes / memory.saved_per_token),
            can_merge_lora=memory.weights < hardware.memory / 8,
        )

    @property
    def replicas(self) -> int:
        return self.mesh_context.data_shards // self.replica_context.data_shards

    @property
    def slots(self) -> int:
        """The decode slots of all devices together."""
        return self.batch_sizes[-1] * self.mesh_context.data_shards

    @property
    def machine(self) -> Machine:
        hardware = self.mesh_context.hardware
        return Machine(
            # Without the chip's name, so that nothing takes these timings, or this hour's price, for the chip's.
            kind="cpu (emulating)" if hardware.emulated else hardware.kind,
            chips=self.mesh_context.mesh.size,
            copies=self.memory.mesh.data,
            tensor=self.memory.mesh.tensor,
            slots=self.slots,
            cache_tokens=self.pages * PAGE_SIZE * self.mesh_context.data_shards,
            row_tokens=self.pack_lengths[0],
            weight_bytes=jnp.dtype(self.mesh_context.dtype).itemsize,
        )

    @property
    def fits(self) -> bool:
        return max(self.peak_bytes().values()) <= (1 - _MARGIN) * self.mesh_context.hardware.memory

    def saves_projections(self, pack_length: int) -> bool:
        """Whether training keeps the projections for the backward pass, instead of recomputing them."""
        return pack_length <= self.longest_saved_pack

    def resident_bytes(self) -> dict[str, int]:
        """The bytes that are on a device before each program starts, keyed by the program."""
        memory = self.memory
        merged_weights = memory.weights if self.can_merge_lora and memory.dtype == "float32" else 0
        sampling = memory.resident + self.pages * memory.page + merged_weights
        training = memory.resident + memory.adapter
        return {"prefill": sampling, "decode": sampling, "score": memory.resident, "train": training, "adam": training}

    def peak_bytes(self) -> dict[str, int]:
        """Each program's estimated peak on a device, at its largest shape."""
        memory = self.memory
        tokens = self.pack_lengths[-1]
        saved = int(tokens * memory.saved_per_token) if self.saves_projections(tokens) else 0
        working = {
            "prefill": memory.forward(self.prefill_lengths[-1]),
            "decode": memory.decoding(self.batch_sizes[-1] * memory.mesh.fsdp),
            "score": memory.forward(tokens),
            "train": memory.training(tokens) + saved,
            "adam": memory.adapter,
        }
        return {name: resident + working[name] for name, resident in self.resident_bytes().items()}

    def scheduler(self, queue: deque[Request], adapted: Iterable[Role]) -> Scheduler:
        """A scheduler for one replica. `adapted` are the roles that have an adapter, in the order of the adapters."""
        return Scheduler(
            queue,
            {role: index for index, role in enumerate(adapted)},
            data_shards=self.replica_context.data_shards,
            pages=self.pages,
            pages_per_sequence=self.pages_per_sequence,
            batch_sizes=self.batch_sizes,
            prefill_lengths=self.prefill_lengths,
        )

    def as_json(self) -> dict[str, Any]:
        mesh_context = self.mesh_context
        return {
            "devices": mesh_context.mesh.size,
            "kind": mesh_context.hardware.kind,
            "emulated": mesh_context.hardware.emulated,
            "mesh": self.memory.mesh._asdict(),
            "dtype": mesh_context.dtype,
            "kernels": mesh_context.kernels._asdict(),
            "kernels_left_out": self.kernels_left_out,
        }

    def describe(self) -> str:
        hardware = self.mesh_context.hardware
        devices = f"{self.mesh_context.mesh.size} x {'emulated ' if hardware.emulated else ''}{hardware.kind}"
        replicas = f" in {self.replicas} sampling replicas" if self.replicas > 1 else ""
        return (
            f"{devices} ({self.memory.mesh}), {self.mesh_context.dtype}, "
            f"{self.slots} decode slots{replicas}, {self.machine.cache_tokens:,} cached tokens"
        )


def _candidates(architecture: Architecture, devices: int, per_host: int) -> Iterator[MeshShape]:
    """The meshes to try, smaller replicas first.

    Tensor parallelism goes as far as the heads divide, and then beyond.
    """
    for copy in (size for size in range(per_host, devices + 1, per_host) if devices % size == 0):
        even = math.gcd(architecture.kv_heads, copy)
        for tensor in (even, *(size for size in (2, 4, 8) if size > even and copy % size == 0)):
            yield MeshShape(devices // copy, copy // tensor, tensor)


def _pages(config: EngineConfig, mesh_context: MeshContext, slots: int, per_sequence: int, room: float) -> int:
    fewest = per_sequence + 1  # The longest sequence, and the page that idle slots write to.
    if config.cache_tokens:
        if config.cache_tokens < fewest * PAGE_SIZE * mesh_context.data_shards:
            raise UserError(
                f"--cache_tokens={config.cache_tokens} cannot hold the longest prompt and answer. "
                f"Raise it to {fewest * PAGE_SIZE * mesh_context.data_shards}, or lower the token limits."
            )
        return config.cache_tokens // (PAGE_SIZE * mesh_context.data_shards)
    wanted = slots * min(
        per_sequence, (mesh_context.hardware.cached_tokens_per_slot or per_sequence * PAGE_SIZE) // PAGE_SIZE
    )
    return max(fewest, min(wanted + 1, int(room)))


def _batch_sizes(slots: int) -> tuple[int, ...]:
    """The decode batch sizes. Each is a compilation, so they are multiples of 8, with one of 4 for the stragglers."""
    sizes = {4, *(_round_up(math.ceil(slots * share), 8) for share in (1, 3 / 4, 1 / 2, 1 / 4, 1 / 8, 1 / 16))}
    return tuple(sorted({min(size, slots) for size in sizes}))


def _prefill_lengths(shortest: int, longest: int) -> tuple[int, ...]:
    return (longest,) if shortest >= longest else (shortest, *_prefill_lengths(4 * shortest, longest))


def _pack_lengths(shortest: int, longest: int, block: int) -> tuple[int, ...]:
    shortest = _round_up(shortest, block)
    longest = _round_up(longest, block)
    if longest <= shortest:
        return (shortest,)
    if longest <= 2 * shortest:
        return shortest, longest, 3 * shortest  # Groups of over half a pack would each have one to themselves.
    return shortest, _round_up(math.isqrt(shortest * longest), block), longest


def _round_up(value: int, multiple: int) -> int:
    return math.ceil(value / multiple) * multiple
