"""A sweep's arms, their table, and its verdict.

Of several settings, the leader is chosen on one half of the problems, and tested on the other.
"""

import itertools
import statistics
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gzero_jax.analysis.seeds import Difference, over_seeds
from gzero_jax.config import Config, SweepConfig, parse_window
from gzero_jax.evals.intervals import BootstrapEstimate
from gzero_jax.evals.summary import as_change
from gzero_jax.policy import RngKey


class Arm(NamedTuple):
    window: str
    """The δ window, as `--sweep_windows` spells it."""
    size: int
    seed: int
    control: str = "none"
    has_own_pool: bool = False
    """Whether its first pool is its seed's, and not that of the sweep's `--seed`."""

    @classmethod
    def all_of(cls, config: Config) -> list["Arm"]:
        flags, own = config.sweep, config.filter
        windows = flags.sweep_windows or ["+".join([f"{own.pct_low:g}-{own.pct_high:g}", *own.family_windows])]
        sizes = flags.sweep_pool_sizes or [config.pool.num_questions]
        seeds = flags.sweep_seeds or [config.model.seed]
        controls = ["none", *flags.sweep_controls] if flags.sweep_controls else [config.pool.control]
        arms = (
            cls(window, size, seed, control, flags.sweep_own_pools and seed != config.model.seed)
            for window, size, control, seed in itertools.product(windows, map(int, sizes), controls, map(int, seeds))
        )
        return list(dict.fromkeys(arms))

    @property
    def name(self) -> str:
        suffixes = ["own"] * self.has_own_pool + [self.control] * (self.control != "none")
        return "_".join([self.window.replace(":", "_"), f"pool{self.size}", f"seed{self.seed}", *suffixes])

    def config(self, sweep_config: Config) -> Config:
        common, *by_family = self.window.split("+")
        low, high = parse_window(common, "--sweep_windows")
        return sweep_config.with_flags(
            tag=f"{sweep_config.run.tag}/sweep/{self.name}",
            pct_low=low,
            pct_high=high,
            family_windows=tuple(by_family),
            num_questions=self.size,
            seed=self.seed,
            control=self.control,
            **vars(SweepConfig()),
        )

    def pool_order(self, count: int, pool_seed: int) -> list[int]:
        """The order in which the arm takes a pool's entries. With the pool's own seed, it is an ordinary run's."""
        random = np.random.default_rng(RngKey(self.seed, 1, "sweep", 0).entropy())
        return list(range(count)) if self.seed == pool_seed else random.permutation(count).tolist()


class Outcome(NamedTuple):
    pairs: int
    """The pairs that were trained on."""
    choosing: BootstrapEstimate | None
    reporting: BootstrapEstimate | None
    """The change from the base on each half of the problems."""
    whole: BootstrapEstimate | None = None
    proposals: int | None = None
    """Those of its first pool, where they are known."""


def tabulate(outcomes: Mapping[Arm, Outcome]) -> dict[str, Any]:
    has_controls = len({arm.control for arm in outcomes}) > 1
    on_all = has_controls and len({(arm.window, arm.size) for arm in outcomes}) == 1
    settings: dict[tuple[str, int, str], dict[Arm, Outcome]] = {}
    for arm, outcome in outcomes.items():
        # With nothing to choose, no half has to be set aside.
        reported = outcome._replace(reporting=outcome.whole) if on_all else outcome
        settings.setdefault((arm.window, arm.size, arm.control), {})[arm] = reported
    rows = list(map(_row, settings.values()))
    held_out = [[each.reporting for each in by_seed.values() if each.reporting] for by_seed in settings.values()]
    real = [
        index for index, row in enumerate(rows) if "chosen_on" in row and (row["control"] == "none" or not has_controls)
    ]
    leader = max((index for index in real if rows[index]["pairs"]), key=lambda i: rows[i]["chosen_on"], default=None)
    rest = [held_out[index] for index in real if index != leader]
    wins = leader is not None and rest and all(_difference(held_out[leader], other).low > 0 for other in rest)
    summary = {"rows": rows, "leader": leader, "winner": leader if wins else None, "on_all_problems": on_all}
    if leader is None or not has_controls:
        return summary
    setting = list(settings)[leader][:2]
    placebos = {key[2]: each for key, each in zip(settings, held_out, strict=True) if key[:2] == setting and each}
    del placebos["none"]
    against = {name: as_change(*_difference(held_out[leader], each)) for name, each in placebos.items()}
    changes = {"base": rows[leader]["change"], **against}
    verdict = {name: change | {"better": change["interval"][0] > 0} for name, change in changes.items()}
    return summary | {"verdict": verdict}


def _difference(ours: Sequence[BootstrapEstimate], theirs: Sequence[BootstrapEstimate]) -> Difference:
    """The difference between two rows' changes from the base, paired by problem and by seed."""
    return over_seeds([our.minus(their) for our, their in zip(ours, theirs, strict=False)])


def _row(by_seed: Mapping[Arm, Outcome]) -> dict[str, Any]:
    window, size, _, control, _ = next(iter(by_seed))
    outcomes = by_seed.values()
    row = {
        "window": window,
        "pool_size": next(iter(outcomes)).proposals or size,
        "control": control,
        "arms": [arm.name for arm in by_seed],
        "pairs": statistics.fmean(outcome.pairs for outcome in outcomes),
    }
    choosing = [o.choosing for o in outcomes if o.choosing]
    reporting = [o.reporting for o in outcomes if o.reporting]
    if not (choosing and reporting):
        return row
    row |= {"change": as_change(*over_seeds(reporting)), "by_seed": [100 * estimate.value for estimate in reporting]}
    return row | {"chosen_on": 100 * BootstrapEstimate.mean(choosing).value}


def sweep_cells(summary: Mapping[str, Any]) -> list[list[str]]:
    cells = [["window", "pool", "seeds", "pairs", "change, in points", "by seed", ""]]
    for index, row in enumerate(summary["rows"]):
        change = row.get("change")
        remarks = ["winner"] * (index == summary["winner"])
        remarks += (
            ["not trained"] if not row["pairs"] else ["within noise"] if change and change["within_noise"] else []
        )
        spelled = "{:+.2f} [{:+.2f}, {:+.2f}]".format(change["points"], *change["interval"]) if change else ""
        by_seed = " ".join(f"{points:+.2f}" for points in row.get("by_seed", ()))
        counts = str(row["pool_size"]), str(len(row["arms"])), f"{row['pairs']:.0f}"
        control = row.get("control", "none")
        label = row["window"] if control == "none" else f"{row['window']}, control {control}"
        cells.append([label, *counts, spelled, by_seed, ", ".join(remarks)])
    return cells


def sweep_remark(summary: Mapping[str, Any]) -> str:
    if summary.get("leader", summary["winner"]) is None:
        return "No trained arm was evaluated, so there is no winner."
    change = "The change is from the base, in the mean of the evaluation's figures"
    if summary.get("rounds", 1) > 1:
        change += f", after {summary['rounds']} rounds"
    intervals = "Intervals are 95%, over problems and seeds" + (
        "." if summary.get("own_pools") else "; they leave out the spread between pools."
    )
    if summary.get("on_all_problems"):
        return f"{change}. {intervals}"
    choice = (
        "There is no winner: the arm that leads on the other half cannot be told from the rest on this one."
        if summary["winner"] is None
        else "The winner was chosen on the other half."
    )
    return f"{change}, on half of the problems. {choice} {intervals}"


def sweep_verdict(summary: Mapping[str, Any]) -> list[str]:
    """Whether the real arm is better than the base and than each control, in words. Nothing if there is no control."""
    if "verdict" not in summary:
        return []
    verdict = summary["verdict"]
    lines = []
    for name, change in verdict.items():
        relation = "better than" if change["better"] else "not shown to be better than"
        relation = "worse than" if change["interval"][1] < 0 else relation
        other = "the base model" if name == "base" else f"the control {name}"
        figures = "{:+.2f} points [{:+.2f}, {:+.2f}]".format(change["points"], *change["interval"])
        lines.append(f"The real arm is {relation} {other}: {figures}.")
    if not verdict["base"]["better"]:
        conclusion = "No gain is shown."
    elif all(change["better"] for change in verdict.values()):
        conclusion = "There is a gain, and none of these placebos explains it."
    else:
        conclusion = "There is a gain, but it is not shown to come from the hints."
    if len(summary["rows"][summary["leader"]]["arms"]) == 1:
        conclusion += " But with one seed, the luck of training can pass for any of this. Give three in --sweep_seeds."
    return [*lines, conclusion]
