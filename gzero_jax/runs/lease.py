"""One command at a time in a folder. A holder that has died holds nothing."""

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

from gzero_jax.errors import UserError
from gzero_jax.files import exists, in_bucket, read_object, remove, write_json, write_text
from gzero_jax.hosts import Hosts
from gzero_jax.progress import say

HEARTBEAT_SECONDS = 10.0
_MISSED_BEATS = 3


@contextlib.contextmanager
def lease(folder: Path, hosts: Hosts) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if hosts.leads and (in_bucket(folder) or not _lock(folder, stack)):
            stack.enter_context(_heartbeat(folder / "lease.json", hosts))
        if hosts.count > 1:
            _check_shared(folder, hosts)
        yield


def _lock(folder: Path, stack: contextlib.ExitStack) -> bool:
    """The kernel frees this lock when its process ends. False on a file system that has no such locks."""
    import fcntl  # Windows lacks it, and can still sample and score with NumPy.

    try:
        folder.mkdir(parents=True, exist_ok=True)
        stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno == errno.EWOULDBLOCK:
            raise _taken(folder, "another process") from None
        return False
    return True


@contextlib.contextmanager
def _heartbeat(path: Path, hosts: Hosts) -> Iterator[None]:
    """A file that its holder keeps rewriting. Others watch it for a change, so no two clocks are compared."""
    own = {"id": uuid.uuid4().hex, "host": socket.gethostname(), "pid": os.getpid()}

    def read() -> dict[str, Any]:
        return read_object(path) if exists(path) else {}

    def refuse(holder: dict[str, Any]) -> UserError:
        return _taken(path.parent, f"process {holder.get('pid')} on {holder.get('host')}")

    if (seen := read()) and (seen.get("host") != own["host"] or _is_alive(seen["pid"])):
        say(f"Waiting up to {_MISSED_BEATS * HEARTBEAT_SECONDS:.0f} s to see if {seen.get('host')} still runs this.")
        for _ in range(10 * _MISSED_BEATS):
            time.sleep(HEARTBEAT_SECONDS / 10)
            if not (now := read()):
                break
            if now != seen:
                raise refuse(now)
    write_json(path, own)
    time.sleep(HEARTBEAT_SECONDS / 10)  # Of two that start together, the one that wrote last goes on.
    if (now := read()) != own:
        raise refuse(now)

    def beat() -> None:
        while not released.wait(HEARTBEAT_SECONDS):
            with contextlib.suppress(UserError):
                if read().get("id", own["id"]) != own["id"]:
                    say(f"Another process has taken over {path.parent}.")
                    hosts.stopping = True
                    return
                write_json(path, own | {"beat": time.time()})

    released, beating = threading.Event(), threading.Thread(target=beat, daemon=True)
    beating.start()
    try:
        yield
    finally:
        released.set()
        beating.join()
        with contextlib.suppress(UserError):
            if read().get("id") == own["id"]:
                remove(path)


def _is_alive(pid: int) -> bool:
    with contextlib.suppress(PermissionError):
        try:
            os.kill(pid, 0)
        except ProcessLookupError:
            return False
    return True


def _check_shared(folder: Path, hosts: Hosts) -> None:
    probe = folder / f".{hosts.gather(uuid.uuid4().hex)[0]}.probe"
    hosts.write(write_text, probe, "probe")
    seen = hosts.gather(hosts.read(exists, probe))
    hosts.write(remove, probe)
    if not all(seen):
        raise UserError(
            f"Host {seen.index(False)} does not see what host 0 writes to {folder}. "
            "Give a --storage_path that all hosts share, such as gs://bucket/runs."
        )


def _taken(folder: Path, holder: str) -> UserError:
    return UserError(f"{folder} is in use by {holder}. Wait for it to end, stop it, or choose another --tag.")
