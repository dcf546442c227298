"""`--emulate`: CPU devices that stand for an accelerator's chips."""

import contextlib
import dataclasses
import os

import jax

from gzero_jax.engine.mesh.hardware import Hardware, host_memory
from gzero_jax.errors import UserError
from gzero_jax.hardware.accelerators import GIB, accelerator_named
from gzero_jax.io import process

# Many devices share a few cores, and XLA would abort when one of them is 40 seconds late for a collective.
_PATIENCE = (
    "--xla_cpu_collective_call_warn_stuck_timeout_seconds=86400",
    "--xla_cpu_collective_call_terminate_timeout_seconds=86400",
)


def prepare_devices(name: str, processes: int) -> None:
    """Has JAX start with enough CPU devices, and with no others. Once it has started, this changes nothing."""
    count = _devices_per_process(name, processes)
    process.set_variable("XLA_FLAGS", " ".join(dict.fromkeys([*_PATIENCE, *os.environ.get("XLA_FLAGS", "").split()])))
    jax.config.update("jax_platforms", "cpu")
    if jax.config.values["jax_num_cpu_devices"] < count:
        with contextlib.suppress(RuntimeError):  # It has started.
            jax.config.update("jax_num_cpu_devices", count)


def emulated_devices(name: str) -> list[jax.Device]:
    count = _devices_per_process(name, jax.process_count())
    by_process = [jax.local_devices(process, "cpu")[:count] for process in range(jax.process_count())]
    if len(by_process[0]) < count:
        raise UserError(
            f"--emulate={name} needs {count} CPU devices, and JAX has already started with "
            f"{len(by_process[0])}. Set JAX_NUM_CPU_DEVICES={count} before Python starts."
        )
    return [device for devices in by_process for device in devices]


def emulated_hardware(name: str) -> Hardware:
    return dataclasses.replace(Hardware.of_accelerator(accelerator_named(name)), emulated=True)


def check_room(name: str, needed: int) -> None:
    if needed > host_memory():
        raise UserError(
            f"--emulate={name} needs {needed / GIB:.0f} GiB for all of its chips, and this machine has "
            f"{host_memory() / GIB:.0f}. Take a smaller model or slice, or lower the token limits."
        )


def _devices_per_process(name: str, processes: int) -> int:
    wanted = accelerator_named(name)
    if wanted.hosts % processes:
        raise UserError(f"--num_processes={processes} does not divide the {wanted.hosts} hosts of --emulate={name}.")
    return wanted.chips // processes
