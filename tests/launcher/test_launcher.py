"""A slice's life, with the launcher and the hosts' scripts against a fake gcloud."""

import re
import signal
import time

import pytest

from gzero_jax.flags.parse import parse
from tests.launcher.cloud import ROOT, TOKEN, ended, until

pytestmark = pytest.mark.integration


def as_the_hosts_read_them(cloud):
    command, _, *typed = cloud.text("arguments_0").rstrip("\0").split("\0")
    return command, parse([f"--flagfile={cloud.folder / 'seen_0.flags'}", *typed])[0]


def test_a_run_waits_for_capacity_finishes_and_leaves_logs_but_no_slice_and_no_token(cloud):
    cloud.set("states", "ACCEPTED WAITING_FOR_RESOURCES WAITING_FOR_RESOURCES PROVISIONING ACTIVE")
    status, output = cloud.run("--spot", "--project=p", "--service_account=a@p.example")
    assert status == 0 and output.count("WAITING_FOR_RESOURCES") == 1 and not cloud.has_slice
    (create,) = cloud.calls("create")
    assert {"--spot", "--project=p", "--service-account=a@p.example", "--accelerator-type=v4-32"} <= {
        *create["arguments"]
    }
    assert f"0 {TOKEN}" in cloud.starts and TOKEN not in cloud.text("calls.jsonl") + cloud.text("startup.sh")
    command, config = as_the_hosts_read_them(cloud)
    assert (command, config.engine.compilation_cache) == ("run", "gs://bucket/runs/compilation_cache")
    assert re.search(r"working on host [01]", cloud.run("logs")[1] + cloud.run("logs", "--worker=1")[1])
    assert ": finished" in cloud.run("status")[1]


def test_values_reach_the_hosts_as_they_are_and_a_sweeps_flags_start_a_sweep(cloud):
    tag, text = 'it\'s "my" $HOME `run` $(touch pwned)', "a b,$x,'c\nd"
    assert cloud.run(f"--tag={tag}", f"--system_prompt={text}", "--sweep_seeds=0,1")[0] == 0
    command, config = as_the_hosts_read_them(cloud)
    assert (command, config.run.tag, config.model.system_prompt) == ("sweep", tag, text)
    assert "tag" in config.typed and "model_name" in config.given - config.typed and "adapter" not in config.given


def test_another_command_takes_its_files_along_and_does_not_mistake_a_running_one_for_its_own(cloud):
    cloud.set("pool.jsonl", "{}")
    launcher = cloud.start_busy("calibrate", f"--input={cloud.folder / 'pool.jsonl'}")
    command, config = as_the_hosts_read_them(cloud)
    assert command == "calibrate" and cloud.text(f"host_1/gzero-jax/{config.io.input}") == "{}"
    for more in ((), ["--keep"]):
        status, output = cloud.run("eval", *more)
        assert status == 2 and "is busy with `calibrate`" in output
    cloud.unset("busy")
    assert ended(launcher)[0] == 0


def test_a_project_without_a_default_network_or_external_addresses_gets_a_flex_start_slice(cloud):
    cloud.variables["SSH_AUTH_SOCK"] = "an agent with other keys"  # It does not stop the copy.
    cloud.set("laptop_lacks", "network")
    assert (
        cloud.run("--network=ours", "--subnetwork=west", "--internal_ips", "--tunnel_through_iap", "--flex_start")[0]
        == 0
    )
    wanted = {"alpha", "--network=ours", "--subnetwork=west", "--internal-ips", "--provisioning-model=flex-start"}
    assert wanted <= {*cloud.calls("create")[0]["arguments"]}
    assert all("--tunnel-through-iap" in call["arguments"] for call in cloud.calls("ssh") + cloud.calls("scp"))


def test_the_model_downloads_during_an_install_that_outlasts_many_polls(cloud):
    cloud.set("install_is_slow")
    launcher = cloud.start("--poll_seconds=0.02")
    until(lambda: (cloud.folder / "host_0/gzero-jax/downloading").exists() or launcher.poll() is not None)
    time.sleep(3)
    assert cloud.state == "ACTIVE" and not cloud.starts and "-- Qwen/Qwen3-8B-Base" in cloud.text("uv_calls")
    cloud.unset("install_is_slow")
    assert ended(launcher)[0] == 0


@pytest.mark.parametrize(("right", "role"), [("bucket", "roles/storage.objectAdmin"), ("delete", "roles/tpu.admin")])
def test_a_right_that_only_the_hosts_lack_is_named_before_they_install(cloud, right, role):
    cloud.set("hosts_lack", right)
    status, output = cloud.run()
    assert status == 2 and role in output and not cloud.text("uv_calls") and not cloud.has_slice
    assert len(cloud.calls("scp")) == 1 and cloud.events == ["create"]


def test_an_outcome_that_the_bucket_refuses_still_reaches_the_launcher(cloud):
    launcher = cloud.start_busy()
    cloud.set("hosts_lack", "bucket")
    cloud.set("status", "2")
    cloud.unset("busy")
    status, output = ended(launcher)
    assert status == 1 and "Error: Something is wrong." in output and not cloud.has_slice and cloud.events == ["create"]


@pytest.mark.slow
def test_a_failed_install_is_shown_and_the_slice_deleted(cloud):
    cloud.set("install_fails")
    status, output = cloud.run("--poll_seconds=0.02")
    assert status == 2 and "No solution found" in output and not cloud.starts and not cloud.has_slice


def test_a_failed_request_gives_its_reason(cloud):
    cloud.set("states", "ACCEPTED FAILED")
    status, output = cloud.run()
    assert status == 1 and "Quota 'TPUV4sPodPerProject' exceeded" in output and not cloud.has_slice


@pytest.mark.parametrize(("exit_status", "tries"), [(134, 3), (2, 1)])
def test_a_crash_loop_ends_and_a_mistake_is_not_tried_again(cloud, exit_status, tries):
    cloud.set("status", str(exit_status))
    status, output = cloud.run("--max_restarts=2")
    assert status == 1 and f"failed with status {exit_status}: Error: Something is wrong." in output
    assert max(cloud.starts.count(f"{host} {TOKEN}") for host in (0, 1)) == tries and not cloud.has_slice


def test_an_outage_is_waited_out_and_uses_up_no_restart(cloud):
    cloud.set("judge_is_down")
    launcher = cloud.start("--max_restarts=0")
    until(lambda: len(cloud.starts) >= 6 or launcher.poll() is not None)
    cloud.unset("judge_is_down")
    assert ended(launcher)[0] == 0 and cloud.events == ["create"]


def test_an_outage_that_does_not_pass_ends_the_run(cloud):
    cloud.set("judge_is_down")
    status, output = cloud.run("--outage_minutes=0.02")
    assert (
        status == 1 and "an outage did not pass: Error: The service does not answer" in output and not cloud.has_slice
    )


def test_a_preempted_slice_is_made_again_for_as_long_as_the_run_saves_work(cloud):
    cloud.set("saves")
    launcher = cloud.start_busy("--spot", "--max_relaunches=1")
    cloud.unset("saves")
    for created in (2, 3):  # The first slice saved work, and the next two save none.
        cloud.happen("preempt")
        until(lambda created=created: len(cloud.starts) == 2 * created)
    cloud.happen("preempt")
    status, output = ended(launcher)
    assert status == 1 and "preempted 2 times in a row before anything new was saved" in output
    assert cloud.events.count("create") == 3 and not cloud.has_slice


def test_a_slice_that_a_user_deletes_is_not_rented_again(cloud):
    launcher = cloud.start_busy("--spot")
    cloud.happen("user-delete")
    until(lambda: launcher.poll() is not None or cloud.events.count("create") > 1)
    assert cloud.events == ["create", "user-delete"] and "its slice was deleted" in ended(launcher)[1]


@pytest.mark.parametrize("event", ["reboot", pytest.param("wipe", marks=pytest.mark.slow)])
def test_after_maintenance_the_run_starts_again(cloud, event):
    """With its disk, a host needs no launcher for that."""
    launcher = cloud.start_busy()
    if event == "reboot":
        launcher.kill()
    cloud.happen(event)
    until(lambda: len(cloud.starts) == 4)
    cloud.unset("busy")
    until(lambda: not cloud.has_slice)
    assert (cloud.outcome == "finished" or ended(launcher)[0] == 0) and cloud.events == ["create", event]


def test_ctrl_c_before_the_run_starts_withdraws_the_request(cloud):
    cloud.set("states", "WAITING_FOR_RESOURCES")
    launcher = cloud.start()
    until(lambda: "WAITING_FOR_RESOURCES" in launcher.output())
    launcher.send_signal(signal.SIGINT)
    assert ended(launcher)[0] == 75 and not cloud.has_slice


def test_after_ctrl_c_the_run_goes_on_and_the_slice_deletes_itself(cloud):
    launcher = cloud.start_busy()
    launcher.send_signal(signal.SIGINT)
    assert "goes on" in ended(launcher)[1] and cloud.has_slice
    cloud.unset("busy")
    until(lambda: not cloud.has_slice)
    assert cloud.outcome == "finished" and "laptop" not in {call["from"] for call in cloud.calls("delete")}


def test_a_second_launcher_watches_the_same_run_and_starts_nothing(cloud):
    cloud.start_busy().kill()
    probes, second = len(cloud.calls("cat")), cloud.start()
    until(lambda: len(cloud.calls("cat")) > probes + 2)
    cloud.unset("busy")
    assert ended(second)[0] == 0 and len(cloud.starts) == 2 and cloud.events == ["create"]


def test_at_the_deadline_even_a_kept_slice_deletes_itself(cloud):
    cloud.set("busy")
    launcher = cloud.start("--keep", f"--deadline_hours={4 / 3600}")
    until(lambda: "ACTIVE" in launcher.output())
    launcher.kill()
    until(lambda: not cloud.has_slice)
    assert cloud.outcome == "stopped at the deadline"


def test_a_slice_that_arrives_after_the_launcher_was_killed_deletes_itself(cloud):
    cloud.set("states", "WAITING_FOR_RESOURCES ACTIVE")
    launcher = cloud.start("--idle_minutes=0.02", "--poll_seconds=2")
    until(lambda: "WAITING_FOR_RESOURCES" in launcher.output())
    launcher.kill()
    cloud.gcloud("queued-resources", "describe")
    until(lambda: not cloud.has_slice)
    assert cloud.outcome == "deleted, because no run was alive"


@pytest.mark.slow
def test_a_kept_slice_takes_another_command_and_stays_until_it_is_deleted(cloud):
    assert cloud.run("--keep")[0] == 0 and cloud.has_slice
    cloud.set("status", "2")
    assert cloud.run("eval", "--keep")[0] == 1 and as_the_hosts_read_them(cloud)[0] == "eval"
    assert cloud.run("delete", "--tag=another")[0] == 2 and cloud.has_slice
    assert cloud.run("delete")[0] == 0 and not cloud.has_slice and cloud.events == ["create"]


def test_an_attached_slice_is_checked_used_and_never_deleted(cloud):
    status, output = cloud.run("check", "--attach=mine")
    assert status == 0 and "working on host 0" in output and "working on host 1" in output
    assert as_the_hosts_read_them(cloud)[0] == "check"
    cloud.set("status", "2")
    assert cloud.run("--attach=mine")[0] == 1 and cloud.run("delete", "--attach=mine")[0] == 2
    assert not cloud.calls("create") + cloud.calls("delete")


def test_the_gke_recipe_restarts_a_run_that_was_stopped_and_uploads_no_environment():
    (recipe,) = re.findall(r"xpk workload create.*?\n\n", (ROOT / "docs/accelerators.md").read_text(), re.DOTALL)
    assert all(part in recipe for part in ("--restart-on-exit-codes=75", "G_ZERO_OUTAGE_STATUS=75", "exec gzero"))
    assert {".venv", "runs"} <= set((ROOT / ".dockerignore").read_text().split())
