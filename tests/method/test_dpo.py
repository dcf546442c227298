import numpy as np
import pytest

from gzero_jax.config import DpoConfig
from gzero_jax.method.objectives.dpo import DpoTrainer, count_steps, pairs_needed
from gzero_jax.policy import OptimizerStep, Role, SequenceGroup, UpdateResult
from gzero_jax.policy.losses import DpoLoss
from tests.method.training import run_steps


class Recording:
    """Each update adds 0.25 to the log-probability of every chosen token, and takes 0.5 from every rejected one."""

    def __init__(self):
        self.calls, self.batches, self.rates, self.scored = [], [], [], 0

    def _logprobs(self, group):
        moves = 0.25 * len(self.rates), -0.5 * len(self.rates)
        return tuple(np.float32(move) - np.float32(ids) for ids, move in zip(group.answers, moves, strict=True))

    def score(self, role, groups):
        self.calls.append(("score", role))
        self.scored += len(groups)
        return list(map(self._logprobs, groups))

    def reset_optimizer(self):
        self.calls.append("reset")

    def update(self, role, examples, loss, step):
        result = UpdateResult(0.6, 1.5, [self._logprobs(example.group) for example in examples])
        self.calls.append(("update", role, loss.beta))
        self.batches.append([example.group.prompt[0] for example in examples])
        self.rates.append(step.learning_rate)
        self.settings = loss, step
        return result


def train(pairs, **flags):
    policy, groups = Recording(), [SequenceGroup((i,), ((i, 1, 2), (i, 3))) for i in range(pairs)]
    return policy, run_steps(DpoTrainer(policy, groups, DpoConfig(**flags)))


@pytest.mark.parametrize(
    ("pairs", "flags", "batches"),
    [
        (0, {}, []),
        (1, {}, [[0]]),
        (5, {}, [[0, 1], [2, 3], [4]]),
        (5, {"dpo_max_steps": 2}, [[0, 1], [2, 3]]),
        (3, {"dpo_num_epochs": 2}, [[0, 1], [2], [0, 1], [2]]),
        (3, {"dpo_num_epochs": 9, "dpo_max_steps": 3}, [[0, 1], [2], [0, 1]]),
    ],
)
def test_pairs_go_in_order_and_a_part_batch_is_trained_on(pairs, flags, batches):
    policy, metrics = train(pairs, dpo_batch_size=2, **flags)
    assert policy.batches == batches
    assert [row["pairs"] for row in metrics] == list(map(len, batches))
    assert count_steps(pairs, DpoConfig(dpo_batch_size=2, **flags)) == len(batches)


@pytest.mark.parametrize(("cap", "steps", "scored", "needed"), [(50, 50, 400, 400), (0, 63, 500, None)])
def test_only_the_pairs_under_the_cap_are_scored_and_zero_lifts_it(cap, steps, scored, needed):
    policy, metrics = train(500, dpo_max_steps=cap)
    assert (len(metrics), policy.scored, pairs_needed(DpoConfig(dpo_max_steps=cap))) == (steps, scored, needed)


def test_the_rate_falls_linearly_over_the_steps_that_are_made():
    policy, metrics = train(32)
    assert policy.rates == pytest.approx([1e-5, 7.5e-6, 5e-6, 2.5e-6])
    assert [row["solver_dpo/lr"] for row in metrics] == policy.rates


def test_the_regularisation_flags_reach_the_update():
    policy, _ = train(1, dpo_nll_weight=2, dpo_weight_decay=3, dpo_freeze_a=True)
    assert policy.settings == (DpoLoss(2.0, nll_weight=2), OptimizerStep(1e-5, weight_decay=3, freeze_a=True))


def test_the_reference_is_scored_and_adam_reset_before_any_update():
    policy, _ = train(16, dpo_num_epochs=2)
    assert policy.calls == [("score", Role.SOLVER)] * 2 + ["reset"] + [("update", Role.SOLVER, 2.0)] * 4


def test_rewards_are_beta_times_the_mean_shift_from_the_reference():
    _, metrics = train(24)
    names = "solver_dpo/step", "chosen_reward", "rejected_reward", "margin", "accuracy", "dpo_loss"
    assert [[row[name] for name in names] for row in metrics] == [
        [0, 0, 0, 0, 0, 0.6],
        [1, 0.5, -1, 1.5, 1, 0.6],
        [2, 1, -2, 3, 1, 0.6],
    ]
