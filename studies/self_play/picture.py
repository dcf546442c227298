"""The study's picture: each arm's lead over the baseline."""

from collections.abc import Sequence
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from studies.self_play.arms import BASELINE
from studies.self_play.tables import Row, comparisons

_LABELS = {
    "lower_half": "the lower half by δ",
    "upper_half": "the upper half by δ",
    "delta": "a Proposer trained on δ",
    "delta_over_placebo": "one trained on δ less its placebo",
}


def draw(rows: Sequence[Row], file: Path) -> None:
    arms = {arm: each for arm, each in comparisons(rows).items() if arm != BASELINE}
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "gzero", "font.size": 10}):
        figure = Figure((7.5, 2.6), layout="constrained")
        axes = figure.subplots()
        axes.axvline(0, color="0.3", linewidth=0.8)
        for place, comparison in enumerate(arms.values()):
            lead, low, high = (100 * each for each in comparison.lead())
            seeds = comparison.points_by_seed()
            axes.errorbar(lead, place, xerr=[[lead - low], [high - lead]], fmt="o", color="C0", capsize=3)
            axes.scatter(seeds, [place + 0.25] * len(seeds), s=12, color="0.55")
        axes.set_title("Blue: all seeds, with the 95% interval. Grey: one seed.", loc="left", fontsize=9)
        axes.set_yticks(range(len(arms)), [_LABELS[arm] for arm in arms])
        axes.set(xlabel="points of accuracy over an untrained Proposer with no window", ylim=(len(arms) - 0.4, -0.5))
        axes.spines[["top", "right"]].set_visible(False)
        figure.savefig(file, metadata={"Date": None})
