"""Phase 3: length-normalised DPO on the Solver. Its loss is `policy.losses.DpoLoss`."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from gzero_jax.config import DpoConfig
from gzero_jax.method.context import RoundContext
from gzero_jax.method.pool.filter import Selection
from gzero_jax.method.records import Pair
from gzero_jax.method.trainer import Metrics
from gzero_jax.policy import Example, LogProbs, OptimizerStep, Role, SequenceGroup, TrainablePolicy
from gzero_jax.policy.losses import DpoLoss
from gzero_jax.text.chat import Chat


@dataclass(frozen=True)
class Dpo:
    """The paper's `Objective`: the Solver learns to prefer its hinted answer to its unhinted one."""

    config: DpoConfig

    @property
    def pairs_needed(self) -> int | None:
        return pairs_needed(self.config)

    def trainer(self, context: RoundContext, selection: Selection) -> "DpoTrainer":
        return DpoTrainer(context.policy, encode_pairs(selection.pairs, context.chat), self.config)


def pairs_needed(config: DpoConfig) -> int | None:
    """How many pairs DPO reads at most, or None if it reads all that it is given."""
    return config.dpo_max_steps * config.dpo_batch_size or None


def count_steps(pairs: int, config: DpoConfig) -> int:
    uncapped = math.ceil(pairs / config.dpo_batch_size) * config.dpo_num_epochs
    return min(uncapped, config.dpo_max_steps or uncapped)


def implicit_reward(logprobs: LogProbs, ref_logprobs: LogProbs) -> float:
    """r(a) = mean_t [log p(a_t | q) − log p_ref(a_t | q)]"""
    return float(np.mean(logprobs - ref_logprobs, dtype=np.float64))


def encode_pairs(pairs: Iterable[Pair], chat: Chat) -> list[SequenceGroup]:
    """Each pair's prompt and its answers (chosen, rejected), as token ids."""
    return [
        SequenceGroup(
            chat.prompt(pair.prompt),
            (chat.answer_ids(pair.chosen, pair.chosen_ids), chat.answer_ids(pair.rejected, pair.rejected_ids)),
        )
        for pair in pairs
    ]


class DpoTrainer:
    """Trains on the pairs in their given order, at a learning rate that falls linearly."""

    def __init__(self, policy: TrainablePolicy, pairs: Sequence[SequenceGroup], config: DpoConfig) -> None:
        self._policy = policy
        self._pairs = pairs
        self._config = config
        self._batches: list[list[Example]] = []
        self.num_steps = count_steps(len(pairs), config)

    def prepare(self) -> None:
        """Scores the pairs under the reference policy, which is the Solver as it stands now: no second model."""
        size = self._config.dpo_batch_size
        batches = [self._pairs[start : start + size] for start in range(0, len(self._pairs), size)][: self.num_steps]
        # Batch by batch, so that these scores are rounded as the trainer's are.
        self._batches = [list(map(Example, batch, self._policy.score(Role.SOLVER, batch))) for batch in batches]
        self._policy.reset_optimizer()

    def step(self, index: int) -> Metrics:
        config = self._config
        batch = self._batches[index % len(self._batches)]
        loss = DpoLoss(config.dpo_beta, config.dpo_nll_weight)
        learning_rate = config.dpo_lr * (1 - index / self.num_steps)
        step = OptimizerStep(learning_rate, config.dpo_weight_decay, config.dpo_freeze_a)
        result = self._policy.update(Role.SOLVER, batch, loss, step)

        rewards = [
            list(map(implicit_reward, logprobs, example.ref_logprobs))
            for logprobs, example in zip(result.logprobs, batch, strict=True)
        ]
        chosen, rejected = config.dpo_beta * np.transpose(rewards)
        return {
            "solver_dpo/step": index,
            "solver_dpo/lr": learning_rate,
            "dpo_loss": result.loss,
            "accuracy": float(np.mean(chosen > rejected)),
            "margin": float(np.mean(chosen - rejected)),
            "chosen_reward": float(chosen.mean()),
            "rejected_reward": float(rejected.mean()),
            "gradient_norm": result.gradient_norm,
            "pairs": len(batch),
        }
