"""The one reader of rows: JSON Lines, a JSON array, CSV, TSV or Parquet, told apart by what the file holds."""

import itertools
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from gzero_jax.io.files import reading_unzipped, text_lines
from gzero_jax.io.rows import json_rows, parquet, sheets
from gzero_jax.io.rows.prose import Prose, from_prose, is_prose
from gzero_jax.io.rows.row import LONGEST_ROW, Row

__all__ = ["Row", "read_rows"]

_ARRAY = re.compile(r"\[\s*([\[\]{\"\d]|$)")  # A sheet's title may begin with a bracket too.


def read_rows(
    path: Path, keys: Collection[str] = (), name: object = None, prose: Prose | None = None, strict: bool = True
) -> Iterator[Row]:
    """Streams the rows. `keys` are those that the caller reads: they find a sheet's header, in any letter case.

    Plain text is refused, unless `prose` says what it holds. If `strict`, so is the Markdown around a sheet.
    """
    name = str(name or path)
    with reading_unzipped(path) as file:
        if file.peek(len(parquet.MAGIC)).startswith(parquet.MAGIC):
            rows = parquet.from_parquet(file, name)
        else:
            rows = _from_text(text_lines(file, name, LONGEST_ROW + 1), name, keys, prose)
        rows = (row.with_keys(keys) for row in rows)
        yield from map(sheets.refuse_markdown, rows) if strict else rows


def _from_text(lines: Iterator[str], name: str, keys: Collection[str], prose: Prose | None) -> Iterator[Row]:
    taken, head = [], []
    for line in lines:
        taken.append(line)
        head += [line] if line.strip() else []
        if len(head) == (sheets.LINES_ABOVE_HEADER if prose else 1):
            break
    if not head:
        return iter(())
    lines = itertools.chain(taken, lines)
    if prose and is_prose(head, name, keys, prose):
        return from_prose(lines, name, prose)
    start = head[0].lstrip()
    if _ARRAY.match(start):
        return json_rows.from_array(lines, name)
    if start.startswith("{") or not keys:
        return json_rows.from_lines(lines, name)
    return sheets.from_sheet(lines, name, keys)
