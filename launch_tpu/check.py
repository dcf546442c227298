"""Parity and speed on the devices at hand. Every host runs it: `python -m launch_tpu.check [--flag=value ...]`."""

import math
import sys
import time
from collections.abc import Callable
from typing import TypeVar

import numpy as np

from gzero_jax.commands.dispatch import connect
from gzero_jax.commands.workbench import Workbench
from gzero_jax.config import Config
from gzero_jax.engine.start import start_policy
from gzero_jax.fallback.policy import NumpyPolicy
from gzero_jax.flags.parse import parse
from gzero_jax.main import exit_status
from gzero_jax.policy import Exchange, Key, Limits, Preference, Request, Role, StopRule, sample_all

_T = TypeVar("_T")
# Small enough for NumPy, with heads of the size that the Pallas kernels take.
_SMALL_MODEL = "Qwen/Qwen3-0.6B-Base"
# On the mean difference in a token's log-probability. A wrong mask or position gives tenths.
_TOLERANCE = {"float32": 1e-3, "bfloat16": 5e-2}
_ANSWER_TOKENS, _PAIRS = 256, 8


def check(arguments: list[str]) -> int:
    config, _ = parse(arguments)
    if config.model.model_name == Config().model.model_name:
        config = config.with_flags(model_name=_SMALL_MODEL)
    with connect("run", config) as hosts:
        bench, never = Workbench(config.with_flags(compilation_cache=""), hosts), StopRule(frozenset())
        layout = bench.layout(Limits(2 * _ANSWER_TOKENS, 4 * _ANSWER_TOKENS))
        policy = start_policy(bench.config, bench.model, layout, never, bench.progress, None, Role, hosts)

        def timed(name: str, tokens: int, work: Callable[[], _T]) -> _T:
            result, started = work(), time.perf_counter()  # The first call compiles.
            work()
            print(f"{name}: {tokens / (time.perf_counter() - started):,.0f} tokens/s")
            return result

        prompts = [bench.chat.prompt(f"Tell a story about the number {n}.") for n in range(max(layout.slots, _PAIRS))]
        requests = [Request(Role.SOLVER, p, _ANSWER_TOKENS, 1.0, Key(0, 0, "check", i)) for i, p in enumerate(prompts)]
        samples = timed("sampling", len(prompts) * _ANSWER_TOKENS, lambda: sample_all(policy, requests))
        pairs = [Exchange(prompts[i], (samples[i].token_ids, samples[i - 1].token_ids)) for i in range(_PAIRS)]
        scores = timed("scoring", 2 * _PAIRS * _ANSWER_TOKENS, lambda: policy.score(Role.SOLVER, pairs))
        batch = list(map(Preference, pairs, scores))
        first = timed("training", 2 * _PAIRS * _ANSWER_TOKENS, lambda: policy.dpo_update(Role.SOLVER, batch, 2, 1e-4))
        third = policy.dpo_update(Role.SOLVER, batch, 2, 0)

        (exact,) = NumpyPolicy(bench.model, None, never, bench.progress).score(Role.SOLVER, pairs[:1])
        errors = {
            "scorer against NumPy": np.abs(np.subtract(scores[0], exact)).mean(),
            "sampler against NumPy": np.abs(samples[0].logprobs - exact[0]).mean(),
            "first DPO loss against ln 2": abs(first.loss - math.log(2)),
        }
        tolerance = _TOLERANCE[layout.target.dtype]
        passed = {f"{name}: {error:.1e}, at most {tolerance:.0e}": error <= tolerance for name, error in errors.items()}
        passed[f"two DPO steps lower the loss: {first.loss:.4f} to {third.loss:.4f}"] = third.loss < first.loss
        print(*(f"{'ok    ' if ok else 'FAILED'} {line}" for line, ok in passed.items()), sep="\n")
        return 0 if all(passed.values()) else 1


if __name__ == "__main__":
    sys.exit(exit_status(lambda: check(sys.argv[1:])))
