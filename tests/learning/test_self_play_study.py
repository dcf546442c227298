import json
import shutil
import sys

import pytest
from scipy import stats

from gzero_jax.errors import UserError
from studies.self_play import __main__ as study
from studies.self_play import arms, passages, tables
from tests.commands import cli
from tests.learning.conftest import PAGES, SIZES


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.setattr(passages, "FEWEST_QUESTIONS", 10)
    texts = [{"title": f"Page {n}", "text": f"{text} It is page {n}."} for n, text in enumerate([*PAGES.values()] * 3)]
    test = [{"prompt": f"What is on day {n}?", "answer": "tea", "source_row": n % 6} for n in range(30)]
    return cli.write_rows(tmp_path / "passages.jsonl", texts), cli.write_rows(tmp_path / "questions.jsonl", test)


def test_seeds_share_no_passage_and_are_asked_about_their_own(data):
    splits = [passages.for_seed(seed, *data) for seed in range(3)]
    titles = [{row["title"] for row in split.passages} for split in splits]
    assert len(set.union(*titles)) == sum(map(len, titles)) == 6
    assert titles == [{f"Page {row['source_row']}" for row in split.test} for split in splits]
    with pytest.raises(UserError, match="no passages left for seed 3"):
        passages.for_seed(3, *data)


def test_the_interval_is_students_over_the_passages():
    gained = [2, 1, 0, -1, 1, 0, 2, 1]
    rows = [
        [
            {
                "source_rows": [n for n in own for _ in range(2)],
                "correct": [int(sign * gained[n] > question) for n in own for question in range(2)],
            }
            for own in (range(4), range(4, 8))
        ]
        for sign in (1, -1)
    ]
    expected = stats.ttest_1samp([each / 2 for each in gained], 0).confidence_interval()
    assert tables.lead(*rows) == pytest.approx((0.375, *expected), abs=0.04)


def test_every_arm_trains_alike_and_keeps_a_row_without_text(talker, learner, data, tmp_path, monkeypatch, capsys):
    flags = shutil.copytree(arms.FLAG_FILES, tmp_path / "flags")
    small = f"--model_name={talker}", *SIZES, "--num_questions=40", "--distill_max_steps=2", "--challenger_steps=1"
    (flags / "shared.flags").write_text("\n".join([(flags / "shared.flags").read_text(), *small]))
    monkeypatch.setattr(arms, "FLAG_FILES", flags)
    monkeypatch.setenv("G_ZERO_STORAGE", str(tmp_path / "runs"))
    file = tmp_path / "rows.jsonl"
    monkeypatch.setattr(sys, "argv", ["study", "--data", *map(str, data), "--seeds", "1", f"--rows={file}"])
    study.main()

    rows = list(map(json.loads, file.read_text().splitlines()))
    assert [(row["arm"], row["steps"], len(row["correct"])) for row in rows] == [(arm, 2, 10) for arm in arms.ARMS]
    assert "day" not in file.read_text() and "delta_over_placebo" in capsys.readouterr().out
    lower, upper = (
        [pair["delta"] for pair in arms.gzero_jax.Run(tmp_path / "runs/self_play/seed_1" / arm).pairs()]
        for arm in ("lower_half", "upper_half")
    )
    assert max(lower) <= min(upper)

    trained = len(learner.batches)
    study.main()
    assert len(learner.batches) == trained
