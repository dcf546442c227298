"""The one reader of rows: JSON Lines, a JSON array, CSV, TSV or Parquet, told apart by what the file holds."""

import itertools
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import TextIO

from gzero_jax.io.files import as_text, reading_unzipped
from gzero_jax.io.rows import json_rows, parquet, sheets
from gzero_jax.io.rows.row import LONGEST_ROW, Row

__all__ = ["Row", "read_rows"]

_ARRAY = re.compile(r"\[\s*([\[\]{\"\d]|$)")  # A sheet's title may begin with a bracket too.


def read_rows(path: Path, keys: Collection[str] = (), name: object = None) -> Iterator[Row]:
    """Streams the rows. `keys` are those that the caller reads: they find a sheet's header, in any letter case."""
    name = str(name or path)
    with reading_unzipped(path) as file:
        if file.peek(len(parquet.MAGIC)).startswith(parquet.MAGIC):
            rows = parquet.from_parquet(file, name)
        else:
            rows = _from_text(as_text(file, name), name, keys)
        yield from (row.with_keys(keys) for row in rows)


def _from_text(file: TextIO, name: str, keys: Collection[str]) -> Iterator[Row]:
    lines = iter(lambda: file.readline(LONGEST_ROW + 1), "")
    head = []
    for line in lines:
        head.append(line)
        if line.strip():
            break
    start = "".join(head).lstrip()
    lines = itertools.chain(head, lines)
    if not start:
        return iter(())
    if _ARRAY.match(start):
        return json_rows.from_array(lines, name)
    if start.startswith("{") or not keys:
        return json_rows.from_lines(lines, name)
    return sheets.from_sheet(lines, name, keys)
