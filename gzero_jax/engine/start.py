"""From flags to a loaded policy."""

from collections.abc import Iterable
from pathlib import Path

import jax
import numpy as np

from gzero_jax.config import Config, EngineConfig
from gzero_jax.engine.hardware import keep_freed_memory
from gzero_jax.engine.layout import Layout
from gzero_jax.engine.policy import JaxPolicy
from gzero_jax.errors import UserError
from gzero_jax.model.lora import fresh_factors
from gzero_jax.policy import Key, Limits, Role, StopRule
from gzero_jax.pretrained.architecture import Architecture
from gzero_jax.pretrained.model import Pretrained
from gzero_jax.pretrained.peft import PeftAdapter
from gzero_jax.progress import Progress, say


def choose_layout(config: EngineConfig, architecture: Architecture, limits: Limits) -> Layout:
    """Starts JAX and checks the flags against its devices. It needs no weights."""
    if jax.default_backend() == "cpu":
        keep_freed_memory()
    if config.compilation_cache:
        jax.config.update("jax_compilation_cache_dir", str(Path(config.compilation_cache).expanduser()))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
    if jax.process_count() > 1:
        raise UserError(f"This slice has {jax.process_count()} hosts, and this version runs on one. Use a smaller one.")
    return Layout.choose(config, architecture, limits, jax.devices())


def start_policy(
    config: Config,
    model: Pretrained,
    layout: Layout,
    stop_rule: StopRule,
    progress: Progress,
    solver: PeftAdapter | None = None,
    trained: Iterable[Role] = (),
) -> JaxPolicy:
    """Loads the weights. The Solver starts from `solver` if given; other `trained` roles get fresh adapters."""
    say(f"Loading {model.name} on {layout.describe()}")
    profile = Path(config.storage.storage_path, config.storage.tag, "profile").expanduser()
    policy = JaxPolicy(model, layout, stop_rule, progress, profile if config.engine.profile else None)
    for role in trained:
        random = np.random.default_rng(Key(config.model.seed, 0, f"lora/{role}", 0).entropy())
        factors = fresh_factors(model.architecture, config.lora.lora_rank, random)
        policy.set_adapter(role, factors, config.lora.lora_alpha / config.lora.lora_rank)
    if solver:
        policy.set_adapter(Role.SOLVER, solver.factors, solver.scale)
    return policy
