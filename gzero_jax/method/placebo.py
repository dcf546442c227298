"""δ's placebo: what another question's hint does to the same answer. Any added text moves a model somewhat."""

import itertools
import statistics
from collections.abc import Sequence
from typing import Any

from scipy import special

from gzero_jax.method.context import RoundContext
from gzero_jax.method.delta import score_halves
from gzero_jax.method.proposals import Proposal
from gzero_jax.method.records import PoolEntry
from gzero_jax.policy import SequenceGroup, Tokens

PLACEBO_ROWS = 64
"""How many of a pool's entries are also scored under a mismatched hint. They are its first, and its order is random."""


def mismatched(
    context: RoundContext, proposals: Sequence[Proposal], index: int, answer: Tokens = ()
) -> Proposal | None:
    """A question with the next hint that is not its own, and with which the answer still fits. There may be none."""
    own = proposals[index]
    others = itertools.chain(proposals[index + 1 :], proposals[:index])
    swapped = (
        Proposal(own.question, each.hint) for each in others if each.hint != own.hint and each.question != own.question
    )
    return next((each for each in swapped if context.fits(each, answer)), None)


def mismatched_logps(
    context: RoundContext, proposals: Sequence[Proposal], answers: Sequence[Tokens]
) -> list[float | None]:
    """mean_t log p(a_t | q, h', a_<t) for the answers to the first proposals, where h' is another's hint."""
    groups = {
        index: SequenceGroup(context.hinted_prompt(swapped), (answer,))
        for index, answer in enumerate(answers)
        if (swapped := mismatched(context, proposals, index, answer))
    }
    scores = dict(zip(groups, score_halves(context.policy, list(groups.values())), strict=True)) if groups else {}
    return [float(scores[index].mean(dtype=float)) if index in scores else None for index in range(len(answers))]


def summarise_placebo(pool: Sequence[PoolEntry]) -> dict[str, Any] | None:
    """The mean of δ less its placebo, with Student's 95% interval. None if too few entries have one."""
    deltas = ((entry.delta, entry.delta_mismatched) for entry in pool)
    both = [(own, other) for own, other in deltas if own is not None and other is not None]
    if len(both) < 2:
        return None
    differences = [own - other for own, other in both]
    mean = statistics.fmean(differences)
    reach = float(special.stdtrit(len(both) - 1, 0.975)) * statistics.stdev(differences) / len(both) ** 0.5
    own, other = map(statistics.fmean, zip(*both, strict=True))
    means = {"rows": len(both), "delta": own, "delta_mismatched": other}
    return means | {"difference": mean, "interval": [mean - reach, mean + reach]}
