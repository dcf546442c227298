"""The Proposer's reward, and GRPO's advantage."""

from collections.abc import Sequence

import numpy as np

from gzero_jax.config import GrpoConfig


def length_penalty(hint: str, config: GrpoConfig) -> float:
    return config.hint_length_penalty_lambda * max(0, len(hint) - config.hint_length_target_chars) / 100


def valid_reward(delta: float, hint: str, share: float, config: GrpoConfig) -> float:
    return max(delta, config.delta_clip_min) - share - length_penalty(hint, config)


def invalid_reward(share: float) -> float:
    return -1 - share


def advantages(rewards: Sequence[float], group_size: int) -> list[float]:
    """Each reward less its group's mean, with no division by the deviation."""
    groups = np.reshape(rewards, (-1, group_size))
    return (groups - groups.mean(axis=1, keepdims=True)).ravel().tolist()
