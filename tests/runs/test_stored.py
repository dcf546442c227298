"""What releases wrote. It is never regenerated: every later version has to open it, and give the same numbers."""

import json
import tarfile
from pathlib import Path

import numpy as np
import pytest

from tests.commands import cli

pytestmark = pytest.mark.integration

STORED = Path(__file__).parent / "stored"
FINISHED = ("--storage_path=runs", "--tag=finished")


@pytest.fixture
def unpack(tmp_path, monkeypatch):
    def into_the_working_folder(version):
        with tarfile.open(STORED / f"{version}.tar.xz") as stored:
            stored.extractall(tmp_path, filter="data")
        monkeypatch.chdir(tmp_path)

    return into_the_working_folder


def go_on(tag):
    return cli.gzero(f"--flagfile=runs/{tag}/config.flags", "--num_rounds=2", cli.shared_cache(), "--json")


def assert_same_rows(rows, expected_rows):
    """Texts and tokens are equal, and numbers differ by no more than float32 sums in another order."""
    for row, expected in zip(rows, expected_rows, strict=True):
        for key, value in expected.items():
            assert row[key] == pytest.approx(value, abs=2e-4), key


def test_a_folder_from_before_the_first_release_is_refused_with_its_upgrade_step(unpack, tmp_path):
    unpack("0.4.0")
    manifest = tmp_path / "runs/finished/run.json"
    manifest.write_text(manifest.read_text().replace('"0.4.0"', '"0.3.0"'))
    before = cli.contents(tmp_path / "runs")
    for outcome in (go_on("finished"), cli.gzero("report", *FINISHED)):
        assert outcome.is_refusal("0.3.0", "Export it with 0.6.0", "--adapter")
    assert cli.contents(tmp_path / "runs") == before


def without_resamples(files):
    """Going on adds the file that `compare` needs, and changes no other."""
    return {path: content for path, content in files.items() if path.name != "resamples.json"}


def test_a_half_finished_run_of_0_4_ends_as_that_release_ended_it(unpack, tmp_path):
    unpack("0.4.0")
    resumed, finished = tmp_path / "runs/stored", tmp_path / "runs/finished"
    first_round = cli.contents(resumed / "round_1")

    outcome = go_on("stored")
    assert outcome.status == 0 and "going on after step 1" in outcome.err and "saved samples" in outcome.err
    assert without_resamples(cli.contents(resumed / "round_1")) == first_round
    for name in ("raw_pool.jsonl", "dpo_data.jsonl"):
        assert_same_rows(*(cli.read_rows(run / "round_2" / name) for run in (resumed, finished)))
    for role, before in cli.adapters(finished, 1).items():
        ours, theirs = (cli.adapters(run, 2)[role] - before for run in (resumed, finished))
        assert np.linalg.norm(ours - theirs) < 0.02 * np.linalg.norm(theirs)


def test_a_finished_run_of_0_4_opens_whole(unpack, tmp_path):
    unpack("0.4.0")
    rounds = cli.contents(tmp_path / "runs/finished", "round_*/**/*")

    assert go_on("finished").data["rounds"]
    assert without_resamples(cli.contents(tmp_path / "runs/finished", "round_*/**/*")) == rounds
    assert cli.gzero("cost", *FINISHED, "--json").data["source"] == "ledger"
    assert cli.gzero("report", *FINISHED).status == cli.gzero("export", *FINISHED, "--output=again").status == 0
    assert cli.contents(tmp_path / "again", "*.safetensors") == cli.contents(tmp_path / "exported", "*.safetensors")
    (tmp_path / "exported/train_config.json").write_text("{}")
    (tmp_path / "exported/README.md").write_text("Mine.")
    assert cli.gzero("export", *FINISHED, "--output=exported").status == 0
    kept = cli.contents(tmp_path / "exported", "*.bak")  # That release listed no digests, so any file may be edited.
    assert kept[Path("README.md.1.bak")] == b"Mine." and not any("safetensors" in path.name for path in kept)
    mine = kept | {Path("train_config.json"): b"{}"}
    assert cli.contents(tmp_path / "exported") == cli.contents(tmp_path / "again") | mine


def test_a_run_of_0_4_is_bound_to_its_models_files_from_its_next_command_on(unpack, tmp_path):
    unpack("0.4.0")
    evaluate = "eval", "--flagfile=runs/finished/config.flags", cli.shared_cache()
    outcome = cli.gzero(*evaluate)
    assert outcome.status == 0 and "Loading" not in outcome.err
    config = tmp_path / "model/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"rms_norm_eps": 0.1}))
    assert cli.gzero(*evaluate).is_refusal("another config.json")


@pytest.mark.parametrize(
    "model", ["base", "trained", pytest.param("real", marks=[pytest.mark.slow, pytest.mark.optimised])]
)
def test_the_samples_and_deltas_of_0_4_are_reproduced(model, unpack, tmp_path):
    unpack("0.4.0")
    stored = json.loads(Path("results.json").read_text())[model]
    for name, command, keys in (
        ("greedy", ["sample", "--solver_sample_temperature=0"], ["prompt"]),
        ("sampled", ["sample"], ["prompt"]),
        ("scored", ["score"], ["question", "hint", "a_hard"]),
    ):
        cli.write_rows(tmp_path / "in.jsonl", [{key: row[key] for key in keys} for row in stored[name]])
        assert cli.gzero(*command, *stored["flags"], "--input=in.jsonl", "--output=out.jsonl").status == 0
        assert_same_rows(cli.read_rows(tmp_path / "out.jsonl"), stored[name])


def test_a_run_of_0_4_may_hold_a_checkpoint_without_checksums(unpack, tmp_path):
    unpack("0.4.0")
    file = tmp_path / "runs/finished/round_2/checkpoints/solver/position/metadata"
    file.write_text(json.dumps({key: json.loads(file.read_text())[key] for key in ("round", "stage", "step")}))
    assert cli.gzero("export", *FINISHED, "--output=again").status == 0
    assert cli.contents(tmp_path / "again", "*.safetensors") == cli.contents(tmp_path / "exported", "*.safetensors")
