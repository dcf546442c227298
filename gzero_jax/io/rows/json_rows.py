"""Rows from JSON Lines, or from one JSON array."""

import json
import re
from collections.abc import Iterator
from typing import Any

from gzero_jax.errors import BadFile
from gzero_jax.io.rows.row import LONGEST_ROW, Row, too_long

DEEPEST_ROW = 100

_OPENING = re.compile(r"\s*\[\s*(?P<closed>\]\s*)?")
_AFTER_A_ROW = re.compile(r"\s*(?:,\s*|(?P<closed>\]\s*))")
_DECODER = json.JSONDecoder()


def from_lines(lines: Iterator[str], name: str) -> Iterator[Row]:
    for number, line in enumerate(lines, start=1):
        origin = f"{name}, line {number}"
        if len(line) > LONGEST_ROW:
            raise too_long(origin)
        if text := line.removeprefix("\ufeff").strip():  # Files that were joined keep their marks.
            try:
                yield _row(json.loads(text), text, origin)
            except (ValueError, RecursionError) as error:
                raise _invalid(error, origin) from None


def from_array(lines: Iterator[str], name: str) -> Iterator[Row]:
    """Rows from one JSON array, whose text is read whole. `json.loads` would not say on which line each one is."""
    text = "".join(lines)
    number, start, origin = 1, 0, name
    mark = _OPENING.match(text)
    while mark and not mark["closed"]:
        number += text.count("\n", start, mark.end())
        start, origin = mark.end(), f"{name}, line {number}"
        try:
            value, end = _DECODER.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise _invalid(error, origin) from None
        if end - start > LONGEST_ROW:
            raise too_long(origin)
        yield _row(value, text[start:end], origin)
        mark = _AFTER_A_ROW.match(text, end)
    if not mark:
        raise BadFile(f"{origin}: not valid JSON (a comma or the closing bracket is missing after this row).")
    if mark.end() < len(text):
        number += text.count("\n", start, mark.end())
        raise BadFile(f"{name}, line {number}: not valid JSON (there is more after the array).")


def _row(value: Any, text: str, origin: str) -> Row:
    if not isinstance(value, dict):
        raise BadFile(f"{origin}: each row must be one JSON object.")
    if text.count("[") + text.count("{") <= DEEPEST_ROW:  # Spares nearly all rows the walk below.
        return Row(value, origin)
    level: list[Any] = [value]
    for _ in range(DEEPEST_ROW):
        inner = (item for each in level for item in (each.values() if isinstance(each, dict) else each))
        level = [item for item in inner if isinstance(item, dict | list)]
        if not level:
            return Row(value, origin)
    raise _invalid(RecursionError(), origin)


def _invalid(error: Exception, origin: str) -> BadFile:
    if isinstance(error, RecursionError):
        return BadFile(f"{origin}: a row may nest at most {DEEPEST_ROW} levels deep.")
    reason = getattr(error, "msg", error)
    return BadFile(f"{origin}: not valid JSON ({reason}). Give one object on each line, or one array of objects.")
