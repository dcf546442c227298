"""From flags to a loaded policy."""

import dataclasses
import gc
import os
from collections.abc import Collection, Mapping
from pathlib import Path

import jax
import numpy as np

from gzero_jax.config import EngineConfig, LoraConfig
from gzero_jax.engine.adapters import place_adapter
from gzero_jax.engine.compilation_cache import keep_compiled_programs
from gzero_jax.engine.kernels.autotune import choose_kernels
from gzero_jax.engine.mesh import emulation
from gzero_jax.engine.mesh.hardware import Hardware, keep_freed_memory
from gzero_jax.engine.mesh.plan import ExecutionPlan
from gzero_jax.engine.policy import JaxPolicy
from gzero_jax.engine.profiling import Profiler
from gzero_jax.engine.warmup import compiling_meanwhile, early_programs
from gzero_jax.errors import UserError
from gzero_jax.hardware.accelerators import accelerator_named
from gzero_jax.io import process
from gzero_jax.io.files import as_path, check_writable, in_bucket
from gzero_jax.io.hosts import Hosts
from gzero_jax.io.progress import Progress, say
from gzero_jax.model.lora import fresh_factors
from gzero_jax.model.weights import abstract_decoder
from gzero_jax.policy import RngKey, Role, StopRule, TokenLimits
from gzero_jax.pretrained.architecture import HEAD, Architecture
from gzero_jax.pretrained.model import PretrainedModel
from gzero_jax.pretrained.peft import PeftAdapter


def start_devices(engine: EngineConfig, hosts: Hosts) -> Hardware:
    """Starts JAX. Returns the least of all hosts' hardware, because they must compile the same programs."""
    if engine.emulate:
        emulation.prepare_devices(engine.emulate, hosts.count)
    if engine.compilation_cache:
        cache = as_path(engine.compilation_cache)
        if in_bucket(cache) and hosts.is_main:
            check_writable(cache / "program")
        keep_compiled_programs(os.fspath(cache))
    if jax.default_backend() == "cpu" and not process.is_borrowed():  # glibc cannot be asked for its settings.
        keep_freed_memory()
    if jax.process_count() != hosts.count:
        raise UserError(f"This slice has {jax.process_count()} hosts. Run on all of them, without --num_processes=1.")
    if engine.emulate:
        return emulation.emulated_hardware(engine.emulate)
    hosts.check_same({"their devices": f"{jax.local_device_count()} x {jax.local_devices()[0].device_kind}"})
    own = Hardware.of(jax.local_devices()[0])
    memories, natives = zip(*hosts.all_gather([own.memory, own.native_bfloat16]), strict=True)
    return dataclasses.replace(own, memory=min(memories), native_bfloat16=all(natives))


def plan_execution(
    engine: EngineConfig, lora: LoraConfig, architecture: Architecture, limits: TokenLimits, hosts: Hosts | None = None
) -> ExecutionPlan:
    """Starts JAX and checks the flags against its devices, and the kernels on them. It needs no weights."""
    hosts = hosts or Hosts()
    hardware = start_devices(engine, hosts)
    if name := engine.emulate:
        devices, per_host = emulation.emulated_devices(name), accelerator_named(name).chips_per_host
        plan = ExecutionPlan.for_devices(engine, lora, architecture, limits, devices, hardware, per_host)
        emulation.check_room(name, max(plan.resident_bytes().values()) * len(plan.mesh_context.mesh.local_devices))
        say(f"Note: {name} is emulated on the CPU. Timings are not the chip's.")
    else:
        plan = ExecutionPlan.for_devices(engine, lora, architecture, limits, jax.devices(), hardware)
    if engine.cache_tokens and plan.pages * plan.memory.page > hardware.memory:
        raise UserError(f"--cache_tokens={engine.cache_tokens} takes more memory than there is. Lower it.")
    return choose_kernels(plan, engine, hosts)


def start_policy(
    model: PretrainedModel,
    plan: ExecutionPlan,
    stop_rule: StopRule,
    progress: Progress,
    adapters: Mapping[Role, PeftAdapter],
    trained: Collection[Role] = (),
    hosts: Hosts | None = None,
    profile_folder: Path | None = None,
) -> JaxPolicy:
    """Loads the model, and meanwhile compiles the programs that the plan's limits call for."""
    decoder = abstract_decoder(model.stored_architecture, plan.weight_layout(model))
    abstract = plan.mesh_context.rules("weights").abstract
    shapes = {role: place_adapter(abstract, each.factors, each.scale) for role, each in adapters.items()}
    programs = early_programs(plan, decoder, shapes, trained, stop_rule.token_ids)
    with compiling_meanwhile(programs):
        policy = load_base_policy(model, plan, stop_rule, progress, Profiler(profile_folder, progress), hosts)
        set_adapters(policy, adapters)
        if programs:
            say("Compiling")
    return policy


def load_base_policy(
    model: PretrainedModel,
    plan: ExecutionPlan,
    stop_rule: StopRule,
    progress: Progress,
    profiler: Profiler,
    hosts: Hosts | None,
) -> JaxPolicy:
    """Loads the base model, with no adapter."""
    if process.is_borrowed():
        gc.collect()  # An earlier call's weights lie in reference cycles, and two copies might not fit.
    say(f"Loading {model.name}{' with random weights' * model.random_weights} on {plan.describe()}")
    hardware = plan.mesh_context.hardware
    if hardware.platform != "cpu":
        say(f"Kernels: {plan.mesh_context.kernels.describe(hardware.emulated)}")
    return JaxPolicy(model, plan, stop_rule, progress, profiler, hosts)


def set_adapters(policy: JaxPolicy, adapters: Mapping[Role, PeftAdapter]) -> None:
    for role, adapter in adapters.items():
        policy.set_adapter(role, adapter.factors, adapter.scale)


def starting_adapters(
    lora: LoraConfig, seed: int, architecture: Architecture, solver: PeftAdapter | None = None
) -> dict[Role, PeftAdapter]:
    """A fresh adapter for each role. The Solver starts from `solver` instead, if that is given."""

    def fresh(role: Role) -> PeftAdapter:
        random = np.random.default_rng(RngKey(seed, 0, f"lora/{role}", 0).entropy())
        # All are drawn, so that a matrix starts the same whichever others are left out.
        drawn = fresh_factors(architecture, lora.lora_rank, random)
        factors = {name: drawn[name] for name in architecture.matrices_for(lora.lora_targets)}
        frozen_layers = architecture.layers_below(lora.lora_layer_share)
        for name in factors.keys() - {HEAD}:
            # Where both factors are zero, neither has a gradient.
            factors[name][0][np.less(architecture.layers_with(name), frozen_layers)] = 0
        return PeftAdapter(factors, lora.lora_alpha / lora.lora_rank, fingerprint="fresh")

    return {Role.PROPOSER: fresh(Role.PROPOSER), Role.SOLVER: solver or fresh(Role.SOLVER)}
