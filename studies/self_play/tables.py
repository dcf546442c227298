"""The study's figures, from its rows."""

from collections import Counter
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

from gzero_jax.analysis.seeds import Difference
from gzero_jax.evals.intervals import Bootstrap
from gzero_jax.io.progress import as_table
from studies.self_play.arms import ARMS, BASELINE, LARGER_MODEL

Row = Mapping[str, Any]

_HEAD = ["arm", "seeds", "pairs", "characters", "their δ", "pool's δ", "over placebo", "accuracy", "lead", "by seed"]


class Comparison(NamedTuple):
    """An arm's rows and the baseline's, for the seeds that have both."""

    ours: list[Row]
    theirs: list[Row]

    def lead(self) -> Difference:
        """The paired difference in accuracy. No passage is in two seeds, so passages are the unit of its interval."""
        gained, asked = Counter[int](), Counter[int]()
        for our, their in zip(self.ours, self.theirs, strict=True):
            for passage, right, other in zip(our["source_rows"], our["correct"], their["correct"], strict=True):
                gained[passage] += right - other
                asked[passage] += 1
        score = Bootstrap("self_play", len(asked)).mean([gained[each] for each in asked], list(asked.values()))
        return Difference(score.value, *score.level().interval)

    def points_by_seed(self) -> list[float]:
        return [row["from_the_baseline"]["points"] for row in self.ours]


def comparisons(rows: Sequence[Row]) -> dict[str, Comparison]:
    """The baseline comes first."""
    baselines = {row["seed"]: row for row in rows if row["arm"] == BASELINE}
    paired = sorted((row for row in rows if row["seed"] in baselines), key=lambda row: row["seed"])
    by_arm = {arm: [row for row in paired if row["arm"] == arm] for arm in (BASELINE, *ARMS)}
    return {arm: Comparison(own, [baselines[row["seed"]] for row in own]) for arm, own in by_arm.items() if own}


def describe(rows: Sequence[Row]) -> str:
    parts = []
    if arms := comparisons(rows):
        parts.append(as_table([_HEAD, *([arm, *_cells(each)] for arm, each in arms.items())]))
        parts.append(f"The {BASELINE} arm has {_describe_scores(arms[BASELINE].ours)}.")
    parts += [_describe_larger_model(row) for row in rows if row["arm"] == LARGER_MODEL]
    return "\n\n".join(parts) or "No seed has its baseline yet. Give --data to run the arms."


def _cells(comparison: Comparison) -> list[str]:
    own = comparison.ours
    leads = [
        "{:+.1f} [{:+.1f}, {:+.1f}]".format(*(100 * each for each in comparison.lead())),
        " ".join(f"{points:+.1f}" for points in comparison.points_by_seed()),
    ]
    return [
        *(" ".join(str(row[name]) for row in own) for name in ("seed", "pairs")),
        f"{fmean(row['question_chars'] for row in own):.0f}",
        *(f"{fmean(row[name] for row in own):.3f}" for name in ("pairs_delta", "pool_delta")),
        f"{fmean(row['placebo']['difference'] for row in own):.3f}",
        f"{fmean(right for row in own for right in row['correct']):.1%}",
        *(["", ""] if own == comparison.theirs else leads),
    ]


def _describe_larger_model(row: Row) -> str:
    change = "{points:+.1f} points [{interval[0]:+.1f}, {interval[1]:+.1f}]".format_map(row["from_the_base"])
    return f"The larger model has {_describe_scores([row])}. Its change is {change}."


def _describe_scores(rows: Sequence[Row]) -> str:
    questions = [len(row["correct"]) for row in rows]
    trained = 100 * fmean(right for row in rows for right in row["correct"])
    base = trained - fmean([row["from_the_base"]["points"] for row in rows], questions)
    prompted = fmean([row["prompted"] for row in rows], questions)
    passages = len({number for row in rows for number in row["source_rows"]})
    return (
        f"{sum(questions)} questions on {passages} passages: the base gets {base:.1f}%, the trained model "
        f"{trained:.1f}%, and the base with the passage {prompted:.1f}%"
    )
