"""The one reader of rows: JSON Lines, a JSON array, CSV or TSV, told apart by what the file holds."""

import itertools
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from gzero_jax.io.files import reading
from gzero_jax.io.rows import json_rows, sheets
from gzero_jax.io.rows.row import LONGEST_ROW, Row

__all__ = ["Row", "read_rows"]

_ARRAY = re.compile(r"\[\s*([\[\]{\"\d]|$)")  # A sheet's title may begin with a bracket too.


def read_rows(path: Path, keys: Collection[str] = (), name: object = None) -> Iterator[Row]:
    """Streams the rows. `keys` are those that the caller reads: they find a sheet's header, in any letter case."""
    name = str(name or path)
    with reading(path) as file:
        lines = iter(lambda: file.readline(LONGEST_ROW + 1), "")
        head = []
        for line in lines:
            head.append(line)
            if line.strip():
                break
        start = "".join(head).lstrip()
        lines = itertools.chain(head, lines)
        if not start:
            return
        if _ARRAY.match(start):
            rows = json_rows.from_array(lines, name)
        elif start.startswith("{") or not keys:
            rows = json_rows.from_lines(lines, name)
        else:
            rows = sheets.from_sheet(lines, name, keys)
        yield from (row.with_keys(keys) for row in rows)
