"""The processes of a command that uses devices: one, or one on each host."""

import contextlib
import importlib.util
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from gzero_jax.config import Config, EngineConfig, HostsConfig
from gzero_jax.config.declare import spell
from gzero_jax.errors import UserError
from gzero_jax.hardware.accelerators import GPU_MEMORY_FRACTION
from gzero_jax.io import process
from gzero_jax.io.hosts import Hosts

# A GPU would otherwise add up some sums in an order that varies.
_FIXED_SUMS = "--xla_gpu_deterministic_ops=true"
# JAX refuses to have both set.
_MEMORY_FRACTIONS = ("XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION")
# Hosts may keep files in different places. What those hold is compared where it is read.
_OWN_TO_A_HOST = {
    "process_id",
    "coordinator_address",
    "model_name",
    "adapter",
    "challenger_prompt_file",
    "questions",
    "documents",
    "hint_file",
    "plugin",
    "compilation_cache",
    "storage_path",
    "input",
    "output",
    "eval_data",
    "eval_cache",
    "prices",
    "sheet",
    "labels",
    "json",
}

_has_fixed_sums = False
"""Whether an earlier call from Python started JAX with `_FIXED_SUMS`."""


@contextlib.contextmanager
def start_processes(command: str, config: Config, hosts: Hosts | None = None) -> Iterator[Hosts]:
    """Sets JAX up before anything starts it, and joins the other hosts if there are any.

    It takes all flags, because the hosts have to agree on them.
    """
    hosts = hosts or Hosts()
    _take_gpu_memory()
    on_jax = config.engine.backend == "jax"
    if on_jax and config.run.deterministic:
        _fix_sums()
    if on_jax and config.engine.emulate:
        from gzero_jax.engine.mesh.emulation import prepare_devices

        prepare_devices(config.engine.emulate, config.hosts.num_processes or 1)
    if not (on_jax and _may_have_others(config.hosts, config.engine)):
        yield hosts
        return
    from gzero_jax.engine.mesh.cluster import joined

    with joined(config.hosts, hosts):
        shared = {f"--{name}": spell(value) for name, value in config.flags().items() if name not in _OWN_TO_A_HOST}
        hosts.check_same({"their command": command} | shared)
        yield hosts


@contextlib.contextmanager
def start_alone(command: str, hosts: HostsConfig, engine: EngineConfig) -> Iterator[Hosts]:
    """Sets JAX up for a command that runs in one process, also on a host that has others."""
    _take_gpu_memory()
    if command == "export":  # It needs no chips, but JAX starts as the checkpoint is read.
        if not process.is_borrowed():
            process.set_variable("JAX_PLATFORMS", "cpu")  # A run may be using them.
        elif _may_have_others(hosts, engine):
            from gzero_jax.engine.mesh.cluster import meet

            meet(hosts)  # Later calls may need the others, and it would be too late by then.
    yield Hosts()


def _take_gpu_memory() -> None:
    if not any(map(os.environ.get, _MEMORY_FRACTIONS)):
        process.set_variable(_MEMORY_FRACTIONS[0], str(GPU_MEMORY_FRACTION))


def _fix_sums() -> None:
    """XLA reads its flags once, as JAX starts."""
    xla_flags = os.environ.get("XLA_FLAGS", "")
    if _FIXED_SUMS in xla_flags or _has_fixed_sums:
        return
    if _started_platform() == "gpu":
        raise UserError("JAX has started on the GPU without --deterministic. Restart Python, and make this call first.")
    process.set_variable("XLA_FLAGS", f"{xla_flags} {_FIXED_SUMS}".strip())
    process.on_return(_remember_fixed_sums)


def _remember_fixed_sums() -> None:
    global _has_fixed_sums
    _has_fixed_sums = _started_platform() == "gpu"


def _started_platform() -> str | None:
    if "jax" not in sys.modules:
        return None
    from gzero_jax.engine.mesh.cluster import started_platform

    return started_platform()


def _may_have_others(hosts: HostsConfig, engine: EngineConfig) -> bool:
    if hosts.num_processes:
        return hosts.num_processes > 1
    has_joined = "jax" in sys.modules and sys.modules["jax"].distributed.is_initialized()
    return has_joined or (_on_a_tpu_host() and not engine.emulate)


def _on_a_tpu_host() -> bool:
    """Whether this machine has TPU chips. It asks neither JAX nor the cloud's metadata server."""
    wanted = "tpu" in (os.environ.get("JAX_PLATFORMS") or "tpu")
    has_chips = any(Path("/dev").glob("accel[0-9]*")) or any(Path("/dev/vfio").glob("[0-9]*"))
    return wanted and has_chips and importlib.util.find_spec("libtpu") is not None
