"""Progress, `status` and Weights & Biases, on the fake policy."""

import json
import re
import shutil
import sys

import pytest

from gzero_jax.io.progress import Progress
from gzero_jax.runs.accounting.ledger import LedgerEntry
from gzero_jax.runs.accounting.usage import TokenUsage
from gzero_jax.runs.tracking import status
from gzero_jax.runs.tracking.time_left import Pace
from tests.commands import cli
from tests.fake_policy import FakePolicy

pytestmark = pytest.mark.usefixtures("fake_engine")


def status_of(folder):
    return json.loads(cli.gzero_without([], "status", *cli.stored_in(folder), "--json").out)


def test_each_stage_leaves_one_line(two_fake_rounds):
    lines = [line for line in two_fake_rounds[1].err.splitlines() if line.startswith("round 2 of 2")]
    names = [re.fullmatch(r"round 2 of 2, (\w+): done in \d\d:\d\d.*", line)[1] for line in lines]
    assert names == ["Proposer", "pool", "pairs", "Solver", "probes"]


def test_a_long_stage_gives_its_figures_and_the_time_left_in_the_run(talker, tmp_path, monkeypatch):
    monkeypatch.setattr("gzero_jax.io.progress._SECONDS_BETWEEN_LINES", -1)
    said = cli.run(talker, tmp_path).err
    assert re.search(r"round 1 of 1, Solver: step 1/2, loss 0.\d+, .* about \d\d:\d\d left in the run", said)


def test_compilation_and_an_earlier_try_do_not_count_as_work(monkeypatch):
    clock, progress = {"now": 0.0, "compiling": 0.0}, Progress()
    monkeypatch.setattr("time.monotonic", lambda: clock["now"])
    progress.compile_seconds = lambda: clock["compiling"]
    with progress.task("step", 10) as task:
        task.resume_from(4)
        clock |= {"now": 310.0, "compiling": 300.0}
        task.advance(2)
        assert task.seconds_left() == 20


def test_a_stage_takes_its_last_rounds_time_or_else_its_share_by_tokens():
    def entry(number, stage, seconds):
        return LedgerEntry(number, stage, None, {"sampling": seconds, "compiling": 500}, TokenUsage())

    pace = Pace({"pool": 100, "solver": 50, "eval": 200}, [entry(0, "start", 900), entry(1, "pool", 10)])
    left = pace.unfinished(first_round=1, rounds=2)
    assert left == {"eval": 3, "solver": 2, "pool": 1}
    assert pace.seconds_for(left, pace.seconds_per_token) == pytest.approx(3 * 20 + 2 * 5 + 10)


@pytest.mark.integration
def test_status_follows_a_run_from_another_process_until_it_is_finished(talker, tmp_path, monkeypatch):
    seen, update = [], FakePolicy.update

    def look_then_stop(self, role, *rest):
        if (tmp_path / "round_2/stages/pairs.json").exists() and not seen:
            seen.append((status_of(tmp_path), (tmp_path / "status.json").read_text()))
            raise KeyboardInterrupt
        return update(self, role, *rest)

    monkeypatch.setattr(status, "_SECONDS_BETWEEN_WRITES", 0)
    monkeypatch.setattr(FakePolicy, "update", look_then_stop)
    flags, ask = ("--num_rounds=3", "--price_per_hour=3600"), ("status", *cli.stored_in(tmp_path))
    assert cli.run(talker, tmp_path, *flags).status == 75
    ((running, left_by_a_kill),) = seen
    assert running["state"] == "running" and running["doing"] == "round 2 of 3, Solver"
    assert running["dollars"] == pytest.approx(3600 * running["hours"]) and running["dollars"] > 0
    assert running["dollars_left"] == pytest.approx(running["seconds_left"]) and running["seconds_left"] > 0

    assert "Stopped in round 2 of 3" in cli.gzero(*ask).out
    (tmp_path / "status.json").write_text(json.dumps(json.loads(left_by_a_kill) | {"pid": 2**22 + 1}))
    assert re.search(r"Stopped in round 2 of 3.*\nAbout \d\d:\d\d left, or \$", cli.gzero(*ask).out)
    assert cli.run(talker, tmp_path, *flags).status == 0 and "Finished round 3 of 3" in cli.gzero(*ask).out
    (tmp_path / "watch/round_3.json").unlink()
    assert cli.gzero(*ask, "--json").data["state"] == "stopped"


def test_status_takes_a_job_of_seeds_and_refuses_what_is_no_run(two_fake_rounds, tmp_path):
    assert cli.gzero("status", *cli.stored_in(tmp_path)).is_refusal("no run")
    for seed in (0, 1):
        shutil.copytree(two_fake_rounds[0], tmp_path / f"seed_{seed}")
    shutil.rmtree(tmp_path / "seed_1/round_2")
    assert "Stopped in round 2 of 2" in cli.gzero("status", *cli.stored_in(tmp_path)).out


@pytest.mark.integration
def test_weights_and_biases_gets_the_metrics_and_the_pairs_offline(talker, tmp_path, monkeypatch):
    for name in ("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    import wandb

    logged, log = [], wandb.Run.log
    monkeypatch.setattr(wandb.Run, "log", lambda run, data: logged.append((run.id, data)) or log(run, data))
    for rounds in (1, 2):
        assert cli.run(talker, tmp_path / "run", "--wandb_project=trial", f"--num_rounds={rounds}", "--json").data
    wandb.teardown()
    assert len({run for run, _ in logged}) == 1
    assert [data["rounds/round"] for _, data in logged if "rounds/round" in data] == [0, 1, 2]
    stored = [row for n in (1, 2) for row in cli.read_rows(tmp_path / f"run/round_{n}/solver/metrics.jsonl")]
    steps = [(data["solver/step"], data["solver/dpo_loss"]) for _, data in logged if "solver/step" in data]
    assert steps == [(index, row["dpo_loss"]) for index, row in enumerate(stored)]
    tables = [json.loads(path.read_text()) for path in sorted(tmp_path.glob("wandb/offline-run-*/files/media/table/*"))]
    pairs = [cli.read_rows(tmp_path / f"run/round_{n}/dpo_data.jsonl") for n in (1, 2)]
    assert sorted(row[1] for table in tables for row in table["data"]) == sorted(
        p["chosen"] for each in pairs for p in each
    )


def test_without_its_library_weights_and_biases_is_refused_before_weights_load(talker, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    outcome = cli.run(talker, tmp_path, "--wandb_project=trial")
    assert outcome.is_refusal("pip install", "[wandb]") and "Loading" not in outcome.err
