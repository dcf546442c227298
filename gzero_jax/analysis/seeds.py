"""Differences with intervals that cover both problems and seeds.

The two errors are added as if they were independent. The spread between seeds holds some of the problems' noise too, so
the intervals err on the wide side.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

from gzero_jax.evals.intervals import BootstrapEstimate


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
