"""The lock that admits one command at a time to a folder. It is free again once its holder has died."""

import contextlib
import errno
import os
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil
import tenacity

from gzero_jax.errors import UserError
from gzero_jax.io.files import exists, in_bucket, read_object, remove, write_json
from gzero_jax.io.hosts import Hosts
from gzero_jax.io.progress import say
from gzero_jax.io.shared_path import SharedPath

HEARTBEAT_SECONDS = 10.0
LEASE = "lease.json"
_MISSED_BEATS = 3


@contextlib.contextmanager
def lock_folder(folder: SharedPath, flag_name: str = "--tag") -> Iterator[None]:
    """Holds the folder that a flag names, or refuses. It also checks that all hosts see the same folder."""
    hosts = folder.hosts
    with contextlib.ExitStack() as stack:
        if hosts.is_main and (in_bucket(folder.path) or not _flock(folder.path, flag_name, stack)):
            stack.enter_context(_heartbeat(folder.path / LEASE, flag_name, hosts))
        folder.check_shared("--storage_path", "gs://bucket/runs")
        yield


def _flock(folder: Path, flag_name: str, stack: contextlib.ExitStack) -> bool:
    """Takes a lock that the kernel frees when this process ends. Returns False if the file system has none."""
    import fcntl  # Windows lacks it, and can still sample and score with NumPy.

    try:
        folder.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(folder, os.O_RDONLY)
        stack.callback(os.close, descriptor)
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno == errno.EWOULDBLOCK:
            raise _taken(folder, flag_name, "another process") from None
        return False
    return True


@contextlib.contextmanager
def _heartbeat(path: Path, flag_name: str, hosts: Hosts) -> Iterator[None]:
    """Holds a lease: a file that its holder keeps rewriting. Others wait for a change, and compare no clocks."""
    own = {"id": uuid.uuid4().hex, "host": socket.gethostname(), "pid": os.getpid()}

    def read() -> dict[str, Any]:
        return read_object(path) if exists(path) else {}

    def refuse(holder: dict[str, Any]) -> UserError:
        return _taken(path.parent, flag_name, f"process {holder.get('pid')} on {holder.get('host')}")

    seen = read()
    if seen and (seen.get("host") != own["host"] or psutil.pid_exists(seen["pid"])):
        say(f"Waiting up to {_MISSED_BEATS * HEARTBEAT_SECONDS:.0f} s to see if {seen.get('host')} still runs this.")
        watching = tenacity.Retrying(
            retry=tenacity.retry_if_result(lambda now: now == seen),
            wait=tenacity.wait_fixed(HEARTBEAT_SECONDS / 10),
            stop=tenacity.stop_after_delay(_MISSED_BEATS * HEARTBEAT_SECONDS),
            retry_error_callback=lambda _: {},  # Its holder has died.
        )
        if holder := watching(read):
            raise refuse(holder)
    write_json(path, own)
    time.sleep(HEARTBEAT_SECONDS / 10)  # Of two that start together, the one that wrote last goes on.
    now = read()
    if now != own:
        raise refuse(now)

    def beat() -> None:
        while not released.wait(HEARTBEAT_SECONDS):
            with contextlib.suppress(UserError):
                if read().get("id", own["id"]) != own["id"]:
                    say(f"Another process has taken over {path.parent}.")
                    hosts.stop_requested = True
                    return
                write_json(path, own | {"beat": time.time()})

    released = threading.Event()
    beating = threading.Thread(target=beat, daemon=True)
    beating.start()
    try:
        yield
    finally:
        released.set()
        beating.join()
        with contextlib.suppress(UserError):
            if read().get("id") == own["id"]:
                remove(path)


def _taken(folder: Path, flag_name: str, holder: str) -> UserError:
    return UserError(f"{folder} is in use by {holder}. Wait for it to end, stop it, or choose another {flag_name}.")
