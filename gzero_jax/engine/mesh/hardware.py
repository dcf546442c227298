"""What differs between a CPU, a GPU and a TPU. The rest of the engine reads it from here."""

import ctypes
import dataclasses
import functools
import math
import os
import platform
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import jax

from gzero_jax.config import EngineConfig
from gzero_jax.errors import UserError
from gzero_jax.hardware.accelerators import CHIPS, GIB, GPU_MEMORY_FRACTION, Chip, Gpus, Slice
from gzero_jax.model.attention.tpu import LANE_WIDTH, SLOTS_PER_BLOCK, fits_the_ragged_kernel
from gzero_jax.model.grouped_matmul import GroupedMatmul, by_megablox, by_triton, expert_by_expert
from gzero_jax.pretrained.architecture import Architecture

_AMPERE = 8
"""The first compute capability with bfloat16."""
_BLOCKS_PER_EXPERT = 2
XLA = "xla"
"""A kernel of XLA's own operations, which runs anywhere and in any dtype."""
_OWN_KERNELS: dict[str, dict[str, tuple[str, ...]]] = {
    "packed_attention": {"tpu": ("splash",), "gpu": ("cudnn",)},
    "paged_attention": {"tpu": ("ragged", "mosaic"), "gpu": ("triton",)},
    "grouped_matmul": {"tpu": ("megablox",), "gpu": ("triton",)},
}


@dataclass(frozen=True)
class Hardware:
    platform: str
    kind: str
    native_bfloat16: bool
    memory: int
    """Bytes per device."""
    attention_block: int = 512
    decode_slots: int = 128
    """The default decode slots of each host, or of each copy of the weights if that spans several."""
    ridge_slots: int = 256
    """The size of a decode batch whose arithmetic takes as long as reading the weights."""
    cached_tokens_per_slot: int | None = None
    """The cache to plan for. None takes a share of the device's free memory, which nothing else would use."""
    pages_at_once: int = 512
    shortest_pack: int = 2048
    head_chunk: int = 512
    prefill_chunk: int = 512
    expert_rows: int = 128
    """The most rows in one product with an expert, where no kernel groups them. The last of each is padded."""
    saved_share: float = 0.5
    """The share of the free memory that training may fill to spare itself recomputation."""
    skips_unused_lora: bool = True
    """Whether a program branches around the products of adapters that no token takes."""
    chip: Chip | None = None
    emulated: bool = False
    """Whether CPU devices stand in for this hardware."""

    @classmethod
    def of(cls, device: jax.Device) -> "Hardware":
        if device.platform == "cpu":
            return cls(
                platform="cpu",
                kind=device.device_kind,
                native_bfloat16=_cpu_multiplies_bfloat16(),
                memory=host_memory() // jax.local_device_count(),
                attention_block=128,
                decode_slots=64,
                ridge_slots=16,
                cached_tokens_per_slot=384,
                pages_at_once=32,
                shortest_pack=512,
                head_chunk=128,
                prefill_chunk=256,
                expert_rows=64,
                saved_share=0.15,
            )
        if chip := next((chip for chip in CHIPS if device.device_kind in chip.device_kinds), None):
            return cls.of_chip(chip)
        memory = device.memory_stats()["bytes_limit"]
        if device.platform == "gpu":
            return cls.of_gpu(device.device_kind, memory, _gpu_multiplies_bfloat16(device))
        return cls(device.platform, device.device_kind, True, memory)

    @classmethod
    def of_accelerator(cls, accelerator: Slice | Gpus) -> "Hardware":
        """The chips of an accelerator that need not be here."""
        if isinstance(accelerator, Slice):
            return cls.of_chip(accelerator.chip)
        card = accelerator.card
        return cls.of_gpu(card.kind, int(GPU_MEMORY_FRACTION * card.memory), card.compute_capability >= (_AMPERE, 0))

    @classmethod
    def of_gpu(cls, kind: str, memory: int, native_bfloat16: bool) -> "Hardware":
        # A branch inside the loop over layers would make the GPU wait for the host, several times in each.
        return cls("gpu", kind, native_bfloat16, memory, skips_unused_lora=False)

    @classmethod
    def of_chip(cls, chip: Chip) -> "Hardware":
        """A TPU as the table of chips has it.

        Asking the device instead could make `plan` and `run` choose other sizes.
        """
        return cls("tpu", f"TPU {chip.name}", True, chip.memory, chip=chip)

    @property
    def compiler_options(self) -> tuple[tuple[str, Any], ...]:
        if self.platform != "gpu":
            return ()
        return (
            # cuBLAS can read a layer's weights where they lie in their stack. XLA's own GPU kernels need a copy.
            ("xla_gpu_enable_triton_gemm", False),
            ("xla_gpu_enable_dynamic_slice_fusion", True),
            # XLA would recompute arrays to stay under three quarters of the card, which the cache fills on purpose.
            ("xla_disable_hlo_passes", "rematerialization"),
        )

    @property
    def auto_dtype(self) -> str:
        return "bfloat16" if self.native_bfloat16 else "float32"

    @property
    def megacore(self) -> bool:
        return self.chip is not None and self.chip.cores == 2

    def for_model(self, architecture: Architecture) -> "Hardware":
        """A CPU copies an expert out for each product. Longer packs give it enough rows to be worth that."""
        if self.platform != "cpu" or not (experts := architecture.experts):
            return self
        tokens = _BLOCKS_PER_EXPERT * self.expert_rows * experts.number / experts.per_token
        return dataclasses.replace(self, shortest_pack=self.shortest_pack * math.ceil(tokens / self.shortest_pack))

    def mlp_chunk(self, tokens: int) -> int:
        """How many tokens of a packed sequence pass through the MLP at a time."""
        return tokens if tokens <= self.shortest_pack else math.gcd(tokens, self.shortest_pack)

    @property
    def runs_on_parts(self) -> bool:
        """Whether some hosts may run a program without the others.

        TPU cores halt when their hosts' launches fall out of step, and nothing shows that such programs are safe there.
        """
        return self.platform != "tpu"

    def attention_dtype(self, weights: str) -> str:
        """The dtype that attention computes in, and that a backward pass keeps activations in.

        On a CPU it is float32, because XLA gathers and slices bfloat16 slowly there.
        """
        return "float32" if self.platform == "cpu" else weights

    def kernels(self, kind: str, dtype: str) -> tuple[str, ...]:
        """The kernels of one kind that may run here. The first is the one to take without timing them."""
        multiplies_bfloat16 = dtype == "bfloat16" and self.native_bfloat16
        return (*(_OWN_KERNELS[kind].get(self.platform, ()) if multiplies_bfloat16 else ()), XLA)

    def grouped_matmul(self, kernel: str) -> GroupedMatmul:
        if kernel == XLA:
            return functools.partial(expert_by_expert, longest=self.expert_rows, fixed=self.platform == "gpu")
        return functools.partial(by_triton if kernel == "triton" else by_megablox, interpret=self.emulated)

    def padded_head_dim(self, head_dim: int) -> int:
        """The size of a head in the cache and in the kernels: whole lanes on a TPU, and a power of two on a GPU."""
        if self.platform == "tpu":
            return math.ceil(head_dim / LANE_WIDTH) * LANE_WIDTH
        return max(16, 1 << (head_dim - 1).bit_length()) if self.platform == "gpu" else head_dim


class Kernels(NamedTuple):
    """The names of the kernels. Each field has a flag of its name."""

    packed_attention: str = XLA
    """The kernel for prefill, scoring and training."""
    paged_attention: str = XLA
    """The kernel for decoding."""
    grouped_matmul: str = XLA
    """The kernel for routed experts."""

    @classmethod
    def preferred(
        cls, config: EngineConfig, hardware: Hardware, dtype: str, has_experts: bool, kv_heads: int
    ) -> "Kernels":
        """The kernels that the flags name, and otherwise the platform's own, which have yet to pass their trial.

        `kv_heads` are those of one device.
        """
        chosen = {}
        for kind in cls._fields:
            name, possible = getattr(config, kind), hardware.kernels(kind, dtype)
            if name not in ("auto", *possible):
                raise UserError(f"--{kind}={name} does not run on {hardware.kind} in {dtype}. Leave the flag out.")
            fitting = (each for each in possible if each != "ragged" or fits_the_ragged_kernel(kv_heads))
            chosen[kind] = next(fitting) if name == "auto" else name
        if config.grouped_matmul == "megablox" and config.quantize != "none":
            raise UserError(f"--grouped_matmul=megablox does not run with --quantize={config.quantize}. Leave one out.")
        if not has_experts or (chosen["grouped_matmul"] == "megablox" and config.quantize != "none"):
            chosen["grouped_matmul"] = XLA
        return cls(**chosen)

    @property
    def slots_per_read(self) -> int:
        """How many neighbouring slots of one sequence share a reading of its cache."""
        return SLOTS_PER_BLOCK if self.paged_attention == "ragged" else 1

    def describe(self, emulated: bool) -> str:
        """The kernels in words. Under emulation, it also says what runs in their place."""
        stand_ins = {XLA: "", "cudnn": " (JAX's reference stands in)", "ragged": " (plain attention stands in)"}
        packed, paged, grouped = (name + (stand_ins.get(name, " (interpreted)") if emulated else "") for name in self)
        return f"{packed} for packed sequences, {paged} for decoding" + f", {grouped} for experts" * (grouped != XLA)


def host_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def keep_freed_memory() -> None:
    """Makes glibc keep freed memory.

    XLA's CPU runtime frees its scratch after every call, and would fault it in again.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold = -1
        mmap_max = -4
        arena_max = -8
        for option, value in ((mmap_max, 0), (trim_threshold, 2 * GIB - 1), (arena_max, 1)):
            ctypes.CDLL(None).mallopt(option, value)


def release_freed_memory() -> None:
    """Returns freed memory to the system.

    Aligned blocks never fit the holes that others have left, so holes pile up.
    """
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def _cpu_multiplies_bfloat16() -> bool:
    cpuinfo = Path("/proc/cpuinfo")
    return cpuinfo.exists() and not {"avx512_bf16", "amx_bf16"}.isdisjoint(cpuinfo.read_text().split())


def _gpu_multiplies_bfloat16(device: jax.Device) -> bool:
    major = str(getattr(device, "compute_capability", "")).partition(".")[0]
    return not major.isdigit() or int(major) >= _AMPERE
