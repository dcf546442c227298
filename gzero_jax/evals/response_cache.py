"""`--eval_cache`: a base model's responses, shared between runs.

Each writer adds a file under a name of its own, and no file ever changes. So any number of runs may write at once.
"""

import uuid
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from gzero_jax.errors import BadFile, UserError
from gzero_jax.io.digest import digest
from gzero_jax.io.files import as_path
from gzero_jax.io.hosts import Hosts
from gzero_jax.io.progress import say
from gzero_jax.io.rows import Row
from gzero_jax.io.shared_path import SharedPath

_FORMAT = 2
"""Caches of the first format are not read: they may hold responses under the wrong dtype."""


class Response(NamedTuple):
    response: str
    finish_reason: str
    tokens: int

    @classmethod
    def from_row(cls, row: Row) -> "Response":
        return cls(row.text("response"), row.text("finish_reason"), int(row.number("tokens")))


@dataclass(frozen=True)
class ResponseCache:
    """Responses are keyed by the digests of their requests. A `part` names those that are read together."""

    folder: SharedPath

    @classmethod
    def open(cls, name: str, identity: Mapping[str, str], hosts: Hosts) -> "ResponseCache":
        """The cache of the model that has this `identity`."""
        try:
            folder = SharedPath(as_path(name) / digest((_FORMAT, sorted(identity.items())))[:16], hosts)
            (folder / "responses").check_writable()
        except UserError as error:
            raise type(error)(f"--eval_cache: {error}") from None
        folder.check_shared("--eval_cache", "gs://bucket/evaluations")
        return cls(folder)

    def read(self, part: str) -> dict[str, Response]:
        """The main host lists the files for all, because another run may add one between two hosts' looks."""
        folder = self.folder / part
        found: dict[str, Response] = {}
        for name in folder.hosts.all_gather([file.name for file in folder.children()])[0]:
            try:
                found |= {row.text("request"): Response.from_row(row) for row in (folder / name).read_rows()}
            except BadFile as error:
                say(f"Note: {error} That file of --eval_cache is passed over.")
        return found

    def add(self, part: str, responses: Mapping[str, Response]) -> None:
        if responses:
            rows = ({"request": request, **response._asdict()} for request, response in responses.items())
            (self.folder / part / f"{uuid.uuid4().hex}.jsonl").write_rows(rows)
