"""Checksums of whole files. That of a large file can be remembered, by the file's size and times."""

import base64
import contextlib
import hashlib
import time
from collections.abc import Callable
from pathlib import Path
from typing import IO

import fsspec
import google_crc32c

from gzero_jax.errors import UserError
from gzero_jax.io.digest import digest
from gzero_jax.io.files import as_path, in_bucket, read_object, reading_bytes, write_json

_REMEMBERED_IN = "~/.cache/gzero-jax/checksums"
_SMALLEST_REMEMBERED = 1 << 26
_CHUNK_BYTES = 1 << 24
# The coarsest clock of a file system. Within one tick of it, a file can change again and keep its times.
_TICK_SECONDS = 2


def crc32c(path: Path) -> str:
    """Cloud Storage keeps this checksum of each object, so no host has to read all of a bucket's weights for it."""
    if not in_bucket(path):
        return _remembered(_crc32c, path)
    with reading_bytes(path) as file:
        stored = fsspec.filesystem("gcs").info(str(path)).get("crc32c")
        return base64.b64decode(stored).hex() if stored else _crc32c(file)


def sha256(path: Path, remember: bool = False) -> str:
    """`remember` is for a local file that will be asked about again."""
    if remember:
        return _remembered(_sha256, path)
    with reading_bytes(path) as file:
        return _sha256(file)


def _crc32c(file: IO[bytes]) -> str:
    checksum = google_crc32c.Checksum()
    while chunk := file.read(_CHUNK_BYTES):
        checksum.update(chunk)
    return checksum.digest().hex()


def _sha256(file: IO[bytes]) -> str:
    return hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[call-overload]


def _remembered(checksum_of: Callable[[IO[bytes]], str], path: Path) -> str:
    """A memory that cannot be read or written costs only time."""
    with reading_bytes(path) as file:
        status = path.stat()
        if status.st_size < _SMALLEST_REMEMBERED or abs(time.time() - status.st_ctime) < _TICK_SECONDS:
            return checksum_of(file)
        # A copy can set the time of modification back, but not that of the last change.
        state = [status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino]
        name = f"{_REMEMBERED_IN}/{digest([checksum_of.__name__, str(path.resolve())])[:32]}.json"
        with contextlib.suppress(UserError, KeyError):
            if (record := read_object(as_path(name)))["state"] == state:
                return record["checksum"]
        checksum = checksum_of(file)
    with contextlib.suppress(UserError):
        write_json(as_path(name), {"state": state, "checksum": checksum})
    return checksum
