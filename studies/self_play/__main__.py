"""Does a Proposer that is trained on δ, or a δ window, help a model to learn documents? README.md has the plan.

Without data, it prints the tables from `rows.jsonl`. With data, it first runs the arms that have no row there.
"""

import argparse
from functools import partial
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

    planned = {(arm, seed): partial(play, arm, seed) for seed in given.seeds for arm in ARMS}
    planned[LARGER_MODEL, 0] = partial(play_larger_model, 0)
    for (arm, seed), run in planned.items() if given.data else ():
        is_asked_for = arm in given.arms and seed in given.seeds
        if is_asked_for and not any((row["arm"], row["seed"]) == (arm, seed) for row in kept()):
            row = run(tuple(given.data))
            write_rows(given.rows, [*kept(), row])  # Read again, since another process may run other seeds.
    rows = [row for row in kept() if row["seed"] in given.seeds]
    print(describe(rows))
    if given.picture:
        draw(rows, given.picture)


if __name__ == "__main__":
    main()
