"""Phase 1: GRPO on the Proposer. Its loss is `policy.losses.GrpoLoss`."""

import dataclasses
import statistics
from collections.abc import Iterable, Sequence

from gzero_jax.config import GrpoConfig
from gzero_jax.method.context import RoundContext
from gzero_jax.method.placebo import mismatched_logps
from gzero_jax.method.proposer.reward import compute_advantages, compute_rewards, length_penalty, needs_hinted_answers
from gzero_jax.method.rollouts import Rollout, collect_rollouts
from gzero_jax.method.trainer import Metrics
from gzero_jax.policy import Example, OptimizerStep, Role, SequenceGroup, UpdateResult
from gzero_jax.policy.losses import GrpoLoss

_SMALLEST_ADVANTAGE = 1e-8
_FEWEST_TOKENS = 2


class GrpoTrainer:
    """Each step samples fresh proposals, and makes one update."""

    def __init__(self, context: RoundContext, config: GrpoConfig) -> None:
        self._context = context
        self._config = config
        self._earlier_questions: list[str] = []
        self.num_steps = config.challenger_steps

    def prepare(self) -> None:
        context = self._context
        if self._config.novelty_penalty:
            pools = map(context.earlier_pool, range(1, context.round))
            self._earlier_questions = [entry.question for pool in pools for entry in pool]
        context.policy.reset_optimizer()

    def step(self, index: int) -> Metrics:
        context, config = self._context, self._config
        sources = context.material.for_grpo(config, context.seed, context.round, index)
        count = len(sources)
        rollouts = collect_rollouts(
            context, f"grpo/{index}", dict(enumerate(sources)), overlap=True, also_hinted=needs_hinted_answers(config)
        )
        if config.reward_over_placebo:
            rollouts = _with_placebos(context, rollouts)
        rewards = compute_rewards(rollouts, config, self._earlier_questions, context.reward)
        advantages = compute_advantages(rewards.totals, config.challenger_group_size)

        examples = [
            Example(SequenceGroup(source.prompt, (sample.token_ids,)), (sample.logprobs,), advantage)
            for source, rollout, advantage in zip(sources, rollouts, advantages, strict=True)
            if (sample := rollout.sample)
            and abs(advantage) >= _SMALLEST_ADVANTAGE
            and len(sample.token_ids) >= _FEWEST_TOKENS
        ]
        result = UpdateResult(loss=0.0, gradient_norm=0.0, logprobs=[])
        if examples:
            result = context.policy.update(Role.PROPOSER, examples, GrpoLoss(), OptimizerStep(config.challenger_lr))

        valid = [rollout.scored for rollout in rollouts if rollout.scored]
        metrics = {
            "step": index,
            "reward_mean": _mean(rewards.totals),
            "delta_mean_valid": _mean(max(each.score.delta, config.delta_clip_min) for each in valid),
            "valid_frac": len(valid) / count,
            "penalty_mean": _mean(rewards.diversity_penalties),
            "length_penalty_mean": sum(length_penalty(each.proposal.hint, config) for each in valid) / count,
            "hint_len_mean_chars": _mean(len(each.proposal.hint) for each in valid),
            "n_datums": len(examples),
            "loss": result.loss,
            "gradient_norm": result.gradient_norm,
        }
        if config.reward_over_placebo:
            metrics["delta_mismatched_mean_valid"] = _mean(each.placebo for each in valid)
        metrics |= {f"{name}_mean": sum(values) / count for name, values in rewards.optional_terms.items()}
        return {f"challenger/{name}": value for name, value in metrics.items()}


def _with_placebos(context: RoundContext, rollouts: Sequence[Rollout]) -> list[Rollout]:
    """A hint for which the step has no other to compare with is its own placebo, and so earns nothing."""
    valid = {index: rollout.scored for index, rollout in enumerate(rollouts) if rollout.scored}
    proposals, answers = [each.proposal for each in valid.values()], [each.a_hard.token_ids for each in valid.values()]
    result = list(rollouts)
    for (index, scored), logp in zip(valid.items(), mismatched_logps(context, proposals, answers), strict=True):
        placebo = scored.score.delta if logp is None else scored.score.logp_q - logp
        result[index] = dataclasses.replace(result[index], scored=dataclasses.replace(scored, placebo=placebo))
    return result


def _mean(values: Iterable[float]) -> float:
    return statistics.fmean(list(values) or [0])
