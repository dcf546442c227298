"""From flags to a loaded policy."""

import dataclasses
import os
from collections.abc import Iterable

import jax
import numpy as np

from gzero_jax.accelerators import accelerator_named
from gzero_jax.config import Config
from gzero_jax.engine import emulation
from gzero_jax.engine.autotune import choose_kernels
from gzero_jax.engine.compilation_cache import keep_compiled_programs
from gzero_jax.engine.hardware import Hardware, host_memory, keep_freed_memory
from gzero_jax.engine.layout import Layout
from gzero_jax.engine.policy import JaxPolicy
from gzero_jax.engine.tracing import Tracer
from gzero_jax.errors import UserError
from gzero_jax.files import as_path, check_writable, in_bucket
from gzero_jax.hosts import Hosts
from gzero_jax.model.lora import fresh_factors
from gzero_jax.policy import Key, Limits, Role, StopRule
from gzero_jax.pretrained.architecture import Architecture
from gzero_jax.pretrained.model import Pretrained
from gzero_jax.pretrained.peft import PeftAdapter
from gzero_jax.progress import Progress, say
from gzero_jax.slices import GIB


def choose_layout(config: Config, architecture: Architecture, limits: Limits, hosts: Hosts | None = None) -> Layout:
    """Starts JAX and checks the flags against its devices, and the kernels on them. It needs no weights."""
    hosts = hosts or Hosts()
    if config.engine.emulate:
        emulation.prepare_devices(config)
    if config.engine.compilation_cache:
        if in_bucket(cache := as_path(config.engine.compilation_cache)):
            hosts.write(check_writable, cache / "program")
        keep_compiled_programs(os.fspath(cache))
    if jax.default_backend() == "cpu":
        keep_freed_memory()
    if jax.process_count() != hosts.count:
        raise UserError(f"This slice has {jax.process_count()} hosts. Run on all of them, without --num_processes=1.")
    if config.engine.emulate:
        layout = _emulated_layout(config, architecture, limits)
    else:
        layout = Layout.choose(config, architecture, limits, jax.devices(), _common_hardware(hosts))
    if config.engine.cache_tokens and layout.pages * layout.footprint.page > layout.target.hardware.memory:
        raise UserError(f"--cache_tokens={config.engine.cache_tokens} takes more memory than there is. Lower it.")
    return choose_kernels(layout, config.engine, hosts)


def _common_hardware(hosts: Hosts) -> Hardware:
    """All hosts must compile the same programs, so they plan for the least of them."""
    hosts.check_same({"their devices": f"{jax.local_device_count()} x {jax.local_devices()[0].device_kind}"})
    own = Hardware.of(jax.local_devices()[0])
    memories, natives = zip(*hosts.gather([own.memory, own.native_bfloat16]), strict=True)
    return dataclasses.replace(own, memory=min(memories), native_bfloat16=all(natives))


def _emulated_layout(config: Config, architecture: Architecture, limits: Limits) -> Layout:
    name = config.engine.emulate
    devices, hardware = emulation.emulated_devices(config), emulation.emulated_hardware(name)
    layout = Layout.choose(config, architecture, limits, devices, hardware, accelerator_named(name).chips_per_host)
    if (needed := max(layout.resident().values()) * len(layout.target.mesh.local_devices)) > host_memory():
        raise UserError(
            f"--emulate={name} needs {needed / GIB:.0f} GiB for all of its chips, and this machine has "
            f"{host_memory() / GIB:.0f}. Take a smaller model or slice, or lower the token limits."
        )
    say(f"Note: {name} is emulated on the CPU. Timings are not the chip's.")
    return layout


def start_policy(
    config: Config,
    model: Pretrained,
    layout: Layout,
    stop_rule: StopRule,
    progress: Progress,
    solver: PeftAdapter | None = None,
    trained: Iterable[Role] = (),
    hosts: Hosts | None = None,
) -> JaxPolicy:
    tracer = Tracer(config.storage.folder / "profile" if config.engine.profile else None, progress)
    policy = load_policy(model, layout, stop_rule, progress, tracer, hosts)
    start_adapters(policy, config, solver, trained)
    return policy


def load_policy(
    model: Pretrained, layout: Layout, stop_rule: StopRule, progress: Progress, tracer: Tracer, hosts: Hosts | None
) -> JaxPolicy:
    """The base model, with no adapter."""
    say(f"Loading {model.name}{' with random weights' * model.random_weights} on {layout.describe()}")
    if (hardware := layout.target.hardware).platform != "cpu":
        say(f"Attention: {layout.target.kernels.describe(hardware.emulated)}")
    return JaxPolicy(model, layout, stop_rule, progress, tracer, hosts)


def start_adapters(policy: JaxPolicy, config: Config, solver: PeftAdapter | None, trained: Iterable[Role]) -> None:
    """The Solver starts from `solver` if given; other `trained` roles get fresh adapters."""
    for role in trained:
        random = np.random.default_rng(Key(config.model.seed, 0, f"lora/{role}", 0).entropy())
        factors = fresh_factors(policy.decoder.architecture, config.lora.lora_rank, random)
        policy.set_adapter(role, factors, config.lora.lora_alpha / config.lora.lora_rank)
    if solver:
        policy.set_adapter(Role.SOLVER, solver.factors, solver.scale)
