"""Phase 3: length-normalised DPO on the Solver."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from gzero_jax.config import DpoConfig
from gzero_jax.policy import Exchange, LogProbs, Preference, Restraint, Resume, Role, TrainablePolicy


def pairs_needed(config: DpoConfig) -> int | None:
    """How many pairs DPO reads at most, or None if it reads all that it is given."""
    return config.dpo_max_steps * config.dpo_batch_size or None


def count_steps(pairs: int, config: DpoConfig) -> int:
    uncapped = math.ceil(pairs / config.dpo_batch_size) * config.dpo_num_epochs
    return min(uncapped, config.dpo_max_steps or uncapped)


def implicit_reward(logprobs: LogProbs, reference: LogProbs) -> float:
    """r(a) = mean_t [log p(a_t | q) − log p_ref(a_t | q)]"""
    return float(np.mean(logprobs - reference, dtype=np.float64))


def train_solver(
    policy: TrainablePolicy, pairs: Sequence[Exchange], config: DpoConfig, resume: Resume = lambda: 0
) -> Iterator[dict[str, float]]:
    """Trains on (chosen, rejected) answers in their given order, and yields each step's metrics."""
    size, steps = config.dpo_batch_size, count_steps(len(pairs), config)
    batches = [pairs[start : start + size] for start in range(0, len(pairs), size)][:steps]
    # The reference is the Solver as it stands now. Scoring batch by batch gives it the trainer's own rounding.
    scored = [list(map(Preference, batch, policy.score(Role.SOLVER, batch))) for batch in batches]

    restraint = Restraint(config.dpo_nll_weight, config.dpo_weight_decay, config.dpo_freeze_a)
    policy.reset_optimizer()
    for step in range(resume(), steps):
        batch, rate = scored[step % len(scored)], config.dpo_lr * (1 - step / steps)
        update = policy.dpo_update(Role.SOLVER, batch, config.dpo_beta, rate, restraint)
        rewards = [
            list(map(implicit_reward, logprobs, preference.reference))
            for logprobs, preference in zip(update.logprobs, batch, strict=True)
        ]
        chosen, rejected = config.dpo_beta * np.transpose(rewards)
        yield {
            "solver_dpo/step": step,
            "solver_dpo/lr": rate,
            "dpo_loss": update.loss,
            "accuracy": float(np.mean(chosen > rejected)),
            "margin": float(np.mean(chosen - rejected)),
            "chosen_reward": float(chosen.mean()),
            "rejected_reward": float(rejected.mean()),
            "gradient_norm": update.gradient_norm,
            "pairs": len(batch),
        }
