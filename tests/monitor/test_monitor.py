import json
import shutil

import pytest

from gzero_jax.monitor import monitor
from tests.commands import cli


@pytest.mark.integration
def test_each_round_is_probed_against_the_base_and_the_round_before(two_rounds):
    first, second = (each["watch"] for each in json.loads((two_rounds[0] / "rounds_summary.json").read_text()))
    assert first["kl_from_base"] == first["kl_from_last"] > 0 and "overlap" not in first
    assert second["kl_from_base"] != second["kl_from_last"] and 0 < second["overlap"] <= 1
    assert two_rounds[1].out.count("KL from the base") == 2


@pytest.mark.integration
def test_a_round_without_pairs_ends_the_run_and_the_last_good_solver_is_the_result(
    two_rounds, talker, tmp_path, monkeypatch
):
    folder = shutil.copytree(two_rounds[0], tmp_path / "run")
    for number, answer in enumerate(["Tea is a drink.", "A drink.", ""]):
        path = folder / f"watch/round_{number}.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | {"answers": [answer], "solver_is_sound": False}))
    monkeypatch.setattr("gzero_jax.method.pool.filter.broken_rule", lambda *_: "too_short")
    data = cli.run(talker, folder, "--num_rounds=5", "--json").data
    assert len(data["rounds"]) == 3 and not (folder / "round_4").exists()
    assert "too_short dropped" in data["stopped"] and "The result is round 1" in data["stopped"]
    assert cli.gzero("export", *cli.stored_in(folder), f"--output={tmp_path / 'adapter'}", "--json").data["round"] == 1


def test_a_warning_stops_the_run_only_with_the_flag(fake_engine, talker, tmp_path, monkeypatch):
    monkeypatch.setattr(monitor, "solver_warnings", lambda *_: ["all is lost."])
    stopped = cli.run(talker, tmp_path, "--num_rounds=2", "--stop_on_warning")
    assert stopped.status == 0 and "WARNING    all is lost." in stopped.out and "prefer the base" in stopped.out
    assert not (tmp_path / "round_2").exists()
    data = cli.run(talker, tmp_path, "--num_rounds=2", "--json").data
    assert len(data["rounds"]) == 2 and "stopped" not in data and not (tmp_path / "watch/stopped.json").exists()


@pytest.mark.integration
def test_stable_flags_turns_every_safeguard_on(talker, tmp_path):
    first, second = cli.run(
        talker, tmp_path, "--flagfile=configs/stable.flags", "--max_prompt_tokens=100", "--num_rounds=2", "--json"
    ).data["rounds"]
    assert first["pairs"]["floor"] == second["pairs"]["floor"] != 5
    assert first["challenger"]["last"]["challenger/novelty_penalty_mean"] == 0
    assert second["challenger"]["last"]["challenger/novelty_penalty_mean"] > 0
    assert {"challenger/shortness_penalty_mean", "challenger/copying_penalty_mean"} <= set(first["challenger"]["last"])
    assert first["solver"]["first"]["dpo_loss"] > 0.8


@pytest.mark.parametrize("flag", ["--dpo_weight_decay=1", "--novelty_penalty=1", "--per_family"])
def test_a_safeguard_is_a_change_also_to_a_run_that_is_older_than_its_flag(two_fake_rounds, talker, tmp_path, flag):
    folder, name = shutil.copytree(two_fake_rounds[0], tmp_path / "run"), flag[2:].partition("=")[0]
    for path in folder.glob("round_*/stages/*.json"):
        marker = json.loads(path.read_text())
        marker["flags"].pop(name, None)
        path.write_text(json.dumps(marker))
    assert cli.run(talker, folder, flag).is_refusal(name, "--redo")
