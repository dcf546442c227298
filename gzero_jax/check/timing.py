"""Each compiled program's seconds, work and memory, and what the devices reach on the simplest work."""

import dataclasses
import resource
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding

from gzero_jax.engine.mesh.plan import ExecutionPlan
from gzero_jax.engine.profiling import Profiler, compile_seconds, seconds_per_call
from gzero_jax.model.matmul import contract

_T = TypeVar("_T")


class Timer(Profiler):
    """A profiler that times every call. It waits for each, so that none hides behind another."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.seconds: defaultdict[str, list[float]] = defaultdict(list)
        """The seconds of a step in each call, without compilation, keyed by program."""

    def call(self, name: str, program: Callable[..., _T], *arguments: Any) -> _T:
        jax.block_until_ready(arguments)
        started = time.perf_counter() - compile_seconds()
        result = jax.block_until_ready(super().call(name, program, *arguments))
        seconds = time.perf_counter() - compile_seconds() - started
        self.seconds[name].append(seconds / (int(np.max(np.asarray(result[1].steps_BS))) if name == "decode" else 1))
        return result


class StepCost(NamedTuple):
    """The least work of one step, over all devices. LoRA, attention's products and recomputation do not count."""

    program: str
    """The program's name in `Timer`."""
    tokens: int
    flops: float
    bytes_read: float
    estimated_peak: int
    """The estimated peak bytes on one device."""

    @classmethod
    def decoding(cls, plan: ExecutionPlan, sequences: int, context: int) -> "StepCost":
        sizes, machine = plan.memory.architecture.sizes, plan.machine
        cached = sequences * (context * sizes.cached_per_token * machine.weight_bytes + sizes.state_traffic)
        weights = _weight_bytes(plan, sequences / machine.copies) * machine.copies
        estimate = plan.peak_bytes()
        flops = 2 * (sizes.active + sizes.head) * sequences
        peak = max(estimate["prefill"], estimate["decode"])
        return cls("decode", sequences, flops, weights + cached, peak)

    @classmethod
    def packed(cls, plan: ExecutionPlan, answer_tokens: int, trains: bool) -> "StepCost":
        """The cost of a full micro-batch of the shortest packs, with this many answer tokens in each."""
        sizes = plan.memory.architecture.sizes
        pack_length = plan.pack_lengths[0]
        data_shards = plan.pack_shapes[pack_length]
        passes = 2 if trains else 1
        flops = 2 * (sizes.active * pack_length + sizes.head * answer_tokens) * data_shards
        read = _weight_bytes(plan, pack_length) * data_shards
        peak = dataclasses.replace(plan, pack_lengths=(pack_length,)).peak_bytes()["train" if trains else "score"]
        return cls("training" if trains else "scoring", pack_length * data_shards, passes * flops, passes * read, peak)


def _weight_bytes(plan: ExecutionPlan, tokens: float) -> float:
    sizes = plan.memory.architecture.sizes
    return sizes.read_by(tokens) * plan.memory.matrix_itemsize + sizes.head * plan.machine.weight_bytes


def peak_memory(plan: ExecutionPlan) -> int:
    """The most bytes that a device has held so far. CPU devices get equal shares of the whole process's."""
    devices = plan.mesh_context.mesh.local_devices
    if devices[0].platform != "cpu":
        return max((device.memory_stats() or {}).get("peak_bytes_in_use", 0) for device in devices)
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit // len(devices)


def memory_bandwidth(mesh: Mesh) -> float:
    """Bytes read per second, over all devices, from an array that is far larger than their caches."""
    rows = 8192 // len(mesh.local_devices) if _is_cpu(mesh) else 32768
    matrices = _random_matrices(mesh, rows, 8192, "float32")
    return matrices.nbytes / seconds_per_call(jax.jit(lambda each: each.sum(axis=-1)), matrices)


def matmul_rate(mesh: Mesh, dtype: str) -> float:
    """The FLOP/s of a large matrix product, over all devices."""
    size = 8192 if not _is_cpu(mesh) else 2048 if mesh.size == 1 else 1024
    multiply = jax.jit(lambda each: contract("dij,djk->dik", each, each).astype(dtype))
    return 2 * size**3 * mesh.size / seconds_per_call(multiply, _random_matrices(mesh, size, size, dtype))


def _is_cpu(mesh: Mesh) -> bool:
    return mesh.local_devices[0].platform == "cpu"


def _random_matrices(mesh: Mesh, rows: int, columns: int, dtype: str) -> Array:
    """A random matrix on each device. Constant ones would draw less power, and let a chip run faster than at work."""

    def make() -> Array:
        row = jax.random.normal(jax.random.key(0), (columns,))
        return (jnp.cos(jnp.arange(mesh.size * rows)).reshape(mesh.size, rows, 1) * row).astype(dtype)

    return jax.jit(make, out_shardings=NamedSharding(mesh, jax.P(mesh.axis_names)))()
