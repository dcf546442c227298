"""Penalties on the Proposer for steering towards a collapse. The paper has none, and each is off by default."""

import math
from collections.abc import Sequence

from gzero_jax.config import GrpoConfig
from gzero_jax.method.proposer.diversity import highest_bleu, ngrams
from gzero_jax.method.rollouts import ScoredProposal


def shortness(a_hard: str, a_assisted: str) -> float:
    return max(0.0, math.log(max(1, len(a_hard)) / max(1, len(a_assisted))))


def copied_share(a_assisted: str, hint: str) -> float:
    """The share of the hinted answer's 4-grams that are in the hint."""
    answer = ngrams(a_assisted.lower())[-1]
    dictated = ngrams(hint.lower())[-1]
    return sum(count for gram, count in answer.items() if gram in dictated) / max(1, answer.total())


def needs_hinted_answers(config: GrpoConfig) -> bool:
    return bool(config.shortness_penalty or config.copying_penalty)


def optional_penalties(
    valid: Sequence[ScoredProposal], earlier_questions: Sequence[str], config: GrpoConfig
) -> dict[str, list[float]]:
    """The reward that each valid proposal loses, keyed by the name of each flag that is set."""
    measures = {
        "shortness_penalty": lambda: [shortness(each.a_hard_text, each.a_assisted_text) for each in valid],
        "copying_penalty": lambda: [copied_share(each.a_assisted_text, each.proposal.hint) for each in valid],
        "novelty_penalty": lambda: highest_bleu([each.proposal.question for each in valid], earlier_questions),
    }
    weights = {name: weight for name in measures if (weight := getattr(config, name))}
    return {name: [weight * value for value in measures[name]()] for name, weight in weights.items()}
