"""Does a Proposer that is trained on δ, or a δ window, help a model to learn documents? README.md has the plan.

Without data, it prints the tables from `rows.jsonl`. With data, it first runs the arms that have no row there.
"""

import argparse
import itertools
from pathlib import Path
from typing import Any

from gzero_jax.io.files import write_rows
from gzero_jax.io.rows import read_rows
from studies.self_play.arms import ARMS, LARGER_MODEL, play, play_larger_model
from studies.self_play.picture import draw
from studies.self_play.tables import describe


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m studies.self_play", description=__doc__)
    parser.add_argument("--data", nargs=2, type=Path, metavar=("PASSAGES", "TEST"), help="SEAL's sample of SQuAD")
    parser.add_argument("--arms", nargs="+", choices=(*ARMS, LARGER_MODEL), default=(*ARMS, LARGER_MODEL))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--rows", type=Path, default=Path(__file__).with_name("rows.jsonl"), help="the kept rows")
    parser.add_argument("--picture", type=Path, help="an SVG or PNG file to draw the leads in")
    given = parser.parse_args()

    def kept() -> list[dict[str, Any]]:
        return [dict(row.fields) for row in read_rows(given.rows)] if given.rows.exists() else []

    def is_due(arm: str, seed: int) -> bool:
        return arm in given.arms and not any((row["arm"], row["seed"]) == (arm, seed) for row in kept())

    def keep(row: dict[str, Any]) -> None:
        write_rows(given.rows, [*kept(), row])  # Read again, since another process may run other seeds.

    if given.data:
        for seed, arm in itertools.product(given.seeds, ARMS):
            if is_due(arm, seed):
                keep(play(arm, seed, tuple(given.data)))
        if 0 in given.seeds and is_due(LARGER_MODEL, 0):
            keep(play_larger_model(0, tuple(given.data)))
    rows = [row for row in kept() if row["seed"] in given.seeds]
    print(describe(rows))
    if given.picture:
        draw(rows, given.picture)


if __name__ == "__main__":
    main()
