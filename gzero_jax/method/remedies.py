"""What the Proposer loses for steering towards a collapse. Each penalty is off unless its flag is set."""

import math
from collections.abc import Sequence

from gzero_jax.config import GrpoConfig
from gzero_jax.method.diversity import highest_bleu, ngrams
from gzero_jax.method.play import Challenge


def shortness(a_hard: str, a_assisted: str) -> float:
    return max(0.0, math.log(max(1, len(a_hard)) / max(1, len(a_assisted))))


def copied_share(a_assisted: str, hint: str) -> float:
    """Of the hinted answer's 4-grams."""
    answer, dictated = ngrams(a_assisted.lower())[-1], ngrams(hint.lower())[-1]
    return sum(count for gram, count in answer.items() if gram in dictated) / max(1, answer.total())


def needs_hinted_answers(config: GrpoConfig) -> bool:
    return bool(config.shortness_penalty or config.copying_penalty)


def penalties(challenges: Sequence[Challenge], earlier: Sequence[str], config: GrpoConfig) -> dict[str, list[float]]:
    """By the name of each flag that is set, the reward that each valid proposal loses."""
    measures = {
        "shortness_penalty": lambda: [shortness(c.a_hard_text, c.a_assisted_text) for c in challenges],
        "copying_penalty": lambda: [copied_share(c.a_assisted_text, c.proposal.hint) for c in challenges],
        "novelty_penalty": lambda: highest_bleu([c.proposal.question for c in challenges], earlier),
    }
    weights = {name: weight for name in measures if (weight := getattr(config, name))}
    return {name: [weight * value for value in measures[name]()] for name, weight in weights.items()}
