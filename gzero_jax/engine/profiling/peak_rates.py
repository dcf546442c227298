"""What the devices at hand reach on the simplest work: reading memory, and multiplying large matrices."""

import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh, NamedSharding

from gzero_jax.model.matmul import contract

_TRIES = 3
_CALLS = 4


def seconds_per_call(program: Callable[..., Any], *arguments: Any) -> float:
    """A program's best time, once it is compiled.

    Calls are queued back to back, which hides the time to dispatch them.
    """
    jax.block_until_ready(program(*arguments))
    seconds = []
    for _ in range(_TRIES):
        started = time.perf_counter()
        jax.block_until_ready([program(*arguments) for _ in range(_CALLS)])
        seconds.append((time.perf_counter() - started) / _CALLS)
    return min(seconds)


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
