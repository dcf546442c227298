"""The Proposer's reward, and GRPO's advantage."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gzero_jax.config import GrpoConfig
from gzero_jax.method.proposer.diversity import cluster_shares, highest_bleu, ngrams
from gzero_jax.method.rollouts import Rollout, ScoredProposal
from gzero_jax.plugin import Reward


class Rewards(NamedTuple):
    """The reward of each rollout in a batch, and some of its terms."""

    totals: list[float]
    diversity_penalties: list[float]
    optional_terms: dict[str, list[float]]
    """For the valid rollouts: each penalty under the flag that turns it on, and the plugin's reward."""


def compute_rewards(
    rollouts: Sequence[Rollout],
    config: GrpoConfig,
    earlier_questions: Sequence[str] = (),
    plugin_reward: Reward | None = None,
) -> Rewards:
    """Rewards a whole batch. A proposal's diversity penalty is the share of the batch that is in its BLEU cluster."""
    valid = {index: rollout.scored for index, rollout in enumerate(rollouts) if rollout.scored}
    questions = [rollout.scored.proposal.question if rollout.scored else None for rollout in rollouts]
    diversity_penalties = cluster_shares(questions, config.bleu_distance_threshold)

    totals = [invalid_reward(penalty) for penalty in diversity_penalties]
    for index, scored in valid.items():
        delta = scored.score.delta - scored.placebo
        totals[index] = valid_reward(delta, scored.proposal.hint, diversity_penalties[index], config)

    optional = optional_penalties(list(valid.values()), earlier_questions, config)
    for penalties in optional.values():
        for index, penalty in zip(valid, penalties, strict=True):
            totals[index] -= penalty
    if plugin_reward:
        calls = [(s.proposal.question, s.proposal.hint, s.a_hard_text, s.score.delta) for s in valid.values()]
        optional["plugin_reward"] = plugin_reward(calls)
        for index, added in zip(valid, optional["plugin_reward"], strict=True):
            totals[index] += added
    return Rewards(totals, diversity_penalties, optional)


def valid_reward(delta: float, hint: str, diversity_penalty: float, config: GrpoConfig) -> float:
    return max(delta, config.delta_clip_min) - diversity_penalty - length_penalty(hint, config)


def invalid_reward(diversity_penalty: float) -> float:
    return -1 - diversity_penalty


def length_penalty(hint: str, config: GrpoConfig) -> float:
    return config.hint_length_penalty_lambda * max(0, len(hint) - config.hint_length_target_chars) / 100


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
    """The reward that each valid proposal loses for steering towards a collapse, under each flag that is set.

    The paper has none of these, and each is off by default.
    """
    measures = {
        "shortness_penalty": lambda: [shortness(each.a_hard_text, each.a_assisted_text) for each in valid],
        "copying_penalty": lambda: [copied_share(each.a_assisted_text, each.proposal.hint) for each in valid],
        "novelty_penalty": lambda: highest_bleu([each.proposal.question for each in valid], earlier_questions),
    }
    weights = {name: weight for name in measures if (weight := getattr(config, name))}
    return {name: [weight * value for value in measures[name]()] for name, weight in weights.items()}


def compute_advantages(rewards: Sequence[float], group_size: int) -> list[float]:
    """Returns each reward less its group's mean, with no division by the standard deviation."""
    groups = np.reshape(rewards, (-1, group_size))
    return (groups - groups.mean(axis=1, keepdims=True)).ravel().tolist()
