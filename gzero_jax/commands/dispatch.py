"""Runs a command, on one host or on many."""

import contextlib
import importlib.util
import os
from collections.abc import Iterator
from pathlib import Path

from gzero_jax.commands import COMMANDS, Result
from gzero_jax.config import Config
from gzero_jax.dependencies import explaining_import_errors
from gzero_jax.errors import explaining_memory_errors
from gzero_jax.flags.declare import spell
from gzero_jax.hosts import Hosts

# A GPU would otherwise add up some sums in an order that varies.
_FIXED_SUMS = "--xla_gpu_deterministic_ops=true"
# Hosts may keep files in different places. What those hold is compared where it is read.
_OWN_TO_A_HOST = {
    "process_id",
    "coordinator_address",
    "model_name",
    "adapter",
    "challenger_prompt_file",
    "compilation_cache",
    "storage_path",
    "input",
    "output",
    "eval_data",
    "prices",
    "sheet",
    "labels",
    "json",
}


def dispatch(command: str, config: Config) -> Result:
    if config.resume.deterministic and _FIXED_SUMS not in (flags := os.environ.get("XLA_FLAGS", "")):
        os.environ["XLA_FLAGS"] = f"{flags} {_FIXED_SUMS}".strip()
    with explaining_import_errors(), connect(command, config) as hosts, explaining_memory_errors():
        return importlib.import_module(f"gzero_jax.commands.{command}").execute(config, hosts)


@contextlib.contextmanager
def connect(command: str, config: Config) -> Iterator[Hosts]:
    processes = config.hosts.num_processes
    on_devices = "hosts" in COMMANDS[command].groups and config.engine.backend == "jax"
    if on_devices and config.engine.emulate:
        from gzero_jax.engine.emulation import prepare_devices

        prepare_devices(config)  # Joining other hosts, or reading a checkpoint, would start JAX without them.
    if not on_devices or processes == 1 or not (processes or (_on_a_tpu_host() and not config.engine.emulate)):
        yield Hosts()
        return
    from gzero_jax.engine.cluster import joined

    with joined(config.hosts) as hosts:
        shared = {f"--{name}": spell(value) for name, value in config.flags().items() if name not in _OWN_TO_A_HOST}
        hosts.check_same({"their command": command} | shared)
        yield hosts


def _on_a_tpu_host() -> bool:
    """Answered without JAX, and without the cloud's metadata server."""
    wanted = "tpu" in (os.environ.get("JAX_PLATFORMS") or "tpu")
    has_chips = any(Path("/dev").glob("accel[0-9]*")) or any(Path("/dev/vfio").glob("[0-9]*"))
    return wanted and has_chips and importlib.util.find_spec("libtpu") is not None
