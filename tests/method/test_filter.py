import dataclasses
import json
import zlib

import pytest

from gzero_jax.config import FilterConfig
from gzero_jax.io.rows import Row, read_rows
from gzero_jax.method.pool.filter import PairFilter, broken_rule, select_pairs
from gzero_jax.method.records import PoolEntry, as_json

QUESTION = "Explain why the tide comes in twice a day."


def prose(length):
    return " ".join(str(n**3) for n in range(1500))[:length]


def pool_of(deltas, a_assisted="fine " * 30):
    return [PoolEntry(QUESTION, "hint", prose(100), a_assisted, None, None, delta) for delta in deltas]


@pytest.mark.parametrize("setting", range(4))
def test_kept_rows_and_dropped_counts_equal_those_of_the_reference(reference_data, setting):
    expected = json.loads((reference_data / "method" / "filter_expected.jsonl").read_text().splitlines()[setting])
    rows = list(read_rows(reference_data / "method" / "raw_pool.jsonl"))
    selection = select_pairs(list(map(PoolEntry.from_row, rows)), FilterConfig(**expected["flags"]))
    assert selection.counts["dropped"] == expected["dropped"]
    assert list(map(as_json, selection.pairs)) == [
        {"prompt": row["question"], "chosen": row["a_assisted"], "rejected": row["a_hard"], "delta": row["delta"]}
        for row in (rows[index].fields for index in expected["kept_rows"])
    ]


@pytest.mark.parametrize(
    ("chosen", "rejected_length", "rule"),
    [
        (prose(10_000), 9000, None),
        (prose(10_001), 9000, "too_long"),
        (prose(100), 100, None),
        (prose(99), 100, "too_short"),
        (prose(99) + "<|im_end|>", 100, "too_short"),
        ("語" * 99, 100, "too_short"),
        (prose(250), 100, None),
        (prose(251), 100, "ratio"),
        (prose(100), 0, "ratio"),
        ("a" * 499, 500, None),
        ("a" * 500, 500, "repetition"),
        (QUESTION[:29] + prose(100), 100, None),
        (QUESTION[:30] + prose(100), 100, "prompt_echo"),
        ("\n " + QUESTION[:30] + prose(100), 100, "prompt_echo"),
        *((f" \n{role}: {prose(100)}", 100, "role_marker") for role in ("Assistant", "AI", "Bot", "User", "Human")),
        ("assistant: User: " + prose(100), 100, None),
        ("\ud83d" + prose(600), 600, None),
        # Each of these breaks later rules too.
        ("AI:" + "a" * 10_000, 1, "too_long"),
        ("AI: no", 1, "too_short"),
        ("AI:" + "a" * 600, 1, "ratio"),
        (QUESTION * 50, 2000, "repetition"),
    ],
    ids=lambda value: ascii(value)[:16],
)
def test_a_pair_is_dropped_by_the_first_rule_that_it_breaks(chosen, rejected_length, rule):
    assert broken_rule(f" {QUESTION}", chosen, prose(rejected_length), FilterConfig()) == rule


def test_a_spelled_stop_does_not_lengthen_the_rejected_answer():
    assert broken_rule(QUESTION, prose(251), prose(100) + "<|eot_id|>", FilterConfig()) == "ratio"


@pytest.mark.parametrize(("excess", "rule"), [(0, None), (1e-9, "repetition")])
def test_repetition_is_measured_in_bytes_at_zlib_level_one(excess, rule):
    chosen = "語" * 300 + prose(3000)
    share = len(zlib.compress(chosen.encode(), 1)) / 3900
    assert broken_rule(QUESTION, chosen, chosen, FilterConfig(chosen_repetition_zlib_threshold=share + excess)) == rule


@pytest.mark.parametrize(("question", "overlap"), [("Why?", 30), (QUESTION, 0)])
def test_a_short_question_or_a_zero_overlap_makes_no_echo(question, overlap):
    config = FilterConfig(chosen_prompt_prefix_overlap=overlap)
    assert broken_rule(question, question + prose(100), prose(100), config) is None


@pytest.mark.parametrize(
    ("deltas", "low", "high", "window", "inside"),
    [
        ([4, 0, 3, 1, 2], 0, 50, (0, 2), [1, 3, 4]),
        ([4, 0, 3, 1, 2], 25, 75, (1, 3), [2, 3, 4]),
        ([0, 10, 20, 40], 50, 100, (15, 40), [2, 3]),
        ([7, 7, 7], 0, 10, (7, 7), [0, 1, 2]),
        ([], 0, 50, None, []),
    ],
)
def test_the_window_interpolates_and_includes_both_ends(deltas, low, high, window, inside):
    pool, config = pool_of(deltas), FilterConfig(pct_low=low, pct_high=high)
    assert select_pairs(pool, config).counts["window"] == window
    assert [index for index, entry in enumerate(pool) if PairFilter(pool, config).in_window(entry)] == inside


def test_empty_and_unanswered_rows_count_towards_the_window():
    counts = select_pairs(pool_of([0], "") + pool_of([1], None) + pool_of([2, 3, 4]), FilterConfig()).counts
    assert {rule: count for rule, count in counts.pop("dropped").items() if count} == {"too_short": 1}
    assert counts.pop("families") == {"explanation": {"rows": 5, "delta_mean": 2, "window": (0, 2), "pairs": 1}}
    assert counts == {"rows": 5, "window": (0, 2), "in_window": 3, "unanswered": 1, "pairs": 1, "floor": 100}


def test_a_pair_keeps_the_ids_and_extra_keys_of_its_row():
    fields = {"question": "Q", "a_hard": "no", "a_assisted": "yes", "delta": 0.5, "topic": "tides", "prompt": "other"}
    row = PoolEntry.from_row(Row(fields | {"a_hard_ids": [1], "a_assisted_ids": [2, 3]}, "pool"))
    (pair,) = select_pairs([row], FilterConfig(chosen_min_chars=0)).pairs
    texts = {"prompt": "Q", "chosen": "yes", "rejected": "no"}
    assert as_json(pair) == texts | {"delta": 0.5, "chosen_ids": (2, 3), "rejected_ids": (1,), "topic": "tides"}


def families(**deltas):
    return [
        dataclasses.replace(row, extra={"family": family}) for family, each in deltas.items() for row in pool_of(each)
    ]


@pytest.mark.parametrize(
    ("flags", "kept"),
    [
        ({}, [0, 1, 2]),
        ({"per_family": True}, [0, 1, 10, 11]),
        ({"family_windows": ("code:100-100",)}, [0, 1, 2, 12]),
        ({"per_family": True, "family_windows": ("code:50-100",)}, [0, 1, 11, 12]),
    ],
)
def test_a_family_may_have_its_own_percentiles_and_its_own_window(flags, kept):
    pairs = select_pairs(families(writing=[0, 1, 2], code=[10, 11, 12]), FilterConfig(**flags)).pairs
    assert [pair.delta for pair in pairs] == kept


def test_maths_is_capped_in_every_beginning_of_the_pairs():
    pool = [row for _ in range(10) for row in families(maths=[0, 0], advice=[0])]
    selection = select_pairs(pool, FilterConfig(max_maths_share=0.25))
    assert "".join(pair.extra["family"][0] for pair in selection.pairs) == "aaamaaamaaama"
    assert selection.counts["dropped"]["maths_cap"] == 17
