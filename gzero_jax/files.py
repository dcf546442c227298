"""Reading and writing files. A bad row is named by file, line and field; a write is whole or absent."""

import contextlib
import json
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

from gzero_jax.errors import UserError


@dataclass(frozen=True)
class Row:
    """One object of a JSON Lines file, with checked access to its fields."""

    fields: Mapping[str, Any]
    origin: str

    def error(self, problem: str) -> UserError:
        return UserError(f"{self.origin}: {problem}")

    def text(self, key: str) -> str:
        value = self._required(key)
        if not isinstance(value, str):
            raise self._wrong(key, "text")
        return value

    def number(self, key: str) -> float:
        value = self._required(key)
        if type(value) not in (int, float) or not abs(value) <= sys.float_info.max:
            raise self._wrong(key, "a finite number")
        return value

    def token_ids(self, key: str) -> tuple[int, ...]:
        value = self._required(key)
        if not isinstance(value, list) or not all(type(token) is int and token >= 0 for token in value):
            raise self._wrong(key, "a list of token ids")
        return tuple(value)

    def has(self, key: str) -> bool:
        return self.fields.get(key) is not None

    def _required(self, key: str) -> Any:
        if key not in self.fields:
            raise self.error(f"the field {key!r} is missing; the row has {', '.join(self.fields)[:200] or 'none'}.")
        return self.fields[key]

    def _wrong(self, key: str, expected: str) -> UserError:
        return self.error(f"the field {key!r} must be {expected}, not {json.dumps(self.fields[key])[:60]}.")


def read_text(path: Path) -> str:
    with _reading(path) as file:
        return file.read()


def read_json(path: Path) -> Any:
    return _parse(read_text(path), str(path))


def read_object(path: Path) -> dict[str, Any]:
    value = read_json(path)
    if not isinstance(value, dict):
        raise UserError(f"{path} must hold a JSON object.")
    return value


def read_rows(path: Path) -> Iterator[Row]:
    with _reading(path) as file:
        for number, line in enumerate(file, start=1):
            if not line.strip():
                continue
            origin = f"{path}, line {number}"
            fields = _parse(line, origin)
            if not isinstance(fields, dict):
                raise UserError(f"{origin}: each line must hold one JSON object.")
            yield Row(fields, origin)


def write_text(path: Path, text: str) -> None:
    with _writing(path) as file:
        file.write(text)


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n")


def write_rows(path: Path, rows: Iterable[Mapping[str, Any]]) -> None:
    # Escaping all but ASCII keeps Unicode line separators and lone surrogates intact for any reader.
    with _writing(path) as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)


def check_writable(path: Path) -> None:
    """Fails now, not after the work that would be lost."""
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    if path.is_dir():
        raise UserError(f"Cannot write {path}: it is a folder.")
    if not _is_stream(path) and not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise UserError(f"Cannot write {path}: {folder} is not a writable folder.")


def _parse(text: str, origin: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{origin}: not valid JSON ({getattr(error, 'msg', error)}).") from None


def _is_stream(path: Path) -> bool:
    return path.is_fifo() or path.is_char_device() or (path.parts[:2] == ("/", "dev") and path.name.startswith("std"))


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[TextIO]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            yield file
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[TextIO]:
    try:
        if _is_stream(path):
            with path.open("a", encoding="utf-8") as file:
                yield file
            return
        target = path.resolve()
        target.parent.mkdir(parents=True, exist_ok=True)
        draft = target.with_name(f".{target.name}.partial")
        try:
            with draft.open("w", encoding="utf-8", newline="\n") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}.") from None
