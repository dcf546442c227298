import dataclasses

import numpy as np
import pytest

from gzero_jax.config import GrpoConfig
from gzero_jax.method.proposals import Proposal
from gzero_jax.method.proposer.grpo import GrpoTrainer
from gzero_jax.method.proposer.reward import compute_rewards
from gzero_jax.method.records import PoolEntry
from gzero_jax.method.rollouts import Rollout, ScoredProposal
from gzero_jax.policy import OptimizerStep, Role, Sample, UpdateResult
from gzero_jax.policy.losses import GrpoLoss
from tests import tiny
from tests.method.training import run_steps


class Scripted:
    """Proposes the given texts, gives every valid one a δ of 0.5, and records the training calls."""

    is_coarse = False

    def __init__(self, proposals):
        self.proposals, self.calls, self.keys = proposals, [], []

    def sample(self, queue, roles):
        while queue:
            request = queue.popleft()
            self.keys.append(request.key)
            ids = self.proposals[request.key.item] if request.role is Role.PROPOSER else (9, tiny.IM_END)
            yield request, Sample(ids, np.full(len(ids), -1, np.float32), "stop")

    def score(self, role, groups, for_delta):
        assert role is Role.SOLVER
        return [(np.array([-1, -2], np.float32),) for _ in groups]

    def reset_optimizer(self):
        self.calls.append("reset")

    def update(self, role, examples, loss, step):
        assert loss == GrpoLoss() and step == OptimizerStep(step.learning_rate)
        self.calls.append((role, examples, step.learning_rate))
        return UpdateResult(3.0, 4.0, [])


def valid(question, hint="h"):
    return f"<question>{question}</question><hint>{hint}</hint>"


@pytest.fixture
def train(make_context):
    def run(texts, **flags):
        policy = Scripted([make_context().chat.answer_ids(f"{text}<|im_end|>") for text in texts])
        sizes = {"challenger_steps": 1, "challenger_batch_size": len(texts) // 2, "challenger_group_size": 2}
        context = make_context(lambda _: policy, **sizes | flags)
        return context, run_steps(GrpoTrainer(context, context.config.grpo))

    return run


def test_shares_are_taken_over_the_whole_batch():
    a_hard = Sample((9,), np.float32([-1]), "length")
    scored_proposals = [
        ScoredProposal(Proposal(question, "h"), a_hard, np.float32([-3])) for question in ("Why?", "How?", "Why?")
    ]
    rewards, shares, _ = compute_rewards(
        [Rollout(None, c) for c in (*scored_proposals, None)], GrpoConfig(challenger_group_size=2)
    )
    assert shares == [0.5, 0.25, 0.5, 0.25]
    assert rewards == [1.5, 1.75, 1.5, -1.25]


def test_a_step_trains_the_proposer_on_nonzero_advantages_only(train):
    context, (metrics,) = train([valid("Why?", "h" * 300), "No.", valid("How?"), valid("Who?", "hh")])
    _, (role, rollouts, rate) = context.policy.calls
    assert (role, rate) == (Role.PROPOSER, 4e-5)
    assert [(r.group.prompt, *r.group.answers) for r in rollouts] == [
        (context.material.sources[0].prompt, p) for p in context.policy.proposals[:2]
    ]
    # The rewards are 0.22, −1.25, 0.25 and 0.25.
    assert [rollout.advantage for rollout in rollouts] == pytest.approx([0.735, -0.735])
    expected = {
        "step": 0,
        "reward_mean": -0.1325,
        "delta_mean_valid": 0.5,
        "valid_frac": 0.75,
        "penalty_mean": 0.25,
        "length_penalty_mean": 0.0075,
        "hint_len_mean_chars": 101,
        "n_datums": 2,
        "loss": 3,
        "gradient_norm": 4,
    }
    assert metrics == pytest.approx({f"challenger/{name}": value for name, value in expected.items()})


def test_a_proposal_of_one_token_counts_in_the_mean_but_is_not_trained_on(train):
    context, _ = train([valid("Why?"), ""])
    _, (_, rollouts, _) = context.policy.calls
    assert [rollout.advantage for rollout in rollouts] == [0.75]


def test_a_step_without_any_advantage_makes_no_update(train):
    context, (metrics,) = train(["No.", "Never."])
    assert context.policy.calls == ["reset"]
    assert [metrics[f"challenger/{name}"] for name in ("n_datums", "valid_frac", "delta_mean_valid")] == [0, 0, 0]


def test_adam_is_reset_once_and_each_step_draws_new_samples_at_a_constant_rate(train):
    context, metrics = train([valid("Why?"), "No."], challenger_steps=3, challenger_lr=0.1)
    reset, *updates = context.policy.calls
    assert (reset, [rate for *_, rate in updates]) == ("reset", [0.1] * 3)
    assert [row["challenger/step"] for row in metrics] == [0, 1, 2]
    assert len(set(context.policy.keys)) == len(context.policy.keys) == 9


def test_the_optional_penalties_lower_the_reward_by_their_formulas(make_context):
    chat, hint = make_context().chat, "one two three four five"
    answers = {"a_hard": "x" * 60, "a_assisted": "One two three four six"}

    class Answering(Scripted):
        def sample(self, queue, roles):
            for request, sample in super().sample(queue, roles):
                text = answers.get(request.key.stage.rpartition("/")[2])
                yield request, Sample(chat.answer_ids(text), sample.logprobs, "length") if text else sample

    policy = Answering([chat.answer_ids(text) for text in (valid("Why is the sea salty?", hint), "No. No.")])
    weights = {"shortness_penalty": 0.1, "copying_penalty": 0.2, "novelty_penalty": 0.4}
    context = make_context(
        lambda _: policy, challenger_steps=1, challenger_batch_size=1, challenger_group_size=2, **weights
    )
    earlier = [
        PoolEntry(question, "", "", None, None, None, 0) for question in ("Name a fish.", "Why is the sea salty?")
    ]
    context = dataclasses.replace(context, round=2, earlier_pool={1: earlier}.get)
    (metrics,) = run_steps(GrpoTrainer(context, context.config.grpo))
    losses = {"shortness": 0.1 * np.log(60 / 22), "copying": 0.2 * 1 / 2, "novelty": 0.4}
    for name, loss in losses.items():
        assert metrics[f"challenger/{name}_penalty_mean"] == pytest.approx(loss / 2)
    assert policy.calls[1][1][0].advantage == pytest.approx((0.5 + 1 - sum(losses.values())) / 2)
