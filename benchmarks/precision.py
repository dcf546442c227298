"""Does the order of δ survive bfloat16? Compares it with float32 on the same real triples.

    python -m benchmarks.precision [--flag=value ...]

In a run, log p(a | q) comes from the sampler and log p(a | q, h) from the scorer. This measures that δ, and
the δ with both halves from the scorer, which is what `gzero score` gives.
"""

import dataclasses
import sys

from scipy import stats

from benchmarks.tables import set_table
from gzero_jax.flags.parse import parse
from gzero_jax.method.delta import measure_shifts
from gzero_jax.method.filter import Sieve
from gzero_jax.method.play import Table
from gzero_jax.method.pool import build_pool
from gzero_jax.method.proposals import Proposal
from gzero_jax.method.records import PoolRow
from gzero_jax.policy import Exchange

TRIPLES = 200
FLAGS = (
    "--model_name=HuggingFaceTB/SmolLM2-135M-Instruct",
    "--num_questions=320",
    "--max_prompt_tokens=192",
    "--challenger_max_tokens=72",
    "--solver_max_tokens=64",
)


def rescored(table: Table, pool: list[PoolRow]) -> list[PoolRow]:
    halves = []
    for row in pool:
        messages = row.question, Proposal(row.question, row.hint).hinted_question
        plain, hinted = (Exchange(table.chat.prompt(message), (row.a_hard_ids or (),)) for message in messages)
        halves.append((plain, hinted))
    shifts = measure_shifts(table.policy, halves)
    return [dataclasses.replace(row, delta=shift.delta) for row, shift in zip(pool, shifts, strict=True)]


def main() -> None:
    config, _ = parse([*FLAGS, *sys.argv[1:]])
    _, table = set_table(config.with_flags(dtype="bfloat16"))
    as_in_a_run = build_pool(table)[:TRIPLES]
    both_scored = rescored(table, as_in_a_run)
    _, table = set_table(config.with_flags(dtype="float32"))
    exact = rescored(table, as_in_a_run)

    kept = set(Sieve(exact, config.filter).inside(exact))
    for name, pool in (("as in a run", as_in_a_run), ("both halves scored", both_scored)):
        correlation = stats.spearmanr([row.delta for row in pool], [row.delta for row in exact]).statistic
        same = len(kept.intersection(Sieve(pool, config.filter).inside(pool)))
        error = max(abs(row.delta - other.delta) for row, other in zip(pool, exact, strict=True))
        print(
            f"{name}, {len(pool)} triples: rank correlation {correlation:.4f}, "
            f"window keeps {same} of the same {len(kept)}, largest error {error:.4f}"
        )


if __name__ == "__main__":
    main()
