"""gzero-jax's turn."""

import tempfile
import time
from collections.abc import Callable, Collection, Iterator
from typing import Any

import jax

from benchmarks.context import train
from benchmarks.memory import peak_gb
from benchmarks.speed.workloads import LONGEST, TEMPERATURE, RandomWorkload, Workload
from gzero_jax.check.timing import StepCost, matmul_rate, memory_bandwidth
from gzero_jax.commands import run
from gzero_jax.config import Config
from gzero_jax.engine.mesh.plan import ExecutionPlan
from gzero_jax.engine.policy import JaxPolicy
from gzero_jax.engine.profiling import Profiler
from gzero_jax.engine.start import load_base_policy, plan_execution, set_adapters, start_policy, starting_adapters
from gzero_jax.io.hosts import Hosts
from gzero_jax.io.progress import Progress
from gzero_jax.method.objectives.dpo import DpoTrainer
from gzero_jax.policy import Request, RngKey, Role, StopRule, TokenLimits, Tokens, sample_all
from gzero_jax.pretrained.peft import PeftAdapter
from gzero_jax.runs.accounting.stopwatch import ACTIVITIES
from gzero_jax.runs.opening import existing_run
from gzero_jax.session.limits import limits_for, run_limits

Figures = dict[str, float]
_NEVER = StopRule(frozenset())
_LONGEST_SEQUENCE = Config().model.max_prompt_tokens + LONGEST


def sample(work: Workload, **flags: Any) -> Figures:
    limits = TokenLimits(sampled=_LONGEST_SEQUENCE, sequences=len(work.prompts()))
    return _sample(_policy(work, limits, flags), work)


def score(work: Workload, **flags: Any) -> Figures:
    return _score(_policy(work, limits_for(work.triples()), flags), work)


def dpo(work: Workload, **flags: Any) -> Figures:
    return _dpo(_policy(work, limits_for(work.pairs()), flags, Role.SOLVER), work)


def all_on_one_policy(work: RandomWorkload, config: Config) -> Iterator[tuple[str, Figures]]:
    """For a model that is slow to load. It starts as a run with these flags would, so nothing compiles after that."""
    started = time.perf_counter()
    architecture = work.model.architecture
    limits = run_limits(config, architecture.context_length) | limits_for(work.triples() + work.pairs())
    plan, adapters = _plan(work, config, limits | TokenLimits(sampled=_LONGEST_SEQUENCE), list(Role))
    policy = start_policy(work.model, plan, _NEVER, Progress(), adapters, list(Role))
    yield "start", {"seconds": time.perf_counter() - started}
    for name, turn in {"score": _score, "sample": _sample, "dpo": _dpo}.items():
        yield name, turn(policy, work)
    yield "decode with adapters", _decode(policy, work)  # DPO has moved the Solver's.
    policy.adapters.clear()
    yield "decode", _decode(policy, work)


def whole_round(work: Workload, **flags: Any) -> Figures:
    """With the seconds of each activity, from the ledger."""
    with tempfile.TemporaryDirectory() as storage:
        config = work.round_config().with_flags(storage_path=storage, compilation_cache="", **flags)
        started = time.perf_counter()
        run.execute(config, Hosts())
        seconds = time.perf_counter() - started
        entries = existing_run(config, Hosts()).ledger.entries()
    spent = {name: sum(entry.seconds[name] for entry in entries) for name in ACTIVITIES}
    compiling = spent.pop("compiling")
    return {"seconds": seconds - compiling, "compile_seconds": compiling} | spent


def _decode(policy: JaxPolicy, work: RandomWorkload) -> Figures:
    """Sampled tokens a second, prefill included, as serving benchmarks count them."""
    prompts = work.equal_prompts()
    figures = _sample_prompts(policy, prompts)
    return figures | {"tokens_per_second": sum(length for _, length in prompts) / figures["seconds"]}


def _sample(policy: JaxPolicy, work: Workload) -> Figures:
    return _sample_prompts(policy, work.prompts())


def _sample_prompts(policy: JaxPolicy, prompts: list[tuple[Tokens, int]]) -> Figures:
    policy.sampler.slot_steps = policy.sampler.decode_steps = 0
    requests = [
        # The scheduler serves in order and takes pages as it goes, so a limit only stops, as a stop token would.
        Request(Role.SOLVER, prompt, length, TEMPERATURE, RngKey(0, 0, "benchmark", item))
        for item, (prompt, length) in enumerate(prompts)
    ]
    figures = _measure(policy, lambda: sample_all(policy, requests))
    plan, sampler = policy.plan, policy.sampler
    read = sampler.decode_steps * StepCost.decoding(plan, sequences=1, context=0).bytes_read
    return figures | {
        "busy_slots": sampler.progress.tokens["sampled"] / sampler.slot_steps,
        "bandwidth_share": read / figures["seconds"] / memory_bandwidth(plan.mesh_context.mesh),
    }


def _score(policy: JaxPolicy, work: Workload) -> Figures:
    triples = work.triples()
    prompts = sum(len(triple.prompt) - 1 for triple in triples)
    return _measure(policy, lambda: policy.score(Role.SOLVER, triples), prompts)


def _dpo(policy: JaxPolicy, work: Workload) -> Figures:
    pairs = work.pairs()
    prompts = sum(len(pair.prompt) - 1 for pair in pairs)
    return _measure(policy, lambda: train(DpoTrainer(policy, pairs, Config().dpo)), 3 * prompts)


def _policy(work: Workload, limits: TokenLimits, flags: dict[str, Any], *trained: Role) -> JaxPolicy:
    """Nothing compiles while it loads, so all compilation falls into the time that is measured."""
    plan, adapters = _plan(work, Config().with_flags(**flags), limits, trained)
    progress = Progress()
    policy = load_base_policy(work.model, plan, _NEVER, progress, Profiler(None, progress), hosts=None)
    set_adapters(policy, adapters)
    return policy


def _plan(
    work: Workload, config: Config, limits: TokenLimits, trained: Collection[Role]
) -> tuple[ExecutionPlan, dict[Role, PeftAdapter]]:
    config = config.with_flags(compilation_cache="")
    plan = plan_execution(config.engine, config.lora, work.model.architecture, limits)
    fresh = starting_adapters(config.lora, config.model.seed, work.model.architecture)
    return plan, {role: fresh[role] for role in trained}


def _measure(policy: JaxPolicy, action: Callable[[], object], prompt_passes: int = 0) -> Figures:
    """Seconds without compilation, and the share of the matmul rate that the base's matrices got."""
    policy.sampler.progress.tokens.clear()
    started = time.perf_counter()
    compiled = policy.counters().compile_seconds
    action()
    jax.block_until_ready(policy.adapters)
    compiling = policy.counters().compile_seconds - compiled
    seconds = time.perf_counter() - started - compiling
    figures = {"seconds": seconds, "compile_seconds": compiling, "peak_gb": peak_gb()}  # The probes take memory too.

    sizes, tokens = policy.architecture.sizes, policy.sampler.progress.tokens
    # A trained token goes forward and backward. Padding, LoRA, attention and recomputation do not count as useful.
    answer_passes = tokens["sampled"] + tokens["scored"] + 2 * tokens["trained"]
    useful = sizes.active * (answer_passes + tokens["prefilled"] + prompt_passes) + sizes.head * answer_passes
    share = 2 * useful / seconds / matmul_rate(policy.plan.mesh_context.mesh, policy.plan.mesh_context.dtype)
    return figures | {"matmul_share": share}
