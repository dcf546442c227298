"""Phase 2: the pool of scored questions, and the hinted answers that turn them into pairs."""

import contextlib
import dataclasses
from collections import deque
from collections.abc import Sequence

from gzero_jax.config import FilterConfig
from gzero_jax.method.context import RoundContext
from gzero_jax.method.dpo import pairs_needed
from gzero_jax.method.families import family_of
from gzero_jax.method.filter import MATHS_CAP, PairFilter, Selection, broken_rule, select_pairs, with_length_floor
from gzero_jax.method.records import PoolEntry
from gzero_jax.method.rollouts import ScoredProposal, collect_rollouts
from gzero_jax.policy import Request, Role
from gzero_jax.text.chat import Chat

# Some pairs will break a rule. Sampling a few spares from the start saves a second wait for the longest answer.
_SPARE_SHARE = 0.125
# A token's δ is kept only to be shown.
_TOKEN_DELTA_DECIMALS = 4


def build_pool(context: RoundContext) -> list[PoolEntry]:
    rollouts = collect_rollouts(context, "pool", context.config.pool.num_questions, overlap=False)
    return [_as_entry(rollout.scored, context.chat) for rollout in rollouts if rollout.scored]


def build_pairs(context: RoundContext, pool: Sequence[PoolEntry]) -> Selection:
    config = context.config.filter
    if config.length_floor_percentile:
        base_pool = context.earlier_pool(1) if context.round > 1 else pool  # Round 1's answers are the base model's.
        config = with_length_floor(config, (entry.a_hard for entry in base_pool))
    return select_pairs(add_hinted_answers(context, pool, config), config)


def add_hinted_answers(context: RoundContext, pool: Sequence[PoolEntry], config: FilterConfig) -> list[PoolEntry]:
    """Samples a_assisted inside the δ window, in pool order, until DPO has its pairs; or for every entry.

    The result does not depend on which answers end first: whatever lies past the last pair needed is left out.
    Answers that the pool already has are used.
    """
    pair_filter = PairFilter(pool, config)
    if context.config.pool.full_pool:
        candidates = list(range(len(pool)))
        needed = len(pool)
    else:
        candidates = [index for index, entry in enumerate(pool) if pair_filter.in_window(entry)]
        needed = pairs_needed(context.config.dpo) or len(candidates)

    result = list(pool)
    queue = deque[Request]()
    unrequested = deque(candidates)
    unfiltered = deque(candidates)
    answered: dict[int, PoolEntry] = {}

    def passes_the_rules(entry: PoolEntry) -> bool:
        return broken_rule(entry.question, entry.a_assisted or "", entry.a_hard, config) is None

    def request_next() -> None:
        """Takes on one more entry that gives a pair, or may."""
        while unrequested:
            index = unrequested.popleft()
            entry = pool[index]
            if entry.a_assisted is None:
                queue.append(hinted_request(context, pool, index))
                return
            answered[index] = entry
            if passes_the_rules(entry):
                return

    def has_enough() -> bool:
        """Filters the answered entries in pool order, up to the first that is still being sampled."""
        nonlocal needed
        while needed and unfiltered and unfiltered[0] in answered:
            index = unfiltered.popleft()
            result[index] = answered.pop(index)
            reason = pair_filter.drop_reason(result[index])
            if reason is None:
                needed -= 1
            elif reason == MATHS_CAP:  # This depends on the entries before it, and so shows only now.
                request_next()
        return not needed

    for _ in range(min(needed + int(needed * _SPARE_SHARE), len(candidates))):
        request_next()
    if has_enough():
        return result
    with contextlib.closing(context.policy.sample(queue, {Role.SOLVER})) as samples:
        for request, sample in samples:
            index = request.key.item
            text = context.chat.answer_text(sample.token_ids)
            answered[index] = dataclasses.replace(pool[index], a_assisted=text, a_assisted_ids=sample.token_ids)
            if not passes_the_rules(answered[index]):
                request_next()
            if has_enough():
                break
    return result


def hinted_request(context: RoundContext, pool: Sequence[PoolEntry], index: int) -> Request:
    return context.solver_request(pool[index].proposal, "pool/a_assisted", index, with_hint=True)


def _as_entry(scored: ScoredProposal, chat: Chat) -> PoolEntry:
    token_deltas = scored.a_hard.logprobs - scored.hinted_logprobs
    return PoolEntry(
        question=scored.proposal.question,
        hint=scored.proposal.hint,
        a_hard=scored.a_hard_text,
        a_assisted=None,
        logp_q=scored.score.logp_q,
        logp_qh=scored.score.logp_qh,
        delta=scored.score.delta,
        a_hard_ids=scored.a_hard.token_ids,
        a_hard_token_chars=chat.token_chars(scored.a_hard.token_ids),
        a_hard_token_deltas=token_deltas.astype(float).round(_TOKEN_DELTA_DECIMALS).tolist(),
        extra={"family": family_of(scored.proposal.question), **chat.thinking_mark},
    )
