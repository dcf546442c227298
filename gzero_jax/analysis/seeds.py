"""Differences with intervals that cover both problems and seeds, and how small a one an experiment could detect.

The two errors are added as if they were independent. The spread between seeds holds some of the problems' noise too, so
the intervals err on the wide side.
"""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

from gzero_jax.evals.intervals import Bootstrap, BootstrapEstimate
from gzero_jax.evals.summary import PAPER_FIGURES
from gzero_jax.evals.task import Task
from gzero_jax.io.progress import counted

CHANGED_VERDICTS = 0.15
"""The assumed share of answers whose verdict differs between two models."""
SEED_DEVIATION = 0.005
"""The assumed standard deviation of a score between training seeds."""
_POWER = 0.8


class Difference(NamedTuple):
    value: float
    low: float
    high: float


def over_seeds(changes: Sequence[BootstrapEstimate]) -> Difference:
    """The mean of one change for each seed."""
    between = 0.0
    if len(changes) > 1:
        error = np.std([change.value for change in changes], ddof=1) / math.sqrt(len(changes))
        between = special.stdtrit(len(changes) - 1, 0.975) * error
    return _widened(BootstrapEstimate.mean(changes), between)


def between_groups(ours: Sequence[BootstrapEstimate], theirs: Sequence[BootstrapEstimate]) -> Difference:
    """The difference between the mean scores of two groups whose seeds do not pair up, by Welch's t.

    A lone run shows no spread, and is taken to have the other group's.
    """
    sizes = np.array([len(ours), len(theirs)])
    variances = [np.var([each.value for each in group], ddof=1) for group in (ours, theirs) if len(group) > 1]
    between = 0.0
    if any(variances):
        errors = np.resize(variances, 2) / sizes
        freedom = errors.sum() ** 2 / (errors**2 / (sizes - 1)).sum() if len(variances) == 2 else sizes.max() - 1
        between = special.stdtrit(freedom, 0.975) * math.sqrt(errors.sum())
    return _widened(BootstrapEstimate.mean(ours).change_from(BootstrapEstimate.mean(theirs)), between)


def _widened(estimate: BootstrapEstimate, between_seeds: float) -> Difference:
    below, above = (math.hypot(end - estimate.value, between_seeds) for end in estimate.interval)
    return Difference(estimate.value, max(-1.0, estimate.value - below), min(1.0, estimate.value + above))


def detectable_gain(tasks: Sequence[Task], seeds: int, on_half: bool = False) -> float:
    """The gain in the primary figure that its interval would tell from none, four times in five."""
    figures = Counter(task for task, _ in PAPER_FIGURES)
    counted_tasks = [task for task in tasks for _ in range(figures[task.name])] or tasks
    changes, variances = {}, {}
    for task in counted_tasks:
        problems = max(1, len(task.problems) // (1 + on_half))
        deviation = math.sqrt(CHANGED_VERDICTS / task.sampling.samples)
        bootstrap, everyone = Bootstrap(task.name, problems), np.ones(problems)
        after = bootstrap.share(0.5 + np.resize([deviation, -deviation], problems), everyone)
        changes[task.name] = after.change_from(bootstrap.share(everyone / 2, everyone))
        weight = sum(each is task for each in counted_tasks) / len(counted_tasks)
        variances[task.name] = (weight * deviation) ** 2 / problems
    low, high = BootstrapEstimate.mean([changes[task.name] for task in counted_tasks]).interval
    seed_error = SEED_DEVIATION / math.sqrt(seeds) if seeds > 1 else 0.0
    reach = math.hypot((high - low) / 2, special.stdtrit(max(1, seeds - 1), 0.975) * seed_error)
    return min(1.0, reach + special.ndtri(_POWER) * math.sqrt(sum(variances.values()) + seed_error**2))


def describe_detectable_gain(tasks: Sequence[Task], seeds: int, on_half: bool) -> str:
    problems = counted(sum(len(task.problems) for task in tasks), "problem")
    between_seeds = (
        f", and that seeds differ by {100 * SEED_DEVIATION:g} points."
        if seeds > 1
        else ". One seed cannot show how seeds differ."
    )
    return (
        f"With {'half of ' * on_half}{problems} and {counted(seeds, 'seed')}, this sweep can detect a gain of about "
        f"{100 * detectable_gain(tasks, seeds, on_half):.1f} points, four times in five. That assumes that "
        f"{CHANGED_VERDICTS:.0%} of the verdicts change{between_seeds}"
    )
