"""Every gcloud command that the launcher runs. None goes through a local shell."""

import json
import shlex
import shutil
import subprocess
from pathlib import Path
from typing import Any

from gzero_jax.errors import UserError
from launch_tpu.options import Options

RUN_LABEL = "gzero-run"
_ABSENT = ("NOT_FOUND", "not found", "matched no objects")


class Failed(UserError):
    pass


class Gcloud:
    def __init__(self, options: Options) -> None:
        if not options.dry_run and not shutil.which("gcloud"):
            raise UserError("gcloud is not on the path. Install the Google Cloud CLI, then run `gcloud auth login`.")
        self._options = options
        self._project = [f"--project={options.project}"] if options.project else []
        self._place = [f"--zone={options.zone}", *self._project]

    def create(self, startup_script: Path, valid_seconds: int) -> None:
        options = self._options
        flags = {
            "node-id": options.node,
            "accelerator-type": options.slice.name,
            "runtime-version": options.runtime_version or options.slice.chip.runtime,
            "metadata-from-file": f"startup-script={startup_script}",
            "labels": f"{RUN_LABEL}={options.run_id}",
            "scopes": "https://www.googleapis.com/auth/cloud-platform",
            "valid-until-duration": f"{valid_seconds}s",
            "service-account": options.service_account,
            "reservation": options.reservation,
        }
        words = [f"--{name}={value}" for name, value in flags.items() if value] + ["--spot"] * options.spot
        # Only the alpha command takes a reservation by name.
        track, reserved = (["alpha"], ["--reserved"]) if options.reservation else ([], [])
        self._run(
            *track, "compute", "tpus", "queued-resources", "create", options.node, *self._place, *words, *reserved
        )

    def request(self) -> dict[str, Any] | None:
        """The queued resource, or None if there is none."""
        return self._describe("queued-resources")

    def node(self) -> dict[str, Any] | None:
        return self._describe("tpu-vm")

    def delete(self) -> None:
        assert not self._options.attach
        self._unless_absent(
            "compute", "tpus", "queued-resources", "delete", self._options.node, *self._place, "--force"
        )

    def ssh(self, command: str, worker: int | str = "all") -> str:
        node = self._options.node
        return self._run(
            "compute", "tpus", "tpu-vm", "ssh", node, *self._place, f"--worker={worker}", f"--command={command}"
        )

    def copy_to_hosts(self, file: Path) -> None:
        self._run("compute", "tpus", "tpu-vm", "scp", str(file), f"{self._options.node}:", *self._place, "--worker=all")

    def upload(self, file: Path, url: str) -> None:
        self._run("storage", "cp", str(file), url, *self._project)

    def read(self, url: str) -> str | None:
        return self._unless_absent("storage", "cat", url, *self._project)

    def remove(self, url: str) -> None:
        self._unless_absent("storage", "rm", url, *self._project)

    def _describe(self, kind: str) -> dict[str, Any] | None:
        text = self._unless_absent(
            "compute", "tpus", kind, "describe", self._options.node, *self._place, "--format=json"
        )
        return json.loads(text) if text else None

    def _unless_absent(self, *words: str) -> str | None:
        try:
            return self._run(*words)
        except Failed as error:
            if any(sign in str(error) for sign in _ABSENT):
                return None
            raise

    def _run(self, *words: str) -> str:
        command = ["gcloud", *words, "--quiet"]
        if self._options.dry_run:
            print(shlex.join(command))
            return ""
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", check=False)
        if done.returncode:
            name = " ".join(word for word in words[:5] if word.replace("-", "").isalpha())
            raise Failed(f"`gcloud {name}` failed:\n{(done.stdout + done.stderr).strip()[-2000:]}")
        return done.stdout
