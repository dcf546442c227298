"""What a run tells of itself while it goes on, and afterwards."""

import json
import shutil
import time

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from gzero_jax.io.hosts import Hosts
from gzero_jax.io.shared_path import SharedPath
from gzero_jax.runs.events import update_events
from tests.commands import cli


def points(board, tag):
    return [(event.step, event.value, event.wall_time) for event in board.Reload().Scalars(tag)]


def test_tensorboard_follows_new_steps_with_their_own_times_and_forgets_redone_ones(tmp_path):
    folder, board = SharedPath(tmp_path, Hosts()), EventAccumulator(str(tmp_path))
    steps = [{"a b": {"loss": value}} for value in (3.0, 2.0, 1.0)]
    for count in (1, 3, 3):
        update_events(folder, steps[:count], {step: 100.0 * count + step for step in range(count)})
        seen = points(board, "a_b/loss")
    assert seen == [(0, 3, 100), (1, 2, 301), (2, 1, 302)] and len(list(tmp_path.iterdir())) == 2

    update_events(folder, [steps[0], steps[2]], {1: 400.0})
    assert points(EventAccumulator(str(tmp_path)), "a_b/loss") == [(0, 3, 100), (1, 1, 400)]


def test_what_a_damaged_event_file_lost_is_written_again(tmp_path):
    folder, steps = SharedPath(tmp_path, Hosts()), [{"loss": 2.0}, {"loss": 1.0}]
    update_events(folder, steps, {0: 100.0, 1: 101.0})
    (file,) = tmp_path.iterdir()
    file.write_bytes(file.read_bytes()[:-5] + bytes(5))
    update_events(folder, steps, {1: 200.0})
    assert points(EventAccumulator(str(tmp_path)), "loss") == [(0, 2, 100), (1, 1, 200)]


def test_a_board_that_is_open_sees_the_next_round_and_the_first_keeps_its_time(fake_engine, talker, tmp_path):
    assert cli.run(talker, tmp_path).status == 0
    board = EventAccumulator(str(tmp_path / "tensorboard"))
    (first,), between = points(board, "pool/valid"), time.time()
    assert cli.run(talker, tmp_path, "--num_rounds=2").status == 0
    again, (step, _, when) = points(board, "pool/valid")
    assert again == first and step == 2 and first[2] < between < when


def test_a_later_eval_adds_to_a_rounds_scores_and_to_their_average(fake_engine, talker, tmp_path):
    for name in ("aime24", "aime25", "own"):
        cli.write_rows(tmp_path / f"{name}.jsonl", [{"prompt": f"\\boxed {name} {n}", "answer": n} for n in range(3)])
    flags = f"--eval_data={tmp_path}", "--eval_max_tokens=8", "--aime_samples=1", *cli.SIZES
    tasks = ["aime24", str(tmp_path / "own.jsonl"), "aime25"]
    assert cli.run(talker, tmp_path / "run", *flags, f"--eval_tasks={','.join(tasks)}").status == 0
    expected = json.loads((summary := tmp_path / "run/round_1/eval/summary.json").read_text())

    summary.unlink()
    for task in tasks:
        assert cli.gzero("eval", *cli.stored_in(tmp_path / "run"), *flags, f"--eval_tasks={task}").status == 0
    assert json.loads(summary.read_text()) == expected and "change" in expected["average"]
    assert json.loads((tmp_path / "run/rounds_summary.json").read_text())[0]["eval"] == expected


@pytest.mark.integration
def test_answers_that_were_cut_off_get_a_warning_that_stops_no_run(talker, two_rounds, tmp_path):
    outcome = cli.run(
        talker,
        tmp_path / "run",
        "--solver_max_tokens=3",
        "--chosen_min_chars=1",
        "--watch_prompts=0",
        "--stop_on_warning",
    )
    assert "WARNING    8 of the 8 training answers were cut off" in outcome.out and "Stopped" not in outcome.out
    assert "cut off" not in two_rounds[1].out


def test_a_page_keeps_to_its_size_and_says_what_it_leaves_out(two_fake_rounds, tmp_path, monkeypatch):
    folder = shutil.copytree(two_fake_rounds[0], tmp_path / "run")
    monkeypatch.setattr("gzero_jax.commands.report.PAGE_BYTES", 4000)
    assert cli.gzero("report", *cli.stored_in(folder)).status == 0
    page = (folder / "report.html").read_text()
    data = page.partition('type="application/json">')[2].partition("</script>")[0]
    assert len(data) <= 4001 and sum(row["fate"] == "trained on" for row in json.loads(data)) == 8
    assert page.count("The rest are left out") == 2
