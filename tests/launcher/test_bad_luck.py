"""Seeded random sequences of what can happen to a slice and to the laptop that watches it."""

import os
import random
import re
import signal
import time

import pytest

from tests.launcher.cloud import ended, until

pytestmark = pytest.mark.integration

EVENTS = [
    "preempt",
    "preempt",
    "reboot",
    "wipe",
    "outage",
    "offline",
    "closed laptop",
    "ctrl-c",
    "user-delete",
    "delete",
]
CAUSES = {
    "its slice was deleted": {"user-delete", "delete"},
    "its slice was preempted": {"preempt"},
    "a host was reset": {"reboot", "wipe"},
    "no run was alive": {"wipe", "ctrl-c", "closed laptop"},
    "Stopped.": {"ctrl-c"},
}


def befall(event, cloud, launcher, rng):
    if event in ("outage", "offline"):
        cloud.set(event)
        time.sleep(rng.uniform(0.2, 1.2))
        cloud.unset(event)
    elif event == "closed laptop":
        launcher.send_signal(signal.SIGSTOP)  # Not its children: one may hold the fake cloud's lock.
        meanwhile = rng.choice(["preempt", "reboot", "user-delete", "look"])
        cloud.happen(meanwhile)
        time.sleep(rng.uniform(0.2, 1.2))
        launcher.send_signal(signal.SIGCONT)
    elif event == "ctrl-c":
        os.killpg(launcher.pid, signal.SIGINT)
        ended(launcher)
    elif event == "delete":
        assert cloud.run("delete")[0] == 0
        with (cloud.folder / "events").open("a") as events:
            events.write("delete\n")
    else:
        cloud.happen(event)


@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=() if seed in (3, 4) else pytest.mark.slow) for seed in range(20)]
)
def test_no_slice_is_left_none_follows_a_deletion_and_the_cause_is_named(cloud, seed):
    rng, happened = random.Random(seed), set()
    cloud.set("busy")
    cloud.set("states", "WAITING_FOR_RESOURCES PROVISIONING ACTIVE")
    launcher = cloud.start("--spot", "--max_relaunches=2", "--idle_minutes=0.15")
    until(lambda: cloud.events)
    for event in rng.choices(EVENTS, k=4):
        if rng.random() < 0.7:  # Otherwise it may strike while the slice is being made or set up.
            until(lambda: launcher.poll() is not None or (cloud.state == "ACTIVE" and cloud.starts))
        time.sleep(rng.uniform(0, 0.8))
        if launcher.poll() is not None:
            break
        print(event)
        befall(event, cloud, launcher, rng)
        happened.add(event)
    cloud.unset("busy")

    status, output = ended(launcher)
    until(lambda: cloud.state in ("gone", "SUSPENDED"))
    # With no launcher left, a preempted request stays. It has no chips, and so costs nothing.
    assert cloud.state == "gone" or "ctrl-c" in happened
    history = " ".join(cloud.events)
    assert not re.search(r"delete.* create", history) and history.count("create") <= 1 + history.count("preempt")
    named = [causes for words, causes in CAUSES.items() if words in output.replace("The slice was", "")]
    assert ": finished" in output if status == 0 else named and all(each & {*happened, *cloud.events} for each in named)
