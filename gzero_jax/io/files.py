"""Files, local or in a Cloud Storage bucket. A write is whole or absent, and never appends."""

import contextlib
import errno
import gzip
import io
import json
import logging
import os
import re
import shutil
import uuid
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any, cast

from gzero_jax.errors import BadFile, Outage, UserError, first_line
from gzero_jax.io import process

_BUCKET = "gs://"
_GAVE_UP = ("UNAVAILABLE", "retry attempts failed")
_GZIP = b"\x1f\x8b"
_NOT_PLAIN_TEXT = re.compile(rb"PK\x03\x04|\xd0\xcf\x11\xe0|%PDF-|\{\\rtf|(?i:<!doctype html)")
_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods", ".numbers")
_AS_CSV = "in Excel, with File > Save As > CSV UTF-8"


def as_path(name: str) -> Path:
    """The path for a user's name of a file or folder. A bucket gets etils' path, which has the same methods."""
    if "://" not in name:
        try:
            return Path(name).expanduser()
        except RuntimeError:
            raise UserError(f"{name!r} starts with the home folder of a user who is not known here.") from None
    if not name.startswith(_BUCKET) or not name.removeprefix(_BUCKET).partition("/")[0]:
        raise UserError(f"{name!r} must be a local path, or look like gs://bucket/folder.")
    import fsspec.config  # The bucket's libraries would slow `--help`.
    from etils import epath

    # Other hosts write there too, so a remembered listing would be wrong.
    fsspec.config.conf.setdefault("gcs", {}).setdefault("use_listings_cache", False)
    process.set_log_level("gcsfs", logging.CRITICAL)  # It would log a traceback for each error that we explain.
    return cast(Path, epath.Path(name))


def in_bucket(path: Path) -> bool:
    return str(path).startswith(_BUCKET)


def is_stream(path: Path) -> bool:
    """Whether this can be read only once, and is written in place."""
    if in_bucket(path):
        return False
    return path.is_fifo() or path.is_char_device() or (path.parts[:2] == ("/", "dev") and path.name.startswith("std"))


def exists(path: Path) -> bool:
    with _explaining("read", path):
        return path.exists()


def is_folder(path: Path) -> bool:
    with _explaining("read", path):
        return path.is_dir()


def size_of(path: Path) -> int:
    with _explaining("read", path):
        return cast(Any, path.stat()).length if in_bucket(path) else path.stat().st_size


def suffix_of(name: object) -> str:
    """A file's suffix in lower case, without that of gzip."""
    return Path(str(name).lower().removesuffix(".gz")).suffix


def children(folder: Path) -> list[Path]:
    """A folder's entries in order of name, without hidden ones. A folder that is absent has none."""
    with _explaining("read", folder):
        found = folder.iterdir() if folder.is_dir() else ()
        return sorted(path for path in found if path != folder and not path.name.startswith("."))


@contextlib.contextmanager
def reading_bytes(path: Path) -> Iterator[IO[bytes]]:
    with _explaining("read", path), path.open("rb") as file:
        yield file


@contextlib.contextmanager
def reading_unzipped(path: Path) -> Iterator[io.BufferedReader]:
    """Opens a user's file, which may be compressed with gzip. Damage that shows while it is read is explained."""
    with reading_bytes(path) as file:
        buffered = io.BufferedReader(cast(Any, file))
        if buffered.peek(len(_GZIP)).startswith(_GZIP):
            buffered = io.BufferedReader(cast(Any, gzip.GzipFile(fileobj=buffered)))
        try:
            yield buffered
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise BadFile(f"{path} is damaged gzip ({first_line(error)}). Download or copy it again.") from None


def text_lines(file: io.BufferedReader, name: object, longest: int = -1) -> Iterator[str]:
    """The lines of an open file in UTF-8 or UTF-16, with their ends. Those over `longest` come in pieces."""
    start = file.peek(16)[:16]
    if _NOT_PLAIN_TEXT.match(start):
        if suffix_of(name) in _WORKBOOK_SUFFIXES:
            raise BadFile(f"{name} is a workbook. Save its sheet as CSV ({_AS_CSV}), and name that file.")
        raise BadFile(
            f"{name} is a formatted document, a workbook or an archive, not plain text. "
            f"Save a document as .txt or .md, save a sheet as CSV ({_AS_CSV}), or unpack an archive."
        )
    text, number = io.TextIOWrapper(file, json.detect_encoding(start[:4]), newline=""), 1
    try:
        while line := text.readline(longest):
            number += line.endswith(("\n", "\r"))
            yield line
    except UnicodeDecodeError as error:  # It holds the bytes that were read ahead.
        number += len(re.findall(r"\r\n?|\n", error.object[: error.start].decode(error.encoding, "replace")))
        raise BadFile(
            f"{name}, line {number}: the text is not UTF-8. It may be in another encoding, such as Windows-1252. "
            f"Save it as UTF-8 ({_AS_CSV})."
        ) from None


def read_text(path: Path) -> str:
    with reading_unzipped(path) as file:
        return "".join(text_lines(file, path)).replace("\r\n", "\n").replace("\r", "\n")


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise BadFile(f"{path}: not valid JSON ({getattr(error, 'msg', error)}).") from None


def read_object(path: Path) -> dict[str, Any]:
    value = read_json(path)
    if not isinstance(value, dict):
        raise BadFile(f"{path} must hold a JSON object.")
    return value


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[IO[bytes]]:
    with _explaining("write", path):
        if in_bucket(path):
            # An object appears when it is closed, even after an error. So it is opened only once all is there.
            whole = io.BytesIO()
            yield whole
            path.write_bytes(whole.getvalue())
        elif is_stream(path):
            with path.open("ab") as file:
                yield file
        else:
            target = path.resolve()
            target.parent.mkdir(parents=True, exist_ok=True)
            draft = target.with_name(f".{target.name}.partial")
            try:
                with draft.open("wb") as file:
                    yield file
                    file.flush()
                    os.fsync(file.fileno())
                draft.replace(target)
            finally:
                draft.unlink(missing_ok=True)


def write_bytes(path: Path, content: bytes) -> None:
    with _writing(path) as file:
        file.write(content)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode(errors="backslashreplace"))


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n")


def write_rows(path: Path, rows: Iterable[Mapping[str, Any]]) -> None:
    # Escaping all but ASCII keeps Unicode line separators and lone surrogates intact for any reader.
    with _writing(path) as file:
        file.writelines(json.dumps(row).encode() + b"\n" for row in rows)


def remove(path: Path) -> None:
    """Removes a file or a whole folder, if it is there."""
    with _explaining("remove", path), contextlib.suppress(FileNotFoundError):
        if not path.exists():
            return
        if in_bucket(path):
            cast(Any, path).rmtree()
        elif path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()


def move(source: Path, target: Path) -> None:
    with _explaining("write", target):
        if in_bucket(source):  # Where a server has no call to move an object, the client retries for half a minute.
            cast(Any, source).copy(target, overwrite=True)
            source.unlink()
        else:
            source.replace(target)


def check_writable(path: Path) -> None:
    """Refuses a path that cannot be written, before any work is done that would be lost."""
    if in_bucket(path):
        probe = path.with_name(f".{uuid.uuid4().hex}.probe")
        with _explaining("write to", path.parent):
            probe.write_bytes(b"probe")
            probe.unlink()
        return
    with _explaining("write", path):
        folder = next(parent for parent in path.absolute().parents if parent.exists())
        if path.is_dir():
            raise UserError(f"Cannot write {path}: it is a folder.")
        if not is_stream(path) and not (folder.is_dir() and os.access(folder, os.W_OK)):
            raise UserError(f"Cannot write {path}: {folder} is not a writable folder.")


def is_bucket_outage(error: Exception) -> bool:
    """Whether a bucket's client gave up on something that may pass. gcsfs and tensorstore both retry first."""
    from gcsfs.retry import is_retriable

    # gcsfs also retries a login that has run out, which google-auth marks as not retryable.
    is_busy = is_retriable(error) and getattr(error, "retryable", True)
    return is_busy or isinstance(error, ConnectionError | TimeoutError) or any(sign in str(error) for sign in _GAVE_UP)


@contextlib.contextmanager
def _explaining(verb: str, path: Path) -> Iterator[None]:
    try:
        yield
    except (UserError, UnicodeError, BrokenPipeError):
        raise
    except Exception as error:  # The bucket's client has error types of its own.
        if in_bucket(path):
            reason = "it is not there" if isinstance(error, FileNotFoundError) else first_line(error)
            if is_bucket_outage(error):
                raise Outage(f"Cannot {verb} {path}: {reason}. Run the same command when the bucket answers.") from None
            advice = (
                "Check that the bucket exists and that your account may use its objects. Outside Google Cloud, log in "
                "with `gcloud auth application-default login`."
            )
            raise BadFile(f"Cannot {verb} {path}: {reason}. {advice}") from None
        if not isinstance(error, OSError):
            raise
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        advice = " Free some space, and run the same command again." if full else ""
        raise BadFile(f"Cannot {verb} {path}: {error.strerror}.{advice}") from None
