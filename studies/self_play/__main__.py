"""Does a Proposer that is trained on δ, or a δ window, help a model to learn documents? README.md has the plan.

Without data, it prints the tables from `rows.jsonl`. With data, it first runs the arms that have no row there.
"""

import argparse
from pathlib import Path
from typing import Any

from gzero_jax.io.files import write_rows
from gzero_jax.io.rows import read_rows
from studies.self_play.arms import ARMS, play
from studies.self_play.passages import for_seed
from studies.self_play.tables import describe


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m studies.self_play", description=__doc__)
    parser.add_argument("--data", nargs=2, type=Path, metavar=("PASSAGES", "TEST"), help="SEAL's sample of SQuAD")
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=ARMS)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--rows", type=Path, default=Path(__file__).with_name("rows.jsonl"), help="a new file runs all")
    given = parser.parse_args()

    def kept() -> list[dict[str, Any]]:
        return [dict(row.fields) for row in read_rows(given.rows)] if given.rows.exists() else []

    for seed in given.seeds if given.data else ():
        for arm in given.arms:
            if not any((row["arm"], row["seed"]) == (arm, seed) for row in kept()):
                row = play(arm, seed, for_seed(seed, *given.data))
                write_rows(given.rows, [*kept(), row])  # Read again, since another process may run other seeds.
    print(describe([row for row in kept() if row["seed"] in given.seeds]))


if __name__ == "__main__":
    main()
