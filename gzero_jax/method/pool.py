"""Phase 2: the pool of scored questions, and the hinted answers that turn them into pairs."""

import contextlib
import dataclasses
from collections import deque
from collections.abc import Sequence

from gzero_jax.method.dpo import pairs_needed
from gzero_jax.method.families import family_of
from gzero_jax.method.filter import KEPT, MATHS_CAP, Sieve, broken_rule
from gzero_jax.method.play import Table, play
from gzero_jax.method.proposals import Proposal
from gzero_jax.method.records import PoolRow
from gzero_jax.policy import Request, Role

# Some pairs will break a rule. Sampling a few spares from the start saves a second wait for the longest answer.
_SPARE_SHARE = 0.125
# Of a token's δ, which is kept only to be shown.
_DECIMALS = 4


def build_pool(table: Table) -> list[PoolRow]:
    attempts = play(table, "pool", table.config.pool.num_questions, overlap=False)
    return [
        PoolRow(
            question=challenge.proposal.question,
            hint=challenge.proposal.hint,
            a_hard=challenge.a_hard_text,
            a_assisted=None,
            logp_q=challenge.shift.logp_q,
            logp_qh=challenge.shift.logp_qh,
            delta=challenge.shift.delta,
            a_hard_ids=challenge.a_hard.token_ids,
            a_hard_token_chars=table.chat.token_chars(challenge.a_hard.token_ids),
            a_hard_token_deltas=(challenge.a_hard.logprobs - challenge.hinted).astype(float).round(_DECIMALS).tolist(),
            extra={"family": family_of(challenge.proposal.question)},
        )
        for attempt in attempts
        if (challenge := attempt.challenge)
    ]


def add_hinted_answers(table: Table, pool: Sequence[PoolRow]) -> list[PoolRow]:
    """Samples a_assisted inside the δ window, in pool order, until DPO has its pairs; or for every row.

    The result does not depend on which answers end first: whatever lies past the last pair needed is left out.
    Answers that the pool already has are used.
    """
    config, sieve = table.config, Sieve(pool, table.config.filter)
    if config.pool.full_pool:
        candidates, needed = list(range(len(pool))), len(pool)
    else:
        candidates = sieve.inside(pool)
        needed = pairs_needed(config.dpo) or len(candidates)

    result, finished = list(pool), dict[int, PoolRow]()
    queue, reserve, unsettled = deque[Request](), deque(candidates), deque(candidates)

    def finish(index: int, row: PoolRow) -> bool:
        finished[index] = row
        return broken_rule(row.question, row.a_assisted or "", row.a_hard, config.filter) is None

    def take_next() -> None:
        """Adds one more row that gives a pair, or may."""
        while reserve:
            row = pool[index := reserve.popleft()]
            if row.a_assisted is None:
                proposal = Proposal(row.question, row.hint)
                queue.append(table.ask_solver(proposal, "pool/a_assisted", index, with_hint=True))
                return
            if finish(index, row):
                return

    def has_enough() -> bool:
        nonlocal needed
        while needed and unsettled and unsettled[0] in finished:
            index = unsettled.popleft()
            result[index] = finished.pop(index)
            needed -= (fate := sieve.fate(result[index])) == KEPT
            if fate == MATHS_CAP:  # This depends on the rows before it, and so shows only now.
                take_next()
        return not needed

    for _ in range(needed + int(needed * _SPARE_SHARE)):
        take_next()
    if has_enough():
        return result
    with contextlib.closing(table.policy.sample(queue, {Role.SOLVER})) as samples:
        for request, sample in samples:
            index, text = request.key.item, table.chat.answer_text(sample.token_ids)
            if not finish(index, dataclasses.replace(pool[index], a_assisted=text, a_assisted_ids=sample.token_ids)):
                take_next()
            if has_enough():
                break
    return result
