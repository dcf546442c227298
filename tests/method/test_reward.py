import pytest

from gzero_jax.config import GrpoConfig
from gzero_jax.method.proposer.reward import compute_advantages, invalid_reward, valid_reward


@pytest.mark.parametrize(
    ("delta", "hint", "share", "reward"),
    [
        (0.5, "h", 0.125, 0.375),
        (0.5, "é" * 200, 0.125, 0.375),
        (0.5, "h" * 201, 0.125, 0.3747),
        (0.5, "h" * 450, 0.125, 0.3),
        (-9.0, "h", 0.25, -5.25),
        (9.0, "h", 0.25, 8.75),
    ],
)
def test_a_valid_proposal_earns_clipped_delta_less_share_and_length(delta, hint, share, reward):
    assert valid_reward(delta, hint, share, GrpoConfig()) == pytest.approx(reward)


def test_the_reward_follows_its_flags():
    config = GrpoConfig(delta_clip_min=-1.0, hint_length_target_chars=10, hint_length_penalty_lambda=2.0)
    assert valid_reward(-3.0, "h" * 60, 0.5, config) == -2.5


def test_an_invalid_proposal_pays_one_and_its_share():
    assert invalid_reward(0.25) == -1.25


def test_advantages_are_centred_by_group_and_not_scaled():
    assert compute_advantages([1, 2, 6, 10, 10, 10], group_size=3) == [-2, -1, 3, 0, 0, 0]
