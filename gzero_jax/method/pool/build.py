"""Phase 2: the pool of scored questions, and the hinted answers that turn them into pairs."""

import contextlib
import dataclasses
import math
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from gzero_jax.config import FilterConfig, PoolConfig
from gzero_jax.method.context import RoundContext
from gzero_jax.method.material import Source
from gzero_jax.method.placebo import PLACEBO_ROWS, mismatched_logps
from gzero_jax.method.pool.controls import apply_control
from gzero_jax.method.pool.filter import (
    MATHS_CAP,
    PairFilter,
    Selection,
    is_answered,
    longest_chosen,
    rule_broken_by,
    select_pairs,
    with_length_floor,
)
from gzero_jax.method.proposals import Proposal
from gzero_jax.method.records import PROMPT_PREFIX, Pool, PoolEntry
from gzero_jax.method.rollouts import ScoredProposal, collect_rollouts, with_questions
from gzero_jax.method.task_families import family_of
from gzero_jax.policy import Request, Role, Sample
from gzero_jax.text.chat import Chat

# Some pairs will break a rule. Sampling a few spares from the start saves a second wait for the longest answer.
_SPARE_SHARE = 0.125
# A first guess, for a window that holds every entry: some proposals are invalid, and some pairs break a rule.
_PROPOSALS_PER_PAIR = 1.5
# More characters than the stop that an answer's length does not count, be it a text or a token's name.
_LONGEST_STOP = 32
# A token's δ is kept only to be shown.
_TOKEN_DELTA_DECIMALS = 4


class PoolSettings(NamedTuple):
    pool: PoolConfig
    filter: FilterConfig
    pairs_needed: int | None
    """How many pairs the Solver's objective reads, or None for all."""
    needs_delta: bool = True
    """Whether the objective or the filter reads the unhinted answers and δ."""


def build_pool(context: RoundContext, settings: PoolSettings) -> Pool:
    """The scored proposals. The first also get δ's placebo."""
    entries, proposals = _scored_proposals(context, settings)
    entries = add_deltas(context, settings, entries)
    first = [entry for entry in entries[:PLACEBO_ROWS] if entry.delta is not None]
    logps = mismatched_logps(context, [entry.proposal for entry in first], [entry.a_hard_ids or () for entry in first])
    for index, (entry, logp) in enumerate(zip(first, logps, strict=True)):
        if logp is not None and entry.logp_q is not None:
            entries[index] = dataclasses.replace(entry, delta_mismatched=entry.logp_q - logp)
    return Pool(entries, proposals)


def _scored_proposals(context: RoundContext, settings: PoolSettings) -> Pool:
    """All of the proposals at once; or with `stop_pool_early`, part by part until they give enough pairs."""
    sources = context.material.for_pool(settings.pool.num_questions, context.seed, context.round)
    most = len(sources)
    needed = settings.pool.stop_pool_early and settings.pairs_needed
    if not needed:
        return Pool(_entries(context, sources, range(most)), most)
    pool, pairs = Pool([], 0), 0
    while pairs < needed and pool.proposals < most:
        proposals = min(most, proposals_for(needed, settings.filter, pool.proposals, pairs))
        entries = pool.entries + _entries(context, sources, range(pool.proposals, proposals))
        selection, _ = _real_pairs(context, settings, entries)
        pool, pairs = Pool(list(selection.pool), proposals), len(selection.pairs)
    return pool


def proposals_for(needed: int, config: FilterConfig, proposals: int = 0, pairs: int = 0) -> int:
    """How many proposals should give the pairs that are needed, where so many proposals have given so many pairs."""
    if proposals:
        return math.ceil(proposals * needed / max(1, pairs) * (1 + _SPARE_SHARE))
    return math.ceil(needed * _PROPOSALS_PER_PAIR * 100 / max(1, config.pct_high - config.pct_low))


def build_pairs(context: RoundContext, settings: PoolSettings, pool: Sequence[PoolEntry]) -> Selection:
    return apply_control(context, settings.pool.control, *_real_pairs(context, settings, pool))


def _real_pairs(
    context: RoundContext, settings: PoolSettings, pool: Sequence[PoolEntry]
) -> tuple[Selection, FilterConfig]:
    """The pairs, and the filter's flags with this round's length floor."""
    config, pool = settings.filter, add_deltas(context, settings, pool)
    if config.length_floor_percentile:
        base_pool = context.earlier_pool(1) if context.round > 1 else pool  # Round 1's answers are the base model's.
        config = with_length_floor(config, (entry.a_hard for entry in base_pool))
    return select_pairs(add_hinted_answers(context, settings._replace(filter=config), pool), config), config


def add_deltas(context: RoundContext, settings: PoolSettings, pool: Sequence[PoolEntry]) -> list[PoolEntry]:
    """Samples a_hard and scores δ for the entries that have neither, if anything reads them."""
    lacking = {
        index: Source((), entry.question, entry.hint)
        for index, entry in sorted(enumerate(pool), key=lambda each: each[1].hint)  # So that a pack shares its hint.
        if entry.delta is None and (settings.needs_delta or context.keep)
    }
    rollouts = collect_rollouts(context, "pool", lacking, overlap=False) if lacking else []
    scored = {index: rollout.scored for index, rollout in zip(lacking, rollouts, strict=True)}
    return [_with_delta(entry, scored.get(index), context.chat) for index, entry in enumerate(pool)]


def add_hinted_answers(context: RoundContext, settings: PoolSettings, pool: Sequence[PoolEntry]) -> list[PoolEntry]:
    """Samples a_assisted inside the δ window, in pool order, until there are enough pairs; or for every entry.

    The result does not depend on which answers end first: whatever lies past the last pair needed is left out.
    Answers that the pool already has are used. Unless all are wanted, one that grows too long for a pair is stopped.
    """
    config = settings.filter
    pair_filter = PairFilter(pool, config)
    pool = [pair_filter.with_verdict(entry, context.keep) for entry in pool]
    if whole := settings.pool.full_pool:
        candidates = list(range(len(pool)))
        needed = len(pool)
    else:
        candidates = [index for index, entry in enumerate(pool) if pair_filter.in_window(entry)]
        needed = settings.pairs_needed or len(candidates)

    result = list(pool)
    queue = deque[Request]()
    unrequested = deque(candidates)
    unfiltered = deque(candidates)
    answered: dict[int, PoolEntry] = {}

    def request_next() -> None:
        """Takes on one more entry that gives a pair, or may."""
        while unrequested:
            index = unrequested.popleft()
            entry = pool[index]
            if entry.a_assisted is None and (whole or not is_answered(entry, config)):
                max_chars = None if whole else longest_chosen(entry, config) + _LONGEST_STOP
                queue.append(dataclasses.replace(hinted_request(context, pool, index), max_chars=max_chars))
                return
            answered[index] = entry
            if not rule_broken_by(entry, config):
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
    queue = context.by_hint(queue)
    with contextlib.closing(context.policy.sample(queue, {Role.SOLVER})) as samples:
        for request, sample in samples:
            index = request.key.item
            entry = _with_hinted_answer(pool[index], sample, context.chat, config)
            answered[index] = pair_filter.with_verdict(entry, context.keep)
            if rule_broken_by(answered[index], config):
                request_next()
            if has_enough():
                break
    return result


def hinted_request(context: RoundContext, pool: Sequence[PoolEntry], index: int) -> Request:
    return context.solver_request(pool[index].proposal, "pool/a_assisted", index, with_hint=True)


def _with_hinted_answer(entry: PoolEntry, sample: Sample, chat: Chat, config: FilterConfig) -> PoolEntry:
    if sample.finish_reason == "abort":  # Its text is not kept, so that nothing can take it for a whole answer.
        return dataclasses.replace(entry, a_assisted_longer_than=longest_chosen(entry, config))
    text = chat.answer_text(sample.token_ids)
    return dataclasses.replace(entry, a_assisted=text, a_assisted_ids=sample.token_ids, a_assisted_longer_than=None)


def _entries(context: RoundContext, sources: Sequence[Source], items: range) -> list[PoolEntry]:
    """Those of a guide or of documents come without δ. The Proposer's own hints are scored as they are written."""
    taken, chat = {item: sources[item] for item in items}, context.chat
    if context.rollouts.gives_hints:
        asked = sorted(with_questions(context, "pool", taken).items())
        return [_as_entry(source, Proposal(source.question, source.hint), chat) for _, source in asked]
    rollouts = zip(taken.values(), collect_rollouts(context, "pool", taken, overlap=False), strict=True)
    return [
        _with_delta(_as_entry(source, scored.proposal, chat), scored, chat)
        for source, rollout in rollouts
        if (scored := rollout.scored)
    ]


def _as_entry(source: Source, proposal: Proposal, chat: Chat) -> PoolEntry:
    origin: dict[str, object] = {} if source.row is None else {"source_row": source.row}
    if source.passage:
        origin |= {"source": source.passage.source, "source_title": source.passage.title}
    if source.prompt_prefix:
        origin[PROMPT_PREFIX] = source.prompt_prefix
    extra = {"family": family_of(proposal.question), **origin, **chat.thinking_mark}
    return PoolEntry(
        proposal.question, proposal.hint, a_hard="", a_assisted=None, logp_q=None, logp_qh=None, delta=None, extra=extra
    )


def _with_delta(entry: PoolEntry, scored: ScoredProposal | None, chat: Chat) -> PoolEntry:
    if scored is None:
        return entry
    token_deltas = scored.a_hard.logprobs - scored.hinted_logprobs
    return dataclasses.replace(
        entry,
        a_hard=scored.a_hard_text,
        logp_q=scored.score.logp_q,
        logp_qh=scored.score.logp_qh,
        delta=scored.score.delta,
        a_hard_ids=scored.a_hard.token_ids,
        a_hard_token_chars=chat.token_chars(scored.a_hard.token_ids),
        a_hard_token_deltas=token_deltas.astype(float).round(_TOKEN_DELTA_DECIMALS).tolist(),
    )
