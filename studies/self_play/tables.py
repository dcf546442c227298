"""The study's figures, from its rows."""

from collections import Counter
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from gzero_jax.analysis.seeds import Difference
from gzero_jax.evals.intervals import Bootstrap
from gzero_jax.io.progress import as_table
from studies.self_play.arms import ARMS, BASELINE

Row = Mapping[str, Any]


def lead(ours: Sequence[Row], theirs: Sequence[Row]) -> Difference:
    """The paired difference in accuracy. No passage is in two seeds, so passages are the unit of its interval."""
    gained, asked = Counter[int](), Counter[int]()
    for our, their in zip(ours, theirs, strict=True):
        for passage, right, other in zip(our["source_rows"], our["correct"], their["correct"], strict=True):
            gained[passage] += right - other
            asked[passage] += 1
    estimate = Bootstrap("self_play", len(asked)).mean([gained[each] for each in asked], list(asked.values())).level()
    return Difference(estimate.value, *estimate.interval)


def describe(rows: Sequence[Row]) -> str:
    baselines = {row["seed"]: row for row in rows if row["arm"] == BASELINE}
    cells = [["arm", "seeds", "steps", "pool's δ", "accuracy", f"lead over {BASELINE}, in points", "by seed"]]
    for arm in ARMS:
        own = sorted((row for row in rows if row["arm"] == arm and row["seed"] in baselines), key=lambda r: r["seed"])
        if own:
            cells.append([arm, *_cells(own, [baselines[row["seed"]] for row in own])])
    return as_table(cells) if baselines else "No seed has its baseline yet. Give --data to run the arms."


def _cells(own: Sequence[Row], baselines: Sequence[Row]) -> list[str]:
    leads = [
        "{:+.1f} [{:+.1f}, {:+.1f}]".format(*(100 * each for each in lead(own, baselines))),
        " ".join(f"{row['from_the_baseline']['points']:+.1f}" for row in own),
    ]
    return [
        *(" ".join(str(row[name]) for row in own) for name in ("seed", "steps")),
        f"{fmean(row['delta_mean'] for row in own):.2f}",
        f"{fmean(right for row in own for right in row['correct']):.1%}",
        *(["", ""] if own == baselines else leads),
    ]
