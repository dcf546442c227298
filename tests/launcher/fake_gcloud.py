"""A stand-in for gcloud, whose cloud is the folder $FAKE_CLOUD. Hosts are folders, and their scripts really run.

The file `states` lists what a new request goes through before it is active. `preempt` suspends an active one.
"""

import fcntl
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

CLOUD = Path(os.environ["FAKE_CLOUD"])
REQUEST, WORKERS = CLOUD / "request.json", range(2)
# What the real commands take, besides --project and --quiet.
FLAGS = {
    "queued-resources create": "zone node-id accelerator-type runtime-version metadata-from-file labels scopes "
    "valid-until-duration service-account spot reserved reservation",
    "queued-resources describe": "zone format",
    "queued-resources delete": "zone force async",
    "tpu-vm describe": "zone format",
    "tpu-vm ssh": "zone worker command",
    "tpu-vm scp": "zone worker",
    **dict.fromkeys(("storage cp", "storage cat", "storage rm"), ""),
}


def fail(message):
    sys.exit(f"ERROR: (gcloud) {message}")


def on_host(worker):
    (home := CLOUD / f"host_{worker}").mkdir(exist_ok=True)
    return {"cwd": home, "env": os.environ | {"HOME": str(home), "FAKE_HOST": str(worker)}}


def power_off():
    """Ends every process of this cloud's hosts, but for this one."""
    for process in Path("/proc").glob("[0-9]*"):
        try:
            variables = (process / "environ").read_bytes()
            if (
                b"FAKE_HOST=" in variables
                and f"FAKE_CLOUD={CLOUD}\0".encode() in variables
                and int(process.name) != os.getpid()
            ):
                os.kill(int(process.name), signal.SIGKILL)
        except OSError:
            pass
    for worker in WORKERS:
        shutil.rmtree(CLOUD / f"host_{worker}", ignore_errors=True)


def describe():
    request = json.loads(REQUEST.read_text()) if REQUEST.exists() else fail("NOT_FOUND: no such resource")
    if request["states"]:
        request["state"] = {"state": request["states"].pop(0)}
        for worker in WORKERS if request["state"]["state"] == "ACTIVE" else ():
            quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
            subprocess.Popen(["bash", CLOUD / "startup.sh"], start_new_session=True, **quiet, **on_host(worker))
    elif (CLOUD / "preempt").exists():
        (CLOUD / "preempt").unlink()
        request["state"] = {"state": "SUSPENDED"}
        power_off()
    REQUEST.write_text(json.dumps(request))
    print(json.dumps(request))


def change_cloud(command, names, flags):
    if command == "queued-resources create":
        if REQUEST.exists():
            fail("ALREADY_EXISTS")
        shutil.copy(flags["metadata-from-file"].removeprefix("startup-script="), CLOUD / "startup.sh")
        states = (CLOUD / "states").read_text().split() if (CLOUD / "states").exists() else ["ACTIVE"]
        node = {"labels": dict([flags["labels"].split("=")])}
        REQUEST.write_text(json.dumps({"states": states, "tpu": {"nodeSpec": [{"node": node}]}}))
    elif command == "queued-resources describe":
        describe()
    elif command == "queued-resources delete":
        REQUEST.unlink() if REQUEST.exists() else fail("NOT_FOUND: no such resource")
        power_off()
    elif command == "tpu-vm describe":
        print('{"state": "READY"}') if REQUEST.exists() or names == ["mine"] else fail("NOT_FOUND: no such node")
    else:
        if not names[-1].startswith("gs://bucket/"):
            fail("HTTPError 403: no access")
        target = CLOUD / names[-1].removeprefix("gs://")
        if command == "storage cp":
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(names[0], target)
        for path in list(target.parent.glob(target.name)) or fail("The following URLs matched no objects or files"):
            print(path.read_text(), end="") if command == "storage cat" else command == "storage rm" and path.unlink()


def main(arguments):
    with (CLOUD / "calls.jsonl").open("a") as log:
        log.write(json.dumps({"from": os.environ.get("FAKE_HOST", "laptop"), "arguments": arguments}) + "\n")
    words = [word for word in arguments if not word.startswith("--") and word not in ("alpha", "compute", "tpus")]
    command, names = " ".join(words[:2]), words[2:]
    flags = dict(word[2:].partition("=")[::2] for word in arguments if word.startswith("--"))
    if unknown := flags.keys() - {*FLAGS[command].split(), "project", "quiet"}:
        fail(f"unrecognized arguments: {unknown}")
    if command not in ("tpu-vm ssh", "tpu-vm scp"):
        with (CLOUD / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            return change_cloud(command, names, flags)
    if not REQUEST.exists() and "mine" not in "".join(names[-1:]).split(":"):
        fail("NOT_FOUND: no such node")
    workers = WORKERS if flags["worker"] == "all" else [int(flags["worker"])]
    if command == "tpu-vm scp":
        for worker in workers:
            shutil.copy(names[0], on_host(worker)["cwd"])
        return None
    return max(subprocess.run(["bash", "-c", flags["command"]], **on_host(worker)).returncode for worker in workers)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
