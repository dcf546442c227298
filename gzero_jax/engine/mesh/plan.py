"""The execution plan: every size that a compiled program depends on, chosen once from the model and the hardware.

Scoring and training use all devices. Sampling runs on replicas: the fewest whole hosts that hold whole copies of the
weights, or all of a TPU slice.
"""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, Mesh

from gzero_jax.config import EngineConfig, LoraConfig
from gzero_jax.engine.mesh import sizes
from gzero_jax.engine.mesh.context import MeshContext
from gzero_jax.engine.mesh.hardware import Hardware, Kernels, host_memory
from gzero_jax.engine.mesh.memory import MemoryEstimate
from gzero_jax.engine.mesh.sharding import MeshShape, arrange
from gzero_jax.hardware.machine import Machine
from gzero_jax.model.parameters import WeightLayout
from gzero_jax.model.sharding import MESH_AXES
from gzero_jax.policy import TokenLimits
from gzero_jax.pretrained.architecture import Architecture
from gzero_jax.pretrained.model import PretrainedModel
from gzero_jax.scheduling.block_manager import PAGE_SIZE
from gzero_jax.scheduling.config import SchedulerConfig, batch_sizes

# Of what sampling's other arrays and the margin leave on a device.
_CACHE_SHARE = 0.9
# The most of the free memory that recurrent states may take, unless --decode_slots asks for more.
_STATES_SHARE = 0.5
# The share of this machine's memory for the caches of all emulated devices.
_EMULATED_CACHE_SHARE = 0.1
# An estimate has to leave this much of the memory unused to count as a fit.
_MARGIN = 0.1
# A training step has a few packs' worth of tokens. On more devices than this, most would have no pack of their own.
_MOST_FULLY_SHARDED = 16
# The most tokens that are searched for a draft.
_DRAFT_WINDOW = 2048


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
    pack_lengths: tuple[int, ...]
    """The lengths of packed sequences, ascending. There are at most three, because each takes minutes to compile."""
    limits: TokenLimits
    draft_tokens: int
    fully_sharded: bool = False
    """Whether every device takes a pack of the shortest length to itself, which spares the tensor axis' collectives.

    The longer ones are too rare and too large for that.
    """
    saved_lengths: tuple[int, ...] = ()
    """The pack lengths at which training keeps the projections for the backward pass, instead of recomputing them."""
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
        dtype = hardware.auto_dtype if engine.dtype == "auto" else engine.dtype
        quantized, hardware = engine.quantize == "int8", hardware.for_model(architecture)
        too_large = []
        for shape in shapes:
            memory = MemoryEstimate(
                architecture, hardware, shape, dtype, lora.lora_rank, quantized, limits.runs, limits.distills
            )
            plan = cls._sized(memory, engine, limits, per_host)
            if max(plan.peak_bytes().values()) <= (1 - _MARGIN) * hardware.memory:
                return plan
            too_large.append(plan)
        return min(too_large, key=lambda plan: max(plan.peak_bytes().values()))

    @classmethod
    def _sized(
        cls, memory: MemoryEstimate, engine: EngineConfig, limits: TokenLimits, per_host: int
    ) -> "ExecutionPlan":
        shape, hardware = memory.mesh, memory.hardware
        has_experts, (kv_heads, *_) = memory.architecture.experts is not None, memory.heads_per_device
        kernels = Kernels.preferred(engine, hardware, memory.dtype, has_experts, kv_heads)
        mesh = AbstractMesh(tuple(shape), MESH_AXES)
        frozen = memory.architecture.layers_below(limits.layer_share)
        mesh_context = MeshContext(
            mesh, hardware, memory.dtype, kernels, distills=limits.distills, frozen_layers=frozen
        )
        devices_per_copy = shape.fsdp * shape.tensor
        replica_devices = math.lcm(devices_per_copy, per_host) if hardware.runs_on_parts else math.prod(shape)
        replica_shape = shape._replace(data=replica_devices // devices_per_copy)

        usual_slots = hardware.decode_slots * shape.tensor / math.lcm(devices_per_copy, per_host)
        slots = math.ceil(engine.decode_slots / mesh_context.data_shards or usual_slots)
        free_bytes = max(0, hardware.memory - memory.resident)
        while not engine.decode_slots and slots > 1 and memory.states(slots) > _STATES_SHARE * free_bytes:
            slots = slots * 3 // 4
        working = memory.states(slots) + max(
            memory.prefill(hardware.prefill_chunk), memory.decoding(slots * shape.fsdp)
        )
        cache_bytes = _CACHE_SHARE * (free_bytes - _MARGIN * hardware.memory - memory.sampling_stack - working)
        if hardware.emulated:
            cache_bytes = min(cache_bytes, _EMULATED_CACHE_SHARE * host_memory() / math.prod(shape))
        pages_per_sequence = math.ceil(limits.sampled / PAGE_SIZE)
        sequences = slots
        if hardware.platform == "cpu":  # Other programs need its memory too. Rounded, since each size is compiled.
            sequences = min((size for size in batch_sizes(slots) if size >= limits.sequences), default=slots)
        shortest_pack = engine.micro_batch_tokens or hardware.shortest_pack
        plan = cls(
            mesh_context=mesh_context,
            replica_context=dataclasses.replace(mesh_context, mesh=AbstractMesh(tuple(replica_shape), MESH_AXES)),
            memory=memory,
            batch_sizes=batch_sizes(slots),
            pages=sizes.cache_pages(engine, mesh_context, sequences, pages_per_sequence, cache_bytes / memory.page),
            pages_per_sequence=sizes.page_table_width(pages_per_sequence),
            pack_lengths=sizes.pack_lengths(shortest_pack, hardware.attention_block, limits),
            limits=limits,
            draft_tokens=min(engine.draft_tokens, slots - 1),
        )
        if shape.tensor > 1 and math.prod(shape) <= _MOST_FULLY_SHARDED:
            plan = plan._with_if_it_fits(fully_sharded=True)
        for length in plan.pack_lengths:
            if memory.projections(length, plan._tensor(length)) <= hardware.saved_share * free_bytes:
                plan = plan._with_if_it_fits(saved_lengths=(*plan.saved_lengths, length))
        return plan

    def _with_if_it_fits(self, **faster: Any) -> "ExecutionPlan":
        """The plan with a choice that only makes it faster, unless that would use up twice the margin."""
        changed = dataclasses.replace(self, **faster)
        peaks = changed.peak_bytes()
        peak = max(peaks["score"], peaks["train"])
        return changed if peak <= (1 - 2 * _MARGIN) * self.memory.hardware.memory else self

    def _tensor(self, pack_length: int) -> int:
        """The devices that share a pack."""
        return 1 if self.fully_sharded and pack_length == self.pack_lengths[0] else self.memory.mesh.tensor

    @property
    def pack_shapes(self) -> dict[int, int]:
        """The packs in a micro-batch, for each of their lengths."""
        return {length: self.mesh_context.mesh.size // self._tensor(length) for length in self.pack_lengths}

    @property
    def repeats(self) -> int | None:
        """How many tokens more than a pack has may go through a recurrence. None if the model has none."""
        return self.pack_lengths[0] // 2 if self.memory.architecture.delta_net else None

    @property
    def states(self) -> int:
        """The rows of recurrent states."""
        return self.scheduler_config.states

    @property
    def large_programs(self) -> int:
        """Prefill, decoding at each batch size, and scoring and training at each length."""
        return 1 + len(self.batch_sizes) + 2 * len(self.pack_lengths)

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
            activation_bytes=jnp.dtype(self.mesh_context.dtype).itemsize,
            matrix_bytes=self.memory.matrix_itemsize,
            fully_sharded=self.fully_sharded,
            prefill_chunk=hardware.prefill_chunk,
            draft_tokens=self.draft_tokens,
            slots_per_read=self.mesh_context.kernels.slots_per_read,
            ridge_slots=hardware.ridge_slots,
            adapter_parameters=self.memory.adapter_parameters,
            skips_unused_lora=hardware.skips_unused_lora,
            runs=self.limits.runs,
        )

    @property
    def scheduler_config(self) -> SchedulerConfig:
        return SchedulerConfig.of(self.machine, self.memory.architecture.sizes, self.replica_context.data_shards)

    @property
    def draft_window(self) -> int:
        """How many of a sequence's last tokens a decode step is given."""
        return min(_DRAFT_WINDOW, self.pages_per_sequence * PAGE_SIZE) if self.draft_tokens else 1

    @property
    def programs(self) -> list[str]:
        """The names of the programs that work within the limits can lead to."""
        limits = self.limits
        return (
            ["prefill", "decode"] * bool(limits.sampled) + ["score"] * bool(limits.scored) + ["train"] * limits.trains
        )

    @property
    def needed_bytes(self) -> int:
        """What a device must have for those programs. On a CPU, which can swap, that is the weights in 16 bits."""
        if self.mesh_context.hardware.platform == "cpu":
            return dataclasses.replace(self.memory, dtype="bfloat16").weights
        peaks = self.peak_bytes()
        return max((peaks[name] for name in self.programs), default=self.memory.weights)

    @property
    def fits(self) -> bool:
        return self.needed_bytes <= (1 - _MARGIN) * self.mesh_context.hardware.memory

    def advice_on_memory(self, work: Literal["loading", "sampling", "packs"]) -> str:
        """What to change when this work has run out of memory although it was expected to fit."""
        hardware, shards = self.mesh_context.hardware, self.mesh_context.data_shards
        least_cache = (math.ceil(self.limits.sampled / PAGE_SIZE) + 1) * PAGE_SIZE * shards
        half_the_cache = self.pages * PAGE_SIZE * shards // 2
        smaller = "a smaller model" if self.memory.quantized else "--quantize=int8 or a smaller model"
        if work == "loading":
            change = smaller
        elif work == "sampling" and half_the_cache >= least_cache:
            change = f"--cache_tokens={half_the_cache} --decode_slots={max(1, self.slots // 2)}, which redoes nothing"
        elif work == "packs" and len(self.pack_lengths) == 1 and self.pack_lengths[0] > hardware.attention_block:
            change = f"--micro_batch_tokens={self.pack_lengths[0] // 2}, which redoes nothing"
        else:
            change = f"a lower --solver_max_tokens, --eval_max_tokens or --max_prompt_tokens; or {smaller}"
        return f"Try {change}." + " nvidia-smi shows whether another process holds memory." * (
            hardware.platform == "gpu"
        )

    def resident_bytes(self) -> dict[str, int]:
        """The bytes that are on a device before each program starts, keyed by the program."""
        memory = self.memory
        sampling = memory.resident + memory.sampling_stack + self.pages * memory.page
        sampling += memory.states(self.batch_sizes[-1])
        scoring = memory.resident + memory.stacked_adapter
        training = memory.resident + memory.adapter
        return {"prefill": sampling, "decode": sampling, "score": scoring, "train": training, "adam": training}

    def peak_bytes(self) -> dict[str, int]:
        """Each program's estimated peak on a device, at the shape that needs most."""
        memory = self.memory
        packs = [(length, self._tensor(length)) for length in self.pack_lengths]
        working = {
            "prefill": memory.prefill(memory.hardware.prefill_chunk),
            "decode": memory.decoding(self.batch_sizes[-1] * memory.mesh.fsdp),
            "score": max(memory.scoring(*each) for each in packs),
            "train": max(memory.training(length, tensor, length in self.saved_lengths) for length, tensor in packs),
            "adam": memory.adapter,
        }
        return {name: resident + working[name] for name, resident in self.resident_bytes().items()}

    def weight_layout(self, model: PretrainedModel | None = None) -> WeightLayout:
        """Only a CPU's layout depends on the `model`'s files, so an accelerator can compile while they download."""
        mesh_context, quantized = self.mesh_context, self.memory.quantized
        dtype, on_cpu = mesh_context.dtype, mesh_context.hardware.platform == "cpu"
        fits_bfloat16 = dtype == "bfloat16" or quantized or (model is not None and model.is_bfloat16)
        matrix_dtype = "int8" if self.memory.matrix_itemsize == 1 else "uint16" if on_cpu and fits_bfloat16 else dtype
        in_place = on_cpu and mesh_context.mesh.size == 1
        return WeightLayout(
            mesh_context.rules("weights"), mesh_context.tensor, dtype, matrix_dtype, quantized, in_place
        )

    def as_json(self) -> dict[str, Any]:
        mesh_context = self.mesh_context
        return {
            "devices": mesh_context.mesh.size,
            "kind": mesh_context.hardware.kind,
            "emulated": mesh_context.hardware.emulated,
            "mesh": self.memory.mesh._asdict(),
            "dtype": mesh_context.dtype,
            "quantize": "int8" if self.memory.quantized else "none",
            "kernels": mesh_context.kernels._asdict(),
            "kernels_left_out": self.kernels_left_out,
        }

    def describe(self) -> str:
        hardware = self.mesh_context.hardware
        devices = f"{self.mesh_context.mesh.size} x {'emulated ' if hardware.emulated else ''}{hardware.kind}"
        replicas = f" in {self.replicas} sampling replicas" if self.replicas > 1 else ""
        return (
            f"{devices} ({self.memory.mesh}), {self.mesh_context.dtype}{' with int8 weights' * self.memory.quantized}, "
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
