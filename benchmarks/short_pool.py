"""How many of DPO's pairs change when the pool stops early.

python -m benchmarks.short_pool

The window goes by rank, so the answer does not depend on how δ is distributed, and this simulates it.
"""

import numpy as np

from gzero_jax.config import Config
from gzero_jax.method.objectives.dpo import pairs_needed
from gzero_jax.method.pool.build import proposals_for

POOLS = 2000
VALID_SHARE = 0.9
PASSING_SHARE = 0.8


def main() -> None:
    config, random = Config(), np.random.default_rng(0)
    needed = pairs_needed(config.dpo) or 0
    proposals = proposals_for(needed, config.filter)
    whole, short = (round(VALID_SHARE * count) for count in (config.pool.num_questions, proposals))
    changed = []
    for _ in range(POOLS):
        pool, passes = random.random(whole), random.random(whole) < PASSING_SHARE
        pairs = [set(np.flatnonzero((pool <= np.median(pool[:n])) & passes)[:needed]) for n in (whole, short)]
        changed.append(len(pairs[1] - pairs[0]) / needed)
    mean, most = np.mean(changed), np.quantile(changed, 0.95)
    print(f"{proposals} proposals; {mean:.1%} of the pairs change, and under {most:.1%} in 95% of pools")


if __name__ == "__main__":
    main()
