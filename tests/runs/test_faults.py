"""Each fault is caused for real, and the run then goes on."""

import itertools
import json
import os
import resource
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest

from gzero_jax.engine.policy import JaxPolicy
from gzero_jax.errors import UserError
from gzero_jax.io.hosts import Hosts
from gzero_jax.io.shared_path import SharedPath
from gzero_jax.runs import lock
from gzero_jax.runs.resume.cache import ResultCache
from tests.commands import cli
from tests.fake_policy import FakePolicy, faking_the_engine

GRPO_STEPS = 1
STEPS = "--dpo_max_steps=4", "--dpo_batch_size=1", "--deterministic"


@pytest.fixture(scope="module")
def real_unbroken(build_run):
    return build_run("deterministic", *STEPS)[0]


@pytest.fixture(scope="module")
def fake_unbroken(build_run):
    with faking_the_engine():
        return build_run("fake_deterministic", *STEPS)[0]


@pytest.fixture
def unbroken(fake_unbroken, fake_engine):
    """Faults that the engine has no part in are caused on the fake policy."""
    return fake_unbroken


@pytest.fixture
def stopped(talker, tmp_path, monkeypatch):
    """Runs until a real signal arrives at some call of a method."""

    def run(owner, method, call, number=signal.SIGTERM, *flags):
        original, calls = getattr(owner, method), itertools.count(1)

        def signalling(*arguments):
            if next(calls) == call:
                signal.raise_signal(number)
            return original(*arguments)

        with monkeypatch.context() as patches:
            patches.setattr(owner, method, signalling)
            assert cli.run(talker, tmp_path, *STEPS, *flags).status == 75

    return run


def finish(talker, folder, unbroken, *flags):
    outcome = cli.run(talker, folder, *STEPS, *flags)
    assert outcome.status == 0, outcome.err
    assert cli.contents(folder, "*.jsonl") == cli.contents(unbroken, "*.jsonl")
    np.testing.assert_equal(cli.adapters(folder, 1), cli.adapters(unbroken, 1))
    assert not cli.contents(folder / "round_1/unfinished")
    return outcome.err


@pytest.mark.integration
def test_sigterm_saves_the_steps_so_far(stopped, talker, tmp_path, real_unbroken):
    stopped(JaxPolicy, "update", GRPO_STEPS + 3, signal.SIGTERM, "--save_seconds=1000")
    assert "going on after step 2" in finish(talker, tmp_path, real_unbroken)


def test_ctrl_c_saves_the_steps_so_far(stopped, talker, tmp_path, unbroken):
    stopped(FakePolicy, "update", GRPO_STEPS + 3, signal.SIGINT, "--save_seconds=1000")
    assert "going on after step 2" in finish(talker, tmp_path, unbroken)


def test_a_signal_saves_the_pool_so_far_and_a_half_written_file_costs_only_itself(stopped, talker, tmp_path, unbroken):
    stopped(ResultCache, "add", 7, signal.SIGTERM, "--save_seconds=0")
    first, *others = sorted((tmp_path / "round_1/unfinished/pool").glob("work_*"))
    first.write_bytes(first.read_bytes()[:50])
    (tmp_path / "round_1/.raw_pool.jsonl.partial").write_text('{"question": "cut sh')
    said = finish(talker, tmp_path, unbroken)
    assert others and f"{first.name} is damaged" in said and "round 1 pool: going on from" in said


@pytest.mark.slow
def test_the_larger_reading_of_the_paper_resumes_inside_a_step_of_2048_proposals(
    talker, tmp_path, fake_engine, monkeypatch
):
    sampled, sample, stop_at = [], FakePolicy._sample, [3000]

    def counting(policy, request):
        sampled.append(request.key)
        if len(sampled) in stop_at:
            signal.raise_signal(signal.SIGTERM)
        return sample(policy, request)

    def run(name):
        model = f"--model_name={talker}", "--renderer_name=auto", f"--challenger_prompt_file={talker / 'request.txt'}"
        fewer = "--challenger_steps=2", "--num_rounds=1", "--num_questions=32", "--chosen_min_chars=5", "--eval_tasks="
        return cli.gzero("--flagfile=configs/paper_table4.flags", *model, *fewer, *cli.stored_in(tmp_path / name))

    monkeypatch.setattr(FakePolicy, "_sample", counting)
    assert [run("stopped").status, run("stopped").status] == [75, 0]
    rollouts = [key for key in sampled if key.stage.startswith("grpo")]
    assert len(rollouts) == len(set(rollouts)) > 2 * 2048
    assert run("unbroken").status == 0
    assert cli.contents(tmp_path / "stopped", "*.jsonl") == cli.contents(tmp_path / "unbroken", "*.jsonl")


def flip_bits(checkpoint):
    for path in (checkpoint / "adapters").rglob("d/*"):
        content = bytearray(path.read_bytes())
        content[len(content) // 2] ^= 1
        path.write_bytes(content)


def mix_up(checkpoint):
    """Every file is sound, so only the checksum can tell."""
    shutil.rmtree(checkpoint / "adapters")
    shutil.copytree(checkpoint.with_name("challenger") / "adapters", checkpoint / "adapters")


def cut_short(checkpoint):
    for path in (checkpoint / "adapters").rglob("d/*"):
        path.write_bytes(path.read_bytes()[:10])


@pytest.mark.parametrize("damage", [flip_bits, mix_up, cut_short, shutil.rmtree])
@pytest.mark.integration
def test_a_damaged_result_is_trained_again_from_the_checkpoint_before(damage, talker, tmp_path, real_unbroken):
    shutil.copytree(real_unbroken, tmp_path, dirs_exist_ok=True)
    damage(tmp_path / "round_1/checkpoints/solver")
    said = finish(talker, tmp_path, real_unbroken)
    assert "checkpoints/solver is missing or damaged" in said and "training round 1 Solver again" in said


@pytest.mark.integration
def test_a_damaged_step_falls_back_to_the_one_before(stopped, talker, tmp_path, real_unbroken):
    stopped(JaxPolicy, "update", GRPO_STEPS + 4, signal.SIGTERM, "--save_seconds=0")
    kept = sorted((tmp_path / "round_1/unfinished/solver").glob("step_*"))
    assert [path.name for path in kept] == ["step_000002", "step_000003"]
    cut_short(kept[-1])
    said = finish(talker, tmp_path, real_unbroken)
    assert "Falling back to the one before" in said and "going on after step 2" in said


def test_steps_made_at_another_rate_are_not_passed_off_as_this_ones(stopped, talker, tmp_path, unbroken):
    stopped(FakePolicy, "update", GRPO_STEPS + 3, signal.SIGTERM, "--dpo_lr=0.5e-3")
    assert "Redoing round 1 Solver" in finish(talker, tmp_path, unbroken, "--redo")


@pytest.mark.integration
def test_a_rate_that_overflows_applies_no_update_and_a_lower_one_goes_on(talker, tmp_path, real_unbroken):
    assert cli.run(talker, tmp_path, *STEPS, "--dpo_lr=1e30").is_refusal("not finite", "--dpo_lr", "--redo")
    assert not (tmp_path / "round_1/checkpoints/solver").exists()
    assert "round 1 pairs: already finished" in finish(talker, tmp_path, real_unbroken, "--redo")


def test_a_pool_that_was_cut_short_is_not_taken_for_whole(talker, tmp_path, unbroken):
    shutil.copytree(unbroken, tmp_path, dirs_exist_ok=True)
    pool = tmp_path / "round_1/raw_pool.jsonl"
    cli.write_rows(pool, cli.read_rows(pool)[:3])
    assert cli.run(talker, tmp_path, *STEPS).is_refusal("has 3 rows", "Restore it")


@pytest.mark.parametrize(("room", "flags"), [(3_000, []), (12_000, ["--compilation_cache="])])
@pytest.mark.integration
def test_a_disk_with_no_room_is_named_and_nothing_is_lost(room, flags, talker, tmp_path, real_unbroken):
    """The kernel refuses to let any file grow past `room`, which needs no file system of our own."""
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        outcome = cli.run(talker, tmp_path, *STEPS, *flags)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert outcome.status == 2 and "Free some space" in outcome.err and "Traceback" not in outcome.err
    finish(talker, tmp_path, real_unbroken)


def test_a_full_device_is_named(tmp_path):
    row = {"question": "q", "a_hard": "a", "a_assisted": "b", "delta": 0}
    source = cli.write_rows(tmp_path / "pool.jsonl", [row])
    outcome = cli.gzero("filter", f"--input={source}", "--output=/dev/full", "--chosen_min_chars=1")
    assert outcome.is_refusal("No space left", "Free some space")


@pytest.mark.integration
def test_memory_that_runs_out_is_named(talker, tmp_path):
    source = cli.write_rows(tmp_path / "in.jsonl", [{"prompt": "tea"}])
    flags = "sample", f"--model_name={talker}", f"--input={source}", f"--output={tmp_path / 'out.jsonl'}"
    cache_of_4_gb = "--cache_tokens=8000000"
    command = ["prlimit", "--data=3000000000", *cli.command_without([], *flags, "--dtype=float32", cache_of_4_gb)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert cli.Outcome(done.returncode, done.stdout, done.stderr).is_refusal("memory", "--cache_tokens")


def test_a_second_process_is_refused_until_the_first_is_dead(talker, tmp_path, unbroken):
    hold = "import sys; from gzero_jax.runs.lock import *\n"
    hold += "with lock_folder(SharedPath(Path(sys.argv[1]), Hosts())): input('held\\n')"
    with subprocess.Popen(
        [sys.executable, "-c", hold, tmp_path], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as holder:
        holder.stdout.readline()
        assert cli.run(talker, tmp_path, *STEPS).is_refusal("in use", "--tag")
        holder.kill()
    finish(talker, tmp_path, unbroken)


def test_without_locks_a_heartbeat_tells_a_live_holder_from_a_dead_one(tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "_flock", lambda *_: False)
    monkeypatch.setattr(lock, "HEARTBEAT_SECONDS", 0.3)
    with (
        lock.lock_folder(SharedPath(tmp_path, Hosts())),
        pytest.raises(UserError, match=f"in use by process {os.getpid()}"),
    ):
        lock.lock_folder(SharedPath(tmp_path, Hosts())).__enter__()
    (tmp_path / "lease.json").write_text(json.dumps({"id": "old", "host": "elsewhere", "pid": 1}))
    with lock.lock_folder(SharedPath(tmp_path, Hosts())):
        assert json.loads((tmp_path / "lease.json").read_text())["pid"] == os.getpid()
    assert not list(tmp_path.iterdir())
