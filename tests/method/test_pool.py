import dataclasses
import random

import pytest

from gzero_jax.method.filter import select_pairs
from gzero_jax.method.pool import build_pairs, build_pool
from tests import tiny

FLAGS = {"num_questions": 128, "dpo_batch_size": 4, "dpo_max_steps": 2, "chosen_min_chars": 40}
ORDERS = {"first": lambda count: 0, "last": lambda count: count - 1, "any": random.Random(0).randrange}


class Reordering:
    """Ends the samples in the order that `pick` chooses, and counts those that it was asked for."""

    def __init__(self, policy, pick):
        self.policy, self.pick, self.asked = policy, pick, 0

    def sample(self, queue, roles):
        running = []
        while queue or running:
            self.asked += len(queue)
            running += self.policy.sample(queue, roles)
            yield running.pop(self.pick(len(running)))


def with_hinted_answers(context, pool):
    return build_pairs(context, pool).pool


@pytest.fixture(scope="module")
def pool(make_context):
    return build_pool(make_context(**FLAGS))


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
