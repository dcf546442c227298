"""A slice's life. The hosts end it by themselves; the launcher only adds what they cannot do, such as creating it."""

import contextlib
import time
from pathlib import Path
from typing import Any

from gzero_jax.commands import dispatch
from gzero_jax.errors import UserError
from gzero_jax.io.progress import say
from launch_tpu import bundle
from launch_tpu.gcloud import RUN_LABEL, Failed, Gcloud
from launch_tpu.options import Options

_FOLDER = "gzero-jax"
_BUNDLE = "gzero-bundle.tar.gz"
_PREEMPTED = ("SUSPENDING", "SUSPENDED")
_INSTALL_TRIES = 3
_LOG_LINES = 200


class Launch:
    def __init__(self, options: Options, scratch: Path) -> None:
        self._options = options
        self._scratch = scratch
        self._gcloud = Gcloud(options)
        self._deadline = time.time() + 3600 * options.deadline_hours
        self._outcome = f"{options.log_folder}/outcome"
        self._guarded_by_us = False
        """Whether a slice of ours may exist, with no run on it that would delete it."""

    def up(self) -> int:
        options, gcloud = self._options, self._gcloud
        self._check_before_paying()
        try:
            if options.attach:
                self._require_node()
            elif self._own_request() is None:
                self._create()
            if options.dry_run:
                self._start()
                gcloud.read(self._outcome)
                outcome = "finished"
            else:
                outcome = self._watch()
        except BaseException:
            if self._guarded_by_us:
                self._delete()
            elif not options.dry_run:
                say(f"Anything that runs on {options.node} goes on. The same command watches it again.")
            raise
        if not options.attach and not (options.keep and time.time() < self._deadline):
            self._delete()
        if not options.dry_run:
            say(f"The run in {options.run_folder}: {outcome}. Logs of a run that ended are in {options.log_folder}")
        return 0 if outcome == "finished" else 1

    def status(self) -> int:
        options = self._options
        found = self._gcloud.node() if options.attach else self._gcloud.request()
        outcome = self._gcloud.read(self._outcome)
        if not options.dry_run:
            print(
                f"slice {options.node}: {_state(found)}\nrun {options.run_folder}: {(outcome or 'not ended').strip()}"
            )
        return 0

    def logs(self) -> int:
        try:
            text = self._gcloud.ssh(f"tail --lines={_LOG_LINES} {_FOLDER}/run.log", self._options.worker)
        except Failed:
            kept = self._gcloud.read(f"{self._options.log_folder}/*-{self._options.worker}.log")
            if kept is None:
                raise
            text = "".join(kept.splitlines(keepends=True)[-_LOG_LINES:])
        print(text, end="")
        return 0

    def delete(self) -> int:
        if self._options.attach:
            raise UserError("The launcher never deletes a slice that it attached to.")
        self._own_request()
        self._delete()
        return 0

    def check(self) -> int:
        self._require_node()
        self._install()
        print(self._gcloud.ssh(_on_host("check")), end="")
        return 0

    def _delete(self) -> None:
        options = self._options
        say(f"Deleting {options.node}")
        for tries_left in reversed(range(10)):
            try:
                self._gcloud.delete()
                break
            except Failed as error:  # As while it is still being provisioned.
                if not tries_left:
                    raise UserError(f"{options.node} MAY STILL COST MONEY. Run the action `delete`. {error}") from None
                time.sleep(options.poll_seconds)

    def _check_before_paying(self) -> None:
        options = self._options
        bundle.portable(options.config)
        if options.config.plan.accelerator or not options.attach:
            say(f"{options.slice.name}: {options.slice.chips} chips on {options.slice.hosts} host(s)")
        probe = self._scratch / "probe"
        probe.write_text("probe")
        try:
            self._gcloud.upload(probe, f"{options.log_folder}/probe")
            self._gcloud.remove(f"{options.log_folder}/probe")
        except Failed as error:
            raise UserError(f"Cannot write to {options.config.storage.storage_path}. {error}") from None
        if options.config.plan.accelerator and not (options.skip_plan or options.dry_run):
            plan = dispatch("plan", options.config)
            say(plan.text)
            if plan.status:
                raise UserError("The run does not fit, so nothing was created. --skip_plan overrides this.")

    def _own_request(self) -> dict[str, Any] | None:
        request = self._gcloud.request()
        specs = (request or {}).get("tpu", {}).get("nodeSpec", ())
        if request and self._options.run_id not in (s.get("node", {}).get("labels", {}).get(RUN_LABEL) for s in specs):
            raise UserError(f"{self._options.node} was not made for this run. Use --attach, or another --name.")
        return request

    def _require_node(self) -> None:
        state = _state(self._gcloud.node())
        if state != "READY" and not self._options.dry_run:
            raise UserError(f"--attach: {self._options.node} in {self._options.zone} is {state}, not READY.")

    def _create(self) -> None:
        script = self._scratch / "startup.sh"
        script.write_text(bundle.startup_script(self._options, self._deadline))
        self._gcloud.remove(self._outcome)
        self._guarded_by_us = True
        self._gcloud.create(script, max(1, int(self._deadline - time.time())))

    def _watch(self) -> str:
        options = self._options
        started = False
        shown = ""
        while options.attach or time.time() < self._deadline + 4 * options.poll_seconds:
            try:
                state = _state(self._gcloud.node() if options.attach else self._gcloud.request())
                # Read after the state: a slice that deletes itself reports first.
                outcome = self._gcloud.read(self._outcome) if started else None
            except Failed as error:  # A laptop's network comes and goes.
                say(str(error))
                time.sleep(options.poll_seconds)
                continue
            if outcome:
                return outcome.strip()
            if state != shown:
                say(f"{options.node}: {state}")
                shown = state
            if state in ("ACTIVE", "READY") and not started:
                started = self._start()
            elif state in _PREEMPTED and not options.attach:
                say("The slice was preempted. Creating it again; the run goes on from what it saved.")
                self._delete()
                self._create()
                started = False
            elif state in ("absent", "FAILED", "PREEMPTED", "TERMINATED", "STOPPED"):
                return f"not finished, and its slice is {state}"
            time.sleep(options.poll_seconds)
        return "stopped at the deadline"

    def _start(self) -> bool:
        """Installs and starts the run. Returns False if the slice was preempted meanwhile."""
        options = self._options
        with contextlib.suppress(Failed):
            self._gcloud.ssh(_on_host("is_running"))
            if not options.dry_run:
                self._guarded_by_us = False
                return True
        for tries_left in reversed(range(_INSTALL_TRIES)):  # A new host takes a while to accept SSH.
            try:
                self._install()
                self._gcloud.remove(self._outcome)
                self._gcloud.ssh(_on_host("start"))
                break
            except Failed:
                if not options.attach and _state(self._gcloud.request()) in _PREEMPTED:
                    return False
                if not tries_left:
                    self._guarded_by_us = not (options.attach or options.keep)
                    raise
                time.sleep(options.poll_seconds)
        self._guarded_by_us = False
        if not options.dry_run:
            say("The run has started, and needs this terminal only to come back after a preemption.")
        return True

    def _install(self) -> None:
        path = self._scratch / _BUNDLE
        bundle.write_bundle(self._options, self._deadline, path)
        self._gcloud.copy_to_hosts(path)
        unpack = f"mkdir -p -m 700 {_FOLDER} && tar -xzf {_BUNDLE} -C {_FOLDER} && rm {_BUNDLE}"
        self._gcloud.ssh(f"{unpack} && {_on_host('install')}")


def _on_host(function: str) -> str:
    return f"cd {_FOLDER} && bash host.sh {function}"


def _state(described: dict[str, Any] | None) -> str:
    """The state of a queued resource, or of a TPU VM."""
    state = (described or {"state": "absent"}).get("state", {})
    return state if isinstance(state, str) else state.get("state", "unknown")
