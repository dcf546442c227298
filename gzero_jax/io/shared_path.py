"""Paths that all hosts of a command share."""

import uuid
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from gzero_jax.errors import BadFile, UserError
from gzero_jax.io import files
from gzero_jax.io.hosts import Hosts
from gzero_jax.io.rows import Row, read_rows

_T = TypeVar("_T")


@dataclass(frozen=True)
class SharedPath:
    """A file or folder that every host reads, and only the main host writes.

    A read waits for all hosts, so all of them have to make it. A write waits for none, and does nothing on the others.
    """

    path: Path
    hosts: Hosts

    def __truediv__(self, name: str) -> "SharedPath":
        return SharedPath(self.path / name, self.hosts)

    def __str__(self) -> str:
        return str(self.path)

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def parent(self) -> "SharedPath":
        return SharedPath(self.path.parent, self.hosts)

    def read(self, reader: Callable[[Path], _T]) -> _T:
        """Calls `reader` after all earlier writes, and before all later ones."""
        self.hosts.all_gather()
        try:
            value = reader(self.path)
        except UserError:
            self.hosts.all_gather()  # The caller may go on without the file, and has to stay in step.
            raise
        self.hosts.all_gather()
        return value

    def exists(self) -> bool:
        return self.read(files.exists)

    def children(self) -> list["SharedPath"]:
        return [SharedPath(path, self.hosts) for path in self.read(files.children)]

    def read_object(self, advice: str = "") -> dict[str, Any] | None:
        """The JSON object in the file, or None if there is no file. `advice` tells the user what to do about damage."""
        try:
            return self.read(lambda path: files.read_object(path) if files.exists(path) else None)
        except BadFile as error:
            raise BadFile(f"{error} {advice}".rstrip()) from None

    def read_rows(self) -> list[Row]:
        """The rows in the file, or none if there is no file."""
        return self.read(lambda path: list(read_rows(path)) if files.exists(path) else [])

    def check_writable(self) -> None:
        files.check_writable(self.path)

    def check_shared(self, flag_name: str, example: str) -> None:
        """Refuses a folder in which a host does not see what the main host writes."""
        hosts = self.hosts
        if hosts.count == 1:
            return
        probe = self / f".{hosts.all_gather(uuid.uuid4().hex)[0]}.probe"
        probe.write_text("probe")
        seen = hosts.all_gather(probe.exists())
        probe.remove()
        if not all(seen):
            raise UserError(
                f"Host {seen.index(False)} does not see what host 0 writes to {self}. "
                f"Give a {flag_name} that all hosts share, such as {example}."
            )

    def write_bytes(self, content: bytes) -> None:
        self._write(files.write_bytes, content)

    def write_text(self, text: str) -> None:
        self._write(files.write_text, text)

    def write_json(self, value: Any) -> None:
        self._write(files.write_json, value)

    def write_rows(self, rows: Iterable[Mapping[str, Any]]) -> None:
        self._write(files.write_rows, rows)

    def remove(self, and_empty_parent: bool = False) -> None:
        self._write(files.remove)
        if and_empty_parent and self.hosts.is_main and not files.children(self.path.parent):
            files.remove(self.path.parent)

    def _write(self, writer: Callable[..., None], *arguments: Any) -> None:
        if self.hosts.is_main:
            writer(self.path, *arguments)
