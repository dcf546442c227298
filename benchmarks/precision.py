"""Does the order of δ survive bfloat16, or int8? Compares it with float32 on the same real triples.

    python -m benchmarks.precision [--flag=value ...]

Give `--quantize=int8`, or `--mesh=1,1,4` with JAX_NUM_CPU_DEVICES=4 for bfloat16 between devices. In a run,
log p(a | q) comes from the sampler and log p(a | q, h) from the scorer. This measures that δ, and the δ with both
halves from the scorer, which is what `gzero score` gives.
"""

import dataclasses
import sys

import numpy as np
from scipy import stats

from benchmarks.context import load_context
from gzero_jax.config import FilterConfig
from gzero_jax.flags.parse import parse
from gzero_jax.method.context import RoundContext
from gzero_jax.method.delta import score_deltas
from gzero_jax.method.pool.build import PoolSettings, build_pool
from gzero_jax.method.pool.filter import PairFilter
from gzero_jax.method.records import PoolEntry
from gzero_jax.policy import SequenceGroup

TRIPLES = 200
FLAGS = (
    "--model_name=HuggingFaceTB/SmolLM2-135M-Instruct",
    "--num_questions=320",
    "--max_prompt_tokens=192",
    "--challenger_max_tokens=72",
    "--solver_max_tokens=64",
)


def rescored(context: RoundContext, pool: list[PoolEntry]) -> list[PoolEntry]:
    halves = []
    for entry in pool:
        messages = entry.question, entry.proposal.hinted_question
        plain, hinted = (SequenceGroup(context.chat.prompt(message), (entry.a_hard_ids or (),)) for message in messages)
        halves.append((plain, hinted))
    scores = score_deltas(context.policy, halves)
    return [dataclasses.replace(entry, delta=score.delta) for entry, score in zip(pool, scores, strict=True)]


def in_window(pool: list[PoolEntry], config: FilterConfig) -> set[int]:
    pair_filter = PairFilter(pool, config)
    return {index for index, entry in enumerate(pool) if pair_filter.in_window(entry)}


def main() -> None:
    config, _ = parse([*FLAGS, *sys.argv[1:]])
    context = load_context(config.with_flags(dtype="bfloat16"))
    as_in_a_run = build_pool(context, PoolSettings(config.pool, config.filter, None)).entries[:TRIPLES]
    both_scored = rescored(context, as_in_a_run)
    context = load_context(config.with_flags(dtype="float32", quantize="none", mesh=""))
    exact = rescored(context, as_in_a_run)

    kept = in_window(exact, config.filter)
    for name, pool in (("as in a run", as_in_a_run), ("both halves scored", both_scored)):
        rounded, expected = (np.array([entry.delta for entry in each]) for each in (pool, exact))
        correlation = stats.spearmanr(rounded, expected).statistic
        same = len(kept & in_window(pool, config.filter))
        error = np.abs(rounded - expected).max()
        print(
            f"{name}, {len(pool)} triples: rank correlation {correlation:.4f}, "
            f"window keeps {same} of the same {len(kept)}, largest error {error:.4f}"
        )


if __name__ == "__main__":
    main()
