"""A model's answers against a baseline's, each pair in an order that is drawn at random."""

from collections.abc import Sequence
from typing import NamedTuple

from gzero_jax.evals.judges.cached import CachedJudge
from gzero_jax.evals.judges.judge import Comparison
from gzero_jax.io.rows import Row
from gzero_jax.policy import RngKey


class Contest(NamedTuple):
    number: int
    """The problem's number. It decides the order, so that every round meets the same one."""
    prompt: str
    baseline: str
    answer: str


class PairwiseJudge(NamedTuple):
    judge: CachedJudge
    seed: int

    def preferences(self, contests: Sequence[Contest]) -> list[float | None]:
        """AlpacaEval's preferences: from 1, where the baseline is better, to 2. None where a reply is unreadable."""
        swapped = [self._answer_comes_first(contest) for contest in contests]
        comparisons = [
            Comparison(prompt, answer, baseline) if swap else Comparison(prompt, baseline, answer)
            for (_, prompt, baseline, answer), swap in zip(contests, swapped, strict=True)
        ]
        chances = self.judge.first_wins(comparisons)
        return [None if p is None else 1 + p if swap else 2 - p for p, swap in zip(chances, swapped, strict=True)]

    def _answer_comes_first(self, contest: Contest) -> bool:
        return RngKey(self.seed, 0, "judge", contest.number).entropy().generate_state(1)[0] % 2 == 1


def is_judged(response: Row) -> bool:
    """Whether a given response brings its own preference."""
    return "preference" in response.fields
