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

from benchmarks.tables import set_table
from gzero_jax.flags.parse import parse
from gzero_jax.method.dpo import implicit_reward, pairs_needed, train_solver
from gzero_jax.method.filter import select_pairs
from gzero_jax.method.grpo import judge, train_proposer
from gzero_jax.method.play import Table, play
from gzero_jax.method.pool import add_hinted_answers, build_pool
from gzero_jax.method.round import as_exchange
from gzero_jax.policy import Role, TrainablePolicy
from gzero_jax.progress import say
from gzero_jax.runs.summary import describe_step

FRESH_BATCHES = 8


def report(name: str, values: Sequence[float]) -> None:
    half_width = stats.t.ppf(0.975, len(values) - 1) * stats.sem(values)
    print(f"{name}: {np.mean(values):.4f} ± {half_width:.4f} (95% interval, n = {len(values)})", flush=True)


def report_share(name: str, hits: Sequence[bool]) -> None:
    print(f"{name}: {sum(hits)} of {len(hits)}", flush=True)


def grpo(policy: TrainablePolicy, table: Table) -> None:
    config = table.config.grpo
    for metrics in train_proposer(policy, table):
        say(f"step {metrics['challenger/step']}: {describe_step(metrics)}")
    size = config.challenger_batch_size * config.challenger_group_size
    attempts = play(table, "fresh", FRESH_BATCHES * size, overlap=False)
    # A reward depends on its batch through the cluster share, so fresh batches have the size of training's.
    judged = [judge(attempts[start : start + size], config) for start in range(0, len(attempts), size)]
    report("reward", [reward for rewards, _ in judged for reward in rewards])
    report_share("valid proposals", [attempt.challenge is not None for attempt in attempts])
    report("δ of valid proposals", [attempt.challenge.shift.delta for attempt in attempts if attempt.challenge])
    report("cluster share", [share for _, shares in judged for share in shares])


def dpo(policy: TrainablePolicy, table: Table) -> None:
    config = table.config
    selection = select_pairs(add_hinted_answers(table, build_pool(table)), config.filter)
    pairs = [as_exchange(pair, table.chat) for pair in selection.pairs]
    held_out = pairs[pairs_needed(config.dpo) :]
    before = policy.score(Role.SOLVER, held_out)
    for metrics in train_solver(policy, pairs[: len(pairs) - len(held_out)], config.dpo):
        say(f"step {metrics['solver_dpo/step']}: {describe_step(metrics)}")
    after = policy.score(Role.SOLVER, held_out)
    chosen, rejected = np.transpose([list(map(implicit_reward, *both)) for both in zip(after, before, strict=True)])
    report("held-out margin", config.dpo.dpo_beta * (chosen - rejected))
    report_share("held-out pairs with a positive margin", chosen > rejected)


def main() -> None:
    config, words = parse([f"--flagfile={Path(__file__).with_suffix('.flags')}", *sys.argv[1:]])
    if words not in (["grpo"], ["dpo"]):
        sys.exit(__doc__)
    {"grpo": grpo, "dpo": dpo}[words[0]](*set_table(config))


if __name__ == "__main__":
    main()
