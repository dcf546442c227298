"""The launcher's actions. Each returns the exit status."""

import contextlib
import time
from pathlib import Path

from gzero_jax.errors import UserError
from gzero_jax.io.progress import counted, say, show
from launch_tpu import access, bundle, preflight
from launch_tpu.gcloud import Failed, Gcloud
from launch_tpu.options import Options
from launch_tpu.state import SliceState
from launch_tpu.watcher import COMMAND_LABEL, DEADLINE_LABEL, FINISHED, RUN_LABEL, Watcher

_LOG_LINES = 200


class Launch:
    def __init__(self, options: Options, scratch: Path) -> None:
        self._options = options
        self._scratch = scratch
        self._gcloud = Gcloud(options)

    def up(self) -> int:
        options, launch = self._options, self._options.launch
        bundle.portable(options.config)
        if options.config.cost.accelerator or not launch.attach:
            size = options.slice
            say(f"`{options.command}` on {size.name}: {size.chips} chips on {counted(size.hosts, 'host')}")
        self._check_access()
        state = self._attached_node() if launch.attach else self._own_request()
        is_new = state.is_over and not launch.attach
        start_anew = not is_new and self._is_free(state)
        if is_new or start_anew:
            self._check_before_paying(is_new)

        deadline = time.time() + 3600 * launch.deadline_hours
        deadline = deadline if is_new else float(state.labels.get(DEADLINE_LABEL, deadline))
        watcher = Watcher(options, self._gcloud, self._scratch, deadline)
        watcher.hosts.bundle  # noqa: B018  (a file that cannot be packed has to show before anything is rented)
        watcher.is_unattended = not (state.is_over or state.is_active or launch.attach)
        try:
            if is_new and state.exists:
                watcher.delete()
            if is_new or start_anew:
                watcher.forget_outcome()
            if is_new:
                watcher.create()
            outcome = self._rehearse(watcher) if launch.dry_run else watcher.watch(start_anew)
        except BaseException as error:
            # A slice that could not be set up is kept if the user asked for that, to look into it.
            is_kept = launch.keep and isinstance(error, UserError) and self._gcloud.state().is_active
            if watcher.is_unattended and not is_kept:
                watcher.delete()
            elif not launch.dry_run:
                say(f"Anything that runs on {options.node} goes on. The same command watches it again.")
            raise
        if not launch.dry_run:
            say(f"`{options.command}` in {options.run_folder}: {outcome}")
            say(f"The hosts leave their logs in {options.log_folder}")
        if not launch.attach and not (launch.keep and time.time() < deadline and not self._gcloud.state().is_over):
            watcher.delete()
        return 0 if outcome == FINISHED else 1

    def status(self) -> int:
        options = self._options
        state, outcome = self._gcloud.state(), self._watcher().recorded_outcome()
        if not options.launch.dry_run:
            about = f" ({state.why_it_is_over()})" if state.error or state.was_preempted else ""
            show(f"slice {options.node}: {state.name}{about}\nrun {options.run_folder}: {outcome or 'not ended'}")
        return 0

    def logs(self) -> int:
        worker = self._options.launch.worker
        try:
            text = self._watcher().hosts.log(worker, _LOG_LINES)
        except Failed:
            kept = self._gcloud.read(f"{self._options.log_folder}/*-{worker}.log")
            if kept is None:
                raise
            text = "".join(kept.splitlines(keepends=True)[-_LOG_LINES:])
        show(text.removesuffix("\n"))
        return 0

    def delete(self) -> int:
        if self._options.launch.attach:
            raise UserError("The launcher never deletes a slice that it attached to.")
        self._own_request()
        watcher = self._watcher()
        with contextlib.suppress(Failed):  # It tells a launcher that is replacing a preempted slice to stop.
            if not watcher.recorded_outcome():
                watcher.record_outcome("not finished: its slice was deleted with the action `delete`")
        watcher.delete()
        return 0

    def check(self) -> int:
        self._check_access()
        self._attached_node()
        hosts = self._watcher().hosts
        hosts.install()
        show(hosts.check().removesuffix("\n"))
        return 0

    def _watcher(self) -> Watcher:
        """For the actions that start no run."""
        return Watcher(self._options, self._gcloud, self._scratch, deadline=0)

    def _is_free(self, state: SliceState) -> bool:
        """Whether a slice that outlives its runs has none now. It refuses any slice that has another command."""
        options = self._options
        if options.launch.attach or options.launch.keep:
            command = self._watcher().hosts.state()[0] if state.is_active else ""
        else:
            command = state.labels.get(COMMAND_LABEL, options.command)
        if command not in ("", options.command):
            raise UserError(f"{options.node} is busy with `{command}`. Wait for that, or use another slice.")
        return not command

    def _check_access(self) -> None:
        access.check_login(self._gcloud)
        self._gcloud.uses_ssh_agent = self._options.launch.dry_run or access.needs_ssh_agent()

    def _check_before_paying(self, is_new: bool) -> None:
        options = self._options
        access.check_bucket(options, self._gcloud, self._scratch)
        if is_new:
            access.check_project(options, self._gcloud)
        preflight.check_command(options)
        if is_new:
            say(f"The slice is deleted after {options.launch.deadline_hours:g} hours at the latest (--deadline_hours).")

    def _rehearse(self, watcher: Watcher) -> str:
        """The commands of a run in which nothing goes wrong."""
        watcher.hosts.state()
        watcher.hosts.install()
        watcher.hosts.start()
        watcher.recorded_outcome()
        return FINISHED

    def _own_request(self) -> SliceState:
        state = self._gcloud.state()
        if state.exists and state.labels.get(RUN_LABEL) != self._options.run_id:
            raise UserError(f"{self._options.node} was not made for this run. Use --attach, or another --name.")
        return state

    def _attached_node(self) -> SliceState:
        state, launch = self._gcloud.state(), self._options.launch
        if not state.is_active and not launch.dry_run:
            raise UserError(f"--attach: {launch.attach} in {launch.zone} is {state.name}, not READY.")
        return state
