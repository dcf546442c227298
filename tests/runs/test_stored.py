"""Run folders that releases wrote. They are never regenerated: every later version has to open them."""

import tarfile
from pathlib import Path

import pytest

from tests.commands import cli

ARCHIVES = sorted((Path(__file__).parent / "stored").glob("*.tar.xz"))


@pytest.mark.parametrize("archive", ARCHIVES, ids=lambda path: path.name)
def test_a_stored_run_goes_on_and_exports(archive, tmp_path, monkeypatch):
    with tarfile.open(archive) as stored:
        stored.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    first_round, cut_in_a_step = cli.contents(tmp_path / "runs/stored/round_1"), any(tmp_path.rglob("step_*"))

    outcome = cli.gzero("--flagfile=runs/stored/config.flags", "--num_rounds=2", "--json")
    assert [each["solver"]["steps"] for each in outcome.data["rounds"]] == [2, 2]
    assert "round 1 solver: already finished" in outcome.err and "damaged" not in outcome.err
    assert ("going on after step 1" in outcome.err) == cut_in_a_step
    assert cli.contents(tmp_path / "runs/stored/round_1") == first_round
    assert cli.gzero("export", "--storage_path=runs", "--tag=stored", "--round=1", "--output=adapter").status == 0
