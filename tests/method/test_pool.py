import dataclasses
import json
import random

import numpy as np
import pytest

from gzero_jax.io.rows import Row
from gzero_jax.method.objectives.dpo import pairs_needed
from gzero_jax.method.pool import build
from gzero_jax.method.pool.filter import select_pairs
from gzero_jax.method.records import PoolEntry, as_json
from gzero_jax.policy import Sample
from tests import tiny

FLAGS = {"num_questions": 128, "dpo_batch_size": 4, "dpo_max_steps": 2, "chosen_min_chars": 40}
ORDERS = {"first": lambda count: 0, "last": lambda count: count - 1, "any": random.Random(0).randrange}


class Reordering:
    """Ends the samples in the order that `pick` chooses, and counts those that it was asked for."""

    is_coarse = False

    def __init__(self, policy, pick):
        self.policy, self.pick, self.asked = policy, pick, 0

    def sample(self, queue, roles):
        running = []
        while queue or running:
            self.asked += len(queue)
            running += self.policy.sample(queue, roles)
            yield running.pop(self.pick(len(running)))


def settings_of(config):
    return build.PoolSettings(config.pool, config.filter, pairs_needed(config.dpo))


def build_pool(context):
    return build.build_pool(context, settings_of(context.config))


def build_pairs(context, pool):
    return build.build_pairs(context, settings_of(context.config), pool)


def with_hinted_answers(context, pool):
    return build_pairs(context, pool).pool


@pytest.fixture(scope="module")
def pool(make_context):
    return build_pool(make_context(**FLAGS)).entries


@pytest.fixture(scope="module")
def full(make_context, pool):
    return with_hinted_answers(make_context(**FLAGS, full_pool=True), pool)


def test_rows_hold_valid_proposals_and_answers_without_their_stop(pool):
    assert 64 < len(pool) < 128
    assert all(row.question and row.hint and row.a_assisted is None for row in pool)
    assert all(row.delta == row.logp_q - row.logp_qh for row in pool)
    assert any(row.a_hard_ids[-1] == tiny.IM_END for row in pool)
    assert not any("<|im_end|>" in row.a_hard for row in pool)


def test_the_full_pool_answers_every_row_with_its_hint(full):
    # The model opens with "Sure" after a hint, and with "Well" without one.
    assert all(row.a_assisted is not None for row in full)
    assert sum(row.a_assisted.startswith("Sure") and row.a_hard.startswith("Well") for row in full) > 0.8 * len(full)


@pytest.mark.parametrize("order", ORDERS)
def test_the_lean_pool_gives_the_first_pairs_of_the_full_pool_from_fewer_samples(make_context, pool, full, order):
    context = make_context(lambda policy: Reordering(policy, ORDERS[order]), **FLAGS)
    lean = with_hinted_answers(context, pool)
    selection, expected = (select_pairs(rows, context.config.filter) for rows in (lean, full))
    assert len(expected.pairs) > 8
    assert sum(selection.counts["dropped"].values()) > 1, "too few pairs break a rule for the reserve to be needed"
    assert selection.pairs == expected.pairs[:8]
    assert context.policy.asked < expected.counts["in_window"]
    assert lean == with_hinted_answers(make_context(**FLAGS), pool)


@pytest.mark.parametrize("flags", [{"dpo_max_steps": 0}, {"dpo_max_steps": 50}, {"chosen_min_chars": 9000}])
def test_the_whole_window_is_answered_when_dpo_can_take_more_than_it_holds(make_context, pool, full, flags):
    context = make_context(**FLAGS | flags)
    lean = with_hinted_answers(context, pool)
    assert select_pairs(lean, context.config.filter) == select_pairs(full, context.config.filter)
    assert any(row.a_assisted is None for row in lean)


def test_another_window_samples_only_the_answers_that_the_pool_lacks(make_context, pool):
    first = with_hinted_answers(make_context(**FLAGS), pool)
    moved, anew = (
        make_context(lambda policy: Reordering(policy, ORDERS["any"]), **FLAGS, pct_high=70) for _ in range(2)
    )
    pairs = [
        select_pairs(with_hinted_answers(t, rows), t.config.filter).pairs for t, rows in ((moved, first), (anew, pool))
    ]
    assert pairs[0][:8] == pairs[1]
    assert 0 < moved.policy.asked < anew.policy.asked


def test_an_empty_pool_stays_empty(make_context):
    assert with_hinted_answers(make_context(), []) == []


@pytest.mark.parametrize("order", ORDERS)
def test_the_lean_pool_replaces_the_pairs_that_the_cap_on_maths_drops(make_context, pool, full, order):
    context = make_context(lambda policy: Reordering(policy, ORDERS[order]), **FLAGS, max_maths_share=0.2)
    # The model's training, and so its pool, varies with the CPU. Whatever it is, its first two good pairs are maths.
    uncapped = make_context(**FLAGS).config.filter
    first_two = {pair.prompt for pair in select_pairs(full, uncapped).pairs[:2]}

    def with_maths(rows):
        families = ("maths" if row.question in first_two else "other" for row in rows)
        return [dataclasses.replace(row, extra={"family": family}) for row, family in zip(rows, families, strict=True)]

    lean = build_pairs(context, with_maths(pool))
    assert lean.pairs == select_pairs(with_maths(full), context.config.filter).pairs[:8]
    assert len(lean.pairs) == 8 and lean.counts["dropped"]["maths_cap"] > 1


class Aborting(Reordering):
    """Aborts an answer as soon as its request allows."""

    aborted = 0

    def sample(self, queue, roles):
        for request, sample in super().sample(queue, roles):
            chars = np.cumsum(list(map(self.policy._stop_rule.fewest_chars, sample.token_ids[:-1])))
            if request.max_chars is not None and chars.size and chars[-1] > request.max_chars:
                self.aborted += 1
                end = np.argmax(chars > request.max_chars) + 1
                yield request, Sample(sample.token_ids[:end], sample.logprobs[:end], "abort")
            else:
                yield request, sample


@pytest.mark.parametrize("strict", [{"chosen_max_chars": 16}, {"chosen_rejected_ratio_max": 0.4}], ids=str)
def test_stopped_hinted_answers_change_no_pair_and_a_looser_filter_samples_them(make_context, pool, full, strict):
    def context_with(**flags):
        every_pair = {"dpo_max_steps": 0, "chosen_min_chars": 5}
        return make_context(lambda policy: Aborting(policy, ORDERS["any"]), **FLAGS | every_pair | flags)

    context = context_with(**strict)
    stopped, expected = build_pairs(context, pool), select_pairs(full, context.config.filter)
    assert stopped == expected and stopped.pairs
    assert context.policy.aborted == sum(bool(row.a_assisted_longer_than) for row in stopped.pool) > 0
    stored = [PoolEntry.from_row(Row(json.loads(json.dumps(as_json(row))), "pool")) for row in stopped.pool]

    again = context_with(**strict)
    assert build_pairs(again, stored) == expected and not again.policy.asked

    loose = context_with(chosen_rejected_ratio_max=100)
    assert select_pairs(stored, loose.config.filter).counts["unanswered"] == context.policy.aborted
    assert build_pairs(loose, stored) == select_pairs(full, loose.config.filter)
    assert loose.policy.asked == context.policy.aborted


@pytest.mark.parametrize("fewest_chars", [5, 45], ids=["at the first guess", "after more"])
def test_a_pool_that_stops_early_is_the_beginning_of_the_whole_and_gives_dpo_its_pairs(
    make_context, pool, fewest_chars
):
    flags = FLAGS | {"chosen_min_chars": fewest_chars, "chosen_rejected_ratio_max": 100, "dpo_max_steps": 1}
    context = make_context(**flags, stop_pool_early=True)
    short = build_pool(context)
    assert short.proposals < 128 and (short.proposals == 12) == (fewest_chars == 5)
    assert [(row.question, row.a_hard) for row in short.entries] == [
        (row.question, row.a_hard) for row in pool[: len(short.entries)]
    ]
    again = make_context(lambda policy: Reordering(policy, ORDERS["any"]), **flags)
    assert len(build_pairs(again, short.entries).pairs) >= 4 and not again.policy.asked


def test_a_pool_that_cannot_give_the_pairs_stops_at_its_size(make_context):
    assert (
        build_pool(
            make_context(**FLAGS | {"num_questions": 30, "chosen_min_chars": 9000}, stop_pool_early=True)
        ).proposals
        == 30
    )
