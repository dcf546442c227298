"""JAX's persistent cache of compiled programs, and where it must not be used."""

import contextlib
from collections.abc import Iterable, Iterator

import jax
from jax.experimental.compilation_cache.compilation_cache import reset_cache

from gzero_jax.engine.mesh.hardware import Hardware


def keep_compiled_programs(folder: str) -> None:
    jax.config.update("jax_compilation_cache_dir", folder)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


@contextlib.contextmanager
def compiling_for(hardware: Hardware, devices: Iterable[jax.Device]) -> Iterator[None]:
    """Turns the cache off for programs on a part of a TPU without chip 0, where a cached one can halt the core.

    See https://github.com/jax-ml/jax/issues/38004.
    """
    if hardware.platform != "tpu" or any(device.id == 0 for device in devices):
        yield
        return
    with uncached():
        yield


@contextlib.contextmanager
def uncached() -> Iterator[None]:
    """Turns the cache off: programs that are compiled inside are neither read from it nor written to it."""
    enabled = jax.config.values["jax_enable_compilation_cache"]
    _enable(False)
    try:
        yield
    finally:
        _enable(enabled)


def _enable(enabled: bool) -> None:
    jax.config.update("jax_enable_compilation_cache", enabled)
    reset_cache()  # JAX reads that option only once.
