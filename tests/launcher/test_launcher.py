"""The launcher and the hosts' scripts, against a fake gcloud. A stub stands for uv, and another for the run."""

import json
import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from gzero_jax.flags.parse import parse
from tests import shapes

pytestmark = pytest.mark.integration

ROOT = Path(__file__).parents[2]
TOKEN = "hf_not_a_real_token"
UV = """#!/bin/bash
[[ -e $FAKE_CLOUD/install_fails ]] && echo "No solution found" >&2 && exit 1
mkdir -p .venv/bin && cp "$FAKE_CLOUD/run" .venv/bin/python
"""
RUN = """#!/bin/bash
cp "${4#--flagfile=}" "$FAKE_CLOUD/seen.flags"
echo "$2 $3" >"$FAKE_CLOUD/command"
echo "$FAKE_HOST $HF_TOKEN" >>"$FAKE_CLOUD/starts"
echo "working on host $FAKE_HOST"
trap 'exit 75' TERM
while [[ -e $FAKE_CLOUD/busy ]]; do sleep 0.05; done
exit "$(cat "$FAKE_CLOUD/status" 2>/dev/null || echo 0)"
"""


class Cloud:
    def __init__(self, folder):
        self.folder, self.node = folder, f"gzero-test-{os.getpid()}-{time.monotonic_ns()}"
        fake = shlex.join([sys.executable, "-S", str(Path(__file__).with_name("fake_gcloud.py"))])
        gcloud = f'#!/bin/bash\nexec {fake} "$@"\n'
        for name, text in {
            "gcloud": gcloud,
            "uv": UV,
            "run": RUN,
            "hostname": '#!/bin/bash\necho "w-$FAKE_HOST"\n',
        }.items():
            (folder / name).write_text(text)
            (folder / name).chmod(0o755)
        self.env = os.environ | {"FAKE_CLOUD": str(folder), "PATH": f"{folder}:/usr/bin:/bin", "HF_TOKEN": TOKEN}

    def start(self, *flags):
        command = [sys.executable, "-m", "launch_tpu", "--zone=us-central2-b", f"--name={self.node}", "--skip_plan"]
        command += ["--flagfile=configs/tpu/qwen3_8b_base_v4-32.flags", "--storage_path=gs://bucket/runs"]
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.Popen([*command, "--poll_seconds=0.3", *flags], cwd=ROOT, env=self.env, **streams)

    def run(self, *flags):
        return ended(self.start(*flags))

    def set(self, name, text=""):
        (self.folder / name).write_text(text)

    def unset(self, name):
        (self.folder / name).unlink()

    def text(self, name):
        return (self.folder / name).read_text() if (self.folder / name).exists() else ""

    def calls(self, verb):
        return [call for call in map(json.loads, self.text("calls.jsonl").splitlines()) if verb in call["arguments"]]

    @property
    def starts(self):
        return self.text("starts").splitlines()

    @property
    def has_slice(self):
        return (self.folder / "request.json").exists()

    @property
    def outcome(self):
        return self.text(f"bucket/runs/launches/{self.node}/outcome").strip()


def ended(process):
    output = process.communicate(timeout=120)[0]
    print(output)
    assert "Traceback" not in output and TOKEN not in output
    return process.returncode, output


def until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.fixture
def cloud(tmp_path):
    yield (cloud := Cloud(tmp_path))
    cloud.set("request.json")
    # It fails if a host deletes the slice first, which powers the hosts off just as well.
    subprocess.run([tmp_path / "gcloud", "queued-resources", "delete"], env=cloud.env, check=False)
    Path(f"/tmp/{cloud.node}.alive").unlink(missing_ok=True)


def test_a_run_waits_for_capacity_finishes_and_leaves_logs_but_no_slice_and_no_token(cloud):
    cloud.set("states", "ACCEPTED WAITING_FOR_RESOURCES WAITING_FOR_RESOURCES PROVISIONING ACTIVE")
    status, output = cloud.run("--spot", "--project=p", "--service_account=a@p.example")
    assert status == 0 and output.count("WAITING_FOR_RESOURCES") == 1 and not cloud.has_slice
    (create,) = cloud.calls("create")
    assert {"--spot", "--project=p", "--service-account=a@p.example", "--accelerator-type=v4-32"} <= set(
        create["arguments"]
    )
    assert f"0 {TOKEN}" in cloud.starts
    assert TOKEN not in cloud.text("calls.jsonl") + cloud.text("startup.sh")
    assert "--compilation_cache=gs://bucket/runs/compilation_cache" in cloud.text("seen.flags")
    assert "working on host 0" in cloud.run("logs")[1] and ": finished" in cloud.run("status")[1]


def test_values_with_spaces_quotes_and_dollars_reach_the_run_as_they_are(cloud):
    tag, prefixes = 'it\'s "my" $HOME `run` $(touch pwned)', "a b,$x,'c\nd"
    assert (
        cloud.run(f"--tag={tag}", f"--chosen_role_marker_prefixes={prefixes[:-2]}", f"--alpaca_judge_model={prefixes}")[
            0
        ]
        == 0
    )
    config, _ = parse([f"--flagfile={cloud.folder / 'seen.flags'}"])
    assert (config.storage.tag, config.judge.alpaca_judge_model) == (tag, prefixes)
    assert config.filter.chosen_role_marker_prefixes == ("a b", "$x", "'c")


def test_after_a_preemption_the_slice_is_made_again_and_the_run_goes_on(cloud):
    cloud.set("busy")
    launcher = cloud.start("--spot")
    until(lambda: len(cloud.starts) == 2)
    cloud.set("preempt")
    until(lambda: len(cloud.starts) == 4)
    cloud.unset("busy")
    assert ended(launcher)[0] == 0 and len(cloud.calls("create")) == 2 and not cloud.has_slice


def test_a_failed_install_is_shown_and_the_slice_deleted(cloud):
    cloud.set("install_fails")
    status, output = cloud.run()
    assert status == 2 and "No solution found" in output and not cloud.starts and not cloud.has_slice


@pytest.mark.parametrize(("exit_status", "tries"), [(134, 3), (2, 1)])
def test_a_crash_loop_ends_and_a_mistake_is_not_tried_again(cloud, exit_status, tries):
    cloud.set("status", str(exit_status))
    status, output = cloud.run("--max_restarts=2")
    assert status == 1 and f"failed with status {exit_status}" in output and not cloud.has_slice
    assert cloud.starts.count(f"0 {TOKEN}") == tries


def test_ctrl_c_before_the_run_starts_withdraws_the_request(cloud):
    cloud.set("states", "WAITING_FOR_RESOURCES")
    launcher = cloud.start()
    until(lambda: cloud.has_slice)
    launcher.send_signal(signal.SIGINT)
    assert ended(launcher)[0] == 75 and not cloud.has_slice


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_without_the_launcher_the_run_goes_on_and_the_slice_deletes_itself(cloud, number):
    cloud.set("busy")
    launcher = cloud.start()
    until(lambda: "The run has started" in launcher.stdout.readline())
    launcher.send_signal(number)
    ended(launcher)
    assert cloud.has_slice
    cloud.unset("busy")
    until(lambda: not cloud.has_slice)
    assert cloud.outcome == "finished" and "laptop" not in {call["from"] for call in cloud.calls("delete")}


def test_check_runs_gzero_check_on_every_host(cloud):
    status, output = cloud.run("check", "--attach=mine")
    assert status == 0 and "working on host 0" in output and "working on host 1" in output
    assert cloud.text("command") == "gzero_jax.main check\n" and "Qwen3-8B-Base" in cloud.text("seen.flags")


def test_a_second_launcher_watches_the_same_run_and_starts_nothing(cloud):
    cloud.set("busy")
    first = cloud.start()
    until(lambda: "The run has started" in first.stdout.readline())
    first.kill()
    ended(first)
    probes, second = len(cloud.calls("cat")), cloud.start()
    until(lambda: len(cloud.calls("cat")) > probes + 1)
    cloud.unset("busy")
    assert ended(second)[0] == 0 and len(cloud.starts) == 2 and len(cloud.calls("create")) == 1


def test_at_the_deadline_even_a_kept_slice_deletes_itself(cloud):
    cloud.set("busy")
    launcher = cloud.start("--keep", f"--deadline_hours={8 / 3600}")
    until(lambda: cloud.starts)
    launcher.kill()
    ended(launcher)
    until(lambda: not cloud.has_slice)
    assert cloud.outcome == "stopped at the deadline"


def test_a_slice_that_arrives_after_the_launcher_was_killed_deletes_itself(cloud):
    cloud.set("states", "WAITING_FOR_RESOURCES")
    launcher = cloud.start("--poll_seconds=0.02")
    until(lambda: cloud.calls("describe")[1:])
    launcher.kill()
    ended(launcher)
    time.sleep(0.5)  # Its last call may still be under way.
    cloud.set("request.json", '{"states": ["ACTIVE"]}')
    subprocess.run([cloud.folder / "gcloud", "queued-resources", "describe"], env=cloud.env, check=True)
    until(lambda: not cloud.has_slice)
    assert cloud.outcome == "deleted, because no run was alive"


def test_a_kept_slice_stays_until_it_is_deleted(cloud):
    assert cloud.run("--keep")[0] == 0 and cloud.has_slice
    assert cloud.run("delete", "--tag=another")[0] == 2 and cloud.has_slice
    assert cloud.run("delete")[0] == 0 and not cloud.has_slice


def test_an_attached_slice_is_never_deleted(cloud):
    cloud.set("status", "2")
    assert cloud.run("--attach=mine")[0] == 1 and cloud.run("delete", "--attach=mine")[0] == 2
    assert cloud.starts and not cloud.calls("create") + cloud.calls("delete")


def test_a_dry_run_prints_every_command_and_runs_none(cloud):
    status, output = cloud.run("--dry_run", "--reservation=ours")
    commands = [shlex.split(line) for line in output.splitlines() if line.startswith("gcloud")]
    assert status == 0 and not cloud.text("calls.jsonl")
    assert {"create", "scp", "ssh", "delete", "--reservation=ours"} <= {word for words in commands for word in words}


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--accelerator=v9-8", "must name a slice"),
        ("--storage_path=runs", "gs://"),
        ("--storage_path=gs://theirs/runs", "Cannot write to gs://theirs/runs"),
        ("--model_name=tests", "The hosts cannot read"),
        ("--zone=", "--zone"),
    ],
)
def test_a_mistake_is_named_before_anything_is_created(cloud, flag, cause):
    status, output = cloud.run(flag)
    assert status == 2 and cause in output and not cloud.calls("create")


def test_a_missing_gcloud_is_named(cloud):
    cloud.env = (env := cloud.env) | {"PATH": "/nowhere"}
    status, output = cloud.run()
    cloud.env = env
    assert status == 2 and "gcloud is not on the path" in output


def test_a_run_that_does_not_fit_creates_nothing(cloud, tmp_path, monkeypatch):
    from gzero_jax.errors import UserError
    from launch_tpu import bundle
    from launch_tpu.launch import Launch
    from launch_tpu.options import parse_options

    monkeypatch.setattr(os, "environ", cloud.env)
    monkeypatch.setattr(bundle, "portable", lambda config: None)  # It would refuse a model in a local folder.
    monkeypatch.setattr(subprocess, "run", lambda *a, run=subprocess.run, **k: run(*a, **k, env=cloud.env))
    model = shapes.save_config(tmp_path, "llama3_1_8b_instruct")
    flags = ["--zone=us-west4-a", "--accelerator=v5litepod-1", f"--model_name={model}", "--storage_path=gs://bucket/r"]
    with pytest.raises(UserError, match="does not fit"):
        Launch(parse_options(flags), tmp_path).up()
    monkeypatch.undo()
    assert not cloud.calls("create")
