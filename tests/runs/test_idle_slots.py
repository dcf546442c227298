"""What fills the slots that long answers leave idle: evaluation, probes and other seeds."""

import contextlib
import dataclasses
import json
import re
import shutil
from unittest import mock

import pytest

from gzero_jax.engine.mesh.hardware import Hardware
from gzero_jax.method.pool import build as pool
from gzero_jax.monitor.monitor import Monitor
from tests.commands import cli
from tests.fake_policy import FakePolicy
from tests.runs import long_tails
from tests.runs.long_tails import assert_same_run, decode_steps

SMALL = "--num_rounds=2", "--decode_slots=16", "--challenger_steps=2", "--aime_samples=2", "--eval_limit=20"
# The paper's counts and an accelerator's slots. Only the answers are shorter, by a factor of 32.
PAPER = (
    "--num_rounds=2",
    "--decode_slots=128",
    "--draft_tokens=0",
    "--challenger_steps=6",
    "--challenger_batch_size=8",
    "--challenger_group_size=16",
    "--challenger_lr=4e-5",
    "--num_questions=2000",
    "--dpo_batch_size=8",
    "--dpo_max_steps=50",
    "--dpo_lr=1e-5",
    "--watch_prompts=32",
    "--micro_batch_tokens=512",
)


def without_the_levers(talker, folder, *flags):
    with mock.patch.object(pool, "_LONGEST_STOP", 10**6):
        long_tails.run(talker, folder, *flags, "--nofill_tails")
    return folder


@pytest.fixture(scope="module")
def plain(talker, tmp_path_factory):
    return without_the_levers(talker, tmp_path_factory.mktemp("plain") / "run", *SMALL, "--draft_tokens=0")


@pytest.mark.integration
@pytest.mark.slow
def test_filled_tails_take_fewer_steps_for_the_same_run_and_cost_predicts_them(talker, plain, tmp_path):
    long_tails.run(talker, tmp_path / "run", *SMALL)
    assert_same_run(tmp_path / "run", plain)
    assert decode_steps(tmp_path / "run") < 0.85 * decode_steps(plain)
    for folder in (plain, tmp_path / "run"):
        own = cli.gzero("cost", *cli.stored_in(folder), "--json").data["options"][0]
        assert own["decode_steps"] == pytest.approx(decode_steps(folder), rel=0.15)


@pytest.mark.integration
@pytest.mark.slow
def test_seeds_side_by_side_take_fewer_steps_and_each_equals_its_run_alone(talker, plain, tmp_path):
    data = long_tails.run(talker, tmp_path / "job", *SMALL, "--seeds=7,0", "--eval_seed=0").data
    folders = [tmp_path / "job/seed_7", tmp_path / "job/seed_0"]
    assert [(run["seed"], run["run_folder"], len(run["rounds"])) for run in data["runs"]] == [
        (seed, str(folder), 2) for seed, folder in zip((7, 0), folders, strict=True)
    ]
    assert_same_run(folders[1], plain)
    assert cli.contents(folders[0], "dpo_data.jsonl") != cli.contents(plain, "dpo_data.jsonl")
    assert cli.contents(folders[0] / "base/eval") == cli.contents(plain / "base/eval")
    assert decode_steps(*folders) < 1.4 * decode_steps(plain)


@pytest.mark.slow
@pytest.mark.optimised
def test_at_the_papers_proportions_the_levers_save_a_fifth_of_the_steps_and_four_seeds_three_tenths(talker, tmp_path):
    of = Hardware.of
    with mock.patch.object(
        Hardware, "of", lambda device: dataclasses.replace(of(device), ridge_slots=Hardware.ridge_slots)
    ):
        plain = without_the_levers(talker, tmp_path / "plain", *PAPER)
        apart = [tmp_path / f"alone_{seed}" for seed in range(4)]
        for seed, folder in enumerate(apart):
            long_tails.run(talker, folder, *PAPER, f"--seed={seed}")
        long_tails.run(talker, tmp_path / "job", *PAPER, "--seeds=0,1,2,3")
    together = sorted((tmp_path / "job").glob("seed_*"))
    steps = decode_steps(plain), decode_steps(apart[0]), decode_steps(*apart), decode_steps(*together)
    print("\nwithout the levers {:,}, with them {:,}; four seeds apart {:,}, together {:,}".format(*steps))
    assert steps[1] <= 0.8 * steps[0] and steps[3] <= 0.7 * steps[2]
    for folder, other in [(apart[0], plain), *zip(together, apart, strict=True)]:
        assert_same_run(folder, other)


@pytest.fixture
def evaluated(fake_engine, tmp_path):
    rows = [{"prompt": f"Describe {number}?", "answer": number} for number in range(12)]
    return "--num_rounds=2", f"--eval_tasks={cli.write_rows(tmp_path / 'own.jsonl', rows)}"


@contextlib.contextmanager
def sampling(stop_after=None):
    """Notes what is sampled, and asks the run to stop after so many samples."""
    stages, sample = [], FakePolicy._sample

    def noting(policy, request):
        stages.append((request.key.stage, request.key.item, request.key.seed, policy.model_of(request.role)))
        policy._hosts.stop_requested |= len(stages) == stop_after
        return sample(policy, request)

    with mock.patch.object(FakePolicy, "_sample", noting):
        yield stages


@pytest.mark.parametrize("seeds", ["", "0,1"])
def test_a_stop_loses_no_sample_of_the_background_or_of_another_seed(seeds, evaluated, talker, tmp_path):
    flags = *evaluated, f"--seeds={seeds}", "--save_seconds=1000"
    with sampling() as unbroken:
        assert cli.run(talker, tmp_path / "unbroken", *flags).status == 0
    for stop_after in (9, 30, 70, 100):
        folder = tmp_path / f"stopped_after_{stop_after}"
        with sampling(stop_after) as both_tries:
            assert [cli.run(talker, folder, *flags).status for _ in range(2)] == [75, 0]
        assert sorted(both_tries) == sorted(unbroken) == sorted(set(unbroken))
        assert not list(folder.rglob("unfinished"))
        assert cli.contents(folder, "*.jsonl") == cli.contents(tmp_path / "unbroken", "*.jsonl")


def test_a_seed_of_a_job_goes_on_alone_and_the_job_takes_on_more_seeds(evaluated, talker, tmp_path):
    assert cli.run(talker, tmp_path / "alone", *evaluated, "--seed=3").status == 0
    assert cli.run(talker, tmp_path / "job", *evaluated, "--seeds=3,4", "--num_rounds=1").status == 0
    assert cli.gzero(f"--flagfile={tmp_path / 'job/seed_3/config.flags'}", "--num_rounds=2").status == 0
    outcome = cli.run(talker, tmp_path / "job", *evaluated, "--seeds=3,4,5")
    assert "[seed 3] round 2 Solver: already finished" in outcome.err and "[seed 5] Round 2" in outcome.out
    assert cli.contents(tmp_path / "job/seed_3", "*.jsonl") == cli.contents(tmp_path / "alone", "*.jsonl")
    assert cli.run(talker, tmp_path / "alone", "--seeds=1,2").is_refusal("one seed", "--tag")


def test_a_seed_that_stops_itself_leaves_the_others_running(evaluated, talker, tmp_path):
    record = Monitor._record

    def warning_for_one(monitor, *measured):
        return record(monitor, *measured) | {"warnings": ["A collapse."] * (monitor._folder.label == "seed 1")}

    with mock.patch.object(Monitor, "_record", warning_for_one):
        runs = cli.run(talker, tmp_path, *evaluated, "--seeds=1,2", "--stop_on_warning", "--json").data["runs"]
    assert [(len(run["rounds"]), "stopped" in run) for run in runs] == [(1, True), (2, False)]
    assert "eval" in runs[0]["rounds"][0] and not (tmp_path / "seed_1/round_2").exists()


def test_the_seeds_of_a_job_share_its_budget_and_its_seconds(evaluated, talker, tmp_path):
    assert cli.run(talker, tmp_path / "job", *evaluated, "--seeds=1,2,3").status == 0
    spent = json.loads((tmp_path / "job/spent.json").read_text())["hours"]
    entries = [entry for path in tmp_path.glob("job/*/ledger.json") for entry in json.loads(path.read_text())]
    assert 0 < sum(sum(entry["seconds"].values()) for entry in entries) <= 3600 * spent
    refused = cli.run(talker, tmp_path / "job", *evaluated, "--seeds=1,2,3,4", f"--max_hours={spent / 2}")
    assert refused.is_refusal("--max_hours")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--seeds=1,01"], "twice"),
        (["--seeds=a"], "whole numbers"),
        (["--full_pool", "--stop_pool_early"], "Choose one"),
    ],
)
def test_flags_that_make_no_sense_are_refused(flags, cause):
    assert cli.gzero(*flags).is_refusal(cause)


@pytest.mark.parametrize(
    ("flags", "trained_again"),
    [
        (["--eval_tasks="], []),
        (["--eval_tasks=", "--num_rounds=3"], []),
        ([], ["round 1 Solver", "round 1 Proposer"]),
    ],
    ids=["nothing to do", "another round", "a new test"],
)
def test_a_lost_checkpoint_is_trained_again_only_if_work_needs_it(flags, trained_again, evaluated, talker, tmp_path):
    assert cli.run(talker, tmp_path / "unbroken", *evaluated, *flags).status == 0
    assert cli.run(talker, tmp_path / "run", *evaluated, "--eval_tasks=").status == 0
    for checkpoints in ("round_1/checkpoints", "round_2/checkpoints/challenger"):
        shutil.rmtree(tmp_path / "run" / checkpoints)
    outcome = cli.run(talker, tmp_path / "run", *evaluated, *flags)
    assert outcome.status == 0 and re.findall("training (.*) again", outcome.err) == trained_again
    assert cli.contents(tmp_path / "run", "*.jsonl") == cli.contents(tmp_path / "unbroken", "*.jsonl")
