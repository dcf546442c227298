import json
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest
from scipy import stats

from gzero_jax.errors import UserError
from gzero_jax.flags.parse import parse
from studies.self_play import __main__ as study
from studies.self_play import arms, passages, tables
from tests.commands import cli
from tests.launcher.conftest import cloud  # noqa: F401
from tests.learning.conftest import PAGES, SIZES

ROOT = Path(__file__).parents[2]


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
    half = passages.first_half(splits[0])
    assert half.passages == splits[0].passages[:1]
    assert {f"Page {row['source_row']}" for row in half.test} == {half.passages[0]["title"]}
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
    assert tables.Comparison(*rows).lead() == pytest.approx((0.375, *expected), abs=0.04)


def test_every_arm_trains_alike_and_keeps_a_row_without_text(talker, learner, data, tmp_path, monkeypatch, capsys):
    flags = shutil.copytree(arms.FLAG_FILES, tmp_path / "flags")
    small = f"--model_name={talker}", *SIZES, "--num_questions=40", "--distill_max_steps=2", "--challenger_steps=1"
    (flags / "shared.flags").write_text("\n".join([(flags / "shared.flags").read_text(), *small]))
    (flags / "larger_model.flags").write_text("\n".join([(flags / "larger_model.flags").read_text(), *small]))
    monkeypatch.setattr(arms, "FLAG_FILES", flags)
    monkeypatch.setenv("G_ZERO_STORAGE", str(tmp_path / "runs"))
    file = tmp_path / "rows.jsonl"
    words = "--seeds", "0", f"--rows={file}", f"--picture={tmp_path / 'leads.svg'}"
    monkeypatch.setattr(sys, "argv", ["study", "--data", *map(str, data), *words])
    study.main()

    *rows, larger = map(json.loads, file.read_text().splitlines())
    assert len(larger["correct"]) == 5 and "the upper half by δ" in (tmp_path / "leads.svg").read_text(encoding="utf-8")
    assert [(row["arm"], row["steps"], len(row["correct"])) for row in rows] == [(arm, 2, 10) for arm in arms.ARMS]
    assert "day" not in file.read_text() and "delta_over_placebo" in capsys.readouterr().out
    lower, upper = (
        [pair["delta"] for pair in arms.gzero_jax.Run(tmp_path / "runs/self_play/seed_0" / arm).pairs()]
        for arm in ("lower_half", "upper_half")
    )
    assert max(lower) <= min(upper) and rows[0]["pairs_delta"] == pytest.approx(sum(lower[:8]) / 8)
    assert {row["pairs"] for row in rows} == {8}
    questions = [pair["prompt"] for pair in arms.gzero_jax.Run(tmp_path / "runs/self_play/seed_0/delta").pairs()]
    assert rows[3]["question_chars"] == len("".join(questions[:8])) / 8

    trained = len(learner.batches)
    study.main()
    assert len(learner.batches) == trained


def test_the_large_studys_arms_are_jobs_that_can_be_compared(talker, learner, data, tmp_path):
    small = f"--model_name={talker}", *SIZES, "--num_questions=40", "--distill_max_steps=2", "--challenger_steps=1"
    small += "--accelerator=", "--seeds=0,1", f"--documents={data[0]}", f"--eval_tasks={data[1]}"
    for arm in ("untrained", "delta"):
        files = (f"--flagfile={arms.FLAG_FILES / name}.flags" for name in (arm, "qwen3_8b"))
        outcome = cli.gzero("learn", *files, *small, *cli.stored_in(tmp_path / arm))
        assert outcome.status == 0, outcome.err
    compared = cli.gzero("compare", *cli.stored_in(tmp_path / "delta"), "--compare=untrained")
    assert compared.status == 0 and "run_phase1" in compared.out and "accuracy" in compared.out


@pytest.mark.integration
def test_the_pages_command_launches_an_arm_of_the_large_study(data, cloud, monkeypatch):  # noqa: F811
    monkeypatch.chdir(ROOT)
    page = (ROOT / "docs/study.md").read_text(encoding="utf-8").replace("\\\n", "")
    command = re.search(r"python -m launch_tpu (.*)", page)[1]
    for word, value in {"$arm": "delta_over_placebo", "BUCKET": "bucket", "PASSAGES": data[0], "TEST": data[1]}.items():
        command = command.replace(word, str(value))
    status, output = cloud.run(*shlex.split(command))
    assert status == 0 and cloud.starts and not cloud.has_slice, output

    config, _ = parse([word for word in shlex.split(command) if word.startswith("--flagfile")])
    assert config.grpo.reward_over_placebo and config.grpo.challenger_lr == 4e-5
    assert config.model.model_name == "Qwen/Qwen3-8B" and config.pool.num_questions == 200 * 64
