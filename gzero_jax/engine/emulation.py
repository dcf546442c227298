"""`--emulate`: CPU devices that stand for an accelerator's chips."""

import dataclasses
import os

import jax

from gzero_jax.accelerators import accelerator_named
from gzero_jax.config import Config
from gzero_jax.engine.hardware import Hardware
from gzero_jax.errors import UserError
from gzero_jax.slices import Slice

# Many devices share a few cores, and XLA would abort when one of them is 40 seconds late for a collective.
_PATIENCE = (
    "--xla_cpu_collective_call_warn_stuck_timeout_seconds=86400",
    "--xla_cpu_collective_call_terminate_timeout_seconds=86400",
)


def prepare_devices(config: Config) -> None:
    """Has JAX start with enough CPU devices, and with no others. Once it has started, this changes nothing."""
    count = _devices_per_process(config)
    os.environ["XLA_FLAGS"] = " ".join(dict.fromkeys([*_PATIENCE, *os.environ.get("XLA_FLAGS", "").split()]))
    jax.config.update("jax_platforms", "cpu")
    if jax.config.values["jax_num_cpu_devices"] < count:
        try:
            jax.config.update("jax_num_cpu_devices", count)
        except RuntimeError:
            return


def emulated_devices(config: Config) -> list[jax.Device]:
    count = _devices_per_process(config)
    by_process = [jax.local_devices(process, "cpu")[:count] for process in range(jax.process_count())]
    if len(by_process[0]) < count:
        raise UserError(
            f"--emulate={config.engine.emulate} needs {count} CPU devices, and JAX has already started with "
            f"{len(by_process[0])}. Set JAX_NUM_CPU_DEVICES={count} before Python starts."
        )
    return [device for devices in by_process for device in devices]


def emulated_hardware(name: str) -> Hardware:
    wanted = accelerator_named(name)
    real = (
        Hardware.of_chip(wanted.chip)
        if isinstance(wanted, Slice)
        else Hardware("gpu", wanted.kind, True, wanted.memory)
    )
    return dataclasses.replace(real, emulated=True)


def _devices_per_process(config: Config) -> int:
    wanted, processes = accelerator_named(config.engine.emulate), config.hosts.num_processes or 1
    hosts = wanted.chips // wanted.chips_per_host
    if hosts % processes:
        raise UserError(
            f"--num_processes={processes} does not divide the {hosts} hosts of --emulate={config.engine.emulate}."
        )
    return wanted.chips // processes
