"""Controls: the real pairs, with what the hint gave them taken out. The questions and their count stay."""

import dataclasses
from collections import Counter

import numpy as np

from gzero_jax.config import FilterConfig
from gzero_jax.errors import UserError
from gzero_jax.method.context import RoundContext
from gzero_jax.method.placebo import mismatched
from gzero_jax.method.pool.filter import PairFilter, Selection, rule_broken_by
from gzero_jax.method.proposals import Proposal
from gzero_jax.method.records import Pair, PoolEntry
from gzero_jax.policy import Request, Role, Tokens

NEEDS_OTHER_HINTS = "The control mismatched_hint needs hints that differ from question to question."
# The real chosen answers have passed the filter. A control's get a few tries at that, so that only the hint differs.
_MOST_DRAWS = 3


def apply_control(context: RoundContext, control: str, selection: Selection, config: FilterConfig) -> Selection:
    if control == "none":
        return selection
    if control == "shuffled_labels":
        pairs, counts = _with_shuffled_labels(context, selection)
    else:
        pairs, counts = _with_other_chosen(context, selection, config, with_hint=control == "mismatched_hint")
    return dataclasses.replace(selection, pairs=pairs, counts={**selection.counts, "control": control, **counts})


def chosen_prompts(context: RoundContext, control: str, selection: Selection) -> list[Tokens]:
    """The prompt after which each pair's chosen answer was sampled."""
    proposals = [entry.proposal for entry in selection.pool]
    if control == "no_hint":
        return [context.chat.prompt(proposals[index].question) for index in selection.kept]
    if control == "mismatched_hint":
        return [context.hinted_prompt(_mismatched(context, proposals, index)) for index in selection.kept]
    return [context.hinted_prompt(proposals[index]) for index in selection.kept]


def _with_shuffled_labels(context: RoundContext, selection: Selection) -> tuple[list[Pair], dict[str, int]]:
    key = context.key("control/labels", 0)
    swaps = (np.random.default_rng(key.entropy()).random(len(selection.pairs)) < 0.5).tolist()
    pairs = [pair.swapped() if swap else pair for pair, swap in zip(selection.pairs, swaps, strict=True)]
    return pairs, {"swapped": sum(swaps)}


def _with_other_chosen(
    context: RoundContext, selection: Selection, config: FilterConfig, with_hint: bool
) -> tuple[list[Pair], dict[str, int]]:
    pool, chat = selection.pool, context.chat
    proposals = [entry.proposal for entry in pool]
    asked = {
        index: _mismatched(context, proposals, index) if with_hint else proposals[index] for index in selection.kept
    }
    pair_filter = PairFilter(pool, config)
    draws = Counter[int]()

    def next_request(index: int) -> Request:
        draws[index] += 1
        return context.solver_request(asked[index], f"control/{draws[index]}", index, with_hint=with_hint)

    answered: dict[int, PoolEntry] = {}
    queue = context.by_hint(map(next_request, asked))
    for request, sample in context.policy.sample(queue, {Role.SOLVER}):
        index, text = request.key.item, chat.answer_text(sample.token_ids)
        entry = dataclasses.replace(pool[index], a_assisted=text, a_assisted_ids=sample.token_ids)
        answered[index] = pair_filter.with_verdict(entry, context.keep)
        if rule_broken_by(answered[index], config) and draws[index] < _MOST_DRAWS:
            queue.append(next_request(index))
    unfiltered = sum(bool(rule_broken_by(entry, config)) for entry in answered.values())
    return [Pair.from_entry(answered[index]) for index in asked], {"breaking_a_rule": unfiltered}


def _mismatched(context: RoundContext, proposals: list[Proposal], index: int) -> Proposal:
    if swapped := mismatched(context, proposals, index):
        return swapped
    raise UserError(
        f"{NEEDS_OTHER_HINTS} None fits {proposals[index].question[:60]!r} within --max_prompt_tokens. "
        "Raise that, or choose another control."
    )
