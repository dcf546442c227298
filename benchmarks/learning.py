"""Does each phase learn? Measures its objective on samples that it did not train on.

    python -m benchmarks.learning grpo [--flag=value ...]
    python -m benchmarks.learning dpo [--flag=value ...]

Flags are those of `gzero run`, on top of `learning.flags`. `--challenger_lr=0` gives GRPO's control.
"""

import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from scipy import stats

from benchmarks.context import load_context, train
from gzero_jax.config import Config
from gzero_jax.flags.parse import parse
from gzero_jax.method.context import RoundContext
from gzero_jax.method.objectives.dpo import DpoTrainer, encode_pairs, implicit_reward, pairs_needed
from gzero_jax.method.pool.build import PoolSettings, build_pairs, build_pool
from gzero_jax.method.proposer.grpo import GrpoTrainer
from gzero_jax.method.proposer.reward import compute_rewards
from gzero_jax.method.rollouts import collect_rollouts
from gzero_jax.policy import Role

FRESH_BATCHES = 8


def report(name: str, values: Sequence[float]) -> None:
    half_width = stats.t.ppf(0.975, len(values) - 1) * stats.sem(values)
    print(f"{name}: {np.mean(values):.4f} ± {half_width:.4f} (95% interval, n = {len(values)})", flush=True)


def report_share(name: str, hits: Sequence[bool]) -> None:
    print(f"{name}: {sum(hits)} of {len(hits)}", flush=True)


def grpo(context: RoundContext, flags: Config) -> None:
    config, seed = flags.grpo, flags.model.seed
    train(GrpoTrainer(context, config))
    size = config.challenger_batch_size * config.challenger_group_size
    sources = [each for step in range(FRESH_BATCHES) for each in context.material.for_grpo(config, seed, 2, step)]
    rollouts = collect_rollouts(context, "fresh", dict(enumerate(sources)), overlap=False)
    # A reward depends on its batch through the diversity penalty, so fresh batches have the size of training's.
    batches = [compute_rewards(rollouts[start : start + size], config) for start in range(0, len(rollouts), size)]
    report("reward", [reward for rewards in batches for reward in rewards.totals])
    report_share("valid proposals", [rollout.scored is not None for rollout in rollouts])
    report("δ of valid proposals", [rollout.scored.score.delta for rollout in rollouts if rollout.scored])
    report("diversity penalty", [penalty for rewards in batches for penalty in rewards.diversity_penalties])


def dpo(context: RoundContext, config: Config) -> None:
    policy, settings = context.policy, PoolSettings(config.pool, config.filter, pairs_needed(config.dpo))
    pairs = encode_pairs(build_pairs(context, settings, build_pool(context, settings).entries).pairs, context.chat)
    held_out = pairs[pairs_needed(config.dpo) :]
    before = policy.score(Role.SOLVER, held_out)
    train(DpoTrainer(policy, pairs[: len(pairs) - len(held_out)], config.dpo))
    after = policy.score(Role.SOLVER, held_out)
    chosen, rejected = np.transpose([list(map(implicit_reward, *both)) for both in zip(after, before, strict=True)])
    report("held-out margin", config.dpo.dpo_beta * (chosen - rejected))
    report_share("held-out pairs with a positive margin", chosen > rejected)


def main() -> None:
    config, words = parse([f"--flagfile={Path(__file__).with_suffix('.flags')}", *sys.argv[1:]])
    if words not in (["grpo"], ["dpo"]):
        sys.exit(__doc__)
    {"grpo": grpo, "dpo": dpo}[words[0]](load_context(config), config)


if __name__ == "__main__":
    main()
