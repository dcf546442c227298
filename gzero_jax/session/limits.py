"""The longest work that a command will hand its engine."""

from collections.abc import Sequence

from gzero_jax.config import Config
from gzero_jax.policy import SequenceGroup, TokenLimits


def run_limits(config: Config, context_length: int, request: int = 0, runs: int = 1) -> TokenLimits:
    """The limits of a run. A short `request` for the Proposer counts as a full prompt, so `plan` needs no tokenizer."""
    prompt = config.model.max_prompt_tokens
    proposal = min(max(request, prompt) + config.rollouts.challenger_max_tokens, context_length)
    answer = min(config.rollouts.probe_max_tokens, context_length)
    answered = min(prompt + answer, context_length)
    has_tests = config.eval.eval_tasks or config.rounds.validation_tasks
    evaluated = min(prompt + config.eval.eval_max_tokens, context_length) if has_tests else 0
    sampled, scored = max(proposal, answered, evaluated), max(proposal, answered)
    distills = config.rounds.objective == "distill"
    layer_share = 1.0 if config.model.adapter else config.lora.lora_layer_share
    group = max(proposal, answered + answer)
    return TokenLimits(sampled, scored, group, runs, trains=True, distills=distills, layer_share=layer_share)


def limits_for(groups: Sequence[SequenceGroup], trains: bool = False) -> TokenLimits:
    return TokenLimits(
        scored=max(len(group.prompt) + max(map(len, group.answers)) for group in groups),
        group=max(len(group.prompt) + sum(map(len, group.answers)) for group in groups),
        trains=trains,
    )
