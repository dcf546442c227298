"""The Proposer's reward, and GRPO's advantage."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gzero_jax.config import GrpoConfig
from gzero_jax.method.proposer.diversity import cluster_shares
from gzero_jax.method.proposer.penalties import optional_penalties
from gzero_jax.method.rollouts import Rollout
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


def compute_advantages(rewards: Sequence[float], group_size: int) -> list[float]:
    """Returns each reward less its group's mean, with no division by the standard deviation."""
    groups = np.reshape(rewards, (-1, group_size))
    return (groups - groups.mean(axis=1, keepdims=True)).ravel().tolist()
