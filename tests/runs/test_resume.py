"""Resuming between stages, and changed flags. All but the last tests run on the fake policy."""

import itertools
import json
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from gzero_jax.runs import pools
from gzero_jax.runs.folder import StageFolder
from tests import tiny
from tests.commands import cli
from tests.commands.cli import contents
from tests.fake_policy import FakePolicy
from tests.pods.test_hosts import assert_matches

pytestmark = pytest.mark.filterwarnings("ignore:Model has `tie_word_embeddings")

STAGES = [(number, stage) for number in (1, 2) for stage in ("challenger", "pool", "pairs", "solver")]


@pytest.fixture
def unbroken(two_fake_rounds, fake_engine):
    return two_fake_rounds[0]


@pytest.fixture
def copy(unbroken, tmp_path):
    return shutil.copytree(unbroken, tmp_path / "copy")


def assert_same_run(folder, unbroken):
    assert contents(folder, "*.jsonl") == contents(unbroken, "*.jsonl")
    np.testing.assert_equal(cli.adapters(folder, 2), cli.adapters(unbroken, 2))


def test_a_run_stopped_after_every_stage_equals_the_unbroken_one_and_redoes_nothing(
    talker, unbroken, tmp_path, monkeypatch
):
    finish, finished = StageFolder.finish, []

    def finish_then_stop(self, record):
        finish(self, record)
        finished.append((self.round, self.stage.name))
        raise KeyboardInterrupt

    monkeypatch.setattr(StageFolder, "finish", finish_then_stop)
    assert [cli.run(talker, tmp_path, "--num_rounds=2").status for _ in range(9)] == [75] * 8 + [0]
    assert finished == STAGES
    assert_same_run(tmp_path, unbroken)
    assert [entry["round"] for entry in json.loads((tmp_path / "rounds_summary.json").read_text())] == [1, 2]


@pytest.mark.parametrize("kept", range(4))
def test_a_stage_that_wrote_its_files_but_no_marker_is_redone(talker, unbroken, copy, kept):
    for number, stage in STAGES[4 + kept :]:
        (copy / f"round_{number}/stages/{stage}.json").unlink()
    assert cli.run(talker, copy, "--num_rounds=2").status == 0
    assert_same_run(copy, unbroken)


@pytest.mark.parametrize("control", ["none", "mismatched_hint"])
def test_a_stop_between_the_pairs_and_their_marker_loses_no_count_of_tokens(
    control, talker, fake_engine, tmp_path, monkeypatch
):
    """The pool then has the hinted answers, so only a control's own are asked for again."""
    save, flags = pools.save_pairs, (f"--control={control}", "--json")

    def save_then_stop(*arguments):
        save(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patches:
        patches.setattr("gzero_jax.training.loop.save_pairs", save_then_stop)
        assert cli.run(talker, tmp_path / "stopped", *flags).status == 75
    (resumed,), (expected,) = (cli.run(talker, tmp_path / name, *flags).data["rounds"] for name in ("stopped", "whole"))
    assert resumed["pairs"]["tokens"] == expected["pairs"]["tokens"] != {}


def test_a_run_goes_on_after_its_model_has_moved(talker, copy, tmp_path):
    outcome = cli.run(shutil.copytree(talker, tmp_path / "moved"), copy, "--num_rounds=2")
    assert outcome.status == 0 and outcome.err.count("already finished") == 8


def test_a_flag_may_change_until_a_stage_that_reads_it_has_finished(talker, copy):
    shutil.rmtree(copy / "round_2")
    (copy / "round_1/stages/solver.json").unlink()
    (summary,) = cli.run(talker, copy, "--dpo_lr=0.5e-3", "--json").data["rounds"]
    assert summary["solver"]["first"]["solver_dpo/lr"] == 0.5e-3


@pytest.mark.parametrize(
    "flag",
    ["--seed=1", "--lora_rank=8", "--run_phase1=false", "--num_questions=9", "--pct_high=60", "--dpo_beta=1"],
)
def test_a_changed_flag_is_refused_and_nothing_is_lost(talker, unbroken, copy, flag):
    assert cli.run(talker, copy, flag).is_refusal(flag.partition("=")[0], "--redo", "--tag")
    assert contents(copy) == contents(unbroken)


@pytest.mark.parametrize("changed", ["model", "request", "--adapter", "command"])
def test_a_changed_input_is_refused_and_nothing_is_lost(talker, random_model, unbroken, copy, tmp_path, changed):
    (tmp_path / "request.txt").write_text("Propose again.")
    tiny.save_random_lora(talker, tmp_path / "adapter")
    flags = {
        "model": [f"--model_name={random_model}"],
        "request": [f"--challenger_prompt_file={tmp_path / 'request.txt'}"],
        "--adapter": [f"--adapter={tmp_path / 'adapter'}"],
        "command": ["dpo", f"--input={copy / 'round_1/dpo_data.jsonl'}"],
    }
    assert cli.run(talker, copy, *flags[changed]).is_refusal(f"another {changed}", "--tag")
    assert contents(copy) == contents(unbroken)


@pytest.mark.parametrize(("manifest", "cause"), [({"format_version": 2}, "version 2"), (None, "no run's folder")])
def test_a_newer_or_foreign_folder_is_refused_and_nothing_is_lost(talker, copy, manifest, cause):
    (copy / "run.json").unlink()
    if manifest:
        (copy / "run.json").write_text(json.dumps(manifest))
    before = contents(copy)
    assert cli.run(talker, copy).is_refusal(cause)
    assert contents(copy) == before


@pytest.mark.parametrize(
    ("method", "calls", "flag", "stage"),
    [
        ("update", 1, "--challenger_lr=1e-2", "Proposer"),
        ("update", 3, "--dpo_lr=1e-2", "Solver"),
        ("update", 3, "--pct_high=60", "Solver"),
        ("score", 0, "--solver_max_tokens=23", "pool"),
        ("score", 0, "--seed=1", "pool"),
    ],
)
def test_a_mistyped_flag_discards_no_unfinished_stage(method, calls, flag, stage, fake_engine, talker, tmp_path):
    flags = "--challenger_steps=2", f"--run_phase1={stage != 'pool'}", "--save_seconds=0"
    work, count = getattr(FakePolicy, method), itertools.count()

    def work_or_stop(*arguments, **keywords):
        if next(count) == calls:
            raise KeyboardInterrupt
        return work(*arguments, **keywords)

    with mock.patch.object(FakePolicy, method, work_or_stop):
        assert cli.run(talker, tmp_path, *flags).status == 75
    before = contents(tmp_path / "round_1")
    cause = f"unfinished round 1 {stage}"
    assert cli.run(talker, tmp_path, *flags, flag).is_refusal(flag.partition("=")[0], cause, "--redo")
    assert contents(tmp_path / "round_1") == before
    assert "Redoing round 1" in cli.run(talker, tmp_path, *flags, flag, "--redo").err


KINDS = {"run": (), "seeds": ("--seeds=0,1",), "sweep": ("sweep", "--sweep_windows=0-50")}


@pytest.mark.parametrize(
    ("first", "others", "advice"),
    [
        ("seeds", ["run", "sweep", "dpo"], "--seeds=0,1"),
        ("run", ["seeds"], "Leave --seeds out"),
        ("sweep", ["run", "seeds", "dpo"], "gzero sweep"),
    ],
)
def test_no_other_kind_of_work_moves_into_a_folder(first, others, advice, unbroken, talker, tmp_path):
    kinds = KINDS | {"dpo": ("dpo", f"--input={unbroken / 'round_1/dpo_data.jsonl'}")}
    assert cli.run(talker, tmp_path, *kinds[first]).status == 0
    before = contents(tmp_path)
    for other in others:
        assert cli.run(talker, tmp_path, *kinds[other], "--redo").is_refusal(advice, "--tag")
    assert contents(tmp_path) == before


def test_a_run_goes_on_after_a_sweep_has_used_its_pool(talker, copy):
    assert cli.run(talker, copy, *KINDS["sweep"]).status == 0
    assert cli.run(talker, copy, "--num_rounds=2").err.count("already finished") == 8


@pytest.mark.parametrize("name", ["config.json", "adapter_config.json", "summary.json"])
def test_a_run_does_not_move_in_with_a_model_or_an_evaluation(name, talker, tmp_path):
    (tmp_path / name).write_text("{}")
    assert cli.run(talker, tmp_path).is_refusal(name, "--tag") and list(contents(tmp_path)) == [Path(name)]


@pytest.mark.parametrize("flag", ["--seeds", "--sweep_seeds"])
def test_thousands_of_seeds_are_refused(flag, talker, tmp_path):
    assert cli.run(talker, tmp_path, f"{flag}={','.join(map(str, range(3000)))}").is_refusal(flag, "not 3,000")


def test_a_changed_window_with_redo_keeps_the_pool_and_gives_what_a_new_run_gives(talker, unbroken, copy, tmp_path):
    outcome = cli.run(talker, copy, "--pct_high=80", "--redo", "--json")
    assert "Redoing round 1 pairs, round 1 Solver, round 2 Proposer" in outcome.err and "--pct_high=50" in outcome.err
    assert contents(copy, "stages/pool.json") == {
        k: v for k, v in contents(unbroken, "stages/pool.json").items() if "round_1" in k.parts
    }
    assert not contents(copy / "round_2") and "--redo=false" in (copy / "config.flags").read_text()

    (anew,) = cli.run(talker, tmp_path / "anew", "--pct_high=80", "--json").data["rounds"]
    assert outcome.data["rounds"][0]["pairs"]["tokens"].get("sampled", 0) < anew["pairs"]["tokens"]["sampled"]
    np.testing.assert_equal(cli.adapters(copy, 1), cli.adapters(tmp_path / "anew", 1))


def test_a_filter_that_left_no_pair_is_loosened_without_redo(fake_engine, talker, tmp_path):
    assert "NOT TRAINED" in cli.run(talker, tmp_path, "--chosen_min_chars=9000").out
    outcome = cli.run(talker, tmp_path, "--json")
    assert outcome.data["rounds"][0]["solver"]["steps"] == 2 and "round 1 pool: already finished" in outcome.err


def test_other_engine_flags_redo_nothing(talker, unbroken, copy):
    flags = "--num_rounds=2", "--decode_slots=3", "--micro_batch_tokens=256", "--save_seconds=1", "--deterministic"
    assert cli.run(talker, copy, *flags).err.count("already finished") == 8
    assert contents(copy / "round_2") == contents(unbroken / "round_2")


@pytest.mark.integration
def test_more_rounds_extend_a_finished_run_on_the_real_engine(talker, two_rounds, tmp_path):
    unbroken = two_rounds[0]
    assert cli.run(talker, tmp_path).status == 0
    first_round = contents(tmp_path / "round_1")
    assert len(cli.run(talker, tmp_path, "--num_rounds=2", "--json").data["rounds"]) == 2
    assert contents(tmp_path / "round_1") == first_round
    # Only the unbroken run sampled round 1's probes in round 2's batches, which some CPUs round otherwise.
    assert_matches(tmp_path, unbroken)


@pytest.mark.integration
@pytest.mark.slow
def test_a_run_goes_on_on_another_mesh(talker, two_rounds, tmp_path):
    unbroken = two_rounds[0]
    copy = shutil.copytree(unbroken, tmp_path / "copy")
    (copy / "round_2/stages/solver.json").unlink()
    outcome = cli.run(talker, copy, "--num_rounds=2", "--mesh=data=2,fsdp=2,tensor=2")
    assert outcome.status == 0 and "data=2,fsdp=2,tensor=2" in outcome.err
    start, moved, expected = cli.adapters(unbroken, 2, "challenger"), cli.adapters(copy, 2), cli.adapters(unbroken, 2)
    np.testing.assert_array_equal(moved["challenger"], expected["challenger"])
    update = np.linalg.norm(expected["solver"] - start["solver"])
    assert np.linalg.norm(moved["solver"] - expected["solver"]) < 0.01 * update
