"""Several processes on this machine's loopback address, each with two CPU devices and its own working folder."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.commands.cli import Outcome


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def on_hosts(count, *arguments, faults=None, own_flags=None, env=None):
    """Each host's outcome, and the seconds from the first exit to the last. `faults` are by host."""
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "2", "PYTHONPATH": str(Path(__file__).parents[2])} | (env or {})
    meeting = [f"--coordinator_address=127.0.0.1:{free_port()}", f"--num_processes={count}"]
    with tempfile.TemporaryDirectory() as scratch:
        folders, processes = [Path(scratch, str(host)) for host in range(count)], []
        try:
            for host, folder in enumerate(folders):
                folder.mkdir()
                command = [sys.executable, "-m", "tests.faulty", (faults or {}).get(host, "")]
                command += [*map(str, arguments), *meeting, f"--process_id={host}", *(own_flags or {}).get(host, ())]
                with (folder / "out").open("w") as out, (folder / "err").open("w") as err:
                    processes.append(subprocess.Popen(command, cwd=folder, env=environment, stdout=out, stderr=err))
            deadline = time.monotonic() + 900
            while all(process.poll() is None for process in processes) and time.monotonic() < deadline:
                time.sleep(0.1)
            first_exit = time.monotonic()
            for process in processes:
                process.wait(120)
            seconds = time.monotonic() - first_exit
        finally:
            for process in processes:
                process.kill()
        read = ([(folder / name).read_text() for name in ("out", "err")] for folder in folders)
        return [Outcome(process.returncode, *texts) for process, texts in zip(processes, read, strict=True)], seconds


def statuses(outcomes):
    """Prints the logs too, which pytest shows if the test fails."""
    print(*(f"--- host {host}\n{outcome.err[-3000:]}" for host, outcome in enumerate(outcomes)), sep="\n")
    return [outcome.status for outcome in outcomes]
